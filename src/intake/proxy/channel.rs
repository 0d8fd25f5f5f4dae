//! What the port knows about one of a client's channels.

use super::confirms::Confirms;
use crate::amqp::content::Assembler;
use crate::amqp::frame::{Frame, Kind, Outbox};
use crate::amqp::method;
use crate::codec::Malformed;
use crate::message::Operation;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Open,
    /// The client or the broker has sent `channel.close`, and they settle that between them.
    Closing,
    /// Holdover has closed the broker's side, and owes the client the rest of the close.
    Refused,
}

/// How far the client has come with a publish.
#[derive(Debug, Default)]
pub enum Publishing {
    #[default]
    Idle,
    /// Only the content header can say whether it is to be held.
    Undecided(Frame),
    Forwarding {
        bytes_left: u64,
    },
    Holding {
        assembler: Assembler,
        size: usize,
    },
}

impl Publishing {
    /// Counts a body frame of a forwarded message, if that is what is expected.
    pub fn forward_body(&mut self, frame: &Frame) -> bool {
        let (Self::Forwarding { bytes_left }, Kind::Body) = (&mut *self, frame.kind) else { return false };
        *bytes_left = bytes_left.saturating_sub(frame.payload().len() as u64);
        if *bytes_left == 0 {
            *self = Self::Idle;
        }
        true
    }
}

#[derive(Debug, Default)]
pub struct Transaction {
    pub held: Vec<Operation>,
    pub bytes: usize,
}

#[derive(Debug, Default)]
pub struct Channel {
    /// Tells this channel from earlier ones with its number.
    pub serial: u64,
    pub phase: Phase,
    pub publishing: Publishing,
    pub confirms: Option<Confirms>,
    pub transaction: Option<Transaction>,
    /// Set while the broker is in the middle of a message to the client: what is left of its body.
    delivering: Option<u64>,
    /// Holdover's own frames, which must not land inside that message.
    deferred: Outbox,
}

impl Channel {
    pub fn new(serial: u64) -> Self {
        Self { serial, ..Self::default() }
    }

    /// Where to put a frame of Holdover's own for the client.
    pub fn own_outbox<'a>(&'a mut self, client: &'a mut Outbox) -> &'a mut Outbox {
        if self.delivering.is_some() { &mut self.deferred } else { client }
    }

    pub fn pass_down(&mut self, frame: &Frame, client: &mut Outbox) -> Result<(), Malformed> {
        client.forward(frame);
        self.delivering = match frame.kind {
            Kind::Method => frame.method_id().is_some_and(method::has_content).then_some(u64::MAX),
            Kind::Header => Some(frame.content_header()?.0),
            Kind::Body => self.delivering.map(|left| left.saturating_sub(frame.payload().len() as u64)),
            Kind::Heartbeat => self.delivering,
        }
        .filter(|left| *left > 0);
        if self.delivering.is_none() && !self.deferred.bytes.is_empty() {
            client.bytes.extend_from_slice(&std::mem::take(&mut self.deferred.bytes));
        }
        Ok(())
    }

    /// Whether the broker owes the client neither a confirm nor the rest of a message.
    pub fn is_settled(&self) -> bool {
        self.phase != Phase::Open
            || self.delivering.is_none() && !self.confirms.as_ref().is_some_and(Confirms::awaits_broker)
    }

    /// Drops what is unfinished, and says how many bytes had been reserved for it.
    pub fn close(&mut self, phase: Phase) -> usize {
        self.phase = phase;
        let partial = match std::mem::take(&mut self.publishing) {
            Publishing::Holding { size, .. } => size,
            // The broker assembles messages even on a channel that it has closed, and objects to half of one.
            forwarding @ Publishing::Forwarding { .. } => {
                self.publishing = forwarding;
                0
            }
            _ => 0,
        };
        partial + self.transaction.take().map_or(0, |transaction| transaction.bytes)
    }
}
