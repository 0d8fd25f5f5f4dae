//! The flags of the AMQP port.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use clap::Args;
use tokio_rustls::TlsAcceptor;

use crate::amqp::tls::{Identity, TlsError};

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "AMQP port")]
pub struct PortFlags {
    /// Where to serve AMQP to applications written for the plugin, or "off" [default: 127.0.0.1:5673]
    #[arg(long, value_name = "ADDRESS")]
    pub proxy_listen: Option<Listen>,

    /// Serve TLS with this certificate chain (PEM). Read again when it changes
    #[arg(long, value_name = "FILE", requires = "proxy_key_file")]
    pub proxy_cert_file: Option<PathBuf>,

    /// The private key of that certificate (PEM)
    #[arg(long, value_name = "FILE", requires = "proxy_cert_file")]
    pub proxy_key_file: Option<PathBuf>,

    /// Refuse clients beyond this many
    #[arg(long, value_name = "COUNT", default_value = "10000")]
    pub proxy_max_connections: u32,

    /// A user who may log in only from this host, as in the broker's loopback_users; "none" for nobody. Can be repeated
    #[arg(long, value_name = "USER", default_value = "guest")]
    pub loopback_users: Vec<String>,
}

impl PortFlags {
    pub const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 5673);

    pub fn tls(&self) -> Result<Option<TlsAcceptor>, TlsError> {
        let files = self.proxy_cert_file.clone().zip(self.proxy_key_file.clone());
        files.map(|(cert_file, key_file)| super::certificate::acceptor(Identity { cert_file, key_file })).transpose()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listen {
    Off,
    On(SocketAddr),
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "off" => Ok(Self::Off),
            _ => text.parse().map(Self::On).map_err(|_| "expected an address such as 0.0.0.0:5673, or \"off\""),
        }
    }
}
