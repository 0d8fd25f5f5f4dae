//! What Holdover declares on the broker, and keeping it there.
//!
//! ```text
//! holdover.to.X ─(alternate)─► holdover.ingress ─┐
//!                                holdover.relay ─┴─► queue holdover.ingress
//!                              holdover.expired ───► queue holdover.expired
//! ```

pub mod claims;
pub mod declare;
pub mod inlet;
mod keeper;
mod mailbox;
pub mod names;
mod ownership;
mod partition;
mod plan;
mod rounds;
mod ttl_queue;

pub use keeper::Topology;
pub use mailbox::Mailbox;
pub use ownership::{Ownership, Role};
pub use plan::{DelayedExchange, ExchangeSettings, Plan};
pub use rounds::Rounds;
pub use ttl_queue::{DeadLettering, QueueName, QueueSettings, Unadoptable};
