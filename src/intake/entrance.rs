//! Each served vhost's topology, ingress and adopted queues, started when first needed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures_util::future::{join_all, try_join_all, try_join3};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::adopted::Adoption;
use super::ingress::Ingress;
use super::inlets::Inlets;
use crate::context::{Context, TaskError};
use crate::message::{Message, Operation};
use crate::topology::{Ownership, Plan, Topology};

pub struct Entrance {
    pub topology: Topology,
    pub ingress: Ingress,
    adoptions: Vec<Adoption>,
    pub inlets: Inlets,
    /// The port's connections that hold messages here. The ingress stays open to them until they are done.
    pub visitors: TaskTracker,
    /// Ends this vhost's tasks.
    pub stop: CancellationToken,
}

impl Entrance {
    /// Returns once every operation on the keys of these messages that the broker has confirmed is in the store.
    /// A key belongs to the adopted queue that it came through, so other adopted queues are not waited for.
    pub async fn barrier(&self, keyed: &[Message]) -> Result<(), TaskError> {
        let is_source = |adoption: &&Adoption| keyed.iter().any(|one| one.fields().queue == Some(&adoption.queue));
        let adopted = try_join_all(self.adoptions.iter().filter(is_source).map(Adoption::barrier));
        let inlets =
            self.inlets.barrier(&self.ingress, |exchange| keyed.iter().any(|one| one.fields().exchange == exchange));
        try_join3(self.ingress.barrier(), adopted, inlets).await.map(drop)
    }

    /// Like [`Ingress::settle`], for all of the vhost's queues.
    pub async fn settle(&self) -> Result<(), TaskError> {
        let inlets = async {
            self.inlets.barrier(&self.ingress, |_| true).await?;
            self.inlets.barrier(&self.ingress, |_| true).await
        };
        try_join3(self.ingress.settle(), try_join_all(self.adoptions.iter().map(Adoption::settle)), inlets)
            .await
            .map(drop)
    }

    /// Like [`Ingress::relay`], and after what has flowed through a binding into the same exchange.
    pub async fn relay(&self, operations: Vec<Operation>) -> Result<(), TaskError> {
        let is_target = |exchange: &str| operations.iter().any(|one| one.message.fields().exchange == exchange);
        self.inlets.barrier(&self.ingress, is_target).await?;
        self.ingress.relay(operations).await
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
            let Entrance { topology, ingress, adoptions, inlets, visitors, stop } = &*served;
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
                last_stop.run_until_cancelled(courier.run(&context, topology)),
                see_visitors_out,
            );
        });
        entrance
    }
}
