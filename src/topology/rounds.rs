//! Spaces out the polls of all vhosts, so that an idle sidecar does no more with hundreds of them than with ten.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The least time between two polls, in whichever vhosts.
const SPACING: Duration = Duration::from_millis(25);

/// Shared by all vhosts.
#[derive(Clone, Debug, Default)]
pub struct Rounds {
    latest_turn: Arc<Mutex<Option<Instant>>>,
}

impl Rounds {
    /// Waits for `pause`, and then for those who came earlier.
    pub async fn wait(&self, pause: Duration) {
        tokio::time::sleep(pause).await;
        tokio::time::sleep_until(self.book(Instant::now()).into()).await;
    }

    fn book(&self, now: Instant) -> Instant {
        let mut latest = self.latest_turn.lock().expect("no holder panics");
        let turn = latest.map_or(now, |latest| now.max(latest + SPACING));
        *latest.insert(turn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_are_spaced_and_unused_ones_are_not_saved_up() {
        let (rounds, start) = (Rounds::default(), Instant::now());
        for now in [start, start + 100 * SPACING] {
            assert_eq!([0; 3].map(|_| rounds.book(now)), [now, now + SPACING, now + 2 * SPACING]);
        }
    }
}
