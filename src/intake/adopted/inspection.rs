//! Looks at an application's queue: may Holdover consume it, and how does it dead-letter?

use serde::Deserialize;
use serde_json::Value;

use crate::amqp::management::{Management, ManagementError, Queue, Table, unless_missing};
use crate::amqp::probe::{Probe, Questions};
use crate::amqp::{BrokerError, Closed, Control, Event, Link, method};
use crate::context::{Context, TaskError};
use crate::topology::{DeadLettering, Topology, Unadoptable, names};

/// A queue in the management API, with an absent policy kept apart from an empty one.
#[derive(Deserialize)]
struct Described {
    #[serde(rename = "effective_policy_definition")]
    policy: Option<Value>,
    #[serde(flatten)]
    queue: Queue,
}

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
    #[error(
        "the broker's statistics do not show its policy yet; if they are turned off, give dead_letter_exchange in \
         the config file"
    )]
    PolicyUnknown,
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
        !matches!(self, Self::Undescribed | Self::PolicyUnknown | Self::Management(_) | Self::Task(_))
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
        let path = ["queues", &self.topology.vhost, self.queue];
        let described = unless_missing(management.get_with(&path, &[("disable_stats", "true")]).await)?;
        let Some(Described { policy, queue }) = described else {
            // Under a wrong --management-url, everything is missing.
            management.get::<Value>(&["whoami"]).await?;
            return Err(Obstacle::Missing);
        };
        let effective_policy = match policy {
            Some(policy) => policy.as_object().cloned().unwrap_or_default(),
            None => self.policy_from_statistics(management).await?,
        };
        Ok(DeadLettering::of(&Queue { effective_policy, ..queue })?)
    }

    /// Waits for the statistics only if some policy could matter.
    async fn policy_from_statistics(self, management: &Management) -> Result<Table, Obstacle> {
        let mut policies = Vec::new();
        for kind in ["policies", "operator-policies"] {
            policies.extend(management.get::<Vec<Value>>(&[kind, &self.topology.vhost]).await?);
        }
        let matters = |policy: &Value| DeadLettering::KEYS.iter().any(|key| !policy["definition"][key].is_null());
        if !policies.iter().any(matters) {
            return Ok(Table::new());
        }
        let shown = unless_missing(management.policies_in_statistics(&self.topology.vhost, Some(self.queue)).await)?;
        Ok(shown.ok_or(Obstacle::Missing)?.pop().ok_or(Obstacle::PolicyUnknown)?.effective_policy)
    }

    /// `own` is how many of the queue's consumers are Holdover's.
    pub async fn check_consumers(self, own: u32) -> Result<(), Obstacle> {
        let shared = self.topology.in_place().await;
        let count = async |control: &Control| control.queue(self.queue).await;
        // A queue that Holdover consumes is there, whatever its name.
        let counts = if own > 0 {
            count(&shared).await
        } else {
            shared.ask_about(&self.context.broker, &self.topology.vhost, self.queue, None, count).await
        };
        if counts.map_err(Obstacle::of_queue)?.ok_or(Obstacle::Missing)?.consumer_count() > own {
            Err(Obstacle::Consumed)
        } else {
            Ok(())
        }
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
