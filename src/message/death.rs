//! The headers in which the broker records dead-lettering.

mod expiry;

pub use self::expiry::{Cycle, Expiry};
use super::properties::{Properties, Property};
use super::table::{self, Entry, Table, Value};

pub const DEATHS: &[u8] = b"x-death";
const FIRST: &[u8] = b"x-first-death-";
const LAST: &[u8] = b"x-last-death-";

/// A message as it was before it expired.
#[derive(Debug, PartialEq, Eq)]
pub struct Revived<'a> {
    /// The exchange that it was published to.
    pub exchange: &'a [u8],
    pub properties: Vec<u8>,
}

/// Undoes a message's dead-lettering from `queue`; `None` if that was not its last.
pub fn revive<'a>(properties: Properties<'a>, queue: &str) -> Option<Revived<'a>> {
    let headers = properties.headers().ok()?;
    let is_queue = |table: Table<'_>, name: &str| table.text(name) == Some(queue.as_bytes());
    let is_ours = |death: &Value<'_>| death.as_table().is_some_and(|death| is_queue(death, "queue"));
    if !is_queue(headers, "x-last-death-queue") {
        return None;
    }
    let (ours, earlier): (Vec<_>, Vec<_>) = headers.get(DEATHS)?.items().partition(is_ours);
    let previous = earlier.first().and_then(|death| death.as_table());
    let earlier = table::encode_array(earlier);
    let was_first = is_queue(headers, "x-first-death-queue");

    let restored = table::encode(headers.entries().filter_map(|entry| {
        if entry.name == DEATHS {
            previous.map(|_| Entry::new(DEATHS, Value { tag: b'A', data: &earlier }))
        } else if let Some(field) = entry.name.strip_prefix(LAST) {
            Some(Entry::new(entry.name, previous?.get(field)?))
        } else {
            (!(was_first && entry.name.starts_with(FIRST))).then_some(entry)
        }
    }));
    let expiration = ours.first()?.as_table()?.text("original-expiration");
    Some(Revived {
        // The broker sets this at every death, while a publisher can plant an entry in `x-death`.
        exchange: headers.text("x-last-death-exchange")?,
        properties: properties.with(Property::Headers, &restored[..]).with(Property::Expiration, expiration).encode(),
    })
}
