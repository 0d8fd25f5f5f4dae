//! The changes that are in a journal but not yet in the redb file.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use bytes::{BufMut, Bytes, BytesMut};

use crate::codec::{Malformed, Reader};
use crate::message::Position;

/// What an entry costs in memory beyond its bytes.
const ENTRY_WEIGHT: usize = 128;
/// Small records are copied into blocks of this size. Left in the allocations that they came in, they would
/// make the heap of every thread that reads a socket grow to the size of two overlays.
const SLAB_SIZE: usize = 96 << 10;

/// Names one sequence of records in due order.
pub type LaneId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    pub lane: LaneId,
    pub position: Position,
}

impl Slot {
    pub fn read(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self { lane: reader.u64()?, position: Position::read(reader)? })
    }

    pub fn write(self, out: &mut Vec<u8>) {
        out.put_u64(self.lane);
        self.position.write(out);
    }
}

/// What has happened to one slot.
#[derive(Clone, Debug, Default)]
pub struct Patch {
    /// The size of the record that the slot had below this overlay.
    pub removed: Option<u32>,
    pub record: Option<Bytes>,
}

impl Patch {
    /// By how much this changes the number of records.
    pub fn growth(&self) -> i64 {
        i64::from(self.record.is_some()) - i64::from(self.removed.is_some())
    }
}

#[derive(Clone, Debug)]
pub struct Overlay {
    /// Counts up with each overlay. The file records the last one that it holds.
    pub generation: u64,
    pub slots: BTreeMap<Slot, Patch>,
    pub rows: BTreeMap<Box<[u8]>, Option<Box<[u8]>>>,
    /// Roughly the memory used.
    pub weight: usize,
    slab: BytesMut,
}

impl Overlay {
    pub fn new(generation: u64) -> Self {
        Self { generation, slots: BTreeMap::new(), rows: BTreeMap::new(), weight: 0, slab: BytesMut::new() }
    }

    pub fn put(&mut self, slot: Slot, mut record: Bytes) {
        self.weight += ENTRY_WEIGHT + record.len();
        if record.len() <= SLAB_SIZE / 4 {
            if record.len() > self.slab.capacity() {
                self.weight += std::mem::replace(&mut self.slab, BytesMut::with_capacity(SLAB_SIZE)).capacity();
            }
            self.slab.extend_from_slice(&record);
            record = self.slab.split().freeze();
        }
        self.slots.entry(slot).or_default().record = Some(record);
    }

    pub fn remove(&mut self, slot: Slot, size: u32) {
        match self.slots.entry(slot) {
            Entry::Occupied(mut entry) => {
                self.weight -= entry.get_mut().record.take().map_or(0, |record| ENTRY_WEIGHT + record.len());
                // A record that comes and goes within one overlay never reaches the file.
                if entry.get().removed.is_none() {
                    entry.remove();
                }
            }
            Entry::Vacant(entry) => {
                entry.insert(Patch { removed: Some(size), record: None });
                // Dead records weigh too: readers step over them, and their disk space is not yet free.
                self.weight += ENTRY_WEIGHT + size as usize / 4;
            }
        }
    }

    pub fn set_row(&mut self, name: &[u8], value: Option<&[u8]>) {
        if self.rows.insert(name.into(), value.map(Into::into)).is_none() {
            self.weight += ENTRY_WEIGHT + name.len() + value.map_or(0, <[u8]>::len);
        }
    }

    /// The patches of a lane from `from` on, up to `end` if there is one.
    pub fn range(&self, from: Slot, end: Option<Position>) -> impl Iterator<Item = (Position, &Patch)> + Clone {
        let end = Slot { lane: from.lane, position: end.unwrap_or(Position::LAST) };
        self.slots.range(from.min(end)..end).map(|(slot, patch)| (slot.position, patch))
    }
}

/// Records in order, with patches in order laid over them.
pub fn patched<'a>(
    records: impl Iterator<Item = (Position, &'a [u8])>,
    patches: impl Iterator<Item = (Position, &'a Patch)>,
) -> impl Iterator<Item = (Position, &'a [u8])> {
    let (mut records, mut patches) = (records.peekable(), patches.peekable());
    std::iter::from_fn(move || {
        loop {
            let next_record = records.peek().map(|(position, _)| *position);
            let Some((position, patch)) = patches.next_if(|(at, _)| next_record.is_none_or(|next| *at <= next)) else {
                return records.next();
            };
            records.next_if(|(at, _)| *at == position);
            if let Some(record) = &patch.record {
                return Some((position, &record[..]));
            }
        }
    })
}
