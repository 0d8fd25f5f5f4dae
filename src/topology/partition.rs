//! Gets the sidecar off a node that is cut off from its cluster. Such a node still answers heartbeats, but a
//! declaration, which needs a majority, hangs there.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::timeout;

use super::declare;
use crate::amqp::{Broker, BrokerError, Control, Node};

/// After this long without an answer, the other nodes are tried. Waiting behind other requests counts, since on a
/// node that is cut off those hang too.
const STUCK: Duration = Duration::from_secs(5);
/// How long a node has to accept a connection, and then to declare.
const TRIAL: Duration = Duration::from_secs(5);

/// Declares the ingress. Fails if the node is left over that.
pub async fn declare_ingress_or_leave(broker: &Broker, vhost: &str, control: &Control) -> Result<(), BrokerError> {
    tokio::select! {
        declared = declare::ingress(control) => declared,
        never = leave_if_cut_off(broker, vhost, control.node()) => match never {},
    }
}

async fn leave_if_cut_off(broker: &Broker, vhost: &str, node: &Node) -> Infallible {
    loop {
        tokio::time::sleep(STUCK).await;
        for other in broker.nodes().iter().filter(|other| *other != node) {
            if try_out(broker, vhost, other).await == Trial::Declared {
                // An election stalls the healthy nodes too, and may have ended just now.
                if try_out(broker, vhost, node).await == Trial::Hung {
                    tracing::warn!(%node, %other, "a node seems cut off from its cluster; moving to another");
                    broker.leave(node, other);
                }
                break;
            }
        }
    }
}

#[derive(PartialEq, Eq)]
enum Trial {
    Declared,
    Hung,
    /// Says nothing of a partition: a node at its limit of connections does this too.
    Failed,
}

async fn try_out(broker: &Broker, vhost: &str, node: &Node) -> Trial {
    let Ok(Ok(control)) = timeout(TRIAL, Control::connect_to(broker, node, vhost, "node check")).await else {
        return Trial::Failed;
    };
    let Ok(declared) = timeout(TRIAL, declare::ingress(&control)).await else { return Trial::Hung };
    control.close().await;
    if declared.is_ok() { Trial::Declared } else { Trial::Failed }
}
