//! Each served vhost's topology, ingress and adopted queues, started when first needed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use futures_util::future::{join_all, try_join_all};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::adopted::Adoption;
use super::ingress::Ingress;
use super::inlets::Inlets;
use crate::context::{Context, TaskError};
use crate::message::{Fields, Operation};
use crate::topology::{Ownership, Plan, Rounds, Topology};

pub struct Entrance {
    context: Arc<Context>,
    pub topology: Topology,
    pub ingress: Ingress,
    adoptions: Vec<Adoption>,
    pub inlets: Inlets,
    /// The port's connections that hold messages here. The ingress stays open to them until they are done.
    pub visitors: TaskTracker,
    /// Ends this vhost's tasks.
    pub stop: CancellationToken,
}

/// A queue in which operations on keys can wait.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Ingress,
    Adopted(String),
    /// Of this exchange.
    Inlet(String),
}

impl Entrance {
    /// The queues that can bring an operation on this message's key.
    pub fn sources(&self, message: &Fields<'_>) -> impl Iterator<Item = Source> + use<> {
        let own = match message.queue {
            Some(queue) => Some(Source::Adopted(queue.into())),
            None => self.inlets.may_have(message.exchange).then(|| Source::Inlet(message.exchange.into())),
        };
        [Source::Ingress].into_iter().chain(own)
    }

    /// Returns once everything that the broker has confirmed into that queue is in the store.
    pub async fn barrier(&self, source: &Source) -> Result<(), TaskError> {
        match source {
            Source::Ingress => self.ingress.barrier().await,
            Source::Adopted(queue) => {
                let adoption = self.adoptions.iter().filter(|adoption| adoption.queue == *queue);
                try_join_all(adoption.map(Adoption::barrier)).await.map(drop)
            }
            Source::Inlet(exchange) => {
                self.inlets.barrier(&self.context, &self.topology, &self.ingress, exchange).await
            }
        }
    }

    /// A barrier in all of the vhost's queues, after which none of those messages can be delivered again, even after
    /// a crash. That makes it safe to tell someone that one of them is cancelled.
    pub async fn settle(&self) -> Result<(), TaskError> {
        let adopted = self.adoptions.iter().map(|adoption| Source::Adopted(adoption.queue.clone()));
        let inlets = self.inlets.listed().await.into_iter().map(Source::Inlet);
        let sources: Vec<_> = [Source::Ingress].into_iter().chain(adopted).chain(inlets).collect();
        // The second round enters each queue's log after the acknowledgements of the first.
        for _ in 0..2 {
            try_join_all(sources.iter().map(|source| self.barrier(source))).await?;
        }
        Ok(())
    }

    /// Like [`Ingress::relay`], and after what has flowed through a binding into the same exchange.
    pub async fn relay(&self, operations: Vec<Operation>) -> Result<(), TaskError> {
        let exchanges: BTreeSet<_> = operations.iter().map(|one| one.message.fields().exchange).collect();
        for exchange in exchanges.into_iter().filter(|exchange| self.inlets.may_have(exchange)) {
            self.barrier(&Source::Inlet(exchange.into())).await?;
        }
        self.ingress.relay(operations).await
    }
}

pub struct Entrances {
    context: Arc<Context>,
    /// The vhosts that the configuration names.
    pub plans: BTreeMap<String, Plan>,
    open: Mutex<BTreeMap<String, Arc<Entrance>>>,
    rounds: Rounds,
    tasks: TaskTracker,
    stop: CancellationToken,
}

impl Entrances {
    pub fn new(
        context: Arc<Context>,
        plans: BTreeMap<String, Plan>,
        tasks: TaskTracker,
        stop: CancellationToken,
    ) -> Self {
        Self { context, plans, open: Mutex::default(), rounds: Rounds::default(), tasks, stop }
    }

    /// The entrance of a vhost that is being served.
    pub fn get(&self, vhost: &str) -> Option<Arc<Entrance>> {
        self.open.lock().expect("no holder panics").get(vhost).cloned()
    }

    /// The entrance of a vhost, which is served from now on.
    pub fn open(&self, vhost: &str) -> Arc<Entrance> {
        let mut open = self.open.lock().expect("no holder panics");
        open.entry(vhost.into()).or_insert_with(|| self.start(vhost)).clone()
    }

    pub fn close(&self, vhost: &str) {
        if let Some(entrance) = self.open.lock().expect("no holder panics").remove(vhost) {
            entrance.stop.cancel();
        }
    }

    fn start(&self, vhost: &str) -> Arc<Entrance> {
        let topology = Topology::new(vhost, self.plans.get(vhost).cloned().unwrap_or_default(), self.rounds.clone());
        let (ingress, courier) = Ingress::new();
        let (adoptions, duties): (Vec<_>, Vec<_>) =
            topology.plan.adopt_queue.iter().map(|queue| Adoption::new(&queue.0, vhost, &self.context.health)).unzip();
        let entrance = Arc::new(Entrance {
            context: self.context.clone(),
            topology,
            ingress,
            adoptions,
            inlets: Inlets::default(),
            visitors: TaskTracker::new(),
            stop: self.stop.child_token(),
        });
        let (context, served) = (self.context.clone(), entrance.clone());
        let [topology_check, ingress_check] = ["topology", "ingress"].map(|task| context.health.check(vhost, task));
        let delayed = entrance.topology.plan.delayed_exchange.iter();
        let series: Vec<_> = delayed.map(|exchange| context.metrics.exchange(vhost, &exchange.name)).collect();
        self.tasks.spawn(async move {
            // Exported from zero, or Prometheus would miss the increase that the first messages make.
            let _series = series;
            let Entrance { topology, ingress, adoptions, inlets, visitors, stop, .. } = &*served;
            let last_stop = CancellationToken::new();
            let see_visitors_out = async {
                stop.cancelled().await;
                visitors.close();
                visitors.wait().await;
                last_stop.cancel();
            };
            let adopted = adoptions.iter().zip(duties);
            tokio::join!(
                topology.keep(&context, topology_check, &last_stop),
                stop.run_until_cancelled(Ownership::new(&context, topology).follow()),
                ingress.consume(&context, topology, ingress_check, stop),
                join_all(adopted.map(|(adoption, duties)| adoption.run(&context, topology, duties, stop))),
                inlets.run(&context, topology, ingress, stop),
                courier.run(&context, topology, &last_stop),
                see_visitors_out,
            );
        });
        entrance
    }
}
