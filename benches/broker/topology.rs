//! The exchanges and queues of one trial.
//!
//! ```text
//! port, plugin, plain   exchanges ─────────────────────────────────► queue
//! ingress               fronts ─► Holdover ─► exchanges ───────────► queue
//! adopted, relayed      exchanges ─► first queue ─► last exchange ─► queue
//! ```

use holdover::amqp::protocol::{AMQPClass, exchange, queue};
use holdover::amqp::{Closed, Link};
use lapin::types::{AMQPValue, FieldTable};

use crate::Result;
use crate::client::CHANNEL;
use crate::load::Load;
use crate::way::Way;

pub const ROUTING_KEY: &str = "bench";
pub const INGRESS_QUEUE: &str = "holdover.ingress";

pub struct Topology {
    pub way: Way,
    /// Starts every name, and is new for each trial.
    pub prefix: String,
    pub exchanges: Vec<String>,
    /// Where publishers send, for each of the exchanges.
    pub entrances: Vec<String>,
    /// Where the consumer reads.
    pub queue: String,
    pub first_stage: Option<FirstStage>,
    kind: &'static str,
    is_plugin_style: bool,
}

/// A queue that Holdover or the relay empties into an exchange.
pub struct FirstStage {
    pub queue: String,
    pub exchange: String,
}

impl Topology {
    pub fn new(way: Way, load: &Load) -> Self {
        let prefix = format!("bench.{:08x}", rand::random::<u32>());
        let exchanges: Vec<_> = (0..load.exchanges).map(|index| format!("{prefix}.{index}")).collect();
        let front = if way == Way::Ingress { "holdover.to." } else { "" };
        Self {
            way,
            entrances: exchanges.iter().map(|exchange| format!("{front}{exchange}")).collect(),
            queue: format!("{prefix}.due"),
            first_stage: (way == Way::Adopted || way.is_relayed())
                .then(|| FirstStage { queue: format!("{prefix}.wait"), exchange: format!("{prefix}.last") }),
            kind: if load.distinct_routing_keys { "fanout" } else { "direct" },
            is_plugin_style: matches!(way, Way::Port | Way::Plugin) && load.delay.is_some(),
            exchanges,
            prefix,
        }
    }

    pub async fn declare(&self, link: &mut Link) -> Result {
        declare_queue(link, &self.queue, [("x-queue-type", "classic")]).await?;
        if let Some(FirstStage { queue, exchange }) = &self.first_stage {
            declare_exchange(link, exchange, self.kind, []).await?;
            bind(link, &self.queue, exchange).await?;
            let kind = if self.way == Way::QuorumThenClassic { "quorum" } else { "classic" };
            declare_queue(link, queue, [("x-queue-type", kind), ("x-dead-letter-exchange", exchange)]).await?;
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
            declare_exchange(link, name, "x-delayed-message", [("x-delayed-type", self.kind)]).await?;
        } else {
            declare_exchange(link, name, self.kind, []).await?;
        }
        bind(link, self.first_stage.as_ref().map_or(&self.queue, |stage| &stage.queue), name).await
    }

    pub async fn delete(&self, link: &mut Link) -> Result {
        let stage = self.first_stage.as_ref();
        for name in self.exchanges.iter().chain(stage.map(|stage| &stage.exchange)) {
            let delete = exchange::Delete { exchange: name.as_str().into(), ..Default::default() };
            link.call(CHANNEL, AMQPClass::Exchange(exchange::AMQPMethod::Delete(delete))).await?;
        }
        let ingress = self.way.is_holdover().then_some(INGRESS_QUEUE);
        for name in [Some(&*self.queue), stage.map(|stage| &*stage.queue), ingress].into_iter().flatten() {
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

fn table<const N: usize>(arguments: [(&str, &str); N]) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in arguments {
        table.insert(name.into(), AMQPValue::LongString(value.into()));
    }
    table
}

async fn declare_queue<const N: usize>(link: &mut Link, name: &str, arguments: [(&str, &str); N]) -> Result {
    let declare =
        queue::Declare { queue: name.into(), durable: true, arguments: table(arguments), ..Default::default() };
    link.call(CHANNEL, AMQPClass::Queue(queue::AMQPMethod::Declare(declare))).await?;
    Ok(())
}

async fn declare_exchange<const N: usize>(
    link: &mut Link,
    name: &str,
    kind: &str,
    arguments: [(&str, &str); N],
) -> Result {
    let (exchange, kind, arguments) = (name.into(), kind.into(), table(arguments));
    let declare = exchange::Declare { exchange, kind, durable: true, arguments, ..Default::default() };
    link.call(CHANNEL, AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare))).await?;
    Ok(())
}

async fn bind(link: &mut Link, queue: &str, exchange: &str) -> Result {
    let (queue, exchange, routing_key) = (queue.into(), exchange.into(), ROUTING_KEY.into());
    let bind = queue::Bind { queue, exchange, routing_key, ..Default::default() };
    link.call(CHANNEL, AMQPClass::Queue(queue::AMQPMethod::Bind(bind))).await?;
    Ok(())
}
