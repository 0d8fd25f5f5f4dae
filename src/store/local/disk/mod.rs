//! A durable map from slots to records, with small rows beside it. Knows nothing of messages.
//!
//! redb copies every page that a commit touches, and due times touch pages all over. So a change is made
//! durable by one append to the `journal`, and kept in the `overlay`. A full overlay is frozen, and another
//! thread moves it into the redb `file` in one transaction, as appends to `buckets`. There the `directory`
//! says which bucket has a slot, and each bucket's bytes are a `log`. A `view` reads through both overlays to the file.

mod buckets;
mod checkpointer;
mod directory;
mod file;
mod journal;
mod log;
mod overlay;
mod view;

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use self::checkpointer::Checkpointer;
use self::file::RedbFile;
use self::journal::{Change, Journal};
use self::overlay::Overlay;
pub use self::overlay::{LaneId, Slot};
pub use self::view::View;
use crate::store::{Result, StoreError};

const RETRY: Duration = Duration::from_secs(1);

/// The sizes that trade memory for speed. Tests shrink them, to reach every path with few messages.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// An overlay is frozen at this weight, or with this much in its journal.
    pub overlay: usize,
    /// A bucket is split at one to two times this size.
    pub bucket: usize,
    /// What all vhosts together keep in memory of their next messages.
    pub lookahead: usize,
}

impl Default for Sizes {
    fn default() -> Self {
        Self { overlay: 8 << 20, bucket: 3 << 20, lookahead: 2 << 20 }
    }
}

pub struct Disk {
    folder: PathBuf,
    sizes: Sizes,
    pub view: View,
    // Dropped before the journal, whose lock keeps other processes out.
    checkpointer: Checkpointer,
    journal: Journal,
    /// Why the file last failed, and when to try it again.
    failure: Option<(String, Instant)>,
}

impl Disk {
    pub fn open(folder: &Path, sizes: Sizes) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(failed(folder))?;
        let files = journal::Files::lock(folder)?;
        let (file, reader) = RedbFile::open(folder, sizes, &files)?;
        let (journal, frozen, active) = files.replay(reader.meta.store_id, reader.meta.generation, sizes.overlay)?;
        std::fs::File::open(folder).and_then(|folder| folder.sync_all()).map_err(failed(folder))?;
        Ok(Self {
            folder: folder.to_owned(),
            sizes,
            view: View::new(reader, frozen.map(Arc::new), active),
            checkpointer: Checkpointer::start(file).map_err(failed(folder))?,
            journal,
            failure: None,
        })
    }

    fn change(&mut self, change: Change<'_>) {
        self.journal.append(&change);
        change.apply(&mut self.view.active);
    }

    /// The slot must be vacant.
    pub fn put(&mut self, slot: Slot, record: Bytes) {
        self.change(Change::Put(slot, record));
    }

    /// The slot must hold a record of `size` bytes.
    pub fn remove(&mut self, slot: Slot, size: usize) {
        self.change(Change::Remove(slot, size as u32));
    }

    pub fn set_row(&mut self, name: &[u8], value: Option<&[u8]>) {
        self.change(Change::Row(name, value));
    }

    pub fn has_uncommitted(&self) -> bool {
        self.journal.has_uncommitted()
    }

    /// Makes all changes so far durable, together. After a failure they stay, for the next try.
    pub fn commit(&mut self) -> Result<()> {
        self.journal.commit().map_err(failed(&self.folder))
    }

    /// How many times over the active overlay is full.
    pub fn fullness(&self) -> usize {
        self.view.active.weight.max(self.journal.size()) / self.sizes.overlay
    }

    /// Collects a finished checkpoint and starts the next. Returns whether one is running.
    pub fn maintain(&mut self) -> bool {
        if let Some(report) = self.checkpointer.try_finish() {
            self.take(report);
        }
        if self.fullness() > 0 {
            self.freeze();
        }
        let may_retry = self.failure.as_ref().is_none_or(|(_, at)| *at <= Instant::now());
        if may_retry && (self.view.frozen.is_some() || self.failure.is_some()) {
            self.checkpointer.start_unless_busy(&self.view.frozen, self.failure.is_some());
        }
        self.checkpointer.is_busy()
    }

    fn freeze(&mut self) {
        if self.view.frozen.is_none() && !self.journal.has_uncommitted() {
            let next = Overlay::new(self.journal.rotate());
            self.view.frozen = Some(Arc::new(std::mem::replace(&mut self.view.active, next)));
        }
    }

    fn take(&mut self, report: checkpointer::Report) {
        if let Some(reader) = report.reader {
            self.view.advance(reader);
        }
        self.failure = report.outcome.err().map(|error| (error.to_string(), Instant::now() + RETRY));
    }

    /// After an I/O error redb answers nothing until it is reopened, which this brings about.
    pub fn note_failure(&mut self, error: &StoreError) {
        if matches!(error, StoreError::Redb(_)) {
            self.failure.get_or_insert_with(|| (error.to_string(), Instant::now()));
        }
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.as_ref().map(|(why, _)| why.as_str())
    }

    /// The bytes that the redb file occupies, and those free on its disk.
    pub fn space(&self) -> io::Result<(u64, u64)> {
        let disk = rustix::fs::statvfs(&self.folder)?;
        Ok((self.folder.join(file::NAME).metadata()?.blocks() * 512, disk.f_bavail * disk.f_frsize))
    }

    /// Moves everything into the redb file, which then stands on its own.
    pub fn close(mut self) -> Result<()> {
        self.commit()?;
        if let Some(report) = self.checkpointer.finish() {
            self.take(report);
        }
        let (frozen, active) = self.view.into_overlays();
        let mut file = self.checkpointer.stop()?;
        if self.failure.is_some() {
            file.reopen()?;
        }
        frozen.iter().try_for_each(|frozen| file.checkpoint(frozen))?;
        file.checkpoint(&active)?;
        file.close()
    }
}

fn failed(path: &Path) -> impl FnOnce(io::Error) -> StoreError {
    move |source| StoreError::File { path: path.to_owned(), source }
}

/// Opens or creates a file that only its owner can read.
fn open_private(path: &Path) -> Result<std::fs::File> {
    let mut options = std::fs::File::options();
    options.read(true).write(true).create(true).truncate(false).mode(0o600).open(path).map_err(failed(path))
}
