//! Finds out whether the broker stamps each message with its own time, so that a delay can count from then.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::amqp::method::Publish;
use crate::amqp::{Broker, BrokerError, Event, Link};
use crate::clock::Millis;
use crate::message::death::DEATHS;
use crate::message::properties::{Properties, Property};
use crate::message::table::{self, Entry, Table, Value};
use crate::topology::{Mailbox, names};

const STAMP: &str = "timestamp_in_ms";
/// Under an alarm the probe gets no answer.
const PATIENCE: Duration = Duration::from_secs(2);
/// Keeps the drift between the two clocks below the probe's own round trip.
const REFRESH: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BrokerClock {
    /// The broker has not answered.
    #[default]
    Unknown,
    /// It leaves a client's stamp as it is, or nobody needs to know.
    Unused,
    /// Its time was at least `stamp` at the moment `seen`.
    Stamping { stamp: Millis, seen: Instant },
}

impl BrokerClock {
    /// How long ago, at least, the broker received a message. Does not depend on the two wall clocks agreeing.
    pub fn age(self, headers: Table<'_>, now: Instant) -> Millis {
        let Self::Stamping { stamp, seen } = self else { return 0 };
        let broker_now = stamp + now.duration_since(seen).as_millis() as Millis;
        // Dead-lettering does not stamp again.
        let received = stamp_of(headers).filter(|_| headers.get(DEATHS).is_none());
        received.map_or(0, |received| broker_now.saturating_sub(received.saturating_add(1)))
    }

    pub async fn read(broker: &Broker, vhost: &str) -> Self {
        tokio::time::timeout(PATIENCE, probe(broker, vhost)).await.ok().and_then(Result::ok).unwrap_or_default()
    }

    /// Keeps a reading fresh.
    pub async fn follow(broker: &Broker, vhost: &str, latest: &watch::Sender<Self>) -> Infallible {
        while *latest.borrow() != Self::Unused {
            tokio::time::sleep(REFRESH).await;
            latest.send_replace(Self::read(broker, vhost).await);
        }
        std::future::pending().await
    }
}

fn stamp_of(headers: Table<'_>) -> Option<Millis> {
    headers.get(STAMP)?.as_integer()?.try_into().ok()
}

/// Sends a message with a false stamp through a queue of its own.
async fn probe(broker: &Broker, vhost: &str) -> Result<BrokerClock, BrokerError> {
    let name = format!("{}probe.{:016x}", names::PREFIX, rand::random::<u64>());
    let mut link = Link::connect(broker, vhost, "clock probe").await?;
    Mailbox { exchange: &name, routing_key: "", queue: &name }.open(&mut link, 1).await?;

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
    Ok(stamp.map_or(BrokerClock::Unused, |stamp| BrokerClock::Stamping { stamp, seen }))
}
