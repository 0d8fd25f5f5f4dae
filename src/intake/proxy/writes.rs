//! One connection's held messages on their way to the store: a write in flight, and the next one gathering.

use std::sync::Arc;
use std::task::{Context as Task, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::context::{Context, TaskError};
use crate::intake::Entrance;
use crate::message::Operation;

/// With this much gathered, the client is not read until the write in flight is done.
const FULL: usize = 1 << 20;

/// A run of publishes on one channel that await their confirms.
#[derive(Clone, Copy, Debug)]
pub struct Owed {
    pub channel: u16,
    pub serial: u64,
    pub count: usize,
}

#[derive(Debug, Default)]
pub struct Receipt {
    pub owed: Vec<Owed>,
    pub bytes: usize,
}

type Ended = (Receipt, Result<(), TaskError>);

#[derive(Default)]
pub struct Writes {
    operations: Vec<Operation>,
    receipt: Receipt,
    in_flight: Option<BoxFuture<'static, Ended>>,
}

impl Writes {
    pub fn push(&mut self, operations: impl IntoIterator<Item = Operation>, bytes: usize) {
        self.operations.extend(operations);
        self.receipt.bytes += bytes;
    }

    /// The operation pushed last is to be confirmed on this channel.
    pub fn owe(&mut self, channel: u16, serial: u64) {
        match self.receipt.owed.last_mut() {
            Some(last) if last.serial == serial => last.count += 1,
            _ => self.receipt.owed.push(Owed { channel, serial, count: 1 }),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_none() && self.operations.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.receipt.bytes >= FULL
    }

    /// Starts the next write if none is in flight, and is ready when one has ended.
    pub fn poll(&mut self, cx: &mut Task<'_>, context: &Arc<Context>, entrance: &Arc<Entrance>) -> Poll<Ended> {
        if self.in_flight.is_none() && !self.operations.is_empty() {
            let (operations, receipt) = (std::mem::take(&mut self.operations), std::mem::take(&mut self.receipt));
            self.in_flight =
                Some(write(context.clone(), entrance.clone(), operations).map(|written| (receipt, written)).boxed());
        }
        let Some(write) = &mut self.in_flight else { return Poll::Pending };
        let ended = ready!(write.poll_unpin(cx));
        self.in_flight = None;
        Poll::Ready(ended)
    }
}

/// Keyed operations go round by the ingress queue, which gives those from all ways in one order.
async fn write(
    context: Arc<Context>,
    entrance: Arc<Entrance>,
    mut operations: Vec<Operation>,
) -> Result<(), TaskError> {
    let _ = context.store.blocked().wait_for(Option::is_none).await;
    let keyed: Vec<_> = operations.extract_if(.., |operation| operation.message.has_key()).collect();
    let store = async { if operations.is_empty() { Ok(()) } else { Ok(context.store.write(operations).await?) } };
    let relay = async { if keyed.is_empty() { Ok(()) } else { entrance.relay(keyed).await } };
    let (stored, relayed) = tokio::join!(store, relay);
    stored.and(relayed)
}
