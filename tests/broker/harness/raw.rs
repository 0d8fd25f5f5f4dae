//! A client for the bytes that lapin cannot carry.

use holdover::amqp::method::{Method, Publish};
use holdover::amqp::{Broker, Event, Link, Node};

use super::message::table;
use super::vhost::Vhost;
use super::wait::within;

const CHANNEL: u16 = 1;

pub struct RawClient(Link);

pub struct RawMessage {
    pub routing_key: Vec<u8>,
    /// As on the wire: the flags, then each property that they announce.
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
}

impl RawClient {
    pub async fn consuming(vhost: &Vhost, queue: &str) -> RawClient {
        let node: Node = vhost.guest_url().parse().unwrap();
        let broker = Broker::new(node.into()).unwrap();
        let mut link = Link::connect(&broker, &vhost.name, "test").await.unwrap();
        link.open_channel(CHANNEL).await.unwrap();
        link.consume(CHANNEL, queue, 0, table([])).await.unwrap();
        RawClient(link)
    }

    /// Publishes, and gives the next delivery.
    pub async fn round_trip(&mut self, exchange: &str, message: &RawMessage) -> RawMessage {
        let publish = Publish::to(exchange.as_bytes(), &message.routing_key);
        self.0.outbox().publish(CHANNEL, publish, &message.properties, &message.body);

        let event = within("a raw message", self.0.next()).await.unwrap();
        let Event::Content(content) = event else { panic!("{event:?}") };
        let Ok(Method::Deliver(deliver)) = content.method.method() else { panic!("{content:?}") };
        RawMessage {
            routing_key: deliver.routing_key.into(),
            properties: content.properties().into(),
            body: content.body().into(),
        }
    }
}
