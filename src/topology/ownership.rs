//! Which sidecar may store a vhost's keys, when each has a file of its own.
//!
//! A key's operations must all meet in one file. So a sidecar claims the vhost before it stores the first key, and
//! from then on the others take nothing from that vhost's queues. A shared store needs no owner.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, RwLock, RwLockReadGuard, watch};

use super::{Topology, claims};
use crate::amqp::Control;
use crate::context::{Context, TaskError};
use crate::store::StoreError;

const POLL: Duration = Duration::from_millis(500);
/// An absent owner is logged again this often.
const REMINDER: Duration = Duration::from_secs(60);

/// What this sidecar is to a vhost.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// Nobody is owner: no key has been stored yet, or the store is shared.
    #[default]
    Peer,
    Owner,
    /// The owner, but it takes nothing until a handover has brought it all of the keyed messages.
    Heir,
    /// The named sidecar is owner.
    Bystander(String),
}

impl Role {
    pub fn takes_from_queues(&self) -> bool {
        matches!(self, Self::Peer | Self::Owner)
    }

    /// How the store remembers it.
    fn note(&self) -> Option<&'static str> {
        match self {
            Self::Owner => Some("owner"),
            Self::Heir => Some("heir"),
            Self::Peer | Self::Bystander(_) => None,
        }
    }
}

/// What a [`Topology`] keeps for its [`Ownership`].
#[derive(Default)]
pub(super) struct Standing {
    role: watch::Sender<Role>,
    /// The term that `role` is about, and the connection that saw it. Held throughout each exchange with the broker.
    term: Mutex<Option<(u32, Weak<Control>)>>,
    /// Shared by all who may be storing keys.
    storing: RwLock<()>,
}

#[derive(Clone, Copy)]
pub struct Ownership<'a> {
    context: &'a Context,
    topology: &'a Topology,
    standing: &'a Standing,
}

impl<'a> Ownership<'a> {
    pub fn new(context: &'a Context, topology: &'a Topology) -> Self {
        Self { context, topology, standing: &topology.standing }
    }

    /// The role as last seen.
    pub fn role(self) -> Role {
        self.standing.role.borrow().clone()
    }

    pub async fn wait_for(self, wanted: impl FnMut(&Role) -> bool) {
        drop(self.standing.role.subscribe().wait_for(wanted).await);
    }

    /// To be held from before asking for the role until the change is stored, so that a handover misses none.
    pub async fn storing(self) -> RwLockReadGuard<'a, ()> {
        self.standing.storing.read().await
    }

    /// Returns once all that began under [`Ownership::storing`] has ended.
    pub async fn quiet(self) {
        drop(self.standing.storing.write().await);
    }

    /// The role as the broker has it now.
    pub async fn current(self) -> Result<Role, TaskError> {
        self.advance(async |_, _| Ok(None)).await
    }

    /// Becomes owner if nobody is. Keys may be stored if the answer [takes from queues](Role::takes_from_queues).
    pub async fn claim(self) -> Result<Role, TaskError> {
        if self.role() == Role::Owner {
            return Ok(Role::Owner);
        }
        self.advance(async |role, _| Ok((*role == Role::Peer).then_some(Role::Owner))).await
    }

    /// For keys that have to be stored while the broker is away: claims the vhost at the next connect, if it is free.
    pub async fn claim_later(self) -> Result<(), StoreError> {
        if self.note("role").await?.is_none() {
            self.set_note("role", Role::Owner.note()).await?;
        }
        Ok(())
    }

    /// Takes the vhost from its owner, whose keyed messages are to follow.
    pub async fn begin_handover(self) -> Result<Role, TaskError> {
        self.advance(async |role, _| Ok(matches!(role, Role::Peer | Role::Bystander(_)).then_some(Role::Heir))).await
    }

    pub async fn finish_handover(self) -> Result<Role, TaskError> {
        self.advance(async |role, _| Ok((*role == Role::Heir).then_some(Role::Owner))).await
    }

    /// Becomes owner without the keyed messages, unless the owner is present.
    pub async fn force(self) -> Result<Role, TaskError> {
        self.advance(async |role, control| {
            let yields = matches!(role, Role::Bystander(_)) && claims::is_owner_present(control).await?;
            Ok((!yields && *role != Role::Owner).then_some(Role::Owner))
        })
        .await
    }

    /// Brings the role up to date, and then tries for the one that `next` asks for.
    async fn advance(
        self,
        next: impl AsyncFnOnce(&Role, &Control) -> Result<Option<Role>, TaskError>,
    ) -> Result<Role, TaskError> {
        if self.context.store.is_shared() {
            return Ok(Role::Peer);
        }
        let mut known = self.standing.term.lock().await;
        let control = self.topology.control().await?;
        // Stays unknown if this fails or is cancelled halfway.
        let seen = known.take().filter(|(_, seen_by)| seen_by.ptr_eq(&Arc::downgrade(&control)));
        let mut term = match seen {
            Some((term, _)) if claims::is_latest(&control, term).await? => term,
            _ => self.look(&control).await?,
        };
        let role = self.role();
        if let Some(wanted) = next(&role, &control).await? {
            // To the broker an heir is an owner like any other.
            if role == Role::Heir || wanted == Role::Heir {
                self.set_note("role", wanted.note()).await?;
            }
            if role != Role::Heir {
                claims::claim(&control, term + 1, &self.tag().await?.0).await?;
            }
            term = self.look(&control).await?;
        }
        *known = Some((term, Arc::downgrade(&control)));
        Ok(self.role())
    }

    /// Reads the role from the broker, and returns the term.
    async fn look(self, control: &Control) -> Result<u32, TaskError> {
        let (vhost, (tag, is_new_here)) = (&self.topology.vhost, self.tag().await?);
        let noted = self.note("role").await?;
        let mine = if noted.as_deref() == Role::Heir.note() { Role::Heir } else { Role::Owner };
        let (term, role) = loop {
            let term = claims::follow_latest_term(control).await?;
            if term == 0 && noted.is_none() {
                break (term, Role::Peer);
            }
            if term > 0 {
                if claims::claim(control, term, &tag).await? {
                    break (term, mine);
                }
                let owner = claims::owner_name(control, term).await?;
                let was_this_sidecar = is_new_here && owner == claims::shown_name(&self.context.instance);
                if !was_this_sidecar || claims::is_owner_present(control).await? {
                    break (term, Role::Bystander(owner));
                }
                tracing::warn!(vhost, "the owner had this sidecar's name and another data folder; taking its place");
            }
            // Also when the broker has lost its definitions: the keys are still here.
            claims::claim(control, term + 1, &tag).await?;
        };
        if noted.as_deref() != role.note() {
            self.set_note("role", role.note()).await?;
        }
        if self.standing.role.send_replace(role.clone()) != role {
            self.announce(&role, noted.is_some());
        }
        Ok(term)
    }

    fn announce(self, role: &Role, was_owner: bool) {
        let vhost = &self.topology.vhost;
        match role {
            Role::Peer => tracing::info!(vhost, "this vhost's keys have no owner"),
            Role::Owner => tracing::info!(vhost, "this sidecar owns this vhost's keys"),
            Role::Heir => tracing::info!(vhost, "this sidecar waits for a handover to bring this vhost's keys"),
            Role::Bystander(owner) if was_owner => {
                let advice = "no cancel reaches the keyed messages here until `holdover handover` has moved them";
                tracing::warn!(vhost, owner, advice, "another sidecar has taken over this vhost's keys");
            }
            Role::Bystander(owner) => tracing::info!(vhost, owner, "another sidecar owns this vhost's keys"),
        }
    }

    /// This file's tag, and whether the vhost is new to the file.
    async fn tag(self) -> Result<(String, bool), TaskError> {
        if let Some(tag) = self.note("tag").await? {
            return Ok((tag, false));
        }
        let tag = claims::new_tag(&self.context.instance);
        self.set_note("tag", Some(&tag)).await?;
        Ok((tag, true))
    }

    async fn note(self, name: &str) -> Result<Option<String>, StoreError> {
        self.context.store.note(&self.note_name(name)).await
    }

    async fn set_note(self, name: &str, value: Option<&str>) -> Result<(), StoreError> {
        self.context.store.set_note(&self.note_name(name), value).await
    }

    fn note_name(self, name: &str) -> String {
        format!("ownership {name} {}", self.topology.vhost)
    }

    /// Notices claims and handovers, and reports an absent owner.
    pub async fn follow(self) {
        let vhost = &self.topology.vhost;
        let gauge = self.context.metrics.owner_absent.with_label_values(&[vhost]);
        if self.context.store.is_shared() {
            return;
        }
        let mut logged_at = None::<Instant>;
        loop {
            let control = self.topology.in_place().await;
            // The topology's own check reports a broker that does not answer.
            if let Ok(absent) = self.absent_owner(&control).await {
                gauge.set(absent.is_some().into());
                match absent {
                    Some(owner) if logged_at.is_none_or(|at| at.elapsed() >= REMINDER) => {
                        logged_at = Some(Instant::now());
                        let advice = "bring it back, finish `holdover handover`, or use --force if it is gone for good";
                        tracing::error!(vhost, owner, advice, "the owner is absent, so messages wait in the queues");
                    }
                    None if logged_at.take().is_some() => tracing::info!(vhost, "the owner is present"),
                    _ => {}
                }
            }
            self.topology.rounds.wait(POLL).await;
        }
    }

    async fn absent_owner(self, control: &Control) -> Result<Option<String>, TaskError> {
        let owner = match self.current().await? {
            Role::Peer | Role::Owner => return Ok(None),
            Role::Heir => self.context.instance.clone(),
            Role::Bystander(owner) => owner,
        };
        Ok((!claims::is_owner_present(control).await?).then_some(owner))
    }
}
