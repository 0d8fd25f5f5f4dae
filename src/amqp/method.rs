//! The methods that carry or name users' messages, read in place, since their strings need not be text.

use super::Closed;
use crate::codec::{Malformed, Reader};

/// A class number and a method number.
pub type MethodId = (u16, u16);

pub const BASIC: u16 = 60;

pub const CONNECTION_START: MethodId = (10, 10);
pub const CONNECTION_START_OK: MethodId = (10, 11);
pub const CONNECTION_TUNE: MethodId = (10, 30);
pub const CONNECTION_TUNE_OK: MethodId = (10, 31);
pub const CONNECTION_OPEN: MethodId = (10, 40);
pub const CONNECTION_OPEN_OK: MethodId = (10, 41);
pub const CONNECTION_CLOSE: MethodId = (10, 50);
pub const CONNECTION_CLOSE_OK: MethodId = (10, 51);
pub const CONNECTION_BLOCKED: MethodId = (10, 60);
pub const CONNECTION_UNBLOCKED: MethodId = (10, 61);
pub const CHANNEL_OPEN: MethodId = (20, 10);
pub const CHANNEL_OPEN_OK: MethodId = (20, 11);
pub const CHANNEL_CLOSE: MethodId = (20, 40);
pub const CHANNEL_CLOSE_OK: MethodId = (20, 41);
pub const EXCHANGE_DECLARE: MethodId = (40, 10);
pub const EXCHANGE_DECLARE_OK: MethodId = (40, 11);
pub const EXCHANGE_DELETE: MethodId = (40, 20);
pub const EXCHANGE_DELETE_OK: MethodId = (40, 21);
pub const EXCHANGE_BIND: MethodId = (40, 30);
pub const EXCHANGE_BIND_OK: MethodId = (40, 31);
pub const EXCHANGE_UNBIND: MethodId = (40, 40);
pub const EXCHANGE_UNBIND_OK: MethodId = (40, 51);
pub const QOS_OK: MethodId = (BASIC, 11);
pub const CANCEL: MethodId = (BASIC, 30);
pub const PUBLISH: MethodId = (BASIC, 40);
pub const RETURN: MethodId = (BASIC, 50);
pub const DELIVER: MethodId = (BASIC, 60);
pub const GET_OK: MethodId = (BASIC, 71);
pub const ACK: MethodId = (BASIC, 80);
pub const NACK: MethodId = (BASIC, 120);
pub const CONFIRM_SELECT: MethodId = (85, 10);
pub const TX_SELECT: MethodId = (90, 10);
pub const TX_SELECT_OK: MethodId = (90, 11);
pub const TX_COMMIT: MethodId = (90, 20);
pub const TX_ROLLBACK: MethodId = (90, 30);
pub const TX_ROLLBACK_OK: MethodId = (90, 31);

/// Whether a content header and a body follow this method.
pub fn has_content(id: MethodId) -> bool {
    matches!(id, PUBLISH | RETURN | DELIVER | GET_OK)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publish<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub mandatory: bool,
    pub immediate: bool,
}

impl<'a> Publish<'a> {
    pub fn to(exchange: &'a [u8], routing_key: &'a [u8]) -> Self {
        Self { exchange, routing_key, mandatory: false, immediate: false }
    }

    #[must_use]
    pub fn mandatory(self) -> Self {
        Self { mandatory: true, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deliver<'a> {
    pub tag: u64,
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
}

/// `basic.ack` or `basic.nack`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Confirm {
    pub tag: u64,
    pub multiple: bool,
    pub ack: bool,
}

impl Confirm {
    pub fn covers(self, tag: u64) -> bool {
        tag == self.tag || self.multiple && (tag < self.tag || self.tag == 0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Method<'a> {
    Publish(Publish<'a>),
    Deliver(Deliver<'a>),
    Confirm(Confirm),
    /// `channel.close`, or `connection.close` on channel 0.
    Close(Closed),
    Other(MethodId),
}

impl<'a> Method<'a> {
    pub fn parse(payload: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(payload);
        let id = (reader.u16()?, reader.u16()?);
        Ok(match id {
            PUBLISH => {
                reader.u16()?;
                let (exchange, routing_key, bits) = (reader.short()?, reader.short()?, reader.u8()?);
                Self::Publish(Publish { exchange, routing_key, mandatory: bits & 1 != 0, immediate: bits & 2 != 0 })
            }
            DELIVER => {
                let (_consumer, tag, _redelivered) = (reader.short()?, reader.u64()?, reader.u8()?);
                Self::Deliver(Deliver { tag, exchange: reader.short()?, routing_key: reader.short()? })
            }
            ACK | NACK => {
                Self::Confirm(Confirm { tag: reader.u64()?, multiple: reader.u8()? & 1 != 0, ack: id == ACK })
            }
            CHANNEL_CLOSE | CONNECTION_CLOSE => {
                Self::Close(Closed { code: reader.u16()?, text: String::from_utf8_lossy(reader.short()?).into_owned() })
            }
            _ => Self::Other(id),
        })
    }
}
