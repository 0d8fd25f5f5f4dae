//! Two PostgreSQL servers: a primary and its synchronous standby, which change places.

use std::time::Duration;

use url::Url;

use crate::cable::Cable;
use crate::harness::broker::finish;
use crate::harness::sandbox;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/postgres");

pub struct Database {
    primary: String,
    standby: String,
    /// The first primary's.
    url: Url,
    ports: [u16; 2],
}

async fn script(args: &[&str]) -> String {
    let mut command = sandbox::command(SCRIPT);
    command.args(args);
    finish(command).await.trim().into()
}

async fn start(dir: &str) -> Url {
    script(&["start", dir]).await.parse().unwrap()
}

impl Database {
    pub async fn start() -> Database {
        let [primary, standby] = ["postgres"; 2].map(sandbox::scratch_path);
        let url = start(&primary).await;
        script(&["standby", &standby, &primary]).await;
        let ports = [url.port().unwrap(), start(&standby).await.port().unwrap()];
        Database { primary, standby, url, ports }
    }

    /// A cable to each server, and a URL that names both cables.
    pub async fn connect(&self) -> (String, [Cable; 2]) {
        let cables = [Cable::to(self.ports[0]).await, Cable::to(self.ports[1]).await];
        let (user, password, path) = (self.url.username(), self.url.password().unwrap(), self.url.path());
        let [one, other] = cables.each_ref().map(|cable| cable.port);
        (format!("postgres://{user}:{password}@127.0.0.1:{one},127.0.0.1:{other}{path}"), cables)
    }

    pub async fn crash_and_restart(&self, downtime: Duration) {
        script(&["kill", &self.primary]).await;
        tokio::time::sleep(downtime).await;
        start(&self.primary).await;
    }

    /// The primary is lost with its disk. A new standby takes its port.
    pub async fn fail_over(&mut self) {
        let port = start(&self.primary).await.port().unwrap().to_string();
        script(&["kill", &self.primary]).await;
        script(&["remove", &self.primary]).await;
        script(&["promote", &self.standby]).await;
        std::mem::swap(&mut self.primary, &mut self.standby);
        script(&["standby", &self.standby, &self.primary, &port]).await;
    }
}
