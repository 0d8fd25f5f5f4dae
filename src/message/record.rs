//! A held message as one immutable buffer: the same bytes in memory and in every store.
//!
//! `checksum:4 version:1 flags:1 due:8 id:16 vhost exchange routing-key [queue] [key]
//! [reason:1 parked-at:8 detail] properties body`

use std::fmt;

use bytes::{BufMut, Bytes};

use super::Id;
use crate::clock::Millis;
use crate::codec::{Malformed, PutStrings, Reader, clip};

const VERSION: u8 = 1;
const CHECKSUM_SIZE: usize = 4;
const FLAGS_AT: usize = 5;
const POSITION_AT: usize = 6;

const HAS_QUEUE: u8 = 1;
const HAS_KEY: u8 = 2;
const IS_PARKED: u8 = 4;

/// A message's place in release order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    pub due: Millis,
    pub id: Id,
}

impl Position {
    pub const FIRST: Self = Self::start_of(0);
    pub const LAST: Self = Self { due: Millis::MAX, id: Id(u128::MAX) };

    pub const fn start_of(due: Millis) -> Self {
        Self { due, id: Id(0) }
    }

    /// The first position after this one.
    #[must_use]
    pub fn next(self) -> Self {
        match self.id.0.checked_add(1) {
            Some(id) => Self { due: self.due, id: Id(id) },
            None => Self::start_of(self.due.saturating_add(1)),
        }
    }

    pub fn read(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self { due: reader.u64()?, id: Id(reader.u128()?) })
    }

    pub fn write(self, out: &mut impl BufMut) {
        out.put_u64(self.due);
        out.put_u128(self.id.0);
    }
}

/// Why a message is set aside. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ParkReason {
    /// At its due time it had no route, or its exchange was gone.
    Unroutable = 0,
    /// The broker refused its release.
    Refused = 1,
    /// Holdover could not take it as it was sent.
    Invalid = 2,
    /// Its stored bytes failed their check. They are now its body.
    Damaged = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parked<'a> {
    pub reason: ParkReason,
    pub at: Millis,
    pub detail: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fields<'a> {
    pub id: Id,
    pub due: Millis,
    pub vhost: &'a str,
    /// Where the message goes when due. The default exchange is the empty string.
    pub exchange: &'a str,
    pub routing_key: &'a [u8],
    /// The adopted queue that it came from, if any, which then is the scope of its key.
    pub queue: Option<&'a str>,
    pub key: Option<&'a [u8]>,
    pub parked: Option<Parked<'a>>,
    /// As they will be released, but for `x-holdover-id`.
    pub properties: &'a [u8],
    pub body: &'a [u8],
}

impl<'a> Fields<'a> {
    /// A base for the struct update syntax: no names, no properties, no body.
    pub const EMPTY: Self = Self {
        id: Id(0),
        due: 0,
        vhost: "",
        exchange: "",
        routing_key: b"",
        queue: None,
        key: None,
        parked: None,
        properties: &[0, 0],
        body: b"",
    };

    /// Reads a record without checking its checksum.
    pub fn read(record: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(record);
        reader.take(CHECKSUM_SIZE)?;
        if reader.u8()? != VERSION {
            return Err(Malformed("the record has an unknown version"));
        }
        let flags = reader.u8()?;
        let Position { due, id } = Position::read(&mut reader)?;
        Ok(Self {
            id,
            due,
            vhost: reader.name()?,
            exchange: reader.name()?,
            routing_key: reader.short()?,
            queue: (flags & HAS_QUEUE != 0).then(|| reader.name()).transpose()?,
            key: (flags & HAS_KEY != 0).then(|| reader.short()).transpose()?,
            parked: (flags & IS_PARKED != 0).then(|| read_parked(&mut reader)).transpose()?,
            properties: reader.long()?,
            body: reader.0,
        })
    }

    pub fn position(&self) -> Position {
        Position { due: self.due, id: self.id }
    }

    /// Everything from the version to the length of the properties.
    fn head(&self) -> Vec<u8> {
        let flag = |present: bool, flag| if present { flag } else { 0 };
        let mut out = Vec::with_capacity(128);
        out.put_u8(VERSION);
        out.put_u8(
            flag(self.queue.is_some(), HAS_QUEUE)
                | flag(self.key.is_some(), HAS_KEY)
                | flag(self.parked.is_some(), IS_PARKED),
        );
        self.position().write(&mut out);
        out.put_short(clip(self.vhost));
        out.put_short(clip(self.exchange));
        out.put_short(self.routing_key);
        self.queue.inspect(|queue| out.put_short(clip(queue)));
        self.key.inspect(|key| out.put_short(key));
        if let Some(parked) = self.parked {
            out.put_u8(parked.reason as u8);
            out.put_u64(parked.at);
            out.put_short(clip(parked.detail));
        }
        out.put_u32(self.properties.len() as u32);
        out
    }
}

fn read_parked<'a>(reader: &mut Reader<'a>) -> Result<Parked<'a>, Malformed> {
    use ParkReason::*;
    let reason = [Unroutable, Refused, Invalid, Damaged].get(usize::from(reader.u8()?)).copied();
    let reason = reason.ok_or(Malformed("the record is parked for an unknown reason"))?;
    Ok(Parked { reason, at: reader.u64()?, detail: reader.name()? })
}

/// A record that is known to be whole. Cloning shares the buffer.
#[derive(Clone, PartialEq, Eq)]
pub struct Message(Bytes);

impl Message {
    pub fn new(fields: Fields<'_>) -> Self {
        let mut record = [&[0; CHECKSUM_SIZE], &fields.head()[..], fields.properties, fields.body].concat();
        let checksum = crc32fast::hash(&record[CHECKSUM_SIZE..]);
        record[..CHECKSUM_SIZE].copy_from_slice(&checksum.to_be_bytes());
        Self(record.into())
    }

    pub fn decode(record: Bytes) -> Result<Self, Malformed> {
        let mut reader = Reader(&record);
        if reader.u32()? != crc32fast::hash(reader.0) {
            return Err(Malformed("the record fails its checksum"));
        }
        Fields::read(&record)?;
        Ok(Self(record))
    }

    /// Wraps a record that does not decode as a parked message, so that its bytes can be looked at.
    pub fn damaged(record: &[u8], vhost: &str, position: Position, why: Malformed) -> Self {
        let exchange = Fields::read(record).map_or("", |fields| fields.exchange);
        let parked = Some(Parked { reason: ParkReason::Damaged, at: position.due, detail: why.0 });
        Self::new(Fields { id: position.id, due: position.due, vhost, exchange, parked, body: record, ..Fields::EMPTY })
    }

    pub fn fields(&self) -> Fields<'_> {
        Fields::read(&self.0).expect("a message is built from fields, or checked when decoded")
    }

    pub fn position(&self) -> Position {
        Position::read(&mut Reader(&self.0[POSITION_AT..])).expect("every message has a position")
    }

    pub fn id(&self) -> Id {
        self.position().id
    }

    pub fn due(&self) -> Millis {
        self.position().due
    }

    pub fn has_key(&self) -> bool {
        self.0[FLAGS_AT] & HAS_KEY != 0
    }

    pub fn is_parked(&self) -> bool {
        self.0[FLAGS_AT] & IS_PARKED != 0
    }

    #[must_use]
    pub fn parked(&self, reason: ParkReason, at: Millis, detail: &str) -> Self {
        Self::new(Fields { parked: Some(Parked { reason, at, detail }), ..self.fields() })
    }

    /// The message as pending, at `due`.
    #[must_use]
    pub fn rescheduled(&self, due: Millis) -> Self {
        Self::new(Fields { due, parked: None, ..self.fields() })
    }

    pub fn record(&self) -> &Bytes {
        &self.0
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Fields { body: b"", ..self.fields() }.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: Fields<'static> = Fields {
        id: Id(3),
        due: 4,
        vhost: "/",
        exchange: "订单",
        routing_key: b"\xff\0",
        queue: Some("wait"),
        key: Some(b"\x80"),
        parked: Some(Parked { reason: ParkReason::Refused, at: 9, detail: "no" }),
        properties: &[0x10, 0, 2],
        body: b"body",
    };

    #[test]
    fn every_field_survives_encoding() {
        for fields in [Fields::EMPTY, FULL] {
            assert_eq!(Message::decode(Message::new(fields).0).unwrap().fields(), fields);
        }
    }

    #[test]
    fn any_changed_byte_is_noticed() {
        let record = Message::new(FULL).0;
        for at in 0..record.len() {
            let mut changed = record.to_vec();
            changed[at] ^= 1;
            assert!(Message::decode(changed.into()).is_err(), "byte {at}");
        }
    }
}
