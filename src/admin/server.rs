//! Accepts HTTP connections, and bounds what they can cost.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutStream;

const MAX_CONNECTIONS: usize = 256;
/// Also the limit on a request's line and headers.
const BUFFER_SIZE: usize = 32 << 10;
/// Also how long an idle connection stays open.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client may leave an answer unread, or a body unsent.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const REFUSAL: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n\
    {\"error\":\"busy\",\"message\":\"too many HTTP connections are open; try again\"}";
const REFUSAL_TIMEOUT: Duration = Duration::from_millis(5);

/// Never returns.
pub async fn serve(listener: TcpListener, router: Router) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        match (listener.accept().await, places.clone().try_acquire_owned()) {
            (Ok((socket, _)), Ok(place)) => {
                let router = router.clone();
                tokio::spawn(async move {
                    converse(socket, router).await;
                    drop(place);
                });
            }
            (Ok((mut socket, _)), Err(_)) => {
                let _ = tokio::time::timeout(REFUSAL_TIMEOUT, socket.write_all(REFUSAL)).await;
            }
            (Err(error), _) => {
                tracing::warn!(%error, "could not accept an HTTP connection");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn converse(socket: TcpStream, router: Router) {
    let _ = socket.set_nodelay(true);
    let mut socket = TimeoutStream::new(socket);
    socket.set_write_timeout(Some(STALL_TIMEOUT));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(BUFFER_SIZE)
        .serve_connection(TokioIo::new(Box::pin(socket)), TowerToHyperService::new(router));
    if let Err(error) = connection.await {
        tracing::debug!(%error, "an HTTP connection ended");
    }
}
