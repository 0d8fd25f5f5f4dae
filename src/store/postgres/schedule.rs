//! The release side: claims rows when they are due, under this sidecar's lease.
//!
//! While the database is away nothing is due, so that release keeps its broker connection and what is in flight.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, try_join};
use tokio_postgres::Row;
use tokio_postgres::types::ToSql;

use super::connection::Connection;
use super::database::{Change, Database, Term};
use super::outlook::{Claim, Outlook};
use super::settler::{Settlement, Settler};
use super::{rows, survey};
use crate::clock::Millis;
use crate::message::{Id, Message, Position};
use crate::store::{Budget, Fate, Result, Schedule, Siding, StoreError};

/// How long a retry waits for earlier settlements before it is left to the next survey.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const REST: Millis = 2;

/// Claims the oldest rows that fit the budget. Claims none once the lease has been reaped, or if an exchange is
/// paused that the sidecar has yet to hear of.
///
/// `oldest` is read, and so locked, only as far as it is asked for. A sort, or a filter on the sum, would read all of it.
macro_rules! claim {
    ($which:literal) => {
        concat!(
            "WITH oldest AS MATERIALIZED (
                SELECT ctid, octet_length(record) AS size FROM messages
                WHERE vhost = $1 AND holder = 0 AND ",
            $which,
            "       AND EXISTS (SELECT FROM leases WHERE id = $2 FOR KEY SHARE)
                    AND NOT EXISTS (SELECT FROM vhosts WHERE name = $1 AND NOT paused <@ $3)
                ORDER BY due, id LIMIT $4 FOR UPDATE SKIP LOCKED
            ), spent AS (
                SELECT row_number() OVER so_far AS messages, sum(size) OVER so_far AS bytes FROM oldest
                WINDOW so_far AS (ROWS UNBOUNDED PRECEDING)
            )
            UPDATE messages SET holder = $2 WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM oldest LIMIT (SELECT messages FROM spent WHERE bytes >= $5 LIMIT 1)
            ))
            RETURNING due, id, vhost, record"
        )
    };
}
const CLAIM_DUE: &str = claim!("place = 0 AND (due, id) >= ($6, $7) AND due <= $8");
const CLAIM_WAITING: &str = claim!("siding = $6");
const NEXT: &str = "
    SELECT due, id, (SELECT paused FROM vhosts WHERE name = $1) FROM messages
    WHERE vhost = $1 AND place = 0 AND holder = 0 AND (due, id) >= ($2, $3) ORDER BY due, id LIMIT 1";
const SEAL: &str = "UPDATE messages SET key = NULL WHERE id = ANY ($1) AND holder + 0 = $2 RETURNING due, id";

pub struct SharedSchedule {
    pub database: Arc<Database>,
    pub outlook: Arc<Outlook>,
    pub settler: Settler,
}

impl SharedSchedule {
    /// Runs a claim, and in the same round trip looks for the next message from `look_from` on.
    async fn claim(
        &self,
        sql: &'static str,
        budget: Budget,
        which: &[&(dyn ToSql + Sync)],
        look_from: Option<Position>,
    ) -> Result<(i64, Vec<Row>, Vec<Row>)> {
        let mut session = self.database.session(&self.database.quick).await;
        let (term, connection) = session.connect().await?;
        let (vhost, paused) = (self.outlook.vhost.as_bytes(), self.paused());
        let paused: Vec<_> = paused.iter().map(String::as_bytes).collect();
        let (messages, bytes) = (rows::number(budget.messages), rows::number(budget.bytes));
        let parameters = [&[&vhost as _, &term.lease as _, &paused as _, &messages as _, &bytes as _], which].concat();
        let next = async {
            let Some(from) = look_from else { return Ok(Vec::new()) };
            connection.query(NEXT, &[&vhost, &rows::number(from.due), &from.id]).await
        };
        // Rows may be claimed though the answer never comes. Only the end of the lease frees those.
        let doubt = term.ended.clone().drop_guard();
        let answers = term.run(try_join(connection.query(sql, &parameters), next)).await;
        let (claimed, next) = answers.inspect_err(|error| tracing::warn!(%error, "could not claim messages"))?;
        doubt.disarm();
        session.keep(&term, connection);
        Ok((term.lease, claimed, next))
    }

    /// Takes claimed rows in hand, in due order.
    fn take(&self, lease: i64, claimed: &[Row]) -> Result<Vec<Message>> {
        let (mut messages, mut damaged) = (claimed.iter().map(rows::message).collect::<Result<Vec<_>>>()?, Vec::new());
        let mut known = self.outlook.known();
        messages.retain(|message| {
            if message.is_parked() {
                tracing::error!(vhost = self.outlook.vhost, id = %message.id(), "a stored message is damaged, and has been parked");
                damaged.push(Settlement { message: message.clone(), fate: Fate::Unsent, lease });
                return false;
            }
            // One that release still has from an earlier lease has only changed its lease.
            let earlier = known.claims.insert(message.id(), Claim { lease, due: message.due() });
            earlier.is_none_or(|earlier| earlier.due != message.due())
        });
        self.settler.settle(damaged);
        messages.sort_unstable_by_key(Message::position);
        Ok(messages)
    }

    fn is_open(&self) -> bool {
        self.settler.has_room() && self.database.current_term().is_ok()
    }

    async fn flush(&self) -> Result<()> {
        let term = self.database.current_term()?;
        let flushed = tokio::time::timeout(FLUSH_TIMEOUT, self.settler.flush());
        term.run(flushed.map(|flushed| flushed.map_err(|_| StoreError::Postgres("it is slow to answer".into())))).await
    }
}

#[async_trait]
impl Schedule for SharedSchedule {
    async fn claim_due(&self, now: Millis, budget: Budget) -> Result<Vec<Message>> {
        if !self.is_open() {
            return Ok(Vec::new());
        }
        let next = self.outlook.known().next.replace(Position::LAST);
        let from = next.filter(|next| next.due <= now).unwrap_or(Position::FIRST);
        let which: [&(dyn ToSql + Sync); 3] = [&rows::number(from.due), &from.id, &rows::number(now)];
        let Ok((lease, claimed, ahead)) = self.claim(CLAIM_DUE, budget, &which, Some(from)).await else {
            // The next survey finds the place again.
            self.outlook.known().next = None;
            return Ok(Vec::new());
        };
        if let Some(row) = ahead.first() {
            let (next, paused) = (rows::position(row)?, rows::names(row, "paused")?.collect());
            self.outlook.learn(|known| {
                known.expect(next);
                known.paused = Arc::new(paused);
                known.rest_until = if claimed.is_empty() && next.due <= now { now.saturating_add(REST) } else { 0 };
            });
        }
        self.take(lease, &claimed)
    }

    fn next_due(&self) -> Option<Millis> {
        let is_open = self.is_open();
        let known = self.outlook.known();
        known.next.filter(|next| is_open && *next != Position::LAST).map(|next| next.due.max(known.rest_until))
    }

    async fn changed(&self) {
        self.outlook.changed.notified().await;
    }

    fn paused(&self) -> Arc<BTreeSet<String>> {
        self.outlook.known().paused.clone()
    }

    async fn sidings(&self) -> Result<Vec<(Siding, Millis)>> {
        self.flush().await?;
        let mut session = self.database.session(&self.database.quick).await;
        let (term, connection) = session.connect().await?;
        let sidings = term.run(survey::sidings(&connection, &[&self.outlook.vhost])).await?;
        session.keep(&term, connection);
        Ok(sidings.into_values().flatten().collect())
    }

    fn take_found_sidings(&self) -> Vec<(Siding, Millis)> {
        std::mem::take(&mut self.outlook.known().sidings)
    }

    async fn claim_waiting(&self, siding: &Siding, budget: Budget) -> Result<(Vec<Message>, bool)> {
        let claim = async {
            self.flush().await?;
            self.claim(CLAIM_WAITING, budget, &[&rows::encode_siding(siding)], None).await
        };
        // The next survey finds the siding again.
        let Ok((lease, claimed, _)) = claim.await else { return Ok((Vec::new(), true)) };
        let (messages, mut left) = (self.take(lease, &claimed)?, budget);
        messages.iter().for_each(|message| left.spend(message.size()));
        Ok((messages, !left.is_spent()))
    }

    async fn seal(&self, messages: &[Message]) -> Result<Vec<bool>> {
        let mut seal = Seal::default();
        for message in messages {
            if let Some(claim) =
                self.outlook.known().claims.get(&message.id()).filter(|claim| claim.due == message.due())
            {
                seal.0.entry(claim.lease).or_default().push(message.id());
            }
        }
        let sealed = self.database.commit(&self.database.durable, &mut seal).await?;
        // Release forgets the others, so their claims end here.
        let lost = messages.iter().filter(|message| !sealed.contains(&message.position()));
        self.settle(lost.map(|message| (message.clone(), Fate::Unsent)).collect());
        Ok(messages.iter().map(|message| sealed.contains(&message.position())).collect())
    }

    fn settle(&self, fates: Vec<(Message, Fate)>) {
        let mut known = self.outlook.known();
        let settlements = fates.into_iter().filter_map(|(message, fate)| {
            // With another due time, the claim is that of the message as it was rescheduled.
            let claim = *known.claims.get(&message.id()).filter(|claim| claim.due == message.due())?;
            known.claims.remove(&message.id());
            Some(Settlement { message, fate, lease: claim.lease })
        });
        self.settler.settle(settlements.collect());
    }
}

/// The messages to seal, by lease. This is the fence: only a row that the lease still holds is sealed.
#[derive(Default)]
struct Seal(BTreeMap<i64, Vec<Id>>);

impl Change for Seal {
    type Answer = HashSet<Position>;

    fn apply<'a>(&'a mut self, connection: &'a Connection, _: &'a Term) -> BoxFuture<'a, Result<Self::Answer>> {
        async move {
            rows::lock_keys(connection).await?;
            let mut sealed = Vec::new();
            for (lease, ids) in &self.0 {
                sealed.extend(connection.query(SEAL, &[ids, lease]).await?);
            }
            sealed.iter().map(rows::position).collect()
        }
        .boxed()
    }
}
