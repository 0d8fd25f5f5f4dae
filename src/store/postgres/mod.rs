//! The shared store: one PostgreSQL database for any number of sidecars.
//!
//! Each message is a row. The `writer` inserts rows, a `schedule` claims the due ones under this sidecar's
//! `lease`, and the `settler` deletes them once released. The `survey` follows what other sidecars do.

mod address;
mod connection;
mod database;
mod lease;
mod outlook;
mod rows;
mod schedule;
mod schema;
mod settler;
mod survey;
mod sweep;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio_postgres::Row;

pub use self::address::{Address, Url};
use self::connection::Connection;
use self::database::{Change, Database, Term};
use self::lease::{Keeper, Leave};
use self::outlook::Outlooks;
use self::rows::Tally;
use self::schedule::SharedSchedule;
use self::settler::Settler;
use self::sweep::Sweep;
use self::writer::{Import, Write};
use super::{Bins, Edit, Listed, Result, Schedule, Selector, Store, StoreError};
use crate::message::{Message, Operation, Position};
use crate::status::{Backlog, Check, Metrics};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// Reads no minute after the bins. In the place of those it has the total.
const HISTOGRAM: &str = "
    SELECT CASE WHEN minute < $2 THEN 0 ELSE (minute - $2) / $3 + 1 END AS bin, sum(pending)::bigint AS count
    FROM (SELECT * FROM counts WHERE minute >= 0 UNION ALL SELECT * FROM count_changes) AS parts
    WHERE minute < $2 + $3 * $4::bigint AND ($1::bytea IS NULL OR vhost = $1) GROUP BY 1
    UNION ALL
    SELECT $4 + 1, coalesce(sum(pending), 0)::bigint FROM backlogs WHERE $1 IS NULL OR vhost = $1";
const SET_PAUSED: &str = "
    INSERT INTO vhosts (name, paused) VALUES ($1, $3)
    ON CONFLICT (name) DO UPDATE SET paused = array_remove(vhosts.paused, $2) || $3 RETURNING paused";
const SET_NOTE: &str = "INSERT INTO notes VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2";

pub struct PostgresStore {
    database: Arc<Database>,
    outlooks: Arc<Outlooks>,
    writes: mpsc::Sender<(Write, OwnedSemaphorePermit)>,
    /// The bytes that the queue of writes has room for.
    room: Arc<Semaphore>,
    settler: Settler,
    last_backlogs: Mutex<Vec<Backlog>>,
    tasks: Mutex<JoinSet<()>>,
}

impl PostgresStore {
    /// Succeeds without a database too: the store is then blocked, and `check` fails, until one answers.
    pub async fn open(address: Address, metrics: Arc<Metrics>, check: Check) -> Result<Self> {
        metrics.forget_disk();
        let (database, outlooks) = (Arc::new(Database::new(address, metrics)), Arc::<Outlooks>::default());
        let keeper = Keeper::start(database.clone(), check).await?;
        let (writes, queue) = mpsc::channel(writer::QUEUE);
        let (settler, settling) = Settler::new(database.clone(), outlooks.clone());
        let mut tasks = JoinSet::new();
        tasks.spawn(keeper.run());
        tasks.spawn(writer::run(database.clone(), outlooks.clone(), queue));
        tasks.spawn(survey::run(database.clone(), outlooks.clone()));
        tasks.spawn(settling);
        let room = Arc::new(Semaphore::new(writer::QUEUE_BYTES));
        Ok(Self {
            database,
            outlooks,
            writes,
            room,
            settler,
            last_backlogs: Mutex::default(),
            tasks: Mutex::new(tasks),
        })
    }

    async fn unblocked(&self) -> Result<()> {
        self.blocked().wait_for(Option::is_none).await.map(drop).map_err(|_| StoreError::Closed)
    }
}

#[async_trait]
impl Store for PostgresStore {
    async fn write(&self, operations: Vec<Operation>) -> Result<()> {
        let (lapses, (done, written)) = (self.database.lapses.load(Ordering::Relaxed), oneshot::channel());
        self.unblocked().await?;
        let bytes = operations.iter().map(|operation| operation.message.size()).sum::<usize>().min(writer::QUEUE_BYTES);
        let room = self.room.clone().acquire_many_owned(bytes as u32).await.map_err(|_| StoreError::Closed)?;
        self.writes.send((Write { operations, lapses, done }, room)).await.map_err(|_| StoreError::Closed)?;
        written.await.map_err(|_| StoreError::Closed)?
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn blocked(&self) -> watch::Receiver<Option<String>> {
        self.database.blocked.subscribe()
    }

    fn vhosts(&self) -> watch::Receiver<BTreeSet<String>> {
        self.outlooks.vhosts.subscribe()
    }

    async fn schedule(&self, vhost: &str) -> Result<Arc<dyn Schedule>> {
        let (database, settler) = (self.database.clone(), self.settler.clone());
        Ok(Arc::new(SharedSchedule { database, outlook: self.outlooks.open(vhost), settler }))
    }

    async fn forget(&self, vhost: &str) -> Result<bool> {
        let is_forgotten = self.database.commit(&self.database.admin, &mut Forget(vhost)).await?;
        if is_forgotten {
            self.outlooks.forget(vhost);
        }
        Ok(is_forgotten)
    }

    /// While the database is away these are the last counts read, so that the metrics that say so are still served.
    async fn backlogs(&self) -> Result<Vec<Backlog>> {
        let backlog = |row: &Row| {
            Ok(Backlog {
                vhost: rows::name(row, "vhost")?,
                exchange: rows::name(row, "exchange")?,
                pending: rows::count(row, "pending")?,
                pending_bytes: rows::count(row, "pending_bytes")?,
                parked: rows::count(row, "parked")?,
            })
        };
        let read = self.database.read("SELECT * FROM backlogs ORDER BY vhost, exchange", &[]).await;
        let mut last = self.last_backlogs.lock().expect("no holder panics");
        if read.is_ok() || self.database.current_term().is_ok() {
            *last = read?.iter().map(backlog).collect::<Result<_>>()?;
        }
        Ok(last.clone())
    }

    async fn histogram(&self, vhost: Option<&str>, bins: Bins) -> Result<Vec<u64>> {
        let [first, each, count] = [bins.first_minute, bins.minutes_each.max(1), bins.count as u64].map(rows::number);
        let mut counts = vec![0; bins.count + 2];
        for row in self.database.read(HISTOGRAM, &[&vhost.map(str::as_bytes), &first, &each, &count]).await? {
            counts[rows::count(&row, "bin")? as usize] = rows::count(&row, "count")?;
        }
        counts[bins.count + 1] = counts[bins.count + 1].saturating_sub(counts[..=bins.count].iter().sum());
        Ok(counts)
    }

    async fn list(&self, selector: &Selector, from: Position, limit: usize, body_limit: usize) -> Result<Vec<Listed>> {
        Sweep::new(selector, from).list(&self.database, limit, body_limit).await
    }

    async fn edit(&self, selector: &Selector, edit: Edit) -> Result<u64> {
        Sweep::new(selector, Position::FIRST).edit(&self.database, &self.outlooks, edit).await
    }

    async fn export(&self) -> Result<BoxStream<'static, Result<Vec<Message>>>> {
        sweep::export(&self.database).await
    }

    async fn import(&self, messages: Vec<Message>) -> Result<u64> {
        self.unblocked().await?;
        let mut import = Import(messages.into_iter().map(Into::into).collect());
        let added = self.database.commit(&self.database.admin, &mut import).await?;
        self.outlooks.expect(&import.0);
        for Tally { vhost, exchange, count } in &added {
            self.database.metrics.exchange(vhost, exchange).accepted.inc_by(*count);
        }
        Ok(added.iter().map(|tally| tally.count).sum())
    }

    async fn set_paused(&self, vhost: &str, exchange: &str, paused: bool) -> Result<()> {
        let added = Vec::from_iter(paused.then_some(exchange.as_bytes()));
        for row in self.database.set(SET_PAUSED, &[&vhost.as_bytes(), &exchange.as_bytes(), &added]).await? {
            let paused = Arc::new(rows::names(&row, "paused")?.collect());
            self.outlooks.get(vhost).inspect(|outlook| outlook.learn(|known| known.paused = paused));
        }
        Ok(())
    }

    async fn paused(&self) -> Result<Vec<(String, String)>> {
        let paused = "SELECT name, exchange FROM vhosts, unnest(paused) AS exchange ORDER BY 1, 2";
        let paused = self.database.read(paused, &[]).await?;
        paused.iter().map(|row| Ok((rows::name(row, "name")?, rows::name(row, "exchange")?))).collect()
    }

    async fn note(&self, name: &str) -> Result<Option<String>> {
        let found = self.database.read("SELECT value FROM notes WHERE name = $1", &[&name.as_bytes()]).await?;
        found.first().map(|row| rows::name(row, "value")).transpose()
    }

    async fn set_note(&self, name: &str, value: Option<&str>) -> Result<()> {
        match value {
            Some(value) => self.database.set(SET_NOTE, &[&name.as_bytes(), &value.as_bytes()]).await.map(drop),
            None => self.database.set("DELETE FROM notes WHERE name = $1", &[&name.as_bytes()]).await.map(drop),
        }
    }

    async fn close(&self) -> Result<()> {
        let Database { name, durable, leaving, .. } = &*self.database;
        let leave = async {
            self.settler.flush().await;
            leaving.cancel();
            self.database.commit(durable, &mut Leave(name)).await
        };
        if !matches!(tokio::time::timeout(CLOSE_TIMEOUT, leave).await, Ok(Ok(_))) {
            tracing::warn!("could not reach the database to close the store; the last releases may be repeated");
        }
        self.tasks.lock().expect("no holder panics").abort_all();
        Ok(())
    }
}

/// Removes a vhost that holds nothing.
struct Forget<'a>(&'a str);

impl Change for Forget<'_> {
    type Answer = bool;

    fn apply<'a>(&'a mut self, connection: &'a Connection, _: &'a Term) -> BoxFuture<'a, Result<bool>> {
        async move {
            // Every insert of messages also inserts into this table, so none is under way from here on.
            connection.script("LOCK TABLE vhosts IN SHARE ROW EXCLUSIVE MODE").await?;
            let vhost = self.0.as_bytes();
            let is_empty = connection.execute("SELECT FROM backlogs WHERE vhost = $1", &[&vhost]).await? == 0;
            if is_empty {
                connection.execute("DELETE FROM vhosts WHERE name = $1", &[&vhost]).await?;
            }
            Ok(is_empty)
        }
        .boxed()
    }
}
