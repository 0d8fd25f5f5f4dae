//! Which messages were sent, which arrived, and how late.

use std::cell::{Cell, RefCell};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use crate::report::Figures;

/// Microseconds since the epoch, by the wall clock, since that is what due times refer to.
pub fn now_micros() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}

/// What each message carries to the consumer.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub serial: u64,
    pub due_micros: u64,
}

impl Stamp {
    pub const SIZE: usize = 16;

    /// For a message that is not meant to arrive. No ledger has such a serial number.
    pub fn unowed(due_micros: u64) -> Self {
        Self { serial: rand::random::<u64>() | 3 << 62, due_micros }
    }

    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        (u128::from(self.serial) << 64 | u128::from(self.due_micros)).to_be_bytes()
    }

    pub fn read(bytes: &[u8]) -> Option<Self> {
        let both = u128::from_be_bytes(*bytes.first_chunk()?);
        Some(Self { serial: (both >> 64) as u64, due_micros: both as u64 })
    }
}

/// The account of one load, shared by its publishers and its consumer.
pub struct Ledger {
    /// Drawn at random, which tells this load's messages from those of any other.
    first_serial: u64,
    sent: Cell<u64>,
    last_due_micros: Cell<u64>,
    arrivals: RefCell<Arrivals>,
}

#[derive(Default)]
struct Arrivals {
    /// One bit for each message, set once it has arrived or was revoked.
    settled: Vec<u64>,
    count: u64,
    repeats: u64,
    early: u64,
    last: Option<Instant>,
    lateness_micros: Vec<i64>,
}

impl Arrivals {
    /// Returns whether the message was still owed.
    fn settle(&mut self, index: u64) -> bool {
        let (word, bit) = (index as usize / 64, 1 << (index % 64));
        self.settled.resize(self.settled.len().max(word + 1), 0);
        let was_owed = self.settled[word] & bit == 0;
        self.settled[word] |= bit;
        self.count += u64::from(was_owed);
        was_owed
    }
}

impl Ledger {
    pub fn new() -> Self {
        Self {
            first_serial: rand::random::<u64>() >> 1,
            sent: Cell::new(0),
            last_due_micros: Cell::new(0),
            arrivals: RefCell::default(),
        }
    }

    /// Enters a message as sent.
    pub fn issue(&self, due_micros: u64) -> Stamp {
        self.last_due_micros.set(self.last_due_micros.get().max(due_micros));
        Stamp { serial: self.first_serial + self.sent.replace(self.sent() + 1), due_micros }
    }

    /// Enters a message as arrived, unless it belongs to another load.
    pub fn receive(&self, stamp: Stamp) {
        let index = stamp.serial.wrapping_sub(self.first_serial);
        if index >= self.sent() {
            return;
        }
        let arrivals = &mut *self.arrivals.borrow_mut();
        if !arrivals.settle(index) {
            arrivals.repeats += 1;
            return;
        }
        let lateness = now_micros() as i64 - stamp.due_micros as i64;
        arrivals.last = Some(Instant::now());
        arrivals.early += u64::from(lateness < 0);
        arrivals.lateness_micros.push(lateness);
    }

    /// Enters a message as cancelled or replaced. Should it arrive after all, it counts as a repeat.
    pub fn revoke(&self, stamp: Stamp) {
        self.arrivals.borrow_mut().settle(stamp.serial - self.first_serial);
    }

    pub fn sent(&self) -> u64 {
        self.sent.get()
    }

    pub fn outstanding(&self) -> u64 {
        self.sent() - self.arrivals.borrow().count
    }

    pub fn repeats(&self) -> u64 {
        self.arrivals.borrow().repeats
    }

    pub fn early(&self) -> u64 {
        self.arrivals.borrow().early
    }

    pub fn last_arrival(&self) -> Option<Instant> {
        self.arrivals.borrow().last
    }

    pub fn is_all_due(&self) -> bool {
        self.last_due_micros.get() <= now_micros()
    }

    /// The lateness of what has arrived since the last call. It includes the way in and the way to the consumer.
    pub fn take_lateness(&self) -> Figures {
        let mut micros = std::mem::take(&mut self.arrivals.borrow_mut().lateness_micros);
        // Selecting, unlike sorting, is too quick to make later arrivals look late.
        let mut percentile = |percent: usize| {
            let rank = (micros.len() * percent).div_ceil(100).checked_sub(1)?;
            Some(*micros.select_nth_unstable(rank).1 as f64 / 1000.0)
        };
        Figures::default()
            .with("p99 late, ms", percentile(99))
            .with("p50, ms", percentile(50))
            .with("max, ms", percentile(100))
            .with("early", self.early() as f64)
    }
}
