//! PostgreSQL servers, run by `scripts/postgres`.

use super::broker::finish;
use super::sandbox::{self, scratch_path};
use super::tls::Authority;
use super::vhost::SECRET;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/postgres");

/// A server with the database `app`, owned by the user `app`, who has no other rights. Gone when dropped.
pub struct Postgres {
    dir: String,
    pub port: u16,
}

impl Postgres {
    pub async fn new() -> Postgres {
        Postgres::boot(scratch_path("postgres")).await
    }

    /// With a certificate for `localhost`.
    pub async fn with_tls(authority: &Authority) -> Postgres {
        let dir = scratch_path("postgres");
        authority.write_server_files(format!("{dir}/tls").as_ref());
        Postgres::boot(dir).await
    }

    async fn boot(dir: String) -> Postgres {
        let server = Postgres::launch(dir, "start", &[]).await;
        server.sql(&format!("CREATE ROLE app LOGIN PASSWORD '{SECRET}'")).await;
        server.sql("CREATE DATABASE app OWNER app").await;
        server
    }

    pub async fn synchronous_standby(&self) -> Postgres {
        Postgres::launch(scratch_path("postgres"), "standby", &[&self.dir]).await
    }

    async fn launch(dir: String, verb: &str, args: &[&str]) -> Postgres {
        let mut server = Postgres { dir, port: 0 };
        let url = server.script(verb, args).await;
        server.port = url.trim().trim_end_matches("/postgres").rsplit(':').next().unwrap().parse().unwrap();
        server
    }

    pub fn url(&self) -> String {
        Postgres::url_at(&format!("127.0.0.1:{}", self.port))
    }

    pub fn url_at(hosts: &str) -> String {
        format!("postgres://app:{SECRET}@{hosts}/app")
    }

    /// As the superuser.
    pub async fn sql(&self, sql: &str) -> String {
        self.script("sql", &["-c", sql]).await
    }

    /// One of the script's verbs: `stop`, `start`, `kill`, `freeze`, `thaw` or `promote`.
    pub async fn run(&self, verb: &str) {
        self.script(verb, &[]).await;
    }

    async fn script(&self, verb: &str, args: &[&str]) -> String {
        let mut command = sandbox::command(SCRIPT);
        command.args([verb, &self.dir]).args(args);
        finish(command).await
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = std::fs::read_to_string(format!("{}/log", self.dir)).unwrap_or_default();
            log.lines().filter(|line| line.contains("ERROR")).take(40).for_each(|line| eprintln!("postgres: {line}"));
        }
        let _ = sandbox::command(SCRIPT).args(["remove", &self.dir]).output();
    }
}
