//! The format of `export` and `import`: one message a line, with every byte kept.

use std::borrow::Cow;
use std::io;
use std::ops::RangeInclusive;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::Text;
use crate::clock::Millis;
use crate::codec::{Malformed, SHORT_MAX};
use crate::message::delay::MAX_DELAY;
use crate::message::properties::Properties;
use crate::message::{Fields, InvalidId, Message, ParkReason, Parked};
use crate::topology::names;

const VERSION: u64 = 1;
/// Room for a body of 128 MiB, the largest that any RabbitMQ takes by default.
pub const MAX_LINE: usize = 176 << 20;
/// The exporting machine's clock may have been ahead.
const CLOCK_SLACK: Millis = 24 * 60 * 60 * 1000;
/// A multiple of three, so that the base64 of the pieces is that of the whole.
const BODY_PIECE: usize = 48 << 10;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Line<'a> {
    version: u64,
    #[serde(borrow)]
    id: Cow<'a, str>,
    due_ms: Millis,
    #[serde(borrow)]
    vhost: Cow<'a, str>,
    #[serde(borrow)]
    exchange: Cow<'a, str>,
    routing_key: Text,
    #[serde(skip_serializing_if = "Option::is_none")]
    queue: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parked: Option<ParkedLine<'a>>,
    #[serde(borrow)]
    properties: Cow<'a, str>,
    /// Last, so that it can be written in pieces.
    #[serde(borrow)]
    body: Cow<'a, str>,
    /// These two are the command's, which alone sees a whole file.
    #[serde(rename = "line", default, skip_serializing)]
    _line: IgnoredAny,
    #[serde(rename = "last", default, skip_serializing)]
    _last: IgnoredAny,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ParkedLine<'a> {
    reason: ParkReason,
    at_ms: Millis,
    detail: Cow<'a, str>,
}

#[derive(Debug, thiserror::Error)]
pub enum BadLine {
    #[error("it is longer than {} MiB", MAX_LINE >> 20)]
    TooLong,
    #[error("the file is UTF-16; save it as UTF-8")]
    Utf16,
    #[error("it breaks off, so the file was cut short, or a message is spread over lines (with jq, use -c)")]
    CutShort,
    #[error("it is not a line of `holdover export`: {0}")]
    Json(String),
    #[error("it has format version {0}, and this Holdover reads {VERSION}; upgrade Holdover")]
    Version(u64),
    #[error(transparent)]
    Id(#[from] InvalidId),
    #[error("{field} must have {} to {} bytes", .allowed.start(), .allowed.end())]
    Length { field: &'static str, allowed: RangeInclusive<usize> },
    #[error("{0} is not base64: {1}")]
    Base64(&'static str, base64::DecodeError),
    #[error("{0} is more than 10 years away")]
    TooFar(&'static str),
    #[error("the properties are unreadable: {0}")]
    Properties(#[from] Malformed),
}

/// Writes a message's line, without ever holding the base64 of a large body.
pub async fn write_line(message: &Fields<'_>, out: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    let mut head = Vec::with_capacity(512);
    let line = Line {
        version: VERSION,
        id: message.id.to_string().into(),
        due_ms: message.due,
        vhost: message.vhost.into(),
        exchange: names::spelling(message.exchange).into(),
        routing_key: Text::new(message.routing_key),
        queue: message.queue.map(Into::into),
        key: message.key.map(Text::new),
        parked: (message.parked).map(|Parked { reason, at, detail }| ParkedLine {
            reason,
            at_ms: at,
            detail: detail.into(),
        }),
        properties: BASE64_STANDARD.encode(message.properties).into(),
        body: "".into(),
        _line: IgnoredAny,
        _last: IgnoredAny,
    };
    serde_json::to_writer(&mut head, &line)?;
    out.write_all(&head[..head.len() - r#""}"#.len()]).await?;
    for piece in message.body.chunks(BODY_PIECE) {
        out.write_all(BASE64_STANDARD.encode(piece).as_bytes()).await?;
    }
    out.write_all(b"\"}\n").await
}

/// Appends the next line, or enough of it to show that it is too long. Returns `false` at the end.
pub async fn read_line(input: &mut (impl AsyncBufRead + Unpin), out: &mut Vec<u8>) -> io::Result<bool> {
    Ok(input.take(MAX_LINE as u64 + 1).read_until(b'\n', out).await? > 0)
}

/// A line without what editors put around it.
pub fn trim(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii()
}

/// The message of a line; `None` if the line is blank.
pub fn parse_line(line: &[u8], now: Millis) -> Result<Option<Message>, BadLine> {
    if line.len() > MAX_LINE {
        return Err(BadLine::TooLong);
    }
    match trim(line) {
        [] => Ok(None),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Err(BadLine::Utf16),
        json => serde_json::from_slice::<Line>(json).map_err(|error| explain(json, &error))?.message(now).map(Some),
    }
}

fn explain(json: &[u8], error: &serde_json::Error) -> BadLine {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    match serde_json::from_slice(json) {
        Ok(Versioned { version }) if version != VERSION => BadLine::Version(version),
        _ if error.is_eof() => BadLine::CutShort,
        // To the parser every line is the first, and its words can quote a value of any length.
        _ => BadLine::Json(crate::codec::clip(&error.to_string().replace(" at line 1 column", " at column")).into()),
    }
}

impl Line<'_> {
    fn message(self, now: Millis) -> Result<Message, BadLine> {
        if self.version != VERSION {
            return Err(BadLine::Version(self.version));
        }
        let bytes = |field, text: Text| text.into_bytes().map_err(|error| BadLine::Base64(field, error));
        let decode = |field, text: &str| BASE64_STANDARD.decode(text).map_err(|error| BadLine::Base64(field, error));
        let routing_key = bytes("routing_key", self.routing_key)?;
        let key = self.key.map(|key| bytes("key", key)).transpose()?;
        let fields = Fields {
            id: self.id.parse()?,
            due: self.due_ms,
            vhost: &self.vhost,
            exchange: names::from_spelling(&self.exchange),
            routing_key: &routing_key,
            queue: self.queue.as_deref(),
            key: key.as_deref(),
            parked: (self.parked.as_ref()).map(|parked| Parked {
                reason: parked.reason,
                at: parked.at_ms,
                detail: &parked.detail,
            }),
            properties: &decode("properties", &self.properties)?,
            body: &decode("body", &self.body)?,
        };
        check(&fields, now)?;
        Ok(Message::new(fields))
    }
}

fn check(message: &Fields<'_>, now: Millis) -> Result<(), BadLine> {
    for (field, length, shortest) in [
        ("vhost", Some(message.vhost.len()), 1),
        ("exchange", Some(message.exchange.len()), 0),
        ("routing_key", Some(message.routing_key.len()), 0),
        ("queue", message.queue.map(str::len), 1),
        ("key", message.key.map(<[u8]>::len), 1),
        ("parked.detail", message.parked.map(|parked| parked.detail.len()), 0),
    ] {
        let allowed = shortest..=SHORT_MAX;
        if length.is_some_and(|length| !allowed.contains(&length)) {
            return Err(BadLine::Length { field, allowed });
        }
    }
    for (field, time) in [("due_ms", message.due), ("parked.at_ms", message.parked.map_or(0, |parked| parked.at))] {
        if time > now + MAX_DELAY + CLOCK_SLACK {
            return Err(BadLine::TooFar(field));
        }
    }
    // Unreadable properties may be why a message was parked.
    if message.parked.is_none() {
        Properties::parse(message.properties)?.headers()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::message::Id;

    const PLAIN: Fields<'static> = Fields { vhost: "/", due: 5, body: b"body", ..Fields::EMPTY };

    fn line_of(message: &Fields<'_>) -> Vec<u8> {
        let mut line = Vec::new();
        write_line(message, &mut line).now_or_never().unwrap().unwrap();
        line
    }

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn a_line_keeps_every_byte(
            id: u128,
            name in "\\PC{1,40}|[\\x00-\\x1f\"\\\\]{1,9}",
            key in vec(any::<u8>(), 1..=255),
            body_size in prop_oneof![0..9usize, BODY_PIECE - 2..BODY_PIECE + 3],
            is_parked: bool,
        ) {
            let body: Vec<u8> = key.iter().copied().cycle().take(body_size).collect();
            let parked = is_parked.then_some(Parked { reason: ParkReason::Invalid, at: 3, detail: &name });
            let fields = Fields {
                id: Id(id), due: 7, vhost: &name, exchange: &name, routing_key: &key, queue: Some(&name),
                key: Some(&key), parked, properties: if is_parked { &key } else { &[0x10, 0, 2] }, body: &body,
            };
            prop_assert_eq!(parse_line(&line_of(&fields), 0).unwrap(), Some(Message::new(fields)));
        }
    }

    #[test]
    fn lines_are_read_as_editors_save_them() {
        let saved = ["\u{feff}".as_bytes(), line_of(&PLAIN).trim_ascii(), b"\r\n"].concat();
        assert_eq!(parse_line(&saved, 0).unwrap(), Some(Message::new(PLAIN)));
        assert_eq!(parse_line(b" \r\n", 0).unwrap(), None);
        assert!(matches!(parse_line(b"\xff\xfe{\0", 0), Err(BadLine::Utf16)));
    }

    #[test]
    fn a_bad_field_is_named() {
        for (field, value, words) in [
            ("version", json!(2), "version 2"),
            ("id", json!("abc"), "32 hexadecimal"),
            ("vhost", json!(""), "vhost must have 1 to 255"),
            ("exchange", json!("x".repeat(256)), "exchange must have"),
            ("routing_key", json!("x".repeat(256)), "routing_key must have"),
            ("key", json!(""), "key must have"),
            ("key", json!({"base64": "!"}), "key is not base64"),
            ("due_ms", json!(u64::MAX), "due_ms is more than 10 years"),
            ("properties", json!("gAA="), "properties are unreadable"),
            ("body", json!("not base64"), "body is not base64"),
            ("due", json!(1), "unknown field `due`"),
        ] {
            let mut line: Value = serde_json::from_slice(&line_of(&PLAIN)).unwrap();
            line[field] = value;
            let error = parse_line(line.to_string().as_bytes(), 0).unwrap_err().to_string();
            assert!(error.contains(words), "{field}: {error}");
        }
    }
}
