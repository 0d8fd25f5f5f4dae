//! The ingress queue: what publishers send to a front, and the one order of all keyed operations.

mod broker_clock;
mod courier;
mod parcel;
mod rule;

use std::collections::HashMap;
use std::sync::Mutex;

use lapin::types::FieldTable;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use self::broker_clock::BrokerClock;
pub use self::courier::Courier;
use self::courier::Errand;
use self::parcel::Parcel;
use self::rule::IngressRule;
use super::consumer::{self, CHANNEL, PREFETCH};
use crate::amqp::Link;
use crate::context::{Context, Retry, TaskError};
use crate::message::Operation;
use crate::status::Check;
use crate::store::StoreError;
use crate::topology::{Topology, names};

pub struct Ingress {
    errands: mpsc::Sender<Errand>,
    /// Those who wait for a marker to come through the queue, by its token.
    watchers: Mutex<HashMap<u128, oneshot::Sender<()>>>,
    broker_clock: watch::Sender<Option<BrokerClock>>,
}

impl Ingress {
    pub fn new() -> (Self, Courier) {
        let (errands, courier) = Courier::new();
        (Self { errands, watchers: Mutex::default(), broker_clock: watch::Sender::default() }, courier)
    }

    /// Sends keyed operations through the queue, and returns once the broker has confirmed them.
    pub async fn relay(&self, operations: Vec<Operation>) -> Result<(), TaskError> {
        self.send(Parcel::pack(operations)).await
    }

    /// Returns once everything that the broker confirmed into the queue before this call is in the store.
    pub async fn barrier(&self) -> Result<(), TaskError> {
        // From 4.0 a quorum queue has a line for each priority, and either can overtake the other.
        let markers = [0, u8::MAX].map(|priority| (rand::random(), priority));
        let arrivals = markers.map(|(token, _)| {
            let (watcher, arrival) = oneshot::channel();
            let mut watchers = self.watchers.lock().expect("no holder panics");
            watchers.retain(|_, watcher| !watcher.is_closed());
            watchers.insert(token, watcher);
            arrival
        });
        self.send(markers.map(|(token, priority)| Parcel::Marker { token, priority }).into()).await?;
        for arrival in arrivals {
            arrival.await.map_err(|_| TaskError::ConsumerCancelled)?;
        }
        Ok(())
    }

    /// Like [`Ingress::barrier`], and none of those messages can be delivered again, even after a crash.
    /// That makes it safe to tell someone that one of them is cancelled.
    pub async fn settle(&self) -> Result<(), TaskError> {
        self.barrier().await?;
        // These markers enter the queue's log after the acknowledgements of the first.
        self.barrier().await
    }

    async fn send(&self, parcels: Vec<Parcel>) -> Result<(), TaskError> {
        let (done, outcome) = oneshot::channel();
        let _ = self.errands.send(Errand { parcels, done }).await;
        outcome.await.unwrap_or(Err(StoreError::Closed.into()))
    }

    pub(super) async fn consume(
        &self,
        context: &Context,
        topology: &Topology,
        mut check: Check,
        stop: &CancellationToken,
    ) {
        let mut retry = Retry::default();
        while !stop.is_cancelled() {
            if let Err(error) = self.attempt(context, topology, &mut check, stop).await {
                topology.repair();
                retry.after(error, &mut check, stop).await;
            }
        }
    }

    async fn attempt(
        &self,
        context: &Context,
        topology: &Topology,
        check: &mut Check,
        stop: &CancellationToken,
    ) -> Result<(), TaskError> {
        let subscribe = async {
            topology.in_place().await;
            let mut blocked = context.store.blocked();
            if blocked.borrow().is_some() {
                // Release goes on, so the sidecar stays ready.
                check.pass();
                blocked.wait_for(Option::is_none).await.map_err(|_| StoreError::Closed)?;
            }
            let reading = BrokerClock::read(&context.broker, &topology.vhost).await;
            self.broker_clock.send_replace(reading.unwrap_or_default());
            let mut link = Link::connect(&context.broker, &topology.vhost, "ingress").await?;
            link.open_channel(CHANNEL).await?;
            for queue in [names::EXPIRED, names::INGRESS] {
                link.consume(CHANNEL, queue, PREFETCH, FieldTable::default()).await?;
            }
            Ok::<_, TaskError>((link, reading != Some(None)))
        };
        let Some((link, may_stamp)) = stop.run_until_cancelled(subscribe).await.transpose()? else { return Ok(()) };
        check.pass();
        let mut rule = IngressRule::new(context, topology, self);
        tokio::select! {
            ended = consumer::drain(context, link, names::INGRESS, &mut rule, stop) => ended,
            never = BrokerClock::follow(&context.broker, &topology.vhost, &self.broker_clock), if may_stamp => match never {},
        }
    }
}
