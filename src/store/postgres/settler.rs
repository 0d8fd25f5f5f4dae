//! Records the ends of claims in the background, in order.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, oneshot};

use super::connection::Connection;
use super::database::{Change, Database, RETRY_PAUSE, Term};
use super::outlook::Outlooks;
use super::rows::{self, NewRow, Tally};
use crate::message::{Id, Message};
use crate::store::{Fate, Result};

/// No more is claimed while this much is unsettled, which bounds the queue.
const MAX_UNSETTLED: usize = 8 << 20;
/// What each message counts for besides its size, so that the number of small ones is bounded too.
const OVERHEAD: usize = 1 << 10;
/// Lets releases gather, since a transaction costs as much as many rows.
const GATHER: Duration = Duration::from_millis(5);

const TAKE_OUT: &str = "DELETE FROM messages WHERE id = ANY ($1) AND holder + 0 = $2 RETURNING id, siding, in_doubt";

pub struct Settlement {
    pub message: Message,
    pub fate: Fate,
    pub lease: i64,
}

enum Job {
    Settle(Vec<Settlement>),
    Flush(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Settler {
    jobs: mpsc::UnboundedSender<Job>,
    unsettled: Arc<AtomicUsize>,
}

fn weight(settlements: &[Settlement]) -> usize {
    settlements.iter().map(|settlement| settlement.message.size() + OVERHEAD).sum()
}

impl Settler {
    /// Also returns the task that does the work.
    pub fn new(database: Arc<Database>, outlooks: Arc<Outlooks>) -> (Self, impl Future<Output = ()>) {
        let ((jobs, queue), unsettled) = (mpsc::unbounded_channel(), Arc::<AtomicUsize>::default());
        (Self { jobs, unsettled: unsettled.clone() }, run(database, outlooks, queue, unsettled))
    }

    pub fn settle(&self, settlements: Vec<Settlement>) {
        if !settlements.is_empty() {
            self.unsettled.fetch_add(weight(&settlements), Ordering::Relaxed);
            let _ = self.jobs.send(Job::Settle(settlements));
        }
    }

    pub fn has_room(&self) -> bool {
        self.unsettled.load(Ordering::Relaxed) < MAX_UNSETTLED
    }

    /// Waits until every earlier settlement is recorded.
    pub async fn flush(&self) {
        let (flushed, wait) = oneshot::channel();
        if self.unsettled.load(Ordering::Acquire) > 0 && self.jobs.send(Job::Flush(flushed)).is_ok() {
            let _ = wait.await;
        }
    }
}

async fn run(
    database: Arc<Database>,
    outlooks: Arc<Outlooks>,
    mut queue: mpsc::UnboundedReceiver<Job>,
    unsettled: Arc<AtomicUsize>,
) {
    let mut jobs = Vec::new();
    while queue.recv_many(&mut jobs, usize::MAX).await > 0 {
        let (mut batch, mut flushes) = (Batch(Vec::new()), Vec::new());
        for job in jobs.drain(..) {
            match job {
                Job::Settle(settlements) => batch.0.extend(settlements),
                Job::Flush(flushed) => flushes.push(flushed),
            }
        }
        if !batch.0.is_empty() {
            let (released, put_back) = commit(&database, &mut batch).await;
            for Tally { vhost, exchange, count } in released {
                database.metrics.exchange(&vhost, &exchange).released.inc_by(count);
            }
            outlooks.expect(&put_back);
        }
        if unsettled.fetch_sub(weight(&batch.0), Ordering::Release) >= MAX_UNSETTLED {
            outlooks.all().values().for_each(|outlook| outlook.changed.notify_one());
        }
        if flushes.is_empty() {
            tokio::time::sleep(GATHER).await;
        }
        flushes.into_iter().for_each(|flushed| _ = flushed.send(()));
    }
}

async fn commit(database: &Database, batch: &mut Batch) -> <Batch as Change>::Answer {
    let mut is_logged = false;
    loop {
        match database.commit(&database.quick, batch).await {
            Ok(answer) => return answer,
            Err(error) if database.current_term().is_ok() && !std::mem::replace(&mut is_logged, true) => {
                tracing::warn!(%error, "could not record releases; will keep trying");
            }
            Err(_) => {}
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

struct Batch(Vec<Settlement>);

impl Change for Batch {
    /// What was released, and what was put back.
    type Answer = (Vec<Tally>, Vec<NewRow>);

    fn apply<'a>(&'a mut self, connection: &'a Connection, _: &'a Term) -> BoxFuture<'a, Result<Self::Answer>> {
        async move {
            let (mut released, mut staying) = (Vec::new(), BTreeMap::<i64, BTreeMap<Id, &Settlement>>::new());
            for settlement in &self.0 {
                match settlement.fate {
                    // It has been delivered, whoever holds it by now.
                    Fate::Released => released.push(settlement.message.id()),
                    _ => _ = staying.entry(settlement.lease).or_default().insert(settlement.message.id(), settlement),
                }
            }
            if staying.values().flat_map(BTreeMap::values).any(|settlement| settlement.message.has_key()) {
                rows::lock_keys(connection).await?;
            }
            let mut put_back = Vec::new();
            for (lease, settlements) in staying {
                let ids: Vec<_> = settlements.keys().collect();
                for row in connection.query(TAKE_OUT, &[&ids, &lease]).await? {
                    let settlement = settlements[&row.try_get("id")?];
                    put_back.push(successor(settlement, row.try_get("siding")?, row.try_get("in_doubt")?));
                }
            }
            yield_taken_keys(connection, &mut put_back).await?;
            rows::insert(connection, &put_back).await?;
            Ok((rows::delete(connection, &released).await?, put_back))
        }
        .boxed()
    }
}

fn successor(Settlement { message, fate, .. }: &Settlement, old_siding: Option<Vec<u8>>, in_doubt: bool) -> NewRow {
    let (message, siding) = match fate {
        Fate::Parked { reason, at, detail } => (message.parked(*reason, *at, detail), None),
        Fate::Waiting(siding) => (message.clone(), Some(rows::encode_siding(siding))),
        Fate::Unsent | Fate::Released => (message.clone(), old_siding),
    };
    let row = NewRow::from(message);
    // The doubt holds off edits only until the next try. One that is parked or in a siding may wait without limit.
    let in_doubt = in_doubt && !row.message.is_parked() && siding.is_none();
    NewRow { key: row.key.filter(|_| !in_doubt), siding, in_doubt, message: row.message }
}

/// A sealed message has given up its key, and gets it back only if no newer one has taken it.
async fn yield_taken_keys(connection: &Connection, put_back: &mut [NewRow]) -> Result<()> {
    let keys: Vec<_> = put_back.iter().filter_map(|row| row.key.clone()).collect();
    if !keys.is_empty() {
        let mut taken: HashSet<_> = rows::key_holders(connection, &keys).await?.into_keys().collect();
        put_back.sort_by_key(|row| std::cmp::Reverse(row.message.id().arrival()));
        for row in put_back {
            row.key.take_if(|key| !taken.insert(key.clone()));
        }
    }
    Ok(())
}
