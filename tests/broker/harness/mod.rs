//! Brokers, clients and Holdover processes for the tests. Most tests need only a [`Scene`].

pub mod broker;
mod client;
mod holdover;
mod inbox;
mod load;
mod management;
mod message;
mod metrics;
mod postgres;
mod raw;
mod relay;
pub mod sandbox;
mod scene;
mod settings;
mod tls;
pub mod vhost;
pub mod wait;

pub use self::holdover::{Exit, Holdover, run};
pub use broker::Broker;
pub use client::Client;
pub use inbox::{Arrival, Inbox};
pub use load::Load;
pub use message::{HOUR, Message, cancel, message, now_ms, table, text};
pub use metrics::*;
pub use postgres::Postgres;
pub use raw::{RawClient, RawMessage};
pub use relay::Relay;
pub use sandbox::{scratch_file, scratch_path};
pub use scene::{EXCHANGE, FRONT, INGRESS, QUEUE, Scene};
pub use settings::Settings;
pub use tls::Authority;
pub use vhost::{Vhost, http_client};
pub use wait::{wait_until, within};
