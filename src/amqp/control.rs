//! A lapin connection, for declaring and inspecting.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::tcp::{AsyncTcpStream, RustlsConnector};
use lapin::types::FieldTable;
use lapin::{Channel, Connection, ConnectionProperties, ExchangeKind, Queue};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::broker::left_node;
use super::{Broker, BrokerError, Closed, Node};
use crate::codec::clip;

/// A cluster without a majority leaves requests unanswered.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Control {
    connection: Connection,
    node: Node,
    stay: CancellationToken,
    /// Requests take turns, since a refusal closes the channel under any that run beside it.
    channel: Mutex<Option<Channel>>,
    /// For [`Control::ask_about`]. Opened when first needed.
    spare: Mutex<Option<Box<Control>>>,
}

impl Control {
    /// Connects to any node. `role` shows in the broker's list of connections.
    pub async fn connect(broker: &Broker, vhost: &str, role: &str) -> Result<Self, BrokerError> {
        broker.on_any_node(|node| Self::connect_to(broker, node, vhost, role)).await
    }

    /// Has no timeout of its own.
    pub async fn connect_to(broker: &Broker, node: &Node, vhost: &str, role: &str) -> Result<Self, BrokerError> {
        let stay = node.stay();
        let (uri, tls) = broker.login(node, vhost)?;
        let (host, tls) = (node.host().to_owned(), tls.filter(|_| node.uses_tls()).map(RustlsConnector::from));
        let properties = ConnectionProperties::default().with_connection_name(format!("holdover {role}").into());
        let connecting = Connection::connector(
            uri,
            lapin::runtime::default_runtime()?,
            async move |uri, runtime| {
                let address = runtime.to_socket_addrs((host.clone(), uri.authority.port));
                let socket = AsyncTcpStream::connect(&runtime, address).await?;
                Ok(match &tls {
                    Some(tls) => socket.into_rustls(tls, &host).await?,
                    None => socket,
                })
            },
            properties,
        );
        let connection = connecting.await.map_err(|error| match error.kind() {
            lapin::ErrorKind::IOError(cause) => {
                let (address, source) = (node.to_string(), std::io::Error::new(cause.kind(), cause.clone()));
                match cause.kind() {
                    std::io::ErrorKind::InvalidData if node.uses_tls() => BrokerError::Tls { address, source },
                    _ => BrokerError::Unreachable { address, source },
                }
            }
            lapin::ErrorKind::ProtocolError(_) => error.into(),
            // What lapin says of a peer that hangs up at once depends on which of its threads notices.
            _ => BrokerError::Unreachable { address: node.to_string(), source: std::io::Error::other(error) },
        })?;
        Ok(Self { connection, node: node.clone(), stay, channel: Mutex::default(), spare: Mutex::default() })
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn is_connected(&self) -> bool {
        self.connection.status().connected() && !self.stay.is_cancelled()
    }

    /// Runs requests on a channel, which is replaced if the broker has closed it.
    pub async fn request<T, F>(&self, requests: impl FnOnce(Channel) -> F) -> Result<T, BrokerError>
    where
        F: Future<Output = lapin::Result<T>>,
    {
        let mut idle = self.channel.lock().await;
        let answer = tokio::time::timeout(REQUEST_TIMEOUT, async {
            let channel = match idle.take() {
                Some(channel) if channel.status().connected() => channel,
                _ => self.connection.create_channel().await?,
            };
            let answer = requests(channel.clone()).await?;
            *idle = Some(channel);
            Ok(answer)
        });
        self.stay
            .run_until_cancelled(answer)
            .await
            .ok_or_else(left_node)?
            .unwrap_or(Err(BrokerError::Silent(REQUEST_TIMEOUT)))
    }

    pub async fn exchange_exists(&self, name: &str) -> Result<bool, BrokerError> {
        self.exchanges_exist(&[name]).await
    }

    /// Whether all of them do, in one round trip.
    pub async fn exchanges_exist(&self, names: &[&str]) -> Result<bool, BrokerError> {
        let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
        let found = self.request(|channel| async move {
            let mut questions = Vec::new();
            for name in names {
                questions.push(channel.exchange_declare(
                    clip(name).into(),
                    ExchangeKind::Direct,
                    passive,
                    FieldTable::default(),
                ));
            }
            try_join_all(questions).await
        });
        Ok(unless_missing(found.await)?.is_some())
    }

    /// A queue's counts of messages and consumers, if it exists.
    pub async fn queue(&self, name: &str) -> Result<Option<Queue>, BrokerError> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let found = self.request(|channel| async move {
            channel.queue_declare(clip(name).into(), passive, FieldTable::default()).await
        });
        unless_missing(found.await)
    }

    /// Says goodbye, if the broker is there to hear it.
    pub async fn close(&self) {
        let spare = self.spare.try_lock().ok().and_then(|mut spare| spare.take());
        let all = spare.as_deref().into_iter().chain([self]).map(|control| control.connection.close(200, "".into()));
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, join_all(all)).await;
    }

    /// Whether any broker can refuse a request that has this name in it. RabbitMQ 3 drops the connection when an
    /// error would quote a name beyond Latin-1, and quotes one within it in bytes that lapin cannot read.
    pub fn is_quotable(name: &str) -> bool {
        name.is_ascii()
    }

    /// Asks about a name that may not be [quotable](Control::is_quotable). If it is not, that is done on a connection
    /// that can be spared, whose loss over the name gives `on_error`.
    pub async fn ask_about<T>(
        &self,
        broker: &Broker,
        vhost: &str,
        name: &str,
        on_error: T,
        ask: impl AsyncFnOnce(&Self) -> Result<T, BrokerError>,
    ) -> Result<T, BrokerError> {
        if Self::is_quotable(name) {
            return ask(self).await;
        }
        let mut idle = self.spare.lock().await;
        let spare = match idle.take() {
            Some(spare) if spare.is_connected() => spare,
            _ => Box::new(Self::connect(broker, vhost, "lookup").await?),
        };
        let answer = ask(&spare).await;
        *idle = answer.is_ok().then_some(spare);
        answer.or_else(|error| if is_failure_to_quote(&error) { Ok(on_error) } else { Err(error) })
    }
}

fn is_failure_to_quote(error: &BrokerError) -> bool {
    match error {
        BrokerError::Client(error) => matches!(error.kind(), lapin::ErrorKind::ParsingError(_)),
        error => error.has_code(Closed::INTERNAL_ERROR),
    }
}

fn unless_missing<T>(answer: Result<T, BrokerError>) -> Result<Option<T>, BrokerError> {
    match answer {
        Err(error) if error.has_code(Closed::NOT_FOUND) => Ok(None),
        answer => answer.map(Some),
    }
}
