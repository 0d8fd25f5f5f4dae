//! Runs intake and release in each vhost that the configuration or the store names.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;

use crate::context::Context;
use crate::intake::Entrances;
use crate::release;
use crate::store::StoreError;

/// How often deleted vhosts are looked for.
const REVIEW: Duration = Duration::from_secs(5);

pub struct Vhosts {
    context: Arc<Context>,
    entrances: Arc<Entrances>,
    settings: release::Settings,
    tasks: TaskTracker,
    releases: BTreeMap<String, JoinHandle<()>>,
}

impl Vhosts {
    pub fn new(
        context: Arc<Context>,
        entrances: Arc<Entrances>,
        settings: release::Settings,
        tasks: TaskTracker,
    ) -> Self {
        Self { context, entrances, settings, tasks, releases: BTreeMap::new() }
    }

    pub async fn start_missing(&mut self) -> Result<(), StoreError> {
        let mut names = self.context.store.vhosts().borrow().clone();
        names.extend(self.entrances.plans.keys().cloned());
        names.retain(|name| !self.releases.contains_key(name));
        for vhost in names {
            let (context, settings, entrance) =
                (self.context.clone(), self.settings.clone(), self.entrances.open(&vhost));
            let (schedule, check) = (context.store.schedule(&vhost).await?, context.health.check(&vhost, "release"));
            let release = async move { release::run(&context, &entrance, schedule, &settings, check).await };
            self.releases.insert(vhost, self.tasks.spawn(release));
        }
        Ok(())
    }

    /// Returns only when the store has failed for good.
    pub async fn follow_store(&mut self) -> StoreError {
        let mut names = self.context.store.vhosts();
        names.mark_changed();
        loop {
            let followed = match tokio::time::timeout(REVIEW, names.changed()).await {
                Ok(Err(_)) => return StoreError::Closed,
                Ok(Ok(())) => Ok(()),
                Err(_) => self.retire_deleted().await,
            };
            if let Err(error) = followed.and(self.start_missing().await) {
                tracing::warn!(%error, "could not start or retire a vhost; will keep trying");
            }
        }
    }

    /// Stops serving the vhosts that the broker no longer has, unless they are configured or have messages.
    async fn retire_deleted(&mut self) -> Result<(), StoreError> {
        let is_gone = |vhost: &str| self.entrances.get(vhost).is_some_and(|entrance| entrance.topology.is_vhost_gone());
        let gone: Vec<_> = self
            .releases
            .keys()
            .filter(|vhost| !self.entrances.plans.contains_key(*vhost) && is_gone(vhost))
            .cloned()
            .collect();
        for vhost in gone {
            if self.context.store.backlogs().await?.iter().any(|backlog| backlog.vhost == vhost) {
                continue;
            }
            self.entrances.close(&vhost);
            if let Some(release) = self.releases.remove(&vhost) {
                let _ = release.await;
            }
            self.context.metrics.forget_vhost(&vhost);
            self.context.store.forget(&vhost).await?;
        }
        Ok(())
    }
}
