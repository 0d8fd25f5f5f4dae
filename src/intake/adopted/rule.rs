//! What a delivery from an adopted queue means: the broker's own dead letter, due when its TTL runs out.

use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::barrier::Barriers;
use super::{Requests, Watcher};
use crate::amqp::content::Content;
use crate::amqp::frame::Frame;
use crate::amqp::method::Deliver;
use crate::amqp::protocol::{AMQPClass, queue};
use crate::clock::Millis;
use crate::codec::Malformed;
use crate::context::Context;
use crate::intake::consumer::{self, Batch, Rule};
use crate::intake::ingress::BrokerClock;
use crate::intake::parking::ParkingLog;
use crate::message::admit::Arrival;
use crate::message::death::{Cycle, Expiry};
use crate::message::delay::{self, KeyFrom, MAX_DELAY, Refusal, Request};
use crate::message::properties::{Properties, Property};
use crate::message::{Action, Operation, ParkReason, table};
use crate::topology::DeadLettering;

/// Between questions to a queue that has a backlog.
const QUESTION_PAUSE: Duration = Duration::from_millis(5);

/// Why a delivery is parked.
#[derive(Debug, thiserror::Error)]
enum Unfit {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    Cycle(#[from] Cycle),
    #[error("it has no expiration, and its adopted queue has no message TTL, so it would never be due")]
    NoTtl,
}

/// What is known of the queue, and kept up to date beside the consumer.
pub struct Facts<'a> {
    pub vhost: &'a str,
    pub queue: &'a str,
    pub key_from: Option<KeyFrom>,
    pub dead_lettering: watch::Sender<DeadLettering>,
    pub broker_clock: watch::Sender<BrokerClock>,
}

pub struct AdoptedRule<'a> {
    context: &'a Context,
    facts: &'a Facts<'a>,
    requests: &'a mut Requests,
    barriers: Barriers<Watcher>,
    answered_at: Instant,
    parking: ParkingLog,
}

impl Rule for AdoptedRule<'_> {
    fn take(&mut self, deliver: Deliver<'_>, content: &Content, batch: &mut Batch) {
        let properties = Properties::parse(content.properties());
        let priority = properties.ok().and_then(|properties| properties.get(Property::Priority)?.first());
        self.barriers.handle_delivery(priority.copied().unwrap_or(0));

        let dead_lettering = self.facts.dead_lettering.borrow();
        let expiry = Expiry {
            queue: self.facts.queue,
            exchange: deliver.exchange,
            routing_key: deliver.routing_key,
            expiration: properties.ok().and_then(|properties| properties.get(Property::Expiration)),
            dead_letter_exchange: &dead_lettering.exchange,
            dead_letter_routing_key: dead_lettering.routing_key.as_deref(),
            at: 0,
        };
        let arrival = Arrival {
            vhost: self.facts.vhost,
            exchange: expiry.dead_letter_exchange,
            routing_key: expiry.next_routing_key(),
            adopted_queue: Some(expiry.queue),
            via_queue: true,
            body: content.body(),
            now: self.context.clock.now(),
        };
        let ttl = expiry.expiration.and_then(read_millis).into_iter().chain(dead_lettering.message_ttl).min();
        let held = properties.map_err(Unfit::from).and_then(|properties| self.hold(&arrival, properties, expiry, ttl));
        batch.operations.push(held.unwrap_or_else(|unfit| {
            self.parking.note(&arrival, &unfit);
            let parked = arrival.park(content.properties(), &unfit.to_string(), &self.context.ids);
            match unfit {
                // The broker would have dropped it, so it is not kept for ever.
                Unfit::Cycle(_) => {
                    parked.message.parked(ParkReason::Unroutable, arrival.now.floor(), &unfit.to_string()).into()
                }
                _ => parked,
            }
        }));
    }

    async fn question(&mut self) -> AMQPClass {
        loop {
            self.barriers.retain(|watcher| !watcher.is_closed());
            let (has_question, pause) = (self.barriers.has_question(), self.pause());
            tokio::select! {
                biased;
                Some(watcher) = self.requests.recv() => self.barriers.add(watcher),
                () = async {
                    match pause {
                        _ if !has_question => std::future::pending().await,
                        Some(pause) => tokio::time::sleep(pause).await,
                        None => {}
                    }
                } => break,
            }
        }
        self.barriers.handle_question();
        consumer::ask_for_counts(self.facts.queue)
    }

    fn answer(&mut self, frame: &Frame, batch: &mut Batch) {
        if let Ok(AMQPClass::Queue(queue::AMQPMethod::DeclareOk(counts))) = frame.decode() {
            // A quorum queue that is too busy to count says zero of everything, this consumer included.
            let ready = (counts.consumer_count > 0).then_some(counts.message_count);
            for watcher in self.barriers.handle_answer(ready) {
                batch.watchers.push(Box::new(|| _ = watcher.send(())));
            }
            self.answered_at = Instant::now();
        }
    }
}

impl<'a> AdoptedRule<'a> {
    pub fn new(context: &'a Context, facts: &'a Facts<'a>, requests: &'a mut Requests) -> Self {
        let (barriers, parking) = Default::default();
        Self { context, facts, requests, barriers, answered_at: Instant::now(), parking }
    }

    fn pause(&self) -> Option<Duration> {
        QUESTION_PAUSE.checked_sub(self.answered_at.elapsed()).filter(|_| self.barriers.can_wait())
    }

    fn hold(
        &self,
        arrival: &Arrival<'_>,
        properties: Properties<'_>,
        expiry: Expiry<'_>,
        ttl: Option<Millis>,
    ) -> Result<Operation, Unfit> {
        let (headers, ids) = (properties.headers()?, &self.context.ids);
        // To the broker `x-delay` is just a header here, and so it is to Holdover.
        let naming = table::encode(headers.entries().filter(|entry| matches!(entry.name, delay::KEY | delay::ACTION)));
        let request = Request::read(&properties.with(Property::Headers, &naming[..]), self.facts.key_from, 0)?;
        if request.action == Action::Cancel {
            return Ok(arrival.hold(properties, &request, arrival.now.ceil(), ids)?);
        }
        let age = self.facts.broker_clock.borrow().age(headers, Instant::now());
        let due = arrival.now.ceil().saturating_sub(age) + ttl.ok_or(Unfit::NoTtl)?.min(MAX_DELAY);
        let headers = Expiry { at: due, ..expiry }.record(headers)?;
        let properties = properties.with(Property::Headers, &headers[..]).with(Property::Expiration, None);
        Ok(arrival.hold(properties, &request, due, ids)?)
    }
}

fn read_millis(expiration: &[u8]) -> Option<Millis> {
    str::from_utf8(expiration).ok()?.parse().ok()
}
