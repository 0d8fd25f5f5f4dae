//! Takes in what flows through bindings into delayed exchanges. See [`crate::topology::inlet`].

use std::collections::{BTreeSet, HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use lapin::types::FieldTable;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::consumer::{self, Batch, CHANNEL, PREFETCH, Rule};
use super::ingress::Ingress;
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
use crate::topology::{Ownership, Topology, names};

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

    /// For an exchange that has been deleted and declared again: the bindings into the old one are not this one's.
    pub async fn unbind_all(&self, control: &Control, exchange: &str) -> Result<(), BrokerError> {
        if self.exchanges.borrow().contains(exchange) {
            Inlet::of(exchange).unbind_all(control).await?;
        }
        Ok(())
    }

    /// A barrier in the inlet of each exchange that `matters`.
    pub(super) async fn barrier(&self, ingress: &Ingress, matters: impl Fn(&str) -> bool) -> Result<(), TaskError> {
        let exchanges: Vec<_> = self.exchanges.borrow().iter().filter(|exchange| matters(exchange)).cloned().collect();
        let barriers = exchanges.into_iter().map(|exchange| async move {
            let (inlet, mut served) = (Inlet::of(&exchange), self.exchanges.subscribe());
            tokio::select! {
                passed = ingress.barrier_in(Some(&inlet.name)) => passed,
                () = served.wait_for(|all| !all.contains(&exchange)).map(drop) => Ok(()),
            }
        });
        try_join_all(barriers).await.map(drop)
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
        tokio::join!(serve_all, stop.run_until_cancelled(keep_list));
    }

    /// The broker cannot be asked for the list. So it is kept in the store, and told to the sidecar that consumes.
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
            for exchange in &topology.plan.delayed_exchange {
                self.discover(&context.broker, topology, &*topology.in_place().await, &exchange.name).await?;
            }
            known = changes.borrow_and_update().clone();
            if known != kept {
                context.store.set_note(&note, serde_json::to_string(&known).ok().as_deref()).await?;
            }
            check.pass();
            if !Ownership::new(context, topology).role().takes_from_queues() {
                try_join_all(known.iter().map(|exchange| ingress.announce(exchange))).await?;
            }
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
        while !stop.is_cancelled() && self.exchanges.borrow().contains(&exchange) {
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
    ingress: &'a Ingress,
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
            for front in std::iter::repeat(names::front(exchange).unwrap_or_default()) {
                tokio::time::sleep(REVIEW).await;
                let control = topology.in_place().await;
                if topology.exists(&context.broker, &control, &front).await.is_ok_and(|exists| !exists) {
                    inlet.unbind_all(&control).await?;
                    if inlet.is_empty(&control).await? {
                        inlets.exchanges.send_modify(|exchanges| _ = exchanges.remove(exchange));
                        return inlet.delete(&control).await;
                    }
                }
            }
            Ok(())
        };
        tokio::select! {
            ended = consumer::drain(context, topology, link, &inlet.name, self, stop) => ended,
            // Deleting the queue ends its consumer.
            Err(error) = outlive_exchange => Err(TaskError::Broker(error)),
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
        if deliver.exchange == names::ANSWERS.as_bytes()
            && let Some(watcher) = self.ingress.take_marker(content, self.context.broker.user())
        {
            return batch.watchers.push(watcher);
        }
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
            _ if source.is_empty() || source == names::ANSWERS.as_bytes() => Err(Unfit::NoBinding),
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
