//! Publishes a load, in batches, from one or many connections.

use std::cell::RefCell;
use std::ops::Range;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use holdover::amqp::Link;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio::time::{timeout, timeout_at};
use url::Url;

use crate::Result;
use crate::client::{self, CHANNEL, Confirmed, PATIENCE};
use crate::ledger::{Ledger, now_micros};
use crate::load::{Amount, Load};
use crate::template::Template;
use crate::topology::Topology;

/// Bytes per write. More would save little, and age the stamps while they wait.
const BATCH: usize = 128 << 10;
/// How soon a publisher that is too far ahead of the consumer looks again.
const LEAD_POLL: Duration = Duration::from_millis(10);

/// Returns the time from the first publish until all were confirmed, or without confirms, read.
pub async fn publish(url: &Url, topology: &Topology, load: &Load, ledger: &Ledger) -> Result<Range<Instant>> {
    let mut links = Vec::new();
    for _ in 0..load.publishers {
        links.push(client::connect(url).await?);
    }
    let template = RefCell::new(Template::new(topology.way, load));
    let (template, start) = (&template, Instant::now());
    let publishers = links.iter_mut().zip(0..).map(|(link, index)| {
        let (confirmed, random) = (Confirmed::default(), SmallRng::from_rng(&mut rand::rng()));
        Publisher { link, index, topology, load, ledger, template, start, sent: 0, confirmed, random }.run()
    });
    try_join_all(publishers).await?;
    let end = Instant::now();
    for link in links {
        link.close().await;
    }
    Ok(start..end)
}

/// What a publisher does next.
enum Step {
    Send,
    AwaitConfirm,
    WaitUntil(Instant),
    Finish,
}

struct Publisher<'a> {
    link: &'a mut Link,
    index: u64,
    topology: &'a Topology,
    load: &'a Load,
    ledger: &'a Ledger,
    template: &'a RefCell<Template>,
    start: Instant,
    sent: u64,
    confirmed: Confirmed,
    random: SmallRng,
}

impl Publisher<'_> {
    async fn run(mut self) -> Result {
        if self.load.in_flight.is_some() {
            client::select_confirms(self.link);
        }
        let stalled = |what| format!("{what} for {PATIENCE:?}; the broker may have raised an alarm");
        loop {
            let event = match self.next_step() {
                Step::Send if self.link.outbox().bytes.len() < BATCH => {
                    self.send().await?;
                    self.link.try_next()?
                }
                Step::Send => {
                    timeout(PATIENCE, client::flush(self.link)).await.map_err(|_| stalled("nothing was read"))??
                }
                Step::AwaitConfirm => {
                    Some(timeout(PATIENCE, self.link.next()).await.map_err(|_| stalled("nothing was confirmed"))??)
                }
                Step::WaitUntil(time) => timeout_at(time.into(), self.link.next()).await.ok().transpose()?,
                Step::Finish if self.load.in_flight.is_some() => return Ok(()),
                Step::Finish => {
                    let closed = timeout(PATIENCE, self.link.close_channel(CHANNEL)).await;
                    return Ok(closed.map_err(|_| stalled("the channel did not close"))??);
                }
            };
            self.confirmed.handle_events(event, self.link)?;
        }
    }

    fn next_step(&self) -> Step {
        let (load, now) = (self.load, Instant::now());
        let publishers = u64::from(load.publishers);
        let unconfirmed = if load.in_flight.is_some() { self.sent - self.confirmed.count() } else { 0 };
        let is_done = match load.amount {
            Amount::Messages(messages) => self.ledger.sent() >= messages,
            Amount::Time(time) => now >= self.start + time,
        };
        if is_done {
            return if unconfirmed == 0 { Step::Finish } else { Step::AwaitConfirm };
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
        let exchange = (self.ledger.sent() % u64::from(self.load.exchanges)) as usize;
        if self.load.redeclare {
            self.topology.declare_exchange(self.link, exchange).await?;
        }
        let now = now_micros();
        let mut delay = match self.load.delay {
            Some(range) if self.topology.way.delays() => self.random.random_range(range.shortest..=range.longest),
            _ => 0,
        };
        if let Some(origin) = self.load.origin {
            delay = (origin + delay).saturating_sub(now / 1000);
        }
        let stamp = self.ledger.issue(now + delay * 1000);
        self.template.borrow_mut().write(self.link.outbox(), &self.topology.entrances[exchange], stamp, delay);
        self.sent += 1;
        Ok(())
    }
}
