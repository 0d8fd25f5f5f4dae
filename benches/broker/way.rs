//! The paths that a message can take from the publisher to the consumer's queue.

use std::fmt;

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Way {
    /// Holdover's AMQP port, used as a client of the plugin would
    Port,
    /// Holdover's ingress queue, through holdover.to.X on the broker
    Ingress,
    /// A TTL queue that Holdover has adopted
    Adopted,
    /// Port, ingress and adopted at once, into one Holdover
    Mixed,
    /// A broker with the plugin
    Plugin,
    /// A durable classic queue, with no delay
    Plain,
    /// Two queues and a relay, with no delay: the ceiling for `ingress`
    QuorumThenClassic,
    /// Two queues and a relay, with no delay: the ceiling for `adopted`
    ClassicThenClassic,
}

impl Way {
    pub fn is_holdover(self) -> bool {
        matches!(self, Self::Port | Self::Ingress | Self::Adopted | Self::Mixed)
    }

    /// The ways that single messages take.
    pub fn parts(self) -> Vec<Self> {
        if self == Self::Mixed { vec![Self::Port, Self::Ingress, Self::Adopted] } else { vec![self] }
    }

    pub fn delays(self) -> bool {
        self.is_holdover() || self == Self::Plugin
    }

    pub fn is_relayed(self) -> bool {
        matches!(self, Self::QuorumThenClassic | Self::ClassicThenClassic)
    }

    /// The same work for the broker, with no delay and no store.
    pub fn ceiling(self) -> Option<Self> {
        match self {
            Self::Ingress => Some(Self::QuorumThenClassic),
            Self::Adopted => Some(Self::ClassicThenClassic),
            _ => None,
        }
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
