//! The AMQP plumbing that the examples share. Nothing here is particular to Holdover.

#![allow(dead_code, reason = "each example uses a part")]

use std::time::Duration;

use lapin::message::Delivery;
use lapin::options::{BasicPublishOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Connection, Consumer};
use tokio::time::{sleep, timeout};
use tokio_stream::StreamExt;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PATIENCE: Duration = Duration::from_secs(60);
const ADVICE: &str = "is `holdover run --config examples/holdover.toml` running?";

pub fn amqp_url() -> String {
    std::env::var("HOLDOVER_AMQP_URL").unwrap_or_else(|_| "amqp://localhost:5672/%2f".into())
}

pub struct Broker {
    connection: Connection,
    channel: Channel,
}

impl Broker {
    pub async fn connect(url: &str) -> Result<Self> {
        let connection = Connection::connect(url, Default::default()).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        Ok(Self { connection, channel })
    }

    pub async fn declare(&self, queue: &str, arguments: FieldTable) -> Result<lapin::Queue> {
        Ok(self.channel.queue_declare(queue.into(), QueueDeclareOptions::durable(), arguments).await?)
    }

    /// Declares a TTL queue, and waits until Holdover has adopted it. An application need not wait.
    pub async fn declare_adopted(&self, queue: &str, arguments: FieldTable) -> Result<()> {
        let adopted = async {
            while self.declare(queue, arguments.clone()).await?.consumer_count() == 0 {
                sleep(Duration::from_millis(100)).await;
            }
            Ok(())
        };
        timeout(PATIENCE, adopted).await.map_err(|_| format!("{queue} is not adopted; {ADVICE}"))?
    }

    pub async fn bind(&self, queue: &str, exchange: &str, key: &str) -> Result<()> {
        Ok(self.channel.queue_bind(queue.into(), exchange.into(), key.into(), Default::default(), table([])).await?)
    }

    /// Declares a plain queue and consumes it.
    pub async fn consume(&self, queue: &str) -> Result<Consumer> {
        self.declare(queue, table([])).await?;
        Ok(self.channel.basic_consume(queue.into(), "".into(), Default::default(), table([])).await?)
    }

    /// Publishes a persistent message, and waits until a queue has it.
    pub async fn publish(&self, exchange: &str, key: &str, properties: BasicProperties, body: &str) -> Result<()> {
        let (options, properties) =
            (BasicPublishOptions { mandatory: true, ..Default::default() }, properties.with_delivery_mode(2));
        let confirm = self.channel.basic_publish(exchange.into(), key.into(), options, body.as_bytes(), properties);
        match confirm.await?.await? {
            Confirmation::Ack(None) => Ok(()),
            _ => Err("the broker did not take a message".into()),
        }
    }

    pub async fn close(self) -> Result<()> {
        self.channel.close(200, "done".into()).await?;
        Ok(self.connection.close(200, "done".into()).await?)
    }
}

/// The next delivery, and its body as text.
pub async fn next(consumer: &mut Consumer) -> Result<(Delivery, String)> {
    let delivery = timeout(PATIENCE, consumer.next()).await.map_err(|_| format!("no message came; {ADVICE}"))?;
    let delivery = delivery.ok_or("the queue was deleted")??;
    let body = String::from_utf8_lossy(&delivery.data).into_owned();
    Ok((delivery, body))
}

pub fn header<'a>(delivery: &'a Delivery, name: &str) -> Option<&'a AMQPValue> {
    delivery.properties.headers().as_ref()?.inner().get(name)
}

pub fn table<const N: usize>(entries: [(&str, AMQPValue); N]) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in entries {
        table.insert(name.into(), value);
    }
    table
}

pub fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}
