//! Drops unroutable messages once they have been parked for long enough. The broker would have, at once.

use std::time::Duration;

use crate::context::Context;
use crate::message::ParkReason;
use crate::store::{Edit, Selector, State};

pub async fn drop_old_unroutable(context: &Context, retention: Duration) {
    loop {
        tokio::time::sleep((retention / 4).clamp(Duration::from_millis(250), Duration::from_secs(600))).await;
        let cutoff = context.clock.now().floor().saturating_sub(retention.as_millis().try_into().unwrap_or(u64::MAX));
        let old = Selector {
            state: Some(State::Parked),
            reason: Some(ParkReason::Unroutable),
            parked_before: Some(cutoff),
            // Follows from the line above, and ends the scan early.
            due_before: Some(cutoff),
            ..Selector::default()
        };
        match context.store.edit(&old, Edit::Drop).await {
            Ok(0) => {}
            Ok(count) => {
                tracing::info!(count, "dropped unroutable messages that were parked for longer than the retention")
            }
            Err(error) => tracing::warn!(%error, "could not drop old unroutable messages"),
        }
    }
}
