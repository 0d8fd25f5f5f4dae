//! The database as the rest of the store sees it: sessions that come and go with the lease, and changes that
//! take effect once.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, try_join};
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio_postgres::Row;
use tokio_util::sync::CancellationToken;

use super::address::Address;
use super::connection::{Commits, Connection, Parameters};
use crate::status::Metrics;
use crate::store::{Result, StoreError};

pub const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// Waits for an earlier attempt that is still committing. Always writes, so that the commit waits for durability
/// even if there is nothing else left to do.
const RECEIPT: &str = "
    INSERT INTO receipts (session, serial) VALUES ($1, $2)
    ON CONFLICT (session) DO UPDATE SET repeated = receipts.serial = $2, serial = $2, used = now()
    RETURNING repeated";

/// The time for which the sidecar has one lease.
///
/// It ends on any doubt about which rows the lease holds. The lease then runs out, which frees them all.
pub struct Term {
    pub lease: i64,
    /// Which of the address's hosts is the primary.
    pub host: usize,
    /// After an outage, the others get time to come back before their leases count as run out.
    pub reaps_from: Instant,
    pub ended: CancellationToken,
}

impl Term {
    /// Gives up on `work` when the term ends, since its connection may never answer.
    pub async fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let lost = || Err(StoreError::Postgres("the connection was lost".into()));
        self.ended.run_until_cancelled(work).await.unwrap_or_else(lost)
    }
}

#[derive(Default)]
pub struct Troubles {
    pub connection: Option<String>,
    pub writing: Option<String>,
}

pub struct Database {
    pub address: Address,
    /// The `application_name` of this process's connections.
    pub name: String,
    pub metrics: Arc<Metrics>,
    pub term: watch::Sender<Option<Arc<Term>>>,
    /// How often this sidecar has been away for so long that others may have taken over its work.
    pub lapses: AtomicU64,
    /// Cancelled before the sidecar gives up its lease, whose end is then no news.
    pub leaving: CancellationToken,
    pub blocked: watch::Sender<Option<String>>,
    troubles: Mutex<Troubles>,
    /// For intake and seals.
    pub durable: Pool,
    /// For claims, settlements and the survey.
    pub quick: Pool,
    /// For administration, so that a scan holds up nothing else.
    pub admin: Pool,
    /// For counts and notes, which wait for no scan and no commit.
    pub reading: Pool,
}

impl Database {
    pub fn new(address: Address, metrics: Arc<Metrics>) -> Self {
        Self {
            address,
            name: format!("holdover-{:016x}", rand::random::<u64>()),
            metrics,
            term: watch::Sender::new(None),
            lapses: AtomicU64::new(0),
            leaving: CancellationToken::new(),
            blocked: watch::Sender::new(None),
            troubles: Mutex::default(),
            durable: Pool::new(3, Commits::Durable),
            quick: Pool::new(3, Commits::Quick),
            admin: Pool::new(3, Commits::Durable),
            reading: Pool::new(1, Commits::Quick),
        }
    }

    pub fn report(&self, update: impl FnOnce(&mut Troubles)) {
        let mut troubles = self.troubles.lock().expect("no holder panics");
        update(&mut troubles);
        let why = troubles.connection.clone().or_else(|| troubles.writing.clone());
        self.metrics.store_blocked.set(why.is_some().into());
        self.blocked.send_if_modified(|blocked| std::mem::replace(blocked, why) != *blocked);
    }

    pub fn current_term(&self) -> Result<Arc<Term>> {
        let term = self.term.borrow().clone().filter(|term| !term.ended.is_cancelled());
        term.ok_or_else(|| StoreError::Unavailable(self.blocked.borrow().clone().unwrap_or("reconnecting".into())))
    }

    pub async fn session<'a>(&'a self, pool: &'a Pool) -> Session<'a> {
        let permit = pool.permits.acquire().await.expect("the semaphore is never closed");
        let idle = pool.idle.lock().expect("no holder panics").pop();
        let state = idle.unwrap_or_else(|| State { id: rand::random(), serial: 0, connection: None });
        Session { database: self, pool, state, _permit: permit }
    }

    pub async fn read(&self, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        self.query(&self.reading, sql, parameters).await
    }

    /// A durable change that does no harm if it is asked for again.
    pub async fn set(&self, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        self.query(&self.admin, sql, parameters).await
    }

    async fn query(&self, pool: &Pool, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        let mut session = self.session(pool).await;
        let (term, connection) = session.connect().await?;
        let rows = term.run(connection.query(sql, parameters)).await?;
        session.keep(&term, connection);
        Ok(rows)
    }

    /// Makes a change exactly once. After an error it has not been made; while that is unknown, this keeps asking.
    pub async fn commit<C: Change>(&self, pool: &Pool, change: &mut C) -> Result<C::Answer> {
        let (mut session, mut answer) = (self.session(pool).await, None);
        session.state.serial += 1;
        loop {
            match (session.attempt(change, &mut answer).await, answer.take()) {
                (Ok(()), Some(answer)) => return Ok(answer),
                (Ok(()), None) => return Err(StoreError::Postgres("another session has this one's id".into())),
                (Err(error), None) => return Err(error),
                (Err(_), in_doubt) => answer = in_doubt,
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}

/// The work of one transaction.
pub trait Change: Send {
    type Answer: Send;

    /// Is called again only if the last call is known to have been rolled back.
    fn apply<'a>(&'a mut self, connection: &'a Connection, term: &'a Term) -> BoxFuture<'a, Result<Self::Answer>>;
}

pub struct Pool {
    commits: Commits,
    permits: Semaphore,
    idle: Mutex<Vec<State>>,
}

impl Pool {
    fn new(size: usize, commits: Commits) -> Self {
        Self { commits, permits: Semaphore::new(size), idle: Mutex::default() }
    }
}

#[derive(Default)]
struct State {
    id: i64,
    /// Of the last change.
    serial: i64,
    /// With the lease in whose term it was opened.
    connection: Option<(i64, Connection)>,
}

/// A place in a pool. Its connection is lent out, and comes back only from work that ended well.
pub struct Session<'a> {
    database: &'a Database,
    pool: &'a Pool,
    state: State,
    _permit: SemaphorePermit<'a>,
}

impl Session<'_> {
    pub async fn connect(&mut self) -> Result<(Arc<Term>, Connection)> {
        let (Database { address, name, .. }, term) = (self.database, self.database.current_term()?);
        let connection = match self.state.connection.take() {
            Some((lease, connection)) if lease == term.lease && !connection.is_closed() => connection,
            _ => term.run(Connection::open(address, term.host, name, self.pool.commits)).await?,
        };
        Ok((term, connection))
    }

    pub fn keep(&mut self, term: &Term, connection: Connection) {
        self.state.connection = (!connection.is_stretched()).then_some((term.lease, connection));
    }

    /// `answer` is set for as long as the change may have been made.
    async fn attempt<C: Change>(&mut self, change: &mut C, answer: &mut Option<C::Answer>) -> Result<()> {
        let (term, connection) = self.connect().await?;
        let State { id, serial, .. } = self.state;
        let transaction = async {
            let ((), receipt) =
                try_join(connection.script("BEGIN"), connection.query_one(RECEIPT, &[&id, &serial])).await?;
            if !receipt.try_get::<_, bool>(0)? {
                *answer = None;
                *answer = Some(change.apply(&connection, &term).await?);
            }
            connection.script("COMMIT").await
        };
        term.run(transaction).await?;
        self.keep(&term, connection);
        Ok(())
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.pool.idle.lock().expect("no holder panics").push(std::mem::take(&mut self.state));
    }
}
