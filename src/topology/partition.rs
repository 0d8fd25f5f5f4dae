//! Gets the sidecar off a node that is cut off from its cluster. Such a node still answers heartbeats, but a
//! declaration, which needs a majority, hangs there.

use std::convert::Infallible;
use std::time::Duration;

use super::declare;
use crate::amqp::{Broker, BrokerError, Control, Node};

/// After this long without an answer, the other nodes are tried.
const STUCK: Duration = Duration::from_secs(5);
/// How long a node has to show that it works.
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
            if works(broker, vhost, other).await {
                // An election stalls the healthy nodes too, and may have ended just now.
                if !works(broker, vhost, node).await {
                    tracing::warn!(%node, %other, "a node seems cut off from its cluster; moving to another");
                    broker.leave(node, other);
                }
                break;
            }
        }
    }
}

async fn works(broker: &Broker, vhost: &str, node: &Node) -> bool {
    let trial = async {
        let control = Control::connect_to(broker, node, vhost, "node check").await?;
        declare::ingress(&control).await?;
        control.close().await;
        Ok::<_, BrokerError>(())
    };
    matches!(tokio::time::timeout(TRIAL, trial).await, Ok(Ok(())))
}
