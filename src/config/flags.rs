//! Every setting, defined once, as a flag.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use tracing::level_filters::LevelFilter;

use super::ConfigError;
use crate::admin::TokenFlags;
use crate::amqp::management::Management;
use crate::amqp::tls::Identity;
use crate::amqp::{Broker, BrokerSettings, Node};
use crate::intake::proxy::PortFlags;
use crate::topology::{DelayedExchange, QueueName};

pub const DEFAULT_DATA_DIR: &str = "holdover-data";
pub const DEFAULT_HTTP_LISTEN: &str = "127.0.0.1:9673";

#[derive(Args, Clone)]
#[command(next_help_heading = "Broker")]
pub struct BrokerFlags {
    /// The broker, with Holdover's login and the default vhost. Repeat it for each node of a cluster
    // Parsed later: clap would print a value that it refuses, password and all.
    #[arg(long, value_name = "URL", default_value = "amqp://localhost:5672")]
    pub amqp_url: Vec<String>,

    /// A file with the password, in place of the one in the URL. Read again at each connect
    #[arg(long, value_name = "FILE")]
    pub amqp_password_file: Option<PathBuf>,

    /// The certificate authorities to trust for amqps, in place of the system's (PEM)
    #[arg(long, value_name = "FILE")]
    pub amqp_ca_file: Option<PathBuf>,

    /// A client certificate for amqps (PEM)
    #[arg(long, value_name = "FILE", requires = "amqp_key_file")]
    pub amqp_cert_file: Option<PathBuf>,

    /// The private key of the client certificate (PEM)
    #[arg(long, value_name = "FILE", requires = "amqp_cert_file")]
    pub amqp_key_file: Option<PathBuf>,
}

impl BrokerFlags {
    pub fn broker(&self) -> Result<Broker, ConfigError> {
        let invalid = |problem: &str| ConfigError::Invalid { setting: "--amqp-url".into(), problem: problem.into() };
        let mut nodes =
            self.amqp_url.iter().map(|url| url.parse()).collect::<Result<Vec<Node>, _>>().map_err(invalid)?.into_iter();
        let first_node = nodes.next().ok_or_else(|| invalid("none is given"))?;
        if nodes.as_slice().iter().any(|node| (node.vhost(), node.user()) != (first_node.vhost(), first_node.user())) {
            return Err(invalid("all must name the same user and vhost; further vhosts belong in the config file"));
        }
        if let Some(path) = &self.amqp_password_file {
            crate::text_file::read_secret(path)
                .map_err(|source| ConfigError::Unreadable { path: path.clone(), source })?;
        }
        let identity = self.amqp_cert_file.clone().zip(self.amqp_key_file.clone());
        Ok(Broker::new(BrokerSettings {
            first_node,
            other_nodes: nodes.collect(),
            password_file: self.amqp_password_file.clone(),
            ca_file: self.amqp_ca_file.clone(),
            identity: identity.map(|(cert_file, key_file)| Identity { cert_file, key_file }),
        })?)
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Broker")]
pub struct ManagementFlags {
    /// RabbitMQ's management API, such as http://localhost:15672. Without a login, that of --amqp-url is used
    // Parsed later, like --amqp-url.
    #[arg(long, value_name = "URL")]
    pub management_url: Option<String>,
}

impl ManagementFlags {
    pub fn management(&self, flags: &BrokerFlags) -> Result<Option<Management>, ConfigError> {
        let Some(url) = &self.management_url else { return Ok(None) };
        Ok(Some(Management::new(url, flags.broker()?.into(), flags.amqp_ca_file.as_deref())?))
    }
}

#[derive(Args, Clone)]
pub struct RunFlags {
    /// Open the front holdover.to.NAME to publishers. With a type, also declare the exchange. Can be repeated
    #[arg(long, value_name = "NAME[:TYPE]")]
    pub delayed_exchange: Vec<DelayedExchange>,

    /// Take over a TTL queue. It will look empty, so cancel with `holdover cancel`, no longer by basic.get or a purge.
    /// Each message is then dead-lettered at its own time. Needs --management-url, or the queue's settings in the
    /// config file. Can be repeated
    #[arg(long, value_name = "QUEUE")]
    pub adopt_queue: Vec<QueueName>,

    /// Where messages are kept
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    pub data_dir: PathBuf,

    /// This sidecar's name among several [default: the host name at first start]
    #[arg(long, value_name = "NAME")]
    pub instance: Option<String>,

    /// Where to serve health, metrics, the admin API and the console
    #[arg(long, value_name = "ADDRESS", default_value = DEFAULT_HTTP_LISTEN)]
    pub http_listen: SocketAddr,

    #[command(flatten)]
    pub token: TokenFlags,

    /// Release at most this many messages a second [default: no limit]
    #[arg(long, value_name = "COUNT")]
    pub max_release_rate: Option<NonZeroU32>,

    /// Stop taking messages when less than this is free on the data folder's disk
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    pub min_free_disk: ByteSize,

    /// How long a message that had no route stays parked
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = humantime::parse_duration)]
    pub unroutable_retention: Duration,

    /// For how long after connecting a message with no route is retried, while clients declare theirs again
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    pub redeclare_grace: Duration,

    /// How long to wait, after SIGTERM, for what is in flight
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = humantime::parse_duration)]
    pub shutdown_timeout: Duration,

    /// How to write the log, on standard error
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,

    /// One of off, error, warn, info and debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: LevelFilter,

    #[command(flatten)]
    pub port: PortFlags,

    #[command(flatten)]
    pub broker: BrokerFlags,

    #[command(flatten)]
    pub management: ManagementFlags,

    #[command(flatten)]
    pub postgres: super::postgres::PostgresFlags,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}
