//! Everything that one trial runs on: a topology, and the sidecar, plugin or relay that serves it.

use std::ops::Range;
use std::time::{Duration, Instant};

use holdover::amqp::Link;
use url::Url;

use crate::client::{self, PATIENCE};
use crate::ledger::Ledger;
use crate::load::{Delay, Load};
use crate::options::Options;
use crate::plugin::PluginNode;
use crate::relay::Relay;
use crate::report::Figures;
use crate::sidecar::Sidecar;
use crate::topology::{self, INGRESS_QUEUE, Topology};
use crate::usage::{CpuMeter, MIB};
use crate::way::Way;
use crate::{Result, consumer, publisher};

/// Late enough that none of it falls due during a trial.
pub const BACKLOG_DELAY: Delay = Delay::minutes(60, 120);

pub struct Rig<'a> {
    pub options: &'a Options,
    pub topology: Topology,
    pub sidecar: Option<Sidecar>,
    pub plugin: Option<PluginNode<'a>>,
    relay: Option<Relay>,
    broker_url: &'a Url,
    load: Load,
    /// Messages that were put in with no consumer to take them.
    deposited: u64,
}

impl<'a> Rig<'a> {
    /// Changes nothing on the broker. After [`Rig::start`], whatever its outcome, call [`Rig::clear`].
    pub async fn new(options: &'a Options, way: Way, load: &Load) -> Result<Self> {
        let plugin_url = options.plugin_url.as_ref().filter(|_| way == Way::Plugin);
        let rig = Self {
            options,
            topology: Topology::new(way, load),
            sidecar: None,
            plugin: plugin_url.and(options.plugin_dir.as_deref()).map(PluginNode),
            relay: None,
            broker_url: plugin_url.unwrap_or(&options.amqp_url),
            load: *load,
            deposited: 0,
        };
        if way.is_holdover() {
            // A sidecar whose data is thrown away must not take anyone's real messages.
            let mut link = rig.connect().await?;
            let ingress = topology::inspect(&mut link, INGRESS_QUEUE).await?;
            link.close().await;
            if ingress.message_count > 0 || ingress.consumer_count > 0 {
                return Err(
                    format!("{INGRESS_QUEUE} is in use on this broker; use another, or delete the queue").into()
                );
            }
        }
        Ok(rig)
    }

    /// Declares the topology, starts what serves it, warms both up and puts in the backlog.
    pub async fn start(&mut self) -> Result {
        let (way, load) = (self.topology.way, self.load);
        // A client of the port declares through it. In the other ways, Holdover finds the topology in place.
        if way == Way::Port {
            self.sidecar = Some(Sidecar::start(self.options, &self.topology).await?);
        }
        let mut link = client::connect(&self.entrance_url()?).await?;
        self.topology.declare(&mut link).await?;
        link.close().await;
        if matches!(way, Way::Ingress | Way::Adopted) {
            self.sidecar = Some(Sidecar::start(self.options, &self.topology).await?);
        }
        if let Some(stage) = self.topology.first_stage.as_ref().filter(|_| way.is_relayed()) {
            self.relay = Some(Relay::start(self.broker_url.clone(), stage.queue.clone(), stage.exchange.clone()));
        }

        // The first messages pay for loading code and opening connections.
        let few = (1_000_000 / load.body.max(1)).clamp(1, 500) as u64;
        self.flow(&load.bulk(few, Delay::millis(1, 10)), &Ledger::new()).await?;
        if load.backlog > 0 && way.delays() {
            self.deposit(&load.bulk(load.backlog, BACKLOG_DELAY), &Ledger::new()).await?;
        }
        Ok(())
    }

    /// Stops what was started, and leaves nothing on the broker to weigh on the next trial.
    pub async fn clear(mut self) -> Result {
        let killed = match &mut self.sidecar {
            Some(sidecar) => sidecar.kill().await,
            None => self.relay.take().map_or(Ok(()), Relay::stop),
        };
        if let Some(plugin) = self.plugin {
            plugin.drop_pending().await?;
        }
        let mut link = self.connect().await?;
        self.topology.delete(&mut link).await?;
        link.close().await;
        killed
    }

    /// Where publishers connect.
    pub fn entrance_url(&self) -> Result<Url> {
        let mut url = self.broker_url.clone();
        if let Some(sidecar) = self.sidecar.as_ref().filter(|_| self.topology.way == Way::Port) {
            let port = sidecar.address("amqp")?;
            let changed = [url.set_scheme("amqp"), url.set_ip_host(port.ip()), url.set_port(Some(port.port()))];
            changed.into_iter().try_for_each(|change| change.map_err(|()| "--amqp-url has no host"))?;
        }
        Ok(url)
    }

    /// Publishes and consumes until everything has arrived. Returns the time of the publishing.
    pub async fn flow(&self, load: &Load, ledger: &Ledger) -> Result<Range<Instant>> {
        let url = self.entrance_url()?;
        self.consume_during(ledger, publisher::publish(&url, &self.topology, load, ledger)).await
    }

    /// Consumes while `publishing` runs, and then until everything has arrived.
    pub async fn consume_during<T>(&self, ledger: &Ledger, publishing: impl Future<Output = Result<T>>) -> Result<T> {
        // Traffic without delays is there to measure the port, so it crosses the port both ways.
        let url = if self.load.delay.is_some() { self.broker_url.clone() } else { self.entrance_url()? };
        let link = client::subscribe(&url, &self.topology.queue).await?;
        consumer::consume_during(link, ledger, &self.load, publishing).await
    }

    /// Publishes with no consumer. Returns the time until every message was in the store, or in the last queue.
    pub async fn deposit(&mut self, load: &Load, ledger: &Ledger) -> Result<Duration> {
        let Range { start, mut end } = publisher::publish(&self.entrance_url()?, &self.topology, load, ledger).await?;
        self.deposited += ledger.sent();
        let way = self.topology.way;
        if way != Way::Plugin {
            let counted = self.await_count(self.deposited, self.sidecar.as_ref()).await?;
            // A confirm from the first of two stages says nothing of the second.
            if load.in_flight.is_none() || !matches!(way, Way::Port | Way::Plain) {
                end = counted;
            }
        }
        Ok(end - start)
    }

    /// Waits until the last queue has this many messages, and returns when that was.
    pub async fn await_queued(&self, messages: u64) -> Result<Instant> {
        self.await_count(messages, None).await
    }

    async fn await_count(&self, expected: u64, sidecar: Option<&Sidecar>) -> Result<Instant> {
        let mut link = self.connect().await?;
        let (mut most, mut deadline) = (0, Instant::now() + PATIENCE);
        loop {
            let pending = match sidecar {
                Some(sidecar) => sidecar.pending(&self.topology.prefix).await?,
                None => 0,
            };
            let (count, now) = (pending + self.queued(&mut link).await?, Instant::now());
            if count >= expected {
                link.close().await;
                return Ok(now);
            } else if count > most {
                (most, deadline) = (count, now + PATIENCE);
            } else if now > deadline {
                return Err(format!("only {count} of {expected} messages can be found").into());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// How many of the deposited messages are neither pending nor queued; `None` where that cannot be seen.
    pub async fn lost(&self) -> Result<Option<u64>> {
        let pending = match (&self.sidecar, self.plugin) {
            (Some(sidecar), _) => sidecar.pending(&self.topology.prefix).await?,
            (_, Some(plugin)) => plugin.pending().await?,
            _ if self.topology.way == Way::Plugin => return Ok(None),
            _ => 0,
        };
        let mut link = self.connect().await?;
        let queued = self.queued(&mut link).await?;
        link.close().await;
        Ok(Some(self.deposited.saturating_sub(pending + queued)))
    }

    pub fn cpu_meter(&self) -> CpuMeter {
        CpuMeter::start(self.sidecar.as_ref().and_then(Sidecar::process))
    }

    /// Holdover's peak memory so far, and its disk space now.
    pub fn footprint(&self) -> Figures {
        let sidecar = self.sidecar.as_ref();
        Figures::default()
            .with("peak memory, MiB", sidecar.and_then(|sidecar| sidecar.process()?.peak_resident_mib()))
            .with("disk, MiB", sidecar.map(|sidecar| sidecar.disk_bytes() / MIB))
    }

    async fn connect(&self) -> Result<Link> {
        client::connect(self.broker_url).await
    }

    async fn queued(&self, link: &mut Link) -> Result<u64> {
        Ok(topology::inspect(link, &self.topology.queue).await?.message_count.into())
    }
}
