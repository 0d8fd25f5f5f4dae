//! The declarations themselves. Each can be repeated.

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, ExchangeKind};

use super::names::{EXPIRED, INGRESS, RELAY, ROLL_CALL};
use crate::amqp::{BrokerError, Closed, Control};
use crate::codec::clip;

pub fn arguments<const N: usize>(entries: [(&str, AMQPValue); N]) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in entries {
        table.insert(name.into(), value);
    }
    table
}

pub fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

/// The ingress queue and all around it.
pub async fn ingress(control: &Control) -> Result<(), BrokerError> {
    control
        .request(|channel| async move {
            for (name, internal) in [(EXPIRED, true), (INGRESS, true), (RELAY, false), (ROLL_CALL, false)] {
                durable_exchange(&channel, name, ExchangeKind::Fanout, internal).await?;
            }
            quorum_queue(&channel, EXPIRED, FieldTable::default()).await?;
            quorum_queue(&channel, INGRESS, intake_queue_arguments(EXPIRED)).await?;
            for (queue, exchange) in [(EXPIRED, EXPIRED), (INGRESS, INGRESS), (INGRESS, RELAY)] {
                bind(&channel, queue, exchange, "").await?;
            }
            Ok(())
        })
        .await
}

/// For a queue that keeps its order, and hands what expires to the exchange `expired`.
pub fn intake_queue_arguments(expired: &str) -> FieldTable {
    arguments([
        ("x-single-active-consumer", true.into()),
        ("x-dead-letter-exchange", text(expired)),
        ("x-dead-letter-strategy", text("at-least-once")),
        // At-least-once dead-lettering is in force only together with this.
        ("x-overflow", text("reject-publish")),
    ])
}

pub(super) async fn durable_exchange(
    channel: &Channel,
    name: &str,
    kind: ExchangeKind,
    internal: bool,
) -> lapin::Result<()> {
    let options = ExchangeDeclareOptions { durable: true, internal, ..Default::default() };
    channel.exchange_declare(name.into(), kind, options, FieldTable::default()).await
}

pub(super) async fn bind(channel: &Channel, queue: &str, exchange: &str, routing_key: &str) -> lapin::Result<()> {
    channel
        .queue_bind(queue.into(), exchange.into(), routing_key.into(), Default::default(), FieldTable::default())
        .await
}

pub async fn quorum_queue(channel: &Channel, name: &str, mut arguments: FieldTable) -> lapin::Result<()> {
    arguments.insert("x-queue-type".into(), text("quorum"));
    // -1 means no limit on 4.x, but "drop at the first requeue" on 3.x.
    arguments.insert("x-delivery-limit".into(), i32::MAX.into());
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    channel.queue_declare(name.into(), durable, arguments).await.map(drop)
}

/// Declares a durable exchange.
pub async fn exchange(control: &Control, name: &str, kind: &str) -> Result<(), BrokerError> {
    let kind = ExchangeKind::Custom(clip(kind).into());
    control.request(|channel| async move { durable_exchange(&channel, name, kind, false).await }).await
}

pub(super) async fn delete_exchange(control: &Control, name: &str) -> Result<(), BrokerError> {
    control.request(|channel| async move { channel.exchange_delete(name.into(), Default::default()).await }).await
}

/// How a front is declared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Front {
    /// Publishers may send to it.
    Open,
    /// It only marks its exchange as delayed, and outlives a restart if that does.
    Closed { durable: bool },
}

/// Declares a front. An open one takes the place of a closed one; a closed one yields to any.
pub async fn front(control: &Control, name: &str, front: Front) -> Result<(), BrokerError> {
    let durable = front != Front::Closed { durable: false };
    let options =
        ExchangeDeclareOptions { durable, auto_delete: true, internal: front != Front::Open, ..Default::default() };
    let declare = |channel: Channel| async move {
        let arguments = arguments([("alternate-exchange", text(INGRESS))]);
        channel.exchange_declare(name.into(), ExchangeKind::Headers, options, arguments).await
    };
    match control.request(declare).await {
        Err(error) if error.has_code(Closed::PRECONDITION_FAILED) && front == Front::Open => {
            let replace = |channel: Channel| async move {
                channel.exchange_delete(name.into(), Default::default()).await?;
                declare(channel).await
            };
            control.request(replace).await
        }
        Err(error) if error.has_code(Closed::PRECONDITION_FAILED) => Ok(()),
        declared => declared,
    }
}

/// Binds a front to its exchange so that nothing matches. The broker then deletes the front with the exchange.
pub async fn tie(control: &Control, front: &str, exchange: &str) -> Result<(), BrokerError> {
    let never = arguments([("x-match", text("any"))]);
    let bind = |channel: Channel| async move {
        channel.exchange_bind(exchange.into(), front.into(), "".into(), Default::default(), never).await
    };
    control.request(bind).await
}
