//! Lists, edits and exports the messages that a selector names.

use std::pin::pin;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use tokio_postgres::types::ToSql;
use tokio_postgres::{Row, RowStream};

use super::connection::{Commits, Connection};
use super::database::{Change, Database, Term};
use super::outlook::Outlooks;
use super::rows::{self, NewRow, PARKED, SCHEDULED, Tally, WAITING};
use crate::codec::SHORT_MAX;
use crate::message::{Fields, Id, Message, ParkReason, Position};
use crate::store::{Budget, Edit, Listed, Result, Selector, State};

const STEP: Budget = Budget { messages: 2048, bytes: 2 << 20 };

/// The first rows of `$source` that may be selected, with their bodies cut. The selector has the last word.
macro_rules! page {
    ($source:literal, $end:literal) => {
        concat!(
            "SELECT due, id, vhost, body_size, octet_length(record)::bigint AS size,
                substring(record FOR octet_length(record) - greatest(body_size - $1::bigint, 0)::int) AS record
            FROM (SELECT * FROM ",
            $source,
            " AND ($3::bytea IS NULL OR exchange = $3)
                AND ($4::bytea IS NULL OR position($4 IN substring(record FOR octet_length(record) - body_size)) > 0) ",
            $end,
            " ORDER BY due, id LIMIT $2) AS page"
        )
    };
}
/// Merges the runs of the index: one for each vhost, place and holder. The counts rule out the vhosts that lack the
/// exchange, which every page would otherwise read to their end.
const BY_DUE: &str = page!(
    "(SELECT name FROM vhosts WHERE ($7::bytea IS NULL OR name = $7) AND ($3::bytea IS NULL
            OR (SELECT true FROM counts WHERE minute = -1 AND vhost = name AND exchange = $3)
            OR name = ANY (ARRAY(SELECT DISTINCT vhost FROM count_changes WHERE exchange = $3))) OFFSET 0
        ) AS served, unnest($8::smallint[]) AS wanted,
        (SELECT 0::bigint AS lease UNION ALL SELECT id FROM leases) AS holders, LATERAL (
            SELECT * FROM messages
            WHERE vhost = name AND place = wanted AND holder = lease AND (due, id) >= ($5, $6) AND due <= $9",
    "ORDER BY due, id LIMIT $2) AS run"
);
const BY_ID: &str = page!("messages WHERE id = $7 AND (due + 0, id) >= ($5, $6)", "");
const BY_KEY: &str =
    page!("messages WHERE key >= $7 AND key < $7 || '\\xffff'::bytea AND (due + 0, id) >= ($5, $6)", "");

/// A message whose release has begun has no key any more, and is claimed or in doubt.
macro_rules! take_out {
    () => {
        "DELETE FROM messages WHERE id = ANY ($1) AND (key IS NOT NULL OR holder = 0) AND NOT in_doubt"
    };
}
const REMOVE: &str = concat!(
    "WITH removed AS (",
    take_out!(),
    " RETURNING vhost, exchange) SELECT vhost, exchange, count(*) FROM removed GROUP BY 1, 2"
);
const TAKE_OUT: &str = concat!(take_out!(), " RETURNING due, id, vhost, key, record");

/// A walk through the selected messages, in due order.
pub struct Sweep<'a> {
    selector: &'a Selector,
    /// Where to go on; `None` when done.
    next: Option<Position>,
}

impl<'a> Sweep<'a> {
    pub fn new(selector: &'a Selector, from: Position) -> Self {
        let from = from.max(Position::start_of(selector.due_from.unwrap_or(0)));
        Self { selector, next: Some(from).filter(|_| selector.key.as_ref().is_none_or(|key| key.len() <= SHORT_MAX)) }
    }

    async fn rows(
        &self,
        connection: &Connection,
        from: Position,
        limit: usize,
        body_limit: usize,
    ) -> Result<RowStream> {
        let selector = self.selector;
        let (vhost, exchange, queue) = (bytes(&selector.vhost), bytes(&selector.exchange), bytes(&selector.queue));
        let needles = [&selector.message_id, &selector.correlation_id, &selector.routing_key];
        let needle = needles.into_iter().find_map(Option::as_deref).or(queue);
        let places = match selector.state {
            None => vec![SCHEDULED, WAITING, PARKED],
            Some(State::Pending) => vec![SCHEDULED, WAITING],
            Some(State::Parked) => vec![PARKED],
        };
        let (last_due, key) = (selector.due_before.map_or(i64::MAX, rows::number), selector.key.as_deref());
        let key = key.map(rows::key_prefix);
        let (sql, which): (_, &[&(dyn ToSql + Sync)]) = match (&selector.id, &key) {
            (Some(id), _) => (BY_ID, &[id]),
            (None, Some(key)) => (BY_KEY, &[key]),
            (None, None) => (BY_DUE, &[&vhost, &places, &last_due]),
        };
        let [body_limit, limit, due] = [rows::number(body_limit), rows::number(limit), rows::number(from.due)];
        let common: [&(dyn ToSql + Sync); 6] = [&body_limit, &limit, &exchange, &needle, &due, &from.id];
        connection.stream(sql, &[&common, which].concat()).await
    }

    /// Shows `visit` the selected ones among the next `limit` rows, each with its full size. Says where to go on.
    async fn step(
        &self,
        connection: &Connection,
        (limit, body_limit): (usize, usize),
        mut visit: impl FnMut(Fields<'_>, &Row) -> Result<()>,
    ) -> Result<Option<Position>> {
        let Some(from) = self.next else { return Ok(None) };
        let (mut page, mut seen, mut last) = (pin!(self.rows(connection, from, limit, body_limit).await?), 0, from);
        while let Some(row) = page.try_next().await? {
            (seen, last) = (seen + 1, rows::position(&row)?);
            connection.carry(row.raw_size_bytes());
            let damaged;
            let fields = match Fields::read(row.try_get("record")?) {
                Ok(fields) => Fields { id: last.id, ..fields },
                Err(_) => {
                    damaged = rows::message(&row)?;
                    damaged.fields()
                }
            };
            if self.selector.matches(&fields) {
                visit(fields, &row)?;
            }
        }
        Ok((seen == limit).then(|| last.next()))
    }

    pub async fn list(mut self, database: &Database, limit: usize, body_limit: usize) -> Result<Vec<Listed>> {
        let (mut session, mut page) = (database.session(&database.admin).await, Vec::new());
        let (term, connection) = session.connect().await?;
        let mut step_size = limit.min(STEP.messages);
        while self.next.is_some() && page.len() < limit {
            let step = self.step(&connection, (step_size, body_limit), |fields, row| {
                if page.len() < limit {
                    let body_size = row.try_get::<_, i32>("body_size")? as usize;
                    page.push(Listed { message: Message::new(fields), body_size });
                }
                Ok(())
            });
            self.next = term.run(step).await?;
            step_size = (4 * step_size).min(STEP.messages);
        }
        session.keep(&term, connection);
        Ok(page)
    }

    pub async fn edit(self, database: &Database, outlooks: &Outlooks, edit: Edit) -> Result<u64> {
        let (mut step, mut edited) = (EditStep { sweep: self, edit }, 0);
        while step.sweep.next.is_some() {
            let done = database.commit(&database.admin, &mut step).await?;
            for Tally { vhost, exchange, count } in &done.removed {
                let series = database.metrics.exchange(vhost, exchange);
                if edit == Edit::Cancel { &series.cancelled } else { &series.dropped }.inc_by(*count);
            }
            outlooks.expect(&done.moved);
            (step.sweep.next, edited) = (done.next, edited + done.count);
        }
        Ok(edited)
    }
}

fn bytes(name: &Option<String>) -> Option<&[u8]> {
    name.as_deref().map(str::as_bytes)
}

struct EditStep<'a> {
    sweep: Sweep<'a>,
    edit: Edit,
}

#[derive(Default)]
struct Edited {
    count: u64,
    removed: Vec<Tally>,
    moved: Vec<NewRow>,
    next: Option<Position>,
}

impl EditStep<'_> {
    fn concerns(&self, message: &Fields<'_>) -> bool {
        let is_damaged = message.parked.is_some_and(|parked| parked.reason == ParkReason::Damaged);
        match self.edit {
            Edit::Count | Edit::Cancel | Edit::Drop => true,
            // Among those left out are the ones that this sweep has already moved.
            Edit::Reschedule(due) => !is_damaged && (due != message.due || message.parked.is_some()),
            Edit::Replay => !is_damaged && message.parked.is_some(),
        }
    }

    /// The messages of this step, and where the next begins. Those to be moved must fit into memory.
    async fn choose(&self, connection: &Connection) -> Result<(Vec<Id>, Option<Position>)> {
        let moves = matches!(self.edit, Edit::Reschedule(_) | Edit::Replay);
        let (mut ids, mut budget, mut left_from) = (Vec::new(), STEP, None);
        let step = self.sweep.step(connection, (STEP.messages, 0), |fields, row| {
            if moves && budget.is_spent() {
                left_from.get_or_insert(rows::position(row)?);
            } else if self.concerns(&fields) {
                budget.spend(rows::count(row, "size")? as usize);
                ids.push(fields.id);
            }
            Ok(())
        });
        let next = step.await?;
        Ok((ids, left_from.or(next)))
    }

    async fn run(&self, connection: &Connection) -> Result<Edited> {
        // Under the lock a key cannot pass to another message, so the answer is definite. A scan would hold it too long.
        let is_by_key = self.sweep.selector.key.is_some() && self.edit != Edit::Count;
        if is_by_key {
            rows::lock_keys(connection).await?;
        }
        let (ids, next) = self.choose(connection).await?;
        if ids.is_empty() || self.edit == Edit::Count {
            return Ok(Edited { count: ids.len() as u64, next, ..Edited::default() });
        }
        if !is_by_key {
            rows::lock_keys(connection).await?;
        }
        if let Edit::Cancel | Edit::Drop = self.edit {
            let removed = rows::tallies(&connection.query(REMOVE, &[&ids]).await?)?;
            return Ok(Edited {
                count: removed.iter().map(|tally| tally.count).sum(),
                removed,
                next,
                moved: Vec::new(),
            });
        }
        let mut done = Edited { next, ..Edited::default() };
        for row in connection.query(TAKE_OUT, &[&ids]).await? {
            let mut message = rows::message(&row)?;
            if self.concerns(&message.fields()) {
                message = message.rescheduled(if let Edit::Reschedule(due) = self.edit { due } else { message.due() });
                done.count += 1;
            }
            done.moved.push(NewRow { message, key: row.try_get("key")?, siding: None, in_doubt: false });
        }
        rows::insert(connection, &done.moved).await?;
        Ok(done)
    }
}

impl Change for EditStep<'_> {
    type Answer = Edited;

    fn apply<'a>(&'a mut self, connection: &'a Connection, _: &'a Term) -> BoxFuture<'a, Result<Edited>> {
        self.run(connection).boxed()
    }
}

/// One statement, and so one snapshot, on a connection of its own that waits for as long as the reader takes.
pub async fn export(database: &Database) -> Result<BoxStream<'static, Result<Vec<Message>>>> {
    let term = database.current_term()?;
    let begin = async {
        let connection = Connection::open(&database.address, term.host, &database.name, Commits::Quick).await?;
        connection.script("SET tcp_user_timeout = 0; SET enable_seqscan = on").await?;
        let rows = connection.stream("SELECT due, id, vhost, record FROM messages", &[]).await?;
        Ok((connection, Box::pin(rows.fuse())))
    };
    let batches = stream::try_unfold(term.run(begin).await?, |(connection, mut rows)| async move {
        let (mut batch, mut budget) = (Vec::new(), Budget { messages: 1024, bytes: 512 << 10 });
        while !budget.is_spent()
            && let Some(row) = rows.try_next().await?
        {
            let message = rows::message(&row)?;
            budget.spend(message.size());
            batch.push(message);
        }
        Ok((!batch.is_empty()).then_some((batch, (connection, rows))))
    });
    Ok(batches.boxed())
}
