//! The `holdover` binary, as a child process with a temporary data folder.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::Result;
use crate::client::PATIENCE;
use crate::options::Options;
use crate::topology::Topology;
use crate::usage::{self, Process};
use crate::way::Way;

const ANY_PORT: &str = "127.0.0.1:0";

pub struct Sidecar {
    // Before `dir`, so that the process is killed before its files are removed.
    child: Child,
    command: Command,
    dir: TempDir,
    http: reqwest::Client,
}

impl Sidecar {
    pub async fn start(options: &Options, topology: &Topology) -> Result<Self> {
        if let Some(prepare) = &options.prepare
            && !Command::new("sh").args(["-c", prepare]).stdout(std::io::stderr()).status().await?.success()
        {
            return Err("the command of --prepare failed".into());
        }
        fs::create_dir_all(&options.temp_dir)?;
        let dir = tempfile::Builder::new().prefix("holdover-bench.").tempdir_in(&options.temp_dir)?;

        let mut command = Command::new(&options.holdover);
        command.args(["run", "--amqp-url", options.amqp_url.as_str(), "--log-format", "json"]);
        command.args(["--http-listen", ANY_PORT]).arg("--data-dir").arg(dir.path().join("data"));
        command.args(["--proxy-listen", if topology.way == Way::Port { ANY_PORT } else { "off" }]);
        if topology.way == Way::Ingress {
            command.args(topology.exchanges.iter().flat_map(|exchange| ["--delayed-exchange", exchange]));
        }
        if let Some(stage) = &topology.first_stage {
            let management = options.management_url.as_ref().ok_or("the way `adopted` needs --management-url")?;
            command.args(["--adopt-queue", &stage.queue, "--management-url", management.as_str()]);
        }
        command.args(&options.holdover_args).stdin(Stdio::null()).stdout(Stdio::null()).kill_on_drop(true);

        let child = command.stderr(File::create(dir.path().join("log"))?).spawn();
        let child = child.map_err(|error| format!("cannot run {}: {error}", options.holdover.display()))?;
        let http = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build()?;
        let mut sidecar = Self { child, command, dir, http };
        sidecar.await_ready().await?;
        Ok(sidecar)
    }

    /// Sends SIGKILL and starts again on the same data. Returns the time from that start until it is ready.
    pub async fn kill_and_restart(&mut self) -> Result<Duration> {
        self.kill().await?;
        let (log, start) = (File::create(self.log_path())?, Instant::now());
        self.child = self.command.stderr(log).spawn()?;
        self.await_ready().await?;
        Ok(start.elapsed())
    }

    /// Sends SIGKILL, and shows the warnings in the log, since they may explain a figure.
    pub async fn kill(&mut self) -> Result {
        let log = self.log();
        let is_routine = |line: &&str| ["INFO", "DEBUG"].iter().any(|level| line.contains(&format!("\"{level}\"")));
        log.lines().filter(|line| !is_routine(line)).take(10).for_each(|line| eprintln!("  holdover: {line}"));
        match self.child.try_wait()? {
            Some(status) => Err(format!("Holdover ended by itself ({status})").into()),
            None => Ok(self.child.kill().await?),
        }
    }

    async fn await_ready(&mut self) -> Result {
        let deadline = Instant::now() + PATIENCE;
        while self.get("readyz").await.is_err() {
            if self.child.try_wait()?.is_some() || Instant::now() > deadline {
                return Err(format!("Holdover did not become ready:\n{}", self.log()).into());
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }

    /// Where the log says that `service` listens.
    pub fn address(&self, service: &str) -> Result<SocketAddr> {
        let log = self.log();
        let mut events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let event = events.find(|event| event["message"] == "listening" && event["service"] == service);
        let address = event.and_then(|event| event["address"].as_str()?.parse().ok());
        address.ok_or_else(|| format!("Holdover has not logged an address for {service}").into())
    }

    /// The messages that are pending for the exchanges or queues whose names start with `prefix`.
    pub async fn pending(&self, prefix: &str) -> Result<u64> {
        let metrics = self.get("metrics").await?;
        let series = metrics.lines().filter(|line| line.starts_with("holdover_pending_messages{"));
        let values = series.filter(|line| line.contains(prefix)).filter_map(|line| line.rsplit(' ').next());
        Ok(values.map(str::parse::<u64>).sum::<std::result::Result<_, _>>()?)
    }

    pub fn process(&self) -> Option<Process> {
        self.child.id().map(Process)
    }

    pub fn disk_bytes(&self) -> f64 {
        usage::allocated_bytes(&self.dir.path().join("data"), |_| true)
    }

    async fn get(&self, path: &str) -> Result<String> {
        let url = format!("http://{}/{path}", self.address("http")?);
        Ok(self.http.get(url).send().await?.error_for_status()?.text().await?)
    }

    fn log_path(&self) -> PathBuf {
        self.dir.path().join("log")
    }

    fn log(&self) -> String {
        fs::read_to_string(self.log_path()).unwrap_or_default()
    }
}
