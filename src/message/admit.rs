//! Turns a publish into the operation that the store carries out. Every way in ends here.

use super::delay::{KeyFrom, Refusal, Request};
use super::properties::{Properties, Property};
use super::table::Table;
use super::{Action, Fields, Ids, Message, Operation, ParkReason, Parked};
use crate::clock::{Millis, Now};
use crate::codec::Malformed;

/// What a quorum queue adds to a delivery.
const QUEUE_HEADERS: [&[u8]; 2] = [b"x-delivery-count", b"x-acquired-count"];

/// Why a delivery from one of Holdover's own queues is parked.
#[derive(Debug, thiserror::Error)]
pub enum Unfit {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("it did not come through a front that --delayed-exchange has opened")]
    NoOpenFront,
    #[error("it was sent straight to an inlet's queue, not through a binding")]
    NoBinding,
    #[error("it has a key, and lost its place among that key's operations when it expired in Holdover's queue")]
    KeyedAndExpired,
}

/// A message on its way in, addressed to where it goes when due.
#[derive(Clone, Copy, Debug)]
pub struct Arrival<'a> {
    pub vhost: &'a str,
    pub exchange: &'a str,
    pub routing_key: &'a [u8],
    pub adopted_queue: Option<&'a str>,
    /// Whether a queue delivered it, and so may have added headers.
    pub via_queue: bool,
    pub body: &'a [u8],
    pub now: Now,
}

impl Arrival<'_> {
    pub fn hold<'p>(
        &self,
        properties: Properties<'p>,
        request: &Request<'p>,
        due: Millis,
        ids: &Ids,
    ) -> Result<Operation, Refusal> {
        let is_original = |name| !(self.via_queue && QUEUE_HEADERS.contains(&name));
        let headers = request.spend(properties.headers()?.entries().filter(|entry| is_original(entry.name)));
        let properties = properties.with(Property::Headers, &headers[..]).encode();
        let body = if request.action == Action::Cancel { &[] } else { self.body };
        let fields = Fields { key: request.key.as_deref(), properties: &properties, body, ..self.fields(due, ids) };
        Ok(Operation { action: request.action, message: Message::new(fields) })
    }

    /// Holds a delivery as its headers ask. `age` tells from them how much of the delay has already passed.
    pub fn hold_delivery(
        &self,
        properties: &[u8],
        key_from: Option<KeyFrom>,
        has_expired: bool,
        age: impl FnOnce(Table<'_>) -> Millis,
        ids: &Ids,
    ) -> Result<Operation, Unfit> {
        let properties = Properties::parse(properties)?;
        let request = Request::read(&properties, key_from, self.now.floor())?;
        if has_expired && request.key.is_some() {
            return Err(Unfit::KeyedAndExpired);
        }
        let due = request.due(self.now.ceil().saturating_sub(age(properties.headers()?)));
        Ok(self.hold(properties, &request, due, ids)?)
    }

    /// Keeps a message that cannot be held just as it came, for someone to look at.
    pub fn park(&self, properties: &[u8], why: &str, ids: &Ids) -> Operation {
        let at = self.now.floor();
        let parked = Some(Parked { reason: ParkReason::Invalid, at, detail: why });
        Message::new(Fields { parked, properties, ..self.fields(at, ids) }).into()
    }

    fn fields(&self, due: Millis, ids: &Ids) -> Fields<'_> {
        Fields {
            id: ids.next(due, self.now),
            due,
            vhost: self.vhost,
            exchange: self.exchange,
            routing_key: self.routing_key,
            queue: self.adopted_queue,
            body: self.body,
            ..Fields::EMPTY
        }
    }
}
