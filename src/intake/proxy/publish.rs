//! Decides whether a publish is forwarded, held or refused, and takes in the held ones.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::allowance::{MAX_MESSAGE, PER_CONNECTION};
use super::channel::Publishing;
use super::connection::{Connection, End};
use super::verdicts::Shape;
use crate::amqp::Closed;
use crate::amqp::content::{Assembler, Content};
use crate::amqp::frame::{Frame, Outbox};
use crate::amqp::method::{self, Method, Publish};
use crate::codec::Malformed;
use crate::message::admit::Arrival;
use crate::message::delay::{KeyFrom, Refusal, Request};
use crate::message::properties::{Properties, Property};
use crate::message::{Operation, table};

const DIRECT_REPLY_TO: &[u8] = b"amq.rabbitmq.reply-to";
/// More than `x-holdover-id` and a wider `x-delay` add to the properties.
const RELEASE_GROWTH: usize = 64;
/// Two connections that each wait for memory with some in hand would wait for ever.
const PATIENCE_WITH_A_LOAN: Duration = Duration::from_secs(5);

pub enum Decision {
    Forward,
    Hold,
    Refuse(Closed),
}

fn publish_in(frame: &Frame) -> Result<Publish<'_>, Malformed> {
    match frame.method()? {
        Method::Publish(publish) => Ok(publish),
        _ => Err(Malformed("content follows a method that has none")),
    }
}

/// The properties that can get a publish refused.
fn telling_properties(properties: &Properties<'_>) -> Result<Vec<u8>, Malformed> {
    let is_usual =
        |expiration: &[u8]| (1..=11).contains(&expiration.len()) && expiration.iter().all(u8::is_ascii_digit);
    let mut routes = properties.headers()?.entries().filter(|entry| matches!(entry.name, b"CC" | b"BCC")).peekable();
    let routes = routes.peek().is_some().then(|| table::encode(routes));
    let telling = Properties::default()
        .with(Property::UserId, properties.get(Property::UserId))
        .with(Property::Expiration, properties.get(Property::Expiration).filter(|expiration| !is_usual(expiration)))
        .with(Property::Headers, routes.as_deref());
    Ok(telling.encode())
}

impl Connection {
    pub async fn begin_publish(&mut self, method: Frame, header: Frame) -> Result<(), End> {
        let (number, (size, properties)) = (method.channel, header.content_header()?);
        let decision = self.decide(publish_in(&method)?, properties, size).await?;
        let counters = &self.port.context.metrics.proxy;
        match decision {
            Decision::Forward => {
                counters.forwarded.inc();
                let Some(channel) = self.open_channel(number) else { return Ok(()) };
                channel.confirms.iter_mut().for_each(|confirms| confirms.handle_forwarded());
                if size > 0 {
                    channel.publishing = Publishing::Forwarding { bytes_left: size };
                }
                self.broker.outbox.forward(&method);
                self.broker.outbox.forward(&header);
                Ok(())
            }
            Decision::Hold => {
                counters.held.inc();
                let size = size as usize + method.raw().len() + header.raw().len();
                if !self.allowance.try_reserve(size) {
                    Box::pin(self.reserve(size)).await?;
                }
                if self.allowance.used() > PER_CONNECTION {
                    let cause =
                        "Holdover buffers at most 129 MiB of a connection's unfinished messages and open transactions";
                    return Err(End::Closed(Closed::new(Closed::RESOURCE_ERROR, cause)));
                }
                let mut assembler = Assembler::default();
                assembler.push(method)?;
                match self.open_channel(number) {
                    Some(channel) => channel.publishing = Publishing::Holding { assembler, size },
                    None => self.allowance.release(size),
                }
                self.continue_holding(header)
            }
            Decision::Refuse(closed) => {
                counters.refused.inc();
                Box::pin(self.refuse(number, closed, method::PUBLISH)).await
            }
        }
    }

    /// Waits for memory.
    pub async fn reserve(&mut self, size: usize) -> Result<(), End> {
        self.drain_writes().await?;
        while !self.allowance.try_reserve(size) {
            let patience = if self.allowance.has_borrowed() { PATIENCE_WITH_A_LOAN } else { Duration::MAX };
            let borrowed = self.pump_during(tokio::time::timeout(patience, self.allowance.borrow(size))).await?;
            let cause = "Holdover's buffers are full of unfinished messages and open transactions";
            self.allowance
                .add(borrowed.ok().flatten().ok_or_else(|| End::Closed(Closed::new(Closed::RESOURCE_ERROR, cause)))?);
        }
        Ok(())
    }

    pub fn continue_holding(&mut self, frame: Frame) -> Result<(), End> {
        let number = frame.channel;
        let Some(channel) = self.open_channel(number) else { return Ok(()) };
        let Publishing::Holding { assembler, size } = &mut channel.publishing else { return Ok(()) };
        let (size, Some(content)) = (*size, assembler.push(frame)?) else { return Ok(()) };
        let operation = self.admit(&content).map_err(|why| End::Closed(Closed::new(Closed::INTERNAL_ERROR, why)))?;

        let Some(channel) = self.channels.get_mut(&number) else { return Ok(()) };
        channel.publishing = Publishing::Idle;
        if let Some(transaction) = &mut channel.transaction {
            transaction.held.push(operation);
            transaction.bytes += size;
            return Ok(());
        }
        self.writes.push([operation], size);
        if let Some(confirms) = &mut channel.confirms {
            confirms.handle_held();
            self.writes.owe(number, channel.serial);
        }
        Ok(())
    }

    fn admit(&self, content: &Content) -> Result<Operation, Refusal> {
        let (publish, properties) = (publish_in(&content.method)?, Properties::parse(content.properties())?);
        let arrival = Arrival {
            vhost: &self.terms.vhost,
            exchange: str::from_utf8(publish.exchange).map_err(|_| Malformed("a name is not UTF-8"))?,
            routing_key: publish.routing_key,
            adopted_queue: None,
            via_queue: false,
            body: content.body(),
            now: self.now.0,
        };
        let request = Request::read(&properties, self.key_from(publish.exchange), arrival.now.floor())?;
        arrival.hold(properties, &request, request.due(arrival.now.ceil()), &self.port.context.ids)
    }

    fn key_from(&self, exchange: &[u8]) -> Option<KeyFrom> {
        let plan =
            self.port.own_user.entrances.plans.get(&self.terms.vhost).filter(|plan| !plan.exchange.is_empty())?;
        plan.key_from(str::from_utf8(exchange).ok()?)
    }

    /// The telling properties of a publish that asks to be held, or why it could not be.
    fn inspect(&self, publish: Publish<'_>, bytes: &[u8], size: u64) -> Result<Option<Vec<u8>>, String> {
        let text = |refusal: Refusal| refusal.to_string();
        let properties = Properties::parse(bytes).map_err(|why| text(why.into()))?;
        if !Request::read(&properties, self.key_from(publish.exchange), self.now.0.floor()).map_err(text)?.is_held() {
            return Ok(None);
        }
        let release =
            Outbox { frame_max: self.terms.broker_frame_max.saturating_sub(RELEASE_GROWTH), ..Outbox::default() };
        if size > MAX_MESSAGE {
            Err(format!("message size {size} is larger than the 128 MiB that Holdover can hold"))
        } else if !release.fits(bytes) {
            Err("the properties leave no room for x-holdover-id within frame_max".into())
        } else if properties.get(Property::ReplyTo) == Some(DIRECT_REPLY_TO)
            || publish.exchange.is_empty() && publish.routing_key.starts_with(DIRECT_REPLY_TO)
        {
            Err("a delayed message cannot use direct reply-to; name a reply queue instead".into())
        } else {
            let telling = properties
                .headers()
                .and_then(|headers| headers.check_nested())
                .and_then(|()| telling_properties(&properties));
            telling.map(Some).map_err(|why| text(why.into()))
        }
    }

    async fn decide(&mut self, publish: Publish<'_>, properties: &[u8], size: u64) -> Result<Decision, End> {
        // The broker has its own answer to `immediate`.
        let Some(inspected) = self.inspect(publish, properties, size).transpose().filter(|_| !publish.immediate) else {
            return Ok(Decision::Forward);
        };
        self.verdicts.follow(self.port.topology_changes.load(Ordering::Relaxed));
        let Publish { exchange, routing_key, .. } = publish;
        let shape = inspected.as_ref().map(|properties| Shape { exchange, routing_key, properties });
        if shape.is_ok_and(|shape| self.verdicts.is_granted(shape, self.now.1)) && self.is_proven_size(size as usize) {
            return Ok(Decision::Hold);
        }
        let decision = match self.verdicts.is_plain(exchange, self.now.1) {
            true => Decision::Forward,
            false => Box::pin(self.consult(exchange, shape, size as usize)).await?,
        };
        if matches!(decision, Decision::Forward) {
            self.port.context.metrics.proxy.undelayed.inc();
        }
        Ok(decision)
    }
}
