//! What a delivery from the ingress queue means. Its destination comes from the broker, never from a header.

use std::collections::HashSet;
use std::time::Instant;

use super::Ingress;
use super::parcel::Parcel;
use crate::amqp::content::Content;
use crate::amqp::method::Deliver;
use crate::context::Context;
use crate::intake::consumer::{Batch, Rule};
use crate::intake::parking::ParkingLog;
use crate::message::admit::{Arrival, Unfit};
use crate::message::properties::Properties;
use crate::message::table::Table;
use crate::message::{Fields, Message, Operation, death};
use crate::topology::{Topology, names};

pub struct IngressRule<'a> {
    context: &'a Context,
    topology: &'a Topology,
    ingress: &'a Ingress,
    open_fronts: HashSet<&'a str>,
    parking: ParkingLog,
}

impl Rule for IngressRule<'_> {
    fn take(&mut self, deliver: Deliver<'_>, content: &Content, batch: &mut Batch) {
        let revived = Some(content.properties())
            .filter(|_| deliver.exchange == names::EXPIRED.as_bytes())
            .and_then(|properties| death::revive(Properties::parse(properties).ok()?, names::INGRESS));
        let (source, properties) = match &revived {
            Some(revived) => (revived.exchange, &revived.properties[..]),
            None => (deliver.exchange, content.properties()),
        };
        let source = String::from_utf8_lossy(source);
        let arrival = Arrival {
            vhost: &self.topology.vhost,
            exchange: names::behind(&source).unwrap_or(&source),
            routing_key: deliver.routing_key,
            adopted_queue: None,
            via_queue: true,
            body: content.body(),
            now: self.context.clock.now(),
        };
        let taken = if source == names::RELAY && revived.is_none() {
            self.unpack(&arrival, properties, batch)
        } else if self.open_fronts.contains(&*source) {
            self.hold(&arrival, properties, revived.is_some()).map(|operation| batch.operations.push(operation))
        } else {
            Err(Unfit::NoOpenFront)
        };
        if let Err(unfit) = taken {
            self.parking.note(&arrival, &unfit);
            batch.operations.push(arrival.park(properties, &unfit.to_string(), &self.context.ids));
        }
    }
}

impl<'a> IngressRule<'a> {
    pub fn new(context: &'a Context, topology: &'a Topology, ingress: &'a Ingress) -> Self {
        let open_fronts = topology.plan.delayed_exchange.iter().map(|exchange| exchange.front.as_str()).collect();
        Self { context, topology, ingress, open_fronts, parking: ParkingLog::default() }
    }

    fn hold(&self, arrival: &Arrival<'_>, properties: &[u8], has_expired: bool) -> Result<Operation, Unfit> {
        let clock = *self.ingress.broker_clock.borrow();
        let age = |headers: Table<'_>| clock.age(headers, Instant::now());
        let key_from = self.topology.plan.key_from(arrival.exchange);
        arrival.hold_delivery(properties, key_from, has_expired, age, &self.context.ids)
    }

    fn unpack(&self, arrival: &Arrival<'_>, properties: &[u8], batch: &mut Batch) -> Result<(), Unfit> {
        match Parcel::decode(&Properties::parse(properties)?, arrival.body, self.context.broker.user())? {
            Parcel::Marker { token, .. } => batch.watchers.push(self.ingress.answer(token)),
            Parcel::Answer(_) | Parcel::RollCall => {}
            Parcel::Operations(operations) => batch.operations.extend(operations.into_iter().map(|operation| {
                // A parcel can be delivered twice, and an id must not be.
                let id = self.context.ids.next(operation.message.due(), arrival.now);
                let message = Message::new(Fields { id, vhost: arrival.vhost, ..operation.message.fields() });
                Operation { message, ..operation }
            })),
        }
        Ok(())
    }
}
