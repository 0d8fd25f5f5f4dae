//! Walks the messages that a selector names, in steps short enough for commits to run between them.

use std::sync::Arc;

use super::disk::{LaneId, Slot};
use super::ledger::{Book, Ledger};
use super::rows::{self, Stub};
use crate::message::{Message, ParkReason, Position};
use crate::store::{Budget, Edit, Result, Selector, State};

const STEP: Budget = Budget { messages: 2048, bytes: 1 << 20 };

/// The selected messages of one step.
pub struct Found {
    pub vhost: String,
    pub messages: Vec<(LaneId, Message)>,
}

pub struct Sweep {
    selector: Arc<Selector>,
    from: Position,
    /// Nothing from here on is wanted.
    pub end: Position,
    /// At most this many messages are read in one step.
    pub step_size: usize,
    /// Whether a siding has been read, from which messages can move to lanes that were read before.
    pub met_siding: bool,
    /// The next slot to read; `None` when done.
    next: Option<Slot>,
}

impl Sweep {
    pub fn new(selector: &Selector, from: Position) -> Self {
        let from = from.max(Position::start_of(selector.due_from.unwrap_or(0)));
        let end = selector.due_before.map_or(Position::LAST, Position::start_of);
        Self {
            selector: Arc::new(selector.clone()),
            from,
            end,
            step_size: STEP.messages,
            met_siding: false,
            next: Some(Slot { lane: 0, position: from }),
        }
    }

    /// Lanes are taken in rising order, which meets a message again if it moves into a new siding meanwhile.
    pub fn step(&mut self, ledger: &mut Ledger) -> Result<Option<Found>> {
        let Some(next) = self.next else { return Ok(None) };
        let selector = &*self.selector;
        let by_name = selector.id.is_some() || selector.key.is_some();
        let vhosts = ledger.catalog.vhosts.values().filter(|vhost| {
            selector.vhost.as_ref().is_none_or(|name| *name == vhost.name)
                && selector.exchange.as_ref().is_none_or(|exchange| vhost.has_messages_for(exchange))
        });
        let first_lanes = vhosts.filter_map(|vhost| {
            let has_state =
                |lane| selector.state.is_none_or(|state| (state == State::Parked) == (lane == vhost.parked_lane()));
            let is_wanted = |lane| if by_name { lane == vhost.main_lane() } else { has_state(lane) };
            Some((vhost.lanes().find(|&lane| lane >= next.lane && is_wanted(lane))?, &vhost.name))
        });
        let Some((lane, vhost)) = first_lanes.min().map(|(lane, name)| (lane, name.clone())) else { return Ok(None) };

        let mut book = ledger.book(&vhost);
        self.met_siding |= lane > book.vhost.parked_lane();
        let (messages, resume) = if by_name {
            let mut named = book.named(selector)?;
            named.retain(|(_, message)| message.position() >= self.from && selector.matches(&message.fields()));
            (named, None)
        } else {
            let from = Slot { lane, position: if lane == next.lane { next.position } else { self.from } };
            let budget = Budget { messages: self.step_size.min(STEP.messages), ..STEP };
            let (messages, resume) = book.collect(from, budget, self.end, |message| selector.matches(message))?;
            (messages.into_iter().map(|message| (lane, message)).collect(), resume)
        };
        self.next =
            Some(resume.map_or(Slot { lane: lane + 1, position: self.from }, |position| Slot { lane, position }));
        Ok(Some(Found { vhost, messages }))
    }
}

impl Book<'_> {
    /// The messages with the selector's id or key, found without a scan.
    fn named(&mut self, selector: &Selector) -> Result<Vec<(LaneId, Message)>> {
        if let Some(id) = selector.id {
            let found = self.find(id)?.filter(|(_, message)| message.fields().vhost == self.vhost.name);
            return Ok(found.into_iter().collect());
        }
        let mut named = Vec::new();
        for key in selector.key.iter().filter(|key| key.len() <= crate::codec::SHORT_MAX) {
            for stub in self.disk.view.rows(&rows::key_prefix(&self.vhost.name, key))?.values() {
                named.extend(self.get(Stub::read(stub)?.slot)?);
            }
        }
        Ok(named)
    }

    /// Returns whether the message counts as edited.
    pub fn edit(&mut self, lane: LaneId, message: &Message, edit: Edit) -> Result<bool> {
        let fields = message.fields();
        let is_damaged = fields.parked.is_some_and(|parked| parked.reason == ParkReason::Damaged);
        let successor = match edit {
            Edit::Count => return Ok(true),
            Edit::Cancel | Edit::Drop => None,
            Edit::Reschedule(_) | Edit::Replay if is_damaged => return Ok(false),
            Edit::Reschedule(due) if due != fields.due || message.is_parked() => Some(message.rescheduled(due)),
            Edit::Replay if message.is_parked() => Some(message.rescheduled(fields.due)),
            // Among these are the ones that this sweep has already moved.
            Edit::Reschedule(_) | Edit::Replay => return Ok(false),
        };
        let holder = self.key_holder(&fields)?;
        if !self.vhost.lookahead.withdraw(fields.position()) {
            return Ok(false);
        }
        self.replace(lane, message, holder, successor.as_ref().map(|next| (self.lane_for(next), next)));
        match edit {
            Edit::Cancel => self.vhost.series(fields.exchange).cancelled.inc(),
            Edit::Drop => self.vhost.series(fields.exchange).dropped.inc(),
            _ => {}
        }
        Ok(true)
    }
}
