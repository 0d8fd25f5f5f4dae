//! Looks at an application's queue: may Holdover consume it, and how does it dead-letter?

use crate::amqp::management::ManagementError;
use crate::amqp::probe::{Probe, Questions};
use crate::amqp::{BrokerError, Closed, Event, Link, method};
use crate::context::{Context, TaskError};
use crate::topology::{DeadLettering, Topology, Unadoptable, names};

/// Why a queue is left to the broker for now.
#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("it does not exist; it will be adopted once it does")]
    Missing,
    #[error("it is refused: {0}")]
    Unadoptable(#[from] Unadoptable),
    #[error("it is refused: an application consumes it, and Holdover would take that application's messages")]
    Consumed,
    #[error(
        "it is refused: Holdover may not publish to its dead-letter exchange {exchange:?} ({closed}); that exchange \
         must exist, must not be internal, and Holdover's user needs write permission on it"
    )]
    Unpublishable { exchange: String, closed: Closed },
    #[error("it is refused: {0}; with `rabbitmqctl set_permissions`, give Holdover's user read permission on it")]
    Unreadable(Closed),
    #[error("its settings are unknown; give --management-url, or dead_letter_exchange in the config file")]
    Undescribed,
    #[error(transparent)]
    Management(#[from] ManagementError),
    #[error(transparent)]
    Task(#[from] TaskError),
}

impl From<BrokerError> for Obstacle {
    fn from(error: BrokerError) -> Self {
        Self::Task(error.into())
    }
}

impl Obstacle {
    /// Whether it lies in the queue or in Holdover's rights, so that no other sidecar would do better.
    pub fn is_final(&self) -> bool {
        !matches!(self, Self::Undescribed | Self::Management(_) | Self::Task(_))
    }

    /// Reads an error from a request that named the queue.
    pub fn of_queue(error: BrokerError) -> Self {
        match error {
            BrokerError::Refused(closed) if closed.code == Closed::NOT_FOUND => Self::Missing,
            BrokerError::Refused(closed) if closed.code == Closed::RESOURCE_LOCKED => Unadoptable::Exclusive.into(),
            BrokerError::Refused(closed) if closed.text.contains("in exclusive use") => Self::Consumed,
            BrokerError::Refused(closed) if closed.code == Closed::ACCESS_REFUSED => Self::Unreadable(closed),
            error => error.into(),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Inspection<'a> {
    pub context: &'a Context,
    pub topology: &'a Topology,
    pub queue: &'a str,
}

impl Inspection<'_> {
    /// From the config file, or else from the management API.
    pub async fn dead_lettering(self) -> Result<DeadLettering, Obstacle> {
        if let Some(described) = self.topology.plan.dead_lettering(self.queue) {
            return Ok(described.clone());
        }
        let management = self.context.management.as_ref().ok_or(Obstacle::Undescribed)?;
        let queue = management.queue(&self.topology.vhost, self.queue).await?.ok_or(Obstacle::Missing)?;
        Ok(DeadLettering::of(&queue)?)
    }

    /// `own` is how many of the queue's consumers are Holdover's.
    pub async fn check_consumers(self, own: u32) -> Result<(), Obstacle> {
        let counts = self.topology.in_place().await.queue(self.queue).await.map_err(Obstacle::of_queue)?;
        if counts.ok_or(Obstacle::Missing)?.consumer_count() > own { Err(Obstacle::Consumed) } else { Ok(()) }
    }

    pub async fn check_exchange(self, dead_lettering: &DeadLettering) -> Result<(), Obstacle> {
        let DeadLettering { exchange, routing_key, .. } = dead_lettering;
        let probe = Probe::to(exchange, routing_key.as_deref().unwrap_or_default());
        // On a connection of its own, since an alarm blocks one that has published.
        let mut link = Link::connect(&self.context.broker, &self.topology.vhost, "dead-letter probe").await?;
        Questions { probes: vec![probe], ..Questions::default() }.write(link.outbox(), 1);
        let refusal = loop {
            match link.next().await? {
                Event::Method(frame) if frame.method_id() == Some(method::TX_ROLLBACK_OK) => break None,
                Event::ChannelClosed(_, closed) => break Some(closed),
                // There is no telling until it ends, and the queue is better drained meanwhile.
                _ if link.alarm().is_some() => return Ok(()),
                _ => {}
            }
        };
        link.close().await;
        // A topic permission may well allow the keys that messages bring.
        match refusal.filter(|closed| routing_key.is_some() || !closed.text.contains("access to topic")) {
            Some(closed) => Err(Obstacle::Unpublishable { exchange: names::spelling(exchange).into(), closed }),
            None => Ok(()),
        }
    }
}
