//! The `holdover` binary, as a child process with a temporary data folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdover::amqp::Broker;
use reqwest::Method;
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::{Child, Command};
use url::Url;

use crate::Result;
use crate::client::{self, PATIENCE};
use crate::options::Options;
use crate::topology::Topology;
use crate::usage::{self, Process};
use crate::way::Way;

const ANY_PORT: &str = "127.0.0.1:0";
const CERTIFICATE: &str = "port.pem";

pub struct Sidecar {
    // Before `dir`, so that the process is killed before its files are removed.
    child: Child,
    command: Command,
    dir: TempDir,
    http: reqwest::Client,
    /// Known once it has been logged.
    http_address: Option<SocketAddr>,
    token: String,
}

impl Sidecar {
    pub async fn start(options: &Options, topologies: &[Topology], tls: bool) -> Result<Self> {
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
        let uses = |way| topologies.iter().any(|topology| topology.way == way);
        command.args(["--proxy-listen", if uses(Way::Port) { ANY_PORT } else { "off" }]);
        if uses(Way::Port) && tls {
            serve_tls(&mut command, dir.path())?;
        }
        if uses(Way::Adopted) {
            let management = options.management_url.as_ref().ok_or("an adopted queue needs --management-url")?;
            command.args(["--management-url", management.as_str()]);
        }
        let (config, token) = (dir.path().join("holdover.toml"), format!("{:032x}", rand::random::<u128>()));
        fs::write(&config, config_for(topologies)?)?;
        command.env("HOLDOVER_CONFIG", config).env("HOLDOVER_TOKEN", &token);
        command.args(&options.holdover_args).stdin(Stdio::null()).stdout(Stdio::null()).kill_on_drop(true);

        let child = command.stderr(File::create(dir.path().join("log"))?).spawn();
        let child = child.map_err(|error| format!("cannot run {}: {error}", options.holdover.display()))?;
        let http = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build()?;
        let mut sidecar = Self { child, command, dir, http, http_address: None, token };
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
        loop {
            self.http_address = self.address("http").ok();
            if self.call(Method::GET, "readyz", &[]).await.is_ok() {
                return Ok(());
            }
            if self.child.try_wait()?.is_some() || Instant::now() > deadline {
                return Err(format!("Holdover did not become ready:\n{}", self.log()).into());
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    /// The AMQP port, with the login of `url`.
    pub fn port(&self, mut url: Url) -> Result<Arc<Broker>> {
        let port = self.address("amqp")?;
        let ca_file = Some(self.dir.path().join(CERTIFICATE)).filter(|file| file.exists());
        let scheme = if ca_file.is_some() { "amqps" } else { "amqp" };
        let changed = [url.set_scheme(scheme), url.set_ip_host(port.ip()), url.set_port(Some(port.port()))];
        changed.into_iter().try_for_each(|change| change.map_err(|()| "--amqp-url has no host"))?;
        client::server(url, ca_file)
    }

    /// Where the log says that `service` listens.
    fn address(&self, service: &str) -> Result<SocketAddr> {
        let log = self.log();
        let mut events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let event = events.find(|event| event["message"] == "listening" && event["service"] == service);
        let address = event.and_then(|event| event["address"].as_str()?.parse().ok());
        address.ok_or_else(|| format!("Holdover has not logged an address for {service}").into())
    }

    /// The messages that are pending for the exchanges or queues whose names start with `prefix`.
    pub async fn pending(&self, prefix: &str) -> Result<u64> {
        Ok(self.metric("holdover_pending_messages{", prefix).await? as u64)
    }

    /// The sum of the series that start with `name` and have `text` in a label.
    async fn metric(&self, name: &str, text: &str) -> Result<f64> {
        let metrics = self.call(Method::GET, "metrics", &[]).await?;
        let series = metrics.lines().filter(|line| line.starts_with(name) && line.contains(text));
        let values = series.filter_map(|line| line.rsplit(' ').next());
        Ok(values.map(str::parse::<f64>).sum::<std::result::Result<_, _>>()?)
    }

    pub fn process(&self) -> Option<Process> {
        self.child.id().map(Process)
    }

    /// The size of the data folder, or what PostgreSQL says of its tables.
    pub async fn disk_bytes(&self) -> Result<f64> {
        if self.metric("holdover_store_shared", "").await? > 0.0 {
            return self.metric("holdover_store_bytes", "").await;
        }
        Ok(usage::allocated_bytes(&self.dir.path().join("data"), |_| true))
    }

    pub async fn call(&self, method: Method, path: &str, query: &[(&str, &str)]) -> Result<String> {
        let url = format!("http://{}/{path}", self.http_address.ok_or("Holdover has not logged its HTTP address")?);
        let response = self.http.request(method, url).query(query).bearer_auth(&self.token).send().await?;
        let (status, text) = (response.status(), response.text().await?);
        if status.is_success() { Ok(text) } else { Err(format!("/{path} answered {status}: {text}").into()) }
    }

    fn log_path(&self) -> PathBuf {
        self.dir.path().join("log")
    }

    fn log(&self) -> String {
        fs::read_to_string(self.log_path()).unwrap_or_default()
    }
}

/// With a self-signed certificate, which the clients trust.
fn serve_tls(command: &mut Command, dir: &Path) -> Result {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    let (certificate, key) = (dir.join(CERTIFICATE), dir.join("port.key"));
    fs::write(&certificate, identity.cert.pem())?;
    fs::write(&key, identity.signing_key.serialize_pem())?;
    command.arg("--proxy-cert-file").arg(certificate).arg("--proxy-key-file").arg(key);
    Ok(())
}

/// The fronts to open and the queues to adopt, as TOML. The first topology is in the default vhost.
fn config_for(topologies: &[Topology]) -> Result<String> {
    let mut vhosts = BTreeMap::<_, toml::Table>::new();
    for topology in topologies {
        let (setting, names) = match (topology.way, &topology.first_stage) {
            (Way::Ingress, _) => ("delayed_exchange", topology.exchanges.clone()),
            (Way::Adopted, Some(stage)) => ("adopt_queue", vec![stage.queue.clone()]),
            _ => continue,
        };
        vhosts.entry(topology.vhost.clone()).or_default().insert(setting.into(), names.into());
    }
    let mut config = vhosts.remove(&topologies[0].vhost).unwrap_or_default();
    config.insert("vhost".into(), vhosts.into());
    Ok(toml::to_string(&config)?)
}
