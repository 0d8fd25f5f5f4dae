//! Requests to one sidecar's admin API.

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::TryStreamExt;
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::de::DeserializeOwned;
use tokio::io::AsyncBufRead;
use tokio_util::io::StreamReader;
use url::Url;

use super::selection::Query;
use crate::admin::Token;
use crate::admin::api::PREFIX;
use crate::admin::api::model::Problem;
use crate::cli::{Exit, Failure};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A scan may take any time, so a host that vanishes meanwhile is noticed by TCP.
const KEEPALIVE: Duration = Duration::from_secs(15);
/// Well below the time after which a sidecar closes an idle connection, or a request could cross that close.
const REUSE: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("{sidecar}: {message}")]
pub struct RequestError {
    pub sidecar: String,
    /// `None` if there was no answer.
    pub status: Option<StatusCode>,
    pub message: String,
}

impl From<RequestError> for Failure {
    fn from(error: RequestError) -> Self {
        let exit = if error.status == Some(StatusCode::BAD_REQUEST) { Exit::BadUsage } else { Exit::Failed };
        Self { exit, message: error.to_string() }
    }
}

#[derive(Clone)]
pub struct Client {
    /// Its URL, and its address if the host has several.
    pub name: String,
    base: String,
    token: Token,
    http: reqwest::Client,
}

impl Client {
    /// With `address`, goes there and not to any other that the URL's host has.
    pub fn new(url: &Url, address: Option<SocketAddr>, token: Token) -> Result<Self, Failure> {
        let base = url.as_str().trim_end_matches('/');
        let mut builder = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .tls_built_in_root_certs(url.scheme() == "https")
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(REUSE)
            .tcp_keepalive(KEEPALIVE);
        if let Some((host, address)) = url.domain().zip(address) {
            builder = builder.resolve(host, address);
        }
        Ok(Self {
            name: address.map_or(base.into(), |address| format!("{base} at {}", address.ip())),
            base: format!("{base}{PREFIX}"),
            token,
            http: builder.build().map_err(Failure::other)?,
        })
    }

    pub fn request(&self, method: Method, path: &str, query: &Query) -> RequestBuilder {
        self.http.request(method, format!("{}{path}?{}", self.base, query.encode())).bearer_auth(self.token.reveal())
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response, RequestError> {
        let response = request.send().await.map_err(|error| self.broken(&error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let message = match response.json::<Problem>().await {
            Ok(_) if status == StatusCode::UNAUTHORIZED => {
                "the token is wrong; give this sidecar's --data-dir, --token-file or --token".into()
            }
            Ok(problem) => problem.message,
            Err(_) => format!("the answer {status} is not from Holdover's API; check --url"),
        };
        Err(RequestError { sidecar: self.name.clone(), status: Some(status), message })
    }

    pub async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, RequestError> {
        self.send(request).await?.json().await.map_err(|error| self.broken(&error))
    }

    /// An answer that may be too large to hold.
    pub async fn stream(&self, path: &str, query: &Query) -> Result<impl AsyncBufRead + Unpin, RequestError> {
        let response = self.send(self.request(Method::GET, path, query)).await?;
        Ok(StreamReader::new(response.bytes_stream().map_err(|error| io::Error::other(self.broken(&error)))))
    }

    pub fn broken(&self, error: &reqwest::Error) -> RequestError {
        let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
        let cause = cause.map_or_else(|| error.to_string(), ToString::to_string);
        let message = if error.is_connect() || error.is_timeout() {
            format!("unreachable: {cause}; check that Holdover runs there, or give its --url")
        } else {
            format!("the answer broke off or is unreadable: {cause}")
        };
        RequestError { sidecar: self.name.clone(), status: None, message }
    }
}
