//! The AMQP port: applications written for the plugin connect here, and work unchanged.
//!
//! Each client gets a broker connection under its own login (`handshake`), and frames pass through as they
//! are (`pump`, `upstream`, `downstream`). The exceptions are declaring and binding delayed `exchanges`, and a
//! `publish` with a delay, which the broker first agrees to (`grants`, kept as `verdicts`) and which is then
//! confirmed from the store (`writes`, `confirms`).

mod allowance;
mod certificate;
mod channel;
mod confirms;
mod connection;
mod downstream;
mod exchanges;
mod grants;
mod handshake;
mod login;
mod own_user;
mod publish;
mod pump;
mod settings;
mod upstream;
mod verdicts;
mod writes;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::allowance::Budget;
use self::connection::Connection;
use self::handshake::HandshakeError;
use self::own_user::OwnUser;
pub use self::settings::{Listen, PortFlags};
use self::verdicts::Hints;
use super::Entrances;
use crate::amqp::wire::{Socket, Wire};
use crate::amqp::{Closed, SAFE_SIZE};
use crate::context::Context;

/// For TLS, the login and opening the vhost together.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Connections beyond the limit that are told why at one time. Any more are just closed.
const POLITE_REFUSALS: usize = 64;
/// Accepting fails for want of descriptors, which only time brings back.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// What the port's connections share.
pub struct Port {
    context: Arc<Context>,
    own_user: OwnUser,
    flags: PortFlags,
    tls: Option<TlsAcceptor>,
    budget: Arc<Budget>,
    /// The largest body that the broker has agreed to.
    proven_size: AtomicUsize,
    /// Rises when a client makes an exchange delayed or deletes one, which outdates every connection's verdicts.
    topology_changes: AtomicU64,
    hints: Hints,
    stop: CancellationToken,
}

impl Port {
    pub fn new(
        context: Arc<Context>,
        entrances: Arc<Entrances>,
        flags: PortFlags,
        tls: Option<TlsAcceptor>,
        stop: CancellationToken,
    ) -> Self {
        let (own_user, budget) = (OwnUser::new(context.clone(), entrances), Arc::default());
        Self {
            context,
            own_user,
            flags,
            tls,
            budget,
            proven_size: SAFE_SIZE.into(),
            topology_changes: AtomicU64::new(0),
            hints: Hints::default(),
            stop,
        }
    }

    pub async fn serve(self, listener: TcpListener, tasks: TaskTracker) {
        let (port, limit) = (Arc::new(self), |count| Arc::new(Semaphore::new(count)));
        let (seats, refusals) = (limit(port.flags.proxy_max_connections as usize), limit(POLITE_REFUSALS));
        while let Some(accepted) = port.stop.run_until_cancelled(listener.accept()).await {
            let Ok((socket, peer)) = accepted.inspect_err(|error| tracing::warn!(%error, "cannot accept a connection"))
            else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let seat = seats.clone().try_acquire_owned();
            let has_seat = seat.is_ok();
            let Ok(permit) = seat.or_else(|_| refusals.clone().try_acquire_owned()) else { continue };
            let port = port.clone();
            tasks.spawn(async move {
                port.attend(socket, peer, has_seat).await;
                drop(permit);
            });
        }
    }

    async fn attend(self: Arc<Self>, socket: TcpStream, peer: SocketAddr, has_seat: bool) {
        let greeting = tokio::time::timeout(HANDSHAKE_TIMEOUT, Box::pin(self.clone().greet(socket, peer, has_seat)));
        match self.stop.run_until_cancelled(greeting).await {
            Some(Ok(Ok(connection))) => {
                self.context.metrics.proxy.connections.inc();
                connection.run().await;
                self.context.metrics.proxy.connections.dec();
            }
            // Health checks connect and leave.
            None | Some(Ok(Err(HandshakeError::Left(_)))) => {}
            Some(Ok(Err(error))) => tracing::warn!(%peer, %error, "a client could not connect"),
            Some(Err(_)) => tracing::warn!(%peer, "a client did not finish its handshake within 10 s"),
        }
    }

    async fn greet(
        self: Arc<Self>,
        socket: TcpStream,
        peer: SocketAddr,
        has_seat: bool,
    ) -> Result<Box<Connection>, HandshakeError> {
        socket.set_nodelay(true)?;
        let socket: Box<dyn Socket> = match &self.tls {
            Some(tls) => Box::new(tls.accept(socket).await.map_err(HandshakeError::from_tls)?),
            None => Box::new(socket),
        };
        let mut client = Wire::new(socket);
        handshake::expect_protocol(&mut client).await?;
        if !has_seat {
            let cause =
                format!("Holdover has {} connections, its --proxy-max-connections", self.flags.proxy_max_connections);
            return Err(handshake::refuse(&mut client, Closed::new(Closed::NOT_ALLOWED, cause)).await);
        }
        let mut broker = Wire::new(self.context.broker.dial_for_client().await?);
        let barred_users = (!peer.ip().to_canonical().is_loopback()).then_some(&self.flags.loopback_users[..]);
        let terms = handshake::relay(&mut client, &mut broker, barred_users).await?;
        Ok(Box::new(Connection::new(self, client, broker, terms)))
    }
}
