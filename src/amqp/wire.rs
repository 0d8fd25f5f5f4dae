//! A socket with a buffer each way. Reading and writing never wait for each other.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::{poll_read_buf, poll_write_buf};

use super::frame::{Frame, Outbox};
use crate::codec::Malformed;

const READ_SIZE: usize = 64 << 10;

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Socket for S {}

pub struct Wire {
    socket: Box<dyn Socket>,
    pub inbox: BytesMut,
    pub outbox: Outbox,
    /// TLS may still hold what it was given.
    unflushed: bool,
}

impl Wire {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        Self { socket, inbox: BytesMut::new(), outbox: Outbox::default(), unflushed: false }
    }

    /// The next frame of those already read.
    pub fn take_frame(&mut self, limit: usize) -> Result<Option<Frame>, Malformed> {
        Frame::split(&mut self.inbox, limit)
    }

    /// Reads once. The end of the stream is an error.
    pub fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.inbox.capacity() - self.inbox.len() < READ_SIZE / 4 {
            self.inbox.reserve(READ_SIZE);
        }
        match poll_read_buf(Pin::new(&mut self.socket), cx, &mut self.inbox)? {
            Poll::Ready(0) => Poll::Ready(Err(io::Error::new(io::ErrorKind::UnexpectedEof, "closed by the peer"))),
            Poll::Ready(_) => Poll::Ready(Ok(())),
            Poll::Pending => {
                // An idle connection holds no buffer.
                if self.inbox.is_empty() {
                    self.inbox = BytesMut::new();
                }
                Poll::Pending
            }
        }
    }

    /// Writes what the socket takes, and is ready once nothing is left.
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.outbox.bytes.is_empty() {
            self.unflushed = true;
            if std::task::ready!(poll_write_buf(Pin::new(&mut self.socket), cx, &mut self.outbox.bytes))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        if self.unflushed {
            self.outbox.bytes = BytesMut::new();
            std::task::ready!(Pin::new(&mut self.socket).poll_flush(cx))?;
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }

    /// Writes and reads until something has been read. Cancel safe.
    pub async fn exchange(&mut self) -> io::Result<()> {
        poll_fn(|cx| {
            let written = self.poll_flush(cx);
            // Reading comes first even if writing failed: the peer's last words say why.
            match (self.poll_read(cx), written) {
                (Poll::Pending, Poll::Ready(Err(error))) => Poll::Ready(Err(error)),
                (read, _) => read,
            }
        })
        .await
    }

    /// Writes and reads until there is a frame. Cancel safe.
    pub async fn next_frame(&mut self, limit: usize) -> io::Result<Frame> {
        loop {
            match self.take_frame(limit).map_err(io::Error::other)? {
                Some(frame) => return Ok(frame),
                None => self.exchange().await?,
            }
        }
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    /// Writes what is left, and tells the peer that no more will come.
    pub async fn shut_down(&mut self) -> io::Result<()> {
        self.flush().await?;
        self.socket.shutdown().await
    }
}
