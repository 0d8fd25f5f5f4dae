//! Moves an overlay's slots into the buckets. A bucket is rewritten when it grows too large or is half dead.

use redb::Table;

use super::directory::{Bucket, SlotKey, Summary, locate, slot_key};
use super::log::{Appender, Contents, HEAD_SIZE, WritableLogs, beyond_all_entries};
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

    /// A bucket for what comes after all that `bucket` has, so that neither a run of equal delays nor a huge record
    /// is rewritten again and again.
    fn sequel(&mut self, bucket: Bucket, overlay: &Overlay, end: Option<Position>) -> Option<Bucket> {
        let start = Slot { position: beyond_all_entries(bucket), ..bucket.start };
        let (beyond, half) = (added(overlay.range(start, end)), self.bucket_size / 2);
        let is_worth_it = beyond > half && bucket.size > half || beyond > 0 && bucket.size > self.limit(bucket);
        is_worth_it.then(|| self.new_bucket(start))
    }

    /// Varies, since buckets that fill at one rate would otherwise all split in the same checkpoint.
    fn limit(&self, bucket: Bucket) -> usize {
        self.bucket_size + self.bucket_size * (bucket.id * 157 % 256) as usize / 256
    }

    fn patch<'o>(
        &mut self,
        bucket: Bucket,
        patches: impl Iterator<Item = (Position, &'o Patch)> + Clone,
    ) -> Result<()> {
        let size = bucket.size + added(patches.clone());
        let removed = patches.clone().filter_map(|(_, patch)| patch.removed);
        let dead = bucket.dead + removed.map(|removed| 2 * HEAD_SIZE + removed as usize).sum::<usize>();
        if size == bucket.size {
            return Ok(());
        }
        if size > self.limit(bucket) || 2 * dead > size {
            let mut old = std::mem::take(self.scratch);
            old.extract(&mut self.logs, bucket)?;
            self.directory.remove(slot_key(bucket.start))?;
            // Shortens the patches' lifetime to that of the old records.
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
        // A huge record gets a bucket to itself.
        let fits = |bucket: Bucket, record: &[u8]| bucket.size == 0 || bucket.size + record.len() / 2 <= share;
        let (mut records, mut first_start) = (records.peekable(), Some(start));
        while let Some(&(position, _)) = records.peek() {
            let bucket = self.new_bucket(first_start.take().unwrap_or(Slot { position, ..start }));
            let mut log = Appender::open(&self.logs, bucket)?;
            while let Some((position, record)) = records.next_if(|(_, record)| fits(log.bucket, record)) {
                log.append(&mut self.logs, position, Some(record))?;
            }
            log.finish(&mut self.logs)?.save(&mut self.directory)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use redb::backends::InMemoryBackend;

    use super::super::directory::DIRECTORY;
    use super::super::log::{CHUNKS, TAILS};
    use super::*;

    const BUCKET: usize = 10_000;

    fn slot(due: u64) -> Slot {
        Slot { lane: 0, position: Position::start_of(due) }
    }

    /// Takes in each round of due times and sizes, and returns the ids of the bucket that has `watched` after each.
    fn ids_after(rounds: impl Iterator<Item = Vec<(u64, usize)>>, watched: u64) -> Vec<u64> {
        let database = redb::Database::builder().create_with_backend(InMemoryBackend::new()).unwrap();
        let transaction = database.begin_write().unwrap();
        let (chunks, tails) = (transaction.open_table(CHUNKS).unwrap(), transaction.open_table(TAILS).unwrap());
        let mut writer = Writer {
            directory: transaction.open_table(DIRECTORY).unwrap(),
            logs: WritableLogs { chunks, tails },
            last_id: 0,
            bucket_size: BUCKET,
            scratch: &mut Contents::default(),
        };
        let take_in = |round: Vec<_>| {
            let mut overlay = Overlay::new(0);
            round.into_iter().for_each(|(due, size)| overlay.put(slot(due), vec![0; size].into()));
            writer.apply(&overlay).unwrap();
            locate(&writer.directory, slot(watched)).unwrap().0.unwrap().id
        };
        rounds.map(take_in).collect()
    }

    #[test]
    fn a_huge_record_is_not_rewritten_for_the_small_ones_that_land_around_it() {
        let first = vec![(1, 10), (100, 5 * BUCKET), (200, 10)];
        let later = (1..10).map(|n| vec![(1 + n, 10), (110 - n, 10)]);
        let ids = ids_after([first].into_iter().chain(later), 100);
        assert_eq!(ids, [ids[0]; 10]);
    }

    #[test]
    fn records_that_come_in_due_order_are_written_once() {
        let rounds = (0..10).map(|round| (0..8).map(|n| (8 * round + n, BUCKET / 10)).collect());
        let ids = ids_after(rounds, 0);
        assert_eq!(ids, [ids[0]; 10]);
    }
}
