//! Holds keyed messages until every cancel sent before their due time has had its say.
//!
//! Later messages to the same destination wait here too, to keep their order.

use std::collections::{HashMap, VecDeque};

use super::{Item, Load};
use crate::clock::Millis;
use crate::message::Message;
use crate::store::Siding;

#[derive(Debug, Default)]
pub struct Gate {
    items: VecDeque<Item>,
    /// How many at the front the running check covers.
    in_check: usize,
    destinations: HashMap<Siding, usize>,
    pub load: Load,
}

impl Gate {
    pub fn stops(&self, item: &Item) -> bool {
        let is_behind_one = || {
            !self.items.is_empty() && self.destinations.contains_key(&Siding::for_destination(&item.message.fields()))
        };
        !item.cleared && (item.message.has_key() || is_behind_one())
    }

    pub fn push(&mut self, item: Item) {
        *self.destinations.entry(Siding::for_destination(&item.message.fields())).or_default() += 1;
        self.load.add(&item);
        self.items.push_back(item);
    }

    /// Begins a check, unless one is running or nothing waits. Returns the keyed messages to be sealed.
    pub fn begin_check(&mut self) -> Option<Vec<Message>> {
        if self.in_check > 0 || self.items.is_empty() {
            return None;
        }
        self.in_check = self.items.len();
        Some(self.items.iter().map(|item| &item.message).filter(|message| message.has_key()).cloned().collect())
    }

    /// Hands back what the check covered.
    pub fn end_check(&mut self) -> Vec<Item> {
        let items: Vec<_> = self.items.drain(..std::mem::take(&mut self.in_check)).collect();
        for item in &items {
            self.load.remove(item);
            let destination = Siding::for_destination(&item.message.fields());
            if self.destinations.get_mut(&destination).is_some_and(|count| {
                *count -= 1;
                *count == 0
            }) {
                self.destinations.remove(&destination);
            }
        }
        items
    }

    pub fn oldest_due(&self) -> Option<Millis> {
        self.items.iter().map(|item| item.message.due()).min()
    }

    pub fn into_items(self) -> VecDeque<Item> {
        self.items
    }
}
