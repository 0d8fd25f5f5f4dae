//! Which messages a listing or an edit is about.

use crate::clock::Millis;
use crate::message::properties::{Properties, Property};
use crate::message::{Fields, Id, ParkReason};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Pending,
    Parked,
}

/// Selects the messages that meet every condition given.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    pub state: Option<State>,
    pub vhost: Option<String>,
    pub exchange: Option<String>,
    /// The adopted queue that the message came from.
    pub queue: Option<String>,
    pub routing_key: Option<Vec<u8>>,
    pub key: Option<Vec<u8>>,
    pub id: Option<Id>,
    pub message_id: Option<Vec<u8>>,
    pub correlation_id: Option<Vec<u8>>,
    pub due_from: Option<Millis>,
    pub due_before: Option<Millis>,
    pub reason: Option<ParkReason>,
    pub parked_before: Option<Millis>,
}

impl Selector {
    pub fn matches(&self, message: &Fields<'_>) -> bool {
        let state = if message.parked.is_some() { State::Parked } else { State::Pending };
        let has = |property, wanted: &Option<Vec<u8>>| {
            wanted.as_deref().is_none_or(|wanted| {
                Properties::parse(message.properties).is_ok_and(|properties| properties.get(property) == Some(wanted))
            })
        };
        self.state.is_none_or(|wanted| wanted == state)
            && self.vhost.as_deref().is_none_or(|vhost| vhost == message.vhost)
            && self.exchange.as_deref().is_none_or(|exchange| exchange == message.exchange)
            && self.queue.as_deref().is_none_or(|queue| Some(queue) == message.queue)
            && self.routing_key.as_deref().is_none_or(|routing_key| routing_key == message.routing_key)
            && self.key.as_deref().is_none_or(|key| Some(key) == message.key)
            && self.id.is_none_or(|id| id == message.id)
            && self.due_from.is_none_or(|from| message.due >= from)
            && self.due_before.is_none_or(|before| message.due < before)
            && self.reason.is_none_or(|reason| message.parked.is_some_and(|parked| parked.reason == reason))
            && self.parked_before.is_none_or(|before| message.parked.is_some_and(|parked| parked.at < before))
            && has(Property::MessageId, &self.message_id)
            && has(Property::CorrelationId, &self.correlation_id)
    }
}
