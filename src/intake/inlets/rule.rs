//! One inlet's consumer: what its deliveries mean, and its end when the exchange has gone.

use std::pin::pin;

use lapin::types::FieldTable;
use tokio_util::sync::CancellationToken;

use super::{Inlets, MEMORY, REVIEW};
use crate::amqp::content::Content;
use crate::amqp::method::Deliver;
use crate::amqp::{Control, Link};
use crate::context::{Context, TaskError};
use crate::intake::consumer::{self, Batch, CHANNEL, PREFETCH, Rule};
use crate::intake::ingress::Ingress;
use crate::intake::parking::ParkingLog;
use crate::message::admit::{Arrival, Unfit};
use crate::message::properties::Properties;
use crate::message::{Id, death, delay};
use crate::status::Check;
use crate::topology::inlet::{Beacon, Inlet};
use crate::topology::{Topology, names};

pub struct InletRule<'a> {
    pub context: &'a Context,
    pub topology: &'a Topology,
    pub ingress: &'a Ingress,
    pub inlets: &'a Inlets,
    pub exchange: &'a str,
    pub inlet: Inlet,
    pub parking: ParkingLog,
}

impl InletRule<'_> {
    pub async fn attempt(&mut self, check: &mut Check, stop: &CancellationToken) -> Result<(), TaskError> {
        let Self { context, topology, inlets, exchange, .. } = *self;
        let (inlet, front) = (self.inlet.clone(), names::front(exchange).unwrap_or_default());
        let is_gone = async |control: &Control, name: &str| {
            topology.exists(&context.broker, control, name).await.is_ok_and(|exists| !exists)
        };
        let subscribe = async {
            let wait_for_turn = async {
                consumer::wait_for_room(context, check).await?;
                consumer::wait_for_turn(context, topology, check).await
            };
            // The turn may never come, and a barrier in an inlet that has gone would never pass.
            let outlive_inlet = async {
                loop {
                    tokio::time::sleep(REVIEW).await;
                    let control = topology.in_place().await;
                    let _changing = inlets.changing().await;
                    if is_gone(&control, &inlet.expired).await {
                        return inlets.forget(exchange);
                    }
                }
            };
            tokio::select! {
                turn = wait_for_turn => turn?,
                () = outlive_inlet => return Err(TaskError::ConsumerCancelled),
            }
            let control = topology.in_place().await;
            let changing = inlets.changing().await;
            // Another sidecar has cleared it away, or begun to.
            if is_gone(&control, &inlet.expired).await && is_gone(&control, &front).await {
                inlets.forget(exchange);
                Beacon::of(exchange).delete(&control).await?;
                return Err(TaskError::ConsumerCancelled);
            }
            drop(changing);
            inlet.declare(&control).await?;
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
            loop {
                tokio::time::sleep(REVIEW).await;
                let control = topology.in_place().await;
                let _changing = inlets.changing().await;
                if is_gone(&control, &front).await {
                    inlet.unbind_all(&control).await?;
                    if inlet.is_empty(&control).await? {
                        return Ok::<_, TaskError>(control);
                    }
                }
            }
        };
        let leave = stop.child_token();
        let mut drain = pin!(consumer::drain(context, topology, link, &inlet.name, self, &leave));
        let control = tokio::select! {
            ended = &mut drain => return ended.map(drop),
            outlived = outlive_exchange => outlived?,
        };
        leave.cancel();
        drain.await?;
        let _changing = inlets.changing().await;
        // The exchange may be back by now, and the count left out what had been delivered and not yet stored.
        if is_gone(&control, &front).await && inlet.is_empty(&control).await? {
            inlets.forget(exchange);
            inlet.delete(&control).await?;
            // Last, so that a roll call finds what an interruption has left.
            Beacon::of(exchange).delete(&control).await?;
        }
        Ok(())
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

    fn remember(&self, id: Id, trail: Vec<String>) {
        // A cycle through one inlet alone shows in the message's source.
        if self.inlets.exchanges.borrow().len() < 2 {
            return;
        }
        let mut trails = self.inlets.trails.lock().expect("no holder panics");
        if trails.len() >= MEMORY {
            trails.clear();
        }
        trails.insert(id, trail);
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
        self.remember(operation.message.id(), trail);
        batch.operations.push(operation);
    }
}
