//! Finds the primary, keeps this sidecar's lease there, and frees what the leases of lost sidecars held.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::connection::{Commits, Connection};
use super::database::{Change, Database, RETRY_PAUSE, Term};
use super::{rows, schema};
use crate::status::Check;
use crate::store::{Result, StoreError};

/// With the survey that notices its end, a lost sidecar's messages are free within 5 s.
const LEASE: Duration = Duration::from_millis(3500);
const RENEWAL: Duration = Duration::from_millis(500);
/// A database that stalls for long enough to let leases run out must end every term, so that no one reaps at once.
const RENEWAL_TIMEOUT: Duration = Duration::from_millis(2500);
/// After a lapse the store stays blocked for this long, so that intake drops the deliveries it still has.
const COOL_OFF: Duration = Duration::from_millis(1500);

const TAKE: &str = "
    WITH forgotten AS (DELETE FROM receipts WHERE session = ANY (ARRAY(
        SELECT session FROM receipts WHERE used < now() - interval '30 days' FOR UPDATE SKIP LOCKED)))
    INSERT INTO leases (id, sidecar, expires) VALUES ($1, $2, clock_timestamp() + make_interval(secs => $3))";
const RENEW: &str = "UPDATE leases SET expires = clock_timestamp() + make_interval(secs => $2) WHERE id = $1";
const RUN_OUT: &str = "SELECT id FROM leases WHERE expires < now()";
/// A frozen sidecar may be in the middle of a transaction, with locks.
const DISCONNECT_LOST: &str = "
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE usename = current_user AND application_name <> $1
        AND application_name IN (SELECT sidecar FROM leases GROUP BY sidecar HAVING max(expires) < now())";
/// Also out of sidings, where nothing might claim a row, and so end the doubt, for as long as its destination is stalled.
const FREE: &str = "
    UPDATE messages SET holder = 0, place = 0, siding = NULL, in_doubt = in_doubt OR key IS NULL
    WHERE vhost = ANY (ARRAY(SELECT name FROM vhosts)) AND place IN (0, 1) AND holder = ANY ($1)";

pub struct Keeper {
    database: Arc<Database>,
    check: Check,
    /// The host that was last the primary.
    host: usize,
    renewed: Option<Instant>,
    held: Option<(Arc<Term>, Connection)>,
}

impl Keeper {
    /// Tries once, and fails only for a cause that waiting does not mend.
    pub async fn start(database: Arc<Database>, check: Check) -> Result<Self> {
        let mut keeper = Self { database, check, host: 0, renewed: None, held: None };
        match keeper.begin_term().await {
            Err(error @ (StoreError::NewerFormat { .. } | StoreError::OldPostgres { .. })) => return Err(error),
            Err(error) => keeper.fail(&error),
            Ok(()) => {}
        }
        Ok(keeper)
    }

    pub async fn run(mut self) {
        let leaving = self.database.leaving.clone();
        loop {
            if let Some((term, connection)) = self.held.take() {
                let ending = term.ended.clone().drop_guard();
                let Err(error) = tokio::select! {
                    biased;
                    // The term goes on, since giving up the lease takes a commit.
                    () = leaving.cancelled() => std::future::pending().await,
                    ended = term.run(self.renew(&term, &connection)) => ended,
                };
                drop((ending, connection));
                self.fail(&error);
                if matches!(error, StoreError::Lapsed) || self.has_lapsed() {
                    self.database.lapses.fetch_add(1, Ordering::Relaxed);
                    sleep(COOL_OFF).await;
                }
            }
            sleep(RETRY_PAUSE).await;
            if let Err(error) = self.begin_term().await {
                self.fail(&error);
            }
        }
    }

    fn has_lapsed(&self) -> bool {
        self.renewed.is_some_and(|at| at.elapsed() > LEASE)
    }

    fn fail(&mut self, error: &StoreError) {
        self.check.fail(error);
        self.database.report(|troubles| troubles.connection = Some(error.to_string()));
    }

    async fn begin_term(&mut self) -> Result<()> {
        let (connection, database) = (self.find_primary().await?, &*self.database);
        // Random, since a promoted standby may not know of the latest leases, and would count them out again.
        let lease = rand::random_range(1..=i64::MAX);
        let take = async {
            schema::migrate(&connection).await?;
            connection.execute(TAKE, &[&lease, &database.name, &LEASE.as_secs_f64()]).await
        };
        timeout(4 * LEASE, take).await.map_err(|_| no_answer())??;

        database.lapses.fetch_add(self.has_lapsed().into(), Ordering::Relaxed);
        let reaps_from = Instant::now() + if database.blocked.borrow().is_some() { LEASE } else { Duration::ZERO };
        let term = Arc::new(Term { lease, host: self.host, reaps_from, ended: CancellationToken::new() });
        database.term.send_replace(Some(term.clone()));
        database.report(|troubles| troubles.connection = None);
        self.check.pass();
        (self.renewed, self.held) = (Some(Instant::now()), Some((term, connection)));
        Ok(())
    }

    async fn find_primary(&mut self) -> Result<Connection> {
        let Database { address, name, .. } = &*self.database;
        let (hosts, mut problems) = (address.servers().map_err(StoreError::Postgres)?.len(), Vec::new());
        for host in (0..hosts).map(|step| (self.host + step) % hosts) {
            match Connection::open(address, host, name, Commits::Quick).await {
                Ok(connection) => {
                    self.host = host;
                    return Ok(connection);
                }
                Err(StoreError::Postgres(problem)) => problems.push(problem),
                Err(error) => return Err(error),
            }
        }
        Err(StoreError::Postgres(problems.join("; ")))
    }

    async fn renew(&mut self, term: &Term, connection: &Connection) -> Result<std::convert::Infallible> {
        loop {
            sleep(RENEWAL).await;
            let renewal = async { connection.execute(RENEW, &[&term.lease, &LEASE.as_secs_f64()]).await };
            if timeout(RENEWAL_TIMEOUT, renewal).await.map_err(|_| no_answer())?? == 0 {
                return Err(StoreError::Lapsed);
            }
            self.renewed = Some(Instant::now());
        }
    }
}

fn no_answer() -> StoreError {
    StoreError::Postgres("the server does not answer".into())
}

/// Frees the messages of the leases that have run out.
pub async fn reap(database: &Database, connection: &Connection, term: &Term) -> Result<()> {
    if Instant::now() < term.reaps_from || connection.execute(RUN_OUT, &[]).await? == 0 {
        return Ok(());
    }
    connection.execute(DISCONNECT_LOST, &[&database.name]).await?;
    connection.script("BEGIN").await?;
    let freed = end_leases(connection, None).await?;
    connection.script("COMMIT").await?;
    if freed > 0 {
        tracing::warn!(messages = freed, "took back the messages of a lease that has run out; some may be repeated");
    }
    Ok(())
}

/// Ends the leases that have run out, or else those of one sidecar.
///
/// A claim locks its lease, so the second statement sees every row that the first one's leases will ever hold.
async fn end_leases(connection: &Connection, of_sidecar: Option<&str>) -> Result<u64> {
    rows::lock_keys(connection).await?;
    let end = "DELETE FROM leases WHERE coalesce(sidecar = $1, expires < now()) RETURNING id";
    let ended = connection.query(end, &[&of_sidecar]).await?;
    let leases = ended.iter().map(|row| Ok(row.try_get(0)?)).collect::<Result<Vec<i64>>>()?;
    connection.execute(FREE, &[&leases]).await
}

/// Gives up the leases of the sidecar with this name.
pub struct Leave<'a>(pub &'a str);

impl Change for Leave<'_> {
    type Answer = u64;

    fn apply<'a>(&'a mut self, connection: &'a Connection, _: &'a Term) -> BoxFuture<'a, Result<u64>> {
        end_leases(connection, Some(self.0)).boxed()
    }
}
