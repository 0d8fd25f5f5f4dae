//! The exchanges and queues of one way in one vhost.
//!
//! ```text
//! port, plugin, plain   exchanges ─────────────────────────────────► queue
//! ingress               fronts ─► Holdover ─► exchanges ───────────► queue
//! adopted, relayed      exchanges ─► first queue ─► last exchange ─► queue
//! ```
//!
//! A broken queue is bound beside the last one, under a routing key of its own.

use holdover::amqp::protocol::{AMQPClass, exchange, queue};
use holdover::amqp::{Closed, Link};
use holdover::topology::declare::{arguments, text};
use holdover::topology::names::{INGRESS, PLUGIN_TYPE};
use lapin::types::AMQPValue;

use crate::Result;
use crate::client::CHANNEL;
use crate::load::Load;
use crate::way::Way;

pub const ROUTING_KEY: &str = "bench";
pub const BROKEN_ROUTING_KEY: &str = "broken";

pub struct Topology {
    pub way: Way,
    pub vhost: String,
    pub exchanges: Vec<String>,
    /// Where publishers send, for each of the exchanges.
    pub entrances: Vec<String>,
    /// Where the consumer reads.
    pub queue: String,
    pub first_stage: Option<FirstStage>,
    broken_queue: Option<String>,
    kind: &'static str,
    is_plugin_style: bool,
}

/// A queue that Holdover or the relay empties into an exchange.
#[derive(Clone)]
pub struct FirstStage {
    pub queue: String,
    pub exchange: String,
}

impl Topology {
    pub fn new(way: Way, vhost: &str, trial: &str, load: &Load) -> Self {
        let prefix = format!("{trial}.{way}");
        let exchanges: Vec<_> = (0..load.exchanges).map(|index| format!("{prefix}.{index}")).collect();
        let front = if way == Way::Ingress { "holdover.to." } else { "" };
        Self {
            way,
            entrances: exchanges.iter().map(|exchange| format!("{front}{exchange}")).collect(),
            queue: format!("{prefix}.due"),
            first_stage: (way == Way::Adopted || way.is_relayed())
                .then(|| FirstStage { queue: format!("{prefix}.wait"), exchange: format!("{prefix}.last") }),
            broken_queue: (load.broken_percent > 0).then(|| format!("{prefix}.full")),
            kind: if load.distinct_routing_keys { "fanout" } else { "direct" },
            is_plugin_style: matches!(way, Way::Port | Way::Plugin) && load.delay.is_some(),
            exchanges,
            vhost: vhost.into(),
        }
    }

    pub async fn declare(&self, link: &mut Link) -> Result {
        declare_queue(link, &self.queue, [("x-queue-type", text("classic"))]).await?;
        if let Some(queue) = &self.broken_queue {
            let full = [("x-max-length", AMQPValue::LongInt(0)), ("x-overflow", text("reject-publish"))];
            declare_queue(link, queue, full).await?;
        }
        if let Some(FirstStage { queue, exchange }) = &self.first_stage {
            declare_exchange(link, exchange, self.kind, []).await?;
            self.bind(link, exchange, None).await?;
            let kind = if self.way == Way::QuorumThenClassic { "quorum" } else { "classic" };
            let settings = [("x-queue-type", text(kind)), ("x-dead-letter-exchange", text(exchange))];
            declare_queue(link, queue, settings).await?;
        }
        for index in 0..self.exchanges.len() {
            self.declare_exchange(link, index).await?;
        }
        Ok(())
    }

    /// Declares and binds one of the exchanges.
    pub async fn declare_exchange(&self, link: &mut Link, index: usize) -> Result {
        let name = &self.exchanges[index];
        if self.is_plugin_style {
            declare_exchange(link, name, PLUGIN_TYPE, [("x-delayed-type", text(self.kind))]).await?;
        } else {
            declare_exchange(link, name, self.kind, []).await?;
        }
        self.bind(link, name, self.first_stage.as_ref().map(|stage| &*stage.queue)).await
    }

    /// Leads each routing key to its last queue, or all of them to `first_queue`.
    async fn bind(&self, link: &mut Link, exchange: &str, first_queue: Option<&str>) -> Result {
        let broken = self.broken_queue.as_ref().map(|queue| (queue, BROKEN_ROUTING_KEY));
        for (last_queue, key) in [(&self.queue, ROUTING_KEY)].into_iter().chain(broken) {
            let (queue, exchange, routing_key) =
                (first_queue.unwrap_or(last_queue).into(), exchange.into(), key.into());
            let bind = queue::Bind { queue, exchange, routing_key, ..Default::default() };
            link.call(CHANNEL, AMQPClass::Queue(queue::AMQPMethod::Bind(bind))).await?;
        }
        Ok(())
    }

    pub async fn delete(&self, link: &mut Link) -> Result {
        let stage = self.first_stage.as_ref();
        for name in self.exchanges.iter().chain(stage.map(|stage| &stage.exchange)) {
            let delete = exchange::Delete { exchange: name.as_str().into(), ..Default::default() };
            link.call(CHANNEL, AMQPClass::Exchange(exchange::AMQPMethod::Delete(delete))).await?;
        }
        let ingress = self.way.is_holdover().then_some(INGRESS);
        let queues = [Some(&*self.queue), self.broken_queue.as_deref(), stage.map(|stage| &*stage.queue), ingress];
        for name in queues.into_iter().flatten() {
            let delete = queue::Delete { queue: name.into(), ..Default::default() };
            link.call(CHANNEL, AMQPClass::Queue(queue::AMQPMethod::Delete(delete))).await?;
        }
        Ok(())
    }
}

/// A queue's counts of messages and consumers; both zero if it does not exist.
pub async fn inspect(link: &mut Link, name: &str) -> Result<queue::DeclareOk> {
    let passive = queue::Declare { queue: name.into(), passive: true, ..Default::default() };
    match link.call(CHANNEL, AMQPClass::Queue(queue::AMQPMethod::Declare(passive))).await {
        Ok(AMQPClass::Queue(queue::AMQPMethod::DeclareOk(counts))) => Ok(counts),
        Ok(other) => Err(format!("queue.declare was answered with {other:?}").into()),
        Err(error) if error.has_code(Closed::NOT_FOUND) => {
            link.open_channel(CHANNEL).await?;
            Ok(queue::DeclareOk::default())
        }
        Err(error) => Err(error.into()),
    }
}

async fn declare_queue<const N: usize>(link: &mut Link, name: &str, settings: [(&str, AMQPValue); N]) -> Result {
    let declare =
        queue::Declare { queue: name.into(), durable: true, arguments: arguments(settings), ..Default::default() };
    link.call(CHANNEL, AMQPClass::Queue(queue::AMQPMethod::Declare(declare))).await?;
    Ok(())
}

async fn declare_exchange<const N: usize>(
    link: &mut Link,
    name: &str,
    kind: &str,
    settings: [(&str, AMQPValue); N],
) -> Result {
    let (exchange, kind, arguments) = (name.into(), kind.into(), arguments(settings));
    let declare = exchange::Declare { exchange, kind, durable: true, arguments, ..Default::default() };
    link.call(CHANNEL, AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare))).await?;
    Ok(())
}
