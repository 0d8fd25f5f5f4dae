//! The names of Holdover's exchanges and queues.

use crate::codec::SHORT_MAX;

pub const PREFIX: &str = "holdover.";
const FRONT_PREFIX: &str = "holdover.to.";
/// The exchange behind every front, and the queue that it feeds.
pub const INGRESS: &str = "holdover.ingress";
/// The exchange and the queue for messages whose own expiration ran out in the ingress queue.
pub const EXPIRED: &str = "holdover.expired";
/// The exchange by which Holdover itself publishes to the ingress queue.
pub const RELAY: &str = "holdover.relay";
/// The exchange that leads to every inlet's beacon, and the routing key of what comes back.
pub const ROLL_CALL: &str = "holdover.inlets";
/// The exchange by which a sidecar tells another that its marker has come through the ingress queue.
pub const ANSWERS: &str = "holdover.answers";
/// The exchange, and the start of the queues' names, by which sidecars share out adopted queues.
pub const ADOPTED: &str = "holdover.adopted";
/// The type with which applications declare an exchange of the delayed-message plugin.
pub const PLUGIN_TYPE: &str = "x-delayed-message";
/// How people write the default exchange, whose name on the wire is empty.
pub const DEFAULT_EXCHANGE: &str = "amq.default";

/// An exchange's name on the wire.
pub fn from_spelling(spelling: &str) -> &str {
    if spelling == DEFAULT_EXCHANGE { "" } else { spelling }
}

pub fn spelling(exchange: &str) -> &str {
    if exchange.is_empty() { DEFAULT_EXCHANGE } else { exchange }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Undelayable {
    #[error("the name is empty; the default exchange is spelled amq.default")]
    Unnamed,
    #[error("the name of a delayed exchange can have at most 243 bytes")]
    TooLong,
    #[error("names that start with 'holdover.' are Holdover's own")]
    Reserved,
    #[error("the name of a delayed exchange cannot have a line break or a NUL")]
    ControlCharacter,
}

/// The exchange whose existence makes `exchange` delayed.
pub fn front(exchange: &str) -> Result<String, Undelayable> {
    if exchange.len() + FRONT_PREFIX.len() > SHORT_MAX {
        Err(Undelayable::TooLong)
    } else if exchange.starts_with(PREFIX) {
        Err(Undelayable::Reserved)
    } else if exchange.contains(['\r', '\n', '\0']) {
        Err(Undelayable::ControlCharacter)
    } else {
        Ok(format!("{FRONT_PREFIX}{}", spelling(exchange)))
    }
}

/// The exchange that a front stands for.
pub fn behind(front: &str) -> Option<&str> {
    front.strip_prefix(FRONT_PREFIX).map(from_spelling)
}
