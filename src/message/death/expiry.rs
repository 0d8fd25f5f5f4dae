//! Records a message's expiry in an adopted queue, as the broker would have.
//!
//! To the broker a release is a new publish, and from 4.0 it then starts `x-death` afresh. So each release also
//! carries its history in a header that the broker leaves alone, and the next expiry adds the two up.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::{DEATHS, FIRST, LAST};
use crate::clock::Millis;
use crate::message::table::{self, Entry, Table, Value};

/// The version prefix, then a table in base64: the death headers as released, and the three entries below.
const CARRIED: &[u8] = b"x-holdover-deaths";
const VERSION: &str = "1:";
const TO_EXCHANGE: &str = "exchange";
const TO_KEY: &str = "key";
/// How many of the latest deaths followed one another with no client in between.
const HOPS: &str = "hops";

const CC: &[u8] = b"CC";
const EXPIRED: &[u8] = b"expired";
const REJECTED: &[u8] = b"rejected";
const REASONS: [&[u8]; 4] = [EXPIRED, REJECTED, b"maxlen", b"delivery_limit"];
const FIRST_NAMES: [&str; 3] = ["x-first-death-queue", "x-first-death-reason", "x-first-death-exchange"];
const LAST_NAMES: [&str; 3] = ["x-last-death-queue", "x-last-death-reason", "x-last-death-exchange"];

#[derive(Clone, Copy, Debug)]
pub struct Expiry<'a> {
    pub queue: &'a str,
    /// How the message came to the queue.
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub expiration: Option<&'a [u8]>,
    pub dead_letter_exchange: &'a str,
    pub dead_letter_routing_key: Option<&'a str>,
    pub at: Millis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("dead-lettering led it back to a queue in which it had just expired, a cycle that the broker also ends")]
pub struct Cycle;

impl<'a> Expiry<'a> {
    pub fn next_routing_key(&self) -> &'a [u8] {
        self.dead_letter_routing_key.map_or(self.routing_key, str::as_bytes)
    }

    /// The message's headers once it has expired.
    pub fn record(&self, headers: Table<'_>) -> Result<Vec<u8>, Cycle> {
        let carried = headers.text(CARRIED).and_then(|text| BASE64.decode(text.strip_prefix(VERSION.as_bytes())?).ok());
        let carried = carried.as_deref().and_then(|bytes| Table::parse(bytes).ok()).unwrap_or_default();
        let (shown, earlier) = (History::read(headers), History::read(carried));

        let hops = self.hops(carried).filter(|_| shown.deaths == earlier.deaths).unwrap_or(0);
        if earlier.deaths.iter().take(hops.into()).any(|death| death.queue == self.queue.as_bytes()) {
            return Err(Cycle);
        }
        let cc = headers.get(CC).filter(|_| !shown.has_replaced_keys(self.routing_key));
        let record = self.new_record(cc);
        let mut history = shown.after(earlier);
        let last = [self.queue.as_bytes(), EXPIRED, self.exchange];
        history.first.get_or_insert(last);
        Death::read(Value { tag: b'F', data: &record }).into_iter().for_each(|death| history.add(death));

        // The broker keeps `CC` where it no longer routes by it. On a publish it would route again.
        let drops_cc = cc.is_none() || self.dead_letter_routing_key.is_some();
        let is_replaced = |name: &[u8]| {
            matches!(name, DEATHS | CARRIED)
                || name.starts_with(FIRST)
                || name.starts_with(LAST)
                || drops_cc && name == CC
        };
        let history = history.encode();
        let carried = self.carry(&history, hops.saturating_add(1));
        let kept = headers.entries().filter(|entry| !is_replaced(entry.name));
        let mut headers = table::encode(kept.chain(summary(LAST_NAMES, last)));
        Entry::new(CARRIED, Value::text(&carried)).write(&mut headers);
        headers.extend(history);
        Ok(headers)
    }

    /// `None` unless the message came to this queue by the very route of its last release.
    fn hops(&self, carried: Table<'_>) -> Option<u8> {
        let is_direct = carried.text(TO_EXCHANGE)? == self.exchange && carried.text(TO_KEY)? == self.routing_key;
        carried.get(HOPS).filter(|_| is_direct)?.as_integer()?.try_into().ok()
    }

    fn carry(&self, history: &[u8], hops: u8) -> String {
        let mut carried = table::encode([
            Entry::new(TO_EXCHANGE, Value::text(self.dead_letter_exchange)),
            Entry::new(TO_KEY, Value::text(self.next_routing_key())),
            Entry::new(HOPS, Value { tag: b'B', data: &[hops] }),
        ]);
        carried.extend(history);
        let mut text = VERSION.to_owned();
        BASE64.encode_string(carried, &mut text);
        text
    }

    fn new_record(&self, cc: Option<Value<'_>>) -> Vec<u8> {
        let copies = cc.into_iter().flat_map(Value::items).filter(|key| key.as_text().is_some());
        let keys = table::encode_array([Value::text(self.routing_key)].into_iter().chain(copies));
        let expiration = self.expiration.map(|ttl| Entry::new("original-expiration", Value::text(ttl)));
        table::encode(expiration.into_iter().chain([
            Entry::new("count", Value { tag: b'l', data: &1_i64.to_be_bytes() }),
            Entry::new("reason", Value::text(EXPIRED)),
            Entry::new("queue", Value::text(self.queue)),
            Entry::new("time", Value { tag: b'T', data: &(self.at / 1000).to_be_bytes() }),
            Entry::new("exchange", Value::text(self.exchange)),
            Entry::new("routing-keys", Value { tag: b'A', data: &keys }),
        ]))
    }
}

fn summary<'a>(names: [&'a str; 3], values: [&'a [u8]; 3]) -> impl Iterator<Item = Entry<'a>> {
    names.into_iter().zip(values).map(|(name, value)| Entry::new(name, Value::text(value)))
}

/// One entry of `x-death`: all the deaths in one queue for one reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Death<'a> {
    queue: &'a [u8],
    reason: &'a [u8],
    count: i64,
    /// Describes the first of them.
    record: Table<'a>,
}

impl<'a> Death<'a> {
    /// Passes over what the broker cannot have written. Given that, 3.13 would drop the release connection.
    fn read(value: Value<'a>) -> Option<Self> {
        let record = value.as_table().filter(|record| record.check_nested().is_ok())?;
        if let Some(expiration) = record.get("original-expiration") {
            str::from_utf8(expiration.as_text()?).ok()?.parse::<u64>().ok()?;
        }
        Some(Self {
            queue: record.text("queue")?,
            reason: record.text("reason").filter(|reason| REASONS.contains(reason))?,
            count: record.get("count")?.as_integer()?.try_into().ok()?,
            record,
        })
    }

    fn is_like(&self, other: &Self) -> bool {
        (self.queue, self.reason) == (other.queue, other.reason)
    }

    /// Whether this entry has counted on from `earlier`, and was not begun again later.
    fn includes(&self, earlier: &Self) -> bool {
        let time = |death: &Self| death.record.get("time").filter(|time| time.tag == b'T').and_then(Value::as_integer);
        self.is_like(earlier) && self.count >= earlier.count && time(self) <= time(earlier)
    }
}

#[derive(Debug)]
struct History<'a> {
    /// The latest comes first.
    deaths: Vec<Death<'a>>,
    /// The values of [`FIRST_NAMES`].
    first: Option<[&'a [u8]; 3]>,
}

impl<'a> History<'a> {
    fn read(headers: Table<'a>) -> Self {
        let deaths: Vec<_> = headers.get(DEATHS).into_iter().flat_map(Value::items).filter_map(Death::read).collect();
        let first = match FIRST_NAMES.map(|name| headers.text(name)) {
            [Some(queue), Some(reason), Some(exchange)] if !deaths.is_empty() => Some([queue, reason, exchange]),
            _ => None,
        };
        Self { deaths, first }
    }

    /// Puts back the `earlier` history, if the broker has forgotten it. A client that removes `x-death` starts anew.
    fn after(self, mut earlier: Self) -> Self {
        let is_forgotten = |latest| !self.deaths.iter().any(|death| death.includes(latest));
        if self.deaths.is_empty() || !earlier.deaths.first().is_some_and(is_forgotten) {
            return self;
        }
        self.deaths.into_iter().rev().for_each(|death| earlier.add(death));
        earlier
    }

    fn add(&mut self, death: Death<'a>) {
        let known = self.deaths.iter().position(|known| known.is_like(&death)).map(|index| self.deaths.remove(index));
        self.deaths
            .insert(0, known.map_or(death, |known| Death { count: known.count.saturating_add(death.count), ..known }));
    }

    /// Whether a rejection sent the message here under a dead-letter routing key, which ends routing by `CC`.
    fn has_replaced_keys(&self, routing_key: &[u8]) -> bool {
        let rejection = self.deaths.first().filter(|death| death.reason == REJECTED);
        let old_key = rejection.and_then(|death| death.record.get("routing-keys")?.items().next()?.as_text());
        old_key.is_some_and(|old_key| old_key != routing_key)
    }

    fn encode(&self) -> Vec<u8> {
        let mut deaths = Vec::new();
        for death in &self.deaths {
            let count = death.count.to_be_bytes();
            let count = Entry::new("count", Value { tag: b'l', data: &count });
            let record =
                table::encode(death.record.entries().map(|old| if old.name == count.name { count } else { old }));
            Value { tag: b'F', data: &record }.write(&mut deaths);
        }
        let first = self.first.into_iter().flat_map(|first| summary(FIRST_NAMES, first));
        table::encode(first.chain([Entry::new(DEATHS, Value { tag: b'A', data: &deaths })]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAIT: Expiry<'static> = Expiry {
        queue: "wait",
        exchange: b"retry",
        routing_key: b"job",
        expiration: Some(b"50"),
        dead_letter_exchange: "work",
        dead_letter_routing_key: None,
        at: 5_000,
    };

    fn expire(expiry: Expiry<'_>, headers: &[u8]) -> Result<Vec<u8>, Cycle> {
        expiry.record(Table::parse(headers).unwrap())
    }

    fn counts(headers: &[u8]) -> Vec<(&str, i64)> {
        let deaths = History::read(Table::parse(headers).unwrap()).deaths;
        deaths.iter().map(|death| (str::from_utf8(death.queue).unwrap(), death.count)).collect()
    }

    /// The headers of `shown`, but with what `released` carried.
    fn carrying(shown: &[u8], released: &[u8]) -> Vec<u8> {
        let carried = Entry::new(CARRIED, Table::parse(released).unwrap().get(CARRIED).unwrap());
        table::encode(Table::parse(shown).unwrap().entries().filter(|entry| entry.name != CARRIED).chain([carried]))
    }

    #[test]
    fn a_republished_message_counts_on_unless_its_history_was_removed() {
        let once = expire(WAIT, &[]).unwrap();
        assert_eq!(counts(&expire(WAIT, &once).unwrap()), [("wait", 2)]);
        assert_eq!(counts(&expire(WAIT, &carrying(&[], &once)).unwrap()), [("wait", 1)]);
    }

    #[test]
    fn an_expiry_that_the_broker_recorded_afresh_is_added() {
        let released = expire(WAIT, &[]).unwrap();
        let afresh = expire(Expiry { at: 9_000, ..WAIT }, &[]).unwrap();
        assert_eq!(counts(&expire(WAIT, &carrying(&afresh, &released)).unwrap()), [("wait", 3)]);
    }

    #[test]
    fn only_a_round_with_no_client_in_it_is_a_cycle() {
        let second = Expiry { queue: "second", exchange: b"work", dead_letter_exchange: "done", ..WAIT };
        let done = expire(second, &expire(WAIT, &[]).unwrap()).unwrap();
        assert_eq!(expire(Expiry { exchange: b"done", ..WAIT }, &done), Err(Cycle));
        let again = expire(second, &expire(WAIT, &done).unwrap()).unwrap();
        assert_eq!(counts(&again), [("second", 2), ("wait", 2)]);
    }

    #[test]
    fn an_unreadable_carried_header_is_replaced() {
        for text in ["", "1:!", "1:AAAA", "2:AAAA"] {
            let headers = table::encode([Entry::new(CARRIED, Value::text(text))]);
            assert_eq!(expire(WAIT, &headers), expire(WAIT, &[]));
        }
    }
}
