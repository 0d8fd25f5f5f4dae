//! The API's answers, which the command line reads too. `schemas.json` describes each field.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::admin::Text;
use crate::clock::Millis;
use crate::message::{ParkReason, Position};

#[derive(Debug, Serialize, Deserialize)]
pub struct Problem {
    pub error: String,
    pub message: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Stats {
    #[serde(flatten)]
    pub sidecar: Sidecar,
    #[serde(flatten)]
    pub counts: Counts,
    pub exchanges: Vec<Exchange>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sidecar {
    pub instance: String,
    pub version: String,
    pub store_id: String,
    pub default_vhost: String,
    pub now_ms: Millis,
    pub problems: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    pub pending: u64,
    pub pending_bytes: u64,
    pub parked: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.pending += other.pending;
        self.pending_bytes += other.pending_bytes;
        self.parked += other.parked;
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exchange {
    pub vhost: String,
    pub exchange: String,
    #[serde(flatten)]
    pub counts: Counts,
    pub paused: bool,
}

impl Exchange {
    /// One entry for each exchange, in the order of their names, and the totals.
    pub fn merge(entries: impl IntoIterator<Item = Self>) -> (Vec<Self>, Counts) {
        let (mut entries, mut total) = (Vec::from_iter(entries), Counts::default());
        entries.sort_by(|a, b| (&a.vhost, &a.exchange).cmp(&(&b.vhost, &b.exchange)));
        entries.dedup_by(|later, first| {
            let is_same = (&later.vhost, &later.exchange) == (&first.vhost, &first.exchange);
            if is_same {
                first.counts += later.counts;
                first.paused |= later.paused;
            }
            is_same
        });
        entries.iter().for_each(|entry| total += entry.counts);
        (entries, total)
    }
}

#[derive(Debug, Serialize)]
pub struct Histogram {
    pub from_ms: Millis,
    pub step_ms: Millis,
    pub before: u64,
    pub counts: Vec<u64>,
    pub after: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Page {
    pub messages: Vec<MessageView>,
    pub next: Option<String>,
    pub warning: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MessageView {
    pub id: String,
    pub state: String,
    pub due: String,
    pub due_ms: Millis,
    pub vhost: String,
    pub exchange: String,
    pub routing_key: Text,
    pub queue: Option<String>,
    pub key: Option<Text>,
    pub parked: Option<ParkedView>,
    pub properties: Map<String, Value>,
    pub body: Text,
    pub body_size: usize,
    pub body_truncated: bool,
}

impl MessageView {
    /// Continues a list after this message, on any sidecar.
    pub fn cursor(&self) -> String {
        format!("{}-{}", self.due_ms, self.id)
    }

    pub fn position_of(cursor: &str) -> Option<Position> {
        let (due, id) = cursor.split_once('-')?;
        Some(Position { due: due.parse().ok()?, id: id.parse().ok()? })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ParkedView {
    pub reason: ParkReason,
    pub at: String,
    pub detail: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub count: u64,
    pub vhost: Option<String>,
    pub due: Option<String>,
    pub dry_run: bool,
    pub warning: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Pause {
    pub vhost: String,
    pub exchange: String,
    pub paused: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Imported {
    pub imported: u64,
    pub skipped: u64,
    pub ignored: u64,
    pub warning: Option<String>,
}

impl AddAssign for Imported {
    fn add_assign(&mut self, other: Self) {
        self.imported += other.imported;
        self.skipped += other.skipped;
        self.ignored += other.ignored;
        self.warning = other.warning.or(self.warning.take());
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Standing {
    pub vhost: String,
    pub role: OwnerRole,
    pub owner: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OwnerRole {
    Peer,
    Owner,
    Heir,
    Bystander,
}
