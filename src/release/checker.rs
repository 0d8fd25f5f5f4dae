//! The gate's check: lets earlier cancels through the queues, and then seals the keyed messages that are left.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::Instant;

use crate::clock::{Clock, Millis};
use crate::intake::Entrance;
use crate::message::Message;
use crate::store::Schedule;

/// How long keyed messages may wait for a barrier before they make room for others.
const PATIENCE: Duration = Duration::from_secs(2);
/// A barrier outlives the check that began it: behind a long queue, it is what lets a later try pass.
const MAX_BARRIERS: usize = 64;
const MAX_SCOPES: usize = 4096;

/// What a key belongs to: whether that is an adopted queue, and its name.
type Scope = (bool, String);
/// When a barrier began, by the wall clock and by one that cannot be stepped.
type Began = (Millis, Instant);
/// What a barrier covered, unless it failed.
type Passed = Option<(Vec<Scope>, Began)>;
/// For each message: whether it is to go, or `None` if that cannot be said yet.
pub type Verdicts = Vec<Option<bool>>;

enum Stage {
    Idle,
    Waiting { keyed: Vec<Message>, until: Instant },
    Sealing(BoxFuture<'static, Verdicts>),
}

pub struct Checker<'a> {
    entrance: &'a Entrance,
    schedule: Arc<dyn Schedule>,
    clock: &'a Clock,
    barriers: FuturesUnordered<BoxFuture<'a, Passed>>,
    /// The latest barrier that has passed.
    passed: HashMap<Scope, Began>,
    stage: Stage,
}

fn scope(message: &Message) -> Scope {
    let fields = message.fields();
    (fields.queue.is_some(), fields.queue.unwrap_or(fields.exchange).into())
}

impl<'a> Checker<'a> {
    pub fn new(entrance: &'a Entrance, schedule: Arc<dyn Schedule>, clock: &'a Clock) -> Self {
        Self {
            entrance,
            schedule,
            clock,
            barriers: FuturesUnordered::new(),
            passed: HashMap::new(),
            stage: Stage::Idle,
        }
    }

    /// Whether every operation confirmed before the message's due time is known to be in the store.
    fn is_clear(&self, message: &Message) -> bool {
        self.passed.get(&scope(message)).is_some_and(|(wall, steady)| {
            let by_todays_clock = self.clock.now().ceil().saturating_sub(steady.elapsed().as_millis() as Millis);
            message.due() <= by_todays_clock.min(*wall)
        })
    }

    pub fn begin(&mut self, keyed: Vec<Message>) {
        // One message stands for each scope.
        let unclear: HashMap<_, _> =
            keyed.iter().filter(|one| !self.is_clear(one)).map(|one| (scope(one), one.clone())).collect();
        if !unclear.is_empty() && self.barriers.len() < MAX_BARRIERS {
            let (entrance, began) = (self.entrance, (self.clock.now().floor(), Instant::now()));
            let (scopes, samples): (Vec<_>, Vec<_>) = unclear.into_iter().unzip();
            self.barriers.push(async move { entrance.barrier(&samples).await.ok().map(|()| (scopes, began)) }.boxed());
        }
        self.stage = Stage::Waiting { keyed, until: Instant::now() + PATIENCE };
    }

    /// The end of the check that was begun, if one was. Cancel safe.
    pub async fn verdicts(&mut self) -> Verdicts {
        loop {
            if let Stage::Waiting { keyed, until } = &self.stage {
                let clear: Vec<_> = keyed.iter().map(|message| self.is_clear(message)).collect();
                if !clear.contains(&false) || self.barriers.is_empty() || Instant::now() >= *until {
                    self.stage = Stage::Sealing(seal(self.schedule.clone(), keyed.clone(), clear).boxed());
                }
            }
            let (sealing, deadline) = match &mut self.stage {
                Stage::Idle => (None, None),
                Stage::Waiting { until, .. } => (None, Some(tokio::time::sleep_until(*until))),
                Stage::Sealing(sealing) => (Some(sealing), None),
            };
            tokio::select! {
                Some(verdicts) = OptionFuture::from(sealing) => {
                    self.stage = Stage::Idle;
                    return verdicts;
                }
                Some(passed) = self.barriers.next() => self.record(passed),
                Some(()) = OptionFuture::from(deadline) => {}
                else => std::future::pending().await,
            }
        }
    }

    fn record(&mut self, passed: Passed) {
        let Some((scopes, began)) = passed else { return };
        if self.passed.len() >= MAX_SCOPES {
            self.passed.clear();
        }
        for scope in scopes {
            let latest = self.passed.entry(scope).or_insert(began);
            *latest = std::cmp::max_by_key(*latest, began, |(_, steady)| *steady);
        }
    }
}

async fn seal(schedule: Arc<dyn Schedule>, mut keyed: Vec<Message>, clear: Vec<bool>) -> Verdicts {
    let mut is_clear = clear.iter();
    keyed.retain(|_| is_clear.next() == Some(&true));
    let sealing =
        OptionFuture::from((!keyed.is_empty()).then(|| tokio::time::timeout(PATIENCE, schedule.seal(&keyed))));
    let mut sealed = sealing.await.and_then(|sealed| sealed.ok()?.ok()).into_iter().flatten();
    clear.into_iter().map(|is_clear| is_clear.then(|| sealed.next()).flatten()).collect()
}
