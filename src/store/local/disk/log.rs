//! A bucket's bytes in redb: an unsorted log of records and removals, sorted when it is read.
//!
//! An entry is `checksum:4 position:24 kind:1 size:4 [record]`. The log is cut into chunks, which are written once,
//! and a short tail, which is all that an append rewrites.

use std::ops::{Range, RangeInclusive};

use bytes::BufMut;
use redb::{ReadOnlyTable, ReadableTable, Table, TableDefinition};

use super::directory::{Bucket, SlotKey, slot_key};
use crate::codec::{Malformed, Reader};
use crate::message::{Id, Position};
use crate::store::Result;

/// A bucket's id, and where in its log a chunk starts.
type ChunkKey = (u64, u32);

pub const CHUNKS: TableDefinition<ChunkKey, &[u8]> = TableDefinition::new("chunks");
/// Apart from the chunks and in the buckets' order, so that a checkpoint rewrites few pages, side by side.
pub const TAILS: TableDefinition<SlotKey, &[u8]> = TableDefinition::new("tails");

/// redb gives a value a power of two of pages, and adds a little to it.
const PAGE_OVERHEAD: usize = 64;
const SMALLEST_CHUNK: usize = (8 << 10) - PAGE_OVERHEAD;
const LARGEST_CHUNK: usize = (64 << 10) - PAGE_OVERHEAD;
const USUAL_CAPACITY: usize = 6 << 20;
pub const HEAD_SIZE: usize = 33;
const RECORD: u8 = b'P';
const REMOVAL: u8 = b'R';

pub struct ReadOnlyLogs {
    pub chunks: ReadOnlyTable<ChunkKey, &'static [u8]>,
    pub tails: ReadOnlyTable<SlotKey, &'static [u8]>,
}

pub struct WritableLogs<'t> {
    pub chunks: Table<'t, ChunkKey, &'static [u8]>,
    pub tails: Table<'t, SlotKey, &'static [u8]>,
}

fn chunks_of(bucket: Bucket) -> RangeInclusive<ChunkKey> {
    (bucket.id, 0)..=(bucket.id, u32::MAX)
}

/// The end of a bucket's log, open for appending.
pub struct Appender {
    pub bucket: Bucket,
    /// What is in no chunk yet.
    tail: Vec<u8>,
}

impl Appender {
    pub fn open(logs: &WritableLogs<'_>, bucket: Bucket) -> Result<Self> {
        let mut tail = Vec::with_capacity(LARGEST_CHUNK);
        logs.tails.get(slot_key(bucket.start))?.inspect(|stored| tail.extend_from_slice(stored.value()));
        Ok(Self { bucket, tail })
    }

    /// Adds a record, or the removal of one.
    pub fn append(&mut self, logs: &mut WritableLogs<'_>, position: Position, record: Option<&[u8]>) -> Result<()> {
        self.bucket.last = self.bucket.last.max(position);
        for mut bytes in [&entry_head(position, record), record.unwrap_or_default()] {
            while !bytes.is_empty() {
                let (piece, rest) = bytes.split_at(bytes.len().min(LARGEST_CHUNK - self.tail.len()));
                self.tail.extend_from_slice(piece);
                self.bucket.size += piece.len();
                bytes = rest;
                self.cut_chunks(logs, LARGEST_CHUNK)?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self, logs: &mut WritableLogs<'_>) -> Result<Bucket> {
        self.cut_chunks(logs, SMALLEST_CHUNK)?;
        logs.tails.insert(slot_key(self.bucket.start), &self.tail[..])?;
        Ok(self.bucket)
    }

    fn cut_chunks(&mut self, logs: &mut WritableLogs<'_>, at_least: usize) -> Result<()> {
        while self.tail.len() >= at_least {
            let size = (1 << (self.tail.len() + PAGE_OVERHEAD).ilog2()) - PAGE_OVERHEAD;
            logs.chunks.insert((self.bucket.id, (self.bucket.size - self.tail.len()) as u32), &self.tail[..size])?;
            self.tail.drain(..size);
        }
        Ok(())
    }
}

fn entry_head(position: Position, record: Option<&[u8]>) -> [u8; HEAD_SIZE] {
    let mut head = [0; HEAD_SIZE];
    let mut fields = &mut head[4..];
    position.write(&mut fields);
    fields.put_u8(if record.is_some() { RECORD } else { REMOVAL });
    fields.put_u32(record.map_or(0, <[u8]>::len) as u32);
    let checksum = crc32fast::hash(&head[4..]);
    head[..4].copy_from_slice(&checksum.to_be_bytes());
    head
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

/// Leaves room for the positions that rotted entries are given, which count up from the bucket's start.
pub fn beyond_all_entries(bucket: Bucket) -> Position {
    Position { id: Id(bucket.last.id.0.saturating_add(u32::MAX.into())), ..bucket.last }.next()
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
    pub fn load(&mut self, logs: &ReadOnlyLogs, bucket: Bucket) -> Result<()> {
        if self.of != Some(bucket) {
            self.make_room(bucket.size);
            for chunk in logs.chunks.range(chunks_of(bucket))? {
                self.log.extend_from_slice(chunk?.1.value());
            }
            logs.tails.get(slot_key(bucket.start))?.inspect(|tail| self.log.extend_from_slice(tail.value()));
            self.build_index(bucket.start.position);
            self.of = Some(bucket);
        }
        Ok(())
    }

    /// Loads a bucket and deletes its log in one pass, since redb reads what it deletes.
    pub fn extract(&mut self, logs: &mut WritableLogs<'_>, bucket: Bucket) -> Result<()> {
        self.make_room(bucket.size);
        logs.chunks.retain_in(chunks_of(bucket), |_, chunk| {
            self.log.extend_from_slice(chunk);
            false
        })?;
        logs.tails.remove(slot_key(bucket.start))?.inspect(|tail| self.log.extend_from_slice(tail.value()));
        self.build_index(bucket.start.position);
        Ok(())
    }

    fn make_room(&mut self, size: usize) {
        self.of = None;
        self.log.clear();
        // One size for all but a huge bucket, so that the buffer is never moved. Untouched pages cost nothing.
        let capacity = size.max(USUAL_CAPACITY);
        self.log.shrink_to(capacity);
        self.log.reserve_exact(capacity);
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
