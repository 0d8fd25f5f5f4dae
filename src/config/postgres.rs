//! The flags of the shared store.

use std::path::PathBuf;

use clap::Args;

use super::ConfigError;
use crate::amqp::tls::{self, Identity};
use crate::store::postgres::{Address, Url};

#[derive(Args, Clone)]
#[command(next_help_heading = "PostgreSQL")]
pub struct PostgresFlags {
    /// Keep messages in this database, shared with other sidecars, and not in the data folder. With several hosts,
    /// separated by commas, the primary is followed
    #[arg(long, value_name = "URL")]
    pub postgres_url: Option<String>,

    /// A file with that URL. Read again at each connect
    #[arg(long, value_name = "FILE", conflicts_with = "postgres_url")]
    pub postgres_url_file: Option<PathBuf>,

    /// Demand TLS, and trust these certificate authorities in place of the system's (PEM)
    #[arg(long, value_name = "FILE")]
    pub postgres_ca_file: Option<PathBuf>,

    /// A client certificate for PostgreSQL (PEM)
    #[arg(long, value_name = "FILE", requires = "postgres_key_file")]
    pub postgres_cert_file: Option<PathBuf>,

    /// The private key of that certificate (PEM)
    #[arg(long, value_name = "FILE", requires = "postgres_cert_file")]
    pub postgres_key_file: Option<PathBuf>,
}

impl PostgresFlags {
    /// `None` for the local store.
    pub fn address(&self) -> Result<Option<Address>, ConfigError> {
        let invalid = |setting: &str, problem| ConfigError::Invalid { setting: setting.into(), problem };
        let needs_tls = self.postgres_ca_file.is_some() || self.postgres_cert_file.is_some();
        let (setting, url) = match (&self.postgres_url, &self.postgres_url_file) {
            (Some(url), _) => ("--postgres-url", Url::Given(url.clone())),
            (None, Some(path)) => ("--postgres-url-file", Url::InFile(path.clone())),
            (None, None) if needs_tls => {
                return Err(invalid("--postgres-url", "none is given, though a TLS file for it is".into()));
            }
            (None, None) => return Ok(None),
        };
        let identity = self.postgres_cert_file.clone().zip(self.postgres_key_file.clone());
        let identity = identity.map(|(cert_file, key_file)| Identity { cert_file, key_file });
        let tls = tls::client_config(self.postgres_ca_file.as_deref(), identity.as_ref())?;
        let address = Address { url, tls, needs_tls };
        address.servers().map_err(|problem| invalid(setting, problem))?;
        Ok(Some(address))
    }
}
