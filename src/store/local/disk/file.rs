//! The redb file: its tables, its format version, and the transaction that takes in an overlay.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use redb::backends::FileBackend;
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};

use super::buckets;
use super::directory::{DIRECTORY, SlotKey, Summary};
use super::journal::Files;
use super::log::{CHUNKS, Contents, ReadOnlyLogs, TAILS, WritableLogs};
use super::overlay::{LaneId, Overlay};
use super::{Sizes, open_private};
use crate::store::{Result, StoreError};

pub const NAME: &str = "holdover.redb";
/// Covers the tables, the buckets, the rows and the journal.
const FORMAT: u64 = 1;
/// The operating system caches the file; this only has to keep the upper levels of the trees.
const CACHE_SIZE: usize = 2 << 20;

const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const ROWS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");
/// By lane and hour since the epoch, how many records are due in each minute.
const MINUTES: TableDefinition<(LaneId, u64), [u32; 60]> = TableDefinition::new("minutes");

#[derive(Clone, Copy, Debug)]
pub struct Meta {
    /// Random, so that no other store's journal is ever taken for this one's.
    pub store_id: u64,
    /// The last overlay that the file holds.
    pub generation: u64,
    last_bucket: u64,
    /// Whether the journal may hold more than the file.
    journal_in_use: bool,
}

impl Meta {
    fn read(table: &impl ReadableTable<&'static str, u64>, path: &Path) -> Result<Option<Self>> {
        let get = |name| Ok::<_, StoreError>(table.get(name)?.map_or(0, |value| value.value()));
        match get("format")? {
            0 => Ok(None),
            FORMAT => Ok(Some(Self {
                store_id: get("store_id")?,
                generation: get("generation")?,
                last_bucket: get("last_bucket")?,
                journal_in_use: get("journal_in_use")? != 0,
            })),
            found => Err(StoreError::NewerFormat { place: path.display().to_string(), found, known: FORMAT }),
        }
    }

    fn write(self, transaction: &WriteTransaction) -> Result<()> {
        let mut table = transaction.open_table(META)?;
        for (name, value) in [
            ("format", FORMAT),
            ("store_id", self.store_id),
            ("generation", self.generation),
            ("last_bucket", self.last_bucket),
            ("journal_in_use", self.journal_in_use.into()),
        ] {
            table.insert(name, value)?;
        }
        Ok(())
    }
}

/// The file as of one commit.
pub struct Tables {
    pub meta: Meta,
    pub directory: ReadOnlyTable<SlotKey, Summary>,
    pub logs: ReadOnlyLogs,
    pub rows: ReadOnlyTable<&'static [u8], &'static [u8]>,
    pub minutes: ReadOnlyTable<(LaneId, u64), [u32; 60]>,
}

pub struct RedbFile {
    path: PathBuf,
    sizes: Sizes,
    /// `None` after a reopening has failed.
    database: Option<Database>,
    /// For the buckets that a checkpoint rewrites.
    scratch: Contents,
}

impl RedbFile {
    pub fn open(folder: &Path, sizes: Sizes, journal: &Files) -> Result<(Self, Tables)> {
        let mut file = Self { path: folder.join(NAME), sizes, database: None, scratch: Contents::default() };
        if !file.path.exists() && journal.were_used() {
            return Err(StoreError::MissingFile(file.path));
        }
        file.reopen()?;
        file.change(|transaction, meta| {
            if let Some(path) = journal.missing().filter(|_| meta.journal_in_use) {
                return Err(StoreError::MissingFile(path.to_owned()));
            }
            journal.reserve(sizes.overlay)?;
            meta.journal_in_use = true;
            transaction.open_table(DIRECTORY)?;
            transaction.open_table(CHUNKS)?;
            transaction.open_table(TAILS)?;
            transaction.open_table(ROWS)?;
            transaction.open_table(MINUTES)?;
            Ok(())
        })?;
        let tables = file.tables()?;
        Ok((file, tables))
    }

    pub fn reopen(&mut self) -> Result<()> {
        self.database = None;
        let backend = FileBackend::new(open_private(&self.path)?);
        let opened = Database::builder().set_cache_size(CACHE_SIZE).create_with_backend(backend);
        let failed = |error| StoreError::Open { path: self.path.clone(), source: Box::new(error) };
        self.database = Some(opened.map_err(failed)?);
        Ok(())
    }

    fn database(&self) -> Result<&Database> {
        self.database.as_ref().ok_or(StoreError::Closed)
    }

    pub fn tables(&self) -> Result<Tables> {
        let transaction = self.database()?.begin_read()?;
        Ok(Tables {
            meta: Meta::read(&transaction.open_table(META)?, &self.path)?.ok_or(StoreError::Closed)?,
            directory: transaction.open_table(DIRECTORY)?,
            logs: ReadOnlyLogs { chunks: transaction.open_table(CHUNKS)?, tails: transaction.open_table(TAILS)? },
            rows: transaction.open_table(ROWS)?,
            minutes: transaction.open_table(MINUTES)?,
        })
    }

    fn change(&self, change: impl FnOnce(&WriteTransaction, &mut Meta) -> Result<()>) -> Result<()> {
        let mut transaction = self.database()?.begin_write()?;
        // Without this in every commit, opening after a crash reads the whole file.
        transaction.set_quick_repair(true);
        let fresh = || Meta { store_id: rand::random(), generation: 0, last_bucket: 0, journal_in_use: false };
        let mut meta = Meta::read(&transaction.open_table(META)?, &self.path)?.unwrap_or_else(fresh);
        change(&transaction, &mut meta)?;
        meta.write(&transaction)?;
        Ok(transaction.commit()?)
    }

    pub fn checkpoint(&mut self, overlay: &Overlay) -> Result<()> {
        let mut scratch = std::mem::take(&mut self.scratch);
        self.change(|transaction, meta| {
            // A commit that reported an error may have been durable all the same.
            if meta.generation >= overlay.generation {
                return Ok(());
            }
            let mut buckets = buckets::Writer {
                directory: transaction.open_table(DIRECTORY)?,
                logs: WritableLogs { chunks: transaction.open_table(CHUNKS)?, tails: transaction.open_table(TAILS)? },
                last_id: meta.last_bucket,
                bucket_size: self.sizes.bucket,
                scratch: &mut scratch,
            };
            buckets.apply(overlay)?;
            (meta.generation, meta.last_bucket) = (overlay.generation, buckets.last_id);

            let mut rows = transaction.open_table(ROWS)?;
            for (name, value) in &overlay.rows {
                match value {
                    Some(value) => rows.insert(&name[..], &value[..])?,
                    None => rows.remove(&name[..])?,
                };
            }
            count_minutes(transaction, overlay)
        })?;
        self.scratch = scratch;
        Ok(())
    }

    /// Records that the journal holds nothing more. Every overlay must be checkpointed.
    pub fn close(mut self) -> Result<()> {
        self.change(|_, meta| {
            meta.journal_in_use = false;
            Ok(())
        })?;
        Ok(self.database.take().map_or(Ok(()), Database::close)?)
    }
}

fn count_minutes(transaction: &WriteTransaction, overlay: &Overlay) -> Result<()> {
    let mut growth = BTreeMap::<_, [i32; 60]>::new();
    for (slot, patch) in &overlay.slots {
        let minute = slot.position.due / 60_000;
        growth.entry((slot.lane, minute / 60)).or_insert([0; 60])[(minute % 60) as usize] += patch.growth() as i32;
    }
    let mut table = transaction.open_table(MINUTES)?;
    for (hour, growth) in growth {
        let old = table.get(hour)?.map_or([0; 60], |counts| counts.value());
        let new = std::array::from_fn(|minute| old[minute].saturating_add_signed(growth[minute]));
        if new == [0; 60] {
            table.remove(hour)?
        } else {
            table.insert(hour, new)?
        };
    }
    Ok(())
}
