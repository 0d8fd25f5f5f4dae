//! How Holdover is doing: what the other modules report, and the HTTP endpoints read.

mod health;
mod metrics;

pub use health::{Check, Health};
pub use metrics::{Backlog, ExchangeSeries, Metrics};
