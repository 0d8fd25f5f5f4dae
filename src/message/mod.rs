//! A held message, its headers and its due time. Pure: no I/O, and the time is an argument.

pub mod admit;
pub mod death;
pub mod delay;
mod id;
pub mod properties;
mod record;
pub mod table;

pub use id::{Id, Ids, InvalidId};
pub use record::{Fields, Message, ParkReason, Parked, Position};

/// What to do about a pending message that has the same key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Action {
    /// Take its place.
    #[default]
    Replace,
    /// Leave it, and drop the new message.
    Keep,
    /// Drop both.
    Cancel,
}

/// What a publish asks of the store. A message without a key is simply held.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    pub action: Action,
    pub message: Message,
}

impl From<Message> for Operation {
    fn from(message: Message) -> Self {
        Self { action: Action::Replace, message }
    }
}
