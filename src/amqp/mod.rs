//! AMQP 0-9-1 frames and connections to the broker. Knows nothing of delays.
//!
//! Users' messages travel as bytes over a [`Link`], because lapin refuses some that the broker relays.
//! Declaring and inspecting go through lapin, as a [`Control`].

mod broker;
pub mod content;
mod control;
mod error;
pub mod frame;
mod link;
pub mod management;
pub mod method;
pub mod probe;
pub mod tls;
pub mod wire;

pub use amq_protocol::protocol;
pub use broker::{Broker, BrokerSettings, Node};
pub use control::Control;
pub use error::{BrokerError, Closed};
pub use link::{Event, Link};

/// A body size that no broker's `max_message_size` is below.
pub const SAFE_SIZE: usize = 4096;
