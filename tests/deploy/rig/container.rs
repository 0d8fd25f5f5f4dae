//! Runs the installed binary as its image would: with the Dockerfile's user and variables, as process 1,
//! on a read-only root that holds the system's libraries and nothing of the checkout.

use std::collections::BTreeMap;

use rustix::process::{Pid, Signal, kill_process};

use super::tool::{Tool, path, read, setting};
use crate::harness::sandbox::{self, scratch_path};
use crate::harness::{Exit, Holdover};

/// The arguments of each instruction of this name in the image's last stage.
pub fn dockerfile(instruction: &str) -> Vec<String> {
    let text = read("deploy/Dockerfile");
    let lines = text.rsplit("\nFROM ").next().unwrap().lines();
    lines.filter_map(|line| Some(line.strip_prefix(instruction)?.strip_prefix(' ')?.into())).collect()
}

#[derive(Clone)]
pub struct Container {
    pub entrypoint: Vec<String>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Arguments of bwrap.
    mounts: Vec<String>,
}

impl Container {
    pub fn of_image() -> Container {
        let list = |instruction| serde_json::from_str(&dockerfile(instruction)[0]).unwrap();
        let variable = |line: String| line.split_once('=').map(|(name, value)| (name.into(), value.into())).unwrap();
        let env = dockerfile("ENV").into_iter().map(variable).collect();
        Container { entrypoint: list("ENTRYPOINT"), args: list("CMD"), env, mounts: Vec::new() }
    }

    /// Mounts a new volume, and gives its folder.
    pub fn volume(&mut self, at: &str) -> String {
        let folder = scratch_path("volume");
        std::fs::create_dir(&folder).unwrap();
        self.mounts.extend(["--bind".into(), folder.clone(), at.into()]);
        folder
    }

    pub fn mount_read_only(&mut self, source: &str, at: &str) {
        self.mounts.extend(["--ro-bind", source, at].map(Into::into));
    }

    /// Another command with the same variables and volumes, as by `exec`.
    pub async fn exec(&self, command: &[&str]) -> Exit {
        let entrypoint = command.iter().map(|word| word.to_string()).collect();
        Container { entrypoint, args: Vec::new(), ..self.clone() }.start().process.wait_for_exit().await
    }

    pub fn start(&self) -> Running {
        let user = dockerfile("USER").remove(0);
        let (uid, gid) = user.split_once(':').unwrap();
        let mut command = sandbox::command("bwrap");
        command.args(["--unshare-user", "--uid", uid, "--gid", gid, "--cap-drop", "ALL"]);
        command.args(["--unshare-pid", "--as-pid-1", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]);
        for system in ["/usr", "/bin", "/lib", "/lib64", "/etc/hosts", "/etc/ssl/certs"] {
            command.args(["--ro-bind-try", system, system]);
        }
        command.args(["--tmpfs", "/usr/local", "--ro-bind", &setting("BINARY"), "/usr/local/bin/holdover"]);
        command.args(["--ro-bind", &path("deploy/holdover-supervise"), "/usr/local/bin/holdover-supervise"]);
        command.args(&self.mounts).args(["--remount-ro", "/usr/local", "--remount-ro", "/", "--chdir", "/"]);
        command.args(["--clearenv", "--setenv", "PATH", "/usr/local/bin:/usr/bin:/bin"]);
        for (name, value) in &self.env {
            command.args(["--setenv", name, value]);
        }
        command.arg("--").args(&self.entrypoint).args(&self.args);
        Running { process: Holdover::spawn(command) }
    }
}

pub struct Running {
    /// The sandbox's process, which has the container's output and exit status.
    pub process: Holdover,
}

impl Running {
    /// Signals the container's process 1 at depth 1, and its child at depth 2.
    pub async fn signal(&self, depth: usize, signal: Signal) {
        let mut pid = self.process.pid().as_raw_nonzero().to_string();
        for _ in 0..depth {
            pid = Tool::new("pgrep", &["--parent", &pid]).run().await.trim().into();
        }
        kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).unwrap();
    }

    /// SIGTERM, which must reach Holdover and end in success.
    pub async fn stop(mut self) {
        self.signal(1, Signal::TERM).await;
        self.process.wait_for_exit().await.assert(0, &["stopped"]);
    }
}
