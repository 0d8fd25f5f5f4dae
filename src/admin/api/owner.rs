//! What the API must mind when sidecars have a file each, and one of them keeps a vhost's keys.

use std::collections::BTreeSet;

use super::error::ApiError;
use super::{Api, settle};
use crate::message::Message;
use crate::store::Selector;
use crate::topology::{Ownership, Role};

impl Api {
    /// To be called before saying that nothing is selected: of a key, only its owner can say so.
    pub(super) async fn confirm_absence(&self, selector: &Selector) -> Result<(), ApiError> {
        let vhost = selector.vhost.as_deref().unwrap_or(self.context.broker.default_vhost());
        let Some(entrance) = self.entrances.get(vhost).filter(|_| selector.key.is_some()) else { return Ok(()) };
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
    pub(super) async fn claim_keys(&self, messages: &[Message]) -> Option<String> {
        let keyed = messages.iter().filter(|message| message.has_key());
        let mut warning = None;
        for vhost in keyed.map(|message| message.fields().vhost).collect::<BTreeSet<_>>() {
            let entrance = self.entrances.open(vhost);
            let ownership = Ownership::new(&self.context, &entrance.topology);
            if ownership.role() == Role::Peer {
                // A restore must work without a broker too.
                let _ = tokio::time::timeout(settle::BRIEF, ownership.claim()).await;
            }
            if let Role::Bystander(owner) = ownership.role() {
                warning = Some(format!(
                    "the sidecar {owner:?} owns the keys of vhost {vhost:?}, so no cancel by header reaches the keyed \
                     messages imported here until `holdover handover` has brought them together"
                ));
            }
        }
        warning
    }
}
