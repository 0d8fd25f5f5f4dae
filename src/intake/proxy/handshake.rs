//! Relays the opening of a connection, and learns its terms. The broker decides whether the login is good.

use std::io;
use std::time::Duration;

use bytes::{Buf, BufMut};

use super::login;
use crate::amqp::frame::{DEFAULT_FRAME_MAX, Frame, Kind, MIN_FRAME_MAX, PROTOCOL_HEADER};
use crate::amqp::method::{self, MethodId};
use crate::amqp::wire::Wire;
use crate::amqp::{BrokerError, Closed};
use crate::codec::{Malformed, PutStrings};
use crate::message::table::Table;

/// The largest `frame_max` offered to a client, whatever the broker allows.
const FRAME_LIMIT: u32 = 1 << 20;
const LINGER: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("the connection ended: {0}")]
    Left(#[from] io::Error),
    #[error("TLS failed: {0}")]
    Tls(io::Error),
    #[error("it does not speak AMQP 0-9-1 (or it uses TLS, and the port has no --proxy-cert-file)")]
    OtherProtocol,
    #[error("its handshake is malformed: {0}")]
    Malformed(#[from] Malformed),
    #[error("it was refused with {0}")]
    Refused(Closed),
    #[error(transparent)]
    Broker(#[from] BrokerError),
}

impl HandshakeError {
    pub fn from_tls(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::InvalidData { Self::Tls(error) } else { Self::Left(error) }
    }
}

#[derive(Debug, Default)]
pub struct Terms {
    pub vhost: String,
    /// The channel above the client's highest, on which Holdover asks the broker things in the client's name.
    pub spare_channel: u16,
    pub frame_max: usize,
    /// What a release will have to fit.
    pub broker_frame_max: usize,
    pub heartbeat: Duration,
    pub hears_blocked: bool,
}

/// Any other header is answered with ours, as the protocol prescribes.
pub async fn expect_protocol(client: &mut Wire) -> Result<(), HandshakeError> {
    while client.inbox.len() < PROTOCOL_HEADER.len() {
        client.exchange().await?;
    }
    if client.inbox.starts_with(PROTOCOL_HEADER) {
        client.inbox.advance(PROTOCOL_HEADER.len());
        return Ok(());
    }
    client.outbox.bytes.put_slice(PROTOCOL_HEADER);
    say_last_words(client).await;
    Err(HandshakeError::OtherProtocol)
}

pub async fn refuse(client: &mut Wire, closed: Closed) -> HandshakeError {
    client.outbox.close(0, &closed, (0, 0));
    say_last_words(client).await;
    HandshakeError::Refused(closed)
}

/// Closing a socket with unread input resets it, which can destroy what was written last.
pub async fn say_last_words(peer: &mut Wire) {
    let drain = async {
        peer.shut_down().await?;
        loop {
            peer.inbox.clear();
            peer.exchange().await?;
        }
    };
    let _: Result<io::Result<()>, _> = tokio::time::timeout(LINGER, drain).await;
}

/// `barred_users` is set for a client on another host.
pub async fn relay(
    client: &mut Wire,
    broker: &mut Wire,
    barred_users: Option<&[String]>,
) -> Result<Terms, HandshakeError> {
    let mut handshake = Handshake { client, broker, barred_users, terms: Terms::default(), channel_max: 0 };
    handshake.broker.outbox.bytes.put_slice(PROTOCOL_HEADER);
    let mut answer = None;
    // The two take turns, except that the client follows `tune-ok` with `open`.
    loop {
        if answer != Some(method::CONNECTION_TUNE_OK) {
            let frame = next_method(handshake.broker).await;
            match handshake.pass_down(&frame?)? {
                method::CONNECTION_OPEN_OK => return Ok(handshake.terms),
                method::CONNECTION_CLOSE => {
                    handshake.broker.outbox.bare_method(0, method::CONNECTION_CLOSE_OK);
                    let _ = handshake.broker.flush().await;
                    say_last_words(handshake.client).await;
                    return Err(io::Error::from(io::ErrorKind::PermissionDenied).into());
                }
                _ => {}
            }
        }
        let frame = next_method(handshake.client).await?;
        answer = match handshake.pass_up(&frame) {
            Err(HandshakeError::Refused(closed)) => return Err(refuse(handshake.client, closed).await),
            passed => Some(passed?),
        };
    }
}

async fn next_method(peer: &mut Wire) -> io::Result<Frame> {
    loop {
        let frame = peer.next_frame(DEFAULT_FRAME_MAX).await?;
        if frame.kind != Kind::Heartbeat {
            return Ok(frame);
        }
    }
}

fn connection_method(frame: &Frame) -> Result<MethodId, Malformed> {
    frame.method_id().filter(|_| frame.channel == 0).ok_or(Malformed("a frame came before the connection was open"))
}

fn write_tune(peer: &mut Wire, id: MethodId, channel_max: u16, frame_max: u32, heartbeat: u16) {
    peer.outbox.raw_method(0, id, |out| {
        out.put_u16(channel_max);
        out.put_u32(frame_max);
        out.put_u16(heartbeat);
    });
}

struct Handshake<'a> {
    client: &'a mut Wire,
    broker: &'a mut Wire,
    barred_users: Option<&'a [String]>,
    terms: Terms,
    /// The broker's.
    channel_max: u16,
}

impl Handshake<'_> {
    fn pass_down(&mut self, frame: &Frame) -> Result<MethodId, Malformed> {
        let (id, mut arguments) = (connection_method(frame)?, frame.arguments());
        match id {
            method::CONNECTION_START if self.barred_users.is_some() => {
                let (version, properties, mechanisms) = (arguments.u16()?, arguments.long()?, arguments.long()?);
                let readable = mechanisms.split(|byte| *byte == b' ').filter(|name| login::READABLE.contains(name));
                self.client.outbox.raw_method(0, id, |out| {
                    out.put_u16(version);
                    out.put_long(properties);
                    out.put_long(readable.collect::<Vec<_>>().join(&b' '));
                    out.put_slice(arguments.0);
                });
            }
            method::CONNECTION_TUNE => {
                let (channel_max, frame_max, heartbeat) = (arguments.u16()?, arguments.u32()?, arguments.u16()?);
                self.channel_max = if channel_max == 0 { u16::MAX } else { channel_max };
                self.terms.broker_frame_max = if frame_max == 0 { DEFAULT_FRAME_MAX } else { frame_max as usize };
                write_tune(self.client, id, self.channel_max - 1, bounded(frame_max), heartbeat);
            }
            _ => self.client.outbox.forward(frame),
        }
        Ok(id)
    }

    fn pass_up(&mut self, frame: &Frame) -> Result<MethodId, HandshakeError> {
        let (id, mut arguments) = (connection_method(frame)?, frame.arguments());
        match id {
            method::CONNECTION_START_OK => {
                let capabilities =
                    Table::parse(arguments.long()?)?.get("capabilities").and_then(|value| value.as_table());
                self.terms.hears_blocked =
                    capabilities.and_then(|all| all.get("connection.blocked")).is_some_and(|flag| flag.data == [1]);
                if let Some(barred) = self.barred_users {
                    login::check_remote(arguments.short()?, arguments.long()?, barred)
                        .map_err(|error| HandshakeError::Refused(Closed::new(Closed::ACCESS_REFUSED, error)))?;
                }
            }
            method::CONNECTION_TUNE_OK => {
                let (channel_max, frame_max, heartbeat) =
                    (arguments.u16()?, bounded(arguments.u32()?), arguments.u16()?);
                let highest = if channel_max == 0 { u16::MAX } else { channel_max };
                self.terms.spare_channel = highest.saturating_add(1).min(self.channel_max);
                self.terms.frame_max = (frame_max as usize).max(MIN_FRAME_MAX);
                self.terms.heartbeat = Duration::from_secs(heartbeat.into());
                self.broker.outbox.frame_max = self.terms.frame_max;
                write_tune(self.broker, id, self.terms.spare_channel, frame_max, heartbeat);
                return Ok(id);
            }
            method::CONNECTION_OPEN => self.terms.vhost = arguments.name()?.into(),
            _ => {}
        }
        self.broker.outbox.forward(frame);
        Ok(id)
    }
}

fn bounded(frame_max: u32) -> u32 {
    if frame_max == 0 { FRAME_LIMIT } else { frame_max.min(FRAME_LIMIT) }
}
