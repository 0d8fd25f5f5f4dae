//! What the broker has lately said about one client's publishes and declarations. It is given the time.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Mutex;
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

/// The `exchange.declare` of a delayed exchange.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Declaration<'a> {
    pub name: &'a [u8],
    pub bits: u8,
    pub arguments: &'a [u8],
}

#[derive(Debug, Default)]
pub struct Verdicts {
    topology_changes: u64,
    /// When each exchange was last found not to be delayed.
    plain: HashMap<Box<[u8]>, Instant>,
    /// When each shape or declaration was agreed to, by a hash with a secret key.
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

    pub fn is_plain(&self, exchange: &[u8], now: Instant) -> bool {
        self.plain.get(exchange).is_some_and(|at| now - *at < PLAIN_LIFE)
    }

    pub fn set_plain(&mut self, exchange: &[u8], asked_at: Instant) {
        if self.plain.len() >= MAX_ENTRIES {
            self.plain.clear();
        }
        self.plain.insert(exchange.into(), asked_at);
    }

    pub fn is_granted(&self, request: impl Hash, now: Instant) -> bool {
        self.grants.get(&self.hasher.hash_one(request)).is_some_and(|at| now - *at < GRANT_LIFE)
    }

    pub fn grant(&mut self, request: impl Hash, asked_at: Instant) {
        if self.grants.len() >= MAX_ENTRIES {
            self.grants.clear();
        }
        self.grants.insert(self.hasher.hash_one(request), asked_at);
    }
}

/// The exchanges that any client has found delayed. Only a hint: it lets many be asked about at once.
#[derive(Debug, Default)]
pub struct Hints {
    delayed: Mutex<HashSet<u64>>,
    hasher: RandomState,
}

impl Hints {
    pub fn suggest_delayed(&self, vhost: &str, exchange: &[u8]) -> bool {
        self.delayed.lock().expect("no holder panics").contains(&self.hasher.hash_one((vhost, exchange)))
    }

    pub fn set(&self, vhost: &str, exchange: &[u8], is_delayed: bool) {
        let (mut delayed, hash) =
            (self.delayed.lock().expect("no holder panics"), self.hasher.hash_one((vhost, exchange)));
        if delayed.len() >= 16 * MAX_ENTRIES {
            delayed.clear();
        }
        if is_delayed {
            delayed.insert(hash)
        } else {
            delayed.remove(&hash)
        };
    }
}
