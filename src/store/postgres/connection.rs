//! One connection, with its settings and prepared statements.

use std::collections::HashMap;
use std::error::Error;
use std::future::poll_fn;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_postgres::{AsyncMessage, Client, Row, RowStream, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::address::Address;
use crate::store::{Result, StoreError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// In bytes a second.
const SLOWEST_LINK: usize = 256 << 10;
/// The driver's buffers never shrink, so a connection that has carried this much in one piece is not used again.
const OVERSIZE: usize = 8 << 20;

/// The tables swing between empty and huge faster than their statistics follow, so the planner is left only the
/// index scans that each statement was written for. The timeouts end the server's side of abandoned work.
const SETTINGS: &str = "
    SET search_path = holdover; SET client_min_messages = warning;
    SET default_transaction_isolation = 'read committed';
    SET plan_cache_mode = force_generic_plan; SET jit = off; SET max_parallel_workers_per_gather = 0;
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off;
    SET enable_hashjoin = off; SET enable_mergejoin = off;
    SET statement_timeout = 0; SET idle_session_timeout = 0;
    SET lock_timeout = '5s'; SET idle_in_transaction_session_timeout = '5s';
    SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 5; SET tcp_user_timeout = '15s'";

pub type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

/// When a commit returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Commits {
    /// Once it is on disk, and on the synchronous standbys if there are any.
    Durable,
    /// At once. For what a crash may undo at the cost of a repeated release.
    Quick,
}

/// Dropping it closes the socket, which rolls back whatever was under way.
pub struct Connection {
    client: Client,
    statements: Mutex<HashMap<&'static str, Statement>>,
    is_stretched: AtomicBool,
    _driver: AbortOnDropHandle<()>,
}

impl Connection {
    /// Connects to one of the address's hosts, which must be a primary.
    pub async fn open(address: &Address, host: usize, name: &str, commits: Commits) -> Result<Self> {
        let server = address.servers().map_err(StoreError::Postgres)?.into_iter().nth(host);
        let mut server = server.ok_or_else(|| StoreError::Postgres("the URL has changed".into()))?;
        let connect = async {
            let tls = MakeRustlsConnect::new((*address.tls).clone());
            let (client, mut socket) = server.config.application_name(name).connect(tls).await?;
            let driver = tokio::spawn(async move {
                while let Some(Ok(message)) = poll_fn(|context| socket.poll_message(context)).await {
                    // A commit whose wait for the standby was cancelled reports success, with only this warning.
                    if matches!(message, AsyncMessage::Notice(notice) if notice.file() == Some("syncrep.c")) {
                        return;
                    }
                }
            });
            let connection = Self {
                client,
                statements: Mutex::default(),
                is_stretched: false.into(),
                _driver: AbortOnDropHandle::new(driver),
            };
            connection.client.batch_execute(&format!("{SETTINGS}; {}", commits.setting())).await?;
            Ok(connection)
        };
        let problem = match tokio::time::timeout(CONNECT_TIMEOUT, connect).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => explain(&error),
            Err(_) => "no answer".into(),
        };
        Err(StoreError::Postgres(format!("{}: {problem}", server.name)))
    }

    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    pub fn is_stretched(&self) -> bool {
        self.is_stretched.load(Ordering::Relaxed)
    }

    /// Takes note of the size of a statement or a row.
    pub fn carry(&self, bytes: usize) {
        self.is_stretched.fetch_or(bytes >= OVERSIZE, Ordering::Relaxed);
    }

    async fn prepared(&self, sql: &'static str) -> Result<Statement> {
        let statements = || self.statements.lock().expect("no holder panics");
        if let Some(statement) = statements().get(sql) {
            return Ok(statement.clone());
        }
        let statement = self.client.prepare(sql).await?;
        statements().insert(sql, statement.clone());
        Ok(statement)
    }

    /// To the server a transaction is idle until a statement has arrived whole, so a large one needs more time.
    pub async fn make_way_for(&self, bytes: usize) -> Result<()> {
        self.carry(bytes);
        if bytes < 4 * SLOWEST_LINK {
            return Ok(());
        }
        self.script(&format!("SET LOCAL idle_in_transaction_session_timeout = '{}s'", 5 + bytes / SLOWEST_LINK)).await
    }

    pub async fn script(&self, sql: &str) -> Result<()> {
        Ok(self.client.batch_execute(sql).await?)
    }

    /// Returns the number of rows.
    pub async fn execute(&self, sql: &'static str, parameters: Parameters<'_>) -> Result<u64> {
        Ok(self.client.execute(&self.prepared(sql).await?, parameters).await?)
    }

    pub async fn query(&self, sql: &'static str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        let rows = self.client.query(&self.prepared(sql).await?, parameters).await?;
        self.carry(rows.iter().map(Row::raw_size_bytes).max().unwrap_or(0));
        Ok(rows)
    }

    pub async fn query_one(&self, sql: &'static str, parameters: Parameters<'_>) -> Result<Row> {
        Ok(self.client.query_one(&self.prepared(sql).await?, parameters).await?)
    }

    pub async fn stream(&self, sql: &'static str, parameters: Parameters<'_>) -> Result<RowStream> {
        Ok(self.client.query_raw(&self.prepared(sql).await?, parameters.iter().copied()).await?)
    }
}

impl Commits {
    fn setting(self) -> &'static str {
        match self {
            // Always set, so that a later change to the server's setting does not reach this connection.
            Self::Durable => {
                "SELECT set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), false)"
            }
            Self::Quick => "SET synchronous_commit = off",
        }
    }
}

impl From<tokio_postgres::Error> for StoreError {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Postgres(explain(&error))
    }
}

/// The cause and the fix. The server's detail is left out, since it can quote a message.
fn explain(error: &tokio_postgres::Error) -> String {
    let cause = match (error.as_db_error(), error.source()) {
        (Some(refusal), _) => refusal.message().to_owned(),
        (None, Some(source)) => format!("{error}: {source}"),
        (None, None) => error.to_string(),
    };
    let fix = match error.code() {
        Some(&SqlState::INVALID_PASSWORD | &SqlState::INVALID_AUTHORIZATION_SPECIFICATION) => {
            "check the login in --postgres-url, and the server's pg_hba.conf"
        }
        Some(&SqlState::INVALID_CATALOG_NAME) => "create it, or name another in --postgres-url",
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => "let Holdover's user own the database, or a schema named holdover",
        None if cause.contains("certificate") => {
            "use the host name that the server's certificate has, and give its authority with --postgres-ca-file"
        }
        _ => return cause,
    };
    format!("{cause}; {fix}")
}
