//! Asks the broker whether a login may publish something, without publishing it.
//!
//! A publish in a transaction that is rolled back passes every check and is delivered nowhere. Each probe needs
//! a fresh channel, because a busy one keeps a permission that has been revoked.

use bytes::BufMut;

use super::frame::Outbox;
use super::method::{self, Publish};
use crate::codec::PutStrings;

/// A publish to try. Its body is `size` zeros.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    pub exchange: Vec<u8>,
    pub routing_key: Vec<u8>,
    pub properties: Vec<u8>,
    pub size: usize,
}

impl Probe {
    pub fn to(exchange: impl AsRef<[u8]>, routing_key: impl AsRef<[u8]>) -> Self {
        Self {
            exchange: exchange.as_ref().into(),
            routing_key: routing_key.as_ref().into(),
            properties: vec![0, 0],
            size: 0,
        }
    }
}

/// What to ask on one fresh channel: whether these exchanges exist, and whether these publishes would pass.
#[derive(Clone, Debug, Default)]
pub struct Questions {
    pub exchanges: Vec<String>,
    pub probes: Vec<Probe>,
}

impl Questions {
    /// The broker answers yes to all with `tx.rollback-ok`, and no to one by closing the channel.
    pub fn write(&self, outbox: &mut Outbox, channel: u16) {
        const PASSIVE_NO_WAIT: u8 = 0b1_0001;
        outbox.open_channel(channel);
        outbox.bare_method(channel, method::TX_SELECT);
        for exchange in &self.exchanges {
            outbox.raw_method(channel, method::EXCHANGE_DECLARE, |out| {
                out.put_u16(0);
                out.put_short(exchange);
                out.put_short("direct");
                out.put_u8(PASSIVE_NO_WAIT);
                out.put_long([]);
            });
        }
        for Probe { exchange, routing_key, properties, size } in &self.probes {
            outbox.publish(channel, Publish::to(exchange, routing_key), properties, &vec![0; *size]);
        }
        outbox.bare_method(channel, method::TX_ROLLBACK);
    }
}
