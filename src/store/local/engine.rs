//! The one thread that changes the store. It commits whatever has gathered during the last commit, with no wait.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use tokio::sync::{oneshot, watch};

use super::Settings;
use super::ledger::Ledger;
use super::schedule::Settlement;
use crate::status::Metrics;
use crate::store::{Result, StoreError};

/// How long changes that nobody waits for may stay uncommitted. A crash repeats the releases of this long.
const LAZY_COMMIT: Duration = Duration::from_millis(10);
/// How long jobs may keep coming before those done are committed.
const MAX_GROUP: Duration = Duration::from_millis(2);
const CHECKPOINT_POLL: Duration = Duration::from_millis(2);
/// How often the disk's free space is looked at, and a failed commit tried again.
const TICK: Duration = Duration::from_millis(250);
/// While the file cannot be written, release goes on until the overlay is this many times full.
const HALT_FULLNESS: usize = 3;
/// This fraction of the free disk floor is for keyed operations that were confirmed just before it was reached.
const RESERVE_FRACTION: u64 = 8;
const MIN_LOOKAHEAD: usize = 64 << 10;

/// Answers a job once it is durable.
type Answer = Box<dyn FnOnce() + Send>;
type Job = Box<dyn FnOnce(&mut Ledger) -> Option<Answer> + Send>;

enum Command {
    Run(Job),
    Settle(Settlement),
    Wake,
    Close(oneshot::Sender<Result<()>>),
}

/// A handle on the thread. Its queue is short: callers wait for their answers, and claims are limited.
#[derive(Clone)]
pub struct Engine {
    commands: Sender<Command>,
    pub blocked: watch::Receiver<Option<String>>,
    /// Whether it is blocked, and has no reserve to write to either.
    pub exhausted: watch::Receiver<bool>,
    /// Whether the overlay is full, and the one before it still being checkpointed.
    pub full: watch::Receiver<bool>,
    pub vhosts: watch::Receiver<BTreeSet<String>>,
}

impl Engine {
    pub fn start(ledger: Ledger, settings: Settings, metrics: Arc<Metrics>) -> Result<Self> {
        let (commands, queue) = mpsc::channel();
        let folder = settings.folder.clone();
        let mut worker = Worker {
            ledger,
            settings,
            metrics,
            answers: Vec::new(),
            settlements: VecDeque::new(),
            committed_at: Instant::now(),
            commit_failure: None,
            shortage: None,
            has_reserve: true,
            space_checked_at: None,
            blocked: watch::Sender::default(),
            exhausted: watch::Sender::default(),
            full: watch::Sender::default(),
            vhosts: watch::Sender::default(),
        };
        worker.tend();
        let engine = Self {
            commands,
            blocked: worker.blocked.subscribe(),
            exhausted: worker.exhausted.subscribe(),
            full: worker.full.subscribe(),
            vhosts: worker.vhosts.subscribe(),
        };
        let thread = std::thread::Builder::new().name("store".into()).spawn(move || worker.run(&queue));
        thread.map_err(|source| StoreError::File { path: folder, source })?;
        Ok(engine)
    }

    /// Runs a job, and answers at once.
    pub async fn read<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Ledger) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(job, false).await
    }

    /// Runs a job, and answers when it and everything before it is durable.
    pub async fn change<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Ledger) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(job, true).await
    }

    async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Ledger) -> Result<T> + Send + 'static,
        durable: bool,
    ) -> Result<T> {
        let (sender, answer) = oneshot::channel();
        let _ = self.commands.send(Command::Run(Box::new(move |ledger| {
            let outcome = job(ledger).inspect_err(|error| ledger.disk.note_failure(error));
            if durable && outcome.is_ok() {
                return Some(Box::new(move || drop(sender.send(outcome))));
            }
            let _ = sender.send(outcome);
            None
        })));
        answer.await.unwrap_or(Err(StoreError::Closed))
    }

    pub fn settle(&self, settlement: Settlement) {
        let _ = self.commands.send(Command::Settle(settlement));
    }

    pub fn wake(&self) {
        let _ = self.commands.send(Command::Wake);
    }

    pub async fn close(&self) -> Result<()> {
        let (sender, answer) = oneshot::channel();
        let _ = self.commands.send(Command::Close(sender));
        answer.await.unwrap_or(Err(StoreError::Closed))
    }
}

struct Worker {
    ledger: Ledger,
    settings: Settings,
    metrics: Arc<Metrics>,
    answers: Vec<Answer>,
    /// Those that a read error has held up.
    settlements: VecDeque<Settlement>,
    /// When a commit was last tried.
    committed_at: Instant,
    commit_failure: Option<String>,
    shortage: Option<String>,
    has_reserve: bool,
    space_checked_at: Option<Instant>,
    blocked: watch::Sender<Option<String>>,
    exhausted: watch::Sender<bool>,
    full: watch::Sender<bool>,
    vhosts: watch::Sender<BTreeSet<String>>,
}

impl Worker {
    /// Without a `Close`, ends as a crash would: what is uncommitted is gone.
    fn run(mut self, queue: &Receiver<Command>) {
        let mut pause = Duration::ZERO;
        loop {
            let first = match queue.recv_timeout(pause) {
                Err(RecvTimeoutError::Disconnected) => return,
                received => received.ok(),
            };
            let started = Instant::now();
            for command in first.into_iter().chain(queue.try_iter()) {
                match command {
                    Command::Run(job) => self.answers.extend(job(&mut self.ledger)),
                    Command::Settle(settlement) => {
                        self.settlements.push_back(settlement);
                        self.settle();
                    }
                    Command::Wake => {}
                    Command::Close(answer) => {
                        self.commit();
                        let _ = answer.send(self.ledger.disk.close());
                        return;
                    }
                }
                if started.elapsed() > MAX_GROUP {
                    break;
                }
            }
            let is_wanted = !self.answers.is_empty() || self.ledger.disk.fullness() > 0;
            let rest = match self.commit_failure {
                Some(_) => TICK,
                None if is_wanted => Duration::ZERO,
                None => LAZY_COMMIT,
            };
            if self.committed_at.elapsed() >= rest {
                self.commit();
            }
            pause = self.tend();
        }
    }

    fn settle(&mut self) {
        while let Some(settlement) = self.settlements.front_mut() {
            if let Err(error) = settlement.apply(&mut self.ledger) {
                return self.ledger.disk.note_failure(&error);
            }
            self.settlements.pop_front();
        }
    }

    fn commit(&mut self) {
        let Ledger { disk, catalog } = &mut self.ledger;
        catalog.save(disk);
        if disk.has_uncommitted() {
            self.committed_at = Instant::now();
            self.commit_failure = disk.commit().err().map(|error| error.to_string());
            self.metrics.commit_seconds.observe(self.committed_at.elapsed().as_secs_f64());
        }
        if self.commit_failure.is_none() {
            self.answers.drain(..).for_each(|answer| answer());
        }
    }

    /// Does the upkeep between groups of jobs, and says how long it can wait for the next.
    fn tend(&mut self) -> Duration {
        let is_checkpointing = self.ledger.disk.maintain();
        self.settle();
        self.refill();
        if self.space_checked_at.is_none_or(|at| at.elapsed() >= TICK) {
            self.check_space();
        }
        self.announce();
        if is_checkpointing {
            CHECKPOINT_POLL
        } else if self.ledger.disk.has_uncommitted() {
            LAZY_COMMIT
        } else {
            TICK
        }
    }

    fn refill(&mut self) {
        let Ledger { disk, catalog } = &mut self.ledger;
        let total = self.settings.sizes.lookahead;
        let capacity = (total / catalog.vhosts.len().max(1)).max(MIN_LOOKAHEAD.min(total));
        let halted = disk.fullness() >= HALT_FULLNESS && (disk.failure().is_some() || self.commit_failure.is_some());
        for vhost in catalog.vhosts.values_mut() {
            if let Err(error) = (super::ledger::Book { disk, vhost }).refill(capacity, halted) {
                disk.note_failure(&error);
            }
        }
    }

    fn check_space(&mut self) {
        self.space_checked_at = Some(Instant::now());
        let Ok((used, free)) = self.ledger.disk.space() else { return };
        self.metrics.store_bytes.set(used as i64);
        self.metrics.free_disk_bytes.set(free as i64);
        // The file rarely shrinks, but reuses its pages. Up to half of a bucket can be dead.
        let reusable = used.saturating_sub(2 * self.ledger.catalog.stored_bytes());
        let floor = self.settings.min_free_disk;
        self.has_reserve = free + reusable >= floor - floor / RESERVE_FRACTION;
        self.shortage = (free + reusable < floor).then(|| {
            format!("low on disk: less than {} is free; free some space, or lower --min-free-disk", ByteSize(floor))
        });
    }

    fn announce(&mut self) {
        let Ledger { disk, catalog } = &self.ledger;
        let failure = self.commit_failure.as_deref().or(disk.failure());
        let blocked = failure.or(self.shortage.as_deref());
        if self.blocked.borrow().as_deref() != blocked {
            match blocked {
                Some(reason) => tracing::error!(reason, "the store takes no messages; release goes on"),
                None => tracing::info!("the store takes messages again"),
            }
            self.metrics.store_blocked.set(blocked.is_some().into());
            self.blocked.send_replace(blocked.map(Into::into));
        }
        for (flag, value) in
            [(&self.exhausted, failure.is_some() || !self.has_reserve), (&self.full, disk.fullness() > 0)]
        {
            flag.send_if_modified(|flag| std::mem::replace(flag, value) != value);
        }
        if !self.vhosts.borrow().iter().eq(catalog.vhosts.keys()) {
            self.vhosts.send_replace(catalog.vhosts.keys().cloned().collect());
        }
    }
}
