//! What the management API lists for a vhost.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use crate::amqp::management::{Binding, Exchange, Management, ManagementError, Queue};

pub struct Catalog {
    pub exchanges: BTreeMap<String, Exchange>,
    pub queues: Vec<Queue>,
    pub bindings: Vec<Binding>,
    /// The queues whose policy the broker does not show.
    pub unknown_policy: Vec<String>,
}

impl Catalog {
    pub async fn read(management: &Management, vhost: &str) -> Result<Self, ManagementError> {
        let exchanges = management.exchanges(Some(vhost)).await?;
        let mut catalog = Self {
            exchanges: exchanges.into_iter().map(|exchange| (exchange.name.clone(), exchange)).collect(),
            queues: management.queues(vhost).await?,
            bindings: management.get(&["bindings", vhost]).await?,
            unknown_policy: Vec::new(),
        };
        let overview: Value = management.get_with(&["overview"], &[("disable_stats", "true")]).await?;
        if overview["rabbitmq_version"].as_str().is_some_and(|version| version.starts_with("3.")) {
            catalog.take_policies_from_statistics(management, vhost).await?;
        }
        Ok(catalog)
    }

    async fn take_policies_from_statistics(&mut self, api: &Management, vhost: &str) -> Result<(), ManagementError> {
        let shown = api.policies_in_statistics(vhost, None).await?;
        let mut shown: HashMap<_, _> = shown.into_iter().map(|queue| (queue.name.clone(), queue)).collect();
        for queue in &mut self.queues {
            match shown.remove(&queue.name) {
                Some(Queue { policy, operator_policy, effective_policy, .. }) => {
                    *queue = Queue { policy, operator_policy, effective_policy, ..std::mem::take(queue) };
                }
                None => self.unknown_policy.push(queue.name.clone()),
            }
        }
        Ok(())
    }
}
