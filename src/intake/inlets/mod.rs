//! Takes in what flows through bindings into delayed exchanges. See [`crate::topology::inlet`].

mod rule;

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{MutexGuard, watch};
use tokio_util::sync::CancellationToken;

use self::rule::InletRule;
use super::ingress::Ingress;
use super::parking::ParkingLog;
use crate::amqp::{BrokerError, Control};
use crate::context::{Context, Retry, TaskError};
use crate::message::Id;
use crate::status::Check;
use crate::topology::Topology;
use crate::topology::inlet::{Beacon, Inlet};

/// How often an inlet checks that its exchange is still delayed.
const REVIEW: Duration = Duration::from_secs(5);
/// The longest and the shortest time between two roll calls. The shortest follows a change to the list.
const ROLL_CALL: Duration = Duration::from_secs(10);
const ROLL_CALL_GAP: Duration = Duration::from_secs(1);
/// Bounds what is remembered of exchanges looked at, and of messages passed.
const MEMORY: usize = 16_384;

/// One vhost's inlets.
#[derive(Default)]
pub struct Inlets {
    /// The exchanges that have one.
    exchanges: watch::Sender<BTreeSet<String>>,
    is_listed: watch::Sender<bool>,
    /// The exchanges whose inlet has been looked for, and over which connection. Roll calls bring later news,
    /// but not while the broker is away.
    looked_at: Mutex<HashMap<String, Weak<Control>>>,
    changing: tokio::sync::Mutex<()>,
    /// For recent messages, the exchanges that they have been through. The broker cannot see a cycle of
    /// bindings that leads through Holdover.
    trails: Mutex<HashMap<Id, Vec<String>>>,
}

impl Inlets {
    /// To be held while making a front or binding into an inlet, and from finding a front missing until acting on that.
    pub async fn changing(&self) -> MutexGuard<'_, ()> {
        self.changing.lock().await
    }

    /// Declares an exchange's inlet, and serves it from now on.
    pub async fn open(&self, control: &Control, exchange: &str) -> Result<(), BrokerError> {
        Inlet::of(exchange).declare(control).await?;
        Beacon::of(exchange).declare(control).await?;
        self.exchanges.send_if_modified(|exchanges| exchanges.insert(exchange.into()));
        Ok(())
    }

    /// The exchanges that are known to have an inlet, once the list has been read from the store.
    pub(super) async fn listed(&self) -> Vec<String> {
        drop(self.is_listed.subscribe().wait_for(|is_listed| *is_listed).await);
        self.exchanges.borrow().iter().cloned().collect()
    }

    fn has(&self, exchange: &str) -> bool {
        self.exchanges.borrow().contains(exchange)
    }

    fn forget(&self, exchange: &str) {
        self.exchanges.send_modify(|exchanges| _ = exchanges.remove(exchange));
    }

    /// False only if the broker has said that the exchange has no inlet, and none has turned up since.
    pub(super) fn may_have(&self, exchange: &str) -> bool {
        let seen_by = self.looked_at.lock().expect("no holder panics").get(exchange).and_then(Weak::upgrade);
        self.has(exchange) || !seen_by.is_some_and(|control| control.is_connected())
    }

    /// Nothing says when a roll call is complete, so a barrier cannot rely on the list alone.
    async fn look_for(&self, context: &Context, topology: &Topology, exchange: &str) -> Result<(), TaskError> {
        let control = topology.control().await?;
        if topology.exists(&context.broker, &control, &Inlet::of(exchange).expired).await? {
            self.exchanges.send_if_modified(|exchanges| exchanges.insert(exchange.into()));
        }
        let mut looked_at = self.looked_at.lock().expect("no holder panics");
        if looked_at.len() >= MEMORY {
            looked_at.clear();
        }
        looked_at.insert(exchange.into(), Arc::downgrade(&control));
        Ok(())
    }

    /// Passes at once if the exchange has no inlet.
    pub(super) async fn barrier(
        &self,
        context: &Context,
        topology: &Topology,
        ingress: &Ingress,
        exchange: &str,
    ) -> Result<(), TaskError> {
        if !self.has(exchange) && self.may_have(exchange) {
            self.look_for(context, topology, exchange).await?;
        }
        let (inlet, mut served) = (Inlet::of(exchange), self.exchanges.subscribe());
        tokio::select! {
            biased;
            () = served.wait_for(|all| !all.contains(exchange)).map(drop) => Ok(()),
            passed = ingress.barrier_in(Some(&inlet.name)) => passed,
        }
    }

    pub(super) async fn run(
        &self,
        context: &Context,
        topology: &Topology,
        ingress: &Ingress,
        stop: &CancellationToken,
    ) {
        let serve_all = async {
            let (mut changes, mut served, mut tasks) =
                (self.exchanges.subscribe(), BTreeSet::new(), FuturesUnordered::new());
            while !stop.is_cancelled() {
                for exchange in
                    changes.borrow_and_update().iter().filter(|exchange| served.insert(String::clone(exchange)))
                {
                    tasks.push(self.serve(context, topology, ingress, exchange.clone(), stop));
                }
                tokio::select! {
                    Some(ended) = tasks.next() => { served.remove(&ended); }
                    _ = changes.changed() => {}
                    () = stop.cancelled() => {}
                }
            }
            tasks.count().await;
        };
        let keep_list = async {
            let (mut retry, mut check) = (Retry::default(), context.health.check(&topology.vhost, "list of inlets"));
            loop {
                let Err(error) = self.keep_list(context, topology, ingress, &mut check).await;
                retry.after(error, &mut check, stop).await;
            }
        };
        let call_roll = self.call_roll(topology, ingress);
        tokio::join!(serve_all, stop.run_until_cancelled(keep_list), stop.run_until_cancelled(call_roll));
    }

    /// Makes known the inlets that `holdover migrate` or another sidecar has declared. Never returns.
    async fn call_roll(&self, topology: &Topology, ingress: &Ingress) {
        let mut changes = self.exchanges.subscribe();
        loop {
            topology.in_place().await;
            ingress.call_roll();
            tokio::time::sleep(ROLL_CALL_GAP).await;
            let _ = tokio::time::timeout(ROLL_CALL - ROLL_CALL_GAP, changes.changed()).await;
        }
    }

    /// Keeps the list in the store, so that it is there before the first roll call is answered.
    async fn keep_list(
        &self,
        context: &Context,
        topology: &Topology,
        ingress: &Ingress,
        check: &mut Check,
    ) -> Result<Infallible, TaskError> {
        let (note, mut known) = (format!("inlets in {}", topology.vhost), BTreeSet::new());
        let (mut changes, mut announcements) = (self.exchanges.subscribe(), ingress.announced.subscribe());
        loop {
            let kept: BTreeSet<String> =
                context.store.note(&note).await?.and_then(|list| serde_json::from_str(&list).ok()).unwrap_or_default();
            let mut news = &kept - &known;
            ingress.announced.send_if_modified(|announced| {
                news.append(announced);
                false
            });
            self.exchanges
                .send_if_modified(|exchanges| news.into_iter().filter(|new| exchanges.insert(new.clone())).count() > 0);
            self.is_listed.send_replace(true);
            known = changes.borrow_and_update().clone();
            if known != kept {
                context.store.set_note(&note, serde_json::to_string(&known).ok().as_deref()).await?;
            }
            check.pass();
            tokio::select! {
                _ = changes.changed() => {}
                _ = announcements.changed() => {}
                () = tokio::time::sleep(REVIEW) => {}
            }
        }
    }

    async fn serve(
        &self,
        context: &Context,
        topology: &Topology,
        ingress: &Ingress,
        exchange: String,
        stop: &CancellationToken,
    ) -> String {
        let (mut retry, mut check) =
            (Retry::default(), context.health.check(&topology.vhost, &format!("inlet of {exchange:?}")));
        while !stop.is_cancelled() && self.has(&exchange) {
            let mut rule = InletRule {
                context,
                topology,
                ingress,
                inlets: self,
                exchange: &exchange,
                inlet: Inlet::of(&exchange),
                parking: ParkingLog::default(),
            };
            if let Err(error) = rule.attempt(&mut check, stop).await
                && self.has(&exchange)
            {
                retry.after(error, &mut check, stop).await;
            }
        }
        exchange
    }
}
