//! A queue that lasts as long as its connection, and the exchange that leads to it.

use crate::amqp::protocol::{AMQPClass, basic, exchange, queue};
use crate::amqp::{BrokerError, Link};

pub struct Mailbox<'a> {
    /// A direct exchange. One with the queue's name goes with the queue.
    pub exchange: &'a str,
    pub routing_key: &'a str,
    pub queue: &'a str,
}

impl Mailbox<'_> {
    /// Opens a channel, and consumes the mailbox on it without acknowledgements.
    pub async fn open(&self, link: &mut Link, channel: u16) -> Result<(), BrokerError> {
        link.open_channel(channel).await?;
        self.declare(link, channel).await?;
        let consume = basic::Consume { queue: self.queue.into(), no_ack: true, ..Default::default() };
        link.call(channel, AMQPClass::Basic(basic::AMQPMethod::Consume(consume))).await.map(drop)
    }

    pub async fn declare(&self, link: &mut Link, channel: u16) -> Result<(), BrokerError> {
        let (exchange, queue, is_shared) = (self.exchange.into(), self.queue.into(), self.exchange != self.queue);
        let way = exchange::Declare {
            exchange,
            kind: "direct".into(),
            durable: is_shared,
            auto_delete: !is_shared,
            ..Default::default()
        };
        let own = queue::Declare { queue, exclusive: true, ..Default::default() };
        link.call(channel, AMQPClass::Exchange(exchange::AMQPMethod::Declare(way))).await?;
        link.call(channel, AMQPClass::Queue(queue::AMQPMethod::Declare(own))).await?;
        self.bind(link, channel).await
    }

    /// Binds the queue to an exchange of any type that exists already.
    pub async fn bind(&self, link: &mut Link, channel: u16) -> Result<(), BrokerError> {
        let (queue, exchange, routing_key) = (self.queue.into(), self.exchange.into(), self.routing_key.into());
        let bind = queue::Bind { queue, exchange, routing_key, ..Default::default() };
        link.call(channel, AMQPClass::Queue(queue::AMQPMethod::Bind(bind))).await.map(drop)
    }
}
