//! Export and import, both streamed.

use std::io;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::io::{ReaderStream, StreamReader};

use super::error::{ApiError, Result};
use super::model::Imported;
use super::parameters::{END_LINE, FIRST_LINE, ONLY_VHOST};
use super::query::Query;
use super::{Api, settle};
use crate::admin::backup;
use crate::admin::server::STALL_TIMEOUT;
use crate::message::Message;
use crate::store::{self, Budget, Selector};

pub const JSON_LINES: &str = "application/jsonl";

const EXPORT_CHUNK: usize = 64 << 10;
/// Small enough for the store to take in a few milliseconds.
const IMPORT_BATCH: Budget = Budget { messages: 1024, bytes: 512 << 10 };
/// After a failure this much more is read: a client that is cut off while sending may miss the answer.
const MAX_DRAINED: u64 = 16 << 20;

/// A failure on the way breaks off the chunked body, so that a client cannot take a part for the whole.
pub async fn export(State(api): State<Arc<Api>>, query: Query) -> Result<Response> {
    let (selector, end_line) = (query.selector(api.context.clock.now())?, query.flag(&END_LINE)?);
    let turn = export_turn(&api)?;
    if let Err(cause) = api.settle(selector.vhost.as_deref(), settle::BRIEF).await {
        tracing::warn!(cause, "exporting only what is stored");
    }
    Ok(respond(api.store().export().await?, selector, end_line, turn))
}

pub fn export_turn(api: &Api) -> Result<OwnedSemaphorePermit> {
    api.exports.clone().try_acquire_owned().map_err(|_| ApiError::Busy("export"))
}

/// Streams the selected messages, one a line.
pub fn respond(
    mut batches: BoxStream<'static, store::Result<Vec<Message>>>,
    selector: Selector,
    end_line: bool,
    turn: OwnedSemaphorePermit,
) -> Response {
    let (writer, reader) = tokio::io::duplex(EXPORT_CHUNK);
    let writing = tokio::spawn(async move {
        let (_turn, mut out) = (turn, BufWriter::with_capacity(EXPORT_CHUNK, writer));
        while let Some(batch) = batches.next().await {
            let batch =
                batch.inspect_err(|error| tracing::error!(%error, "an export failed")).map_err(io::Error::other)?;
            for message in batch.iter().map(Message::fields).filter(|message| selector.matches(message)) {
                backup::write_line(&message, &mut out).await?;
            }
        }
        if end_line {
            out.write_all(b"\n").await?;
        }
        out.flush().await
    });
    let failure = stream::once(async { writing.await? }).try_filter_map(async |()| Ok(None));
    let body = Body::from_stream(ReaderStream::with_capacity(reader, EXPORT_CHUNK).chain(failure));
    ([(header::CONTENT_TYPE, JSON_LINES)], body).into_response()
}

pub async fn import(State(api): State<Arc<Api>>, query: Query, body: Body) -> Result<Json<Imported>> {
    let (next_number, vhost) = (query.number(&FIRST_LINE)?, query.text(&ONLY_VHOST)?);
    let mut lines = lines_of(body, next_number);
    let imported = store_all(&api, &mut lines, vhost.as_deref()).await;
    let _ = tokio::io::copy(&mut lines.input.take(MAX_DRAINED), &mut tokio::io::sink()).await;
    imported.map(Json)
}

async fn store_all(api: &Api, lines: &mut Lines<impl AsyncBufRead + Unpin>, vhost: Option<&str>) -> Result<Imported> {
    let _turn = api.imports.try_acquire().map_err(|_| ApiError::Busy("import"))?;
    let (mut total, mut batch) = (Imported::default(), lines.next_batch(api).await);
    while !batch.is_empty() {
        let stored;
        (stored, batch) = tokio::join!(biased; store(api, batch, vhost), lines.next_batch(api));
        total += stored?;
    }
    lines.failure.take().map_or(Ok(total), Err)
}

/// Fails where the store would wait for disk space, for who knows how long.
async fn store(api: &Api, mut batch: Vec<Message>, vhost: Option<&str>) -> Result<Imported> {
    let read = batch.len() as u64;
    batch.retain(|message| vhost.is_none_or(|vhost| vhost == message.fields().vhost));
    let (offered, warning) = (batch.len() as u64, api.claim_keys(&batch).await?);
    let mut blocked = api.store().blocked();
    let cause = async { blocked.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone()) };
    let imported = tokio::select! {
        imported = api.store().import(batch) => imported?,
        Some(cause) = cause => return Err(ApiError::Blocked(cause)),
    };
    Ok(Imported { imported, skipped: offered - imported, ignored: read - offered, warning })
}

pub fn lines_of(body: Body, next_number: u64) -> Lines<impl AsyncBufRead + Unpin> {
    let chunks = tokio_stream::StreamExt::timeout(body.into_data_stream(), STALL_TIMEOUT);
    let input = StreamReader::new(Box::pin(chunks.map(|chunk| chunk?.map_err(io::Error::other))));
    Lines { input, next_number, failure: None }
}

pub struct Lines<R> {
    input: R,
    next_number: u64,
    /// What ended the reading early.
    pub failure: Option<ApiError>,
}

impl<R: AsyncBufRead + Unpin> Lines<R> {
    /// Empty at the end, and after a failure.
    pub async fn next_batch(&mut self, api: &Api) -> Vec<Message> {
        let (mut batch, mut budget, mut line) = (Vec::new(), IMPORT_BATCH, Vec::new());
        let now = api.context.clock.now().floor();
        while !budget.is_spent() && self.failure.is_none() {
            line.clear();
            let number = self.next_number;
            let parsed = match backup::read_line(&mut self.input, &mut line).await {
                Ok(false) => break,
                Ok(true) => backup::parse_line(&line, now).map_err(|problem| ApiError::BadLine { number, problem }),
                Err(error) => Err(ApiError::BadRequest(format!("the body broke off in line {number}: {error}"))),
            };
            self.next_number += 1;
            match parsed {
                Ok(message) => batch.extend(message.inspect(|message| budget.spend(message.size()))),
                Err(failure) => self.failure = Some(failure),
            }
        }
        batch
    }
}
