use std::io;
use std::path::PathBuf;

use crate::codec::Malformed;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0} is in use by another Holdover process; stop that one, or give this one its own --data-dir")]
    InUse(PathBuf),
    #[error("{place} has store format {found}, newer than this Holdover's {known}; upgrade Holdover")]
    NewerFormat { place: String, found: u64, known: u64 },
    #[error("{0} is missing, and may hold confirmed messages; restore the whole data folder, not single files")]
    MissingFile(PathBuf),
    #[error("cannot use {path}: {source}; check --data-dir, its owner and its free space")]
    File { path: PathBuf, source: io::Error },
    #[error("cannot open {path} as a store: {source}")]
    Open { path: PathBuf, source: Box<redb::DatabaseError> },
    #[error("the store file failed: {0}")]
    Redb(#[source] Box<redb::Error>),
    #[error("PostgreSQL: {0}")]
    Postgres(String),
    #[error("the store is out of reach: {0}")]
    Unavailable(String),
    #[error("the server is PostgreSQL {found}; Holdover needs version {needed} or later")]
    OldPostgres { found: i32, needed: i32 },
    #[error("this sidecar was out of touch with the database for so long that others may have taken over its work")]
    Lapsed,
    #[error("the store is damaged: {0}")]
    Damaged(#[from] Malformed),
    #[error("the store has been closed")]
    Closed,
}

macro_rules! from_redb {
    ($($error:ident),*) => {$(
        impl From<redb::$error> for StoreError {
            fn from(error: redb::$error) -> Self {
                Self::Redb(Box::new(error.into()))
            }
        }
    )*};
}

from_redb!(DatabaseError, TransactionError, TableError, StorageError, CommitError);
