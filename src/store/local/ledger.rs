//! Putting messages into lanes and taking them out, with their keys, aliases and counts kept in step.

use std::ops::ControlFlow;

use bytes::Bytes;

use super::catalog::{Catalog, Vhost};
use super::disk::{Disk, LaneId, Slot};
use super::rows::{self, Stub};
use crate::codec::Reader;
use crate::message::{Action, Fields, Id, Message, Operation, Position};
use crate::store::{Budget, Result};

pub struct Ledger {
    pub disk: Disk,
    pub catalog: Catalog,
}

/// The ledger, as it concerns one vhost.
pub struct Book<'a> {
    pub disk: &'a mut Disk,
    pub vhost: &'a mut Vhost,
}

/// Whether a message is the one that its key names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyHolder {
    Nobody,
    Itself,
    Another,
}

impl Ledger {
    pub fn book(&mut self, vhost: &str) -> Book<'_> {
        Book { vhost: self.catalog.vhost(&mut self.disk, vhost), disk: &mut self.disk }
    }

    pub fn write(&mut self, operations: Vec<Operation>) -> Result<()> {
        operations.iter().try_for_each(|Operation { action, message }| {
            let fields = message.fields();
            self.book(fields.vhost).write(*action, message, &fields)
        })
    }

    pub fn import(&mut self, messages: Vec<Message>) -> Result<u64> {
        let mut added = 0;
        for message in &messages {
            let fields = message.fields();
            let mut book = self.book(fields.vhost);
            if book.key_holder(&fields)? == KeyHolder::Nobody && book.find(fields.id)?.is_none() {
                book.accept(message, &fields);
                added += 1;
            }
        }
        Ok(added)
    }
}

impl Book<'_> {
    fn write(&mut self, action: Action, message: &Message, fields: &Fields<'_>) -> Result<()> {
        if let Some(key) = rows::key(fields)
            && let Some(holder) = self.disk.view.row(&key)?
        {
            let holder = Stub::read(&holder)?;
            if action == Action::Keep && holder.slot.lane != self.vhost.parked_lane() {
                let series = self.vhost.series(fields.exchange);
                series.accepted.inc();
                series.dropped.inc();
                return Ok(());
            }
            // Sealing takes a message's key away, so one that has its key can always be withdrawn.
            self.vhost.lookahead.withdraw(holder.slot.position);
            self.vacate(holder);
            self.disk.set_row(&key, None);
            self.vhost.series(holder.exchange).cancelled.inc();
        }
        if action != Action::Cancel {
            self.accept(message, fields);
        }
        Ok(())
    }

    fn accept(&mut self, message: &Message, fields: &Fields<'_>) {
        self.insert(self.lane_for(message), message, fields, true);
        self.vhost.series(fields.exchange).accepted.inc();
    }

    pub fn lane_for(&self, message: &Message) -> LaneId {
        if message.is_parked() { self.vhost.parked_lane() } else { self.vhost.main_lane() }
    }

    /// Where a message is if it has no alias.
    fn home(&self, id: Id) -> Slot {
        Slot { lane: self.vhost.main_lane(), position: Position { due: id.first_due(), id } }
    }

    fn insert(&mut self, lane: LaneId, message: &Message, fields: &Fields<'_>, take_key: bool) {
        let slot = Slot { lane, position: fields.position() };
        let stub = Stub { slot, size: message.size(), exchange: fields.exchange };
        self.disk.put(slot, message.record().clone());
        self.vhost.count(stub, 1);
        if let Some(key) = rows::key(fields).filter(|_| take_key) {
            self.disk.set_row(&key, Some(&stub.encode()));
        }
        if slot != self.home(fields.id) {
            let mut value = Vec::new();
            slot.write(&mut value);
            self.disk.set_row(&rows::alias(fields.id), Some(&value));
        }
        if lane == self.vhost.main_lane() {
            self.vhost.lookahead.offer(message);
        }
    }

    fn vacate(&mut self, stub: Stub<'_>) {
        self.disk.remove(stub.slot, stub.size);
        self.vhost.count(stub, -1);
        if stub.slot != self.home(stub.slot.position.id) {
            self.disk.set_row(&rows::alias(stub.slot.position.id), None);
        }
    }

    pub fn key_holder(&self, message: &Fields<'_>) -> Result<KeyHolder> {
        let Some(row) = rows::key(message).map(|key| self.disk.view.row(&key)).transpose()?.flatten() else {
            return Ok(KeyHolder::Nobody);
        };
        Ok(if Stub::read(&row)?.slot.position.id == message.id { KeyHolder::Itself } else { KeyHolder::Another })
    }

    pub fn release_key(&mut self, message: &Fields<'_>, holder: KeyHolder) {
        if let Some(key) = rows::key(message).filter(|_| holder == KeyHolder::Itself) {
            self.disk.set_row(&key, None);
        }
    }

    /// Removes a message that is out of the lookahead, and puts `successor` into its lane if there is one.
    pub fn replace(
        &mut self,
        lane: LaneId,
        message: &Message,
        holder: KeyHolder,
        successor: Option<(LaneId, &Message)>,
    ) {
        let fields = message.fields();
        self.vacate(Stub {
            slot: Slot { lane, position: fields.position() },
            size: message.size(),
            exchange: fields.exchange,
        });
        match successor {
            Some((lane, next)) => self.insert(lane, next, &next.fields(), holder != KeyHolder::Another),
            None => self.release_key(&fields, holder),
        }
    }

    pub fn find(&mut self, id: Id) -> Result<Option<(LaneId, Message)>> {
        let alias = self.disk.view.row(&rows::alias(id))?;
        let slot = alias.map_or(Ok(self.home(id)), |alias| Slot::read(&mut Reader(&alias)))?;
        self.get(slot)
    }

    pub fn get(&mut self, slot: Slot) -> Result<Option<(LaneId, Message)>> {
        let (mut found, _) = self.collect(slot, Budget { messages: 1, bytes: 1 }, slot.position.next(), |_| true)?;
        Ok(found.pop().map(|message| (slot.lane, message)))
    }

    /// Reads the messages before `end` that are `wanted`, for at most one bucket, and says where to go on.
    /// A record that turns out damaged is parked.
    pub fn collect(
        &mut self,
        from: Slot,
        mut budget: Budget,
        end: Position,
        wanted: impl Fn(&Fields<'_>) -> bool,
    ) -> Result<(Vec<Message>, Option<Position>)> {
        let (mut found, mut damaged) = (Vec::new(), Vec::new());
        let next = self.disk.view.read(from, |position, record| {
            if position >= end {
                return ControlFlow::Break(());
            }
            if Fields::read(record).ok().is_none_or(|fields| wanted(&fields)) {
                budget.spend(record.len());
                match Message::decode(Bytes::copy_from_slice(record)) {
                    Ok(message) => found.push(message),
                    Err(why) => {
                        damaged.push((record.to_vec(), Message::damaged(record, &self.vhost.name, position, why)))
                    }
                }
            }
            if budget.is_spent() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        for (record, parked) in damaged {
            self.set_aside(from.lane, &record, &parked)?;
        }
        Ok((found, next.filter(|next| *next < end)))
    }

    fn set_aside(&mut self, lane: LaneId, record: &[u8], parked: &Message) -> Result<()> {
        let fields = parked.fields();
        let readable = Fields::read(record).map(|readable| Fields { id: fields.id, ..readable }).unwrap_or(fields);
        let holder = self.key_holder(&readable)?;
        if self.vhost.lookahead.withdraw(fields.position()) {
            tracing::error!(vhost = fields.vhost, id = %fields.id, "a stored message is damaged, and has been parked");
            self.release_key(&readable, holder);
            self.vacate(Stub {
                slot: Slot { lane, position: fields.position() },
                size: record.len(),
                exchange: fields.exchange,
            });
            self.insert(self.vhost.parked_lane(), parked, &fields, false);
        }
        Ok(())
    }
}
