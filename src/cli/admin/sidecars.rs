//! Finds the sidecars that a command is for, asks each store once, and keeps account of those that fail.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use futures_util::future::join_all;
use reqwest::{Method, StatusCode};
use serde::de::DeserializeOwned;
use url::Url;

use super::client::{Client, RequestError};
use super::selection::Query;
use crate::admin::TokenFlags;
use crate::admin::api::model::Stats;
use crate::cli::output::Output;
use crate::cli::{Exit, Failure};
use crate::config::{DEFAULT_DATA_DIR, DEFAULT_HTTP_LISTEN};

/// For the first request to each sidecar, which takes no scan.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
#[command(next_help_heading = "Sidecar")]
pub struct TargetFlags {
    /// The sidecar's HTTP port. Repeat it for several, or give a DNS name with an address for each
    /// [default: --http-listen on this host]
    // Parsed later: clap would print a value that it refuses, password and all.
    #[arg(long, value_name = "URL")]
    url: Vec<String>,

    /// Only this vhost [default: every vhost to look; that of the sidecar's --amqp-url to change]
    #[arg(long, value_name = "NAME")]
    vhost: Option<String>,

    /// A table for people, or JSON for scripts
    #[arg(long, value_name = "FORMAT", default_value = "table")]
    pub output: Output,

    #[command(flatten)]
    token: TokenFlags,

    /// The data folder of the sidecar on this host, which has its generated token
    #[arg(long, value_name = "DIR", default_value = DEFAULT_DATA_DIR)]
    data_dir: PathBuf,

    /// Where the sidecar on this host listens
    #[arg(long, value_name = "ADDRESS", default_value = DEFAULT_HTTP_LISTEN)]
    http_listen: SocketAddr,
}

impl TargetFlags {
    fn urls(&self) -> Result<Vec<Url>, Failure> {
        let local = match self.http_listen {
            SocketAddr::V4(any) if any.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, any.port()).into(),
            SocketAddr::V6(any) if any.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, any.port()).into(),
            address => address,
        };
        let texts = if self.url.is_empty() { &vec![format!("http://{local}")] } else { &self.url };
        let is_plain = |url: &Url| {
            let extras = [url.password(), url.query(), url.fragment()];
            matches!(url.scheme(), "http" | "https") && url.username().is_empty() && extras == [None; 3]
        };
        let urls = texts.iter().map(|text| Url::parse(text).ok().filter(is_plain)).collect::<Option<_>>();
        urls.ok_or_else(|| Failure::usage("invalid --url: expected one such as http://host:9673, with no login"))
    }
}

pub struct Sidecars {
    pub vhost: Option<String>,
    /// Every sidecar that answered at first, with its counts then.
    pub greeted: Vec<(Client, Stats)>,
    /// Indexes into `greeted`: one for each store, while it has not failed.
    stores: Vec<usize>,
    pub failures: Vec<RequestError>,
}

impl Sidecars {
    pub async fn connect(flags: &TargetFlags) -> Result<Self, Failure> {
        let urls = flags.urls()?;
        let token = flags.token.find(&flags.data_dir).map_err(Failure::usage)?;
        let mut clients = Vec::new();
        for url in &urls {
            for address in addresses(url).await {
                clients.push(Client::new(url, address, token.clone())?);
            }
        }
        let mut sidecars =
            Self { vhost: flags.vhost.clone(), greeted: Vec::new(), stores: Vec::new(), failures: Vec::new() };
        let query = sidecars.in_vhost(Query::default());
        let greetings = clients.into_iter().map(async |client| {
            let stats = client.json(client.request(Method::GET, "/stats", &query).timeout(GREETING_TIMEOUT)).await?;
            Ok((client, stats))
        });
        for greeting in join_all(greetings).await {
            match greeting {
                Ok(greeted) => sidecars.greeted.push(greeted),
                Err(error) => sidecars.failures.push(error),
            }
        }
        if sidecars.greeted.is_empty() {
            return Err(sidecars.total_failure());
        }
        // Of those that share a store, a healthy one speaks for it.
        let sidecar = |index: usize| &sidecars.greeted[index].1.sidecar;
        let (mut stores, mut seen) = (Vec::from_iter(0..sidecars.greeted.len()), BTreeSet::new());
        stores.sort_by_key(|&index| !sidecar(index).problems.is_empty());
        stores.retain(|&index| seen.insert(&sidecar(index).store_id));
        Ok(Self { stores, ..sidecars })
    }

    pub fn in_vhost(&self, query: Query) -> Query {
        query.with("vhost", self.vhost.as_ref())
    }

    /// One sidecar for each store.
    pub fn stores(&self) -> impl Iterator<Item = &(Client, Stats)> {
        self.stores.iter().map(|&index| &self.greeted[index])
    }

    /// Sends a request to every store. One that fails is noted, and not asked again; if all do, so does this.
    pub async fn ask<T: DeserializeOwned>(
        &mut self,
        method: Method,
        path: &str,
        query: &Query,
    ) -> Result<Vec<(Client, T)>, Failure> {
        let query = self.in_vhost(query.clone());
        let requests = self.stores().map(|(client, _)| client.json(client.request(method.clone(), path, &query)));
        let results: Vec<Result<T, _>> = join_all(requests).await;
        let is_answered = results.iter().any(Result::is_ok);
        let mut answers = Vec::new();
        for (index, result) in std::mem::take(&mut self.stores).into_iter().zip(results) {
            match result {
                Ok(answer) => answers.push((self.greeted[index].0.clone(), answer)),
                // It only points to the owner of the key, and that has answered.
                Err(error) if is_answered && error.status == Some(StatusCode::CONFLICT) => {}
                Err(error) => {
                    self.failures.push(error);
                    continue;
                }
            }
            self.stores.push(index);
        }
        if is_answered { Ok(answers) } else { Err(self.total_failure()) }
    }

    pub fn total_failure(&mut self) -> Failure {
        let message = self.failure_lines().join("\n");
        let exit = self.failures.drain(..).next_back().map_or(Exit::Failed, |last| Failure::from(last).exit);
        Failure { exit, message }
    }

    pub fn failure_lines(&self) -> Vec<String> {
        self.failures.iter().map(ToString::to_string).collect()
    }

    /// Neither success nor "not found" stands while a sidecar is missing from it.
    pub fn conclude(self, outcome: Result<(), Failure>) -> Result<(), Failure> {
        if self.failures.is_empty() {
            return outcome;
        }
        let missing = format!("the answer is incomplete, and leaves out:\n  {}", self.failure_lines().join("\n  "));
        match outcome {
            Ok(()) | Err(Failure { exit: Exit::NotFound, .. }) => {
                Err(Failure { exit: Exit::Partial, message: missing })
            }
            Err(Failure { exit, message }) => Err(Failure { exit, message: format!("{message}\n{missing}") }),
        }
    }
}

/// Each address of a host that has several. Otherwise `None`, which leaves the lookup and its errors to the request.
async fn addresses(url: &Url) -> Vec<Option<SocketAddr>> {
    let Some(host) = url.domain().zip(url.port_or_known_default()) else { return vec![None] };
    one_for_each_host(tokio::net::lookup_host(host).await.into_iter().flatten().collect())
}

/// A host with both kinds of address may listen on only one, so only the kind of which there are more is tried.
fn one_for_each_host(addresses: BTreeSet<SocketAddr>) -> Vec<Option<SocketAddr>> {
    let (four, six): (Vec<_>, Vec<_>) = addresses.into_iter().partition(SocketAddr::is_ipv4);
    let addresses = if four.len() >= six.len() { four } else { six };
    if addresses.len() > 1 { addresses.into_iter().map(Some).collect() } else { vec![None] }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tried(addresses: &[&str]) -> Vec<String> {
        let tried = one_for_each_host(addresses.iter().map(|address| address.parse().unwrap()).collect());
        tried.into_iter().map(|address| address.map_or("any".into(), |address| address.to_string())).collect()
    }

    #[test]
    fn a_name_stands_for_each_of_its_hosts_once() {
        assert_eq!(tried(&["127.0.0.1:1", "[::1]:1"]), ["any"]);
        assert_eq!(tried(&["10.0.0.2:1", "[fd00::2]:1", "10.0.0.1:1", "[fd00::1]:1"]), ["10.0.0.1:1", "10.0.0.2:1"]);
        assert_eq!(tried(&["[fd00::2]:1", "[fd00::1]:1"]), ["[fd00::1]:1", "[fd00::2]:1"]);
    }
}
