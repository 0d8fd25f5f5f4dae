//! One vhost's release loop: the timer, the store and the connection around the dispatcher.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::checker::Checker;
use super::dispatcher::Dispatcher;
use super::{Item, Settings, Window};
use crate::amqp::{BrokerError, Closed, Event, Link};
use crate::clock::Now;
use crate::context::{Context, Retry, TaskError};
use crate::crowd::{Crowd, Member};
use crate::intake::Entrance;
use crate::message::{Message, delay};
use crate::status::Check;
use crate::store::{Budget, Schedule};

/// Timers run on the monotonic clock, so a step of the wall clock is noticed only on waking.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);
/// Retries that hang must leave channels for the rest.
const MAX_RETRY_LINES: usize = 64;

static RELEASERS: Crowd = Crowd::new();

/// Releases a vhost's messages until its entrance is stopped.
pub async fn run(
    context: &Context,
    entrance: &Entrance,
    schedule: Arc<dyn Schedule>,
    settings: &Settings,
    mut check: Check,
) {
    let (vhost, stop) = (&entrance.topology.vhost, &entrance.stop);
    let dispatcher = Dispatcher::new(vhost, context.metrics.clone());
    let mut releaser = Releaser { context, entrance, schedule, settings, dispatcher, member: RELEASERS.join() };
    let (mut retry, connected) = (Retry::default(), context.metrics.broker_connected.with_label_values(&[vhost]));
    while !stop.is_cancelled() {
        releaser.report();
        let ended = releaser.attempt(|| {
            connected.set(1);
            check.pass();
        });
        let ended = ended.await;
        connected.set(0);
        releaser.dispatcher.handle_disconnect(releaser.now());
        releaser.settle();
        if let Err(error) = ended {
            retry.after(error, &mut check, stop).await;
        }
    }
}

struct Releaser<'a> {
    context: &'a Context,
    entrance: &'a Entrance,
    schedule: Arc<dyn Schedule>,
    settings: &'a Settings,
    dispatcher: Dispatcher,
    member: Member,
}

impl Releaser<'_> {
    fn now(&self) -> (Now, Instant) {
        (self.context.clock.now(), Instant::now())
    }

    async fn attempt(&mut self, on_connect: impl FnOnce()) -> Result<(), TaskError> {
        let connecting = Link::connect(&self.context.broker, &self.entrance.topology.vhost, "release");
        let Some(mut link) = self.entrance.stop.run_until_cancelled(connecting).await.transpose()? else {
            return Ok(());
        };
        for (siding, oldest_due) in self.schedule.sidings().await? {
            self.dispatcher.stalls.add(&siding, oldest_due, Instant::now());
        }
        self.dispatcher.handle_connect(link.channel_max(), self.settings.redeclare_grace, Instant::now());
        on_connect();
        let ended = self.serve(&mut link).await;
        match &ended {
            Ok(()) => link.close().await,
            Err(TaskError::Broker(BrokerError::Disconnected(closed))) if closed.code != Closed::CONNECTION_FORCED => {
                self.dispatcher.publisher.blame(closed);
            }
            Err(_) => {}
        }
        ended
    }

    /// Ends without an error when it is time to stop, or to try a fresh connection.
    async fn serve(&mut self, link: &mut Link) -> Result<(), TaskError> {
        let stop = &self.entrance.stop;
        let mut checker = Checker::new(self.context, self.entrance, self.schedule.clone());
        let blocked = self.context.metrics.broker_blocked.with_label_values(&[&self.entrance.topology.vhost]);
        let (mut unblocked_at, mut tended_at) = (Instant::now(), Instant::now());
        loop {
            while let Some(event) = link.try_next()? {
                self.handle(event);
            }
            self.dispatcher.resolve(self.now());
            if link.alarm().is_some() {
                unblocked_at = Instant::now();
            }
            if tended_at.elapsed() >= LONGEST_SLEEP {
                tended_at = Instant::now();
                blocked.set(link.alarm().is_some().into());
                self.report();
                if self.dispatcher.publisher.time_out(unblocked_at, tended_at) {
                    return Ok(());
                }
            }
            let is_stopping = stop.is_cancelled();
            let pause = if is_stopping || link.alarm().is_some() { LONGEST_SLEEP } else { self.claim().await? };
            if let Some(keyed) = self.dispatcher.gate.begin_check() {
                checker.begin(keyed);
            }
            let now = self.now();
            self.dispatcher.publisher.send(link.outbox(), now);
            self.dispatcher.resolve(now);
            self.settle();
            if is_stopping && self.dispatcher.publisher.load.is_empty() {
                return Ok(());
            }
            tokio::select! {
                biased;
                verdicts = checker.verdicts() => self.dispatcher.handle_check(verdicts, Instant::now()),
                event = link.next() => self.handle(event?),
                () = self.schedule.changed() => {}
                () = stop.cancelled(), if !is_stopping => {}
                () = sleep(pause) => {}
            }
        }
    }

    fn handle(&mut self, event: Event) {
        let publisher = &mut self.dispatcher.publisher;
        match event {
            Event::Confirm(channel, confirm) => publisher.handle_confirm(channel, confirm),
            Event::Content(returned) => {
                delay::id_of(returned.properties()).inspect(|id| publisher.handle_return(returned.method.channel, *id));
            }
            Event::ChannelClosed(channel, closed) => publisher.handle_channel_close(channel, &closed),
            Event::Method(_) => {}
        }
    }

    /// Claims what is due, and says how long it is until more will be.
    async fn claim(&mut self) -> Result<Duration, TaskError> {
        self.dispatcher.stalls.paused = self.schedule.paused();
        for (siding, oldest_due) in self.schedule.take_found_sidings() {
            self.dispatcher.stalls.add(&siding, oldest_due, Instant::now());
        }
        for (round, size) in self.dispatcher.stalls.due_rounds(Instant::now(), self.free_retry_lines()) {
            // A round leaves half of the room to the others, and half of the pace to messages that are on time.
            let room = self.room(Window::Retries);
            let budget = Budget { messages: size.min(room.messages.div_ceil(2)), bytes: room.bytes.div_ceil(2) };
            if budget.is_spent() {
                break;
            }
            // The siding must have all that was sent to it before it is found empty.
            self.settle();
            let (messages, emptied) = self.schedule.claim_waiting(&round, budget).await?;
            self.dispatcher.stalls.begin_round(&round, messages.first().map(Message::due), emptied, Instant::now());
            self.dispatch(messages.into_iter().map(|message| Item::new(message, Some(round.clone()))));
        }
        let (now, room) = (self.context.clock.now().floor(), self.room(Window::OnTime));
        if !room.is_spent() && self.schedule.next_due().is_some_and(|due| due <= now) {
            let messages = self.schedule.claim_due(now, room).await?;
            self.dispatch(messages.into_iter().map(|message| Item::new(message, None)));
        }
        Ok(self.pause())
    }

    fn free_retry_lines(&self) -> usize {
        MAX_RETRY_LINES.saturating_sub(self.dispatcher.publisher.retry_lines)
    }

    fn unpaced_room(&self, window: Window) -> Budget {
        self.dispatcher.room(window, |total| self.member.share_of(total))
    }

    fn room(&self, window: Window) -> Budget {
        let room = self.unpaced_room(window);
        Budget { messages: room.messages.min(self.settings.pace.allowance(Instant::now()).unwrap_or(0)), ..room }
    }

    fn dispatch(&mut self, items: impl Iterator<Item = Item>) {
        let now = Instant::now();
        let leaving = items.map(|item| usize::from(self.dispatcher.dispatch(item, now))).sum();
        self.settings.pace.spend(leaving, now);
    }

    fn pause(&self) -> Duration {
        let ((now, instant), has_room) = (self.now(), |window| !self.unpaced_room(window).is_spent());
        let next_due = self.schedule.next_due().filter(|_| has_room(Window::OnTime)).map(|due| now.until(due));
        let may_retry = has_room(Window::Retries) && self.free_retry_lines() > 0;
        let next_retry = self.dispatcher.stalls.next_retry().filter(|_| may_retry).map(|at| at - instant);
        let next_turn = self.settings.pace.allowance(instant).err().map_or(Duration::ZERO, |at| at - instant);
        next_due.into_iter().chain(next_retry).min().unwrap_or(LONGEST_SLEEP).max(next_turn).min(LONGEST_SLEEP)
    }

    fn settle(&mut self) {
        self.member.set_busy(self.dispatcher.is_busy());
        if !self.dispatcher.fates.is_empty() {
            self.schedule.settle(std::mem::take(&mut self.dispatcher.fates));
        }
    }

    fn report(&self) {
        let oldest = self.dispatcher.oldest_due().into_iter().chain(self.schedule.next_due()).min();
        let overdue = oldest.map_or(0.0, |due| self.context.clock.now().since(due).as_secs_f64());
        self.context.metrics.oldest_overdue.with_label_values(&[&self.entrance.topology.vhost]).set(overdue);
    }
}

/// tokio's timer rounds up to its next millisecond, even from zero.
async fn sleep(pause: Duration) {
    if pause.is_zero() { tokio::task::yield_now().await } else { tokio::time::sleep(pause).await }
}
