//! One publisher's keyed messages, which it later replaces or cancels.

use rand::Rng;
use rand::rngs::SmallRng;

use crate::ledger::{Ledger, Stamp, now_micros};
use crate::load::Load;
use crate::template::{Action, Message};

/// Enough that a message has often been in the store for a while when it is revoked.
const REMEMBERED: usize = 1000;

pub struct Keys {
    /// A key, and the latest message under it.
    slots: Vec<Option<(u64, Stamp)>>,
    /// A message that is due within this many milliseconds is left alone, so that the outcome is never in doubt.
    margin: u64,
}

impl Keys {
    pub fn new(load: &Load) -> Self {
        let slots = if load.key_churn_percent > 0 { REMEMBERED } else { 0 };
        Self { slots: vec![None; slots], margin: load.delay.map_or(0, |delay| delay.longest / 4) }
    }

    /// A replace, a cancel or a message under a new key, entered in the ledger.
    pub fn next(&mut self, delay: u64, ledger: &Ledger, random: &mut SmallRng) -> Message {
        // With less, the broker could expire it from an adopted queue before Holdover has seen its key.
        let delay_millis = delay.max(self.margin);
        let message = |stamp, action| Message { stamp, delay_millis, action, is_for_broken_queue: false };

        let (slot, now) = (&mut self.slots[random.random_range(0..REMEMBERED)], now_micros());
        let pending = slot.take().filter(|(_, stamp)| stamp.due_micros > now + self.margin * 1000);
        if let Some((key, stamp)) = pending {
            ledger.revoke(stamp);
            if random.random_ratio(1, 3) {
                return message(stamp, Action::Cancel(key));
            }
        }
        let stamp = ledger.issue(now + delay_millis * 1000);
        let key = pending.map_or(stamp.serial, |(key, _)| key);
        *slot = Some((key, stamp));
        message(stamp, Action::Replace(key))
    }
}
