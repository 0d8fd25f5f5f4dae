//! Messages to publish.

use std::time::{SystemTime, UNIX_EPOCH};

pub use holdover::topology::declare::text;
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use super::scene::FRONT;

/// A delay that never ends during a test.
pub const HOUR: i64 = 3_600_000;

#[derive(Clone)]
pub struct Message {
    pub exchange: String,
    pub routing_key: String,
    pub mandatory: bool,
    pub properties: BasicProperties,
    pub body: Vec<u8>,
}

/// A persistent message for the front of the scene's exchange.
pub fn message(body: impl Into<Vec<u8>>) -> Message {
    Message {
        exchange: FRONT.into(),
        routing_key: "key".into(),
        mandatory: false,
        properties: BasicProperties::default().with_delivery_mode(2),
        body: body.into(),
    }
}

/// Cancels the pending message that has this key.
pub fn cancel(key: &str) -> Message {
    message("cancel").key(key).header("x-delay-action", text("cancel"))
}

impl Message {
    pub fn to(mut self, exchange: &str) -> Self {
        self.exchange = exchange.into();
        self
    }

    pub fn routing_key(mut self, routing_key: &str) -> Self {
        self.routing_key = routing_key.into();
        self
    }

    pub fn mandatory(mut self) -> Self {
        self.mandatory = true;
        self
    }

    pub fn delay(self, millis: i64) -> Self {
        self.header("x-delay", AMQPValue::LongLongInt(millis))
    }

    /// Unlike delays, due times keep their order however slowly the messages are sent.
    pub fn due_at(self, epoch_ms: i64) -> Self {
        self.header("x-opt-delivery-time", AMQPValue::LongLongInt(epoch_ms))
    }

    pub fn key(self, key: &str) -> Self {
        self.header("x-delay-key", text(key))
    }

    pub fn header(self, name: &str, value: AMQPValue) -> Self {
        let mut headers = self.properties.headers().clone().unwrap_or_default();
        headers.insert(name.into(), value);
        self.with(|properties| properties.with_headers(headers))
    }

    pub fn with(mut self, change: impl FnOnce(BasicProperties) -> BasicProperties) -> Self {
        self.properties = change(self.properties);
        self
    }
}

pub fn table<'a>(entries: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in entries {
        table.insert(name.into(), value);
    }
    table
}

/// The wall clock, which is Holdover's clock too.
pub fn now_ms() -> i64 {
    let elapsed = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    elapsed.as_millis().try_into().unwrap()
}
