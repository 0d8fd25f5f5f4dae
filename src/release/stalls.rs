//! Destinations that cannot take messages now, and when to try them again.
//!
//! Their messages wait in the store's sidings. A round of retries takes only the oldest, since each try may
//! repeat it in the destination's other queues. After a round without a failure, the next takes more.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Item;
use crate::clock::Millis;
use crate::store::Siding;

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
pub const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
const LARGEST_ROUND: usize = 1024;
/// Beyond this many, further destinations stall their whole exchange, which bounds the memory used.
const MAX_STALLS: usize = 4096;

#[derive(Debug)]
struct Stall {
    /// Each item of the running round holds a clone, so the round is over when this is the only one.
    round: Arc<Siding>,
    round_size: usize,
    retry_at: Instant,
    backoff: Duration,
    oldest_due: Millis,
}

impl Stall {
    fn has_in_round(&self, item: &Item) -> bool {
        item.round.as_ref().is_some_and(|round| Arc::ptr_eq(round, &self.round))
    }
}

#[derive(Debug, Default)]
pub struct Stalls {
    stalls: HashMap<Siding, Stall>,
    pub paused: Arc<BTreeSet<String>>,
}

impl Stalls {
    /// Takes note of a siding that has messages. A new one can be tried at once.
    pub fn add(&mut self, siding: &Siding, oldest_due: Millis, now: Instant) {
        match self.stalls.get_mut(siding) {
            Some(stall) => stall.oldest_due = stall.oldest_due.min(oldest_due),
            None => {
                let stall = Stall {
                    round: Arc::new(siding.clone()),
                    round_size: 1,
                    retry_at: now,
                    backoff: FIRST_BACKOFF,
                    oldest_due,
                };
                self.stalls.insert(siding.clone(), stall);
            }
        }
    }

    /// The siding that an item must go to instead of being sent, if any.
    pub fn divert(&mut self, item: &Item, now: Instant) -> Option<Siding> {
        if self.stalls.is_empty() && self.paused.is_empty() {
            return None;
        }
        let fields = item.message.fields();
        let (destination, exchange) = (Siding::for_destination(&fields), Siding::for_exchange(fields.exchange));
        let is_in_the_way = |siding| self.stalls.get(siding).is_some_and(|stall| !stall.has_in_round(item));
        // What waited for its destination is older than all that waits for its exchange.
        let skips_exchange = item.round.as_ref().is_some_and(|round| round.routing_key.is_some());
        let siding = if item.round.is_none() && is_in_the_way(&exchange) {
            exchange
        } else if is_in_the_way(&destination) {
            destination
        } else if self.paused.contains(fields.exchange) {
            if skips_exchange { destination } else { exchange }
        } else if !skips_exchange && is_in_the_way(&exchange) {
            exchange
        } else {
            return None;
        };
        self.add(&siding, fields.due, now);
        Some(siding)
    }

    /// Stalls an item's destination, and says where the item is to wait, and whether the stall is new.
    pub fn fail(&mut self, item: &Item, longest_backoff: Duration, now: Instant) -> (Siding, bool) {
        let fields = item.message.fields();
        let mut siding = Siding::for_destination(&fields);
        if self.stalls.len() >= MAX_STALLS && !self.stalls.contains_key(&siding) {
            siding = Siding::for_exchange(fields.exchange);
        }
        let is_new = !self.stalls.contains_key(&siding);
        self.add(&siding, fields.due, now);
        // Only a round's first failure counts; the items behind it then belong to no round.
        if let Some(stall) = self.stalls.get_mut(&siding).filter(|stall| is_new || stall.has_in_round(item)) {
            let backoff = stall.backoff.min(longest_backoff);
            let round = Arc::new(siding.clone());
            *stall = Stall { round, round_size: 1, retry_at: now + backoff, backoff: 2 * backoff, ..*stall };
        }
        (siding, is_new)
    }

    /// Shortens the backoff of the round that an item was in, since the destination takes messages again.
    pub fn succeed(&mut self, item: &Item) {
        if let Some(stall) = item.round.as_ref().and_then(|round| self.stalls.get_mut(round)) {
            stall.backoff = FIRST_BACKOFF;
        }
    }

    fn idle(&self) -> impl Iterator<Item = &Stall> {
        self.stalls
            .values()
            .filter(|stall| Arc::strong_count(&stall.round) == 1 && !self.paused.contains(&stall.round.exchange))
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.idle().map(|stall| stall.retry_at).min()
    }

    /// The rounds that are due, most overdue first, each with its size.
    pub fn due_rounds(&self, now: Instant, at_most: usize) -> Vec<(Arc<Siding>, usize)> {
        let mut due: Vec<_> = self.idle().filter(|stall| stall.retry_at <= now).collect();
        due.sort_by_key(|stall| stall.retry_at);
        due.into_iter().take(at_most).map(|stall| (stall.round.clone(), stall.round_size)).collect()
    }

    /// Records what a round found. The stall is over once the siding is empty and the destination has proved itself.
    pub fn begin_round(&mut self, siding: &Siding, oldest_due: Option<Millis>, emptied: bool, now: Instant) {
        let Some(stall) = self.stalls.get_mut(siding) else { return };
        match oldest_due {
            Some(due) if !emptied || stall.round_size == 1 => {
                (stall.oldest_due, stall.retry_at) = (due, now);
                stall.round_size = (4 * stall.round_size).min(LARGEST_ROUND);
            }
            _ => drop(self.stalls.remove(siding)),
        }
    }

    /// Of the messages that wait for anything but a pause.
    pub fn oldest_due(&self) -> Option<Millis> {
        self.stalls
            .values()
            .filter(|stall| !self.paused.contains(&stall.round.exchange))
            .map(|stall| stall.oldest_due)
            .min()
    }
}
