//! The start of a vhost's schedule, kept in memory so that release waits for neither disk nor engine.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::Notify;

use super::disk::LaneId;
use crate::clock::Millis;
use crate::message::{Message, Position};
use crate::store::Budget;

/// Claims end only when the engine settles them, so this bounds the queue of settlements.
const MAX_CLAIMS: usize = 8192;

#[derive(Clone, Copy)]
pub struct Claim {
    pub lane: LaneId,
    /// Whether the message can still be taken back.
    revocable: bool,
}

struct State {
    /// Every unclaimed message of the lane before `frontier`, and no other.
    ready: BTreeMap<Position, Message>,
    frontier: Position,
    bytes: usize,
    capacity: usize,
    claims: HashMap<Position, Claim>,
    paused: Arc<BTreeSet<String>>,
    /// The engine can record no more releases.
    halted: bool,
}

impl State {
    fn is_open(&self) -> bool {
        !self.halted && self.claims.len() < MAX_CLAIMS
    }

    fn is_low(&self) -> bool {
        self.frontier != Position::LAST && self.bytes <= self.capacity / 2
    }

    fn add(&mut self, message: Message) {
        self.bytes += message.size();
        self.ready.insert(message.position(), message);
    }

    fn claim(&mut self, lane: LaneId, message: &Message) {
        self.claims.insert(message.position(), Claim { lane, revocable: message.has_key() });
    }
}

pub struct Lookahead {
    pub lane: LaneId,
    state: Mutex<State>,
    pub changed: Notify,
}

impl Lookahead {
    pub fn new(lane: LaneId) -> Self {
        let state = State {
            ready: BTreeMap::new(),
            frontier: Position::FIRST,
            bytes: 0,
            capacity: 0,
            claims: HashMap::new(),
            paused: Arc::default(),
            halted: false,
        };
        Self { lane, state: Mutex::new(state), changed: Notify::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    /// Changes the state, and wakes release if that brings its next turn forward.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let next_turn =
            |state: &State| state.ready.keys().next().filter(|_| state.is_open()).map_or(Millis::MAX, |next| next.due);
        let mut state = self.state();
        let before = next_turn(&state);
        let answer = change(&mut state);
        if next_turn(&state) < before {
            self.changed.notify_one();
        }
        answer
    }

    // What release calls.

    pub fn next_due(&self) -> Option<Millis> {
        let state = self.state();
        state.ready.keys().next().filter(|_| state.is_open()).map(|position| position.due)
    }

    /// Also says whether it is time to read further ahead.
    pub fn claim_due(&self, now: Millis, mut budget: Budget) -> (Vec<Message>, bool) {
        let (mut state, mut claimed) = (self.state(), Vec::new());
        while !budget.is_spent() && state.is_open() {
            let Some(first) = state.ready.first_entry().filter(|first| first.key().due <= now) else { break };
            let message = first.remove();
            budget.spend(message.size());
            state.bytes -= message.size();
            state.claim(self.lane, &message);
            claimed.push(message);
        }
        let is_low = !claimed.is_empty() && state.is_low();
        (claimed, is_low)
    }

    pub fn paused(&self) -> Arc<BTreeSet<String>> {
        self.state().paused.clone()
    }

    // What the engine calls.

    /// Takes note of a message that is now in the lane and unclaimed.
    pub fn offer(&self, message: &Message) {
        self.change(|state| {
            if message.position() >= state.frontier {
                return;
            }
            state.add(message.clone());
            while let Some(last) =
                state.ready.last_entry().filter(|last| state.bytes - last.get().size() > state.capacity)
            {
                state.frontier = *last.key();
                state.bytes -= last.remove().size();
            }
        });
    }

    /// Keeps a message from being released. `false` if it is too late for that.
    pub fn withdraw(&self, position: Position) -> bool {
        self.change(|state| {
            if state.claims.get(&position).is_some_and(|claim| !claim.revocable) {
                return false;
            }
            state.claims.remove(&position);
            state.bytes -= state.ready.remove(&position).map_or(0, |message| message.size());
            true
        })
    }

    /// Where to read on from and how many bytes, if it is time to.
    pub fn shortfall(&self, capacity: usize, halted: bool) -> Option<(Position, usize)> {
        self.change(|state| {
            (state.capacity, state.halted) = (capacity, halted);
            state.is_low().then(|| (state.frontier, capacity - state.bytes))
        })
    }

    /// Adds what was read from the frontier on, up to `next`.
    pub fn extend(&self, messages: Vec<Message>, next: Option<Position>) {
        self.change(|state| {
            state.frontier = next.unwrap_or(Position::LAST);
            for message in messages {
                if !state.claims.contains_key(&message.position()) {
                    state.add(message);
                }
            }
        });
    }

    pub fn is_claimed(&self, position: Position) -> bool {
        self.state().claims.contains_key(&position)
    }

    pub fn claim(&self, lane: LaneId, message: &Message) {
        self.state().claim(lane, message);
    }

    /// Makes a claim final. `false` if it has been withdrawn.
    pub fn seal(&self, position: Position) -> bool {
        self.state().claims.get_mut(&position).is_some_and(|claim| std::mem::take(&mut claim.revocable))
    }

    pub fn end_claim(&self, position: Position) -> Option<Claim> {
        self.change(|state| state.claims.remove(&position))
    }

    pub fn set_paused(&self, exchange: &str, paused: bool) {
        let mut state = self.state();
        let exchanges = Arc::make_mut(&mut state.paused);
        if paused {
            exchanges.insert(exchange.into())
        } else {
            exchanges.remove(exchange)
        };
        self.changed.notify_one();
    }
}
