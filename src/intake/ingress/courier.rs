//! Publishes parcels and takes answers, over a connection of its own.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::markers::Markers;
use super::parcel::Parcel;
use crate::amqp::content::Content;
use crate::amqp::method::{self, Publish};
use crate::amqp::{BrokerError, Event, Link};
use crate::context::{Context, TaskError};
use crate::message::properties::Properties;
use crate::topology::inlet::Beacon;
use crate::topology::{Mailbox, Topology, names};

const CHANNEL: u16 = 1;
const ANSWER_CHANNEL: u16 = 2;
const MAX_GROUP: usize = 256;

pub(super) struct Errand {
    pub parcels: Vec<Parcel>,
    pub done: Option<oneshot::Sender<Result<(), TaskError>>>,
}

pub struct Courier {
    errands: mpsc::Receiver<Errand>,
    listeners: Listeners,
    /// The connection, and the tag of its latest publish.
    link: Option<(Link, u64)>,
}

impl Courier {
    pub(super) fn new(
        markers: Arc<Markers>,
        announced: watch::Sender<BTreeSet<String>>,
    ) -> (mpsc::Sender<Errand>, Self) {
        let (sender, errands) = mpsc::channel(MAX_GROUP);
        (sender, Self { errands, listeners: Listeners { markers, announced }, link: None })
    }

    pub async fn run(mut self, context: &Context, topology: &Topology, stop: &CancellationToken) {
        stop.run_until_cancelled(self.serve(context, topology)).await;
        OptionFuture::from(self.link.map(|(link, _)| link.close())).await;
    }

    async fn serve(&mut self, context: &Context, topology: &Topology) {
        loop {
            let mut errands = Vec::new();
            tokio::select! {
                _ = self.errands.recv_many(&mut errands, MAX_GROUP) => {}
                Some(event) = OptionFuture::from(self.link.as_mut().map(|(link, _)| link.next())) => {
                    match event {
                        Ok(Event::Content(answer)) => self.listeners.take_answer(context, &answer),
                        Ok(Event::Method(frame)) if frame.method_id() == Some(method::CANCEL) => self.link = None,
                        Ok(Event::ChannelClosed(..)) | Err(_) => self.link = None,
                        Ok(_) => {}
                    }
                }
            }
            errands.retain(|errand| errand.done.as_ref().is_none_or(|done| !done.is_closed()));
            // A parcel that the broker may find too large must not take others down with it.
            let (large, small): (Vec<_>, Vec<_>) =
                errands.into_iter().partition(|errand| errand.parcels.iter().any(Parcel::is_large));
            for group in [small]
                .into_iter()
                .chain(large.into_iter().map(|errand| vec![errand]))
                .filter(|group| !group.is_empty())
            {
                let mut failure = self.deliver(context, topology, &group).await.err();
                let failed = failure.is_some();
                if failed {
                    self.link = None;
                    topology.repair();
                }
                for done in group.into_iter().filter_map(|errand| errand.done) {
                    let _ =
                        done.send(if failed { Err(failure.take().unwrap_or(TaskError::NotEnqueued)) } else { Ok(()) });
                }
            }
        }
    }

    async fn deliver(&mut self, context: &Context, topology: &Topology, group: &[Errand]) -> Result<(), TaskError> {
        let (link, last_tag) = match &mut self.link {
            Some(connected) => connected,
            unconnected => {
                topology.control().await.map_err(|_| TaskError::NotEnqueued)?;
                let mut link = Link::connect(&context.broker, &topology.vhost, "relay").await?;
                subscribe_to_answers(&mut link, &self.listeners.markers.address()).await?;
                link.outbox().open_confirm_channel(CHANNEL);
                unconnected.insert((link, 0))
            }
        };
        let mut unconfirmed = BTreeSet::new();
        for parcel in group.iter().flat_map(|errand| &errand.parcels) {
            // Nobody waits for a roll call, and one inlet's trouble must not hold up what goes with it.
            let is_awaited = *parcel != Parcel::RollCall;
            if !is_awaited && link.alarm().is_some() {
                continue;
            }
            let (properties, body) = parcel.encode(context.broker.user());
            let (exchange, routing_key) = parcel.address();
            // The sidecar or the inlet that the others are for may have gone.
            let mandatory = exchange == names::RELAY;
            let publish = Publish { mandatory, ..Publish::to(exchange.as_bytes(), routing_key.as_bytes()) };
            link.outbox().publish(CHANNEL, publish, &properties, &body);
            *last_tag += 1;
            unconfirmed.extend(is_awaited.then_some(*last_tag));
        }
        while !unconfirmed.is_empty() {
            match link.next().await? {
                Event::Confirm(_, confirm) if confirm.ack => unconfirmed.retain(|tag| !confirm.covers(*tag)),
                Event::Confirm(_, nack) if !unconfirmed.iter().any(|tag| nack.covers(*tag)) => {}
                Event::Content(answer) if answer.method.channel == ANSWER_CHANNEL => {
                    self.listeners.take_answer(context, &answer);
                }
                Event::Confirm(..) | Event::Content(_) => return Err(TaskError::NotEnqueued),
                Event::ChannelClosed(_, closed) => return Err(BrokerError::Refused(closed).into()),
                Event::Method(frame) if frame.method_id() == Some(method::CANCEL) => {
                    return Err(TaskError::ConsumerCancelled);
                }
                Event::Method(_) => {}
            }
        }
        Ok(())
    }
}

async fn subscribe_to_answers(link: &mut Link, address: &str) -> Result<(), BrokerError> {
    // The broker may not have noticed yet that the last connection has gone, so its name cannot be used again.
    let name = format!("{}.{:016x}", names::ANSWERS, rand::random::<u64>());
    let mailbox = |routing_key| Mailbox { exchange: names::ANSWERS, routing_key, queue: &name };
    mailbox(address).open(link, ANSWER_CHANNEL).await?;
    mailbox(names::ROLL_CALL).bind(link, ANSWER_CHANNEL).await?;
    // With no inlet a roll call would be unroutable, which the broker counts and its usual alerts report.
    Mailbox { exchange: names::ROLL_CALL, ..mailbox("") }.bind(link, ANSWER_CHANNEL).await
}

/// Those who wait for what comes to the mailbox.
struct Listeners {
    markers: Arc<Markers>,
    announced: watch::Sender<BTreeSet<String>>,
}

impl Listeners {
    fn take_answer(&self, context: &Context, content: &Content) {
        let Ok(properties) = Properties::parse(content.properties()) else { return };
        match Parcel::decode(&properties, content.body(), context.broker.user()) {
            Ok(Parcel::Answer(token)) => self.markers.handle_arrival(token),
            Ok(Parcel::RollCall) => {
                if let Some(exchange) = properties.headers().ok().and_then(Beacon::exchange_behind) {
                    self.announced.send_if_modified(|announced| announced.insert(exchange.into()));
                }
            }
            _ => {}
        }
    }
}
