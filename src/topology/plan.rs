//! What the configuration asks for in one vhost.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use serde::Deserialize;

use super::names::{self, Undelayable};
use super::{DeadLettering, QueueName, QueueSettings};
use crate::message::delay::KeyFrom;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Plan {
    pub delayed_exchange: Vec<DelayedExchange>,
    /// By the spelling of the exchange's name.
    pub exchange: BTreeMap<String, ExchangeSettings>,
    pub adopt_queue: BTreeSet<QueueName>,
    pub queue: BTreeMap<String, QueueSettings>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ExchangeSettings {
    pub key_from: Option<KeyFrom>,
}

impl Plan {
    pub fn key_from(&self, exchange: &str) -> Option<KeyFrom> {
        self.exchange.get(names::spelling(exchange))?.key_from
    }

    /// What the config file says of a queue, in place of the management API.
    pub fn dead_lettering(&self, queue: &str) -> Option<&DeadLettering> {
        self.queue.get(queue)?.dead_lettering.as_ref()
    }
}

/// `NAME[:TYPE]`: an exchange whose front is open to publishers.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct DelayedExchange {
    pub name: String,
    pub front: String,
    /// The type to declare the exchange with, if Holdover is to declare it.
    pub kind: Option<String>,
}

impl FromStr for DelayedExchange {
    type Err = Undelayable;

    fn from_str(text: &str) -> Result<Self, Undelayable> {
        // Some frameworks put colons into names, so only a known type counts as one.
        let is_type = |kind: &str| matches!(kind, "direct" | "fanout" | "topic" | "headers") || kind.starts_with("x-");
        let (name, kind) = match text.rsplit_once(':') {
            Some((name, kind)) if is_type(kind) => (name, Some(kind)),
            _ => (text, None),
        };
        // Most likely an unset variable, and it would let publishers reach every queue.
        if name.is_empty() {
            return Err(Undelayable::Unnamed);
        }
        let name = names::from_spelling(name);
        // The broker has its own exchanges already, and refuses to declare them.
        let kind = kind.filter(|_| !name.is_empty() && !name.starts_with("amq.")).map(Into::into);
        Ok(Self { name: name.into(), front: names::front(name)?, kind })
    }
}

impl TryFrom<String> for DelayedExchange {
    type Error = Undelayable;

    fn try_from(text: String) -> Result<Self, Undelayable> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_known_type_is_cut_from_the_name() {
        let parts = |text: &str| text.parse().map(|DelayedExchange { name, kind, .. }| (name, kind));
        assert_eq!(parts("orders:topic"), Ok(("orders".into(), Some("topic".into()))));
        assert_eq!(parts("Shop:Order"), Ok(("Shop:Order".into(), None)));
        assert_eq!(parts("amq.default:direct"), Ok((String::new(), None)));
        assert_eq!(parts("holdover.ingress"), Err(Undelayable::Reserved));
        assert_eq!(parts(&"x".repeat(244)), Err(Undelayable::TooLong));
    }
}
