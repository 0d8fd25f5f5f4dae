//! Moves an overlay's slots into the buckets. A bucket is rewritten when it grows too large or is half dead.

use redb::Table;

use super::directory::{Bucket, SlotKey, Summary, locate, slot_key};
use super::log::{Appender, Contents, HEAD_SIZE, WritableLogs};
use super::overlay::{Overlay, Patch, Slot, patched};
use crate::message::Position;
use crate::store::Result;

pub struct Writer<'t> {
    pub directory: Table<'t, SlotKey, Summary>,
    pub logs: WritableLogs<'t>,
    pub last_id: u64,
    /// The most that a new bucket starts with.
    pub bucket_size: usize,
    /// For the buckets that are rewritten.
    pub scratch: &'t mut Contents,
}

/// By how much patches make a log longer.
fn added<'o>(patches: impl Iterator<Item = (Position, &'o Patch)>) -> usize {
    patches.map(|(_, patch)| HEAD_SIZE + patch.record.as_ref().map_or(0, |record| record.len())).sum()
}

impl Writer<'_> {
    pub fn apply(&mut self, overlay: &Overlay) -> Result<()> {
        let mut next = overlay.slots.keys().next();
        while let Some(&first) = next {
            let (bucket, end) = locate(&self.directory, first)?;
            let bucket = bucket.unwrap_or_else(|| self.new_bucket(Slot { position: Position::FIRST, ..first }));
            let sequel = self.sequel(bucket, overlay, end);
            self.patch(bucket, overlay.range(first, sequel.map(|sequel| sequel.start.position).or(end)))?;
            if let Some(sequel) = sequel {
                self.patch(sequel, overlay.range(sequel.start, end))?;
            }
            let end = Slot { position: end.unwrap_or(Position::LAST), ..first };
            next = overlay.slots.range(end..).next().map(|(slot, _)| slot);
        }
        Ok(())
    }

    fn new_bucket(&mut self, start: Slot) -> Bucket {
        self.last_id += 1;
        Bucket { start, last: start.position, id: self.last_id, size: 0, dead: 0 }
    }

    /// A bucket for what comes after all that `bucket` has, if that is much. Equal delays then need no rewriting.
    fn sequel(&mut self, bucket: Bucket, overlay: &Overlay, end: Option<Position>) -> Option<Bucket> {
        let beyond = overlay.range(Slot { position: bucket.last.next(), ..bucket.start }, end);
        let (position, _) = beyond.clone().find(|(_, patch)| patch.removed.is_none())?;
        (2 * added(beyond).min(bucket.size) > self.bucket_size)
            .then(|| self.new_bucket(Slot { position, ..bucket.start }))
    }

    fn patch<'o>(
        &mut self,
        bucket: Bucket,
        patches: impl Iterator<Item = (Position, &'o Patch)> + Clone,
    ) -> Result<()> {
        let size = bucket.size + added(patches.clone());
        let removed = patches.clone().filter_map(|(_, patch)| patch.removed);
        let dead = bucket.dead + removed.map(|removed| 2 * HEAD_SIZE + removed as usize).sum::<usize>();
        // Buckets that fill at one rate would otherwise all split in the same checkpoint.
        let limit = self.bucket_size + self.bucket_size * (bucket.id * 157 % 256) as usize / 256;
        if size > limit || 2 * dead > size {
            let mut old = std::mem::take(self.scratch);
            old.extract(&mut self.logs, bucket)?;
            self.directory.remove(slot_key(bucket.start))?;
            let patches = patches.map(|(at, patch): (_, &Patch)| (at, patch));
            self.fill(bucket.start, patched(old.records_from(Position::FIRST), patches), size.saturating_sub(dead))?;
            *self.scratch = old;
            return Ok(());
        }
        let mut log = Appender::open(&self.logs, Bucket { dead, ..bucket })?;
        for (position, patch) in patches {
            log.append(&mut self.logs, position, patch.record.as_deref())?;
        }
        log.finish(&mut self.logs)?.save(&mut self.directory)
    }

    /// Shares records of `size` bytes in all evenly among new buckets, the first of which has `start`.
    fn fill<'r>(
        &mut self,
        start: Slot,
        records: impl Iterator<Item = (Position, &'r [u8])>,
        size: usize,
    ) -> Result<()> {
        let share = size / (size / self.bucket_size + 1) + 1;
        let (mut records, mut first_start) = (records.peekable(), Some(start));
        while let Some(&(position, _)) = records.peek() {
            let bucket = self.new_bucket(first_start.take().unwrap_or(Slot { position, ..start }));
            let mut log = Appender::open(&self.logs, bucket)?;
            while let Some((position, record)) = records.next_if(|_| log.bucket.size < share) {
                log.append(&mut self.logs, position, Some(record))?;
            }
            log.finish(&mut self.logs)?.save(&mut self.directory)?;
        }
        Ok(())
    }
}
