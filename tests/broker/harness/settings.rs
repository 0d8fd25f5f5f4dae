//! The command line and environment of `holdover run`.

use super::holdover::{BINARY, Exit, Holdover};
use super::sandbox::{self, scratch_path};

/// Reusing one value restarts Holdover on the same data.
#[derive(Clone)]
pub struct Settings {
    flags: Vec<(String, String)>,
    variables: Vec<(String, String)>,
    prelude: String,
}

impl Settings {
    pub fn none() -> Settings {
        Settings { flags: Vec::new(), variables: Vec::new(), prelude: ":".into() }
    }

    /// Ephemeral ports and a new data folder.
    pub fn new(amqp_url: &str) -> Settings {
        Settings::none()
            .set("amqp-url", amqp_url)
            .set("data-dir", &scratch_path("data"))
            .set("http-listen", "127.0.0.1:0")
            .set("proxy-listen", "127.0.0.1:0")
            .set("log-format", "json")
            .set("min-free-disk", "1MiB")
    }

    pub fn set(self, flag: &str, value: &str) -> Settings {
        self.without(flag).and(flag, value)
    }

    /// Repeats a flag.
    pub fn and(mut self, flag: &str, value: &str) -> Settings {
        self.flags.push((flag.into(), value.into()));
        self
    }

    pub fn without(mut self, flag: &str) -> Settings {
        self.flags.retain(|(name, _)| name != flag);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Settings {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// A line of shell to run first, for what a process inherits: its umask, ignored signals.
    pub fn after(mut self, shell: &str) -> Settings {
        self.prelude = shell.into();
        self
    }

    pub fn get(&self, flag: &str) -> &str {
        &self.flags.iter().find(|(name, _)| name == flag).unwrap().1
    }

    /// Starts Holdover, and waits until it is ready.
    pub async fn start(&self) -> Holdover {
        let holdover = self.spawn();
        holdover.wait_until_ready().await;
        holdover
    }

    /// Runs a Holdover that is expected to give up by itself.
    pub async fn run_to_exit(&self) -> Exit {
        self.spawn().wait_for_exit().await
    }

    pub fn spawn(&self) -> Holdover {
        let mut command = sandbox::command("sh");
        let script = format!(r#"{}; exec "$0" run "$@""#, self.prelude);
        command.args(["-c", &script, BINARY]);
        for (flag, value) in &self.flags {
            command.arg(format!("--{flag}={value}"));
        }
        command.envs(self.variables.iter().cloned());
        Holdover::spawn(command)
    }
}
