//! Finds out whether the broker stamps each message with its own time, so that a delay can count from then.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use lapin::types::FieldTable;
use tokio::sync::watch;

use crate::amqp::method::Publish;
use crate::amqp::protocol::{AMQPClass, exchange, queue};
use crate::amqp::{Broker, BrokerError, Event, Link};
use crate::clock::Millis;
use crate::message::death::DEATHS;
use crate::message::properties::{Properties, Property};
use crate::message::table::{self, Entry, Table, Value};
use crate::topology::names;

const STAMP: &str = "timestamp_in_ms";
/// Under an alarm the probe gets no answer.
const PATIENCE: Duration = Duration::from_secs(2);
/// Keeps the drift between the two clocks below the probe's own round trip.
const REFRESH: Duration = Duration::from_secs(10);

/// The broker's time was at least `stamp` at the moment `seen`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BrokerClock {
    stamp: Millis,
    seen: Instant,
}

impl BrokerClock {
    /// How long ago, at least, the broker received a message. Does not depend on the two wall clocks agreeing.
    pub fn age(self, headers: Table<'_>, now: Instant) -> Millis {
        // Dead-lettering does not stamp again.
        let stamp = stamp_of(headers).filter(|_| headers.get(DEATHS).is_none());
        let broker_now = self.stamp + now.duration_since(self.seen).as_millis() as Millis;
        stamp.map_or(0, |stamp| broker_now.saturating_sub(stamp.saturating_add(1)))
    }

    /// `Some(None)` if the broker leaves a client's stamp as it is, and `None` if it did not answer.
    pub async fn read(broker: &Broker, vhost: &str) -> Option<Option<Self>> {
        tokio::time::timeout(PATIENCE, probe(broker, vhost)).await.ok()?.ok()
    }

    pub async fn follow(broker: &Broker, vhost: &str, latest: &watch::Sender<Option<Self>>) -> Infallible {
        loop {
            tokio::time::sleep(REFRESH).await;
            let reading = Self::read(broker, vhost).await;
            latest.send_replace(reading.unwrap_or_default());
            if reading == Some(None) {
                return std::future::pending().await;
            }
        }
    }
}

fn stamp_of(headers: Table<'_>) -> Option<Millis> {
    headers.get(STAMP)?.as_integer()?.try_into().ok()
}

/// Sends a message with a false stamp through a queue of its own.
async fn probe(broker: &Broker, vhost: &str) -> Result<Option<BrokerClock>, BrokerError> {
    let name = format!("{}probe.{:016x}", names::PREFIX, rand::random::<u64>());
    let mut link = Link::connect(broker, vhost, "clock probe").await?;
    link.open_channel(1).await?;
    let short = || name.as_str().into();
    let setup = [
        AMQPClass::Queue(queue::AMQPMethod::Declare(queue::Declare {
            queue: short(),
            exclusive: true,
            ..Default::default()
        })),
        AMQPClass::Exchange(exchange::AMQPMethod::Declare(exchange::Declare {
            exchange: short(),
            kind: "fanout".into(),
            auto_delete: true,
            ..Default::default()
        })),
        AMQPClass::Queue(queue::AMQPMethod::Bind(queue::Bind {
            queue: short(),
            exchange: short(),
            ..Default::default()
        })),
    ];
    for request in setup {
        link.call(1, request).await?;
    }
    link.consume(1, &name, 1, FieldTable::default()).await?;

    let headers = table::encode([Entry::new(STAMP, Value { tag: b'l', data: &[0; 8] })]);
    let properties = Properties::default().with(Property::Headers, &headers[..]).encode();
    link.outbox().publish(1, Publish::to(name.as_bytes(), b""), &properties, b"");
    let content = loop {
        if let Event::Content(content) = link.next().await? {
            break content;
        }
    };
    let seen = Instant::now();
    let stamp = stamp_of(Properties::parse(content.properties())?.headers()?).filter(|stamp| *stamp > 0);
    link.close().await;
    Ok(stamp.map(|stamp| BrokerClock { stamp, seen }))
}
