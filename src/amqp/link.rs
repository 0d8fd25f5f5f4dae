//! One of Holdover's own connections to the broker, carrying messages as bytes.

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::time::Duration;

use amq_protocol::auth::Credentials;
use amq_protocol::protocol::{AMQPClass, basic, connection, tx};
use amq_protocol::types::{AMQPValue, FieldTable};
use amq_protocol::uri::AMQPUri;
use bytes::BufMut;
use tokio::time::{Instant, Sleep};

use super::broker::dial;
use super::content::{Assembler, Content};
use super::frame::{BROKER_FRAME_LIMIT, DEFAULT_FRAME_MAX, Frame, Kind, MIN_FRAME_MAX, Outbox, PROTOCOL_HEADER};
use super::method::{self, Confirm, Method};
use super::probe::Questions;
use super::wire::Wire;
use super::{Broker, BrokerError, Closed};
use crate::codec::Malformed;

/// Heartbeats are sent four times per interval, so eight beats are the two intervals that the protocol allows.
const SILENT_BEATS: u32 = 8;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub enum Event {
    /// A delivery, or a returned publish.
    Content(Content),
    Confirm(u16, Confirm),
    /// The broker closed a channel. Its number can be opened again at once.
    ChannelClosed(u16, Closed),
    /// Any other method.
    Method(Frame),
}

pub struct Link {
    wire: Wire,
    assemblers: BTreeMap<u16, Assembler>,
    /// Events that came while [`Link::call`] waited for its answer.
    deferred: VecDeque<Event>,
    /// The time between heartbeats, and the timer for the next.
    beat: Option<(Duration, Pin<Box<Sleep>>)>,
    silent_beats: u32,
    channel_max: u16,
    alarm: Option<String>,
}

impl Link {
    /// Connects to any node. `role` shows in the broker's list of connections.
    pub async fn connect(broker: &Broker, vhost: &str, role: &str) -> Result<Self, BrokerError> {
        broker
            .on_any_node(|node| async move {
                let (uri, tls) = broker.login(node, vhost)?;
                let mut link = Self {
                    wire: Wire::new(dial(node, tls).await?),
                    assemblers: BTreeMap::new(),
                    deferred: VecDeque::new(),
                    beat: None,
                    silent_beats: 0,
                    channel_max: 0,
                    alarm: None,
                };
                link.log_in(uri, role).await?;
                Ok(link)
            })
            .await
    }

    async fn log_in(&mut self, uri: AMQPUri, role: &str) -> Result<(), BrokerError> {
        use connection::AMQPMethod::{Open, StartOk, Tune, TuneOk};
        self.outbox().bytes.put_slice(PROTOCOL_HEADER);
        self.answer(0).await?;

        let (user, mechanism) = (uri.authority.userinfo, uri.query.auth_mechanism.unwrap_or_default());
        let start_ok = connection::StartOk {
            client_properties: client_properties(role),
            mechanism: mechanism.name().into(),
            response: Credentials::new(user.username.into(), user.password.into()).sasl_auth_string(mechanism),
            locale: "en_US".into(),
        };
        let AMQPClass::Connection(Tune(offer)) = self.call(0, AMQPClass::Connection(StartOk(start_ok))).await? else {
            return Err(Malformed("it asks for a login mechanism with further steps").into());
        };

        let frame_max = if offer.frame_max == 0 { DEFAULT_FRAME_MAX } else { offer.frame_max as usize };
        self.outbox().frame_max = frame_max.max(MIN_FRAME_MAX);
        self.channel_max = if offer.channel_max == 0 { u16::MAX } else { offer.channel_max };
        let heartbeat = uri.query.heartbeat.unwrap_or(offer.heartbeat);
        let tune_ok = connection::TuneOk { channel_max: self.channel_max, frame_max: frame_max as u32, heartbeat };
        self.outbox().method(0, AMQPClass::Connection(TuneOk(tune_ok)))?;
        self.call(0, AMQPClass::Connection(Open(connection::Open { virtual_host: uri.vhost.into() }))).await?;

        let period = Duration::from_secs(heartbeat.into()) / 4;
        self.beat = (heartbeat > 0).then(|| (period, Box::pin(tokio::time::sleep(period))));
        Ok(())
    }

    /// What is put here is written while [`Link::next`] is awaited.
    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.wire.outbox
    }

    pub fn channel_max(&self) -> u16 {
        self.channel_max
    }

    /// The broker's reason, while it blocks this connection.
    pub fn alarm(&self) -> Option<&str> {
        self.alarm.as_deref()
    }

    /// Writes, reads and keeps the heartbeat going until there is an event. Cancel safe.
    pub async fn next(&mut self) -> Result<Event, BrokerError> {
        match self.deferred.pop_front() {
            Some(event) => Ok(event),
            None => self.read_event().await,
        }
    }

    /// The next event of those already read.
    pub fn try_next(&mut self) -> Result<Option<Event>, BrokerError> {
        self.deferred.pop_front().map_or_else(|| self.take_event(), |event| Ok(Some(event)))
    }

    async fn read_event(&mut self) -> Result<Event, BrokerError> {
        loop {
            if let Some(event) = self.take_event()? {
                return Ok(event);
            }
            let Some((period, timer)) = &mut self.beat else {
                self.wire.exchange().await?;
                continue;
            };
            tokio::select! {
                biased;
                () = timer.as_mut() => {
                    timer.as_mut().reset(Instant::now() + *period);
                    self.silent_beats += 1;
                    if self.silent_beats > SILENT_BEATS {
                        return Err(BrokerError::Silent(*period * SILENT_BEATS));
                    }
                    if self.wire.outbox.bytes.is_empty() {
                        self.wire.outbox.heartbeat();
                    }
                }
                read = self.wire.exchange() => {
                    read?;
                    self.silent_beats = 0;
                }
            }
        }
    }

    fn take_event(&mut self) -> Result<Option<Event>, BrokerError> {
        while let Some(frame) = self.wire.take_frame(BROKER_FRAME_LIMIT)? {
            match frame.method_id() {
                Some(id) if !method::has_content(id) => return self.handle_method(frame).map(Some),
                _ if frame.kind == Kind::Heartbeat => {}
                _ => {
                    if let Some(content) = self.assemblers.entry(frame.channel).or_default().push(frame)? {
                        return Ok(Some(Event::Content(content)));
                    }
                }
            }
        }
        Ok(None)
    }

    fn handle_method(&mut self, frame: Frame) -> Result<Event, BrokerError> {
        match frame.method()? {
            Method::Confirm(confirm) => return Ok(Event::Confirm(frame.channel, confirm)),
            Method::Close(closed) if frame.channel == 0 => return Err(BrokerError::Disconnected(closed)),
            Method::Close(closed) => {
                self.outbox().bare_method(frame.channel, method::CHANNEL_CLOSE_OK);
                return Ok(Event::ChannelClosed(frame.channel, closed));
            }
            Method::Other(method::CONNECTION_BLOCKED) => {
                self.alarm = Some(String::from_utf8_lossy(frame.arguments().short()?).into_owned());
            }
            Method::Other(method::CONNECTION_UNBLOCKED) => self.alarm = None,
            _ => {}
        }
        Ok(Event::Method(frame))
    }

    /// Sends a method and waits for its answer. For setting up: events that come meanwhile pile up for `next`.
    pub async fn call(&mut self, channel: u16, request: AMQPClass) -> Result<AMQPClass, BrokerError> {
        self.outbox().method(channel, request)?;
        self.answer(channel).await
    }

    async fn answer(&mut self, channel: u16) -> Result<AMQPClass, BrokerError> {
        loop {
            match self.read_event().await? {
                Event::Method(frame) if frame.channel == channel && frame.method_id() != Some(method::CANCEL) => {
                    return Ok(frame.decode()?);
                }
                Event::ChannelClosed(number, closed) if number == channel => return Err(BrokerError::Refused(closed)),
                other => self.deferred.push_back(other),
            }
        }
    }

    pub async fn open_channel(&mut self, channel: u16) -> Result<(), BrokerError> {
        self.outbox().open_channel(channel);
        self.answer(channel).await.map(drop)
    }

    /// Asks on a channel that is not open. A no is [`BrokerError::Refused`], with the broker's words.
    pub async fn ask(&mut self, channel: u16, questions: &Questions) -> Result<(), BrokerError> {
        questions.write(self.outbox(), channel);
        while !matches!(self.answer(channel).await?, AMQPClass::Tx(tx::AMQPMethod::RollbackOk(_))) {}
        self.close_channel(channel).await
    }

    /// Starts a consumer that acknowledges what it takes.
    pub async fn consume(
        &mut self,
        channel: u16,
        queue: &str,
        prefetch: u16,
        arguments: FieldTable,
    ) -> Result<(), BrokerError> {
        use basic::AMQPMethod::{Consume, Qos};
        self.call(channel, AMQPClass::Basic(Qos(basic::Qos { prefetch_count: prefetch, global: false }))).await?;
        let consume = basic::Consume { queue: crate::codec::clip(queue).into(), arguments, ..Default::default() };
        self.call(channel, AMQPClass::Basic(Consume(consume))).await.map(drop)
    }

    /// Closes a channel, and returns once the broker has dealt with everything sent on it. Drops other events.
    pub async fn close_channel(&mut self, channel: u16) -> Result<(), BrokerError> {
        self.outbox().close_normally(channel);
        let is_done =
            |frame: &Frame| matches!(frame.method_id(), Some(method::CHANNEL_CLOSE_OK | method::CONNECTION_CLOSE_OK));
        while !matches!(self.read_event().await?, Event::Method(frame) if frame.channel == channel && is_done(&frame)) {
        }
        Ok(())
    }

    /// Says goodbye, if the broker is there to hear it.
    pub async fn close(mut self) {
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, self.close_channel(0)).await;
    }
}

fn client_properties(role: &str) -> FieldTable {
    let mut capabilities = FieldTable::default();
    for name in [
        "publisher_confirms",
        "basic.nack",
        "consumer_cancel_notify",
        "connection.blocked",
        "authentication_failure_close",
    ] {
        capabilities.insert(name.into(), true.into());
    }
    let mut properties = FieldTable::default();
    properties.insert("capabilities".into(), capabilities.into());
    for (name, value) in [
        ("product", "Holdover"),
        ("version", env!("CARGO_PKG_VERSION")),
        ("connection_name", &format!("holdover {role}")),
    ] {
        properties.insert(name.into(), AMQPValue::LongString(value.into()));
    }
    properties
}
