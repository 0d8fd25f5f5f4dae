//! An application's side of the broker: lapin, with confirms on.

use lapin::options::{BasicPublishOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::FieldTable;
use lapin::{Channel, Confirmation, Connection, ExchangeKind};

use super::inbox::Inbox;
use super::message::{Message, now_ms, table, text};
use super::wait::{eventually, within};

pub struct Client {
    connection: Connection,
    pub channel: Channel,
}

impl Client {
    pub async fn connect(url: &str) -> Client {
        let connection = Connection::connect(url, Default::default());
        let connection = within("a connection", connection).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        Client { connection, channel }
    }

    pub async fn disconnect(&self) {
        self.connection.close(200, "done".into()).await.unwrap();
    }

    /// Declares a durable topic exchange.
    pub async fn declare_exchange(&self, name: &str) {
        let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
        self.channel.exchange_declare(name.into(), ExchangeKind::Topic, options, table([])).await.unwrap();
    }

    pub async fn delete_exchange(&self, name: &str) {
        let deleted = self.channel.exchange_delete(name.into(), Default::default());
        deleted.await.unwrap();
    }

    pub async fn declare_queue(&self, name: &str, arguments: FieldTable) {
        self.channel.queue_declare(name.into(), QueueDeclareOptions::durable(), arguments).await.unwrap();
    }

    pub async fn declare_quorum_queue(&self, name: &str) {
        let arguments = table([("x-queue-type", text("quorum"))]);
        self.declare_queue(name, arguments).await;
    }

    pub async fn delete_queue(&self, name: &str) {
        let deleted = self.channel.queue_delete(name.into(), Default::default());
        deleted.await.unwrap();
    }

    pub async fn bind(&self, queue: &str, exchange: &str, pattern: &str) {
        let (queue, exchange, pattern) = (queue.into(), exchange.into(), pattern.into());
        self.channel.queue_bind(queue, exchange, pattern, Default::default(), table([])).await.unwrap();
    }

    pub async fn consume(&self, queue: &str) -> Inbox {
        Inbox::consume(self.new_channel().await, queue).await
    }

    /// Declares a queue, binds it and consumes it.
    pub async fn subscribe(&self, queue: &str, exchange: &str, pattern: &str) -> Inbox {
        self.declare_queue(queue, table([])).await;
        self.bind(queue, exchange, pattern).await;
        self.consume(queue).await
    }

    pub async fn new_channel(&self) -> Channel {
        self.connection.create_channel().await.unwrap()
    }

    /// Waits until the queue exists and is as `wanted`.
    pub async fn wait_for_queue(&self, name: &str, wanted: impl Fn(&lapin::Queue) -> bool) {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        eventually(&format!("the queue {name}"), async || {
            let channel = self.new_channel().await;
            match channel.queue_declare(name.into(), passive, table([])).await {
                Ok(queue) if wanted(&queue) => Ok(()),
                other => Err(format!("{other:?}")),
            }
        })
        .await;
    }

    /// Publishes, and waits for the confirm. Gives the time just before publishing.
    pub async fn send(&self, message: Message) -> i64 {
        self.send_all([message]).await
    }

    pub async fn send_all(&self, messages: impl IntoIterator<Item = Message>) -> i64 {
        let sent = now_ms();
        for confirmation in self.try_send_all(messages).await {
            assert_eq!(confirmation.unwrap(), Confirmation::Ack(None));
        }
        sent
    }

    /// Sends a message again and again until a queue takes it, for a route that is being repaired.
    pub async fn send_once_routable(&self, message: Message) {
        let message = message.mandatory();
        eventually("a route", async || {
            let channel = self.new_channel().await;
            channel.confirm_select(Default::default()).await.unwrap();
            match async { publish(&channel, message.clone()).await?.await }.await {
                Ok(Confirmation::Ack(None)) => Ok(()),
                other => Err(format!("{other:?}")),
            }
        })
        .await;
    }

    pub async fn try_send_all(&self, messages: impl IntoIterator<Item = Message>) -> Vec<lapin::Result<Confirmation>> {
        within("confirms", async {
            let mut in_flight = Vec::new();
            for message in messages {
                in_flight.push(publish(&self.channel, message).await);
            }
            let mut outcomes = Vec::new();
            for confirm in in_flight {
                outcomes.push(async { confirm?.await }.await);
            }
            outcomes
        })
        .await
    }
}

async fn publish(channel: &Channel, message: Message) -> lapin::Result<lapin::PublisherConfirm> {
    let options = BasicPublishOptions { mandatory: message.mandatory, ..Default::default() };
    let (exchange, key) = (message.exchange.into(), message.routing_key.into());
    channel.basic_publish(exchange, key, options, &message.body, message.properties).await
}
