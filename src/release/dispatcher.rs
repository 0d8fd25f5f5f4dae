//! Decides where each claimed message goes next, until it has a fate.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::gate::Gate;
use super::publisher::{Outcome, Publisher};
use super::stalls::{LONGEST_BACKOFF, Stalls};
use super::{Item, Window};
use crate::clock::{Millis, Now};
use crate::message::{Message, ParkReason};
use crate::status::{ExchangeSeries, Metrics};
use crate::store::{Budget, Fate};

/// How much may be claimed and without a fate, shared among the busy vhosts. A crash repeats at most this much of each.
const ON_TIME_WINDOW: Budget = Budget { messages: 2048, bytes: 4 << 20 };
const RETRY_WINDOW: Budget = Budget { messages: 1024, bytes: 2 << 20 };
const GRACE_BACKOFF: Duration = Duration::from_millis(500);

pub struct Dispatcher {
    vhost: String,
    metrics: Arc<Metrics>,
    last_series: Option<(String, Arc<ExchangeSeries>)>,
    pub stalls: Stalls,
    pub gate: Gate,
    pub publisher: Publisher,
    /// Sent on a connection that was lost. They may have arrived, so they stay claimed and cannot be cancelled.
    in_doubt: Vec<Item>,
    grace_ends: Option<Instant>,
    /// When a parking was last logged.
    logged_at: Option<Instant>,
    pub fates: Vec<(Message, Fate)>,
}

impl Dispatcher {
    pub fn new(vhost: &str, metrics: Arc<Metrics>) -> Self {
        Self {
            vhost: vhost.into(),
            metrics,
            last_series: None,
            stalls: Stalls::default(),
            gate: Gate::default(),
            publisher: Publisher::default(),
            in_doubt: Vec::new(),
            grace_ends: None,
            logged_at: None,
            fates: Vec::new(),
        }
    }

    pub fn handle_connect(&mut self, channel_max: u16, grace: Duration, now: Instant) {
        self.publisher = Publisher::new(channel_max);
        self.grace_ends = now.checked_add(grace);
        for item in std::mem::take(&mut self.in_doubt) {
            self.dispatch(item, now);
        }
    }

    pub fn handle_disconnect(&mut self, now: (Now, Instant)) {
        self.resolve(now);
        let (sent, unsent) = std::mem::take(&mut self.publisher).into_items();
        self.in_doubt.extend(sent);
        let unsent = unsent.into_iter().chain(std::mem::take(&mut self.gate).into_items());
        self.fates.extend(unsent.map(|item| (item.message, Fate::Unsent)));
    }

    pub fn room(&self, window: Window, share_of: impl Fn(usize) -> usize) -> Budget {
        let Budget { messages, bytes } = match window {
            Window::OnTime => ON_TIME_WINDOW,
            Window::Retries => RETRY_WINDOW,
        };
        let share = Budget { messages: share_of(messages), bytes: share_of(bytes) };
        self.gate.load.leaves(window, self.publisher.load.leaves(window, share))
    }

    pub fn is_busy(&self) -> bool {
        !self.gate.load.is_empty() || !self.publisher.load.is_empty()
    }

    /// Returns whether the item is on its way out, as opposed to into a siding.
    pub fn dispatch(&mut self, item: Item, now: Instant) -> bool {
        if let Some(siding) = self.stalls.divert(&item, now) {
            self.fates.push((item.message, Fate::Waiting(siding)));
            return false;
        }
        if self.gate.stops(&item) {
            self.gate.push(item)
        } else {
            self.publisher.push(item)
        }
        true
    }

    /// Ends the gate's check: with whether each keyed message is still to go, or `None` if that is not known yet.
    pub fn handle_check(&mut self, verdicts: Vec<Option<bool>>, now: Instant) {
        let mut verdicts = verdicts.into_iter();
        for item in self.gate.end_check() {
            let goes = if item.message.has_key() { verdicts.next().flatten() } else { Some(true) };
            match goes {
                Some(true) => drop(self.dispatch(Item { cleared: true, ..item }, now)),
                Some(false) => {}
                None => self.retry(item, "a keyed message waits for the ingress queue", GRACE_BACKOFF, now),
            }
        }
    }

    /// Turns the publisher's outcomes into fates.
    pub fn resolve(&mut self, (now, instant): (Now, Instant)) {
        for (item, outcome) in self.publisher.take_outcomes() {
            match outcome {
                Outcome::Confirmed { sent } => {
                    self.stalls.succeed(&item);
                    self.series(&item.message).lateness.observe(sent.since(item.message.due()).as_secs_f64());
                    self.fates.push((item.message, Fate::Released));
                }
                Outcome::Failed(why) => self.retry(item, why, LONGEST_BACKOFF, instant),
                Outcome::Unroutable(why) if self.grace_ends.is_none_or(|end| instant < end) => {
                    self.retry(item, &why, GRACE_BACKOFF, instant);
                }
                Outcome::Unroutable(why) => self.park(item, ParkReason::Unroutable, why, (now, instant)),
                Outcome::Refused(why) => self.park(item, ParkReason::Refused, why, (now, instant)),
            }
        }
    }

    fn retry(&mut self, item: Item, why: &str, longest_backoff: Duration, now: Instant) {
        self.series(&item.message).retries.inc();
        let (siding, is_new) = self.stalls.fail(&item, longest_backoff, now);
        if is_new {
            self.log(&item.message, why, "a release failed, and will be tried again", now);
        }
        let behind = self.publisher.withdraw(&siding.exchange);
        self.fates.push((item.message, Fate::Waiting(siding)));
        for item in behind {
            self.dispatch(Item { cleared: true, ..item }, now);
        }
    }

    fn park(&mut self, item: Item, reason: ParkReason, detail: String, (now, instant): (Now, Instant)) {
        self.log(&item.message, &detail, "a message could not be released, and is parked", instant);
        self.fates.push((item.message, Fate::Parked { reason, at: now.floor(), detail }));
    }

    /// At most once a second; the metrics have the numbers.
    fn log(&mut self, message: &Message, why: &str, what: &str, now: Instant) {
        if self.logged_at.is_none_or(|at| now - at >= Duration::from_secs(1)) {
            self.logged_at = Some(now);
            let fields = message.fields();
            let routing_key = &*String::from_utf8_lossy(fields.routing_key);
            tracing::warn!(vhost = self.vhost, exchange = fields.exchange, routing_key, id = %fields.id, why, "{what}");
        }
    }

    fn series(&mut self, message: &Message) -> &ExchangeSeries {
        let exchange = message.fields().exchange;
        self.last_series.take_if(|(last, _)| last != exchange);
        &self.last_series.get_or_insert_with(|| (exchange.into(), self.metrics.exchange(&self.vhost, exchange))).1
    }

    pub fn oldest_due(&self) -> Option<Millis> {
        let in_doubt = self.in_doubt.first().map(|item| item.message.due());
        [self.stalls.oldest_due(), self.gate.oldest_due(), self.publisher.oldest_due(), in_doubt]
            .into_iter()
            .flatten()
            .min()
    }
}
