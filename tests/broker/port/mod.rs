//! The AMQP port, as applications written for the plugin use it.

mod access;
mod bare;
mod bindings;
mod declaring;
mod limits;
mod publishing;
mod tls;
mod transparency;

use lapin::options::ExchangeDeclareOptions;
use lapin::types::FieldTable;
use lapin::{Channel, ExchangeKind};

use crate::harness::*;

/// Delayed by a declare on the port, and bound to the scene's inbox.
pub const DELAYED: &str = "later";

/// A scene, and an application on Holdover's port.
pub struct PortScene {
    pub app: Client,
    pub scene: Scene,
}

impl PortScene {
    pub async fn new() -> Self {
        Self::from(Scene::new().await).await
    }

    pub async fn from(scene: Scene) -> Self {
        let app = Client::connect(&url(&scene, "guest:guest").await).await;
        declare_delayed(&app.channel, DELAYED, "topic").await.unwrap();
        app.bind(QUEUE, DELAYED, "#").await;
        Self { app, scene }
    }

    pub async fn connect(&self, login: &str) -> Client {
        Client::connect(&url(&self.scene, login).await).await
    }
}

pub async fn url(scene: &Scene, login: &str) -> String {
    format!("amqp://{login}@{}/{}", scene.holdover.address("amqp").await, scene.vhost.name)
}

pub fn later(body: impl Into<Vec<u8>>, delay: i64) -> Message {
    message(body).to(DELAYED).delay(delay)
}

pub async fn declare_with(channel: &Channel, name: &str, arguments: FieldTable) -> lapin::Result<()> {
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    channel.exchange_declare(name.into(), ExchangeKind::Custom("x-delayed-message".into()), durable, arguments).await
}

pub async fn declare_delayed(channel: &Channel, name: &str, kind: &str) -> lapin::Result<()> {
    declare_with(channel, name, table([("x-delayed-type", text(kind))])).await
}

/// Publishes without waiting for a confirm.
pub async fn fire(channel: &Channel, message: Message) {
    let (exchange, key) = (message.exchange.into(), message.routing_key.into());
    channel.basic_publish(exchange, key, Default::default(), &message.body, message.properties).await.unwrap();
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(outcome: lapin::Result<T>, code: u16, words: &[&str]) {
    let error = holdover::amqp::BrokerError::from(outcome.unwrap_err());
    assert!(error.has_code(code) && words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

/// Publishes, expecting the channel to be closed over it.
pub async fn assert_publish_refused(client: Client, message: Message, code: u16, words: &[&str]) {
    assert_refused(client.try_send_all([message]).await.remove(0), code, words);
    // Only the channel is gone.
    client.new_channel().await;
}
