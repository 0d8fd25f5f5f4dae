//! Everything that one trial runs on: its topologies, and the sidecar, plugin or relays that serve them.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use holdover::amqp::{Broker, Link};
use holdover::topology::names::INGRESS;

use crate::client::{self, PATIENCE};
use crate::ledger::Ledger;
use crate::load::{BACKLOG_DELAY, Delay, Load};
use crate::options::Options;
use crate::plugin::PluginNode;
use crate::publisher::Target;
use crate::relay::Relay;
use crate::report::Figures;
use crate::sidecar::Sidecar;
use crate::topology::{self, FirstStage, Topology};
use crate::usage::{CpuMeter, MIB, Process};
use crate::vhosts::Vhosts;
use crate::way::Way;
use crate::{Result, consumer, publisher};

pub struct Rig<'a> {
    pub options: &'a Options,
    pub way: Way,
    /// Starts every name, and is new for each trial.
    pub prefix: String,
    pub vhosts: Vhosts,
    pub sidecar: Option<Sidecar>,
    pub plugin: Option<PluginNode<'a>>,
    /// One for each vhost and each part of the way.
    topologies: Vec<Topology>,
    relays: Vec<Relay>,
    broker: Arc<Broker>,
    /// The sidecar's AMQP port.
    port: Option<Arc<Broker>>,
    load: Load,
    /// Messages that were put in with no consumer to take them.
    deposited: u64,
}

impl<'a> Rig<'a> {
    /// Changes nothing on the broker. After [`Rig::start`], whatever its outcome, call [`Rig::clear`].
    pub async fn new(options: &'a Options, way: Way, load: &Load) -> Result<Self> {
        let plugin_url = options.plugin_url.as_ref().filter(|_| way == Way::Plugin);
        let broker = client::server(plugin_url.unwrap_or(&options.amqp_url).clone(), None)?;
        if way.is_holdover() {
            ensure_unused(&broker).await?;
        }
        let prefix = format!("bench.{:08x}", rand::random::<u32>());
        let vhosts = Vhosts::new(&broker, options.management_url.as_ref(), &prefix, load.vhosts)?;
        let places = vhosts.names().flat_map(|vhost| way.parts().into_iter().map(move |way| (way, vhost)));
        Ok(Self {
            options,
            way,
            topologies: places.map(|(way, vhost)| Topology::new(way, vhost, &prefix, load)).collect(),
            prefix,
            vhosts,
            sidecar: None,
            plugin: plugin_url.and(options.plugin_dir.as_deref()).map(PluginNode),
            relays: Vec::new(),
            broker,
            port: None,
            load: *load,
            deposited: 0,
        })
    }

    /// Declares the topologies, starts what serves them, warms both up and puts in the backlog.
    pub async fn start(&mut self) -> Result {
        let load = self.load;
        self.vhosts.create().await?;
        // A client of the port declares through it. In the other ways, Holdover finds the topology in place.
        self.declare(|way| way != Way::Port).await?;
        if self.way.is_holdover() {
            let sidecar = self.sidecar.insert(Sidecar::start(self.options, &self.topologies, load.tls).await?);
            if self.way.parts().contains(&Way::Port) {
                self.port = Some(sidecar.port(self.options.amqp_url.clone())?);
            }
        }
        self.declare(|way| way == Way::Port).await?;
        for Topology { vhost, first_stage, .. } in self.topologies.iter().filter(|_| self.way.is_relayed()) {
            let relay = |stage: &FirstStage| Relay::start(self.broker.clone(), vhost.clone(), stage.clone());
            self.relays.extend(first_stage.as_ref().map(relay));
        }

        // The first messages pay for loading code and opening connections.
        let few = load.bulk((1_000_000 / load.body.max(1)).clamp(1, 500) as u64, Delay::millis(1, 10));
        for target in self.targets() {
            let (targets, ledger) = ([target], Ledger::new());
            self.consume_during(&targets, &ledger, publisher::publish(&targets, &few, &ledger)).await?;
        }
        if load.backlog > 0 && self.way.delays() {
            self.deposit(&load.bulk(load.backlog, BACKLOG_DELAY), &Ledger::new()).await?;
        }
        Ok(())
    }

    async fn declare(&self, is_wanted: fn(Way) -> bool) -> Result {
        for target in self.targets().into_iter().filter(|target| is_wanted(target.topology.way)) {
            let mut link = target.connect().await?;
            target.topology.declare(&mut link).await?;
            link.close().await;
        }
        Ok(())
    }

    /// Stops what was started, and leaves nothing on the broker to weigh on the next trial.
    pub async fn clear(mut self) -> Result {
        let killed = match &mut self.sidecar {
            Some(sidecar) => sidecar.kill().await,
            None => self.relays.drain(..).try_for_each(Relay::stop),
        };
        if let Some(plugin) = self.plugin {
            plugin.drop_pending().await?;
        }
        let vhost = self.broker.default_vhost();
        let mut link = client::connect(&self.broker, vhost).await?;
        for topology in self.topologies.iter().filter(|topology| topology.vhost == vhost) {
            topology.delete(&mut link).await?;
        }
        link.close().await;
        self.vhosts.delete().await?;
        killed
    }

    /// Where publishers connect.
    pub fn targets(&self) -> Vec<Target<'_>> {
        let server = |way| self.port.as_ref().filter(|_| way == Way::Port).unwrap_or(&self.broker);
        self.topologies.iter().map(|topology| Target { server: server(topology.way), topology }).collect()
    }

    /// Publishes and consumes until everything has arrived. Returns the time of the publishing.
    pub async fn flow(&self, load: &Load, ledger: &Ledger) -> Result<Range<Instant>> {
        let targets = self.targets();
        self.consume_during(&targets, ledger, publisher::publish(&targets, load, ledger)).await
    }

    /// Consumes while `publishing` runs, and then until everything has arrived.
    async fn consume_during<T>(
        &self,
        targets: &[Target<'_>],
        ledger: &Ledger,
        publishing: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut links = Vec::new();
        for &Target { server, topology } in targets {
            // Traffic without delays is there to measure the port, so it crosses the port both ways.
            let server = if self.load.delay.is_some() { &self.broker } else { server };
            links.push(client::subscribe(server, &topology.vhost, &topology.queue).await?);
        }
        consumer::consume_during(links, ledger, &self.load, publishing).await
    }

    /// Publishes with no consumer. Returns the time until every message was in the store, or in the last queue.
    pub async fn deposit(&mut self, load: &Load, ledger: &Ledger) -> Result<Duration> {
        if load.broken_percent > 0 {
            return Err("--broken suits only the scenarios that consume while they publish".into());
        }
        let Range { start, mut end } = publisher::publish(&self.targets(), load, ledger).await?;
        self.deposited += ledger.sent();
        if self.way != Way::Plugin {
            let counted = self.await_count(self.deposited, self.sidecar.as_ref()).await?;
            // A confirm from the first of two stages says nothing of the second.
            if load.in_flight.is_none() || load.keyed || !matches!(self.way, Way::Port | Way::Plain) {
                end = counted;
            }
        }
        Ok(end - start)
    }

    /// Consumes what was deposited under this ledger.
    pub async fn withdraw(&mut self, ledger: &Ledger) -> Result {
        self.deposited -= ledger.sent();
        self.consume_during(&self.targets(), ledger, async { Ok(()) }).await
    }

    /// Waits until the last queues have this many messages, and returns when that was.
    pub async fn await_queued(&self, messages: u64) -> Result<Instant> {
        self.await_count(messages, None).await
    }

    async fn await_count(&self, expected: u64, sidecar: Option<&Sidecar>) -> Result<Instant> {
        let mut links = self.connect_to_each().await?;
        let (mut most, mut deadline) = (0, Instant::now() + PATIENCE);
        loop {
            let pending = match sidecar {
                Some(sidecar) => sidecar.pending(&self.prefix).await?,
                None => 0,
            };
            let (count, now) = (pending + self.queued(&mut links).await?, Instant::now());
            if count >= expected {
                client::close_all(links).await;
                return Ok(now);
            } else if count > most {
                (most, deadline) = (count, now + PATIENCE);
            } else if now > deadline {
                return Err(format!("only {count} of {expected} messages can be found").into());
            }
            // Asking many queues must not become a load of its own.
            tokio::time::sleep(Duration::from_millis(10.max(links.len() as u64))).await;
        }
    }

    /// How many of the deposited messages are neither pending nor queued; `None` where that cannot be seen.
    pub async fn lost(&self) -> Result<Option<u64>> {
        let pending = match (&self.sidecar, self.plugin) {
            (Some(sidecar), _) => sidecar.pending(&self.prefix).await?,
            (_, Some(plugin)) => plugin.pending().await?,
            _ if self.way == Way::Plugin => return Ok(None),
            _ => 0,
        };
        let mut links = self.connect_to_each().await?;
        let queued = self.queued(&mut links).await?;
        client::close_all(links).await;
        Ok(Some(self.deposited.saturating_sub(pending + queued)))
    }

    pub fn cpu_meter(&self) -> CpuMeter {
        CpuMeter::start(self.sidecar.as_ref().and_then(Sidecar::process))
    }

    /// Holdover's peak memory so far, and its disk space now.
    pub async fn footprint(&self) -> Result<Figures> {
        let (memory, disk) = match &self.sidecar {
            Some(sidecar) => {
                (sidecar.process().and_then(Process::peak_resident_mib), Some(sidecar.disk_bytes().await?))
            }
            None => (None, None),
        };
        Ok(Figures::default().with("peak memory, MiB", memory).with("disk, MiB", disk.map(|bytes| bytes / MIB)))
    }

    /// A connection to the broker for each topology.
    async fn connect_to_each(&self) -> Result<Vec<Link>> {
        try_join_all(self.topologies.iter().map(|topology| client::connect(&self.broker, &topology.vhost))).await
    }

    async fn queued(&self, links: &mut [Link]) -> Result<u64> {
        let queues = links.iter_mut().zip(&self.topologies).map(|(link, it)| topology::inspect(link, &it.queue));
        Ok(try_join_all(queues).await?.iter().map(|queue| u64::from(queue.message_count)).sum())
    }
}

/// A sidecar whose data is thrown away must not take anyone's real messages.
async fn ensure_unused(broker: &Broker) -> Result {
    let mut link = client::connect(broker, broker.default_vhost()).await?;
    let ingress = topology::inspect(&mut link, INGRESS).await?;
    link.close().await;
    if ingress.message_count > 0 || ingress.consumer_count > 0 {
        return Err(format!("{INGRESS} is in use on this broker; use another, or delete the queue").into());
    }
    Ok(())
}
