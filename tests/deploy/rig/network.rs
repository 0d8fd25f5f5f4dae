//! A fresh broker at the addresses that the manifests name.

use reqwest::Method;
use serde_json::{Value, json};

use super::tool::setting;
use crate::harness::vhost::{http_client, request};
use crate::harness::wait::eventually;
use crate::harness::{Broker, Client, Relay, message, table, text};

pub async fn get(url: &str) -> Result<(u16, String), String> {
    let response = http_client().get(url).send().await.map_err(|error| error.to_string())?;
    Ok((response.status().as_u16(), response.text().await.map_err(|error| error.to_string())?))
}

/// Gives the body.
pub async fn wait_for_status(port: u16, path: &str, wanted: u16) -> String {
    let url = format!("http://127.0.0.1:{port}{path}");
    eventually(&format!("{url} to say {wanted}"), async || match get(&url).await? {
        (status, body) if status == wanted => Ok(body),
        other => Err(format!("{other:?}")),
    })
    .await
}

/// The broker answers at 5671, 5672 and 15672 for as long as the test runs. It has an empty default vhost,
/// and no user `holdover`.
pub struct Network(());

impl Network {
    pub async fn new() -> Network {
        // Outside the script's network, these ports may be those of a broker that matters.
        setting("TOOLS");
        let ports = Broker::shared().await.ports;
        for (usual, actual) in [(5671, ports.amqps), (5672, ports.amqp), (15672, ports.management)] {
            Relay::at(usual, actual).await;
        }
        let network = Network(());
        network.api(Method::DELETE, "vhosts/%2f", json!({})).await;
        network.api(Method::PUT, "vhosts/%2f", json!({})).await;
        network.api(Method::DELETE, "users/holdover", json!({})).await;
        network
    }

    pub async fn api(&self, method: Method, path: &str, body: Value) {
        let status = request(15672, method.clone(), path).json(&body).send().await.unwrap().status();
        assert!(status.is_success() || (method == Method::DELETE && status == 404), "{method} {path}: {status}");
    }

    /// Creates Holdover's user with the permissions of the `set_permissions` command in the manual.
    pub async fn add_user_as_documented(&self, password: &str) {
        let manual = super::read("docs/operating.md");
        let command = manual.lines().find(|line| line.contains("rabbitmqctl set_permissions")).unwrap();
        let patterns: Vec<_> = command.split('\'').skip(1).step_by(2).collect();
        let permissions = json!({ "configure": patterns[0], "write": patterns[1], "read": patterns[2] });
        self.api(Method::PUT, "users/holdover", json!({ "password": password, "tags": "" })).await;
        self.api(Method::PUT, "permissions/%2f/holdover", permissions).await;
    }

    /// Sends a message, and one with a key, through the front of the exchange `delayed`.
    pub async fn assert_front_delays(&self) {
        round_trip(&Client::connect("amqp://guest:guest@127.0.0.1:5672/%2f").await, "holdover.to.delayed").await;
    }

    /// The same, as an application written for the plugin would.
    pub async fn assert_port_delays(&self, port: u16) {
        let client = Client::connect(&format!("amqp://guest:guest@127.0.0.1:{port}/%2f")).await;
        let kind = lapin::ExchangeKind::Custom("x-delayed-message".into());
        let durable = lapin::options::ExchangeDeclareOptions { durable: true, ..Default::default() };
        let arguments = table([("x-delayed-type", text("topic"))]);
        client.channel.exchange_declare("delayed".into(), kind, durable, arguments).await.unwrap();
        round_trip(&client, "delayed").await;
    }
}

async fn round_trip(client: &Client, exchange: &str) {
    let mut inbox = client.subscribe("inbox", "delayed", "#").await;
    for message in [message("hello"), message("hello").key("greeting")] {
        let sent = client.send(message.to(exchange).delay(200)).await;
        inbox.expect("hello").await.assert_on_time(sent + 200);
    }
    client.disconnect().await;
}
