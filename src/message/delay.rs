//! The headers by which a publisher asks for a delay, and what becomes of them.

use std::borrow::Cow;

use super::properties::{Properties, Property};
use super::table::{self, Entry, Table, Value};
use super::{Action, Id};
use crate::clock::Millis;
use crate::codec::{Malformed, SHORT_MAX};

pub const DELAY: &[u8] = b"x-delay";
pub const DELIVERY_DELAY: &[u8] = b"x-opt-delivery-delay";
pub const DELIVERY_TIME: &[u8] = b"x-opt-delivery-time";
pub const KEY: &[u8] = b"x-delay-key";
pub const ACTION: &[u8] = b"x-delay-action";
pub const ID: &[u8] = b"x-holdover-id";

/// Ten years, leap days included.
pub const MAX_DELAY: Millis = 3653 * 24 * 60 * 60 * 1000;

const NOT_A_DELAY: &str = "is not a delay; send milliseconds, or a duration such as \"30m\"";
const TOO_LONG: &str = "is beyond the limit of 10 years; a point in time belongs in x-opt-delivery-time";
const NOT_A_TIME: &str = "is not a time; send epoch milliseconds, a timestamp or an RFC 3339 string";
const TOO_FAR: &str = "is more than 10 years away";
const NOT_A_KEY: &str = "is not a key; send a string of 1 to 255 bytes, or an integer";
const NOT_AN_ACTION: &str = "is not an action; send \"replace\", \"keep\" or \"cancel\"";
const NO_KEY: &str = "needs a key; set x-delay-key";

/// Why a message cannot be held.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("{header} {value} {problem}")]
    Header { header: String, value: String, problem: &'static str },
    #[error("unreadable properties: {0}")]
    Malformed(#[from] Malformed),
}

fn refusal(entry: Entry<'_>, problem: &'static str) -> Refusal {
    let Entry { name, value } = entry;
    // Short enough for the whole refusal to fit a reply text.
    let start = &value.data[..value.data.len().min(40)];
    let value = match (value.as_integer(), value.as_number()) {
        (Some(integer), _) => integer.to_string(),
        (_, Some(number)) => format!("{number:?}"),
        _ => format!("{:?}", String::from_utf8_lossy(start)),
    };
    Refusal::Header { header: String::from_utf8_lossy(name).into_owned(), value, problem }
}

/// A property that stands in for `x-delay-key`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyFrom {
    MessageId,
    CorrelationId,
}

/// What the headers of one message ask for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request<'a> {
    delay: Option<Millis>,
    delivery_delay: Option<Millis>,
    delivery_time: Option<Millis>,
    pub key: Option<Cow<'a, [u8]>>,
    pub action: Action,
}

impl<'a> Request<'a> {
    pub fn read(properties: &Properties<'a>, key_from: Option<KeyFrom>, now: Millis) -> Result<Self, Refusal> {
        let [delay, delivery_delay, delivery_time, key, action] = find(properties.headers()?);
        let key_property = key_from.and_then(|from| match from {
            KeyFrom::MessageId => properties.get(Property::MessageId),
            KeyFrom::CorrelationId => properties.get(Property::CorrelationId),
        });
        let key = key.map(read_key).transpose()?.or(key_property.filter(|key| !key.is_empty()).map(Cow::from));
        Ok(Self {
            delay: delay.map(read_delay).transpose()?.flatten(),
            delivery_delay: delivery_delay.map(read_delay).transpose()?.flatten(),
            delivery_time: delivery_time.map(|entry| read_time(entry, now)).transpose()?.flatten(),
            action: action.map(|entry| read_action(entry, key.is_some())).transpose()?.unwrap_or_default(),
            key,
        })
    }

    /// Whether the message is Holdover's business at all.
    pub fn is_held(&self) -> bool {
        self.delay.or(self.delivery_delay).or(self.delivery_time).is_some() || self.key.is_some()
    }

    /// The latest time asked for, with delays counted from `start`.
    pub fn due(&self, start: Millis) -> Millis {
        let delay = self.delay.max(self.delivery_delay).unwrap_or(0);
        (start + delay).max(self.delivery_time.unwrap_or(0))
    }

    /// The headers as they will be released: with nothing left that could delay the message again.
    pub fn spend(&self, headers: impl Iterator<Item = Entry<'a>>) -> Vec<u8> {
        let negative = self.delay.map(|delay| (-(delay as i64)).to_be_bytes());
        let mut delay_seen = false;
        table::encode(headers.filter_map(|entry| match (entry.name, &negative) {
            (DELIVERY_DELAY | DELIVERY_TIME | ACTION | ID, _) => None,
            (DELAY, _) if std::mem::replace(&mut delay_seen, true) => None,
            (DELAY, Some(wide)) => {
                // Older Spring and pika misread the wide form.
                let narrow =
                    !matches!(entry.value.tag, b'l' | b'L' | b'T') && i32::try_from(i64::from_be_bytes(*wide)).is_ok();
                let (tag, data) = if narrow { (b'I', &wide[4..]) } else { (b'l', &wide[..]) };
                Some(Entry::new(DELAY, Value { tag, data }))
            }
            _ => Some(entry),
        }))
    }
}

fn find(headers: Table<'_>) -> [Option<Entry<'_>>; 5] {
    let mut found = [None; 5];
    for entry in headers.entries().filter(|entry| entry.value.tag != b'V') {
        let names = [DELAY, DELIVERY_DELAY, DELIVERY_TIME, KEY, ACTION];
        if let Some(index) = names.iter().position(|name| *name == entry.name) {
            found[index].get_or_insert(entry);
        }
    }
    found
}

/// A number as it is, and a string as a number or else by `parse`. `None` for any other type.
fn read_number(value: Value<'_>, parse: impl Fn(&str) -> Option<f64>) -> Option<f64> {
    let Some(text) = value.as_text() else { return value.as_number() };
    let text = String::from_utf8_lossy(text);
    Some(text.trim().parse().ok().or_else(|| parse(text.trim())).unwrap_or(f64::NAN))
}

fn read_delay(entry: Entry<'_>) -> Result<Option<Millis>, Refusal> {
    let duration = |text: &str| Some(humantime::parse_duration(text).ok()?.as_nanos().div_ceil(1_000_000) as f64);
    match read_number(entry.value, duration) {
        Some(millis) if millis.is_nan() => Err(refusal(entry, NOT_A_DELAY)),
        Some(millis) if millis > MAX_DELAY as f64 => Err(refusal(entry, TOO_LONG)),
        Some(millis) if millis > 0.0 => Ok(Some(millis.ceil() as Millis)),
        _ => Ok(None),
    }
}

fn read_time(entry: Entry<'_>, now: Millis) -> Result<Option<Millis>, Refusal> {
    let rfc3339 = |text: &str| {
        let nanos = text.parse::<jiff::Timestamp>().ok()?.as_nanosecond();
        Some((nanos.max(0) as u128).div_ceil(1_000_000) as f64)
    };
    let unit = if entry.value.tag == b'T' { 1000.0 } else { 1.0 };
    match read_number(entry.value, rfc3339).map(|time| time * unit) {
        Some(time) if time.is_nan() => Err(refusal(entry, NOT_A_TIME)),
        Some(time) if time > (now + MAX_DELAY) as f64 => Err(refusal(entry, TOO_FAR)),
        time => Ok(time.map(|time| time.ceil() as Millis)),
    }
}

fn read_key(entry: Entry<'_>) -> Result<Cow<'_, [u8]>, Refusal> {
    let Value { tag, data } = entry.value;
    match entry.value.as_integer() {
        Some(number) => Ok(number.to_string().into_bytes().into()),
        None if matches!(tag, b'S' | b'x') && (1..=SHORT_MAX).contains(&data.len()) => Ok(data.into()),
        None => Err(refusal(entry, NOT_A_KEY)),
    }
}

fn read_action(entry: Entry<'_>, has_key: bool) -> Result<Action, Refusal> {
    let action = match entry.value.as_text() {
        Some(b"replace") => Action::Replace,
        Some(b"keep") => Action::Keep,
        Some(b"cancel") => Action::Cancel,
        _ => return Err(refusal(entry, NOT_AN_ACTION)),
    };
    if has_key { Ok(action) } else { Err(refusal(entry, NO_KEY)) }
}

/// Stored properties as they are released: with `x-holdover-id`.
pub fn with_id(properties: &[u8], id: Id) -> Result<Vec<u8>, Malformed> {
    let properties = Properties::parse(properties)?;
    let id = id.hex();
    let others = properties.headers()?.entries().filter(|entry| entry.name != ID);
    let headers = table::encode(others.chain([Entry::new(ID, Value::text(&id))]));
    Ok(properties.with(Property::Headers, &headers[..]).encode())
}

/// The id in the properties of a released message.
pub fn id_of(properties: &[u8]) -> Option<Id> {
    let headers = Properties::parse(properties).ok()?.headers().ok()?;
    str::from_utf8(headers.text(ID)?).ok()?.parse().ok()
}

#[cfg(test)]
mod tests;
