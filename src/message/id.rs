//! Message ids, which sort by first due time and then by arrival.

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::clock::{Millis, Now};

const ORIGIN_BITS: u32 = 32;
const ARRIVAL_BITS: u32 = 52;

/// 44 bits of first due time, 52 of arrival in microseconds, and 32 that name the process.
///
/// The due time lets a store find a message by its id with no index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u128);

impl Id {
    pub fn first_due(self) -> Millis {
        (self.0 >> (ARRIVAL_BITS + ORIGIN_BITS)) as Millis
    }

    pub fn arrival(self) -> Millis {
        ((self.0 >> ORIGIN_BITS) as u64 & ((1 << ARRIVAL_BITS) - 1)) / 1000
    }

    /// The text of `x-holdover-id`. Written out because every release needs it.
    pub fn hex(self) -> [u8; 32] {
        std::array::from_fn(|at| b"0123456789abcdef"[(self.0 >> (124 - 4 * at)) as usize & 15])
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("an id is 32 hexadecimal digits, as in the header x-holdover-id")]
pub struct InvalidId;

impl FromStr for Id {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let number = u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 32);
        number.map(Id).ok_or(InvalidId)
    }
}

/// Hands out ids whose arrival part only rises, whatever the clock does.
#[derive(Debug)]
pub struct Ids {
    origin: u32,
    next_arrival: AtomicU64,
}

impl Ids {
    /// `origin` is random, which keeps ids apart across restarts and sidecars.
    pub fn new(origin: u32) -> Self {
        Self { origin, next_arrival: AtomicU64::new(0) }
    }

    pub fn next(&self, due: Millis, now: Now) -> Id {
        self.next_arrival.fetch_max(now.0, Ordering::Relaxed);
        let arrival = self.next_arrival.fetch_add(1, Ordering::Relaxed) & ((1 << ARRIVAL_BITS) - 1);
        let times = u128::from(due) << ARRIVAL_BITS | u128::from(arrival);
        Id(times << ORIGIN_BITS | u128::from(self.origin))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_due_times_keep_arrival_order_when_the_clock_steps_back() {
        let ids = Ids::new(7);
        let first = ids.next(1_800_000_005_000, Now(1_800_000_000_000_000));
        let second = ids.next(1_800_000_005_000, Now(1_799_999_000_000_000));
        assert!(first < second);
        assert_eq!(second.first_due(), 1_800_000_005_000);
        assert_eq!(first.arrival(), 1_800_000_000_000);
    }

    #[test]
    fn the_header_text_names_the_id() {
        let id = Ids::new(0xdead_beef).next(5, Now(9));
        assert_eq!(id.hex(), id.to_string().as_bytes());
        assert_eq!(id.to_string().parse(), Ok(id));
        assert_eq!("abc".parse::<Id>(), Err(InvalidId));
    }
}
