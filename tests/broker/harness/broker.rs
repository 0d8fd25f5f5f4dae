//! RabbitMQ nodes, run by `scripts/broker`.

use std::ops::Deref;
use std::sync::Mutex;

use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};

use super::sandbox::{self, BROKER_SCRIPT};
use super::tls::Authority;

pub struct Broker {
    dir: String,
    pub ports: Ports,
}

#[derive(Clone, Copy)]
pub struct Ports {
    pub amqp: u16,
    pub amqps: u16,
    pub management: u16,
}

/// A node that one test has to itself.
pub struct Lease {
    broker: Option<Broker>,
    reusable: bool,
    _turn: SemaphorePermit<'static>,
}

/// A boot costs seconds of CPU, so few nodes are leased at once, and they are passed on.
static TURNS: Semaphore = Semaphore::const_new(2);
static IDLE: Mutex<Vec<Broker>> = Mutex::new(Vec::new());

impl Broker {
    /// The node for tests that stay within their own vhost.
    pub async fn shared() -> &'static Broker {
        static SHARED: OnceCell<Broker> = OnceCell::const_new();
        SHARED.get_or_init(|| Broker::boot("")).await
    }

    /// A node to stop, kill, freeze or alarm. A test that passes must leave it healthy.
    pub async fn exclusive() -> Lease {
        let turn = TURNS.acquire().await.unwrap();
        let idle = IDLE.lock().unwrap().pop();
        let broker = match idle {
            Some(broker) => broker,
            None => Broker::boot("").await,
        };
        Lease { broker: Some(broker), reusable: true, _turn: turn }
    }

    /// A fresh node with extra lines in its `rabbitmq.conf`.
    pub async fn configured(conf: &str) -> Lease {
        let turn = TURNS.acquire().await.unwrap();
        Lease { broker: Some(Broker::boot(conf).await), reusable: false, _turn: turn }
    }

    async fn boot(conf: &str) -> Broker {
        let dir = sandbox::scratch_path("broker");
        Authority::of_brokers().write_server_files(format!("{dir}/tls").as_ref());
        let mut start = script("start", &dir);
        start.env("BROKER_CONF", conf);
        finish(start).await;

        let port = |name| port_of(&dir, name);
        let ports = Ports { amqp: port("amqp"), amqps: port("amqps"), management: port("management") };
        Broker { dir, ports }
    }

    /// The test runner shows this only for a test that fails.
    fn print_errors(&self) {
        for file in std::fs::read_dir(format!("{}/log", self.dir)).into_iter().flatten().flatten() {
            let log = std::fs::read_to_string(file.path()).unwrap_or_default();
            log.lines().filter(|line| line.contains("[error]")).take(40).for_each(|line| eprintln!("broker: {line}"));
        }
    }

    pub async fn ctl(&self, args: &[&str]) -> String {
        let mut ctl = script("ctl", &self.dir);
        ctl.args(args);
        finish(ctl).await
    }
}

impl Lease {
    pub async fn start(&self) {
        finish(script("start", &self.dir)).await;
    }

    pub async fn stop(&self) {
        finish(script("stop", &self.dir)).await;
    }

    pub async fn kill(&self) {
        finish(script("kill", &self.dir)).await;
    }

    pub async fn freeze(&self) {
        finish(script("freeze", &self.dir)).await;
    }

    pub async fn thaw(&self) {
        finish(script("thaw", &self.dir)).await;
    }
}

impl Deref for Lease {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        self.broker.as_ref().unwrap()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let broker = self.broker.take().unwrap();
        if self.reusable && !std::thread::panicking() {
            IDLE.lock().unwrap().push(broker);
        } else {
            let _ = script("kill", &broker.dir).output();
            broker.print_errors();
        }
    }
}

/// One of the ports that `scripts/broker` chose for the node in `dir`.
pub fn port_of(dir: &str, name: &str) -> u16 {
    let (ports, prefix) = (std::fs::read_to_string(format!("{dir}/ports")).unwrap(), format!("{name}_port="));
    ports.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap().parse().unwrap()
}

fn script(verb: &str, dir: &str) -> std::process::Command {
    let mut command = sandbox::command(BROKER_SCRIPT);
    command.args([verb, dir]);
    command
}

/// Runs a command that must succeed, and gives its output.
pub async fn finish(command: std::process::Command) -> String {
    let mut command = tokio::process::Command::from(command);
    let output = command.output().await.unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}\n{stdout}{stderr}");
    stdout.into_owned()
}
