//! What arrives in a queue, and when.

use lapin::options::BasicConsumeOptions;
use lapin::types::AMQPValue;
use lapin::{BasicProperties, Channel};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;

use super::message::{now_ms, table};
use super::wait::within;

/// Tells "on time" from "waited for something else". Punctuality is the benchmark's business.
const LATE_MS: i64 = 10_000;

pub struct Inbox(mpsc::UnboundedReceiver<Arrival>);

pub struct Arrival {
    pub at: i64,
    pub exchange: String,
    pub routing_key: String,
    pub properties: BasicProperties,
    pub body: Vec<u8>,
}

impl Inbox {
    pub(super) async fn consume(channel: Channel, queue: &str) -> Inbox {
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let consumer = channel.basic_consume(queue.into(), "".into(), options, table([]));
        let mut consumer = consumer.await.unwrap();
        let (sender, receiver) = mpsc::unbounded_channel();
        // A task of its own notes the time, so that an early message shows even if it is read late.
        tokio::spawn(async move {
            while let Some(Ok(delivery)) = consumer.next().await {
                let _ = sender.send(Arrival {
                    at: now_ms(),
                    exchange: delivery.exchange.to_string(),
                    routing_key: delivery.routing_key.to_string(),
                    properties: delivery.properties,
                    body: delivery.data,
                });
            }
        });
        Inbox(receiver)
    }

    pub async fn next(&mut self) -> Arrival {
        let arrival = within("a message", self.0.recv()).await;
        arrival.expect("the consumer has ended")
    }

    /// The next message, which must have this body.
    pub async fn expect(&mut self, body: &str) -> Arrival {
        let arrival = self.next().await;
        assert_eq!(arrival.text(), body);
        arrival
    }

    pub async fn take(&mut self, count: usize) -> Vec<Arrival> {
        let mut arrivals = Vec::new();
        while arrivals.len() < count {
            arrivals.push(self.next().await);
        }
        arrivals
    }

    /// Everything that comes before the message with this body.
    pub async fn until(&mut self, body: &str) -> Vec<Arrival> {
        let mut arrivals = Vec::new();
        loop {
            match self.next().await {
                last if last.body == body.as_bytes() => return arrivals,
                arrival => arrivals.push(arrival),
            }
        }
    }
}

impl Arrival {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// The body of a numbered message.
    pub fn number(&self) -> usize {
        self.text().trim().parse().unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&AMQPValue> {
        self.properties.headers().as_ref()?.inner().get(name)
    }

    /// In alphabetical order.
    pub fn header_names(&self) -> Vec<&str> {
        let headers = self.properties.headers().iter().flatten();
        headers.map(|(name, _)| name.as_str()).collect()
    }

    pub fn id(&self) -> String {
        match self.header("x-holdover-id") {
            Some(AMQPValue::LongString(id)) => id.to_string(),
            other => panic!("x-holdover-id is {other:?}"),
        }
    }

    #[track_caller]
    pub fn assert_not_before(&self, due: i64) {
        let early = due - self.at;
        assert!(early <= 0, "{:.40} came {early} ms early", self.text());
    }

    #[track_caller]
    pub fn assert_on_time(&self, due: i64) {
        self.assert_not_before(due);
        let late = self.at - due;
        assert!(late < LATE_MS, "{:.40} came {late} ms late", self.text());
    }
}
