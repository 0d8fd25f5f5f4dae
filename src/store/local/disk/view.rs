//! Reading: the redb file with the frozen and the active overlay laid over it.

use std::collections::BTreeMap;
use std::ops::{Bound, ControlFlow};
use std::sync::Arc;

use redb::ReadableTable;

use super::directory::locate;
use super::file::Tables;
use super::log::Contents;
use super::overlay::{LaneId, Overlay, Slot, patched};
use crate::message::Position;
use crate::store::Result;

pub struct View {
    tables: Arc<Tables>,
    pub(super) frozen: Option<Arc<Overlay>>,
    pub(super) active: Overlay,
    /// The bucket read last, which is most often the one read next.
    contents: Contents,
}

impl View {
    pub(super) fn new(tables: Tables, frozen: Option<Arc<Overlay>>, active: Overlay) -> Self {
        Self { tables: Arc::new(tables), frozen, active, contents: Contents::default() }
    }

    /// Moves on to a later state of the file.
    pub(super) fn advance(&mut self, tables: Tables) {
        self.frozen.take_if(|frozen| frozen.generation <= tables.meta.generation);
        self.tables = Arc::new(tables);
    }

    pub(super) fn into_overlays(self) -> (Option<Arc<Overlay>>, Overlay) {
        (self.frozen, self.active)
    }

    /// A view that later changes do not reach. While it lives, redb reuses none of the pages that it sees.
    pub fn snapshot(&self) -> Self {
        let (tables, frozen, active) = (self.tables.clone(), self.frozen.clone(), self.active.clone());
        Self { tables, frozen, active, contents: Contents::default() }
    }

    /// Oldest first.
    fn overlays(&self) -> impl DoubleEndedIterator<Item = &Overlay> {
        self.frozen.as_deref().into_iter().chain([&self.active])
    }

    /// Visits a lane's records in order from `from`, for at most one bucket, so that a call is always short.
    /// Returns where to go on, unless the lane has ended.
    pub fn read(
        &mut self,
        from: Slot,
        mut visit: impl FnMut(Position, &[u8]) -> ControlFlow<()>,
    ) -> Result<Option<Position>> {
        let (bucket, end) = locate(&self.tables.directory, from)?;
        if let Some(bucket) = bucket {
            self.contents.load(&self.tables.logs, bucket)?;
        }
        let stored = bucket.iter().flat_map(|_| self.contents.records_from(from.position));
        let frozen = self.frozen.iter().flat_map(|frozen| frozen.range(from, end));
        let mut records = patched(patched(stored, frozen), self.active.range(from, end));
        let stop = records.find(|(position, record)| visit(*position, record).is_break());
        Ok(match stop {
            Some((position, _)) if records.next().is_some() => Some(position.next()),
            _ => end,
        })
    }

    pub fn row(&self, name: &[u8]) -> Result<Option<Box<[u8]>>> {
        match self.overlays().rev().find_map(|overlay| overlay.rows.get(name)) {
            Some(value) => Ok(value.clone()),
            None => Ok(self.tables.rows.get(name)?.map(|value| value.value().into())),
        }
    }

    /// The rows whose names start with `prefix`, by the rest of their names. For short ranges only.
    pub fn rows(&self, prefix: &[u8]) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
        let mut rows = BTreeMap::new();
        for row in self.tables.rows.range(prefix..)? {
            let (name, value) = row?;
            let Some(rest) = name.value().strip_prefix(prefix) else { break };
            rows.insert(rest.to_vec(), value.value().to_vec());
        }
        for overlay in self.overlays() {
            let range = overlay.rows.range::<[u8], _>((Bound::Included(prefix), Bound::Unbounded));
            for (rest, value) in range.map_while(|(name, value)| Some((name.strip_prefix(prefix)?, value))) {
                match value {
                    Some(value) => rows.insert(rest.to_vec(), value.to_vec()),
                    None => rows.remove(rest),
                };
            }
        }
        Ok(rows)
    }

    /// Reports minutes since the epoch with amounts that add up to the number of records due in each.
    pub fn count_minutes(&self, lane: LaneId, mut add: impl FnMut(u64, i64)) -> Result<()> {
        for row in self.tables.minutes.range((lane, 0)..=(lane, u64::MAX))? {
            let (key, counts) = row?;
            let counts = (key.value().1 * 60..).zip(counts.value());
            counts.filter(|(_, count)| *count > 0).for_each(|(minute, count)| add(minute, count.into()));
        }
        for overlay in self.overlays() {
            let patches = overlay.range(Slot { lane, position: Position::FIRST }, None);
            patches.for_each(|(position, patch)| add(position.due / 60_000, patch.growth()));
        }
        Ok(())
    }
}
