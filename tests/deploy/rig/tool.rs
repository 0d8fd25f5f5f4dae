//! The repository's files, command-line tools, and their JSON.

use std::process::Command;

use serde_json::Value;

use crate::harness::sandbox::{self, scratch_file};

pub fn path(in_repository: &str) -> String {
    format!("{}/{in_repository}", env!("CARGO_MANIFEST_DIR"))
}

pub fn read(in_repository: &str) -> String {
    std::fs::read_to_string(path(in_repository)).unwrap()
}

/// One of the variables that `scripts/test-deploy` sets.
pub fn setting(name: &str) -> String {
    std::env::var(format!("DEPLOY_TEST_{name}")).expect("run these tests with scripts/test-deploy")
}

#[track_caller]
pub fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no string"))
}

/// The items of a list, which may be left out.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn strings(list: &Value) -> Vec<String> {
    items(list).iter().map(|item| string(item).into()).collect()
}

pub struct Tool(Command);

impl Tool {
    pub fn new(program: &str, args: &[&str]) -> Tool {
        let mut command = sandbox::command(program);
        command.args(args);
        Tool(command)
    }

    /// A command line with no quoting in it.
    pub fn line(line: &str) -> Tool {
        let words: Vec<_> = line.split_whitespace().collect();
        Tool::new(words[0], &words[1..])
    }

    pub fn args(mut self, args: &[&str]) -> Tool {
        self.0.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Tool {
        self.0.env(name, value);
        self
    }

    pub fn input(mut self, text: &str) -> Tool {
        self.0.stdin(std::fs::File::open(scratch_file(text)).unwrap());
        self
    }

    /// Starts a server, which lasts until the value is dropped or the tests end.
    pub fn serve(self) -> Server {
        let log = scratch_file("");
        let file = std::fs::File::create(&log).unwrap();
        let mut command = tokio::process::Command::from(self.0);
        Server {
            child: command.stdout(file.try_clone().unwrap()).stderr(file).kill_on_drop(true).spawn().unwrap(),
            log,
        }
    }

    /// Standard output, or all output if it fails.
    pub async fn try_run(self) -> Result<String, String> {
        let mut command = tokio::process::Command::from(self.0);
        let output = command.output().await.unwrap_or_else(|error| panic!("{:?}: {error}", command.as_std()));
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        if output.status.success() { Ok(stdout) } else { Err(stdout + &String::from_utf8_lossy(&output.stderr)) }
    }

    pub async fn run(self) -> String {
        let command = format!("{:?}", self.0);
        self.try_run().await.unwrap_or_else(|output| panic!("{command}\n{output}"))
    }
}

pub struct Server {
    pub child: tokio::process::Child,
    log: String,
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", std::fs::read_to_string(&self.log).unwrap_or_default());
        }
    }
}
