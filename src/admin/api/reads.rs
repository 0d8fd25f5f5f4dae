//! The endpoints that only look.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use bytes::Bytes;

use super::error::{ApiError, Result};
use super::model::{Counts, Exchange, Histogram, MessageView, Page, Sidecar, Stats};
use super::parameters::{AFTER, BINS, FROM, LIMIT, MINUTES, VHOST};
use super::query::{Query, names_messages};
use super::{Api, settle, view};
use crate::clock::Millis;
use crate::message::{Id, InvalidId, Position};
use crate::status::Backlog;
use crate::store::{self, Bins, Listed, Selector};
use crate::topology::names;

const MINUTE: Millis = 60_000;
const LISTED_BODY: usize = 256;
const SHOWN_BODY: usize = 64 << 10;
/// A page is fetched in parts and ends at a size, since each message can have a frame full of headers.
const PAGE_PART: usize = 32;
const PAGE_BYTES: usize = 512 << 10;

type IdInPath = std::result::Result<Path<String>, PathRejection>;

pub async fn stats(State(api): State<Arc<Api>>, query: Query) -> Result<Json<Stats>> {
    let only = query.text(&VHOST)?;
    let is_wanted = |vhost: &str| only.as_deref().is_none_or(|only| only == vhost);
    let entry = |vhost, exchange: String, counts, paused| Exchange {
        vhost,
        exchange: names::spelling(&exchange).into(),
        counts,
        paused,
    };
    let (backlogs, paused) = tokio::try_join!(api.store().backlogs(), api.store().paused())?;
    let backlogs = backlogs.into_iter().map(|Backlog { vhost, exchange, pending, pending_bytes, parked }| {
        entry(vhost, exchange, Counts { pending, pending_bytes, parked }, false)
    });
    let paused = paused.into_iter().map(|(vhost, exchange)| entry(vhost, exchange, Counts::default(), true));
    let (exchanges, counts) = Exchange::merge(backlogs.chain(paused).filter(|entry| is_wanted(&entry.vhost)));

    let mut problems = api.context.health.problems(is_wanted);
    problems.extend(api.store().blocked().borrow().clone().map(|cause| ApiError::Blocked(cause).to_string()));
    let sidecar = Sidecar {
        instance: api.context.instance.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        store_id: api.store_id().await?,
        default_vhost: api.context.broker.default_vhost().into(),
        now_ms: api.context.clock.now().floor(),
        problems,
    };
    Ok(Json(Stats { sidecar, counts, exchanges }))
}

pub async fn histogram(State(api): State<Arc<Api>>, query: Query) -> Result<Json<Histogram>> {
    let now = api.context.clock.now();
    let bins = Bins {
        first_minute: query.time(&FROM, now)?.unwrap_or(now.floor()) / MINUTE,
        minutes_each: query.number(&MINUTES)?,
        count: query.number(&BINS)? as usize,
    };
    let mut counts = api.store().histogram(query.text(&VHOST)?.as_deref(), bins).await?.into_iter();
    Ok(Json(Histogram {
        from_ms: bins.first_minute * MINUTE,
        step_ms: bins.minutes_each * MINUTE,
        before: counts.next().unwrap_or(0),
        after: counts.next_back().unwrap_or(0),
        counts: counts.collect(),
    }))
}

pub async fn list(State(api): State<Arc<Api>>, query: Query) -> Result<Json<Page>> {
    page(&api, &query, query.selector(api.context.clock.now())?).await
}

pub async fn list_parked(State(api): State<Arc<Api>>, query: Query) -> Result<Json<Page>> {
    page(&api, &query, Selector { state: Some(store::State::Parked), ..query.selector(api.context.clock.now())? }).await
}

async fn page(api: &Api, query: &Query, selector: Selector) -> Result<Json<Page>> {
    let limit = query.number(&LIMIT)? as usize;
    let after = query.read(&AFTER, |cursor| MessageView::position_of(cursor).ok_or("expected a page's `next`"))?;
    // Whoever knows an id has it from a message that was already stored.
    let may_be_queued = names_messages(&selector) && selector.id.is_none() && after.is_none();
    let warning = if may_be_queued { api.settle(selector.vhost.as_deref(), settle::BRIEF).await.err() } else { None };

    let _turn = api.listings.acquire().await;
    let (mut from, mut messages, mut bytes) = (after.map_or(Position::FIRST, Position::next), Vec::new(), 0);
    loop {
        // One more than the page takes shows whether another follows.
        let wanted = PAGE_PART.min(limit + 1 - messages.len());
        let part = api.store().list(&selector, from, wanted, LISTED_BODY).await?;
        for listed in &part {
            if messages.len() == limit || bytes > PAGE_BYTES {
                return Ok(Json(Page { next: messages.last().map(MessageView::cursor), messages, warning }));
            }
            (from, bytes) = (listed.message.position().next(), bytes + listed.message.size());
            messages.push(view::message(listed));
        }
        if part.len() < wanted {
            if messages.is_empty() && after.is_none() && selector.key.is_some() {
                api.confirm_absence(&selector).await?;
            }
            return Ok(Json(Page { messages, next: None, warning }));
        }
    }
}

pub async fn show(State(api): State<Arc<Api>>, id: IdInPath, _: Query) -> Result<Json<MessageView>> {
    Ok(Json(view::message(&at_path(&api, id, SHOWN_BODY).await?)))
}

pub async fn body(State(api): State<Arc<Api>>, id: IdInPath, _: Query) -> Result<Bytes> {
    let Listed { message, .. } = at_path(&api, id, usize::MAX).await?;
    Ok(message.record().slice_ref(message.fields().body))
}

async fn at_path(api: &Api, id: IdInPath, body_limit: usize) -> Result<Listed> {
    let id = id.map_or(Err(InvalidId), |id| id.parse()).map_err(|error| ApiError::BadRequest(error.to_string()))?;
    let _turn = api.listings.acquire().await;
    let found = find(api, id, body_limit).await?;
    found.ok_or_else(|| ApiError::NotFound(format!("message {id} is neither pending nor parked")))
}

pub async fn find(api: &Api, id: Id, body_limit: usize) -> Result<Option<Listed>> {
    let selector = Selector { id: Some(id), ..Selector::default() };
    Ok(api.store().list(&selector, Position::FIRST, 1, body_limit).await?.pop())
}

pub async fn any_has_key(api: &Api, selector: &Selector) -> Result<bool> {
    let mut from = Position::FIRST;
    loop {
        let part = api.store().list(selector, from, PAGE_PART, 0).await?;
        match part.last() {
            None => return Ok(false),
            Some(_) if part.iter().any(|listed| listed.message.has_key()) => return Ok(true),
            Some(last) => from = last.message.position().next(),
        }
    }
}
