//! What the publisher, the consumer and the relay share on top of Holdover's frame layer.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use holdover::amqp::method::{self, Confirm};
use holdover::amqp::{Broker, BrokerSettings, Event, Link, Node};
use url::Url;

use crate::Result;

/// Each connection has this one channel.
pub const CHANNEL: u16 = 1;
/// How long anything may make no progress before the trial fails.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// Enough that no consumer waits for its own acknowledgements.
const PREFETCH: u16 = 2000;

/// A broker or Holdover's AMQP port, to connect to.
pub fn server(mut url: Url, ca_file: Option<PathBuf>) -> Result<Arc<Broker>> {
    // Nobody attends to an idle connection, so it could not keep a heartbeat.
    url.query_pairs_mut().append_pair("heartbeat", "0");
    Ok(Arc::new(Broker::new(BrokerSettings { ca_file, ..url.as_str().parse::<Node>()?.into() })?))
}

pub async fn connect(server: &Broker, vhost: &str) -> Result<Link> {
    let mut link = Link::connect(server, vhost, "benchmark").await?;
    link.open_channel(CHANNEL).await?;
    Ok(link)
}

pub async fn subscribe(server: &Broker, vhost: &str, queue: &str) -> Result<Link> {
    let mut link = connect(server, vhost).await?;
    link.consume(CHANNEL, queue, PREFETCH, Default::default()).await?;
    Ok(link)
}

pub async fn close_all(links: Vec<Link>) {
    for link in links {
        link.close().await;
    }
}

pub fn select_confirms(link: &mut Link) {
    const NO_WAIT: u8 = 1;
    link.outbox().raw_method(CHANNEL, method::CONFIRM_SELECT, |out| out.extend_from_slice(&[NO_WAIT]));
}

pub fn acknowledge_through(link: &mut Link, tag: u64) {
    link.outbox().confirm(CHANNEL, Confirm { tag, multiple: true, ack: true });
}

/// Writes until the outbox is empty, or an event comes first.
pub async fn flush(link: &mut Link) -> Result<Option<Event>> {
    poll_fn(|cx| {
        // `next` does the writing, and is cancel safe.
        let polled = pin!(link.next()).poll(cx);
        match polled {
            Poll::Ready(event) => Poll::Ready(Ok(Some(event?))),
            Poll::Pending if link.outbox().bytes.is_empty() => Poll::Ready(Ok(None)),
            Poll::Pending => Poll::Pending,
        }
    })
    .await
}

/// Fails on an event that ends the channel or its consumer.
pub fn check(event: &Event) -> Result {
    match event {
        Event::ChannelClosed(_, closed) => Err(format!("the channel was closed: {closed}").into()),
        Event::Method(frame) if frame.method_id() == Some(method::CANCEL) => Err("the queue was deleted".into()),
        _ => Ok(()),
    }
}

/// The publishes that one channel has had confirmed, in whatever order.
#[derive(Default)]
pub struct Confirmed {
    /// Every tag up to this one.
    pub through: u64,
    beyond: BTreeSet<u64>,
}

impl Confirmed {
    pub fn count(&self) -> u64 {
        self.through + self.beyond.len() as u64
    }

    /// Takes `first`, and every other event that has been read.
    pub fn handle_events(&mut self, first: Option<Event>, link: &mut Link) -> Result {
        let mut next = first;
        while let Some(event) = next {
            match event {
                Event::Confirm(_, confirm) => self.handle(confirm)?,
                other => check(&other)?,
            }
            next = link.try_next()?;
        }
        Ok(())
    }

    fn handle(&mut self, Confirm { tag, multiple, ack }: Confirm) -> Result {
        if !ack {
            return Err("a publish was nacked".into());
        }
        if tag <= self.through || !self.beyond.insert(tag) {
            return Err(format!("publish {tag} was confirmed twice").into());
        }
        if multiple {
            self.through = tag;
        }
        while let Some(&tag) = self.beyond.first().filter(|&&tag| tag <= self.through + 1) {
            self.through = self.through.max(tag);
            self.beyond.remove(&tag);
        }
        Ok(())
    }
}
