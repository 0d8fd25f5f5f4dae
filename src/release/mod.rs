//! Publishes each vhost's messages when they fall due, and decides what a failure means for them.
//!
//! The `releaser` does the I/O. It claims from the store and hands messages to the `dispatcher`, which sends
//! them past `stalls` and through the `gate` to the `publisher`. Those four are pure, and are given the time.
//! The `checker` finds out for the gate whether a keyed message has been cancelled.

mod checker;
mod dispatcher;
mod gate;
mod janitor;
mod pace;
mod publisher;
mod releaser;
mod stalls;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

pub use janitor::drop_old_unroutable;
pub use pace::Pace;
pub use releaser::run;

use crate::message::Message;
use crate::store::{Budget, Siding};

#[derive(Clone, Debug)]
pub struct Settings {
    /// For this long after connecting, a message with no route is retried, while clients declare theirs again.
    pub redeclare_grace: Duration,
    /// Shared by all vhosts.
    pub pace: Arc<Pace>,
}

/// A claimed message.
#[derive(Debug)]
struct Item {
    message: Message,
    /// The round of retries that it belongs to, if it came from a siding.
    round: Option<Arc<Siding>>,
    /// Whether it has been through the gate.
    cleared: bool,
    /// Whether it was in flight when the broker refused something, and so must be sent alone.
    suspect: bool,
    /// How often the broker dropped the connection with only this in flight.
    strikes: u8,
}

impl Item {
    fn new(message: Message, round: Option<Arc<Siding>>) -> Self {
        Self { message, round, cleared: false, suspect: false, strikes: 0 }
    }

    fn window(&self) -> Window {
        if self.round.is_some() { Window::Retries } else { Window::OnTime }
    }
}

/// Which window an item counts against. Retries have their own, so that one that hangs holds up nothing on time.
#[derive(Clone, Copy, Debug)]
enum Window {
    OnTime,
    Retries,
}

/// How many messages, and how many bytes, a stage has in hand in each window.
#[derive(Clone, Copy, Debug, Default)]
struct Load {
    messages: [usize; 2],
    bytes: [usize; 2],
}

impl Load {
    fn add(&mut self, item: &Item) {
        self.messages[item.window() as usize] += 1;
        self.bytes[item.window() as usize] += item.message.size();
    }

    fn remove(&mut self, item: &Item) {
        self.messages[item.window() as usize] -= 1;
        self.bytes[item.window() as usize] -= item.message.size();
    }

    fn is_empty(self) -> bool {
        self.messages == [0; 2]
    }

    fn leaves(self, window: Window, budget: Budget) -> Budget {
        Budget {
            messages: budget.messages.saturating_sub(self.messages[window as usize]),
            bytes: budget.bytes.saturating_sub(self.bytes[window as usize]),
        }
    }
}
