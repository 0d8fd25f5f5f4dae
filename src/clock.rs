//! The wall clock, which due times refer to.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Milliseconds since the Unix epoch.
pub type Millis = u64;

/// One reading of the clock, in microseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Now(pub u64);

impl Now {
    /// The last millisecond that has begun. Whatever is due by then may be released.
    pub fn floor(self) -> Millis {
        self.0 / 1000
    }

    /// The millisecond that a delay counts from, so that rounding never makes it shorter.
    pub fn ceil(self) -> Millis {
        self.0.div_ceil(1000)
    }

    pub fn until(self, time: Millis) -> Duration {
        Duration::from_micros(time.saturating_mul(1000).saturating_sub(self.0))
    }

    pub fn since(self, time: Millis) -> Duration {
        Duration::from_micros(self.0.saturating_sub(time.saturating_mul(1000)))
    }
}

/// The system's clock. Its clones share an offset, by which a test can step it.
#[derive(Clone, Debug, Default)]
pub struct Clock {
    offset_micros: Arc<AtomicI64>,
}

impl Clock {
    pub fn now(&self) -> Now {
        let system = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let offset = self.offset_micros.load(Ordering::Relaxed);
        Now((system.as_micros() as u64).saturating_add_signed(offset))
    }

    pub fn step(&self, millis: i64) {
        self.offset_micros.fetch_add(millis * 1000, Ordering::Relaxed);
    }
}
