//! Settles which of several sidecars consumes an adopted queue, and carries the others' barriers to it.
//!
//! One consumer keeps the queue's order, and any second one is then an application's. The seat is an exclusive
//! queue, which the broker gives to one connection and frees with it. It is also its holder's mailbox.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::time::{Instant, sleep_until};

use super::{Adoption, Requests};
use crate::amqp::content::Content;
use crate::amqp::method::{self, Publish};
use crate::amqp::{BrokerError, Closed, Event, Link};
use crate::codec::clip;
use crate::context::{Context, TaskError};
use crate::message::properties::{Properties, Property};
use crate::topology::{Mailbox, names};

const CHANNEL: u16 = 1;
/// How often a sidecar that stands by asks whether the seat is still taken.
const KNOCK: Duration = Duration::from_secs(1);
/// Nothing tells the holder that its mailbox has lost its binding.
const REDECLARE: Duration = Duration::from_secs(10);
const MAX_CALLERS: usize = 1024;
const BARRIER: &[u8] = b"holdover.barrier.1";

pub enum Claim {
    Won(Seat),
    Lost(Seat),
}

pub struct Seat {
    link: Link,
    /// The seat's queue, and the routing key that leads to it.
    name: String,
}

impl Seat {
    pub async fn claim(context: &Context, vhost: &str, queue: &str) -> Result<Claim, BrokerError> {
        let link = Link::connect(&context.broker, vhost, "adoption").await?;
        // In ASCII, or RabbitMQ 3 would drop the connection in place of saying that the seat is taken.
        let (checksum, queue) = (crc32fast::hash(queue.as_bytes()), queue.as_bytes().escape_ascii());
        let name = format!("{}.{checksum:08x}.{queue}", names::ADOPTED);
        let mut seat = Self { link, name: clip(&name).into() };
        match mailbox(&seat.name).open(&mut seat.link, CHANNEL).await {
            Err(error) if error.has_code(Closed::RESOURCE_LOCKED) => Ok(Claim::Lost(seat)),
            opened => opened.map(|()| Claim::Won(seat)),
        }
    }

    /// For the holder: answers other sidecars' barriers until the seat is lost.
    pub async fn occupy(&mut self, adoption: &Adoption) -> Result<Infallible, TaskError> {
        // One barrier serves all who asked before it began.
        let (mut callers, mut running) = (Vec::<Content>::new(), None);
        let mut declared_at = Instant::now();
        loop {
            if running.is_none() && !callers.is_empty() {
                let served = std::mem::take(&mut callers);
                running = Some(Box::pin(async { adoption.barrier().await.map(|()| served) }));
            }
            tokio::select! {
                Some(served) = OptionFuture::from(running.as_mut()) => {
                    running = None;
                    for call in served? {
                        if let Some(address) = reply_address(&call) {
                            let reply = Publish::to(names::ADOPTED.as_bytes(), address);
                            self.link.outbox().publish(CHANNEL, reply, &Properties::default().encode(), call.body());
                        }
                    }
                }
                mail = self.mail() => {
                    let call = mail?;
                    let is_new = callers.iter().all(|known| known.body() != call.body());
                    if is_new && reply_address(&call).is_some() && callers.len() < MAX_CALLERS {
                        callers.push(call);
                    }
                }
                () = sleep_until(declared_at + REDECLARE) => {
                    mailbox(&self.name).declare(&mut self.link, CHANNEL).await?;
                    declared_at = Instant::now();
                }
            }
        }
    }

    /// For the others: passes barriers on to the holder, and returns when there is none.
    pub async fn stand_by(&mut self, requests: &mut Requests) -> Result<(), TaskError> {
        let address = format!("{}.reply.{:032x}", names::ADOPTED, rand::random::<u128>());
        mailbox(&address).open(&mut self.link, CHANNEL).await?;
        let knock = Properties::default();
        let call = knock.with(Property::Type, BARRIER).with(Property::ReplyTo, address.as_bytes());
        let (mut watchers, mut knocks) = (HashMap::new(), tokio::time::interval(KNOCK));
        knocks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        knocks.reset();
        loop {
            let letters = tokio::select! {
                Some(watcher) = requests.recv() => {
                    let token = rand::random::<u128>().to_be_bytes().to_vec();
                    watchers.insert(token.clone(), watcher);
                    vec![(call, token)]
                }
                _ = knocks.tick() => {
                    watchers.retain(|_, watcher| !watcher.is_closed());
                    // A call is lost under an alarm, with a holder that leaves, and with one that has too many.
                    watchers.keys().map(|token| (call, token.clone())).chain([(knock, Vec::new())]).collect()
                }
                mail = self.mail() => {
                    let mail = mail?;
                    if mail.method.method_id() == Some(method::RETURN) {
                        return Ok(());
                    }
                    watchers.remove(mail.body()).into_iter().for_each(|watcher| _ = watcher.send(()));
                    continue;
                }
            };
            // While an alarm blocks the connection, more would only pile up.
            if self.link.alarm().is_none() {
                for (properties, token) in letters {
                    let to_holder = Publish::to(names::ADOPTED.as_bytes(), self.name.as_bytes()).mandatory();
                    self.link.outbox().publish(CHANNEL, to_holder, &properties.encode(), &token);
                }
            }
        }
    }

    /// A delivery or a return. Cancel safe.
    async fn mail(&mut self) -> Result<Content, TaskError> {
        loop {
            match self.link.next().await? {
                Event::Content(content) => return Ok(content),
                Event::ChannelClosed(_, closed) => return Err(BrokerError::Refused(closed).into()),
                Event::Method(frame) if frame.method_id() == Some(method::CANCEL) => {
                    return Err(TaskError::ConsumerCancelled);
                }
                _ => {}
            }
        }
    }

    pub async fn leave(self) {
        self.link.close().await;
    }
}

fn mailbox(name: &str) -> Mailbox<'_> {
    Mailbox { exchange: names::ADOPTED, routing_key: name, queue: name }
}

fn reply_address(call: &Content) -> Option<&[u8]> {
    let properties = Properties::parse(call.properties()).ok()?;
    properties.get(Property::ReplyTo).filter(|_| properties.get(Property::Type) == Some(BARRIER))
}
