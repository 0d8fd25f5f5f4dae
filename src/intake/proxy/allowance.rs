//! Bounds the memory of held messages that are not yet stored: for one connection, and for all together.

use std::sync::Arc;
use std::time::Duration;

use prometheus::IntGauge;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

/// The largest message that can be held, which is the highest default of `max_message_size`.
pub const MAX_MESSAGE: u64 = 128 << 20;
/// What one connection may have in unfinished messages and open transactions.
pub const PER_CONNECTION: usize = MAX_MESSAGE as usize + (1 << 20);
/// What every connection may use without asking, so that none can hold up small messages.
const FREE: usize = 64 << 10;
/// What all connections share beyond that. One that needs more takes all of it.
const SHARED: usize = 8 << 20;
const STEP: usize = 64 << 10;
/// How long a connection may sit on what it has borrowed while none is left for others.
const LOAN: Duration = Duration::from_secs(10);

pub struct Budget {
    bytes: Arc<Semaphore>,
    /// Each connection that waits for some holds a clone.
    queue: Arc<()>,
}

impl Default for Budget {
    fn default() -> Self {
        Self { bytes: Arc::new(Semaphore::new(SHARED)), queue: Arc::default() }
    }
}

pub struct Allowance {
    shared: Arc<Budget>,
    /// When something was last given back, or first borrowed.
    moved_at: Instant,
    borrowed: Option<OwnedSemaphorePermit>,
    used: usize,
    gauge: IntGauge,
}

impl Allowance {
    pub fn new(shared: Arc<Budget>, gauge: IntGauge) -> Self {
        Self { shared, moved_at: Instant::now(), borrowed: None, used: 0, gauge }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn has_borrowed(&self) -> bool {
        self.borrowed.is_some()
    }

    /// How much more must be borrowed before `bytes` can be used; negative if too much has been.
    fn shortfall(&self, bytes: usize) -> isize {
        let needed = (self.used + bytes).saturating_sub(FREE).next_multiple_of(STEP).min(SHARED);
        needed as isize - self.borrowed.as_ref().map_or(0, OwnedSemaphorePermit::num_permits) as isize
    }

    pub fn try_reserve(&mut self, bytes: usize) -> bool {
        if let Ok(shortfall @ 1..) = u32::try_from(self.shortfall(bytes)) {
            let Ok(more) = self.shared.bytes.clone().try_acquire_many_owned(shortfall) else { return false };
            self.add(more);
        }
        self.used += bytes;
        self.gauge.add(bytes as i64);
        true
    }

    /// Waits for what [`Allowance::try_reserve`] lacked. The result is for [`Allowance::add`].
    pub fn borrow(&self, bytes: usize) -> impl Future<Output = Option<OwnedSemaphorePermit>> + use<> {
        let borrowing = self.shared.bytes.clone().acquire_many_owned(self.shortfall(bytes).max(0) as u32);
        let place = self.shared.queue.clone();
        async move {
            let _place = place;
            borrowing.await.ok()
        }
    }

    /// For a connection with no write under way: ends with `true` once it has kept others waiting for too long.
    pub fn overstays(&self, is_idle: bool) -> impl Future<Output = bool> + use<> {
        let loan = (is_idle && self.has_borrowed()).then(|| (self.shared.clone(), self.moved_at + LOAN));
        async move {
            let Some((shared, due)) = loan else { return false };
            tokio::time::sleep_until(due).await;
            while Arc::strong_count(&shared.queue) == 1 {
                tokio::time::sleep(LOAN / 10).await;
            }
            true
        }
    }

    pub fn add(&mut self, more: OwnedSemaphorePermit) {
        match &mut self.borrowed {
            Some(borrowed) => borrowed.merge(more),
            None => (self.borrowed, self.moved_at) = (Some(more), Instant::now()),
        }
    }

    pub fn release(&mut self, bytes: usize) {
        self.used -= bytes;
        if bytes > 0 {
            self.moved_at = Instant::now();
        }
        self.gauge.sub(bytes as i64);
        let excess = self.shortfall(0).min(0).unsigned_abs();
        self.borrowed.take_if(|borrowed| borrowed.split(excess).is_some() && borrowed.num_permits() == 0);
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.gauge.sub(self.used as i64);
    }
}
