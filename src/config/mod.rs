//! Settings: the flags, and the layers of environment and file beneath them.

mod flags;
mod layers;
mod postgres;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use tokio_rustls::TlsAcceptor;

pub use flags::{BrokerFlags, DEFAULT_DATA_DIR, DEFAULT_HTTP_LISTEN, LogFormat, ManagementFlags, RunFlags};
pub use layers::{Tables, layer};

use crate::amqp::Broker;
use crate::amqp::management::{Management, ManagementError};
use crate::amqp::tls::TlsError;
use crate::store::postgres::Address;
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
    pub management: Option<Management>,
    pub port_tls: Option<TlsAcceptor>,
    /// Of the shared store, if there is one.
    pub postgres: Option<Address>,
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
        plan.adopt_queue.extend(flags.adopt_queue.iter().cloned());
        plan.queue.extend(tables.queue);
        if let Some(vhost) = plans.keys().find(|vhost| vhost.len() > crate::codec::SHORT_MAX) {
            return Err(ConfigError::Invalid {
                setting: format!("vhost {vhost:?}"),
                problem: "it is longer than 255 bytes".into(),
            });
        }
        let management = flags.management.management(&flags.broker)?;
        let mut adopted = plans.values().flat_map(|plan| plan.adopt_queue.iter().map(move |queue| (plan, &queue.0)));
        if let Some((_, queue)) =
            adopted.find(|(plan, queue)| management.is_none() && plan.dead_lettering(queue).is_none())
        {
            let problem = "AMQP does not show a queue's settings; give --management-url, or dead_letter_exchange \
                           in that queue's table of the config file";
            return Err(ConfigError::Invalid { setting: format!("--adopt-queue {queue:?}"), problem: problem.into() });
        }
        Ok(Self { port_tls: flags.port.tls()?, postgres: flags.postgres.address()?, flags, broker, management, plans })
    }
}
