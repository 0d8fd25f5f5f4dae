//! A message that is encoded once, and patched in place for each publish.

use std::ops::Range;

use holdover::amqp::content::Content;
use holdover::amqp::frame::Outbox;
use holdover::amqp::method::Publish;
use holdover::message::properties::{Properties, Property};
use holdover::message::table::{self, Entry, Value};
use rand::RngCore;

use crate::client::CHANNEL;
use crate::ledger::Stamp;
use crate::load::Load;
use crate::topology::{BROKEN_ROUTING_KEY, ROUTING_KEY};
use crate::way::Way;

// Placeholders, each as wide as its value, by which the places to patch are found.
const DELAY: &[u8; 8] = b"<millis>";
const DUE_TIME: &[u8; 8] = b"<due at>";
const EXPIRATION: &[u8; 12] = b"<expiration>";
const KEY: &[u8; 16] = b"<key of message>";
const STAMP: &[u8; Stamp::SIZE] = b"<serial and due>";

const PERSISTENT: &[u8] = &[2];

/// What differs from one publish to the next.
#[derive(Clone, Copy)]
pub struct Message {
    pub stamp: Stamp,
    pub delay_millis: u64,
    pub action: Action,
    pub is_for_broken_queue: bool,
}

#[derive(Clone, Copy)]
pub enum Action {
    Unkeyed,
    /// Schedules under this key, in place of what is pending.
    Replace(u64),
    Cancel(u64),
}

pub struct Template {
    load: Load,
    body: Vec<u8>,
    unkeyed: Header,
    replace: Header,
    cancel: Header,
}

impl Template {
    pub fn new(way: Way, load: &Load) -> Self {
        // Random, so that a store gains nothing by compressing one.
        let mut body = vec![0; load.body];
        rand::rng().fill_bytes(&mut body);
        let key = || Entry::new("x-delay-key", Value::text(KEY));
        Self {
            load: *load,
            body,
            unkeyed: Header::new(way, load, []),
            replace: Header::new(way, load, [key()]),
            cancel: Header::new(way, load, [key(), Entry::new("x-delay-action", Value::text(b"cancel"))]),
        }
    }

    pub fn write(&mut self, outbox: &mut Outbox, exchange: &str, message: Message) {
        let (header, number) = match message.action {
            Action::Unkeyed => (&mut self.unkeyed, message.stamp.serial),
            Action::Replace(key) => (&mut self.replace, key),
            Action::Cancel(key) => (&mut self.cancel, key),
        };
        // Scattered, as real keys are: ascending ones would flatter an index.
        let mut name = [0; KEY.len()];
        write_digits::<16>(&mut name, number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        header.patch(message, &name);

        let body = &mut self.body[..self.load.body_size(message.stamp.serial)];
        if let Some(start) = body.first_chunk_mut() {
            *start = message.stamp.to_bytes();
        }
        let routing_key = match (message.is_for_broken_queue, self.load.distinct_routing_keys) {
            (true, _) => BROKEN_ROUTING_KEY.as_bytes(),
            (_, true) => &name,
            _ => ROUTING_KEY.as_bytes(),
        };
        outbox.publish(CHANNEL, Publish::to(exchange.as_bytes(), routing_key), &header.properties, body);
    }
}

/// Encoded properties, and the places to patch in them.
struct Header {
    properties: Vec<u8>,
    delay: Option<Range<usize>>,
    due_time: Option<Range<usize>>,
    expiration: Option<Range<usize>>,
    key: Option<Range<usize>>,
    /// Only where the body can be too short for it.
    stamp: Option<Range<usize>>,
}

impl Header {
    fn new<const N: usize>(way: Way, load: &Load, key_headers: [Entry<'_>; N]) -> Self {
        let long = |data| Value { tag: b'l', data };
        let timing = load.delay.and(match way {
            // Time spent on the way in would add to a delay, and smear a burst.
            Way::Port | Way::Ingress if load.origin.is_some() => {
                Some(Entry::new("x-opt-delivery-time", long(DUE_TIME)))
            }
            Way::Port | Way::Ingress | Way::Plugin => Some(Entry::new("x-delay", long(DELAY))),
            _ => None,
        });
        let headers = table::encode(timing.into_iter().chain(key_headers));
        let properties = Properties::default()
            .with(Property::Headers, (!headers.is_empty()).then_some(&headers[..]))
            .with(Property::DeliveryMode, PERSISTENT)
            .with(Property::CorrelationId, (load.mixed_bodies || load.body < Stamp::SIZE).then_some(&STAMP[..]))
            .with(Property::Expiration, (way == Way::Adopted).then_some(&EXPIRATION[..]))
            .encode();

        let find = |placeholder: &[u8]| {
            let start = properties.windows(placeholder.len()).position(|bytes| bytes == placeholder)?;
            Some(start..start + placeholder.len())
        };
        Self {
            delay: find(DELAY),
            due_time: find(DUE_TIME),
            expiration: find(EXPIRATION),
            key: find(KEY),
            stamp: find(STAMP),
            properties,
        }
    }

    fn patch(&mut self, Message { stamp, delay_millis, .. }: Message, key: &[u8]) {
        let mut patch = |place: &Option<Range<usize>>, value: &[u8]| {
            if let Some(place) = place {
                self.properties[place.clone()].copy_from_slice(value);
            }
        };
        patch(&self.delay, &delay_millis.to_be_bytes());
        patch(&self.due_time, &stamp.due_micros.div_ceil(1000).to_be_bytes());
        patch(&self.key, key);
        patch(&self.stamp, &stamp.to_bytes());
        if let Some(place) = self.expiration.clone() {
            write_digits::<10>(&mut self.properties[place], delay_millis);
        }
    }
}

/// The stamp that [`Template::write`] put on a message.
pub fn stamp_of(content: &Content) -> Option<Stamp> {
    Stamp::read(content.body())
        .or_else(|| Stamp::read(Properties::parse(content.properties()).ok()?.get(Property::CorrelationId)?))
}

fn write_digits<const RADIX: u64>(out: &mut [u8], mut number: u64) {
    for digit in out.iter_mut().rev() {
        *digit = b"0123456789abcdef"[(number % RADIX) as usize];
        number /= RADIX;
    }
}
