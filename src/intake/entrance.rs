//! Each served vhost's topology and ingress, started when first needed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::ingress::Ingress;
use crate::context::Context;
use crate::topology::{Ownership, Plan, Topology};

pub struct Entrance {
    pub topology: Topology,
    pub ingress: Ingress,
    /// Ends this vhost's tasks.
    pub stop: CancellationToken,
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
        let entrance = Arc::new(Entrance { topology, ingress, stop: self.stop.child_token() });
        let (context, served) = (self.context.clone(), entrance.clone());
        let [topology_check, ingress_check] = ["topology", "ingress"].map(|task| context.health.check(vhost, task));
        let delayed = entrance.topology.plan.delayed_exchange.iter();
        let series: Vec<_> = delayed.map(|exchange| context.metrics.exchange(vhost, &exchange.name)).collect();
        self.tasks.spawn(async move {
            // Exported from zero, or Prometheus would miss the increase that the first messages make.
            let _series = series;
            let Entrance { topology, ingress, stop } = &*served;
            tokio::join!(
                topology.keep(&context, topology_check, stop),
                stop.run_until_cancelled(Ownership::new(&context, topology).follow()),
                ingress.consume(&context, topology, ingress_check, stop),
                stop.run_until_cancelled(courier.run(&context, topology)),
            );
        });
        entrance
    }
}
