//! The periodic look at what other sidecars have done, and the housekeeping that any one of them can do.
//!
//! A message is released on time without it, by the sidecar that stored it. `NOTIFY` would be sooner, but makes
//! every commit in the database wait its turn.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::Connection;
use super::database::{Database, Term};
use super::outlook::{Outlook, Outlooks};
use super::{lease, rows};
use crate::clock::Millis;
use crate::message::Position;
use crate::store::{Result, Siding};

const INTERVAL: Duration = Duration::from_millis(250);
/// A survey steps over the dead rows that a long transaction keeps. Slow ones come less often, down to this.
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
/// For sidings, counts and the size.
const THOROUGH_INTERVAL: Duration = Duration::from_secs(1);

const VHOSTS: &str = "
    SELECT name, paused, due, id FROM vhosts LEFT JOIN LATERAL (
        SELECT due, id FROM messages WHERE vhost = name AND place = 0 AND holder = 0 ORDER BY due, id LIMIT 1
    ) AS first ON true";
/// One step through the index for each siding, however much waits in it.
const SIDINGS: &str = "
    WITH RECURSIVE found AS (
        SELECT unnest($1::bytea[]) AS name, ''::bytea AS siding, 0::bigint AS due
        UNION ALL
        SELECT name, next.* FROM found, LATERAL (
            SELECT siding, due FROM messages WHERE vhost = name AND siding > found.siding AND holder = 0
            ORDER BY siding, due LIMIT 1
        ) AS next
    )
    SELECT * FROM found WHERE siding <> ''";
const FOLD: &str = "SELECT fold_counts()";
const SIZE: &str = "SELECT pg_total_relation_size('messages') + pg_total_relation_size('counts') AS size";

pub async fn run(database: Arc<Database>, outlooks: Arc<Outlooks>) {
    let (mut thorough_at, mut failing) = (Instant::now(), false);
    loop {
        let began = Instant::now();
        let is_thorough = began >= thorough_at;
        if is_thorough {
            thorough_at = began + THOROUGH_INTERVAL;
        }
        let surveyed = async {
            let mut session = database.session(&database.quick).await;
            let (term, connection) = session.connect().await?;
            term.run(survey(&database, &connection, &term, &outlooks, is_thorough)).await?;
            session.keep(&term, connection);
            Result::Ok(())
        };
        match surveyed.await {
            Err(error) if database.current_term().is_ok() && !std::mem::replace(&mut failing, true) => {
                tracing::warn!(%error, "could not survey the database; will keep trying");
            }
            Ok(()) if is_thorough => failing = false,
            _ => {}
        }
        let pause = (10 * began.elapsed()).clamp(INTERVAL, LONGEST_INTERVAL);
        let _ = tokio::time::timeout(pause, outlooks.wanted.notified()).await;
    }
}

async fn survey(
    database: &Database,
    connection: &Connection,
    term: &Term,
    outlooks: &Outlooks,
    is_thorough: bool,
) -> Result<()> {
    lease::reap(database, connection, term).await?;
    let served = outlooks.all();
    for outlook in served.values() {
        register(connection, term, outlook).await?;
        outlook.known().since_survey = Position::LAST;
    }
    let mut vhosts = BTreeSet::new();
    for row in connection.query(VHOSTS, &[]).await? {
        let vhost = rows::name(&row, "name")?;
        if let Some(outlook) = served.get(&vhost) {
            let is_empty = row.try_get::<_, Option<i64>>("due")?.is_none();
            let first = if is_empty { Position::LAST } else { rows::position(&row)? };
            let paused = Arc::new(rows::names(&row, "paused")?.collect());
            outlook.learn(|known| (known.next, known.paused) = (Some(first.min(known.since_survey)), paused));
        }
        vhosts.insert(vhost);
    }
    vhosts.extend(outlooks.all().into_keys());
    outlooks.vhosts.send_if_modified(|known| std::mem::replace(known, vhosts) != *known);

    if is_thorough {
        let mut found = sidings(connection, &Vec::from_iter(served.keys().map(String::as_str))).await?;
        for (vhost, outlook) in &served {
            outlook.learn(|known| known.sidings = found.remove(vhost).unwrap_or_default());
        }
        connection.execute(FOLD, &[]).await?;
        database.metrics.store_bytes.set(connection.query_one(SIZE, &[]).await?.try_get(0)?);
    }
    Ok(())
}

async fn register(connection: &Connection, term: &Term, outlook: &Outlook) -> Result<()> {
    if outlook.known().registered != Some(term.lease) {
        let register = "INSERT INTO vhosts (name) VALUES ($1) ON CONFLICT DO NOTHING";
        connection.execute(register, &[&outlook.vhost.as_bytes()]).await?;
        outlook.known().registered = Some(term.lease);
    }
    Ok(())
}

/// The sidings of these vhosts, each with its earliest due time.
pub async fn sidings(connection: &Connection, vhosts: &[&str]) -> Result<HashMap<String, Vec<(Siding, Millis)>>> {
    let (vhosts, mut found) =
        (Vec::from_iter(vhosts.iter().map(|vhost| vhost.as_bytes())), HashMap::<_, Vec<_>>::new());
    for row in connection.query(SIDINGS, &[&vhosts]).await? {
        let siding = (rows::decode_siding(row.try_get("siding")?)?, rows::count(&row, "due")?);
        found.entry(rows::name(&row, "name")?).or_default().push(siding);
    }
    Ok(found)
}
