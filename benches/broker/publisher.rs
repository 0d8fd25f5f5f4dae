//! Publishes a load, in batches, from one or many connections.

use std::cell::RefCell;
use std::ops::Range;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use holdover::amqp::{Broker, Link};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio::time::{timeout, timeout_at};

use crate::Result;
use crate::client::{self, CHANNEL, Confirmed, PATIENCE};
use crate::keys::Keys;
use crate::ledger::{Ledger, Stamp, now_micros};
use crate::load::{Amount, Load};
use crate::template::{Action, Message, Template};
use crate::topology::Topology;

/// Bytes per write. More would save little, and age the stamps while they wait.
const BATCH: usize = 128 << 10;
/// How soon a publisher that is too far ahead of the consumer looks again.
const LEAD_POLL: Duration = Duration::from_millis(10);

/// A topology, and the server through which it is reached.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub server: &'a Broker,
    pub topology: &'a Topology,
}

impl Target<'_> {
    pub async fn connect(self) -> Result<Link> {
        client::connect(self.server, &self.topology.vhost).await
    }
}

/// Shares the publishers among the targets. Returns the time from the first publish until all were confirmed, or
/// without confirms, read.
pub async fn publish(targets: &[Target<'_>], load: &Load, ledger: &Ledger) -> Result<Range<Instant>> {
    let load = &Load { publishers: load.publishers.max(targets.len() as u32), ..*load };
    let templates: Vec<_> =
        targets.iter().map(|target| RefCell::new(Template::new(target.topology.way, load))).collect();
    let mut seats = Vec::new();
    for (&target, template) in targets.iter().zip(&templates).cycle().take(load.publishers as usize) {
        seats.push((target.connect().await?, target, template));
    }
    let start = Instant::now();
    let publishers = seats.into_iter().zip(0..).map(|((link, target, template), index)| {
        let (session, keys, random) = (Session::new(link, load), Keys::new(load), SmallRng::from_rng(&mut rand::rng()));
        Publisher { session, index, target, load, ledger, template, start, sent: 0, keys, random }.run()
    });
    let links = try_join_all(publishers).await?;
    let end = Instant::now();
    client::close_all(links).await;
    Ok(start..end)
}

/// What a publisher does next.
enum Step {
    Send,
    AwaitConfirm,
    WaitUntil(Instant),
    Reconnect,
    Finish,
}

/// One connection of a publisher.
struct Session {
    link: Link,
    opened: Instant,
    /// Publishes that get a confirm.
    numbered: u64,
    confirmed: Confirmed,
}

impl Session {
    fn new(mut link: Link, load: &Load) -> Self {
        if load.in_flight.is_some() {
            client::select_confirms(&mut link);
        }
        Self { link, opened: Instant::now(), numbered: 0, confirmed: Confirmed::default() }
    }
}

struct Publisher<'a> {
    session: Session,
    index: u64,
    target: Target<'a>,
    load: &'a Load,
    ledger: &'a Ledger,
    template: &'a RefCell<Template>,
    start: Instant,
    sent: u64,
    keys: Keys,
    random: SmallRng,
}

impl Publisher<'_> {
    async fn run(mut self) -> Result<Link> {
        let stalled = |what| format!("{what} for {PATIENCE:?}; the broker may have raised an alarm");
        loop {
            let (step, link) = (self.next_step(), &mut self.session.link);
            let event = match step {
                Step::Send if link.outbox().bytes.len() < BATCH => {
                    self.send().await?;
                    self.session.link.try_next()?
                }
                Step::Send => {
                    timeout(PATIENCE, client::flush(link)).await.map_err(|_| stalled("nothing was read"))??
                }
                Step::AwaitConfirm => {
                    Some(timeout(PATIENCE, link.next()).await.map_err(|_| stalled("nothing was confirmed"))??)
                }
                Step::WaitUntil(time) => timeout_at(time.into(), link.next()).await.ok().transpose()?,
                Step::Reconnect | Step::Finish => {
                    if self.load.in_flight.is_none() {
                        let closed = timeout(PATIENCE, link.close_channel(CHANNEL)).await;
                        closed.map_err(|_| stalled("the channel did not close"))??;
                    }
                    if matches!(step, Step::Finish) {
                        return Ok(self.session.link);
                    }
                    self.session.link.close().await;
                    self.session = Session::new(self.target.connect().await?, self.load);
                    None
                }
            };
            self.session.confirmed.handle_events(event, &mut self.session.link)?;
        }
    }

    fn next_step(&self) -> Step {
        let (load, now) = (self.load, Instant::now());
        let publishers = u64::from(load.publishers);
        let unconfirmed = self.session.numbered - self.session.confirmed.count();
        let is_done = match load.amount {
            Amount::Messages(messages) => self.ledger.sent() >= messages,
            Amount::Time(time) => now >= self.start + time,
        };
        if is_done {
            return if unconfirmed == 0 { Step::Finish } else { Step::AwaitConfirm };
        }
        if load.reconnect_after.is_some_and(|time| now >= self.session.opened + time) {
            return if unconfirmed == 0 { Step::Reconnect } else { Step::AwaitConfirm };
        }
        if load.in_flight.is_some_and(|limit| unconfirmed >= (limit / publishers).max(1)) {
            return Step::AwaitConfirm;
        }
        if load.lead.is_some_and(|lead| self.ledger.outstanding() >= lead) {
            return Step::WaitUntil(now + LEAD_POLL);
        }
        // The publishers take turns on one fixed schedule, so a stall is made up for afterwards.
        let turn = (self.sent * publishers + self.index) as f64;
        match load.rate.map(|rate| self.start + Duration::from_secs_f64(turn / f64::from(rate))) {
            Some(time) if time > now => Step::WaitUntil(time),
            _ => Step::Send,
        }
    }

    async fn send(&mut self) -> Result {
        let (load, topology) = (self.load, self.target.topology);
        let is_key_churn = self.random.random_ratio(load.key_churn_percent, 100);
        // A key belongs to one exchange.
        let exchange = if is_key_churn { 0 } else { (self.ledger.sent() % u64::from(load.exchanges)) as usize };
        if load.redeclare {
            topology.declare_exchange(&mut self.session.link, exchange).await?;
        }
        let delay = if topology.way.delays() { load.draw_delay(&mut self.random) } else { 0 };
        let message =
            if is_key_churn { self.keys.next(delay, self.ledger, &mut self.random) } else { self.next(delay) };
        self.template.borrow_mut().write(self.session.link.outbox(), &topology.entrances[exchange], message);
        self.sent += 1;
        self.session.numbered += u64::from(load.in_flight.is_some());
        Ok(())
    }

    fn next(&mut self, delay: u64) -> Message {
        let now = now_micros();
        let due = self.load.origin.map_or(now, |origin| origin * 1000) + delay * 1000;
        let is_for_broken_queue = self.random.random_ratio(self.load.broken_percent, 100);
        let stamp = if is_for_broken_queue { Stamp::unowed(due) } else { self.ledger.issue(due) };
        let action = if self.load.keyed { Action::Replace(stamp.serial) } else { Action::Unkeyed };
        Message { stamp, delay_millis: due.saturating_sub(now).div_ceil(1000), action, is_for_broken_queue }
    }
}
