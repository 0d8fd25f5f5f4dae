//! Moves bytes between a connection's two sockets and the store. A slow side holds back the other.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use tokio::time::Sleep;
use tokio_stream::wrappers::WatchStream;

use super::channel::Phase;
use super::connection::{Connection, End};
use crate::amqp::Closed;
use crate::amqp::frame::BROKER_FRAME_LIMIT;
use crate::amqp::method;
use crate::codec::{PutStrings, clip};

/// With this much waiting for one side, the other is not read.
const BACKLOG: usize = 128 << 10;
/// The broker's reply to Holdover may lie behind deliveries that the client will read only after its publish.
const BACKLOG_WHILE_ASKING: usize = 8 << 20;
/// Beats come twice per interval, and the protocol gives a silent peer two intervals.
const SILENT_BEATS: u32 = 5;

/// Heartbeats. A peer sends none while it sends other frames, and not all of those reach the other side.
pub struct Pulse {
    timer: Option<(Duration, Pin<Box<Sleep>>)>,
    /// Beats since the client was last heard, or last made to wait.
    client_silence: u32,
    broker_heard: bool,
}

impl Pulse {
    pub fn new(heartbeat: Duration) -> Self {
        let timer = (!heartbeat.is_zero()).then(|| (heartbeat / 2, Box::pin(tokio::time::sleep(heartbeat / 2))));
        Self { timer, client_silence: 0, broker_heard: false }
    }
}

/// Who blocks the client's publishes. It hears of the first to begin and the last to end.
#[derive(Default)]
pub struct Blocking {
    pub by_broker: bool,
    pub by_store: bool,
    /// Followed only while this connection has writes, so that idle ones are not woken.
    store: Option<WatchStream<Option<String>>>,
}

impl Connection {
    /// Returns once anything has moved. Cancel safe.
    pub async fn pump(&mut self, wants_client: bool) -> Result<(), End> {
        let moved = poll_fn(|cx| self.poll_pump(cx, wants_client)).await;
        self.now = (self.port.context.clock.now(), Instant::now());
        moved
    }

    fn poll_pump(&mut self, cx: &mut Context<'_>, wants_client: bool) -> Poll<Result<(), End>> {
        let mut moved = self.poll_writes(cx)?.is_ready();
        self.poll_blocked(cx);
        moved |= self.poll_pulse(cx)?.is_ready();

        let backlog = if self.request.is_some() { BACKLOG_WHILE_ASKING } else { BACKLOG };
        let is_client_slow = self.client.outbox.bytes.len() >= backlog;
        if !is_client_slow && self.broker.poll_read(cx).map_err(|_| End::BrokerLeft)?.is_ready() {
            while let Some(frame) = self.broker.take_frame(BROKER_FRAME_LIMIT)? {
                self.handle_broker_frame(&frame)?;
            }
            (moved, self.pulse.broker_heard) = (true, true);
        }

        for peer in [&mut self.broker, &mut self.client] {
            // A peer that takes nothing more may still have sent something, and reading finds its end.
            if let Poll::Ready(Err(_)) = peer.poll_flush(cx) {
                peer.outbox.bytes.clear();
            }
        }
        moved |= is_client_slow && self.client.outbox.bytes.len() < backlog;

        let has_room = self.broker.outbox.bytes.len() < BACKLOG
            && self.client.outbox.bytes.len() < 2 * BACKLOG_WHILE_ASKING
            && !self.writes.is_full();
        if !(wants_client && has_room) {
            self.pulse.client_silence = 0;
        } else if self.client.poll_read(cx).map_err(|_| End::ClientLeft)?.is_ready() {
            (moved, self.pulse.client_silence) = (true, 0);
        }
        if moved { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    /// Ready when a write has ended, and its confirms are on their way.
    pub fn poll_writes(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
        let Some(entrance) = &self.entrance else { return Poll::Pending };
        let (receipt, written) = ready!(self.writes.poll(cx, &self.port.context, entrance));
        self.allowance.release(receipt.bytes);
        for owed in receipt.owed {
            let Some(channel) = self.channels.get_mut(&owed.channel).filter(|channel| channel.serial == owed.serial)
            else {
                continue;
            };
            let confirms =
                channel.confirms.as_mut().map(|confirms| confirms.handle_written(owed.count, written.is_ok()));
            if channel.phase == Phase::Open && !self.is_closing {
                let outbox = channel.own_outbox(&mut self.client.outbox);
                confirms.into_iter().flatten().for_each(|confirm| outbox.confirm(owed.channel, confirm));
            }
        }
        // Those who use no confirms learn of a loss only from this.
        let failed =
            |error| Closed::new(Closed::INTERNAL_ERROR, format!("Holdover could not store a message: {error}"));
        Poll::Ready(written.map_err(|error| End::Closed(failed(error))))
    }

    fn poll_blocked(&mut self, cx: &mut Context<'_>) {
        if !self.terms.hears_blocked || self.writes.is_idle() && !self.blocking.by_store {
            return;
        }
        let changes = self.blocking.store.get_or_insert_with(|| WatchStream::new(self.port.context.store.blocked()));
        while let Poll::Ready(Some(reason)) = changes.poll_next_unpin(cx) {
            if std::mem::replace(&mut self.blocking.by_store, reason.is_some()) == reason.is_some()
                || self.blocking.by_broker
            {
                continue;
            }
            match reason {
                Some(reason) => {
                    self.client.outbox.raw_method(0, method::CONNECTION_BLOCKED, |out| out.put_short(clip(&reason)))
                }
                None => self.client.outbox.bare_method(0, method::CONNECTION_UNBLOCKED),
            }
        }
    }

    fn poll_pulse(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), End>> {
        let Some((period, timer)) = &mut self.pulse.timer else { return Poll::Pending };
        ready!(timer.as_mut().poll(cx));
        timer.as_mut().reset(tokio::time::Instant::now() + *period);
        for (peer, other_is_alive) in
            [(&mut self.broker, self.pulse.client_silence == 0), (&mut self.client, self.pulse.broker_heard)]
        {
            if other_is_alive && peer.outbox.bytes.is_empty() && !self.is_closing {
                peer.outbox.heartbeat();
            }
        }
        (self.pulse.client_silence, self.pulse.broker_heard) = (self.pulse.client_silence + 1, false);
        Poll::Ready(if self.pulse.client_silence > SILENT_BEATS { Err(End::ClientLeft) } else { Ok(()) })
    }
}
