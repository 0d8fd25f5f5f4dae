//! The names and values of the rows that are stored beside the messages.

use bytes::BufMut;

use super::disk::Slot;
use crate::codec::{Malformed, PutStrings, Reader};
use crate::message::{Fields, Id};
use crate::store::Siding;

/// `vhost` → its lane of pending messages; the next lane holds its parked ones.
pub const VHOST: u8 = b'v';
/// `vhost exchange [routing-key]` → lane, number of messages.
pub const SIDING: u8 = b's';
/// `vhost exchange` → pending, pending bytes, parked, parked bytes.
pub const TALLY: u8 = b't';
/// `vhost exchange` → nothing.
pub const PAUSED: u8 = b'p';
/// `vhost key scope` → a [`Stub`].
const KEY: u8 = b'k';
/// `id` → slot, for a message that is not where its id says.
const ALIAS: u8 = b'a';
/// `name` → text.
const NOTE: u8 = b'n';

pub fn name<'a>(kind: u8, parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut name = Vec::with_capacity(64);
    name.put_u8(kind);
    parts.into_iter().for_each(|part| name.put_short(part));
    name
}

pub fn numbers(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_be_bytes()).collect()
}

pub fn of_exchange(kind: u8, vhost: &str, exchange: &str) -> Vec<u8> {
    name(kind, [vhost.as_bytes(), exchange.as_bytes()])
}

pub fn siding(vhost: &str, siding: &Siding) -> Vec<u8> {
    name(SIDING, [vhost.as_bytes(), siding.exchange.as_bytes()].into_iter().chain(siding.routing_key.as_deref()))
}

/// What the rows of one key start with, in whichever scope.
pub fn key_prefix(vhost: &str, key: &[u8]) -> Vec<u8> {
    name(KEY, [vhost.as_bytes(), key])
}

pub fn key(message: &Fields<'_>) -> Option<Vec<u8>> {
    let mut name = key_prefix(message.vhost, message.key?);
    name.put_u8(message.queue.is_some().into());
    name.put_short(message.queue.unwrap_or(message.exchange));
    Some(name)
}

pub fn alias(id: Id) -> Vec<u8> {
    [&[ALIAS][..], &id.0.to_be_bytes()].concat()
}

pub fn note(text: &str) -> Vec<u8> {
    [&[NOTE], text.as_bytes()].concat()
}

/// Enough about a message to remove it without reading it.
#[derive(Clone, Copy, Debug)]
pub struct Stub<'a> {
    pub slot: Slot,
    pub size: usize,
    pub exchange: &'a str,
}

impl<'a> Stub<'a> {
    pub fn read(value: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(value);
        Ok(Self { slot: Slot::read(&mut reader)?, size: reader.u32()? as usize, exchange: reader.name()? })
    }

    pub fn encode(self) -> Vec<u8> {
        let mut value = Vec::with_capacity(64);
        self.slot.write(&mut value);
        value.put_u32(self.size as u32);
        value.put_short(self.exchange);
        value
    }
}
