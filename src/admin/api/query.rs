//! Reads a request's parameters. Whatever is not understood is refused, since ignoring it would select too much.

use std::collections::BTreeMap;
use std::fmt::Display;

use axum::extract::FromRequestParts;
use axum::http::header;
use axum::http::request::Parts;
use percent_encoding::percent_decode_str;

use super::endpoints::Input;
use super::error::{ApiError, Result};
use super::parameters::*;
use crate::clock::{Millis, Now};
use crate::codec::SHORT_MAX;
use crate::message::ParkReason;
use crate::message::delay::MAX_DELAY;
use crate::store::{Selector, State};
use crate::topology::names;

/// In 2001. A smaller number is more likely a delay, or seconds.
const EARLIEST_EPOCH_MILLIS: Millis = 1_000_000_000_000;

/// Values are bytes, since keys and properties need not be text.
pub struct Query(BTreeMap<&'static str, Vec<u8>>);

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self> {
        let input = request.extensions.get::<Input>().copied().unwrap_or_default();
        let has_body = request.headers.contains_key(header::TRANSFER_ENCODING)
            || request.headers.get(header::CONTENT_LENGTH).is_some_and(|length| length != "0");
        if has_body && !input.takes_lines {
            return Err(ApiError::BadRequest("this endpoint takes no body; put parameters in the query".into()));
        }
        Self::parse(request.uri.query().unwrap_or_default(), input)
    }
}

pub fn invalid(parameter: &Parameter, problem: impl Display) -> ApiError {
    ApiError::BadRequest(format!("{}: {problem}", parameter.name))
}

impl Query {
    fn parse(query: &str, input: Input) -> Result<Self> {
        let mut values = BTreeMap::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let parameter = input.parameters().find(|parameter| parameter.name == name).ok_or_else(|| {
                let known: Vec<_> = input.parameters().map(|parameter| parameter.name).collect();
                ApiError::BadRequest(format!("unknown parameter {name:?}; this endpoint takes [{}]", known.join(", ")))
            })?;
            let value: Vec<u8> = percent_decode_str(&value.replace('+', " ")).collect();
            if value.is_empty() && name != ROUTING_KEY.name {
                return Err(invalid(parameter, "it is empty"));
            }
            if value.len() > SHORT_MAX {
                return Err(invalid(parameter, "it is longer than 255 bytes"));
            }
            if let Kind::Choice(choices) = parameter.kind
                && !choices.iter().any(|choice| choice.as_bytes() == value)
            {
                return Err(invalid(parameter, format_args!("expected one of {}", choices.join(", "))));
            }
            if values.insert(parameter.name, value).is_some() {
                return Err(invalid(parameter, "it is given twice"));
            }
        }
        match input.parameters().find(|parameter| parameter.is_required && !values.contains_key(parameter.name)) {
            Some(missing) => Err(invalid(missing, "it is missing")),
            None => Ok(Self(values)),
        }
    }

    /// The parameter's value, if it is given, as `parse` reads it.
    pub fn read<T, E: Display>(
        &self,
        parameter: &Parameter,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<Option<T>> {
        let Some(value) = self.0.get(parameter.name) else { return Ok(None) };
        let text = str::from_utf8(value).map_err(|_| invalid(parameter, "it is not UTF-8"))?;
        parse(text).map(Some).map_err(|problem| invalid(parameter, format_args!("{text:?}: {problem}")))
    }

    pub fn text(&self, parameter: &Parameter) -> Result<Option<String>> {
        self.read(parameter, str::parse)
    }

    pub fn flag(&self, parameter: &Parameter) -> Result<bool> {
        Ok(self.read(parameter, str::parse)?.unwrap_or(false))
    }

    pub fn number(&self, parameter: &Parameter) -> Result<u64> {
        let Kind::Number { range, default } = &parameter.kind else { return Err(invalid(parameter, "not a number")) };
        let expected = || format!("expected {} to {}", range.start(), range.end());
        let within = |text: &str| text.parse().ok().filter(|number| range.contains(number)).ok_or_else(expected);
        Ok(self.read(parameter, within)?.unwrap_or(*default))
    }

    pub fn time(&self, parameter: &Parameter, now: Now) -> Result<Option<Millis>> {
        self.read(parameter, |text| parse_time(text, now))
    }

    pub fn selector(&self, now: Now) -> Result<Selector> {
        let bytes = |parameter: Parameter| self.0.get(parameter.name).cloned();
        let reason = |text: &str| serde_json::from_value::<ParkReason>(text.into());
        Ok(Selector {
            state: bytes(STATE).map(|state| if state == b"parked" { State::Parked } else { State::Pending }),
            vhost: self.text(&VHOST)?,
            exchange: self.text(&EXCHANGE)?.map(|name| names::from_spelling(&name).into()),
            queue: self.text(&QUEUE)?,
            routing_key: bytes(ROUTING_KEY),
            key: bytes(KEY),
            id: self.read(&ID, str::parse)?,
            message_id: bytes(MESSAGE_ID),
            correlation_id: bytes(CORRELATION_ID),
            due_from: self.time(&DUE_FROM, now)?,
            due_before: self.time(&DUE_BEFORE, now)?,
            reason: self.read(&REASON, reason)?,
            parked_before: None,
        })
    }
}

/// Whether a selection is of particular messages, and not of all that share a destination or a time.
pub fn names_messages(selector: &Selector) -> bool {
    selector.id.is_some()
        || [&selector.key, &selector.message_id, &selector.correlation_id].iter().any(|name| name.is_some())
}

/// Rounds up, so that nothing is released early.
fn parse_time(text: &str, now: Now) -> std::result::Result<Millis, &'static str> {
    let millis = |nanos: u128| Millis::try_from(nanos.div_ceil(1_000_000)).unwrap_or(Millis::MAX);
    let time = if text == "now" {
        now.floor()
    } else if let Ok(epoch) = text.parse::<Millis>() {
        Some(epoch).filter(|epoch| *epoch >= EARLIEST_EPOCH_MILLIS).ok_or("give a unit, as in 500ms or 30m")?
    } else if let Ok(delay) = humantime::parse_duration(text) {
        now.ceil().saturating_add(millis(delay.as_nanos()))
    } else if let Ok(time) = text.parse::<jiff::Timestamp>() {
        millis(time.as_nanosecond().max(0) as u128)
    } else {
        return Err("expected a duration such as 30m, or a time with its zone such as 2030-01-31T09:00:00Z");
    };
    if time > now.ceil() + MAX_DELAY { Err("it is more than 10 years away") } else { Ok(time) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Now = Now(1_800_000_000_000_500);

    fn select(query: &str) -> std::result::Result<Selector, String> {
        let input = Input { groups: &[SELECTION, &[STATE]], takes_lines: false };
        Query::parse(query, input).and_then(|query| query.selector(NOW)).map_err(|error| error.to_string())
    }

    #[test]
    fn times_are_relative_or_absolute_and_never_rounded_down() {
        for (text, time) in [
            ("now", 1_800_000_000_000),
            ("1h 30m", 1_800_005_400_001),
            ("1800000000123", 1_800_000_000_123),
            ("2027-01-15T16:00:00.0001+08:00", 1_800_000_000_001),
        ] {
            assert_eq!(parse_time(text, NOW), Ok(time), "{text}");
        }
        for text in ["5000", "1800000000", "11years", "2027-01-15T08:00:00", "-5m", "soon", "99999999999999999999"] {
            assert!(parse_time(text, NOW).is_err(), "{text}");
        }
    }

    #[test]
    fn values_are_bytes() {
        let selector = select("key=%FF%00+%2B&exchange=amq.default&routing_key=").unwrap();
        assert_eq!(selector.key.unwrap(), b"\xff\0 +");
        assert_eq!((selector.exchange.unwrap(), selector.routing_key.unwrap()), (String::new(), Vec::new()));
    }

    #[test]
    fn what_would_widen_a_selection_is_refused() {
        for (query, words) in [
            ("exchang=orders", "unknown parameter"),
            ("key=", "key: it is empty"),
            ("exchange=a&exchange=b", "twice"),
            ("state=overdue", "pending, parked"),
            ("vhost=%FF", "UTF-8"),
            ("id=7", "32 hexadecimal"),
        ] {
            assert!(select(query).unwrap_err().contains(words), "{query}");
        }
    }
}
