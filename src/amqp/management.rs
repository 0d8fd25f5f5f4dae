//! RabbitMQ's management HTTP API, which shows what AMQP cannot: types, arguments, bindings and policies.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::{Client, Method, StatusCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use url::Url;

use super::tls::{self, TlsError};
use super::{Broker, BrokerError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Listing a large broker's bindings is slow.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ANSWER_BYTES: usize = 256 << 20;

/// Arguments, or the definition of a policy.
pub type Table = serde_json::Map<String, Value>;

#[derive(Debug, thiserror::Error)]
pub enum ManagementError {
    #[error("invalid --management-url: expected http[s]://[USER:PASSWORD@]HOST:PORT[/PREFIX]")]
    Url,
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Login(#[from] BrokerError),
    #[error(
        "cannot reach the management API at {url}: {cause}; check --management-url, and that the plugin \
         rabbitmq_management is enabled (for https, also --amqp-ca-file)"
    )]
    Unreachable { url: String, cause: String },
    #[error(
        "the management API refused {request} for user {user:?}: {reason}; check the password, the user's \
         permissions in the vhost and its tags (`rabbitmqctl set_user_tags`), or put another login into \
         --management-url"
    )]
    Denied { request: String, user: String, reason: String },
    #[error("the management API found nothing at {request}; check the vhost, and the path of --management-url")]
    NotFound { request: String },
    #[error("the management API answered {request} with {status}: {reason}")]
    Refused { request: String, status: StatusCode, reason: String },
    #[error("cannot read the answer to {request}: {problem}; check that --management-url names RabbitMQ's API")]
    Unreadable { request: String, problem: String },
    #[error("the name {0:?} cannot be written in a URL, so the management API cannot reach it")]
    Unaddressable(String),
}

#[derive(Clone)]
pub struct Management {
    client: Client,
    /// Up to `/api`, without a login.
    base: String,
    /// The login in the URL, if it has one.
    login: Option<(String, String)>,
    broker: Arc<Broker>,
}

impl Management {
    /// Without a login in `url`, that of `broker` is used.
    pub fn new(url: &str, broker: Arc<Broker>, ca_file: Option<&Path>) -> Result<Self, ManagementError> {
        let (base, login) = split(url).ok_or(ManagementError::Url)?;
        let builder = Client::builder().connect_timeout(CONNECT_TIMEOUT).timeout(REQUEST_TIMEOUT);
        // The password goes to the address that was given and to no other.
        let mut builder = builder.no_proxy().redirect(reqwest::redirect::Policy::none()).tls_built_in_root_certs(false);
        if base.starts_with("https:") {
            builder = builder.use_preconfigured_tls(Arc::unwrap_or_clone(tls::client_config(ca_file, None)?));
        }
        let client = builder.build().map_err(|error| unreachable(&base, &error))?;
        Ok(Self { client, base, login, broker })
    }

    /// `path` is what follows `/api`, one name to a segment.
    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T, ManagementError> {
        self.get_with(path, &[]).await
    }

    pub async fn get_with<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<T, ManagementError> {
        let answer = self.send(Method::GET, path, |request| request.query(query)).await?;
        serde_json::from_slice(&answer).map_err(|error| ManagementError::Unreadable {
            request: format!("GET /api{}", encode(path).unwrap_or_default()),
            problem: error.to_string(),
        })
    }

    pub async fn put(&self, path: &[&str], body: &impl Serialize) -> Result<(), ManagementError> {
        self.send(Method::PUT, path, |request| request.json(body)).await.map(drop)
    }

    pub async fn post(&self, path: &[&str], body: &impl Serialize) -> Result<(), ManagementError> {
        self.send(Method::POST, path, |request| request.json(body)).await.map(drop)
    }

    /// Succeeds also if there is nothing to delete.
    pub async fn delete(&self, path: &[&str]) -> Result<(), ManagementError> {
        unless_missing(self.send(Method::DELETE, path, |request| request).await).map(drop)
    }

    pub async fn queues(&self, vhost: &str) -> Result<Vec<Queue>, ManagementError> {
        // The statistics lag by seconds; without them the broker reads the policy as it is now.
        self.get_with(&["queues", vhost], &[("disable_stats", "true")]).await
    }

    /// RabbitMQ 3 shows a queue's policy only in its statistics, which lag by seconds and can be turned off.
    ///
    /// Gives the name and the policies of one queue or of all, and leaves out any whose policy is not shown.
    pub async fn policies_in_statistics(&self, vhost: &str, only: Option<&str>) -> Result<Vec<Queue>, ManagementError> {
        let path: Vec<_> = ["queues", vhost].into_iter().chain(only).collect();
        let columns = [("columns", "name,policy,operator_policy,effective_policy_definition")];
        let listed = match self.get_with(&path, &columns).await? {
            Value::Array(all) => all,
            one => vec![one],
        };
        let shown = listed.iter().filter(|queue| queue.get("effective_policy_definition").is_some());
        Ok(shown.filter_map(|queue| Queue::deserialize(queue).ok()).collect())
    }

    pub async fn exchange(&self, vhost: &str, name: &str) -> Result<Option<Exchange>, ManagementError> {
        unless_missing(self.get_with(&["exchanges", vhost, name], &[("disable_stats", "true")]).await)
    }

    /// Those of one vhost, or of all that the user may see.
    pub async fn exchanges(&self, vhost: Option<&str>) -> Result<Vec<Exchange>, ManagementError> {
        let path: Vec<_> = ["exchanges"].into_iter().chain(vhost).collect();
        self.get_with(&path, &[("disable_stats", "true")]).await
    }

    async fn send(
        &self,
        method: Method,
        path: &[&str],
        complete: impl FnOnce(reqwest::RequestBuilder) -> reqwest::RequestBuilder,
    ) -> Result<Vec<u8>, ManagementError> {
        let path = encode(path)?;
        let request = format!("{method} /api{path}");
        let (user, password) = self.login.clone().map_or_else(|| self.broker.credentials(), Ok)?;
        let sent = complete(self.client.request(method, format!("{}{path}", self.base)));
        let failed = |error| unreachable(&self.base, &error);
        let mut response = sent.basic_auth(&user, Some(password)).send().await.map_err(failed)?;
        let mut answer = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            if answer.len() + chunk.len() > MAX_ANSWER_BYTES {
                return Err(ManagementError::Unreadable { request, problem: "it is larger than 256 MiB".into() });
            }
            answer.extend_from_slice(&chunk);
        }
        match response.status() {
            status if status.is_success() => Ok(answer),
            StatusCode::NOT_FOUND => Err(ManagementError::NotFound { request }),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Err(ManagementError::Denied { request, user, reason: reason(&answer) })
            }
            status => Err(ManagementError::Refused { request, status, reason: reason(&answer) }),
        }
    }
}

impl fmt::Debug for Management {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.base)
    }
}

pub fn unless_missing<T>(answer: Result<T, ManagementError>) -> Result<Option<T>, ManagementError> {
    match answer {
        Err(ManagementError::NotFound { .. }) => Ok(None),
        answer => answer.map(Some),
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Queue {
    pub name: String,
    /// `classic`, `quorum` or `stream`.
    #[serde(rename = "type")]
    pub kind: String,
    pub exclusive: bool,
    pub auto_delete: bool,
    #[serde(deserialize_with = "table")]
    pub arguments: Table,
    /// What its policy and its operator policy say together.
    #[serde(rename = "effective_policy_definition", deserialize_with = "table")]
    pub effective_policy: Table,
    pub policy: Option<String>,
    pub operator_policy: Option<String>,
}

/// As the API lists it, and as a definitions file has it. The definitions of a single vhost do not name the vhost.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Exchange {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vhost: Option<String>,
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default)]
    pub durable: bool,
    #[serde(default)]
    pub auto_delete: bool,
    #[serde(default)]
    pub internal: bool,
    #[serde(default, deserialize_with = "table")]
    pub arguments: Table,
    #[serde(skip_serializing)]
    pub policy: Option<String>,
    /// How many messages the plugin holds for it on the node that answered.
    #[serde(default, skip_serializing)]
    pub messages_delayed: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Binding {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vhost: Option<String>,
    pub source: String,
    pub destination: String,
    pub destination_type: Resource,
    #[serde(default)]
    pub routing_key: String,
    #[serde(default, deserialize_with = "table")]
    pub arguments: Table,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Resource {
    Exchange,
    Queue,
}

impl Binding {
    pub fn leads_to_exchange(&self, name: &str) -> bool {
        self.destination_type == Resource::Exchange && self.destination == name
    }
}

/// Reads a table, which the broker writes as `[]` or `null` in some places when it is empty.
pub fn table<'de, D: Deserializer<'de>>(source: D) -> Result<Table, D::Error> {
    match Value::deserialize(source)? {
        Value::Object(table) => Ok(table),
        Value::Null => Ok(Table::new()),
        Value::Array(items) if items.is_empty() => Ok(Table::new()),
        _ => Err(serde::de::Error::custom("expected an object")),
    }
}

/// The API's address, and the login that was in it.
fn split(text: &str) -> Option<(String, Option<(String, String)>)> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
    let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let login = (!url.username().is_empty()).then(|| (decode(url.username()), decode(url.password().unwrap_or(""))));
    let prefix = url.path().trim_end_matches('/').trim_end_matches("/api");
    Some((format!("{}{prefix}/api", url.origin().ascii_serialization()), login))
}

fn encode(path: &[&str]) -> Result<String, ManagementError> {
    const RESERVED: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
    let segment = |name: &&str| match *name {
        // However they are encoded, these would lead to another resource.
        "" | "." | ".." => Err(ManagementError::Unaddressable((*name).into())),
        _ => Ok(format!("/{}", utf8_percent_encode(name, RESERVED))),
    };
    path.iter().map(segment).collect()
}

fn unreachable(base: &str, error: &reqwest::Error) -> ManagementError {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    ManagementError::Unreachable { url: base.into(), cause: causes.last().map(ToString::to_string).unwrap_or_default() }
}

fn reason(answer: &[u8]) -> String {
    let answer: Value = serde_json::from_slice(answer).unwrap_or_default();
    answer["reason"].as_str().map_or_else(|| "no reason given".into(), |reason| reason.trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_login_is_taken_out_of_the_url() {
        let login = Some(("ops".to_owned(), "p@ss".to_owned()));
        assert_eq!(split("https://ops:p%40ss@mq:15671/rabbit/"), Some(("https://mq:15671/rabbit/api".into(), login)));
        assert_eq!(split("http://mq:15672/api/"), Some(("http://mq:15672/api".into(), None)));
        assert_eq!(split("mq:15672"), None);
    }

    #[test]
    fn a_name_stays_one_segment() {
        assert_eq!(encode(&["queues", "/", "a+b c?%é"]).unwrap(), "/queues/%2F/a%2Bb%20c%3F%25%C3%A9");
        assert!(encode(&["exchanges", "/", ".."]).is_err());
    }
}
