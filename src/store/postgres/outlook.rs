//! What this sidecar knows of each vhost between queries, so that release asks only when something is due.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::{Notify, watch};

use super::rows::{NewRow, SCHEDULED};
use crate::clock::Millis;
use crate::message::{Id, Position};
use crate::store::Siding;

#[derive(Clone, Copy)]
pub struct Claim {
    pub lease: i64,
    pub due: Millis,
}

pub struct Known {
    /// No unclaimed message is known before this; `None` until the database has been asked. Claims start here,
    /// past the dead index entries of all that was released since the last vacuum.
    pub next: Option<Position>,
    /// The earliest that has turned up since the running survey began, and that it may therefore miss.
    pub since_survey: Position,
    /// Another sidecar has the next message locked, so it is not asked for again before this.
    pub rest_until: Millis,
    pub paused: Arc<BTreeSet<String>>,
    /// Found by the survey, and not yet passed on.
    pub sidings: Vec<(Siding, Millis)>,
    /// What release has in hand.
    pub claims: HashMap<Id, Claim>,
    /// The lease in whose term the vhost was entered in the database.
    pub registered: Option<i64>,
}

impl Known {
    pub fn expect(&mut self, position: Position) {
        self.next = self.next.map(|next| next.min(position));
        self.since_survey = self.since_survey.min(position);
    }
}

pub struct Outlook {
    pub vhost: String,
    known: Mutex<Known>,
    pub changed: Notify,
}

impl Outlook {
    fn new(vhost: &str) -> Self {
        let known = Known {
            next: None,
            since_survey: Position::LAST,
            rest_until: 0,
            paused: Arc::default(),
            sidings: Vec::new(),
            claims: HashMap::new(),
            registered: None,
        };
        Self { vhost: vhost.into(), known: Mutex::new(known), changed: Notify::new() }
    }

    pub fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().expect("no holder panics")
    }

    /// Changes what is known, and wakes release if that concerns it.
    pub fn learn(&self, change: impl FnOnce(&mut Known)) {
        let mut known = self.known();
        let (next, paused) = (known.next, known.paused.clone());
        change(&mut known);
        if known.next != next || known.paused != paused || !known.sidings.is_empty() {
            self.changed.notify_one();
        }
    }
}

#[derive(Default)]
pub struct Outlooks {
    served: Mutex<BTreeMap<String, Arc<Outlook>>>,
    /// The database's vhosts, and those served here.
    pub vhosts: watch::Sender<BTreeSet<String>>,
    /// Asks for a survey ahead of its time.
    pub wanted: Notify,
}

impl Outlooks {
    fn served(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Outlook>>> {
        self.served.lock().expect("no holder panics")
    }

    pub fn open(&self, vhost: &str) -> Arc<Outlook> {
        let outlook = self.served().entry(vhost.into()).or_insert_with(|| Arc::new(Outlook::new(vhost))).clone();
        self.name(vhost);
        self.wanted.notify_one();
        outlook
    }

    pub fn get(&self, vhost: &str) -> Option<Arc<Outlook>> {
        self.served().get(vhost).cloned()
    }

    pub fn all(&self) -> BTreeMap<String, Arc<Outlook>> {
        self.served().clone()
    }

    pub fn forget(&self, vhost: &str) {
        self.served().remove(vhost);
        self.vhosts.send_if_modified(|vhosts| vhosts.remove(vhost));
    }

    fn name(&self, vhost: &str) {
        self.vhosts.send_if_modified(|vhosts| !vhosts.contains(vhost) && vhosts.insert(vhost.into()));
    }

    /// Takes note of rows that this sidecar has committed. The others find them by their surveys.
    pub fn expect(&self, rows: &[NewRow]) {
        let mut earliest = BTreeMap::new();
        for row in rows {
            let position = if row.place() == SCHEDULED { row.message.position() } else { Position::LAST };
            let first = earliest.entry(row.message.fields().vhost).or_insert(position);
            *first = position.min(*first);
        }
        for (vhost, position) in earliest {
            self.name(vhost);
            self.get(vhost).inspect(|outlook| outlook.learn(|known| known.expect(position)));
        }
    }
}
