//! Checks any store against a simple model, across random operations and reopenings.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use proptest::prelude::*;

use super::*;
use crate::clock::Now;
use crate::message::{Action, Id, Ids};

const VHOSTS: [&str; 2] = ["a", "b"];
const EXCHANGES: [&str; 2] = ["x", ""];
const MINUTE: Millis = 60_000;
const ALL: Budget = Budget { messages: 64, bytes: 1 << 20 };

/// How a test gets at the storage under test.
pub trait Fixture {
    async fn open(&self) -> Arc<dyn Store>;
}

#[derive(Clone, Debug)]
pub struct Spec {
    vhost: usize,
    exchange: usize,
    due: Millis,
    key: Option<(u8, Action)>,
    size: usize,
}

#[derive(Clone, Debug)]
pub enum Step {
    Write(Vec<Spec>),
    /// Claims what is due by a time, and gives the messages these fates in turn.
    Release {
        vhost: usize,
        now: Millis,
        fates: Vec<u8>,
    },
    Edit {
        vhost: usize,
        pick: usize,
        by: u8,
        edit: Edit,
    },
    Reimport,
    Reopen {
        cleanly: bool,
    },
}

pub fn steps() -> impl Strategy<Value = Vec<Step>> {
    let due = || (0..40u64).prop_map(|step| step * MINUTE / 4);
    let action = prop::sample::select(vec![Action::Replace, Action::Keep, Action::Cancel]);
    let size = prop_oneof![20 => 0..300usize, 1 => 10_000..40_000usize];
    let spec = (0..2usize, 0..2usize, due(), prop::option::weighted(0.3, (0..6u8, action)), size)
        .prop_map(|(vhost, exchange, due, key, size)| Spec { vhost, exchange, due, key, size });
    let edit = prop_oneof![Just(Edit::Cancel), Just(Edit::Replay), due().prop_map(Edit::Reschedule)];
    let step = prop_oneof![
        6 => prop::collection::vec(spec, 1..30).prop_map(Step::Write),
        3 => (0..2usize, due(), prop::collection::vec(0..6u8, 1..4)).prop_map(|(vhost, now, fates)| Step::Release { vhost, now, fates }),
        3 => (0..2usize, any::<usize>(), 0..4u8, edit).prop_map(|(vhost, pick, by, edit)| Step::Edit { vhost, pick, by, edit }),
        1 => Just(Step::Reimport),
        2 => any::<bool>().prop_map(|cleanly| Step::Reopen { cleanly }),
    ];
    prop::collection::vec(step, 1..40)
}

#[derive(Default)]
struct Model {
    messages: BTreeMap<Id, Message>,
    waiting: BTreeSet<Id>,
}

impl Model {
    fn sorted(&self, selector: &Selector) -> Vec<Message> {
        let mut found: Vec<_> =
            self.messages.values().filter(|message| selector.matches(&message.fields())).cloned().collect();
        found.sort_by_key(Message::position);
        found
    }

    fn write(&mut self, Operation { action, message }: &Operation) {
        let new = message.fields();
        let has_key = |old: Fields<'_>| {
            new.key.is_some() && (old.vhost, old.exchange, old.key) == (new.vhost, new.exchange, new.key)
        };
        if let Some(old) = self.messages.values().find(|old| has_key(old.fields())) {
            if *action == Action::Keep && !old.is_parked() {
                return;
            }
            self.messages.remove(&old.id());
        }
        if *action != Action::Cancel {
            self.messages.insert(new.id, message.clone());
        }
    }

    fn edit(&mut self, selector: &Selector, edit: Edit) -> u64 {
        let mut edited = 0;
        for message in self.sorted(selector) {
            match edit {
                Edit::Cancel => self.messages.remove(&message.id()),
                Edit::Replay if message.is_parked() => {
                    self.messages.insert(message.id(), message.rescheduled(message.due()))
                }
                Edit::Reschedule(due) if message.is_parked() || due != message.due() => {
                    self.messages.insert(message.id(), message.rescheduled(due))
                }
                _ => continue,
            };
            self.waiting.remove(&message.id());
            edited += 1;
        }
        edited
    }

    fn backlogs(&self) -> Vec<Backlog> {
        let mut backlogs = BTreeMap::new();
        for message in self.messages.values() {
            let Fields { vhost, exchange, .. } = message.fields();
            let empty = Backlog { vhost: vhost.into(), exchange: exchange.into(), ..Backlog::default() };
            let backlog = backlogs.entry((vhost, exchange)).or_insert(empty);
            if message.is_parked() {
                backlog.parked += 1;
            } else {
                backlog.pending += 1;
                backlog.pending_bytes += message.size() as u64;
            }
        }
        backlogs.into_values().collect()
    }
}

fn pending_in(vhost: &str) -> Selector {
    Selector { vhost: Some(vhost.into()), state: Some(State::Pending), ..Selector::default() }
}

/// Claims until `count` messages are in hand.
pub async fn claim(schedule: &dyn Schedule, now: Millis, count: usize) -> Vec<Message> {
    let mut claimed = Vec::new();
    loop {
        let more = schedule.claim_due(now, ALL).await.unwrap();
        if more.is_empty() && claimed.len() >= count {
            return claimed;
        } else if more.is_empty() {
            tokio::time::timeout(Duration::from_secs(20), schedule.changed()).await.expect("more is due");
        }
        claimed.extend(more);
    }
}

async fn release(store: &dyn Store, model: &mut Model, vhost: &str, now: Millis, fates: &[u8]) {
    let (schedule, siding) = (store.schedule(vhost).await.unwrap(), Siding::for_exchange("x"));
    let (waiting, mut due): (Vec<_>, Vec<_>) =
        model.sorted(&pending_in(vhost)).into_iter().partition(|message| model.waiting.contains(&message.id()));
    due.retain(|message| message.due() <= now);
    let oldest: Vec<_> = waiting.first().map(|oldest| (siding.clone(), oldest.due())).into_iter().collect();
    assert_eq!(schedule.sidings().await.unwrap(), oldest);

    let mut claimed = Vec::new();
    loop {
        let (more, are_last) = schedule.claim_waiting(&siding, Budget { messages: 7, ..ALL }).await.unwrap();
        claimed.extend(more);
        if are_last {
            break;
        }
    }
    assert_eq!(claimed, waiting);
    claimed.extend(claim(&*schedule, now, due.len()).await);
    assert_eq!(claimed[waiting.len()..], due);

    let keyed: Vec<_> = claimed.iter().filter(|message| message.has_key()).cloned().collect();
    assert_eq!(schedule.seal(&keyed).await.unwrap(), vec![true; keyed.len()]);
    let fates = claimed.into_iter().zip(fates.iter().cycle()).map(|(message, fate)| {
        let fate = match fate {
            0 => Fate::Unsent,
            1 => {
                model.waiting.insert(message.id());
                Fate::Waiting(siding.clone())
            }
            2 => {
                model.messages.insert(message.id(), message.parked(ParkReason::Refused, now, "no"));
                Fate::Parked { reason: ParkReason::Refused, at: now, detail: "no".into() }
            }
            _ => {
                model.messages.remove(&message.id());
                Fate::Released
            }
        };
        (message, fate)
    });
    schedule.settle(fates.collect());
    // Comes after the settlement, which the write then makes durable.
    schedule.claim_waiting(&Siding::for_exchange("none"), ALL).await.unwrap();
    store.write(Vec::new()).await.unwrap();
}

async fn exported(store: &dyn Store) -> Vec<Message> {
    let mut messages = store.export().await.unwrap().try_concat().await.unwrap();
    messages.sort_by_key(Message::position);
    messages
}

async fn compare(store: &dyn Store, model: &Model) {
    let everything = model.sorted(&Selector::default());
    assert_eq!(exported(store).await, everything);
    assert_eq!(store.backlogs().await.unwrap(), model.backlogs());

    let (mut listed, mut from) = (Vec::new(), Position::FIRST);
    while let page @ [.., last] = &store.list(&Selector::default(), from, 25, usize::MAX).await.unwrap()[..] {
        from = last.message.position().next();
        listed.extend(page.iter().map(|listed| listed.message.clone()));
    }
    assert_eq!(listed, everything);

    let bins = Bins { first_minute: 1, minutes_each: 2, count: 3 };
    let mut counts = vec![0; 5];
    model.sorted(&pending_in("a")).iter().for_each(|message| counts[bins.index(message.due() / MINUTE)] += 1);
    assert_eq!(store.histogram(Some("a"), bins).await.unwrap(), counts);
}

pub async fn agrees_with_the_model(fixture: &impl Fixture, steps: Vec<Step>) {
    let (mut store, mut model, ids) = (fixture.open().await, Model::default(), Ids::new(1));
    for step in steps {
        match step {
            Step::Write(specs) => {
                let operation = |spec: &Spec| {
                    let (key, body) = (spec.key.map(|(key, _)| [key]), vec![spec.size as u8; spec.size]);
                    let message = Message::new(Fields {
                        id: ids.next(spec.due, Now(0)),
                        due: spec.due,
                        vhost: VHOSTS[spec.vhost],
                        exchange: EXCHANGES[spec.exchange],
                        key: key.as_ref().map(|key| &key[..]),
                        body: &body,
                        ..Fields::EMPTY
                    });
                    Operation { action: spec.key.map_or(Action::Replace, |(_, action)| action), message }
                };
                let operations: Vec<_> = specs.iter().map(operation).collect();
                operations.iter().for_each(|operation| model.write(operation));
                store.write(operations).await.unwrap();
            }
            Step::Release { vhost, now, fates } => release(&*store, &mut model, VHOSTS[vhost], now, &fates).await,
            Step::Edit { vhost, pick, by, edit } => {
                let mut selector = Selector { vhost: Some(VHOSTS[vhost].into()), ..Selector::default() };
                match by {
                    0 => {
                        selector = Selector {
                            id: model.messages.keys().nth(pick % 50).copied().or(Some(Id(0))),
                            ..Selector::default()
                        }
                    }
                    1 => selector.key = Some(vec![(pick % 6) as u8]),
                    2 => selector.state = Some(State::Parked),
                    _ => (selector.exchange, selector.due_from) = (Some("x".into()), Some(pick as u64 % 10 * MINUTE)),
                }
                assert_eq!(store.edit(&selector, edit).await.unwrap(), model.edit(&selector, edit));
            }
            Step::Reimport => {
                let backup = exported(&*store).await;
                let gone = model.sorted(&Selector { exchange: Some("x".into()), ..Selector::default() });
                store.edit(&Selector { exchange: Some("x".into()), ..Selector::default() }, Edit::Drop).await.unwrap();
                assert_eq!(store.import(backup.clone()).await.unwrap(), gone.len() as u64);
                assert_eq!(store.import(backup).await.unwrap(), 0);
                model.waiting.retain(|id| gone.iter().all(|message| message.id() != *id));
            }
            Step::Reopen { cleanly } => {
                if cleanly {
                    store.close().await.unwrap();
                }
                drop(store);
                store = fixture.open().await;
            }
        }
        compare(&*store, &model).await;
    }
    store.close().await.unwrap();
}

/// A keyed message can be taken back after it is claimed, but not after it is sealed.
pub async fn a_cancel_wins_until_the_seal(store: &dyn Store) {
    let ids = Ids::new(1);
    let keyed = |key: &[u8]| {
        Message::new(Fields { id: ids.next(5, Now(0)), due: 5, vhost: "a", key: Some(key), ..Fields::EMPTY })
    };
    let by_key = |key: &[u8]| Selector { key: Some(key.into()), ..Selector::default() };
    store.write(vec![keyed(b"early").into(), keyed(b"late").into()]).await.unwrap();
    let schedule = store.schedule("a").await.unwrap();
    let claimed = claim(&*schedule, 5, 2).await;

    assert_eq!(store.edit(&by_key(b"early"), Edit::Cancel).await.unwrap(), 1);
    assert_eq!(schedule.seal(&claimed).await.unwrap(), [false, true]);
    assert_eq!(store.edit(&by_key(b"late"), Edit::Cancel).await.unwrap(), 0);
    assert_eq!(
        store.edit(&Selector { id: Some(claimed[1].id()), ..Selector::default() }, Edit::Cancel).await.unwrap(),
        0
    );
}
