//! The release side of the local store.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use async_trait::async_trait;

use super::disk::Slot;
use super::engine::Engine;
use super::ledger::{Book, Ledger};
use super::lookahead::Lookahead;
use crate::clock::Millis;
use crate::message::{Message, Position};
use crate::store::{Budget, Fate, Result, Schedule, Siding};

pub struct LocalSchedule {
    pub vhost: Arc<str>,
    pub lookahead: Arc<Lookahead>,
    pub engine: Engine,
}

#[async_trait]
impl Schedule for LocalSchedule {
    async fn claim_due(&self, now: Millis, budget: Budget) -> Result<Vec<Message>> {
        let (claimed, is_low) = self.lookahead.claim_due(now, budget);
        if is_low {
            self.engine.wake();
        }
        Ok(claimed)
    }

    fn next_due(&self) -> Option<Millis> {
        self.lookahead.next_due()
    }

    async fn changed(&self) {
        self.lookahead.changed.notified().await;
    }

    fn paused(&self) -> Arc<BTreeSet<String>> {
        self.lookahead.paused()
    }

    async fn sidings(&self) -> Result<Vec<(Siding, Millis)>> {
        let vhost = self.vhost.clone();
        self.engine.read(move |ledger| ledger.book(&vhost).sidings()).await
    }

    async fn claim_waiting(&self, siding: &Siding, budget: Budget) -> Result<(Vec<Message>, bool)> {
        let (vhost, siding) = (self.vhost.clone(), siding.clone());
        self.engine.read(move |ledger| ledger.book(&vhost).claim_waiting(&siding, budget)).await
    }

    async fn seal(&self, messages: &[Message]) -> Result<Vec<bool>> {
        let (vhost, messages) = (self.vhost.clone(), messages.to_vec());
        self.engine.change(move |ledger| ledger.book(&vhost).seal(&messages)).await
    }

    fn settle(&self, fates: Vec<(Message, Fate)>) {
        self.engine.settle(Settlement { vhost: self.vhost.clone(), fates: fates.into() });
    }
}

/// Claims to be ended.
pub struct Settlement {
    vhost: Arc<str>,
    fates: VecDeque<(Message, Fate)>,
}

impl Settlement {
    /// After an error, what is left can be applied again.
    pub fn apply(&mut self, ledger: &mut Ledger) -> Result<()> {
        while let Some((message, fate)) = self.fates.front() {
            let holder = ledger.book(&self.vhost).key_holder(&message.fields())?;
            if let Some(claim) = ledger.book(&self.vhost).vhost.lookahead.end_claim(message.position()) {
                let successor = match fate {
                    Fate::Released => None,
                    Fate::Unsent => Some((claim.lane, message.clone())),
                    Fate::Waiting(siding) => {
                        Some((ledger.catalog.siding_lane(&mut ledger.disk, &self.vhost, siding), message.clone()))
                    }
                    Fate::Parked { reason, at, detail } => {
                        Some((ledger.book(&self.vhost).vhost.parked_lane(), message.parked(*reason, *at, detail)))
                    }
                };
                let mut book = ledger.book(&self.vhost);
                book.replace(claim.lane, message, holder, successor.as_ref().map(|(lane, next)| (*lane, next)));
                if successor.is_none() {
                    book.vhost.series(message.fields().exchange).released.inc();
                }
            }
            self.fates.pop_front();
        }
        Ok(())
    }
}

impl Book<'_> {
    /// Reads further ahead, if the lookahead has run low.
    pub fn refill(&mut self, capacity: usize, halted: bool) -> Result<()> {
        while let Some((position, bytes)) = self.vhost.lookahead.shortfall(capacity, halted) {
            let from = Slot { lane: self.vhost.main_lane(), position };
            let (messages, next) =
                self.collect(from, Budget { messages: usize::MAX, bytes }, Position::LAST, |_| true)?;
            self.vhost.lookahead.extend(messages, next);
        }
        Ok(())
    }

    /// The oldest unclaimed messages of a siding, and whether they are the last.
    fn waiting(&mut self, siding: &Siding, budget: Budget) -> Result<(Vec<Message>, bool)> {
        let Some(&lane) = self.vhost.siding_lanes.get(siding) else { return Ok((Vec::new(), true)) };
        let (lookahead, mut position) = (self.vhost.lookahead.clone(), Position::FIRST);
        loop {
            let from = Slot { lane, position };
            match self.collect(from, budget, Position::LAST, |message| !lookahead.is_claimed(message.position()))? {
                (found, Some(next)) if found.is_empty() => position = next,
                (found, next) => return Ok((found, next.is_none())),
            }
        }
    }

    fn sidings(&mut self) -> Result<Vec<(Siding, Millis)>> {
        let mut sidings = Vec::new();
        for siding in self.vhost.siding_lanes.keys().cloned().collect::<Vec<_>>() {
            let (oldest, _) = self.waiting(&siding, Budget { messages: 1, bytes: 1 })?;
            sidings.extend(oldest.first().map(|oldest| (siding, oldest.due())));
        }
        Ok(sidings)
    }

    fn claim_waiting(&mut self, siding: &Siding, budget: Budget) -> Result<(Vec<Message>, bool)> {
        let (messages, are_last) = self.waiting(siding, budget)?;
        for message in &messages {
            self.vhost.lookahead.claim(self.vhost.siding_lanes[siding], message);
        }
        Ok((messages, are_last))
    }

    fn seal(&mut self, messages: &[Message]) -> Result<Vec<bool>> {
        // Every read comes first, so that an error leaves nothing half sealed.
        let holders: Vec<_> =
            messages.iter().map(|message| self.key_holder(&message.fields())).collect::<Result<_>>()?;
        let sealed = messages.iter().zip(holders).map(|(message, holder)| {
            let is_sealed = self.vhost.lookahead.seal(message.position());
            if is_sealed {
                self.release_key(&message.fields(), holder);
            }
            is_sealed
        });
        Ok(sealed.collect())
    }
}
