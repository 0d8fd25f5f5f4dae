//! How Holdover is doing: what the other modules report, and the HTTP endpoints read.

mod exchange;
mod health;
mod metrics;

pub use exchange::{Backlog, ExchangeSeries};
pub use health::{Check, Health};
pub use metrics::Metrics;
