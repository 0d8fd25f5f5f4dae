//! Moves a queue's deliveries into the store. What a delivery means is up to a [`Rule`].

use std::collections::VecDeque;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::amqp::content::Content;
use crate::amqp::frame::Frame;
use crate::amqp::method::{self, Confirm, Deliver, Method};
use crate::amqp::protocol::{AMQPClass, basic, queue};
use crate::amqp::{BrokerError, Event, Link};
use crate::clock::Now;
use crate::context::{Context, TaskError};
use crate::crowd::Crowd;
use crate::message::Operation;
use crate::status::Check;
use crate::store::StoreError;
use crate::topology::{Ownership, Role, Topology};

pub const CHANNEL: u16 = 1;
pub const PREFETCH: u16 = 1000;
/// With a write in flight, reading stops at this much more; the rest waits in the socket and the broker.
const BATCH_BYTES: usize = 1 << 20;
/// The same, for all consumers together.
const ALL_BATCH_BYTES: usize = 2 << 20;
/// How long deliveries gather when none is in a hurry. Each acknowledgement is a write to the broker's disk too.
const LINGER: Duration = Duration::from_millis(20);
/// How long a write may take while the store is blocked. Markers and cancels still pass, for keyed releases.
const LAST_WRITE: Duration = Duration::from_secs(1);

static CONSUMERS: Crowd = Crowd::new();

pub trait Rule: Send {
    /// Adds what a delivery asks for to `batch`. One that cannot be held must be parked, since it is acknowledged.
    fn take(&mut self, deliver: Deliver<'_>, content: &Content, batch: &mut Batch);

    /// Waits until the rule has something to ask the broker on the consumer's own channel. Cancel safe.
    fn question(&mut self) -> impl Future<Output = AMQPClass> + Send {
        std::future::pending()
    }

    /// Takes the answer to a [`Rule::question`], in its place among the deliveries.
    fn answer(&mut self, _frame: &Frame, _batch: &mut Batch) {}
}

/// Asks a queue how many messages and consumers it has.
pub fn ask_for_counts(queue: &str) -> AMQPClass {
    let ask = queue::Declare { queue: crate::codec::clip(queue).into(), passive: true, ..Default::default() };
    AMQPClass::Queue(queue::AMQPMethod::Declare(ask))
}

pub type Watcher = Box<dyn FnOnce() + Send>;

/// Deliveries that are stored and acknowledged together.
#[derive(Default)]
pub struct Batch {
    pub operations: Vec<Operation>,
    /// Called when the broker has the acknowledgement of this batch.
    pub watchers: Vec<Watcher>,
    last_tag: Option<u64>,
    bytes: usize,
    /// When to stop waiting for more.
    write_at: Option<Instant>,
}

impl Batch {
    /// Brings the write forward for the operations from `first_new` on, as far as they need it.
    fn plan_write(&mut self, first_new: usize, most_bytes: usize, now: Now) {
        let is_large = self.operations.len() >= usize::from(PREFETCH / 3) || self.bytes >= most_bytes / 2;
        let linger = match self.operations[first_new..].iter().map(|operation| operation.message.due()).min() {
            _ if is_large || !self.watchers.is_empty() => Duration::ZERO,
            Some(due) => now.until(due).saturating_sub(LINGER).min(LINGER),
            None if self.last_tag.is_some() => LINGER,
            None => return,
        };
        let at = Instant::now() + linger;
        self.write_at = Some(self.write_at.map_or(at, |planned| planned.min(at)));
    }
}

/// Waits while the store is blocked. Release goes on meanwhile, so the sidecar stays ready.
pub async fn wait_for_room(context: &Context, check: &mut Check) -> Result<(), TaskError> {
    let mut blocked = context.store.blocked();
    if blocked.borrow().is_some() {
        check.pass();
    }
    blocked.wait_for(Option::is_none).await.map_err(|_| StoreError::Closed)?;
    Ok(())
}

/// Waits until this sidecar may subscribe to the vhost's queues, which it may unless another owns the keys.
pub async fn wait_for_turn(context: &Context, topology: &Topology, check: &mut Check) -> Result<(), TaskError> {
    let ownership = Ownership::new(context, topology);
    loop {
        topology.in_place().await;
        if ownership.current().await?.takes_from_queues() {
            return Ok(());
        }
        check.pass();
        ownership.wait_for(Role::takes_from_queues).await;
    }
}

/// How a consumer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// Every write that it began was stored.
    Clean,
    /// It gave a batch back to the queue.
    GaveBack,
}

/// Runs the consumers that `link` has on [`CHANNEL`], one of which is on `queue`.
///
/// Ends without an error on `stop`, when the turn is over, and when the store has no room for a delivery: that must not
/// stay unacknowledged for long, and another sidecar may be able to take it.
pub async fn drain(
    context: &Context,
    topology: &Topology,
    link: Link,
    queue: &str,
    rule: &mut impl Rule,
    stop: &CancellationToken,
) -> Result<Parting, TaskError> {
    let ownership = Ownership::new(context, topology);
    let _storing = ownership.storing().await;
    let mut consumer = Consumer {
        link,
        queue,
        next: Batch::default(),
        writing: None,
        unanswered: VecDeque::new(),
        parting: Parting::Clean,
    };
    let ended = consumer.run(context, ownership, rule, stop).await;
    if let Err(error @ TaskError::Broker(_)) = ended {
        return Err(error);
    }
    let parting = consumer.finish(stop).await?;
    ended.map(|()| parting)
}

/// Returns `false`, and stores nothing, if the operations are another sidecar's to take.
async fn store(
    context: &Context,
    ownership: Ownership<'_>,
    operations: Vec<Operation>,
    is_first: bool,
) -> Result<bool, TaskError> {
    // A standby's first delivery means that the active consumer has gone, and that may have been the owner.
    let mut role = if is_first { ownership.current().await? } else { ownership.role() };
    if operations.iter().any(|operation| operation.message.has_key()) {
        // An owner with no room would keep the others from the queues.
        if role != Role::Owner && context.store.blocked().borrow().is_some() {
            return Ok(false);
        }
        role = ownership.claim().await?;
    }
    if role.takes_from_queues() && !operations.is_empty() {
        context.store.write(operations).await?;
    }
    Ok(role.takes_from_queues())
}

struct Consumer<'a> {
    link: Link,
    queue: &'a str,
    next: Batch,
    writing: Option<(BoxFuture<'a, Result<bool, TaskError>>, Batch)>,
    /// For each round trip under way, those who wait for it.
    unanswered: VecDeque<Vec<Watcher>>,
    parting: Parting,
}

impl<'a> Consumer<'a> {
    async fn run(
        &mut self,
        context: &'a Context,
        ownership: Ownership<'a>,
        rule: &mut impl Rule,
        stop: &CancellationToken,
    ) -> Result<(), TaskError> {
        let (mut blocked, mut is_first, mut began) = (context.store.blocked(), true, Instant::now());
        let mut member = CONSUMERS.join();
        loop {
            if self.writing.is_none() && self.next.write_at.is_some_and(|at| at <= Instant::now()) {
                let mut batch = std::mem::take(&mut self.next);
                let write = store(context, ownership, std::mem::take(&mut batch.operations), is_first);
                (self.writing, is_first, began) = (Some((write.boxed(), batch)), false, Instant::now());
            }
            member.set_busy(self.writing.is_some() || self.next.bytes > 0);
            let most_bytes = member.share_of(ALL_BATCH_BYTES).min(BATCH_BYTES);
            let linger = self.next.write_at.filter(|_| self.writing.is_none()).map(tokio::time::sleep_until);
            let is_stuck = async {
                tokio::time::sleep_until(began + LAST_WRITE).await;
                drop(blocked.wait_for(Option::is_some).await);
            };
            tokio::select! {
                biased;
                Some(written) = OptionFuture::from(self.writing.as_mut().map(|(write, _)| write)) => {
                    if !self.acknowledge(written)? {
                        return Ok(());
                    }
                }
                () = stop.cancelled() => return Ok(()),
                () = is_stuck, if self.writing.is_some() => return Ok(()),
                () = ownership.wait_for(|role| !role.takes_from_queues()) => return Ok(()),
                question = rule.question() => self.link.outbox().method(CHANNEL, question).map_err(BrokerError::from)?,
                event = self.link.next(), if self.next.bytes < most_bytes => {
                    let first_new = self.next.operations.len();
                    self.handle(event?, rule)?;
                    while let Some(event) = self.link.try_next()? {
                        self.handle(event, rule)?;
                    }
                    self.next.plan_write(first_new, most_bytes, context.clock.now());
                }
                Some(()) = OptionFuture::from(linger) => {}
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
                self.unanswered.pop_front().into_iter().flatten().for_each(|watcher| watcher());
            }
            Event::Method(frame) => rule.answer(&frame, &mut self.next),
            Event::Confirm(..) => {}
        }
        Ok(())
    }

    /// Acknowledges the batch that was being written if it is stored, and says whether it is.
    fn acknowledge(&mut self, written: Result<bool, TaskError>) -> Result<bool, TaskError> {
        let (Some((_, Batch { watchers, last_tag, .. })), true) = (self.writing.take(), written?) else {
            self.parting = Parting::GaveBack;
            return Ok(false);
        };
        if let Some(tag) = last_tag {
            self.link.outbox().confirm(CHANNEL, Confirm { tag, multiple: true, ack: true });
        }
        if !watchers.is_empty() {
            // Changes nothing, but is answered only after the acknowledgement has been passed on.
            let qos = basic::AMQPMethod::Qos(basic::Qos { prefetch_count: PREFETCH, global: false });
            self.link.outbox().method(CHANNEL, AMQPClass::Basic(qos)).map_err(BrokerError::from)?;
            self.unanswered.push_back(watchers);
        }
        Ok(true)
    }

    /// Acknowledges everything that was stored, so that none of it comes again.
    async fn finish(mut self, stop: &CancellationToken) -> Result<Parting, TaskError> {
        if let Some((write, _)) = &mut self.writing {
            let patience = if stop.is_cancelled() { 10 * LAST_WRITE } else { LAST_WRITE };
            let written = tokio::time::timeout(patience, write).await;
            self.acknowledge(written.unwrap_or(Ok(false)))?;
        }
        // A quorum queue takes acknowledgements in the background. Asking it something lets them arrive first.
        self.link.outbox().method(CHANNEL, ask_for_counts(self.queue)).map_err(BrokerError::from)?;
        self.link.close_channel(CHANNEL).await?;
        self.link.close().await;
        Ok(self.parting)
    }
}
