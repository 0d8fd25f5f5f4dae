//! Intake: commits the waiting writes together, in order, and keeps trying for as long as their callers wait.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, try_join};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use super::connection::Connection;
use super::database::{Change, Database, RETRY_PAUSE, Term};
use super::outlook::Outlooks;
use super::rows::{self, KeyHolder, NewRow, Tally};
use crate::message::{Action, Id, Operation};
use crate::status::Metrics;
use crate::store::{Budget, Result, StoreError};

pub const QUEUE: usize = 256;
/// A write stays queued after its caller has gone, and with it the caller's own limit. A larger one takes all of this.
pub const QUEUE_BYTES: usize = 16 << 20;
const GROUP: Budget = Budget { messages: 8192, bytes: 2 << 20 };
const SLOW_COMMIT: Duration = Duration::from_secs(5);

/// How long a commit may take before the store counts as blocked.
///
/// Intake then hands its deliveries back to the broker, and takes them in again later. So this must grow to exceed
/// what commits really take, or none would ever be acknowledged. A database that is gone is noticed by the lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Patience(Duration);

impl Patience {
    const LEAST: Self = Self(Duration::from_secs(15));
    /// Well within the 30 minutes for which the broker waits for an acknowledgement.
    const MOST: Self = Self(Duration::from_secs(600));

    fn after(self, commit: Duration) -> Self {
        Self((2 * commit).max(self.0 / 2).clamp(Self::LEAST.0, Self::MOST.0))
    }
}

pub struct Write {
    pub operations: Vec<Operation>,
    /// [`Database::lapses`] when the write was asked for.
    pub lapses: u64,
    pub done: oneshot::Sender<Result<()>>,
}

impl Write {
    fn has_keys(&self) -> bool {
        self.operations.iter().any(|operation| operation.message.has_key())
    }
}

pub async fn run(
    database: Arc<Database>,
    outlooks: Arc<Outlooks>,
    mut queue: mpsc::Receiver<(Write, OwnedSemaphorePermit)>,
) {
    let mut patience = Patience::LEAST;
    while let Some(first) = queue.recv().await {
        let mut group = Group { database: &database, writes: Vec::new(), is_retry: false };
        let (mut budget, mut next) = (GROUP, Some(first));
        while let Some((write, _room)) = next {
            write.operations.iter().for_each(|operation| budget.spend(operation.message.size()));
            group.writes.push(write);
            next = if budget.is_spent() { None } else { queue.try_recv().ok() };
        }
        let plan = group.commit(&mut patience).await;
        outlooks.expect(&plan.added);
        plan.count(&database.metrics);
        group.writes.into_iter().for_each(|write| _ = write.done.send(Ok(())));
    }
}

struct Group<'a> {
    database: &'a Database,
    writes: Vec<Write>,
    is_retry: bool,
}

impl Group<'_> {
    async fn commit(&mut self, patience: &mut Patience) -> Plan {
        let (database, mut failures) = (self.database, 0);
        let block = |why: String| {
            if database.blocked.borrow().is_none() {
                tracing::warn!(why, "the store takes no messages for now");
            }
            database.report(|troubles| troubles.writing = Some(why));
        };
        loop {
            let (began, mut commit) = (Instant::now(), pin!(database.commit(&database.durable, self)));
            let committed = match tokio::time::timeout(patience.0, &mut commit).await {
                Ok(committed) => committed,
                Err(_) => {
                    block("a commit in PostgreSQL does not finish; check its disk and its synchronous standbys".into());
                    commit.await
                }
            };
            match committed {
                Ok(plan) => {
                    let took = began.elapsed();
                    if took > SLOW_COMMIT {
                        tracing::warn!(seconds = took.as_secs(), "a commit in PostgreSQL was slow, and so is intake");
                    }
                    *patience = patience.after(took);
                    database.metrics.commit_seconds.observe(took.as_secs_f64());
                    database.report(|troubles| troubles.writing = None);
                    return plan;
                }
                // The first may be no more than an idle connection that was closed.
                Err(error) if failures > 0 => block(error.to_string()),
                Err(_) => {}
            }
            failures += 1;
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// The broker gives what a sidecar has not acknowledged to another, which may since have stored it and then a
    /// cancel. So a keyed write from before a lapse is refused; the broker still has it if it is wanted.
    async fn refuse_stale_keys(&mut self, connection: &Connection, term: &Term) -> Result<()> {
        let is_leased = connection.execute("SELECT FROM leases WHERE id = $1", &[&term.lease]).await? > 0;
        let lapses = self.database.lapses.load(Ordering::Relaxed);
        for stale in self.writes.extract_if(.., |write| (!is_leased || write.lapses != lapses) && write.has_keys()) {
            let _ = stale.done.send(Err(StoreError::Lapsed));
        }
        Ok(())
    }

    fn operations(&self) -> impl Iterator<Item = &Operation> {
        self.writes.iter().flat_map(|write| &write.operations)
    }
}

impl Change for Group<'_> {
    type Answer = Plan;

    fn apply<'a>(&'a mut self, connection: &'a Connection, term: &'a Term) -> BoxFuture<'a, Result<Plan>> {
        async move {
            let has_keys = self.writes.iter().any(Write::has_keys);
            let mut holders = HashMap::new();
            if has_keys {
                // The lock's holder may be in a slow commit of its own.
                try_join(connection.script("SET LOCAL lock_timeout = '10min'"), rows::lock_keys(connection)).await?;
                self.refuse_stale_keys(connection, term).await?;
                let keys: Vec<_> = self.operations().filter_map(|each| rows::key(&each.message.fields())).collect();
                holders = rows::key_holders(connection, &keys).await?;
            }
            // Whoever has given up leaves the messages with the broker or the publisher.
            self.writes.retain(|write| !write.done.is_closed());
            let mut plan = Plan::new(self.operations(), holders);
            rows::delete(connection, &plan.removed).await?;
            // Only what came round by the ingress queue, and so has a key, is expected to come twice.
            plan.inserted = if std::mem::replace(&mut self.is_retry, true) || has_keys {
                rows::insert_missing(connection, &plan.added).await?
            } else {
                rows::insert(connection, &plan.added).await?
            };
            Ok(plan)
        }
        .boxed()
    }
}

/// What a run of operations comes to.
#[derive(Default)]
pub struct Plan {
    removed: Vec<Id>,
    added: Vec<NewRow>,
    inserted: Vec<Tally>,
    /// By vhost and exchange.
    outcomes: BTreeMap<(String, String), KeyOutcomes>,
}

#[derive(Default)]
struct KeyOutcomes {
    /// Accepted, but gone before the commit.
    passing: u64,
    cancelled: u64,
    dropped: u64,
}

impl Plan {
    fn new<'a>(operations: impl Iterator<Item = &'a Operation>, mut stored: HashMap<Vec<u8>, KeyHolder>) -> Self {
        let (mut plan, mut keyed) = (Self::default(), HashMap::<Vec<u8>, NewRow>::new());
        for Operation { action, message } in operations {
            let row = NewRow::from(message.clone());
            let Some(key) = row.key.clone() else {
                plan.added.extend((*action != Action::Cancel).then_some(row));
                continue;
            };
            let fields = message.fields();
            let is_pending = stored.get(&key).is_some_and(|holder| !holder.is_parked)
                || keyed.get(&key).is_some_and(|earlier| !earlier.message.is_parked());
            if *action == Action::Keep && is_pending {
                let outcomes = plan.outcomes(fields.vhost, fields.exchange);
                outcomes.passing += 1;
                outcomes.dropped += 1;
                continue;
            }
            if let Some(holder) = stored.remove(&key) {
                plan.removed.push(holder.id);
                plan.outcomes(fields.vhost, &holder.exchange).cancelled += 1;
            } else if let Some(earlier) = keyed.remove(&key) {
                let outcomes = plan.outcomes(fields.vhost, earlier.message.fields().exchange);
                outcomes.passing += 1;
                outcomes.cancelled += 1;
            }
            if *action != Action::Cancel {
                keyed.insert(key, row);
            }
        }
        plan.added.extend(keyed.into_values());
        plan
    }

    fn outcomes(&mut self, vhost: &str, exchange: &str) -> &mut KeyOutcomes {
        self.outcomes.entry((vhost.into(), exchange.into())).or_default()
    }

    fn count(&self, metrics: &Metrics) {
        for Tally { vhost, exchange, count } in &self.inserted {
            metrics.exchange(vhost, exchange).accepted.inc_by(*count);
        }
        for ((vhost, exchange), outcomes) in &self.outcomes {
            let series = metrics.exchange(vhost, exchange);
            series.accepted.inc_by(outcomes.passing);
            series.cancelled.inc_by(outcomes.cancelled);
            series.dropped.inc_by(outcomes.dropped);
        }
    }
}

/// Adds the rows whose id and key are both new.
pub struct Import(pub Vec<NewRow>);

impl Change for Import {
    type Answer = Vec<Tally>;

    fn apply<'a>(&'a mut self, connection: &'a Connection, _: &'a Term) -> BoxFuture<'a, Result<Vec<Tally>>> {
        async move {
            if self.0.iter().any(|row| row.key.is_some()) {
                rows::lock_keys(connection).await?;
            }
            rows::insert_missing(connection, &self.0).await
        }
        .boxed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patience_outgrows_slow_commits_and_shrinks_after_quick_ones() {
        let mut patience = Patience::LEAST;
        let seconds = [40, 0, 0, 0, 3600].map(|commit| {
            patience = patience.after(Duration::from_secs(commit));
            patience.0.as_secs()
        });
        assert_eq!(seconds, [80, 40, 20, 15, 600]);
    }
}
