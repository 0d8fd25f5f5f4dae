//! Settings: the flags, and the layers of environment and file beneath them.

mod flags;
mod layers;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

pub use flags::{BrokerFlags, Listen, LogFormat, ManagementFlags, RunFlags};
pub use layers::{Tables, layer};

use crate::amqp::Broker;
use crate::amqp::management::ManagementError;
use crate::amqp::tls::TlsError;
use crate::topology::Plan;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {path}: {source}")]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{path}: {problem}")]
    File { path: PathBuf, problem: String },
    #[error("invalid {setting}: {problem}")]
    Invalid { setting: String, problem: String },
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Management(#[from] ManagementError),
}

/// All that `holdover run` is told.
pub struct Config {
    pub flags: RunFlags,
    pub broker: Broker,
    /// By vhost. The default vhost is always among them.
    pub plans: BTreeMap<String, Plan>,
}

impl Config {
    pub fn new(flags: RunFlags, tables: Tables) -> Result<Self, ConfigError> {
        let broker = flags.broker.broker()?;
        let mut plans = tables.vhost;
        let plan = plans.entry(broker.default_vhost().into()).or_default();
        plan.delayed_exchange.extend(flags.delayed_exchange.iter().cloned());
        plan.exchange.extend(tables.exchange);
        if let Some(vhost) = plans.keys().find(|vhost| vhost.len() > crate::codec::SHORT_MAX) {
            return Err(ConfigError::Invalid {
                setting: format!("vhost {vhost:?}"),
                problem: "it is longer than 255 bytes".into(),
            });
        }
        Ok(Self { flags, broker, plans })
    }
}
