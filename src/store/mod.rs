//! Where messages wait. Intake and administration use a [`Store`]; release uses its [`Schedule`]s.

mod error;
pub mod local;
pub mod postgres;
mod selector;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use tokio::sync::watch;

pub use error::StoreError;
pub use selector::{Selector, State};

use crate::clock::Millis;
use crate::message::{Fields, Message, Operation, ParkReason, Position};
use crate::status::Backlog;

pub type Result<T> = std::result::Result<T, StoreError>;

#[async_trait]
pub trait Store: Send + Sync {
    /// Carries out operations in order, and returns once they are durable. A blocked store makes it wait, unless
    /// they are all cancels or fit a small reserve.
    async fn write(&self, operations: Vec<Operation>) -> Result<()>;

    /// Whether every sidecar sees these same messages and notes, so that keys need no owner.
    fn is_shared(&self) -> bool {
        false
    }

    /// Why the store takes no messages, while it takes none.
    fn blocked(&self) -> watch::Receiver<Option<String>>;

    /// The vhosts that have had a message or a schedule, and are not forgotten.
    fn vhosts(&self) -> watch::Receiver<BTreeSet<String>>;

    /// The release side of a vhost. A sidecar has one user of it at a time.
    async fn schedule(&self, vhost: &str) -> Result<Arc<dyn Schedule>>;

    /// Forgets a vhost if it holds nothing, and says whether it did.
    async fn forget(&self, vhost: &str) -> Result<bool>;

    /// Kept counts, by vhost and exchange.
    async fn backlogs(&self) -> Result<Vec<Backlog>>;

    /// Pending messages by due time: first those before `bins`, then each bin's, then those after.
    async fn histogram(&self, vhost: Option<&str>, bins: Bins) -> Result<Vec<u64>>;

    /// The first `limit` selected messages from `from` on, in due order, each with its body cut to `body_limit`.
    async fn list(&self, selector: &Selector, from: Position, limit: usize, body_limit: usize) -> Result<Vec<Listed>>;

    /// Changes the selected messages durably, and counts them. Passes over any whose release has begun.
    async fn edit(&self, selector: &Selector, edit: Edit) -> Result<u64>;

    /// Every message as of one moment, parked ones included, in no set order.
    async fn export(&self) -> Result<BoxStream<'static, Result<Vec<Message>>>>;

    /// Adds the messages whose id and key are both new, and counts them.
    async fn import(&self, messages: Vec<Message>) -> Result<u64>;

    /// Stops or resumes release to an exchange.
    async fn set_paused(&self, vhost: &str, exchange: &str, paused: bool) -> Result<()>;

    /// Each paused exchange, after its vhost.
    async fn paused(&self) -> Result<Vec<(String, String)>>;

    /// A small named value that outlives the process.
    async fn note(&self, name: &str) -> Result<Option<String>>;

    async fn set_note(&self, name: &str, value: Option<&str>) -> Result<()>;

    /// Makes everything durable, and lets go of the storage.
    async fn close(&self) -> Result<()>;
}

/// One vhost's messages in due order.
///
/// A claimed message stays stored until it is settled, but is not handed out again. One with a key can
/// still be cancelled or replaced until it is sealed.
#[async_trait]
pub trait Schedule: Send + Sync {
    /// Claims the oldest messages that are due by `now`. Never waits for a disk to sync.
    async fn claim_due(&self, now: Millis, budget: Budget) -> Result<Vec<Message>>;

    /// When [`Schedule::claim_due`] will next have something, as far as is known.
    fn next_due(&self) -> Option<Millis>;

    /// Returns once `next_due` or `paused` may have changed. Cancel safe.
    async fn changed(&self);

    /// The exchanges to which release is paused.
    fn paused(&self) -> Arc<BTreeSet<String>>;

    /// The sidings that hold messages, each with its earliest due time.
    async fn sidings(&self) -> Result<Vec<(Siding, Millis)>>;

    /// Sidings that have turned up since the last call. With a shared store, other sidecars may have filled them.
    fn take_found_sidings(&self) -> Vec<(Siding, Millis)> {
        Vec::new()
    }

    /// Claims the oldest messages of a siding, and says whether that left none unclaimed.
    /// Takes effect after every earlier [`Schedule::settle`].
    async fn claim_waiting(&self, siding: &Siding, budget: Budget) -> Result<(Vec<Message>, bool)>;

    /// Durably puts claimed messages beyond the reach of their keys. `false` for one that was taken back first.
    async fn seal(&self, messages: &[Message]) -> Result<Vec<bool>>;

    /// Ends claims. Does not wait: if a crash undoes this, the messages are released again.
    fn settle(&self, fates: Vec<(Message, Fate)>);
}

/// How much to hand out at once. A message that alone exceeds `bytes` still goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub messages: usize,
    pub bytes: usize,
}

impl Budget {
    pub fn is_spent(self) -> bool {
        self.messages == 0 || self.bytes == 0
    }

    pub fn spend(&mut self, bytes: usize) {
        self.messages = self.messages.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(bytes);
    }
}

/// Where overdue messages wait for a destination, or a whole exchange, that cannot take them now.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Siding {
    pub exchange: String,
    pub routing_key: Option<Vec<u8>>,
}

impl Siding {
    pub fn for_exchange(exchange: &str) -> Self {
        Self { exchange: exchange.into(), routing_key: None }
    }

    pub fn for_destination(message: &Fields<'_>) -> Self {
        Self { exchange: message.exchange.into(), routing_key: Some(message.routing_key.into()) }
    }
}

/// How a claim ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    Released,
    Parked {
        reason: ParkReason,
        at: Millis,
        detail: String,
    },
    Waiting(Siding),
    /// It goes back to where it was claimed from.
    Unsent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    /// Changes nothing, but counts.
    Count,
    /// Removes, and counts as cancelled.
    Cancel,
    /// Removes, and counts as dropped.
    Drop,
    /// Makes pending at a new due time.
    Reschedule(Millis),
    /// Makes a parked message pending at its old due time.
    Replay,
}

/// Equal spans of whole minutes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bins {
    /// Minutes since the epoch.
    pub first_minute: u64,
    pub minutes_each: u64,
    pub count: usize,
}

impl Bins {
    /// Where a minute is counted in the answer of [`Store::histogram`].
    pub fn index(self, minute: u64) -> usize {
        let bin = minute.checked_sub(self.first_minute).map(|after| after / self.minutes_each.max(1));
        bin.map_or(0, |bin| bin.min(self.count as u64) as usize + 1)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    /// With only the start of its body.
    pub message: Message,
    pub body_size: usize,
}

impl Listed {
    pub fn new(message: &Message, body_limit: usize) -> Self {
        let fields = message.fields();
        let body = &fields.body[..fields.body.len().min(body_limit)];
        Self { message: Message::new(Fields { body, ..fields }), body_size: fields.body.len() }
    }
}
