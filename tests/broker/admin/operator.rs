//! Someone with a sidecar's token, who uses its API and the command line.

use std::process::Stdio;

use reqwest::Method;
use serde_json::Value;

use super::schema;
use crate::harness::vhost::http_client;
use crate::harness::*;

pub const BINARY: &str = env!("CARGO_BIN_EXE_holdover");

pub struct Operator {
    pub address: String,
    pub url: String,
    pub token: String,
    pub openapi: Value,
    variables: [(&'static str, String); 2],
}

pub struct Ran {
    pub exit: Exit,
    pub stdout: Vec<u8>,
}

impl Operator {
    pub async fn of(holdover: &Holdover, settings: &Settings) -> Operator {
        let token = std::fs::read_to_string(format!("{}/token", settings.get("data-dir"))).unwrap();
        Operator::with_token(holdover, settings, token.trim()).await
    }

    pub async fn with_token(holdover: &Holdover, settings: &Settings, token: &str) -> Operator {
        let address = holdover.address("http").await;
        let url = format!("http://{address}");
        let openapi = http_client().get(format!("{url}/api/v1/openapi.json")).bearer_auth(token).send().await.unwrap();
        let variables =
            [("HOLDOVER_HTTP_LISTEN", address.clone()), ("HOLDOVER_DATA_DIR", settings.get("data-dir").into())];
        Operator { address, url, token: token.into(), openapi: openapi.json().await.unwrap(), variables }
    }

    pub fn request(&self, method: Method, target: &str) -> reqwest::RequestBuilder {
        http_client().request(method, format!("{}/api/v1{target}", self.url)).bearer_auth(&self.token)
    }

    /// Every answer is held against the OpenAPI document.
    pub async fn call(&self, method: Method, target: &str, body: &str) -> (u16, Value) {
        let response = self.request(method.clone(), target).body(body.to_owned()).send().await.unwrap();
        let (status, answer) = (response.status().as_u16(), response.json().await.unwrap());
        let path = target.split('?').next().unwrap();
        let path = if path.starts_with("/messages/") { "/messages/{id}" } else { path };
        let responses = &self.openapi["paths"][path][method.as_str().to_lowercase()]["responses"];
        let content = &responses[if status == 200 { "200" } else { "default" }]["content"];
        schema::assert_valid(&self.openapi, &content["application/json"]["schema"], &answer);
        (status, answer)
    }

    pub async fn get(&self, target: &str) -> Value {
        self.succeed(Method::GET, target).await
    }

    pub async fn post(&self, target: &str) -> Value {
        self.succeed(Method::POST, target).await
    }

    async fn succeed(&self, method: Method, target: &str) -> Value {
        let (status, answer) = self.call(method, target, "").await;
        assert_eq!(status, 200, "{target}: {answer}");
        answer
    }

    /// The bodies of a page of messages.
    pub async fn bodies(&self, target: &str) -> Vec<String> {
        bodies(self.get(target).await["messages"].as_array().unwrap())
    }

    /// Runs a command as on the sidecar's own host, where the variables of `holdover run` are set.
    pub async fn run(&self, arguments: &str) -> Ran {
        self.feed(arguments, b"").await
    }

    pub async fn feed(&self, arguments: &str, input: &[u8]) -> Ran {
        let mut command = self.command(BINARY);
        command.args(arguments.split(' '));
        finish(command, input).await
    }

    pub fn command(&self, program: &str) -> std::process::Command {
        let mut command = sandbox::command(program);
        command.envs(self.variables.clone());
        command
    }
}

pub async fn finish(mut command: std::process::Command, input: &[u8]) -> Ran {
    command.stdin(Stdio::from(std::fs::File::open(scratch_file(input)).unwrap()));
    let output = within("a command to end", tokio::process::Command::from(command).output()).await.unwrap();
    let both = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into();
    Ran { exit: Exit { code: output.status.code(), output: both }, stdout: output.stdout }
}

pub fn bodies(messages: &[Value]) -> Vec<String> {
    messages.iter().map(|message| message["body"].as_str().unwrap().into()).collect()
}

impl Ran {
    #[track_caller]
    pub fn assert(&self, code: i32, words: &[&str]) -> &Self {
        self.exit.assert(code, words);
        self
    }

    pub fn json_lines(&self) -> Vec<Value> {
        str::from_utf8(&self.stdout).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.stdout).unwrap_or_else(|_| panic!("not JSON: {}", self.exit.output))
    }
}
