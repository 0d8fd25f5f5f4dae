//! What the API must mind when sidecars have a file each, and one of them keeps a vhost's keys.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::error::{ApiError, Result};
use super::{Api, settle};
use crate::amqp::Control;
use crate::intake::Entrance;
use crate::message::Message;
use crate::store::Selector;
use crate::topology::{Ownership, Role, claims};

impl Api {
    /// A vhost's entrance. Opens it if the vhost has an owner, though so far only other sidecars have served it.
    pub(super) async fn entrance_for_keys(&self, vhost: &str) -> Option<Arc<Entrance>> {
        if self.store().is_shared() || self.entrances.get(vhost).is_some() {
            return self.entrances.get(vhost);
        }
        let term = async {
            let control = Control::connect(&self.context.broker, vhost, "admin").await.ok()?;
            let term = claims::latest_term(&control).await;
            control.close().await;
            term.ok()
        };
        (tokio::time::timeout(settle::BRIEF, term).await.ok()?? > 0).then(|| self.entrances.open(vhost))
    }

    /// To be called before saying that a named message is not there: of one with a key, only the owner can say so.
    pub(super) async fn confirm_absence(&self, selector: &Selector) -> Result<()> {
        let vhost = selector.vhost.as_deref().unwrap_or(self.context.broker.default_vhost());
        let Some(entrance) = self.entrance_for_keys(vhost).await else { return Ok(()) };
        let ownership = Ownership::new(&self.context, &entrance.topology);
        if ownership.role() != Role::Owner {
            // If the broker does not answer, the role as last seen will do.
            let _ = tokio::time::timeout(settle::BRIEF, ownership.current()).await;
        }
        match ownership.role() {
            Role::Bystander(owner) => Err(ApiError::NotOwner { vhost: vhost.into(), owner }),
            _ => Ok(()),
        }
    }

    /// Claims the vhosts of the keyed messages that are about to be imported. Warns if another sidecar has one.
    pub(super) async fn claim_keys(&self, messages: &[Message]) -> Result<Option<String>> {
        let keyed = messages.iter().filter(|message| message.has_key());
        let mut warning = None;
        for vhost in keyed.map(|message| message.fields().vhost).collect::<BTreeSet<_>>() {
            let entrance = self.entrances.open(vhost);
            let ownership = Ownership::new(&self.context, &entrance.topology);
            // A restore must work without a broker too.
            if ownership.role() == Role::Peer
                && !matches!(tokio::time::timeout(settle::BRIEF, ownership.claim()).await, Ok(Ok(_)))
            {
                ownership.claim_later().await?;
            }
            if let Role::Bystander(owner) = ownership.role() {
                warning = Some(format!(
                    "the sidecar {owner:?} owns the keys of vhost {vhost:?}, so no cancel by header reaches the keyed \
                     messages imported here until `holdover handover` has brought them together"
                ));
            }
        }
        Ok(warning)
    }
}
