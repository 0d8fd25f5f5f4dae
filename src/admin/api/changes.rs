//! The endpoints that change messages, or their release.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use futures_util::future::OptionFuture;

use super::error::{ApiError, Result};
use super::model::{Outcome, Pause};
use super::parameters::{APPROVE, DRY_RUN, TO};
use super::query::{Query, names_messages};
use super::{Api, reads, settle, view};
use crate::clock::Millis;
use crate::store::{self, Edit, Selector};
use crate::topology::{Ownership, names};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Cancel,
    Reschedule,
    Release,
    Purge,
    Replay,
    Drop,
}

impl Change {
    pub fn path(self) -> &'static str {
        match self {
            Self::Cancel => "/cancel",
            Self::Reschedule => "/reschedule",
            Self::Release => "/release",
            Self::Purge => "/purge",
            Self::Replay => "/parked/replay",
            Self::Drop => "/parked/drop",
        }
    }

    /// Whether it must be approved before it is applied in bulk. A replay loses nothing, and makes nothing early.
    pub fn needs_approval(self) -> bool {
        self != Self::Replay
    }

    /// The state of the messages that it reaches; `None` for both.
    pub fn state(self) -> Option<store::State> {
        match self {
            Self::Cancel => None,
            Self::Reschedule | Self::Release | Self::Purge => Some(store::State::Pending),
            Self::Replay | Self::Drop => Some(store::State::Parked),
        }
    }
}

pub async fn change(State(api): State<Arc<Api>>, query: Query, change: Change) -> Result<Json<Outcome>> {
    let now = api.context.clock.now();
    let mut selector = Selector { state: change.state(), ..query.selector(now)? };
    let (dry_run, to) = (query.flag(&DRY_RUN)?, query.time(&TO, now)?);
    let is_approved = query.flag(&APPROVE)? || dry_run || names_messages(&selector);
    if change == Change::Cancel && !names_messages(&selector) {
        let problem = "a cancel needs a key, id, message_id or correlation_id; to remove many messages, purge them";
        return Err(ApiError::BadRequest(problem.into()));
    } else if change.needs_approval() && !is_approved {
        let problem = "this can change many messages; count them with dry_run=true, or send approve=true";
        return Err(ApiError::BadRequest(problem.into()));
    }
    if selector.id.is_none() {
        selector.vhost.get_or_insert_with(|| api.context.broker.default_vhost().into());
    }

    let queued_in = queued_in(&api, &selector, change).await?;
    // A handover must not copy a message that is then cancelled here.
    let entrance = queued_in.as_ref().or(selector.vhost.as_ref()).and_then(|vhost| api.entrances.get(vhost));
    let ownership = entrance.as_ref().map(|entrance| Ownership::new(&api.context, &entrance.topology));
    let _storing = OptionFuture::from(ownership.map(Ownership::storing)).await;
    let warning = match &queued_in {
        Some(vhost) => api.settle(Some(vhost), settle::PATIENT).await.err(),
        None => None,
    };
    if let Some(cause) = warning.clone()
        && !dry_run
        && must_be_definite(&api, &selector, change).await?
    {
        return Err(ApiError::Unsettled(cause));
    }
    let due = to.or((change == Change::Release).then(|| api.context.clock.now().floor()));
    let count = match (change, due) {
        _ if dry_run => api.store().edit(&selector, Edit::Count).await?,
        (_, Some(due)) => reschedule(&api, &selector, due).await?,
        (Change::Replay, _) => api.store().edit(&selector, Edit::Replay).await?,
        (Change::Drop, _) => api.store().edit(&selector, Edit::Drop).await?,
        _ => api.store().edit(&selector, Edit::Cancel).await?,
    };
    if count == 0 && names_messages(&selector) {
        api.confirm_absence(&selector).await?;
    }
    if !dry_run && !names_messages(&selector) {
        let exchange = selector.exchange.as_deref().map(names::spelling);
        tracing::info!(?change, vhost = selector.vhost, exchange, count, "changed messages in bulk");
    }
    Ok(Json(Outcome { count, vhost: selector.vhost, due: due.map(view::time), dry_run, warning }))
}

/// The vhost whose ingress queue may still have selected messages, deliver them again, or have a cancel that a replay
/// would overtake.
async fn queued_in(api: &Api, selector: &Selector, change: Change) -> Result<Option<String>> {
    Ok(match selector.id {
        _ if change == Change::Drop => None,
        Some(id) => {
            let found = reads::find(api, id, 0).await?;
            let found = found.filter(|found| change == Change::Replay || !found.message.is_parked());
            found.map(|found| found.message.fields().vhost.to_owned())
        }
        None => selector.vhost.clone(),
    })
}

/// Whether the change is refused, and not just warned of, while the queues cannot be drained.
async fn must_be_definite(api: &Api, selector: &Selector, change: Change) -> Result<bool> {
    match change {
        Change::Replay => reads::any_has_key(api, selector).await,
        Change::Purge => Ok(false),
        _ => Ok(names_messages(selector)),
    }
}

/// Also counts the messages that are already due at that time, so that a repeated request has the same answer.
async fn reschedule(api: &Api, selector: &Selector, due: Millis) -> Result<u64> {
    let already_there = Selector {
        due_from: selector.due_from.max(Some(due)),
        due_before: Some(selector.due_before.unwrap_or(Millis::MAX).min(due + 1)),
        ..selector.clone()
    };
    let unmoved = api.store().edit(&already_there, Edit::Count).await?;
    Ok(unmoved + api.store().edit(selector, Edit::Reschedule(due)).await?)
}

pub async fn pause<const PAUSED: bool>(State(api): State<Arc<Api>>, query: Query) -> Result<Json<Pause>> {
    let selector = query.selector(api.context.clock.now())?;
    let vhost = selector.vhost.unwrap_or_else(|| api.context.broker.default_vhost().into());
    let exchange = selector.exchange.unwrap_or_default();
    // A mistyped vhost would be served, and complained of, from then on.
    if api.entrances.get(&vhost).is_none() && !api.store().vhosts().borrow().contains(&vhost) {
        return Err(ApiError::NotServed(vhost));
    }
    api.store().set_paused(&vhost, &exchange, PAUSED).await?;
    let exchange = names::spelling(&exchange).to_owned();
    tracing::info!(vhost, exchange, "release {}", if PAUSED { "paused" } else { "resumed" });
    Ok(Json(Pause { vhost, exchange, paused: PAUSED }))
}
