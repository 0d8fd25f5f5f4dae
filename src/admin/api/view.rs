//! A stored message as people read it.

use serde_json::{Map, Value as Json, json};

use super::model::{MessageView, ParkedView};
use crate::admin::Text;
use crate::clock::Millis;
use crate::message::properties::{Properties, Property};
use crate::message::table::{Table, Value};
use crate::store::Listed;
use crate::topology::names;

/// Tables and arrays deeper than this are left out.
const MAX_DEPTH: usize = 8;
/// So are the values after this many, each of which takes far more memory as JSON than on the wire.
const MAX_VALUES: usize = 2000;
const LEFT_OUT: &str = "…";

pub fn message(Listed { message, body_size }: &Listed) -> MessageView {
    let fields = message.fields();
    let body_truncated = fields.body.len() < *body_size;
    MessageView {
        id: fields.id.to_string(),
        state: if message.is_parked() { "parked" } else { "pending" }.into(),
        due: time(fields.due),
        due_ms: fields.due,
        vhost: fields.vhost.into(),
        exchange: names::spelling(fields.exchange).into(),
        routing_key: Text::new(fields.routing_key),
        queue: fields.queue.map(Into::into),
        key: fields.key.map(Text::new),
        parked: (fields.parked).map(|parked| ParkedView {
            reason: parked.reason,
            at: time(parked.at),
            detail: parked.detail.into(),
        }),
        properties: properties(fields.properties),
        body: if body_truncated { Text::start(fields.body) } else { Text::new(fields.body) },
        body_size: *body_size,
        body_truncated,
    }
}

/// RFC 3339, in UTC.
pub fn time(time: Millis) -> String {
    let time = i64::try_from(time).ok().and_then(|time| jiff::Timestamp::from_millisecond(time).ok());
    format!("{:.3}", time.unwrap_or(jiff::Timestamp::MAX))
}

fn properties(bytes: &[u8]) -> Map<String, Json> {
    let Ok(properties) = Properties::parse(bytes) else {
        return Map::from_iter([("unreadable".into(), json!(Text::new(bytes)))]);
    };
    let decode = |property| {
        let data = properties.get(property)?;
        let (name, tag) = match property {
            Property::ContentType => ("content_type", b'S'),
            Property::ContentEncoding => ("content_encoding", b'S'),
            Property::Headers => ("headers", b'F'),
            Property::DeliveryMode => ("delivery_mode", b'B'),
            Property::Priority => ("priority", b'B'),
            Property::CorrelationId => ("correlation_id", b'S'),
            Property::ReplyTo => ("reply_to", b'S'),
            Property::Expiration => ("expiration", b'S'),
            Property::MessageId => ("message_id", b'S'),
            Property::Timestamp => ("timestamp", b'T'),
            Property::Type => ("type", b'S'),
            Property::UserId => ("user_id", b'S'),
            Property::AppId => ("app_id", b'S'),
            Property::ClusterId => ("cluster_id", b'S'),
        };
        Some((name.into(), Decoder { values_left: MAX_VALUES }.value(Value { tag, data }, 0)))
    };
    Property::ALL.into_iter().filter_map(decode).collect()
}

struct Decoder {
    values_left: usize,
}

impl Decoder {
    fn value(&mut self, value: Value<'_>, depth: usize) -> Json {
        self.values_left = self.values_left.saturating_sub(1);
        let bytes = || json!(Text::new(value.data));
        match value.tag {
            b'F' | b'A' if depth > MAX_DEPTH => LEFT_OUT.into(),
            b'F' => value.as_table().map_or_else(bytes, |table| self.table(table, depth + 1)),
            b'A' => self.array(value, depth + 1),
            b'V' => Json::Null,
            b't' => (value.data != [0]).into(),
            _ => match (value.as_integer(), value.as_number()) {
                (Some(integer), _) => json!(integer),
                (_, Some(number)) if number.is_finite() => number.into(),
                (_, Some(number)) => number.to_string().into(),
                _ => bytes(),
            },
        }
    }

    fn table(&mut self, table: Table<'_>, depth: usize) -> Json {
        let mut entries = Map::new();
        for entry in table.entries() {
            if self.values_left == 0 {
                entries.insert(LEFT_OUT.into(), LEFT_OUT.into());
                break;
            }
            // Like the broker, takes the first of several entries with one name.
            entries.entry(String::from_utf8_lossy(entry.name)).or_insert_with(|| self.value(entry.value, depth));
        }
        entries.into()
    }

    fn array(&mut self, array: Value<'_>, depth: usize) -> Json {
        let mut items = Vec::new();
        for item in array.items() {
            if self.values_left == 0 {
                items.push(LEFT_OUT.into());
                break;
            }
            items.push(self.value(item, depth));
        }
        items.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::table::{self, Entry};
    use crate::message::{Fields, Message};

    fn shown(tag: u8, data: &[u8]) -> Json {
        let headers = table::encode([Entry::new("h", Value { tag, data })]);
        properties(&Properties::default().with(Property::Headers, &headers[..]).encode())["headers"]["h"].clone()
    }

    #[test]
    fn header_values_become_their_like_in_json() {
        assert_eq!(shown(b'I', &(-5000i32).to_be_bytes()), json!(-5000));
        assert_eq!(shown(b'T', &[0xff; 8]), json!(u64::MAX));
        assert_eq!(shown(b'd', &f64::NAN.to_be_bytes()), json!("NaN"));
        assert_eq!(shown(b'S', b"\xff"), json!({"base64": "/w=="}));
        assert_eq!(shown(b'A', b"t\x01V"), json!([true, null]));
    }

    #[test]
    fn deep_and_wide_headers_are_cut_short() {
        let deep = (0..5000).fold(Vec::new(), |inner, _| table::encode_array([Value { tag: b'A', data: &inner }]));
        assert_eq!(shown(b'A', &deep), json!([[[[[[[[LEFT_OUT]]]]]]]]));
        assert_eq!(shown(b'A', &[b'V'; 100_000]).as_array().unwrap().len(), MAX_VALUES - 1);
    }

    #[test]
    fn a_body_cut_inside_a_character_is_still_text() {
        let view = message(&Listed::new(&Message::new(Fields { body: "订单".as_bytes(), ..Fields::EMPTY }), 4));
        assert_eq!((view.body, view.body_size, view.body_truncated), (Text::Plain("订".into()), 6, true));
    }
}
