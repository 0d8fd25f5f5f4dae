//! Why a request fails, as JSON.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use super::model::Problem;
use crate::admin::backup::BadLine;
use crate::store::StoreError;

pub type Result<T> = std::result::Result<T, ApiError>;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{0}")]
    BadRequest(String),
    #[error("line {number}: {problem}. The lines before it are imported; mend it and import the file again")]
    BadLine { number: u64, problem: BadLine },
    #[error("the token is missing or wrong; send the sidecar's as `Authorization: Bearer TOKEN`")]
    Unauthorized,
    #[error("{0}")]
    NotFound(String),
    #[error("this sidecar does not serve the vhost {0:?}")]
    NotServed(String),
    #[error("this endpoint takes another method; see the Allow header")]
    WrongMethod,
    #[error("the keys of vhost {vhost:?} are kept by the sidecar {owner:?}; ask that one")]
    NotOwner { vhost: String, owner: String },
    #[error("another {0} is running; try again when it has ended")]
    Busy(&'static str),
    #[error("nothing was changed, since no answer would be definite: {0}")]
    Unsettled(String),
    #[error("the store takes no messages: {0}")]
    Blocked(String),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, error) = match self {
            Self::BadRequest(_) => (StatusCode::BAD_REQUEST, "bad_request"),
            Self::BadLine { .. } => (StatusCode::UNPROCESSABLE_ENTITY, "bad_line"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
            Self::NotFound(_) | Self::NotServed(_) => (StatusCode::NOT_FOUND, "not_found"),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "wrong_method"),
            Self::NotOwner { .. } => (StatusCode::CONFLICT, "not_owner"),
            Self::Busy(_) => (StatusCode::TOO_MANY_REQUESTS, "busy"),
            Self::Unsettled(_) => (StatusCode::SERVICE_UNAVAILABLE, "unsettled"),
            Self::Blocked(_) | Self::Store(_) => (StatusCode::SERVICE_UNAVAILABLE, "store"),
        };
        (status, Json(Problem { error: error.into(), message: self.to_string() })).into_response()
    }
}
