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
use crate::topology::ROUTING_KEY;
use crate::way::Way;

// Placeholders, each as wide as its value, by which the places to patch are found.
const DELAY: &[u8; 8] = b"<millis>";
const DUE_TIME: &[u8; 8] = b"<due at>";
const EXPIRATION: &[u8; 12] = b"<expiration>";
const KEY: &[u8; 16] = b"<key of message>";
const STAMP: &[u8; Stamp::SIZE] = b"<serial and due>";

const PERSISTENT: &[u8] = &[2];

pub struct Template {
    properties: Vec<u8>,
    body: Vec<u8>,
    distinct_routing_keys: bool,
    delay: Option<Range<usize>>,
    due_time: Option<Range<usize>>,
    expiration: Option<Range<usize>>,
    key: Option<Range<usize>>,
    /// Only where the body is too short for it.
    stamp: Option<Range<usize>>,
}

impl Template {
    pub fn new(way: Way, load: &Load) -> Self {
        let long = |data| Value { tag: b'l', data };
        let timing = load.delay.and(match way {
            // Time spent in the ingress queue would add to a delay, and smear a burst.
            Way::Ingress if load.origin.is_some() => Some(Entry::new("x-opt-delivery-time", long(DUE_TIME))),
            Way::Port | Way::Ingress | Way::Plugin => Some(Entry::new("x-delay", long(DELAY))),
            _ => None,
        });
        let key = load.keyed.then(|| Entry::new("x-delay-key", Value::text(KEY)));
        let headers = table::encode(timing.into_iter().chain(key));
        let properties = Properties::default()
            .with(Property::Headers, (!headers.is_empty()).then_some(&headers[..]))
            .with(Property::DeliveryMode, PERSISTENT)
            .with(Property::CorrelationId, (load.body < Stamp::SIZE).then_some(&STAMP[..]))
            .with(Property::Expiration, (way == Way::Adopted).then_some(&EXPIRATION[..]))
            .encode();

        let find = |placeholder: &[u8]| {
            let start = properties.windows(placeholder.len()).position(|bytes| bytes == placeholder)?;
            Some(start..start + placeholder.len())
        };
        // Random, so that a store gains nothing by compressing one.
        let mut body = vec![0; load.body];
        rand::rng().fill_bytes(&mut body);
        Self {
            delay: find(DELAY),
            due_time: find(DUE_TIME),
            expiration: find(EXPIRATION),
            key: find(KEY),
            stamp: find(STAMP),
            distinct_routing_keys: load.distinct_routing_keys,
            properties,
            body,
        }
    }

    pub fn write(&mut self, outbox: &mut Outbox, exchange: &str, stamp: Stamp, delay_millis: u64) {
        // Scattered, as real keys are: ascending ones would flatter an index.
        let mut name = [0; KEY.len()];
        write_digits::<16>(&mut name, stamp.serial.wrapping_mul(0x9e37_79b9_7f4a_7c15));

        let mut patch = |place: &Option<Range<usize>>, value: &[u8]| {
            if let Some(place) = place {
                self.properties[place.clone()].copy_from_slice(value);
            }
        };
        patch(&self.delay, &delay_millis.to_be_bytes());
        patch(&self.due_time, &stamp.due_micros.div_ceil(1000).to_be_bytes());
        patch(&self.key, &name);
        patch(&self.stamp, &stamp.to_bytes());
        if let Some(place) = self.expiration.clone() {
            write_digits::<10>(&mut self.properties[place], delay_millis);
        }
        if let Some(start) = self.body.first_chunk_mut() {
            *start = stamp.to_bytes();
        }

        let routing_key = if self.distinct_routing_keys { &name } else { ROUTING_KEY.as_bytes() };
        outbox.publish(CHANNEL, Publish::to(exchange.as_bytes(), routing_key), &self.properties, &self.body);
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
