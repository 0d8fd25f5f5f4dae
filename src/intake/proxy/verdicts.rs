//! What the broker has lately said about one client's publishes. Pure: it is given the time.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

/// A revoked permission takes effect within this time.
const GRANT_LIFE: Duration = Duration::from_secs(4);
/// For at most this long after another sidecar makes an exchange delayed, its messages are still forwarded.
const PLAIN_LIFE: Duration = Duration::from_millis(900);
const MAX_ENTRIES: usize = 4096;

/// All that the broker's checks look at, but for the size.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Shape<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    /// Only the properties that can get a publish refused.
    pub properties: &'a [u8],
}

#[derive(Debug, Default)]
pub struct Verdicts {
    topology_changes: u64,
    /// Whether each exchange is delayed, and since when that is known.
    exchanges: HashMap<Box<[u8]>, (bool, Instant)>,
    /// When each shape was agreed to, by a hash with a secret key.
    grants: HashMap<u64, Instant>,
    hasher: RandomState,
}

impl Verdicts {
    /// Forgets everything if the count has moved.
    pub fn follow(&mut self, topology_changes: u64) {
        if self.topology_changes != topology_changes {
            *self = Self { topology_changes, ..Self::default() };
        }
    }

    /// A yes may be old: the grant that must follow checks it again.
    pub fn is_delayed(&self, exchange: &[u8], now: Instant) -> Option<bool> {
        self.exchanges
            .get(exchange)
            .filter(|(delayed, at)| *delayed || now - *at < PLAIN_LIFE)
            .map(|(delayed, _)| *delayed)
    }

    pub fn set_delayed(&mut self, exchange: &[u8], delayed: bool, asked_at: Instant) {
        if self.exchanges.len() >= MAX_ENTRIES {
            self.exchanges.clear();
        }
        self.exchanges.insert(exchange.into(), (delayed, asked_at));
    }

    pub fn is_granted(&self, shape: Shape<'_>, now: Instant) -> bool {
        self.grants.get(&self.hasher.hash_one(shape)).is_some_and(|at| now - *at < GRANT_LIFE)
    }

    pub fn grant(&mut self, shape: Shape<'_>, asked_at: Instant) {
        if self.grants.len() >= MAX_ENTRIES {
            self.grants.clear();
        }
        self.grants.insert(self.hasher.hash_one(shape), asked_at);
    }
}
