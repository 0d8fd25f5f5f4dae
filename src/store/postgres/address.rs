//! Where the database is, and how to log in.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};

use crate::text_file;

const DEFAULT_PORT: u16 = 5432;
/// A peer that is silent for this long is probed, so that no connection waits for a lost host for ever.
const KEEPALIVE: Duration = Duration::from_secs(5);

/// Holds a password, so it is never shown.
#[derive(Clone)]
pub enum Url {
    Given(String),
    /// Read again at each connect, so that the password can be changed.
    InFile(PathBuf),
}

#[derive(Clone)]
pub struct Address {
    pub url: Url,
    pub tls: Arc<ClientConfig>,
    /// Whether to refuse a server without TLS, even if the URL does not say so.
    pub needs_tls: bool,
}

/// One of the URL's hosts.
pub struct Server {
    pub name: String,
    pub config: Config,
}

impl Address {
    /// The error never quotes the URL.
    pub fn servers(&self) -> Result<Vec<Server>, String> {
        let mut all = parse(&match &self.url {
            Url::Given(url) => url.clone(),
            Url::InFile(path) => {
                text_file::read_secret(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?
            }
        })?;
        if self.needs_tls {
            if all.get_ssl_mode() == SslMode::Disable {
                return Err("it has sslmode=disable, but a TLS file is given".into());
            }
            all.ssl_mode(SslMode::Require);
        }
        Ok(all.get_hosts().iter().enumerate().map(|(index, host)| server(&all, index, host)).collect())
    }
}

fn parse(url: &str) -> Result<Config, &'static str> {
    let url = url.trim();
    if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
        return Err("expected postgres://USER:PASSWORD@HOST:PORT/DATABASE");
    }
    // The driver ends the login at the first @, wherever it is. Part of the password would be logged as the host.
    if url.split_once(['@', '?']).is_some_and(|(_, rest)| rest.contains('@')) {
        return Err("in the user, the password or a parameter, write an @ as %40 and a ? as %3F");
    }
    // Here a certificate is always checked in full.
    let url = url.replace("sslmode=verify-full", "sslmode=require").replace("sslmode=verify-ca", "sslmode=require");
    let config: Config = url.parse().map_err(|_| {
        "it has a malformed port, or an unknown parameter or value; \
         certificates are given by --postgres-ca-file, --postgres-cert-file and --postgres-key-file"
    })?;
    if config.get_hosts().is_empty() || !config.get_hostaddrs().is_empty() {
        return Err("it must name a host, and no hostaddr");
    }
    Ok(config)
}

/// The driver can try several hosts itself, but would wait for ever on one that accepts and then hangs.
fn server(all: &Config, index: usize, host: &Host) -> Server {
    let port = all.get_ports().get(index).or(all.get_ports().last()).copied().unwrap_or(DEFAULT_PORT);
    let host = match host {
        Host::Tcp(name) => name.clone(),
        Host::Unix(folder) => folder.display().to_string(),
    };
    let mut config = Config::new();
    config.host(&host).port(port).target_session_attrs(TargetSessionAttrs::ReadWrite);
    config.ssl_mode(all.get_ssl_mode()).ssl_negotiation(all.get_ssl_negotiation());
    config.channel_binding(all.get_channel_binding()).keepalives_idle(KEEPALIVE).keepalives_interval(KEEPALIVE);
    all.get_user().inspect(|user| _ = config.user(*user));
    all.get_password().inspect(|password| _ = config.password(password));
    all.get_dbname().inspect(|database| _ = config.dbname(*database));
    all.get_options().inspect(|options| _ = config.options(*options));
    Server { name: format!("{host}:{port}"), config }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_host_keeps_its_port_and_the_login() {
        let all = parse("postgres://me:p%40ss@one:5433,two/db?sslmode=verify-full\r\n").unwrap();
        let [one, two] = [0, 1].map(|index| server(&all, index, &all.get_hosts()[index]));
        assert_eq!([one.name, two.name], ["one:5433", "two:5432"]);
        assert_eq!(two.config.get_password(), Some(&b"p@ss"[..]));
        assert_eq!(two.config.get_ssl_mode(), SslMode::Require);
    }

    #[test]
    fn a_password_among_the_parameters_is_never_taken_for_the_host() {
        assert!(parse("postgres://db/holdover?user=h&password=p@ssword").is_err());
        let encoded = parse("postgres://db/holdover?user=h&password=p%40ssword").unwrap();
        assert_eq!(encoded.get_hosts(), [Host::Tcp("db".into())]);
        assert_eq!(encoded.get_password(), Some(&b"p@ssword"[..]));
    }

    #[test]
    fn a_url_that_would_be_misread_is_refused() {
        for url in ["", "mysql://host", "postgres://me:p@ss@host", "postgres:///db", "postgres://host?sslrootcert=x"] {
            assert!(parse(url).is_err(), "{url}");
        }
    }
}
