//! Spaces out the polls of all vhosts, so that an idle sidecar does no more with hundreds of them than with ten.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Interval, MissedTickBehavior};

/// The least time between two polls, in whichever vhosts.
const SPACING: Duration = Duration::from_millis(25);

/// Shared by all vhosts.
#[derive(Clone, Debug)]
pub struct Rounds(Arc<Mutex<Interval>>);

impl Default for Rounds {
    fn default() -> Self {
        let mut turns = tokio::time::interval(SPACING);
        turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self(Arc::new(Mutex::new(turns)))
    }
}

impl Rounds {
    /// Waits for `pause`, and then for those who came earlier. Cancelled, it uses up no turn.
    pub async fn wait(&self, pause: Duration) {
        tokio::time::sleep(pause).await;
        self.0.lock().await.tick().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn those_who_come_together_take_turns() {
        let (began, rounds) = (tokio::time::Instant::now(), Rounds::default());
        futures_util::future::join_all([Duration::ZERO; 5].map(|pause| rounds.wait(pause))).await;
        assert!(began.elapsed() >= 4 * SPACING);
    }
}
