//! Waits for a vhost's queues, so that an answer covers whatever the broker had confirmed before the request.

use std::time::Duration;

use futures_util::future::join_all;

use super::Api;

/// For a request that changes something.
pub const PATIENT: Duration = Duration::from_secs(5);
/// For one that only looks.
pub const BRIEF: Duration = Duration::from_secs(2);

impl Api {
    /// Settles one vhost, or all. Returns the cause if that is impossible.
    pub(super) async fn settle(&self, vhost: Option<&str>, timeout: Duration) -> Result<(), String> {
        let vhosts = match vhost {
            Some(vhost) => [vhost.to_owned()].into(),
            None => self.store().vhosts().borrow().clone(),
        };
        join_all(vhosts.iter().map(|vhost| self.settle_vhost(vhost, timeout))).await.into_iter().collect()
    }

    async fn settle_vhost(&self, vhost: &str, timeout: Duration) -> Result<(), String> {
        let Some(entrance) = self.entrances.get(vhost).filter(|entrance| !entrance.topology.is_vhost_gone()) else {
            return Ok(());
        };
        let failure = match tokio::time::timeout(timeout, entrance.settle()).await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "it has a backlog, or the broker blocks publishers".into(),
        };
        let blocked = self.store().blocked().borrow().clone();
        let problem = self.context.health.problems(|name| name == vhost).into_iter().next();
        let cause = blocked.or(problem).unwrap_or(failure);
        Err(format!(
            "the ingress queue of vhost {vhost:?}, or an adopted one, may have messages that are not yet stored ({cause})"
        ))
    }
}
