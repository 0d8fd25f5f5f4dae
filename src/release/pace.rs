//! `--max-release-rate`.

use std::num::NonZeroU32;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// Unused allowance is kept for this long, which covers the coarseness of timers.
const BURST: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Pace {
    /// The time that one message uses up.
    interval: Option<Duration>,
    next_turn: Mutex<Instant>,
}

impl Pace {
    pub fn new(per_second: Option<NonZeroU32>) -> Self {
        let interval =
            per_second.map(|rate| Duration::from_secs(1) / rate.get()).filter(|interval| !interval.is_zero());
        Self { interval, next_turn: Mutex::new(Instant::now()) }
    }

    /// How many messages may go now, or else when the next one may.
    pub fn allowance(&self, now: Instant) -> Result<usize, Instant> {
        let Some(interval) = self.interval else { return Ok(usize::MAX) };
        let next_turn = *self.next_turn.lock().expect("no holder panics");
        let unused = now.checked_duration_since(next_turn).ok_or(next_turn)?;
        Ok(1 + (unused.min(BURST).as_nanos() / interval.as_nanos()) as usize)
    }

    pub fn spend(&self, messages: usize, now: Instant) {
        if let Some(interval) = self.interval {
            let mut next_turn = self.next_turn.lock().expect("no holder panics");
            *next_turn = now.checked_sub(BURST).unwrap_or(now).max(*next_turn) + interval * messages as u32;
        }
    }
}
