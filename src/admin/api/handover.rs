//! The steps of `holdover handover`, which moves a vhost's keys from one sidecar's file to another's.
//!
//! The heir claims the vhost first, and takes nothing from its queues until the end. Each keyed message is imported
//! there before it is forgotten here. So a handover that breaks off loses nothing, and can be run again.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};

use super::Api;
use super::error::{ApiError, Result};
use super::model::{Outcome, OwnerRole, Standing};
use super::parameters::VHOST;
use super::query::Query;
use super::transfer;
use crate::intake::Entrance;
use crate::message::{Message, Position};
use crate::store::{self, Edit, Selector};
use crate::topology::{Ownership, Role};

#[derive(Clone, Copy)]
pub enum Step {
    Look,
    Begin,
    Finish,
    Force,
}

pub async fn take_step(State(api): State<Arc<Api>>, query: Query, step: Step) -> Result<Json<Standing>> {
    let entrance = entrance(&api, &query).await?;
    let ownership = Ownership::new(&api.context, &entrance.topology);
    let role = match step {
        Step::Look => ownership.current().await,
        Step::Begin => ownership.begin_handover().await,
        Step::Finish => ownership.finish_handover().await,
        Step::Force => ownership.force().await,
    };
    let own_name = Some(api.context.instance.clone());
    let (role, owner) = match role.map_err(|error| ApiError::Unsettled(error.to_string()))? {
        Role::Peer => (OwnerRole::Peer, None),
        Role::Owner => (OwnerRole::Owner, own_name),
        Role::Heir => (OwnerRole::Heir, own_name),
        Role::Bystander(owner) => (OwnerRole::Bystander, Some(owner)),
    };
    Ok(Json(Standing { vhost: entrance.topology.vhost.clone(), role, owner }))
}

pub async fn export_keyed(State(api): State<Arc<Api>>, query: Query) -> Result<Response> {
    let entrance = as_bystander(&api, &query).await?;
    Ownership::new(&api.context, &entrance.topology).quiet().await;
    let turn = transfer::export_turn(&api)?;
    let batches = api.store().export().await?.and_then(move |batch| {
        let (api, entrance) = (api.clone(), entrance.clone());
        async move {
            let mut keyed = Vec::new();
            for message in batch {
                if message.fields().vhost == entrance.topology.vhost && holds_a_key(&api, &message).await? {
                    keyed.push(message);
                }
            }
            Ok(keyed)
        }
    });
    Ok(transfer::respond(batches.boxed(), Selector::default(), false, turn))
}

/// A message whose release has begun has given up its key, and stays where it is.
async fn holds_a_key(api: &Api, message: &Message) -> store::Result<bool> {
    let fields = message.fields();
    if !message.has_key() || fields.due > api.context.clock.now().floor() {
        return Ok(message.has_key());
    }
    let by_key = Selector { vhost: Some(fields.vhost.into()), key: fields.key.map(Into::into), ..Selector::default() };
    let holders = api.store().list(&by_key, Position::FIRST, usize::MAX, 0).await?;
    Ok(holders.iter().any(|holder| holder.message.id() == fields.id))
}

pub async fn forget(State(api): State<Arc<Api>>, query: Query, body: Body) -> Result<Json<Outcome>> {
    let vhost = Some(as_bystander(&api, &query).await?.topology.vhost.clone());
    let (mut lines, mut count) = (transfer::lines_of(body, 1), 0);
    loop {
        let batch = lines.next_batch(&api).await;
        if batch.is_empty() {
            return lines.failure.map_or(Ok(Json(Outcome { count, vhost, ..Outcome::default() })), Err);
        }
        let drops = batch.iter().map(async |message| {
            let one = Selector { vhost: vhost.clone(), id: Some(message.id()), ..Selector::default() };
            api.store().edit(&one, Edit::Drop).await
        });
        count += try_join_all(drops).await?.iter().sum::<u64>();
    }
}

async fn entrance(api: &Api, query: &Query) -> Result<Arc<Entrance>> {
    if api.store().is_shared() {
        return Err(ApiError::BadRequest("sidecars that share a store have no owner, and need no handover".into()));
    }
    let vhost = query.text(&VHOST)?.unwrap_or_else(|| api.context.broker.default_vhost().into());
    api.entrance_for_keys(&vhost).await.ok_or(ApiError::NotServed(vhost))
}

/// Only a sidecar that has lost the keys gives them up, so that none gives them to itself.
async fn as_bystander(api: &Api, query: &Query) -> Result<Arc<Entrance>> {
    let entrance = entrance(api, query).await?;
    match Ownership::new(&api.context, &entrance.topology).current().await {
        Ok(Role::Bystander(_)) => Ok(entrance),
        Ok(_) => Err(ApiError::BadRequest("no other sidecar owns this vhost's keys, so they stay here".into())),
        Err(error) => Err(ApiError::Unsettled(error.to_string())),
    }
}
