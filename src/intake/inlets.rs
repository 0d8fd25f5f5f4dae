//! Takes in what flows through bindings into delayed exchanges. See [`crate::topology::inlet`].

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Mutex;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use lapin::types::FieldTable;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::consumer::{self, Batch, CHANNEL, PREFETCH, Rule};
use super::parking::ParkingLog;
use crate::amqp::content::Content;
use crate::amqp::method::Deliver;
use crate::amqp::{Broker, BrokerError, Control, Link};
use crate::context::{Context, Retry, TaskError};
use crate::message::admit::{Arrival, Unfit};
use crate::message::properties::Properties;
use crate::message::{Id, death, delay};
use crate::status::Check;
use crate::topology::inlet::Inlet;
use crate::topology::{Topology, names};

/// How often an inlet checks that its exchange is still delayed.
const REVIEW: Duration = Duration::from_secs(5);
/// Bounds what is remembered of exchanges looked at, and of messages passed.
const MEMORY: usize = 16_384;

/// One vhost's inlets.
#[derive(Default)]
pub struct Inlets {
    /// The exchanges that have one.
    exchanges: watch::Sender<BTreeSet<String>>,
    looked_at: Mutex<HashSet<String>>,
    /// For recent messages, the exchanges that they have been through. The broker cannot see a cycle of
    /// bindings that leads through Holdover.
    trails: Mutex<HashMap<Id, Vec<String>>>,
}

impl Inlets {
    /// Declares an exchange's inlet, and serves it from now on.
    pub async fn open(&self, control: &Control, exchange: &str) -> Result<(), BrokerError> {
        Inlet::of(exchange).declare(control).await?;
        self.exchanges.send_if_modified(|exchanges| exchanges.insert(exchange.into()));
        Ok(())
    }

    /// Serves an inlet that another sidecar, or `holdover migrate`, has declared. Looks only once.
    pub async fn discover(
        &self,
        broker: &Broker,
        topology: &Topology,
        control: &Control,
        exchange: &str,
    ) -> Result<(), BrokerError> {
        if self.looked_at.lock().expect("no holder panics").contains(exchange) {
            return Ok(());
        }
        if topology.exists(broker, control, &Inlet::of(exchange).name).await? {
            self.exchanges.send_if_modified(|exchanges| exchanges.insert(exchange.into()));
        }
        let mut looked_at = self.looked_at.lock().expect("no holder panics");
        if looked_at.len() >= MEMORY {
            looked_at.clear();
        }
        looked_at.insert(exchange.into());
        Ok(())
    }

    /// Deletes the inlet, if there is one, of an exchange that has been deleted.
    pub async fn forget(&self, control: &Control, exchange: &str) -> Result<(), BrokerError> {
        if self.exchanges.send_if_modified(|exchanges| exchanges.remove(exchange)) {
            Inlet::of(exchange).delete(control).await?;
        }
        Ok(())
    }

    /// The list is kept in the store, since the broker cannot be asked for it.
    pub(super) async fn run(&self, context: &Context, topology: &Topology, stop: &CancellationToken) {
        let note = format!("inlets in {}", topology.vhost);
        let start = async {
            let mut kept = BTreeSet::new();
            let mut retry = (Retry::default(), context.health.check(&topology.vhost, "inlets"));
            while let Err(error) = self.recall(context, topology, &note, &mut kept).await {
                retry.0.after(error, &mut retry.1, stop).await;
            }
            kept
        };
        let Some(mut kept) = stop.run_until_cancelled(start).await else { return };
        let (mut changes, mut served, mut tasks) =
            (self.exchanges.subscribe(), BTreeSet::new(), FuturesUnordered::new());
        while !stop.is_cancelled() {
            let wanted = changes.borrow_and_update().clone();
            for exchange in &wanted {
                if served.insert(exchange.clone()) {
                    tasks.push(self.serve(context, topology, exchange.clone(), stop));
                }
            }
            let list = serde_json::to_string(&wanted).unwrap_or_default();
            tokio::select! {
                Ok(()) = context.store.set_note(&note, Some(&list)), if wanted != kept => kept = wanted,
                Some(ended) = tasks.next() => drop(served.remove(&ended)),
                _ = changes.changed() => {}
                () = stop.cancelled() => {}
            }
        }
        tasks.count().await;
    }

    async fn recall(
        &self,
        context: &Context,
        topology: &Topology,
        note: &str,
        kept: &mut BTreeSet<String>,
    ) -> Result<(), TaskError> {
        *kept = context.store.note(note).await?.and_then(|list| serde_json::from_str(&list).ok()).unwrap_or_default();
        self.exchanges.send_modify(|exchanges| exchanges.extend(kept.iter().cloned()));
        for exchange in &topology.plan.delayed_exchange {
            self.discover(&context.broker, topology, &*topology.in_place().await, &exchange.name).await?;
        }
        Ok(())
    }

    async fn serve(
        &self,
        context: &Context,
        topology: &Topology,
        exchange: String,
        stop: &CancellationToken,
    ) -> String {
        let (mut retry, mut check) =
            (Retry::default(), context.health.check(&topology.vhost, &format!("inlet of {exchange:?}")));
        while !stop.is_cancelled() && self.exchanges.borrow().contains(&exchange) {
            let mut rule = InletRule {
                context,
                topology,
                inlets: self,
                exchange: &exchange,
                inlet: Inlet::of(&exchange),
                parking: ParkingLog::default(),
            };
            if let Err(error) = rule.attempt(&mut check, stop).await
                && self.exchanges.borrow().contains(&exchange)
            {
                retry.after(error, &mut check, stop).await;
            }
        }
        exchange
    }
}

struct InletRule<'a> {
    context: &'a Context,
    topology: &'a Topology,
    inlets: &'a Inlets,
    exchange: &'a str,
    inlet: Inlet,
    parking: ParkingLog,
}

impl InletRule<'_> {
    async fn attempt(&mut self, check: &mut Check, stop: &CancellationToken) -> Result<(), TaskError> {
        let Self { context, topology, inlets, exchange, .. } = *self;
        let inlet = self.inlet.clone();
        let subscribe = async {
            consumer::wait_for_turn(context, topology, check).await?;
            inlet.declare(&*topology.in_place().await).await?;
            let mut link = Link::connect(&context.broker, &topology.vhost, "inlet").await?;
            link.open_channel(CHANNEL).await?;
            for queue in [&inlet.expired, &inlet.name] {
                link.consume(CHANNEL, queue, PREFETCH, FieldTable::default()).await?;
            }
            Ok::<_, TaskError>(link)
        };
        let Some(link) = stop.run_until_cancelled(subscribe).await.transpose()? else { return Ok(()) };
        check.pass();
        let outlive_exchange = async {
            // After a broker restart, clients get time to declare a transient exchange again.
            for front in std::iter::repeat(names::front(exchange).unwrap_or_default()) {
                tokio::time::sleep(REVIEW).await;
                let control = topology.in_place().await;
                if topology.exists(&context.broker, &control, &front).await.is_ok_and(|exists| !exists) {
                    return inlets.forget(&control, exchange).await;
                }
            }
            Ok(())
        };
        tokio::select! {
            ended = consumer::drain(context, topology, link, &inlet.name, self, stop) => ended,
            // Deleting the queue ends its consumer.
            Err(error) = outlive_exchange => Err(error.into()),
        }
    }

    /// The exchanges that a message has been through, the one that it was published to included.
    fn trail(&self, source: &[u8], properties: &[u8]) -> Vec<String> {
        let earlier = delay::id_of(properties)
            .and_then(|id| self.inlets.trails.lock().expect("no holder panics").get(&id).cloned());
        let source = String::from_utf8_lossy(source).into_owned();
        // A consumer that publishes a message again begins a new trail.
        let mut trail = earlier.filter(|trail| trail.last() == Some(&source)).unwrap_or_else(|| vec![source]);
        trail.push(self.exchange.into());
        trail
    }
}

impl Rule for InletRule<'_> {
    fn take(&mut self, deliver: Deliver<'_>, content: &Content, batch: &mut Batch) {
        let revived = Some(content.properties())
            .filter(|_| deliver.exchange == self.inlet.expired.as_bytes())
            .and_then(|properties| death::revive(Properties::parse(properties).ok()?, &self.inlet.name));
        let (source, properties) =
            revived.as_ref().map_or((deliver.exchange, content.properties()), |it| (it.exchange, &it.properties));
        let trail = self.trail(source, properties);
        // Like the broker, pass each exchange once.
        if trail[..trail.len() - 1].iter().any(|passed| passed == self.exchange) {
            return;
        }
        let arrival = Arrival {
            vhost: &self.topology.vhost,
            exchange: self.exchange,
            routing_key: deliver.routing_key,
            adopted_queue: None,
            via_queue: true,
            body: content.body(),
            now: self.context.clock.now(),
        };
        let ids = &self.context.ids;
        let held = match source {
            b"" => Err(Unfit::NoBinding),
            _ => arrival.hold_delivery(
                properties,
                self.topology.plan.key_from(self.exchange),
                revived.is_some(),
                |_| 0,
                ids,
            ),
        };
        let held = held.inspect_err(|unfit| self.parking.note(&arrival, unfit));
        let operation = held.unwrap_or_else(|unfit| arrival.park(properties, &unfit.to_string(), ids));
        let mut trails = self.inlets.trails.lock().expect("no holder panics");
        if trails.len() >= MEMORY {
            trails.clear();
        }
        trails.insert(operation.message.id(), trail);
        batch.operations.push(operation);
    }
}
