//! An application's TTL queue: its name, and where and when the broker dead-letters its messages.

use std::str::FromStr;

use serde::Deserialize;
use serde_json::Value;

use super::names;
use crate::amqp::management;
use crate::clock::Millis;
use crate::codec::SHORT_MAX;
use crate::message::delay::{KeyFrom, MAX_DELAY};

/// The name of a queue to adopt.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct QueueName(pub String);

impl FromStr for QueueName {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        if !(1..=SHORT_MAX).contains(&name.len()) {
            Err("the name of a queue has 1 to 255 bytes")
        } else if name.starts_with(names::PREFIX) {
            Err("names that start with 'holdover.' are Holdover's own")
        } else if name.contains(['\r', '\n', '\0']) {
            Err("the name of a queue cannot have a line break or a NUL")
        } else {
            Ok(Self(name.into()))
        }
    }
}

impl TryFrom<String> for QueueName {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        name.parse()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLettering {
    pub exchange: String,
    /// Without one, a message keeps its own.
    pub routing_key: Option<String>,
    pub message_ttl: Option<Millis>,
}

/// What rules out a queue, whoever consumes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unadoptable {
    #[error("it has no dead-letter exchange; give it one by an argument or a policy")]
    NoDeadLetterExchange,
    #[error("it is a stream, which dead-letters nothing")]
    Stream,
    #[error("it is exclusive to another connection")]
    Exclusive,
    #[error("it is auto-delete, so the broker would delete it when Holdover disconnects")]
    AutoDelete,
}

impl DeadLettering {
    /// As a policy spells them. An argument has `x-` in front.
    pub const KEYS: [&str; 3] = ["dead-letter-exchange", "dead-letter-routing-key", "message-ttl"];

    /// As in the broker, an argument beats a policy, but of two TTLs the smaller counts.
    pub fn of(queue: &management::Queue) -> Result<Self, Unadoptable> {
        if queue.kind == "stream" {
            return Err(Unadoptable::Stream);
        } else if queue.exclusive {
            return Err(Unadoptable::Exclusive);
        } else if queue.auto_delete {
            return Err(Unadoptable::AutoDelete);
        }
        let values =
            |name: &str| queue.arguments.get(&format!("x-{name}")).into_iter().chain(queue.effective_policy.get(name));
        let text = |name| values(name).find_map(Value::as_str).map(String::from);
        let [exchange, routing_key, message_ttl] = Self::KEYS;
        Ok(Self {
            exchange: text(exchange).ok_or(Unadoptable::NoDeadLetterExchange)?,
            routing_key: text(routing_key),
            message_ttl: values(message_ttl).filter_map(Value::as_u64).min(),
        })
    }
}

/// A `[queue."NAME"]` table of the config file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "QueueTable")]
pub struct QueueSettings {
    pub key_from: Option<KeyFrom>,
    /// Stands in for the management API.
    pub dead_lettering: Option<DeadLettering>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct QueueTable {
    key_from: Option<KeyFrom>,
    dead_letter_exchange: Option<String>,
    dead_letter_routing_key: Option<String>,
    message_ttl: Option<toml::Value>,
}

impl TryFrom<QueueTable> for QueueSettings {
    type Error = &'static str;

    fn try_from(table: QueueTable) -> Result<Self, Self::Error> {
        let QueueTable { key_from, dead_letter_exchange, dead_letter_routing_key: routing_key, message_ttl } = table;
        if dead_letter_exchange.iter().chain(&routing_key).any(|name| name.len() > SHORT_MAX) {
            return Err("dead_letter_exchange and dead_letter_routing_key can have at most 255 bytes");
        }
        if dead_letter_exchange.is_none() && (routing_key.is_some() || message_ttl.is_some()) {
            return Err("dead_letter_routing_key and message_ttl need dead_letter_exchange beside them");
        }
        let not_a_ttl = "message_ttl must be milliseconds, or a duration such as \"30m\", of at most 10 years";
        let message_ttl = message_ttl.map(|ttl| read_ttl(&ttl).ok_or(not_a_ttl)).transpose()?;
        let dead_lettering = dead_letter_exchange.map(|exchange| DeadLettering {
            exchange: names::from_spelling(&exchange).into(),
            routing_key,
            message_ttl,
        });
        Ok(Self { key_from, dead_lettering })
    }
}

fn read_ttl(ttl: &toml::Value) -> Option<Millis> {
    let millis = match ttl {
        toml::Value::Integer(millis) => (*millis).try_into().ok()?,
        text => humantime::parse_duration(text.as_str()?).ok()?.as_nanos().div_ceil(1_000_000),
    };
    millis.try_into().ok().filter(|millis| *millis <= MAX_DELAY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_describes_the_queue_wholly_or_not_at_all() {
        let read = |text| toml::from_str::<QueueSettings>(text).map(|settings| settings.dead_lettering).ok();
        let described = Some(Some(DeadLettering { exchange: "".into(), routing_key: None, message_ttl: Some(60_000) }));
        assert_eq!(read("dead_letter_exchange = 'amq.default'\nmessage_ttl = '1m'"), described);
        assert_eq!(read("dead_letter_exchange = ''\nmessage_ttl = 60000"), described);
        assert_eq!(read("key_from = 'message_id'"), Some(None));
        assert_eq!(read("message_ttl = 5"), None);
        assert_eq!(read("dead_letter_exchange = 'x'\nmessage_ttl = -1"), None);
        assert_eq!(read("dead_letter_exchange = 'x'\nmessage_ttl = '11y'"), None);
    }
}
