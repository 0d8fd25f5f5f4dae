//! Says in the log why messages are parked on their way in.

use std::fmt::Display;
use std::time::{Duration, Instant};

use crate::message::admit::Arrival;

/// A flood of bad messages must not become a flood of log lines; the metrics have the numbers.
const LINES_PER_SECOND: u32 = 20;

pub struct ParkingLog {
    second_began: Instant,
    lines: u32,
}

impl Default for ParkingLog {
    fn default() -> Self {
        Self { second_began: Instant::now(), lines: 0 }
    }
}

impl ParkingLog {
    pub fn note(&mut self, arrival: &Arrival<'_>, why: impl Display) {
        if self.second_began.elapsed() >= Duration::from_secs(1) {
            *self = Self::default();
        }
        self.lines += 1;
        if self.lines <= LINES_PER_SECOND {
            let Arrival { vhost, exchange, adopted_queue: queue, .. } = arrival;
            let routing_key = &*String::from_utf8_lossy(arrival.routing_key);
            tracing::warn!(vhost, exchange, routing_key, queue, %why, "a message cannot be held, and is parked");
        }
    }
}
