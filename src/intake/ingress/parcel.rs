//! What Holdover itself sends through the ingress queue.
//!
//! A parcel carries Holdover's own `user_id`, which the broker vouches for. It has no expiration, and one with
//! operations has no priority, so nothing can reorder them.

use bytes::{BufMut, Bytes};

use super::markers::{self, Token};
use crate::codec::{Malformed, PutStrings, Reader};
use crate::message::properties::{Properties, Property};
use crate::message::{Action, Message, Operation};
use crate::topology::names;

const OPERATIONS: &[u8] = b"holdover.operations.1";
const MARKER: &[u8] = b"holdover.marker.1";
const ANSWER: &[u8] = b"holdover.answer.1";
const ROLL_CALL: &[u8] = b"holdover.roll-call.1";
const ACTIONS: [Action; 3] = [Action::Replace, Action::Keep, Action::Cancel];
/// Operations share a parcel up to this size, which any broker's `max_message_size` allows.
pub const SHARED_SIZE: usize = 64 << 10;

#[derive(Debug, PartialEq, Eq)]
pub enum Parcel {
    Operations(Vec<Operation>),
    /// Shows, by coming out of the queue, that all before it has.
    Marker {
        token: Token,
        priority: u8,
        /// The queue to go through, if not the ingress queue.
        inlet: Option<String>,
    },
    /// Goes to the sender of a marker that another sidecar took.
    Answer(Token),
    /// Comes back from each inlet's beacon, to every sidecar.
    RollCall,
}

impl Parcel {
    pub fn pack(operations: Vec<Operation>) -> Vec<Self> {
        let (mut parcels, mut size) = (Vec::new(), 0);
        for operation in operations {
            size += operation.message.size();
            match parcels.last_mut() {
                Some(Self::Operations(open)) if size <= SHARED_SIZE => open.push(operation),
                _ => {
                    size = operation.message.size();
                    parcels.push(Self::Operations(vec![operation]));
                }
            }
        }
        parcels
    }

    pub fn is_large(&self) -> bool {
        matches!(self, Self::Operations(operations) if operations.iter().any(|one| one.message.size() > SHARED_SIZE))
    }

    /// The exchange and the routing key.
    pub fn address(&self) -> (&'static str, String) {
        match self {
            Self::Answer(token) => (names::ANSWERS, markers::sender_of(*token)),
            Self::Marker { inlet: Some(queue), .. } => (names::ANSWERS, queue.clone()),
            Self::RollCall => (names::ROLL_CALL, String::new()),
            Self::Operations(_) | Self::Marker { .. } => (names::RELAY, String::new()),
        }
    }

    /// The properties and the body.
    pub fn encode(&self, user: &str) -> (Vec<u8>, Vec<u8>) {
        let base = Properties::default().with(Property::UserId, user.as_bytes()).with(Property::DeliveryMode, &[2][..]);
        match self {
            Self::RollCall => (base.with(Property::Type, ROLL_CALL).encode(), Vec::new()),
            Self::Marker { token, priority, .. } => (
                base.with(Property::Type, MARKER).with(Property::Priority, &[*priority][..]).encode(),
                token.to_be_bytes().into(),
            ),
            Self::Answer(token) => (base.with(Property::Type, ANSWER).encode(), token.to_be_bytes().into()),
            Self::Operations(operations) => {
                let mut body = Vec::new();
                for Operation { action, message } in operations {
                    body.put_u8(*action as u8);
                    body.put_long(message.record());
                }
                (base.with(Property::Type, OPERATIONS).encode(), body)
            }
        }
    }

    pub fn decode(properties: &Properties<'_>, body: &[u8], user: &str) -> Result<Self, Malformed> {
        if properties.get(Property::UserId) != Some(user.as_bytes()) {
            return Err(Malformed("it came through holdover.relay, but not from Holdover's own user"));
        }
        let mut reader = Reader(body);
        match properties.get(Property::Type) {
            Some(MARKER) => Ok(Self::Marker { token: reader.u128()?, priority: 0, inlet: None }),
            Some(ROLL_CALL) => Ok(Self::RollCall),
            Some(ANSWER) => Ok(Self::Answer(reader.u128()?)),
            Some(OPERATIONS) => {
                let mut operations = Vec::new();
                while !reader.is_empty() {
                    let action =
                        *ACTIONS.get(usize::from(reader.u8()?)).ok_or(Malformed("it has an unknown action"))?;
                    operations
                        .push(Operation { action, message: Message::decode(Bytes::copy_from_slice(reader.long()?))? });
                }
                Ok(Self::Operations(operations))
            }
            _ => Err(Malformed("it came through holdover.relay, but is of no type that this Holdover knows")),
        }
    }
}
