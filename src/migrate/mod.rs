//! Turns the plugin's exchanges into plain ones with a front: on a live broker, or in a definitions file.
//!
//! Both work on RabbitMQ's definitions format, and `replacement` says for both what takes an exchange's place.

pub mod file;
pub mod live;
mod record;
mod replacement;

use std::path::PathBuf;

pub use record::Record;
pub use replacement::{Conversion, Obstacle};

use crate::amqp::management::{Exchange, ManagementError};

#[derive(Debug, thiserror::Error)]
pub enum MigrateError {
    #[error(transparent)]
    Management(#[from] ManagementError),
    #[error("{path}: {problem}")]
    File { path: PathBuf, problem: String },
    #[error("nothing was changed, because of these exchanges:{}", .0.iter().map(|line| format!("\n  {line}")).collect::<String>())]
    Obstacles(Vec<String>),
    #[error("the global parameter {0:?} is a migration that another version of Holdover began; finish it with that")]
    UnknownRecord(String),
    #[error("{exchange} has the type {kind:?} again; stop the application that declares it on the broker's own port")]
    Redeclared { exchange: String, kind: String },
}

/// Which exchanges to convert. `None` means any.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub vhost: Option<String>,
    pub exchange: Option<String>,
}

impl Scope {
    /// The definitions of a single vhost do not name it.
    fn has_vhost(&self, vhost: Option<&str>) -> bool {
        self.vhost.as_deref().zip(vhost).is_none_or(|(wanted, vhost)| wanted == vhost)
    }

    fn has(&self, exchange: &Exchange) -> bool {
        self.has_vhost(exchange.vhost.as_deref()) && self.exchange.as_ref().is_none_or(|name| *name == exchange.name)
    }
}
