//! A `holdover` process: its log, its HTTP port and its end.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::metrics::Metrics;
use super::sandbox;
use super::vhost::{SECRET, Vhost, http_client};
use super::wait::eventually;

pub(super) const BINARY: &str = env!("CARGO_BIN_EXE_holdover");

/// Dropping it kills the process, and fails the test if it ever printed a password or a panic.
pub struct Holdover {
    child: Child,
    log: Arc<Mutex<String>>,
    log_reader: JoinHandle<()>,
    http_address: OnceLock<String>,
}

pub struct Exit {
    /// `None` after a fatal signal.
    pub code: Option<i32>,
    pub output: String,
}

/// Runs a short-lived command, such as `publish`.
pub async fn run(args: &[&str], variables: &[(&str, &str)]) -> Exit {
    let mut command = sandbox::command(BINARY);
    command.args(args).envs(variables.iter().copied());
    Holdover::spawn(command).wait_for_exit().await
}

impl Holdover {
    pub fn spawn(mut command: Command) -> Holdover {
        let (reader, writer) = std::io::pipe().unwrap();
        command.stdout(writer.try_clone().unwrap()).stderr(writer);
        let child = command.spawn().unwrap();
        let log = Arc::<Mutex<String>>::default();
        let sink = log.clone();
        let log_reader = std::thread::spawn(move || {
            for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
                *sink.lock().unwrap() += &format!("{}\n", String::from_utf8_lossy(&line));
            }
        });
        Holdover { child, log, log_reader, http_address: OnceLock::new() }
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Waits for a line that has all of `words`.
    pub async fn wait_for_log(&self, words: &[&str]) -> String {
        eventually(&format!("a log line with {words:?}"), async || {
            let (ended, log) = (self.log_reader.is_finished(), self.log());
            let mut lines = log.lines();
            let line = lines.find(|line| words.iter().all(|word| line.contains(word)));
            assert!(line.is_some() || !ended, "exited without logging {words:?}");
            line.map(str::to_owned).ok_or("no such line".into())
        })
        .await
    }

    /// The address at which `service` (`http` or `amqp`) listens.
    pub async fn address(&self, service: &str) -> String {
        let service = format!(r#""service":"{service}""#);
        let words = [r#""message":"listening""#, &service];
        let line: Value = serde_json::from_str(&self.wait_for_log(&words).await).unwrap();
        line["address"].as_str().unwrap().into()
    }

    /// The URL with which `guest` reaches a vhost through the AMQP port.
    pub async fn port_url(&self, vhost: &Vhost) -> String {
        format!("amqp://guest:guest@{}/{}", self.address("amqp").await, vhost.name)
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        if self.http_address.get().is_none() {
            let _ = self.http_address.set(self.address("http").await);
        }
        let url = format!("http://{}{path}", self.http_address.get().unwrap());
        let response = http_client().get(url).send().await.unwrap();
        let status = response.status().as_u16();
        let body = response.text().await.unwrap();
        assert!(!body.contains(SECRET), "{path} shows a password: {body}");
        (status, body)
    }

    pub async fn wait_until_ready(&self) {
        self.wait_for_readyz(200, &[]).await;
    }

    /// Waits until `/readyz` gives a reason that has all of `words`.
    pub async fn wait_until_unready(&self, words: &[&str]) {
        self.wait_for_readyz(503, words).await;
    }

    async fn wait_for_readyz(&self, wanted: u16, words: &[&str]) {
        eventually(&format!("/readyz to say {wanted} {words:?}"), async || {
            let (status, body) = self.get("/readyz").await;
            let matches = status == wanted && words.iter().all(|word| body.contains(word));
            matches.then_some(()).ok_or(format!("{status} {body}"))
        })
        .await;
    }

    pub async fn metrics(&self) -> Metrics {
        let (status, body) = self.get("/metrics").await;
        assert_eq!(status, 200, "{body}");
        Metrics(body)
    }

    pub async fn metric(&self, name: &str) -> f64 {
        self.metrics().await.sum(name)
    }

    pub async fn wait_for(&self, name: &str, value: u32) {
        let what = format!("{name} = {value}");
        self.wait_for_metric(&what, name, |seen| seen == f64::from(value)).await;
    }

    pub async fn wait_for_at_least(&self, name: &str, value: u32) {
        let what = format!("{name} >= {value}");
        self.wait_for_metric(&what, name, |seen| seen >= f64::from(value)).await;
    }

    async fn wait_for_metric(&self, what: &str, name: &str, wanted: impl Fn(f64) -> bool) {
        eventually(what, async || {
            let seen = self.metric(name).await;
            wanted(seen).then_some(()).ok_or(seen.to_string())
        })
        .await;
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// SIGTERM, which must end in success.
    pub async fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert_eq!(self.wait_for_exit().await.code, Some(0));
    }

    pub async fn kill(&mut self) {
        self.signal(Signal::KILL);
        let exit = self.wait_for_exit().await;
        assert_eq!(exit.code, None, "it had already exited");
    }

    pub async fn wait_for_exit(&mut self) -> Exit {
        let status = eventually("Holdover to exit", async || {
            let status = self.child.try_wait().unwrap();
            let status = status.filter(|_| self.log_reader.is_finished());
            status.ok_or("still running".into())
        })
        .await;
        Exit { code: status.code(), output: self.log() }
    }
}

impl Drop for Holdover {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let log = self.log();
        // The test runner shows this only for a test that fails.
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(40)..].join("\n");
        eprintln!("-- holdover, process {} --\n{tail}", self.child.id());
        if !std::thread::panicking() {
            assert!(!log.contains(SECRET), "Holdover printed a password");
            assert!(!log.contains("panicked at"), "Holdover panicked");
        }
    }
}

impl Exit {
    #[track_caller]
    pub fn assert(&self, code: i32, words: &[&str]) {
        assert_eq!(self.code, Some(code), "{}", self.output);
        for word in words {
            assert!(self.output.contains(word), "no {word:?} in {}", self.output);
        }
    }
}
