//! Has the broker agree to a publish before it is held, so that nobody gains rights by a delay.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use super::connection::{Connection, End};
use super::publish::Decision;
use super::verdicts::Shape;
use crate::amqp::Closed;
use crate::amqp::frame;
use crate::amqp::method::{Method, Publish};
use crate::amqp::probe::{Probe, Questions};
use crate::topology::names;

/// How many of the publishes that wait behind one are asked about together with it.
const ASK_AHEAD: usize = 256;

impl Connection {
    pub fn is_proven_size(&self, size: usize) -> bool {
        size <= self.port.proven_size.load(Ordering::Relaxed)
    }

    /// Decides about a publish for which there is no verdict yet. `shape` has the reason if it cannot be held.
    pub async fn consult(
        &mut self,
        exchange: &[u8],
        shape: Result<Shape<'_>, &String>,
        size: usize,
    ) -> Result<Decision, End> {
        // Usually all is well, and one question covers the publishes that wait behind this one too.
        if let (true, Ok(shape)) = (self.port.hints.suggest_delayed(&self.terms.vhost, exchange), shape) {
            let ahead = self.probes_ahead(shape);
            if self.seek_grant(shape, size, ahead).await?.is_ok() {
                return Ok(Decision::Hold);
            }
        }
        Ok(match (self.look_up(exchange).await?, shape) {
            (Ok(false), _) => Decision::Forward,
            (Err(closed), _) => Decision::Refuse(closed),
            (Ok(true), Err(why)) => Decision::Refuse(Closed::new(Closed::PRECONDITION_FAILED, why)),
            (Ok(true), Ok(shape)) => {
                self.seek_grant(shape, size, Vec::new()).await?.map_or_else(Decision::Refuse, |()| Decision::Hold)
            }
        })
    }

    /// Probes for the publishes already read that will need a grant, guessing that their properties are alike.
    fn probes_ahead(&self, current: Shape<'_>) -> Vec<Probe> {
        let publishes = frame::peek_methods(&self.client.inbox).filter_map(|method| match method {
            Method::Publish(Publish { exchange, routing_key, .. }) => Some((exchange, routing_key)),
            _ => None,
        });
        let wanted = publishes.filter(|&(exchange, routing_key)| {
            !exchange.is_empty()
                && self.port.hints.suggest_delayed(&self.terms.vhost, exchange)
                && !self.verdicts.is_granted(Shape { exchange, routing_key, ..current }, self.now.1)
        });
        let distinct: BTreeSet<_> = wanted.take(ASK_AHEAD).collect();
        distinct
            .into_iter()
            .map(|(exchange, key)| Probe { properties: current.properties.into(), ..Probe::to(exchange, key) })
            .collect()
    }

    /// Has the broker agree that the client may publish these, and that Holdover may release them.
    async fn seek_grant(
        &mut self,
        shape: Shape<'_>,
        size: usize,
        mut probes: Vec<Probe>,
    ) -> Result<Result<(), Closed>, End> {
        let (asked_at, unproven_size) = (self.now.1, if self.is_proven_size(size) { 0 } else { size });
        probes.push(Probe {
            properties: shape.properties.into(),
            size: unproven_size,
            ..Probe::to(shape.exchange, shape.routing_key)
        });
        let mut questions = Questions { exchanges: Vec::new(), probes };
        // The probe is as large as the message.
        if !self.allowance.try_reserve(unproven_size) {
            self.reserve(unproven_size).await?;
        }
        let answer = self.ask(&questions).await?;
        self.allowance.release(unproven_size);
        if answer.is_err() {
            return Ok(answer);
        }
        self.port.proven_size.fetch_max(size, Ordering::Relaxed);

        let fronts =
            questions.probes.iter().filter_map(|probe| names::front(str::from_utf8(&probe.exchange).ok()?).ok());
        questions.exchanges = fronts.collect::<BTreeSet<_>>().into_iter().collect();
        questions.probes.iter_mut().for_each(|probe| probe.size = 0);
        let (port, vhost, asked) = (self.port.clone(), self.terms.vhost.clone(), questions.clone());
        let own_grant = async move {
            let explain = |error: &_| port.own_user.explain("release this message", error);
            let entrance = port.own_user.entrance(&vhost).await.map_err(|error| explain(&*error))?;
            port.own_user.ask(&vhost, asked).await.map_err(|error| explain(&error))?;
            Ok(entrance)
        };
        let entrance = match self.pump_during(own_grant).await? {
            Ok(entrance) => entrance,
            Err(closed) => return Ok(Err(closed)),
        };
        (self.visit, self.entrance) = (Some(entrance.visitors.token()), Some(entrance));
        for Probe { exchange, routing_key, properties, .. } in &questions.probes {
            self.verdicts.grant(Shape { exchange, routing_key, properties }, asked_at);
        }
        Ok(Ok(()))
    }
}
