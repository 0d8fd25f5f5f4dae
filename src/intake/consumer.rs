//! Moves a queue's deliveries into the store. What a delivery means is up to a [`Rule`].

use std::collections::VecDeque;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::amqp::content::Content;
use crate::amqp::method::{self, Confirm, Deliver, Method};
use crate::amqp::protocol::{AMQPClass, basic, queue};
use crate::amqp::{BrokerError, Event, Link};
use crate::context::{Context, TaskError};
use crate::message::Operation;
use crate::store;

pub const CHANNEL: u16 = 1;
pub const PREFETCH: u16 = 1000;
/// With a write in flight, reading stops at this much more; the rest waits in the socket and the broker.
const BATCH_BYTES: usize = 1 << 20;
/// How long a write may take to finish once the store has become blocked.
const LAST_WRITE: Duration = Duration::from_secs(1);

pub trait Rule: Send {
    /// Adds what a delivery asks for to `batch`. One that cannot be held must be parked, since it is acknowledged.
    fn take(&mut self, deliver: Deliver<'_>, content: &Content, batch: &mut Batch);
}

/// Deliveries that are stored and acknowledged together.
#[derive(Default)]
pub struct Batch {
    pub operations: Vec<Operation>,
    /// Told when the broker has the acknowledgement of this batch.
    pub watchers: Vec<oneshot::Sender<()>>,
    last_tag: Option<u64>,
    bytes: usize,
}

/// Runs the consumers that `link` has on [`CHANNEL`], one of which is on `queue`.
///
/// Ends without an error on `stop`, and when the store is blocked: a delivery must not stay unacknowledged for
/// long, and another sidecar may have room.
pub async fn drain(
    context: &Context,
    link: Link,
    queue: &str,
    rule: &mut impl Rule,
    stop: &CancellationToken,
) -> Result<(), TaskError> {
    let mut consumer = Consumer { link, queue, next: Batch::default(), writing: None, unanswered: VecDeque::new() };
    let ended = consumer.run(context, rule, stop).await;
    if !matches!(ended, Err(TaskError::Broker(_))) {
        consumer.finish(stop).await?;
    }
    ended
}

struct Consumer<'a> {
    link: Link,
    queue: &'a str,
    next: Batch,
    writing: Option<(BoxFuture<'a, store::Result<()>>, Batch)>,
    /// For each round trip under way, those who wait for it.
    unanswered: VecDeque<Vec<oneshot::Sender<()>>>,
}

impl<'a> Consumer<'a> {
    async fn run(
        &mut self,
        context: &'a Context,
        rule: &mut impl Rule,
        stop: &CancellationToken,
    ) -> Result<(), TaskError> {
        let mut blocked = context.store.blocked();
        loop {
            if self.writing.is_none() && self.next.last_tag.is_some() {
                let mut batch = std::mem::take(&mut self.next);
                self.writing = Some((context.store.write(std::mem::take(&mut batch.operations)), batch));
            }
            tokio::select! {
                biased;
                Some(written) = OptionFuture::from(self.writing.as_mut().map(|(write, _)| write)) => self.acknowledge(written)?,
                () = stop.cancelled() => return Ok(()),
                () = async { drop(blocked.wait_for(Option::is_some).await) } => return Ok(()),
                event = self.link.next(), if self.next.bytes < BATCH_BYTES => {
                    self.handle(event?, rule)?;
                    while let Some(event) = self.link.try_next()? {
                        self.handle(event, rule)?;
                    }
                }
            }
        }
    }

    fn handle(&mut self, event: Event, rule: &mut impl Rule) -> Result<(), TaskError> {
        match event {
            Event::Content(content) => {
                if let Method::Deliver(deliver) = content.method.method().map_err(BrokerError::from)? {
                    rule.take(deliver, &content, &mut self.next);
                    self.next.last_tag = Some(deliver.tag);
                    self.next.bytes += content.properties().len() + content.body().len();
                }
            }
            Event::ChannelClosed(_, closed) => return Err(BrokerError::Refused(closed).into()),
            Event::Method(frame) if frame.method_id() == Some(method::CANCEL) => {
                return Err(TaskError::ConsumerCancelled);
            }
            Event::Method(frame) if frame.method_id() == Some(method::QOS_OK) => {
                self.unanswered.pop_front().into_iter().flatten().for_each(|watcher| _ = watcher.send(()));
            }
            _ => {}
        }
        Ok(())
    }

    fn acknowledge(&mut self, written: store::Result<()>) -> Result<(), TaskError> {
        let Some((_, Batch { watchers, last_tag: Some(tag), .. })) = self.writing.take() else { return Ok(()) };
        written?;
        self.link.outbox().confirm(CHANNEL, Confirm { tag, multiple: true, ack: true });
        if !watchers.is_empty() {
            // Changes nothing, but is answered only after the acknowledgement has been passed on.
            let qos = basic::AMQPMethod::Qos(basic::Qos { prefetch_count: PREFETCH, global: false });
            self.link.outbox().method(CHANNEL, AMQPClass::Basic(qos)).map_err(BrokerError::from)?;
            self.unanswered.push_back(watchers);
        }
        Ok(())
    }

    /// Acknowledges everything that was stored, so that none of it comes again.
    async fn finish(mut self, stop: &CancellationToken) -> Result<(), TaskError> {
        if let Some((write, _)) = &mut self.writing {
            let patience = if stop.is_cancelled() { 10 * LAST_WRITE } else { LAST_WRITE };
            if let Ok(written) = tokio::time::timeout(patience, write).await {
                self.acknowledge(written)?;
            }
        }
        // A quorum queue takes acknowledgements in the background. Asking it something lets them arrive first.
        let ask = queue::Declare { queue: crate::codec::clip(self.queue).into(), passive: true, ..Default::default() };
        self.link
            .outbox()
            .method(CHANNEL, AMQPClass::Queue(queue::AMQPMethod::Declare(ask)))
            .map_err(BrokerError::from)?;
        self.link.close_channel(CHANNEL).await?;
        self.link.close().await;
        Ok(())
    }
}
