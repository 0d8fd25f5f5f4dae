//! Messages as rows, and the statements on them that several parts of the store share.
//!
//! A statement that names messages does so by `id = ANY`, and tests other indexed columns as `column + 0`. That
//! leaves the primary key as the only plan, however small the table was when the plan was made.

use std::collections::HashMap;
use std::error::Error;

use bytes::{BufMut, Bytes, BytesMut};
use tokio_postgres::Row;
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, accepts, to_sql_checked};

use super::connection::Connection;
use crate::clock::Millis;
use crate::codec::{PutStrings, Reader};
use crate::message::{Fields, Id, Message, Position};
use crate::store::{Result, Siding};

pub const SCHEDULED: i16 = 0;
pub const WAITING: i16 = 1;
pub const PARKED: i16 = 2;

type SqlResult<T> = std::result::Result<T, Box<dyn Error + Sync + Send>>;

impl ToSql for Id {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> SqlResult<IsNull> {
        out.put_u128(self.0);
        Ok(IsNull::No)
    }

    accepts!(UUID);
    to_sql_checked!();
}

impl FromSql<'_> for Id {
    fn from_sql(_: &Type, raw: &[u8]) -> SqlResult<Self> {
        Ok(Self(u128::from_be_bytes(raw.try_into()?)))
    }

    accepts!(UUID);
}

/// A time or a count as a `bigint`.
pub fn number(value: impl TryInto<i64>) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

pub fn count(row: &Row, column: &str) -> Result<u64> {
    Ok(row.try_get::<_, i64>(column)?.max(0) as u64)
}

pub fn name(row: &Row, column: &str) -> Result<String> {
    Ok(String::from_utf8_lossy(row.try_get(column)?).into_owned())
}

pub fn names(row: &Row, column: &str) -> Result<impl Iterator<Item = String>> {
    let names: Option<Vec<Vec<u8>>> = row.try_get(column)?;
    Ok(names.into_iter().flatten().map(|name| String::from_utf8_lossy(&name).into_owned()))
}

pub fn position(row: &Row) -> Result<Position> {
    Ok(Position { due: count(row, "due")? as Millis, id: row.try_get("id")? })
}

/// The message of a row with `record`, `due`, `id` and `vhost`. A damaged one comes as parked.
pub fn message(row: &Row) -> Result<Message> {
    let record: &[u8] = row.try_get("record")?;
    Message::decode(Bytes::copy_from_slice(record))
        .or_else(|why| Ok(Message::damaged(record, &name(row, "vhost")?, position(row)?, why)))
}

/// What the column `key` starts with for one key, in whichever vhost and scope.
pub fn key_prefix(key: &[u8]) -> Vec<u8> {
    let mut prefix = Vec::with_capacity(64);
    prefix.put_short(key);
    prefix
}

pub fn key(message: &Fields<'_>) -> Option<Vec<u8>> {
    let mut key = key_prefix(message.key?);
    key.put_short(message.vhost.as_bytes());
    key.put_u8(message.queue.is_some().into());
    key.put_short(message.queue.unwrap_or(message.exchange));
    Some(key)
}

pub fn encode_siding(siding: &Siding) -> Vec<u8> {
    let mut encoded = Vec::new();
    encoded.put_short(siding.exchange.as_bytes());
    siding.routing_key.as_deref().inspect(|routing_key| encoded.put_short(routing_key));
    encoded
}

pub fn decode_siding(encoded: &[u8]) -> Result<Siding> {
    let mut reader = Reader(encoded);
    let exchange = reader.name()?.into();
    Ok(Siding { exchange, routing_key: (!reader.is_empty()).then(|| reader.short()).transpose()?.map(Into::into) })
}

/// Makes the transactions that lock keyed messages take turns, which rules out deadlocks and races for a free key.
pub async fn lock_keys(connection: &Connection) -> Result<()> {
    connection.execute("SELECT pg_advisory_xact_lock('messages'::regclass::oid::bigint)", &[]).await.map(drop)
}

/// The message that a key reaches.
#[derive(Clone)]
pub struct KeyHolder {
    pub id: Id,
    pub exchange: String,
    pub is_parked: bool,
}

/// Stays true until the end of a transaction that has locked the keys.
pub async fn key_holders(connection: &Connection, keys: &[Vec<u8>]) -> Result<HashMap<Vec<u8>, KeyHolder>> {
    let rows = connection.query("SELECT key, id, exchange, place FROM messages WHERE key = ANY ($1)", &[&keys]).await?;
    let holder = |row: &Row| {
        let is_parked = row.try_get::<_, i16>("place")? == PARKED;
        Ok((row.try_get("key")?, KeyHolder { id: row.try_get("id")?, exchange: name(row, "exchange")?, is_parked }))
    };
    rows.iter().map(holder).collect()
}

/// A row to be inserted.
pub struct NewRow {
    pub message: Message,
    pub key: Option<Vec<u8>>,
    pub siding: Option<Vec<u8>>,
    pub in_doubt: bool,
}

impl From<Message> for NewRow {
    fn from(message: Message) -> Self {
        let key = if message.has_key() { key(&message.fields()) } else { None };
        Self { message, key, siding: None, in_doubt: false }
    }
}

impl NewRow {
    pub fn place(&self) -> i16 {
        match self.siding {
            _ if self.message.is_parked() => PARKED,
            Some(_) => WAITING,
            None => SCHEDULED,
        }
    }
}

/// How many messages of one exchange a statement has touched.
pub struct Tally {
    pub vhost: String,
    pub exchange: String,
    pub count: u64,
}

pub fn tallies(rows: &[Row]) -> Result<Vec<Tally>> {
    let tally =
        |row| Ok(Tally { vhost: name(row, "vhost")?, exchange: name(row, "exchange")?, count: count(row, "count")? });
    rows.iter().map(tally).collect()
}

macro_rules! insert {
    ($on_conflict:literal) => {
        concat!(
            "WITH added AS (
                INSERT INTO messages (id, due, body_size, place, in_doubt, vhost, exchange, key, siding, record)
                SELECT unnest($1::uuid[]), unnest($2::bigint[]), unnest($3::int[]), unnest($4::smallint[]),
                    unnest($5::bool[]), unnest($6::bytea[]), unnest($7::bytea[]), unnest($8::bytea[]),
                    unnest($9::bytea[]), unnest($10::bytea[]) ",
            $on_conflict,
            " RETURNING vhost, exchange) SELECT vhost, exchange, count(*) FROM added GROUP BY 1, 2"
        )
    };
}

/// Inserts the rows whose id and key are both new.
pub async fn insert_missing(connection: &Connection, rows: &[NewRow]) -> Result<Vec<Tally>> {
    insert_by(insert!("ON CONFLICT DO NOTHING"), connection, rows).await
}

/// Costs the database less, but fails unless every id and key is new.
pub async fn insert(connection: &Connection, rows: &[NewRow]) -> Result<Vec<Tally>> {
    insert_by(insert!(""), connection, rows).await
}

async fn insert_by(sql: &'static str, connection: &Connection, rows: &[NewRow]) -> Result<Vec<Tally>> {
    fn column<'a, R, T>(rows: &'a [R], value: impl Fn(&'a R) -> T) -> Vec<T> {
        rows.iter().map(value).collect()
    }
    if rows.is_empty() {
        return Ok(Vec::new());
    }
    connection.make_way_for(rows.iter().map(|row| row.message.size()).sum()).await?;
    let fields = column(rows, |row| row.message.fields());
    let columns: [&(dyn ToSql + Sync); 10] = [
        &column(&fields, |fields| fields.id),
        &column(&fields, |fields| number(fields.due)),
        &column(&fields, |fields| fields.body.len() as i32),
        &column(rows, NewRow::place),
        &column(rows, |row| row.in_doubt),
        &column(&fields, |fields| fields.vhost.as_bytes()),
        &column(&fields, |fields| fields.exchange.as_bytes()),
        &column(rows, |row| row.key.as_deref()),
        &column(rows, |row| row.siding.as_deref()),
        &column(rows, |row| &row.message.record()[..]),
    ];
    tallies(&connection.query(sql, &columns).await?)
}

pub async fn delete(connection: &Connection, ids: &[Id]) -> Result<Vec<Tally>> {
    const DELETE: &str = "
        WITH deleted AS (DELETE FROM messages WHERE id = ANY ($1) RETURNING vhost, exchange)
        SELECT vhost, exchange, count(*) FROM deleted GROUP BY 1, 2";
    if ids.is_empty() { Ok(Vec::new()) } else { tallies(&connection.query(DELETE, &[&ids]).await?) }
}
