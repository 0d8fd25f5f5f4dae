//! The admin API. `endpoints` lists what there is, and both the router and the OpenAPI document are made from it.

mod changes;
mod endpoints;
mod error;
mod handover;
pub mod model;
mod openapi;
mod owner;
mod parameters;
mod query;
mod reads;
mod settle;
mod transfer;
mod view;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};
use tokio::sync::Semaphore;

pub use self::changes::Change;
use self::error::ApiError;
pub use self::parameters::MAX_PAGE;
use super::{Admin, Token};
use crate::context::Context;
use crate::intake::Entrances;
use crate::store::{Store, StoreError};

pub const PREFIX: &str = "/api/v1";

/// Each can hold a page and a step of the store's scan in memory.
const MAX_LISTINGS: usize = 4;
/// A shared store is given this note when it is created.
const STORE_ID_NOTE: &str = "store-id";

struct Api {
    context: Arc<Context>,
    entrances: Arc<Entrances>,
    /// Stands for a store that is this process's own. Were it kept, a copy of a data folder would pass for the original.
    process_id: String,
    listings: Semaphore,
    exports: Arc<Semaphore>,
    imports: Semaphore,
}

pub(super) fn router(Admin { context, entrances }: Admin, token: Token) -> Router {
    let api = Api {
        context,
        entrances,
        process_id: format!("{:032x}", rand::random::<u128>()),
        listings: Semaphore::new(MAX_LISTINGS),
        exports: Arc::new(Semaphore::new(1)),
        imports: Semaphore::new(1),
    };
    let routes = endpoints::all().into_iter().fold(Router::new(), |router, endpoint| {
        router.route(endpoint.path, endpoint.handler.layer(Extension(endpoint.input)))
    });
    routes
        .fallback(async || ApiError::NotFound(format!("no such endpoint; see {PREFIX}/openapi.json")))
        .method_not_allowed_fallback(async || ApiError::WrongMethod)
        .layer(middleware::from_fn_with_state(token, guard))
        .with_state(Arc::new(api))
}

async fn guard(State(token): State<Token>, request: Request, next: Next) -> Response {
    let is_allowed = request.headers().get(header::AUTHORIZATION).is_some_and(|value| token.is_in(value.as_bytes()));
    let mut response = if is_allowed {
        next.run(request).await
    } else {
        ([(header::WWW_AUTHENTICATE, "Bearer")], ApiError::Unauthorized).into_response()
    };
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

impl Api {
    fn store(&self) -> &dyn Store {
        &*self.context.store
    }

    async fn store_id(&self) -> Result<String, StoreError> {
        let kept = if self.store().is_shared() { self.store().note(STORE_ID_NOTE).await? } else { None };
        Ok(kept.unwrap_or_else(|| self.process_id.clone()))
    }
}
