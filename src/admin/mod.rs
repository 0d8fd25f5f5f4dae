//! The HTTP port: `/healthz`, `/readyz`, `/metrics`, the admin API under `/api/v1`, and the console at `/`.

pub mod api;
pub mod backup;
mod console;
mod server;
mod text;
mod token;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

pub use self::server::serve;
pub use self::text::Text;
pub use self::token::{Token, TokenError, TokenFlags};
use crate::context::Context;
use crate::intake::Entrances;

#[derive(Clone)]
pub struct Admin {
    pub context: Arc<Context>,
    pub entrances: Arc<Entrances>,
}

pub fn router(admin: Admin, token: Token) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .nest_service(api::PREFIX, api::router(admin.clone(), token))
        .merge(console::router())
        .with_state(admin)
}

/// Trouble in a vhost that only a client or the store has named must not take the others out of service.
async fn readiness(State(admin): State<Admin>) -> (StatusCode, String) {
    match &admin.context.health.problems(|vhost| admin.entrances.plans.contains_key(vhost))[..] {
        [] => (StatusCode::OK, "ready\n".into()),
        problems => (StatusCode::SERVICE_UNAVAILABLE, problems.join("\n") + "\n"),
    }
}

async fn metrics(State(admin): State<Admin>) -> Response {
    let Context { store, metrics, .. } = &*admin.context;
    let backlogs = store.backlogs().await.map_err(|error| error.to_string());
    match backlogs.and_then(|backlogs| metrics.render(&backlogs).map_err(|error| error.to_string())) {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error).into_response(),
    }
}
