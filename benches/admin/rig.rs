//! A throwaway RabbitMQ, and a sidecar on it.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use reqwest::Method;
use serde_json::Value;
use tempfile::TempDir;

use crate::{EXCHANGE, Result, traffic};

const BROKER_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/broker");
const TOKEN: &str = "benchmark";

pub struct Rig {
    pub amqp_url: String,
    address: String,
    sidecar: Option<Child>,
    http: reqwest::Client,
    folder: TempDir,
}

impl Rig {
    pub async fn start() -> Result<Self> {
        let mut rig = Self {
            amqp_url: String::new(),
            address: TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string(),
            sidecar: None,
            http: reqwest::Client::builder().no_proxy().build()?,
            // The system's folder for temporary files may be in memory.
            folder: tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?,
        };
        rig.amqp_url = String::from_utf8(rig.broker("start").stderr(Stdio::inherit()).output()?.stdout)?.trim().into();
        let mut run = rig.command();
        run.args(["run", "--amqp-url", &rig.amqp_url, "--proxy-listen", "off", "--log-level", "warn"]);
        // Nothing is bound to the large exchange, so what is released from it is parked at once.
        run.args(["--redeclare-grace", "0s"]);
        run.args([EXCHANGE, traffic::PROBED].map(|exchange| format!("--delayed-exchange={exchange}:fanout")));
        rig.sidecar = Some(run.arg("--data-dir").arg(rig.folder.path().join("data")).spawn()?);

        let deadline = Instant::now() + Duration::from_secs(30);
        while let Err(error) = rig.call(Method::GET, "/readyz").await {
            if Instant::now() > deadline {
                return Err(error);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(rig)
    }

    fn broker(&self, verb: &str) -> Command {
        let mut command = Command::new(BROKER_SCRIPT);
        command.arg(verb).arg(self.folder.path().join("broker"));
        command
    }

    /// `holdover`, set up for this sidecar.
    pub fn command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_holdover"));
        command.env("HOLDOVER_HTTP_LISTEN", &self.address).env("HOLDOVER_TOKEN", TOKEN);
        command
    }

    pub async fn call(&self, method: Method, target: &str) -> Result<String> {
        let request = self.http.request(method, format!("http://{}{target}", self.address)).bearer_auth(TOKEN);
        Ok(request.send().await?.error_for_status()?.text().await?)
    }

    /// The id of the message that is due first.
    pub async fn first_id(&self) -> Result<String> {
        let page = self.call(Method::GET, &format!("/api/v1/messages?exchange={EXCHANGE}&limit=1")).await?;
        let page: Value = serde_json::from_str(&page)?;
        Ok(page["messages"][0]["id"].as_str().ok_or("nothing is pending")?.into())
    }

    /// Returns the count of the outcome.
    pub async fn change(&self, target: &str) -> Result<u64> {
        let outcome: Value = serde_json::from_str(&self.call(Method::POST, &format!("/api/v1{target}")).await?)?;
        Ok(outcome["count"].as_u64().ok_or("an outcome has no count")?)
    }

    /// Since the sidecar started. Needs Linux.
    pub fn peak_memory(&self) -> String {
        let peak = || {
            let status = std::fs::read_to_string(format!("/proc/{}/status", self.sidecar.as_ref()?.id())).ok()?;
            status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<f64>().ok()
        };
        peak().map_or_else(String::new, |kib| format!("{:.0} MiB", kib / 1024.0))
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if let Some(mut sidecar) = self.sidecar.take() {
            let _ = sidecar.kill();
            let _ = sidecar.wait();
        }
        let _ = self.broker("kill").status();
    }
}
