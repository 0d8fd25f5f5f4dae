//! Publishes parcels to the ingress queue, over a connection that is opened when first needed.

use std::collections::BTreeSet;

use futures_util::future::OptionFuture;
use tokio::sync::{mpsc, oneshot};

use super::parcel::Parcel;
use crate::amqp::method::Publish;
use crate::amqp::{BrokerError, Event, Link};
use crate::context::{Context, TaskError};
use crate::topology::{Topology, names};

const CHANNEL: u16 = 1;
const MAX_GROUP: usize = 256;

pub(super) struct Errand {
    pub parcels: Vec<Parcel>,
    pub done: oneshot::Sender<Result<(), TaskError>>,
}

pub struct Courier {
    errands: mpsc::Receiver<Errand>,
    /// The connection, and the tag of its latest publish.
    link: Option<(Link, u64)>,
}

impl Courier {
    pub(super) fn new() -> (mpsc::Sender<Errand>, Self) {
        let (sender, errands) = mpsc::channel(MAX_GROUP);
        (sender, Self { errands, link: None })
    }

    pub async fn run(mut self, context: &Context, topology: &Topology) {
        loop {
            let mut errands = Vec::new();
            tokio::select! {
                _ = self.errands.recv_many(&mut errands, MAX_GROUP) => {}
                Some(event) = OptionFuture::from(self.link.as_mut().map(|(link, _)| link.next())) => {
                    self.link.take_if(|_| matches!(event, Err(_) | Ok(Event::ChannelClosed(..))));
                }
            }
            errands.retain(|errand| !errand.done.is_closed());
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
                for errand in group {
                    let _ = errand.done.send(if failed {
                        Err(failure.take().unwrap_or(TaskError::NotEnqueued))
                    } else {
                        Ok(())
                    });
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
                link.outbox().open_confirm_channel(CHANNEL);
                unconnected.insert((link, 0))
            }
        };
        let mut unconfirmed = BTreeSet::new();
        for parcel in group.iter().flat_map(|errand| &errand.parcels) {
            let (properties, body) = parcel.encode(context.broker.user());
            link.outbox().publish(CHANNEL, Publish::to(names::RELAY.as_bytes(), b"").mandatory(), &properties, &body);
            *last_tag += 1;
            unconfirmed.insert(*last_tag);
        }
        while !unconfirmed.is_empty() {
            match link.next().await? {
                Event::Confirm(_, confirm) if confirm.ack => unconfirmed.retain(|tag| !confirm.covers(*tag)),
                Event::Confirm(..) | Event::Content(_) => return Err(TaskError::NotEnqueued),
                Event::ChannelClosed(_, closed) => return Err(BrokerError::Refused(closed).into()),
                Event::Method(_) => {}
            }
        }
        Ok(())
    }
}
