//! The gate's check: lets earlier cancels through the queues, and then seals the keyed messages that are left.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::clock::Millis;
use crate::context::Context;
use crate::intake::{Entrance, Source};
use crate::message::Message;
use crate::store::Schedule;
use crate::topology::Ownership;

/// How long a barrier is waited for. It runs on after that: behind a long queue, it lets a later try pass.
const PATIENCE: Duration = Duration::from_secs(2);

/// When a barrier began, by the wall clock and by one that cannot be stepped.
type Began = (Millis, Instant);
/// For each message: whether it is to go, or `None` if that cannot be said yet.
pub type Verdicts = Vec<Option<bool>>;

enum Stage {
    Idle,
    Waiting { keyed: Vec<Message>, tried: HashSet<Source>, until: Option<Instant> },
    Sealing(BoxFuture<'static, Verdicts>),
}

pub struct Checker<'a> {
    context: &'a Context,
    entrance: &'a Entrance,
    schedule: Arc<dyn Schedule>,
    /// At most one for each source, which ends with whether it has passed.
    barriers: FuturesUnordered<BoxFuture<'a, (Source, bool)>>,
    running: HashMap<Source, Began>,
    passed: HashMap<Source, Began>,
    stage: Stage,
}

impl<'a> Checker<'a> {
    pub fn new(context: &'a Context, entrance: &'a Entrance, schedule: Arc<dyn Schedule>) -> Self {
        let (barriers, running, passed) = Default::default();
        Self { context, entrance, schedule, barriers, running, passed, stage: Stage::Idle }
    }

    pub fn begin(&mut self, keyed: Vec<Message>) {
        // During a handover no new barrier passes, which keeps the old owner from releasing what it has handed over.
        if !Ownership::new(self.context, &self.entrance.topology).role().takes_from_queues() {
            self.passed.clear();
        }
        self.stage = Stage::Waiting { keyed, tried: HashSet::new(), until: None };
        self.advance();
    }

    /// The end of the check that was begun, if one was. Cancel safe.
    pub async fn verdicts(&mut self) -> Verdicts {
        loop {
            let (sealing, deadline) = match &mut self.stage {
                Stage::Idle => (None, None),
                Stage::Waiting { until, .. } => (None, until.map(tokio::time::sleep_until)),
                Stage::Sealing(sealing) => (Some(sealing), None),
            };
            tokio::select! {
                Some(verdicts) = OptionFuture::from(sealing) => {
                    self.stage = Stage::Idle;
                    return verdicts;
                }
                Some((source, has_passed)) = self.barriers.next() => {
                    let began = self.running.remove(&source).filter(|_| has_passed);
                    self.passed.extend(began.map(|began| (source, began)));
                }
                Some(()) = OptionFuture::from(deadline) => {}
                else => std::future::pending().await,
            }
            self.advance();
        }
    }

    /// Starts the barriers that the waiting messages lack, or seals if there is none left to wait for.
    fn advance(&mut self) {
        let Stage::Waiting { keyed, tried, until } = &mut self.stage else { return };
        let (now, instant, entrance) = (self.context.clock.now(), Instant::now(), self.entrance);
        let is_read_up_to = |source: &Source, due: Millis| {
            self.passed.get(source).is_some_and(|&(wall, steady)| {
                due <= wall.min(now.ceil().saturating_sub((instant - steady).as_millis() as Millis))
            })
        };
        let lacking = |message: &Message| {
            // A message that was taken in again, after a lost acknowledgement, has its cancel behind it again.
            let due = message.due().max(message.id().arrival());
            entrance.sources(&message.fields()).filter(move |source| !is_read_up_to(source, due))
        };
        *until = None;
        for source in keyed.iter().flat_map(lacking).collect::<HashSet<_>>() {
            if !self.running.contains_key(&source) && tried.insert(source.clone()) {
                self.running.insert(source.clone(), (now.floor(), instant));
                let source = source.clone();
                self.barriers.push(Box::pin(async move {
                    let has_passed = entrance.barrier(&source).await.is_ok();
                    (source, has_passed)
                }));
            }
            *until = self.running.get(&source).map(|(_, began)| *began + PATIENCE).max(*until);
        }
        if until.is_none_or(|until| until <= instant) {
            let clear = keyed.iter().map(|message| lacking(message).next().is_none()).collect();
            let blocked = self.context.store.blocked();
            self.stage = Stage::Sealing(seal(self.schedule.clone(), blocked, std::mem::take(keyed), clear).boxed());
        }
    }
}

/// A store that is only slow is waited for, or no keyed message would ever pass.
async fn seal(
    schedule: Arc<dyn Schedule>,
    mut blocked: watch::Receiver<Option<String>>,
    mut keyed: Vec<Message>,
    clear: Vec<bool>,
) -> Verdicts {
    let mut is_clear = clear.iter();
    keyed.retain(|_| is_clear.next() == Some(&true));
    let is_hopeless = async {
        tokio::time::sleep(PATIENCE).await;
        drop(blocked.wait_for(Option::is_some).await);
    };
    let sealed = if keyed.is_empty() {
        None
    } else {
        tokio::select! {
            sealed = schedule.seal(&keyed) => sealed.ok(),
            () = is_hopeless => None,
        }
    };
    let mut sealed = sealed.into_iter().flatten();
    clear.into_iter().map(|is_clear| is_clear.then(|| sealed.next()).flatten()).collect()
}
