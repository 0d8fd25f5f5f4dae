//! What AMQP cannot do with a broker that has the plugin, done through `scripts/broker`.

use std::path::Path;
use std::time::{Duration, Instant};

use tokio::process::Command;

use crate::Result;
use crate::usage::{self, Process};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/broker");

/// The folder in which the broker runs.
#[derive(Clone, Copy)]
pub struct PluginNode<'a>(pub &'a Path);

impl PluginNode<'_> {
    pub async fn pending(self) -> Result<u64> {
        let size = self.script("ctl", &["eval", "mnesia:table_info(rabbit_delayed_message:table_name(), size)."]);
        Ok(size.await?.trim().parse()?)
    }

    /// Deleting an exchange leaves its messages in the plugin, where they would slow every later trial.
    pub async fn drop_pending(self) -> Result {
        let clear = "[{atomic, ok} = mnesia:clear_table(rabbit_delayed_message:Name()) \
                     || Name <- [table_name, index_table_name]].";
        self.script("ctl", &["eval", clear]).await.map(drop)
    }

    /// Sends SIGKILL and starts again on the same data. Returns the time from that start until it is ready.
    pub async fn kill_and_restart(self) -> Result<Duration> {
        self.script("kill", &[]).await?;
        let start = Instant::now();
        self.script("start", &[]).await?;
        Ok(start.elapsed())
    }

    pub fn process(self) -> Option<Process> {
        std::fs::read_to_string(self.0.join("pid")).ok()?.trim().parse().ok().map(Process)
    }

    /// Mnesia's tables and their logs.
    pub fn disk_bytes(self) -> f64 {
        usage::allocated_bytes(&self.0.join("data"), |file| {
            file.extension().is_some_and(|extension| ["DCD", "DCL", "LOG"].iter().any(|known| extension == *known))
        })
    }

    async fn script(self, verb: &str, arguments: &[&str]) -> Result<String> {
        let output = Command::new(SCRIPT).arg(verb).arg(self.0).args(arguments).output().await?;
        if !output.status.success() {
            return Err(format!("scripts/broker {verb} failed: {}", String::from_utf8_lossy(&output.stderr)).into());
        }
        Ok(String::from_utf8(output.stdout)?)
    }
}
