//! Which bucket holds which range of a lane.

use redb::{ReadableTable, Table, TableDefinition};

use super::overlay::{LaneId, Slot};
use crate::message::{Id, Position};
use crate::store::Result;

pub type SlotKey = (LaneId, u64, u128);
/// A bucket's id, size, dead bytes, and the due time and id of its last position.
pub type Summary = (u64, u64, u64, u64, u128);

pub const DIRECTORY: TableDefinition<SlotKey, Summary> = TableDefinition::new("buckets");

pub fn slot_key(Slot { lane, position }: Slot) -> SlotKey {
    (lane, position.due, position.id.0)
}

fn slot_of((lane, due, id): SlotKey) -> Slot {
    Slot { lane, position: Position { due, id: Id(id) } }
}

/// Holds a lane from `start` up to the next bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bucket {
    pub start: Slot,
    /// No entry lies beyond this.
    pub last: Position,
    pub id: u64,
    /// The length of its log.
    pub size: usize,
    /// How much of that is removals, and the records that they remove.
    pub dead: usize,
}

impl Bucket {
    fn read(start: SlotKey, (id, size, dead, due, last_id): Summary) -> Self {
        let last = Position { due, id: Id(last_id) };
        Self { start: slot_of(start), last, id, size: size as usize, dead: dead as usize }
    }

    pub fn save(self, directory: &mut Table<'_, SlotKey, Summary>) -> Result<()> {
        let Self { start, last, id, size, dead } = self;
        directory.insert(slot_key(start), (id, size as u64, dead as u64, last.due, last.id.0))?;
        Ok(())
    }
}

/// The bucket whose range has `slot`, if any, and where the lane's next bucket starts.
pub fn locate(
    directory: &impl ReadableTable<SlotKey, Summary>,
    slot: Slot,
) -> Result<(Option<Bucket>, Option<Position>)> {
    let mut cursor = directory.upper_bound(std::ops::Bound::Included(slot_key(slot)))?;
    let bucket = cursor.peek_prev()?.map(|(start, summary)| Bucket::read(start.value(), summary.value()));
    let next = cursor.peek_next()?.map(|(start, _)| slot_of(start.value()));
    Ok((
        bucket.filter(|bucket| bucket.start.lane == slot.lane),
        next.filter(|next| next.lane == slot.lane).map(|next| next.position),
    ))
}
