//! One client's connection, from the end of its handshake to its close.
//!
//! The client's frames are dealt with one after another. Where one needs an answer from the broker or the
//! store, the frames behind it wait, while those from the broker keep flowing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Port;
use super::allowance::Allowance;
use super::channel::{Channel, Phase};
use super::handshake::{Terms, say_last_words};
use super::pump::{Blocking, Pulse};
use super::verdicts::Verdicts;
use super::writes::Writes;
use crate::amqp::Closed;
use crate::amqp::method::{self, MethodId};
use crate::amqp::probe::Questions;
use crate::amqp::wire::Wire;
use crate::clock::Now;
use crate::codec::Malformed;
use crate::intake::Entrance;

/// How long an ending connection waits for confirms, and for a slow peer to take what is left.
const FAREWELL: Duration = Duration::from_secs(5);

const OVERSTAYED: &str =
    "an unfinished message or an open transaction has kept Holdover's buffers from others for 10 s";

/// Why a connection ends.
#[derive(Debug)]
pub enum End {
    ClientLeft,
    BrokerLeft,
    /// Holdover closes it.
    Closed(Closed),
}

impl From<Malformed> for End {
    fn from(why: Malformed) -> Self {
        Self::Closed(Closed::new(Closed::FRAME_ERROR, why))
    }
}

/// A request of Holdover's own to the broker, whose reply the client must not see.
#[derive(Debug)]
pub struct Request {
    pub channel: u16,
    pub reply: MethodId,
    pub outcome: Option<Result<(), Closed>>,
}

pub struct Connection {
    pub port: Arc<Port>,
    pub terms: Terms,
    pub client: Wire,
    pub broker: Wire,
    pub channels: BTreeMap<u16, Channel>,
    pub channels_opened: u64,
    /// Whether either side has sent `connection.close`.
    pub is_closing: bool,
    pub request: Option<Request>,
    pub verdicts: Verdicts,
    /// Set before the first message is held.
    pub entrance: Option<Arc<Entrance>>,
    /// Keeps the entrance relaying, at shutdown, until this connection's writes are done.
    pub visit: Option<TaskTrackerToken>,
    pub writes: Writes,
    pub allowance: Allowance,
    pub pulse: Pulse,
    pub blocking: Blocking,
    /// Read after each wait, and so later than the client sent whatever is in its inbox.
    pub now: (Now, Instant),
}

impl Connection {
    pub fn new(port: Arc<Port>, client: Wire, broker: Wire, terms: Terms) -> Self {
        Self {
            client,
            broker,
            channels: BTreeMap::new(),
            channels_opened: 0,
            is_closing: false,
            request: None,
            verdicts: Verdicts::default(),
            entrance: None,
            visit: None,
            writes: Writes::default(),
            allowance: Allowance::new(port.budget.clone(), port.context.metrics.proxy.buffered_bytes.clone()),
            pulse: Pulse::new(terms.heartbeat),
            blocking: Blocking::default(),
            now: (port.context.clock.now(), Instant::now()),
            terms,
            port,
        }
    }

    pub async fn run(mut self: Box<Self>) {
        let stop = self.port.stop.clone();
        let mut stopped = std::pin::pin!(stop.cancelled());
        let end = loop {
            if let Err(end) = self.take_client_frames().await {
                break end;
            }
            let overstays = self.allowance.overstays(self.writes.is_idle());
            tokio::select! {
                biased;
                () = &mut stopped => break End::Closed(Closed::new(Closed::CONNECTION_FORCED, "Holdover is shutting down")),
                true = overstays => break End::Closed(Closed::new(Closed::RESOURCE_ERROR, OVERSTAYED)),
                pumped = self.pump(true) => if let Err(end) = pumped {
                    break end;
                },
            }
        };
        Box::pin(self.finish(end)).await;
    }

    /// Stores what was accepted, and passes on what is left each way.
    async fn finish(&mut self, end: End) {
        // Nobody can be told any more, so a blocked store is not waited for.
        let _ = tokio::time::timeout(FAREWELL, self.store_accepted()).await;
        self.visit = None;
        if let End::Closed(closed) = end {
            if closed.code != Closed::CONNECTION_FORCED {
                tracing::warn!(vhost = self.terms.vhost, %closed, "closing a client's connection");
            }
            let is_settled = |this: &Self| this.channels.values().all(Channel::is_settled);
            let _ = tokio::time::timeout(FAREWELL, self.pump_until(is_settled)).await;
            self.client.outbox.close(0, &closed, (0, 0));
            self.broker.outbox.close_normally(0);
        }
        let (client, broker) = (&mut self.client, &mut self.broker);
        let see_off = async |peer: &mut Wire| {
            if let Ok(Ok(())) = tokio::time::timeout(FAREWELL, peer.flush()).await {
                say_last_words(peer).await;
            }
        };
        tokio::join!(see_off(client), see_off(broker));
    }

    /// Like [`Connection::drain_writes`], but goes on whichever peer has left.
    async fn store_accepted(&mut self) {
        while !self.writes.is_idle() {
            let _ = std::future::poll_fn(|cx| self.poll_writes(cx)).await;
        }
    }

    pub async fn drain_writes(&mut self) -> Result<(), End> {
        self.pump_until(|this| this.writes.is_idle()).await
    }

    pub async fn pump_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<(), End> {
        while !is_done(self) {
            self.pump(false).await?;
        }
        Ok(())
    }

    pub async fn pump_during<T>(&mut self, work: impl Future<Output = T>) -> Result<T, End> {
        let mut work = Box::pin(work);
        loop {
            tokio::select! {
                biased;
                done = &mut work => return Ok(done),
                pumped = self.pump(false) => pumped?,
            }
        }
    }

    /// Waits for the broker's reply to what was just put into its outbox, or for it to close the channel.
    pub async fn reply(&mut self, channel: u16, reply: MethodId) -> Result<Result<(), Closed>, End> {
        if self.is_closing {
            return Ok(Err(Closed::new(Closed::NOT_FOUND, "the connection is closing")));
        }
        self.request = Some(Request { channel, reply, outcome: None });
        self.pump_until(|this| this.request.as_ref().is_none_or(|request| request.outcome.is_some())).await?;
        Ok(self.request.take().and_then(|request| request.outcome).unwrap_or(Ok(())))
    }

    /// Asks the broker in the client's name.
    pub async fn ask(&mut self, questions: &Questions) -> Result<Result<(), Closed>, End> {
        let spare = self.terms.spare_channel;
        questions.write(&mut self.broker.outbox, spare);
        if let Err(closed) = self.reply(spare, method::TX_ROLLBACK_OK).await? {
            return Ok(Err(closed));
        }
        self.broker.outbox.close_normally(spare);
        self.reply(spare, method::CHANNEL_CLOSE_OK).await
    }

    /// The channel, if it is still open.
    pub fn open_channel(&mut self, number: u16) -> Option<&mut Channel> {
        self.channels.get_mut(&number).filter(|channel| channel.phase == Phase::Open && !self.is_closing)
    }

    pub fn close_channel(&mut self, number: u16, phase: Phase) {
        let unfinished = self.channels.get_mut(&number).map_or(0, |channel| channel.close(phase));
        self.allowance.release(unfinished);
    }

    /// Closes a channel on both sides as the broker would, once what came before is confirmed.
    pub async fn refuse(&mut self, number: u16, closed: Closed, cause: MethodId) -> Result<(), End> {
        // The protocol keeps these codes for the whole connection.
        if closed.code >= Closed::FRAME_ERROR && !self.is_closing {
            return Err(End::Closed(closed));
        }
        self.drain_writes().await?;
        if self.open_channel(number).is_none() {
            return Ok(());
        }
        tracing::debug!(vhost = self.terms.vhost, %closed, "closing a client's channel");
        self.close_channel(number, Phase::Refused);
        self.broker.outbox.close_normally(number);
        let _ = self.reply(number, method::CHANNEL_CLOSE_OK).await?;
        self.client.outbox.close(number, &closed, cause);
        Ok(())
    }
}
