//! How records lie in redb.
//!
//! A bucket holds one range of a lane as an unsorted log of records and removals, cut into chunks. Adding
//! to it rewrites one chunk, wherever in the range the records fall. It is sorted when it is read, and
//! rewritten when it grows too large or is half dead. An entry is `checksum:4 position:24 kind:1 size:4 [record]`.

use std::ops::Range;

use bytes::BufMut;
use redb::{ReadableTable, Table, TableDefinition};

use super::overlay::{LaneId, Overlay, Patch, Slot, patched};
use crate::codec::{Malformed, Reader};
use crate::message::{Id, Position};
use crate::store::Result;

/// A bucket's first slot.
pub type Start = (LaneId, u64, u128);
/// A bucket's id, size and dead bytes.
pub type Summary = (u64, u64, u64);
/// A bucket's id and a chunk's number.
pub type ChunkKey = (u64, u32);

pub const DIRECTORY: TableDefinition<Start, Summary> = TableDefinition::new("buckets");
pub const CHUNKS: TableDefinition<ChunkKey, &[u8]> = TableDefinition::new("chunks");

/// redb gives a value a power of two of pages, and adds a little to it.
const CHUNK_SIZE: usize = (16 << 10) - 64;
const USUAL_CAPACITY: usize = 6 << 20;
const HEAD_SIZE: usize = 33;
const RECORD: u8 = b'P';
const REMOVAL: u8 = b'R';

fn start_key(Slot { lane, position }: Slot) -> Start {
    (lane, position.due, position.id.0)
}

fn position_of((_, due, id): Start) -> Position {
    Position { due, id: Id(id) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bucket {
    start: Slot,
    id: u64,
    size: usize,
    dead: usize,
}

/// The bucket whose range has `slot`, if any, and where the lane's next bucket starts.
pub fn locate(
    directory: &impl ReadableTable<Start, Summary>,
    slot: Slot,
) -> Result<(Option<Bucket>, Option<Position>)> {
    let key = start_key(slot);
    let mut cursor = directory.upper_bound(std::ops::Bound::Included(key))?;
    let bucket = cursor.peek_prev()?.map(|(start, summary)| (start.value(), summary.value()));
    let bucket = bucket.filter(|(start, _)| start.0 == slot.lane).map(|(start, (id, size, dead))| Bucket {
        start: Slot { lane: slot.lane, position: position_of(start) },
        id,
        size: size as usize,
        dead: dead as usize,
    });
    let next = cursor.peek_next()?.map(|(start, _)| start.value());
    Ok((bucket, next.filter(|start| start.0 == slot.lane).map(position_of)))
}

/// A bucket in memory. Its buffers are reused for the next.
#[derive(Default)]
pub struct Contents {
    of: Option<Bucket>,
    log: Vec<u8>,
    /// The live records in order. An empty range is a removal, until those are weeded out.
    index: Vec<(Position, Range<u32>)>,
}

impl Contents {
    pub fn load(&mut self, chunks: &impl ReadableTable<ChunkKey, &'static [u8]>, bucket: Bucket) -> Result<()> {
        if self.of == Some(bucket) {
            return Ok(());
        }
        self.of = None;
        self.log.clear();
        // One size for all but a huge bucket, so that the buffer is never moved. Untouched pages cost nothing.
        let capacity = bucket.size.max(USUAL_CAPACITY);
        self.log.shrink_to(capacity);
        self.log.reserve_exact(capacity);
        for chunk in chunks.range((bucket.id, 0)..=(bucket.id, u32::MAX))? {
            self.log.extend_from_slice(chunk?.1.value());
        }
        self.build_index(bucket.start.position);
        self.of = Some(bucket);
        Ok(())
    }

    fn build_index(&mut self, start: Position) {
        self.index.clear();
        let mut at = 0;
        while at < self.log.len() {
            let (position, record) = read_entry(&self.log, at).unwrap_or_else(|_| {
                // Bytes that have rotted become one record, which fails its own check and is set aside.
                let end = (at + 1..self.log.len()).find(|&next| read_entry(&self.log, next).is_ok());
                let id = Id(start.id.0.saturating_add(at as u128 + 1));
                (Position { id, ..start }, at..end.unwrap_or(self.log.len()))
            });
            at = record.end;
            self.index.push((position, record.start as u32..record.end as u32));
        }
        // Of several entries for one position, the last counts.
        self.index.sort_unstable_by_key(|(position, record)| (*position, std::cmp::Reverse(record.end)));
        self.index.dedup_by_key(|(position, _)| *position);
        self.index.retain(|(_, record)| !record.is_empty());
    }

    pub fn records_from(&self, from: Position) -> impl Iterator<Item = (Position, &[u8])> {
        let first = self.index.partition_point(|(position, _)| *position < from);
        self.index[first..].iter().map(|(position, at)| (*position, &self.log[at.start as usize..at.end as usize]))
    }
}

fn read_entry(log: &[u8], at: usize) -> std::result::Result<(Position, Range<usize>), Malformed> {
    let mut reader = Reader(&log[at..]);
    let (checksum, head) = (reader.u32()?, reader.take(HEAD_SIZE - 4)?);
    if checksum != crc32fast::hash(head) {
        return Err(Malformed("an entry fails its checksum"));
    }
    let mut head = Reader(head);
    let (position, kind, size) = (Position::read(&mut head)?, head.u8()?, head.u32()?);
    let record = reader.take(if kind == RECORD { size as usize } else { 0 })?;
    Ok((position, at + HEAD_SIZE..at + HEAD_SIZE + record.len()))
}

/// Moves an overlay's slots into the buckets.
pub struct Writer<'t> {
    pub directory: Table<'t, Start, Summary>,
    pub chunks: Table<'t, ChunkKey, &'static [u8]>,
    pub next_id: u64,
    /// What a rewrite makes buckets of.
    pub bucket_size: usize,
}

impl Writer<'_> {
    pub fn apply(&mut self, overlay: &Overlay, contents: &mut Contents) -> Result<()> {
        let mut next = overlay.slots.keys().next();
        while let Some(&first) = next {
            let (bucket, end) = locate(&self.directory, first)?;
            let bucket = bucket.unwrap_or_else(|| self.new_bucket(Slot { position: Position::FIRST, ..first }));
            self.patch(bucket, overlay.range(first, end), contents)?;
            let end = Slot { position: end.unwrap_or(Position::LAST), ..first };
            next = overlay.slots.range(end..).next().map(|(slot, _)| slot);
        }
        Ok(())
    }

    fn new_bucket(&mut self, start: Slot) -> Bucket {
        self.next_id += 1;
        Bucket { start, id: self.next_id, size: 0, dead: 0 }
    }

    fn patch<'o>(
        &mut self,
        bucket: Bucket,
        patches: impl Iterator<Item = (Position, &'o Patch)> + Clone,
        contents: &mut Contents,
    ) -> Result<()> {
        let (mut size, mut dead) = (bucket.size, bucket.dead);
        for (_, patch) in patches.clone() {
            size += HEAD_SIZE + patch.record.as_ref().map_or(0, |record| record.len());
            dead += patch.removed.map_or(0, |removed| 2 * HEAD_SIZE + removed as usize);
        }
        // Buckets that fill at one rate would otherwise all split in the same checkpoint.
        let limit = self.bucket_size + self.bucket_size * (bucket.id * 157 % 256) as usize / 128;
        if size > limit || 2 * dead > size {
            contents.load(&self.chunks, bucket)?;
            let records =
                patched(contents.records_from(Position::FIRST), patches.map(|(at, patch): (_, &Patch)| (at, patch)));
            return self.rewrite(bucket, records, size.saturating_sub(dead));
        }
        let mut log = Log::reopen(&self.chunks, Bucket { dead, ..bucket })?;
        for (position, patch) in patches {
            log.append(&mut self.chunks, position, patch.record.as_deref())?;
        }
        log.finish(self)
    }

    /// Replaces a bucket by as many as `records` fill, which may be none.
    fn rewrite<'r>(
        &mut self,
        old: Bucket,
        records: impl Iterator<Item = (Position, &'r [u8])>,
        live: usize,
    ) -> Result<()> {
        self.chunks.retain_in((old.id, 0)..=(old.id, u32::MAX), |_, _| false)?;
        self.directory.remove(start_key(old.start))?;
        let share =
            live / (live / self.bucket_size + 1 + usize::from(2 * live > self.bucket_size)).min(live.max(1)) + 1;
        let mut log = Log { bucket: self.new_bucket(old.start), tail: Vec::new() };
        for (position, record) in records {
            if log.bucket.size > 0 && log.bucket.size + record.len() / 2 > share {
                let bucket = self.new_bucket(Slot { position, ..old.start });
                std::mem::replace(&mut log, Log { bucket, tail: Vec::new() }).finish(self)?;
            }
            log.append(&mut self.chunks, position, Some(record))?;
        }
        if log.bucket.size > 0 { log.finish(self) } else { Ok(()) }
    }
}

/// The end of a bucket's log, open for appending.
struct Log {
    bucket: Bucket,
    /// The last chunk, which is not full.
    tail: Vec<u8>,
}

impl Log {
    fn reopen(chunks: &Table<'_, ChunkKey, &'static [u8]>, bucket: Bucket) -> Result<Self> {
        let mut log = Self { bucket, tail: Vec::with_capacity(CHUNK_SIZE) };
        if let Some(tail) = chunks.get(log.tail_key())? {
            log.tail.extend_from_slice(tail.value());
        }
        Ok(log)
    }

    fn tail_key(&self) -> ChunkKey {
        (self.bucket.id, (self.bucket.size / CHUNK_SIZE) as u32)
    }

    fn append(
        &mut self,
        chunks: &mut Table<'_, ChunkKey, &'static [u8]>,
        position: Position,
        record: Option<&[u8]>,
    ) -> Result<()> {
        let mut head = [0; HEAD_SIZE];
        let mut fields = &mut head[4..];
        position.write(&mut fields);
        fields.put_u8(if record.is_some() { RECORD } else { REMOVAL });
        fields.put_u32(record.map_or(0, <[u8]>::len) as u32);
        let checksum = crc32fast::hash(&head[4..]);
        head[..4].copy_from_slice(&checksum.to_be_bytes());

        for mut bytes in [&head, record.unwrap_or_default()] {
            while !bytes.is_empty() {
                let key = self.tail_key();
                let (piece, rest) = bytes.split_at(bytes.len().min(CHUNK_SIZE - self.bucket.size % CHUNK_SIZE));
                self.tail.extend_from_slice(piece);
                self.bucket.size += piece.len();
                bytes = rest;
                if self.tail_key() != key {
                    chunks.insert(key, &self.tail[..])?;
                    self.tail.clear();
                }
            }
        }
        Ok(())
    }

    fn finish(self, writer: &mut Writer<'_>) -> Result<()> {
        if !self.tail.is_empty() {
            writer.chunks.insert(self.tail_key(), &self.tail[..])?;
        }
        let Bucket { start, id, size, dead } = self.bucket;
        writer.directory.insert(start_key(start), (id, size as u64, dead as u64))?;
        Ok(())
    }
}
