//! Creates the schema `holdover`, or brings it up to date.

use super::connection::Connection;
use crate::store::{Result, StoreError};

/// The store format is the number of these that have been run. One that has been released is never changed.
const MIGRATIONS: [&str; 1] = [include_str!("migrations/1.sql")];
/// The first with `MERGE`.
const OLDEST_SERVER: i32 = 15;

/// Sidecars that start together take turns. The lock's number is "holdover" in ASCII.
const BEGIN: &str = "
    BEGIN;
    SELECT pg_advisory_xact_lock(7525352680830297458);
    DO $$ BEGIN
        -- IF NOT EXISTS would demand the right to create, even where there is nothing to create.
        IF to_regnamespace('holdover') IS NULL THEN CREATE SCHEMA holdover; END IF;
        IF to_regclass('holdover.format') IS NULL THEN CREATE TABLE holdover.format AS SELECT 0 AS version; END IF;
    END $$";

pub async fn migrate(connection: &Connection) -> Result<()> {
    let settings = "SELECT current_setting('server_version_num')::int / 10000, current_setting('fsync')::bool";
    let server = connection.query_one(settings, &[]).await?;
    if server.try_get::<_, i32>(0)? < OLDEST_SERVER {
        return Err(StoreError::OldPostgres { found: server.try_get(0)?, needed: OLDEST_SERVER });
    }
    if !server.try_get::<_, bool>(1)? {
        tracing::warn!("PostgreSQL runs with fsync off, so a power cut can lose confirmed messages");
    }

    connection.script(BEGIN).await?;
    let found: i32 = connection.query_one("SELECT version FROM format", &[]).await?.try_get(0)?;
    let Some(missing) = MIGRATIONS.get(found as usize..) else {
        let (found, known) = (found as u64, MIGRATIONS.len() as u64);
        return Err(StoreError::NewerFormat { place: "the database".into(), found, known });
    };
    for migration in missing {
        connection.script(migration).await?;
        connection.script("UPDATE format SET version = version + 1").await?;
    }
    connection.script("COMMIT").await
}
