//! Each served vhost's topology, ingress and adopted queues, started when first needed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures_util::future::{join_all, try_join, try_join_all};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::adopted::Adoption;
use super::ingress::Ingress;
use super::inlets::Inlets;
use crate::context::{Context, TaskError};
use crate::message::Message;
use crate::topology::{Ownership, Plan, Topology};

pub struct Entrance {
    pub topology: Topology,
    pub ingress: Ingress,
    adoptions: Vec<Adoption>,
    pub inlets: Inlets,
    /// Ends this vhost's tasks.
    pub stop: CancellationToken,
}

impl Entrance {
    /// Returns once every operation on the keys of these messages that the broker has confirmed is in the store.
    /// A key belongs to the adopted queue that it came through, so other adopted queues are not waited for.
    pub async fn barrier(&self, keyed: &[Message]) -> Result<(), TaskError> {
        let is_source = |adoption: &&Adoption| keyed.iter().any(|one| one.fields().queue == Some(&adoption.queue));
        let adopted = try_join_all(self.adoptions.iter().filter(is_source).map(Adoption::barrier));
        try_join(self.ingress.barrier(), adopted).await.map(drop)
    }

    /// Like [`Ingress::settle`], for all of the vhost's queues.
    pub async fn settle(&self) -> Result<(), TaskError> {
        try_join(self.ingress.settle(), try_join_all(self.adoptions.iter().map(Adoption::settle))).await.map(drop)
    }
}

pub struct Entrances {
    context: Arc<Context>,
    /// The vhosts that the configuration names.
    pub plans: BTreeMap<String, Plan>,
    open: Mutex<BTreeMap<String, Arc<Entrance>>>,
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
        Self { context, plans, open: Mutex::default(), tasks, stop }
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
        let topology = Topology::new(vhost, self.plans.get(vhost).cloned().unwrap_or_default());
        let (ingress, courier) = Ingress::new();
        let (adoptions, duties): (Vec<_>, Vec<_>) =
            topology.plan.adopt_queue.iter().map(|queue| Adoption::new(&queue.0, vhost, &self.context.health)).unzip();
        let entrance = Arc::new(Entrance {
            topology,
            ingress,
            adoptions,
            inlets: Inlets::default(),
            stop: self.stop.child_token(),
        });
        let (context, served) = (self.context.clone(), entrance.clone());
        let [topology_check, ingress_check] = ["topology", "ingress"].map(|task| context.health.check(vhost, task));
        let delayed = entrance.topology.plan.delayed_exchange.iter();
        let series: Vec<_> = delayed.map(|exchange| context.metrics.exchange(vhost, &exchange.name)).collect();
        self.tasks.spawn(async move {
            // Exported from zero, or Prometheus would miss the increase that the first messages make.
            let _series = series;
            let Entrance { topology, ingress, adoptions, inlets, stop } = &*served;
            let adopted = adoptions.iter().zip(duties);
            tokio::join!(
                topology.keep(&context, topology_check, stop),
                stop.run_until_cancelled(Ownership::new(&context, topology).follow()),
                ingress.consume(&context, topology, ingress_check, stop),
                join_all(adopted.map(|(adoption, duties)| adoption.run(&context, topology, duties, stop))),
                inlets.run(&context, topology, stop),
                stop.run_until_cancelled(courier.run(&context, topology)),
            );
        });
        entrance
    }
}
