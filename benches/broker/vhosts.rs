//! The vhosts of one trial: that of the broker's URL, and any more that are made for it.

use std::sync::Arc;

use holdover::amqp::Broker;
use holdover::amqp::management::Management;
use serde_json::json;
use url::Url;

use crate::Result;

pub struct Vhosts {
    broker: Arc<Broker>,
    further: Vec<(String, Management)>,
}

impl Vhosts {
    pub fn new(broker: &Arc<Broker>, management_url: Option<&Url>, prefix: &str, count: u32) -> Result<Self> {
        let mut further = Vec::new();
        if count > 1 {
            let url = management_url.ok_or("--vhosts needs --management-url")?;
            let management = Management::new(url.as_str(), broker.clone(), None)?;
            further.extend((1..count).map(|index| (format!("{prefix}.{index}"), management.clone())));
        }
        Ok(Self { broker: broker.clone(), further })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        [self.broker.default_vhost()].into_iter().chain(self.further.iter().map(|(name, _)| name.as_str()))
    }

    pub async fn create(&self) -> Result {
        for (name, management) in &self.further {
            management.put(&["vhosts", name], &json!({})).await?;
            let everything = json!({ "configure": ".*", "write": ".*", "read": ".*" });
            management.put(&["permissions", name, self.broker.user()], &everything).await?;
        }
        Ok(())
    }

    pub async fn delete(&self) -> Result {
        for (name, management) in &self.further {
            management.delete(&["vhosts", name]).await?;
        }
        Ok(())
    }
}
