//! The ingress queue: what publishers send to a front, and the one order of all keyed operations.

mod broker_clock;
mod courier;
mod markers;
mod parcel;
mod rule;

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use lapin::types::FieldTable;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

pub(super) use self::broker_clock::BrokerClock;
pub use self::courier::Courier;
use self::courier::Errand;
use self::markers::{Markers, Token};
use self::parcel::Parcel;
use self::rule::IngressRule;
use super::consumer::{self, CHANNEL, PREFETCH, Parting, Watcher};
use crate::amqp::Link;
use crate::amqp::content::Content;
use crate::context::{Context, Retry, TaskError};
use crate::message::Operation;
use crate::message::properties::Properties;
use crate::status::Check;
use crate::store::StoreError;
use crate::topology::{Topology, names};

/// Markers are sent again after this long, since the sidecar that took them may have died before it answered.
const FIRST_RESEND: Duration = Duration::from_secs(1);

pub struct Ingress {
    errands: mpsc::Sender<Errand>,
    markers: Arc<Markers>,
    broker_clock: watch::Sender<BrokerClock>,
    /// The exchanges whose inlets have answered a roll call, until they are served.
    pub(super) announced: watch::Sender<BTreeSet<String>>,
}

impl Ingress {
    pub fn new() -> (Self, Courier) {
        let markers = Arc::new(Markers::new());
        let announced = watch::Sender::default();
        let (errands, courier) = Courier::new(markers.clone(), announced.clone());
        (Self { errands, markers, broker_clock: watch::Sender::default(), announced }, courier)
    }

    /// Sends keyed operations through the queue, and returns once the broker has confirmed them.
    pub async fn relay(&self, operations: Vec<Operation>) -> Result<(), TaskError> {
        self.send(Parcel::pack(operations)).await
    }

    /// Returns once everything that the broker confirmed into the queue before this call is in the store of
    /// whichever sidecar consumes it. Waits for as long as none does.
    pub async fn barrier(&self) -> Result<(), TaskError> {
        self.barrier_in(None).await
    }

    /// A barrier in the queue of this inlet, or else in the ingress queue.
    pub(super) async fn barrier_in(&self, inlet: Option<&str>) -> Result<(), TaskError> {
        // From 4.0 a quorum queue has a line for each priority, and either can overtake the other.
        let [(low, first), (high, second)] = [self.markers.expect(), self.markers.expect()];
        let markers = || {
            [(low, 0), (high, u8::MAX)].map(|(token, priority)| Parcel::Marker {
                token,
                priority,
                inlet: inlet.map(Into::into),
            })
        };
        let (mut arrivals, mut patience) = (pin!(join(first, second)), FIRST_RESEND);
        loop {
            self.send(markers().into()).await?;
            if tokio::time::timeout(patience, &mut arrivals).await.is_ok() {
                return Ok(());
            }
            patience = patience.saturating_mul(2);
        }
    }

    /// Has every inlet announce itself to every sidecar. A call can be lost.
    pub(super) fn call_roll(&self) {
        let _ = self.errands.try_send(Errand { parcels: vec![Parcel::RollCall], done: None });
    }

    /// What to do once a marker that came through an inlet is acknowledged.
    pub(super) fn take_marker(&self, content: &Content, user: &str) -> Option<Watcher> {
        match Parcel::decode(&Properties::parse(content.properties()).ok()?, content.body(), user) {
            Ok(Parcel::Marker { token, .. }) => Some(self.answer(token)),
            _ => None,
        }
    }

    async fn send(&self, parcels: Vec<Parcel>) -> Result<(), TaskError> {
        let (done, outcome) = oneshot::channel();
        let _ = self.errands.send(Errand { parcels, done: Some(done) }).await;
        outcome.await.unwrap_or(Err(StoreError::Closed.into()))
    }

    /// Tells the sender of a marker that it has come through.
    fn answer(&self, token: Token) -> Watcher {
        let (markers, errands) = (self.markers.clone(), self.errands.clone());
        Box::new(move || {
            if markers.is_own(token) {
                markers.handle_arrival(token);
            } else {
                // If there is no room, the sender asks again.
                let _ = errands.try_send(Errand { parcels: vec![Parcel::Answer(token)], done: None });
            }
        })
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
            // Even with a blocked store the queue is read until a message needs room, so that markers get through.
            match self.attempt(context, topology, &mut check, stop).await {
                Ok(Parting::Clean) => {}
                Ok(Parting::GaveBack) => {
                    _ = stop.run_until_cancelled(consumer::wait_for_room(context, &mut check)).await
                }
                Err(error) => {
                    topology.repair();
                    retry.after(error, &mut check, stop).await;
                }
            }
        }
    }

    async fn attempt(
        &self,
        context: &Context,
        topology: &Topology,
        check: &mut Check,
        stop: &CancellationToken,
    ) -> Result<Parting, TaskError> {
        let subscribe = async {
            consumer::wait_for_turn(context, topology, check).await?;
            // Only what comes through an open front is asked for its age.
            self.broker_clock.send_replace(match topology.plan.delayed_exchange.is_empty() {
                true => BrokerClock::Unused,
                false => BrokerClock::read(&context.broker, &topology.vhost).await,
            });
            let mut link = Link::connect(&context.broker, &topology.vhost, "ingress").await?;
            link.open_channel(CHANNEL).await?;
            for queue in [names::EXPIRED, names::INGRESS] {
                link.consume(CHANNEL, queue, PREFETCH, FieldTable::default()).await?;
            }
            Ok::<_, TaskError>(link)
        };
        let Some(link) = stop.run_until_cancelled(subscribe).await.transpose()? else { return Ok(Parting::Clean) };
        check.pass();
        let mut rule = IngressRule::new(context, topology, self);
        tokio::select! {
            ended = consumer::drain(context, topology, link, names::INGRESS, &mut rule, stop) => ended,
            never = BrokerClock::follow(&context.broker, &topology.vhost, &self.broker_clock) => match never {},
        }
    }
}
