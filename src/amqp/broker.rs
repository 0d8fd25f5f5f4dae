//! Where the broker is and how to reach it: its nodes, Holdover's login, and TLS.

use std::fmt;
use std::io;
use std::path::PathBuf;
use std::pin::Pin;
use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use amq_protocol::uri::{AMQPScheme, AMQPUri};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedReadHalf;
use tokio_rustls::TlsConnector;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use super::BrokerError;
use super::tls::{self, Identity, TlsError};
use super::wire::Socket;

/// How long one node may take to connect and log in, unless its URL says otherwise.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Seconds, unless the URL says otherwise. A silent peer is given up after twice as long.
const HEARTBEAT: u16 = 10;

/// One `--amqp-url`. It prints without its login.
#[derive(Clone)]
pub struct Node {
    uri: AMQPUri,
    /// Cancelled, and replaced, to end the connections that there are.
    stay: Arc<Mutex<CancellationToken>>,
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.uri == other.uri
    }
}

impl Node {
    /// Cancelled when the node is next [left](Broker::leave).
    pub(super) fn stay(&self) -> CancellationToken {
        self.stay.lock().expect("no holder panics").clone()
    }

    pub fn vhost(&self) -> &str {
        &self.uri.vhost
    }

    pub fn user(&self) -> &str {
        &self.uri.authority.userinfo.username
    }

    pub(super) fn host(&self) -> &str {
        self.uri.authority.host.trim_matches(['[', ']'])
    }

    pub(super) fn uses_tls(&self) -> bool {
        self.uri.scheme == AMQPScheme::AMQPS
    }
}

impl FromStr for Node {
    type Err = &'static str;

    /// The error leaves the text out, since it may hold a password.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str =
            "expected amqp[s]://USER:PASSWORD@HOST:PORT/VHOST, with special characters percent-encoded";
        let mut uri: AMQPUri = text.trim().parse().map_err(|_| EXPECTED)?;
        // Nobody who ends the URL with a slash means the vhost with the empty name.
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        if uri.vhost.len().max(uri.authority.userinfo.username.len()) > crate::codec::SHORT_MAX {
            return Err("the vhost or the user name is longer than 255 bytes");
        }
        uri.query.heartbeat.get_or_insert(HEARTBEAT);
        Ok(Self { uri, stay: Arc::default() })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.uri.authority.host, self.uri.authority.port)
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Clone, Debug)]
pub struct BrokerSettings {
    /// The first names the default vhost and Holdover's user.
    pub first_node: Node,
    pub other_nodes: Vec<Node>,
    pub password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub identity: Option<Identity>,
}

impl From<Node> for BrokerSettings {
    fn from(first_node: Node) -> Self {
        Self { first_node, other_nodes: Vec::new(), password_file: None, ca_file: None, identity: None }
    }
}

#[derive(Debug)]
pub struct Broker {
    nodes: Vec<Node>,
    /// The node that answered last, which is tried first.
    preferred: AtomicUsize,
    password_file: Option<PathBuf>,
    ca_file: Option<PathBuf>,
    identity: Option<Identity>,
    /// TLS with no client certificate.
    anonymous_tls: Option<Arc<ClientConfig>>,
}

impl Broker {
    pub fn new(settings: BrokerSettings) -> Result<Self, TlsError> {
        let BrokerSettings { first_node, other_nodes, password_file, ca_file, identity } = settings;
        let nodes: Vec<_> = [first_node].into_iter().chain(other_nodes).collect();
        let mut anonymous_tls = None;
        if nodes.iter().any(Node::uses_tls) {
            tls::client_config(ca_file.as_deref(), identity.as_ref())?;
            anonymous_tls = Some(tls::client_config(ca_file.as_deref(), None)?);
        }
        Ok(Self { nodes, preferred: AtomicUsize::new(0), password_file, ca_file, identity, anonymous_tls })
    }

    pub fn default_vhost(&self) -> &str {
        self.nodes[0].vhost()
    }

    pub fn user(&self) -> &str {
        self.nodes[0].user()
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Ends every connection to `node`, and has new ones try `other` first.
    pub fn leave(&self, node: &Node, other: &Node) {
        self.preferred.store(self.nodes.iter().position(|known| known == other).unwrap_or(0), Ordering::Relaxed);
        std::mem::take(&mut *node.stay.lock().expect("no holder panics")).cancel();
    }

    /// A socket to some node for someone else's login, and so without Holdover's certificate.
    pub async fn dial_for_client(&self) -> Result<Box<dyn Socket>, BrokerError> {
        self.on_any_node(|node| dial(node, self.anonymous_tls.clone())).await
    }

    /// Tries each node in turn. Of their errors, one in the broker's own words is the most telling.
    pub(super) async fn on_any_node<'a, T, F>(&'a self, connect: impl Fn(&'a Node) -> F) -> Result<T, BrokerError>
    where
        F: Future<Output = Result<T, BrokerError>>,
    {
        let first = self.preferred.load(Ordering::Relaxed);
        let mut failure = BrokerError::Silent(CONNECT_TIMEOUT);
        for index in (first..self.nodes.len()).chain(0..first) {
            let node = &self.nodes[index];
            let limit = node.uri.query.connection_timeout.map_or(CONNECT_TIMEOUT, Duration::from_millis);
            let timed_out =
                || BrokerError::Unreachable { address: node.to_string(), source: io::ErrorKind::TimedOut.into() };
            match tokio::time::timeout(limit, connect(node)).await.unwrap_or_else(|_| Err(timed_out())) {
                Ok(connected) => {
                    // Unless the preferred node has been left meanwhile.
                    let _ = self.preferred.compare_exchange(first, index, Ordering::Relaxed, Ordering::Relaxed);
                    return Ok(connected);
                }
                Err(error) if failure.closed().is_none() => failure = error,
                Err(_) => {}
            }
        }
        Err(failure)
    }

    /// Holdover's user name and password.
    pub(super) fn credentials(&self) -> Result<(String, String), BrokerError> {
        let login = self.login(&self.nodes[0], self.default_vhost())?.0.authority.userinfo;
        Ok((login.username, login.password))
    }

    /// Holdover's login and TLS settings. Files are read each time, so that rotated secrets are picked up.
    pub(super) fn login(&self, node: &Node, vhost: &str) -> Result<(AMQPUri, Option<Arc<ClientConfig>>), BrokerError> {
        let mut uri = AMQPUri { vhost: vhost.to_owned(), ..node.uri.clone() };
        if let Some(path) = &self.password_file {
            let password = crate::text_file::read_secret(path);
            uri.authority.userinfo.password =
                password.map_err(|source| BrokerError::Password { path: path.clone(), source })?;
        }
        let tls =
            match &self.identity {
                Some(identity) if node.uses_tls() => {
                    let config = tls::client_config(self.ca_file.as_deref(), Some(identity));
                    Some(config.map_err(|error| BrokerError::Tls {
                        address: node.to_string(),
                        source: io::Error::other(error),
                    })?)
                }
                _ => self.anonymous_tls.clone(),
            };
        Ok((uri, tls))
    }
}

pub(super) async fn dial(node: &Node, tls: Option<Arc<ClientConfig>>) -> Result<Box<dyn Socket>, BrokerError> {
    let unreachable = |source| BrokerError::Unreachable { address: node.to_string(), source };
    let left = Box::pin(node.stay().cancelled_owned());
    let socket = TcpStream::connect((node.host(), node.uri.authority.port)).await.map_err(unreachable)?;
    socket.set_nodelay(true)?;
    let (reader, writer) = socket.into_split();
    let socket = tokio::io::join(UntilLeft { reader, left }, writer);
    let Some(tls) = tls.filter(|_| node.uses_tls()) else { return Ok(Box::new(socket)) };
    let failed = |source| BrokerError::Tls { address: node.to_string(), source };
    let name = ServerName::try_from(node.host().to_owned()).map_err(io::Error::other).map_err(failed)?;
    Ok(Box::new(TlsConnector::from(tls).connect(name, socket).await.map_err(failed)?))
}

/// What a connection ends with when its node is left.
pub(super) fn left_node() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "its node is cut off from the cluster")
}

struct UntilLeft {
    reader: OwnedReadHalf,
    left: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl AsyncRead for UntilLeft {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.reader).poll_read(cx, buffer) {
            Poll::Pending => self.left.as_mut().poll(cx).map(|()| Err(left_node())),
            read => read,
        }
    }
}
