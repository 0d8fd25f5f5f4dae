//! What applications send while the admin work goes on.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use holdover::clock::{Clock, Millis};
use holdover::topology::declare::{arguments, text};
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, PublisherConfirm};

use crate::{EXCHANGE, HOUR, Result};

pub const PROBED: &str = "probe";
const PROBE_INTERVAL: Duration = Duration::from_millis(2);
const PROBE_DELAY: Millis = 500;
const IN_FLIGHT: u64 = 1000;

/// Keeps messages falling due, and notes how late each reaches a consumer.
pub struct Probe {
    /// The due time and the lateness of each.
    arrivals: Arc<Mutex<Vec<(Millis, Duration)>>>,
    _connection: Connection,
}

impl Probe {
    pub async fn start(url: &str) -> Result<Self> {
        let connection = Connection::connect(url, Default::default()).await?;
        let channel = connection.create_channel().await?;
        let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
        channel.queue_declare(PROBED.into(), exclusive, FieldTable::default()).await?;
        channel.queue_bind(PROBED.into(), PROBED.into(), "".into(), Default::default(), FieldTable::default()).await?;
        let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let mut consumer = channel.basic_consume(PROBED.into(), "".into(), no_ack, FieldTable::default()).await?;

        let probe = Self { arrivals: Arc::default(), _connection: connection };
        let arrivals = probe.arrivals.clone();
        tokio::spawn(async move {
            while let Some(Ok(delivery)) = consumer.next().await {
                let due = Millis::from_be_bytes(delivery.data.try_into().expect("a probe's body is its due time"));
                arrivals.lock().expect("no holder panics").push((due, Clock::default().now().since(due)));
            }
        });
        tokio::spawn(async move {
            let mut ticks = tokio::time::interval(PROBE_INTERVAL);
            loop {
                ticks.tick().await;
                let due = Clock::default().now().ceil() + PROBE_DELAY;
                let headers = [("x-opt-delivery-time", AMQPValue::LongLongInt(due as i64))];
                if publish(&channel, PROBED, headers, &due.to_be_bytes()).await.is_err() {
                    return;
                }
            }
        });
        Ok(probe)
    }

    /// Of the messages that fell due since the last call. Waits for the last of them.
    pub async fn lateness(&self) -> String {
        let end = Clock::default().now().ceil();
        let arrivals = || self.arrivals.lock().expect("no holder panics");
        while arrivals().last().is_none_or(|(due, _)| *due <= end) {
            tokio::time::sleep(PROBE_INTERVAL).await;
        }
        let mut lateness: Vec<_> = arrivals().drain(..).map(|(_, lateness)| lateness).collect();
        lateness.sort();
        format!("p99 {:.1?} of {}", lateness[lateness.len() * 99 / 100], lateness.len())
    }
}

/// Sends confirmed operations on random keys through the front: nine replacements for each cancel.
pub async fn replace_and_cancel(url: &str, count: u64, keys: u64) -> Result {
    let connection = Connection::connect(url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    let mut confirms = Vec::new();
    for number in 1..=count {
        let headers = [
            ("x-delay", AMQPValue::LongLongInt(rand::random_range(HOUR..2 * HOUR) as i64)),
            ("x-delay-key", text(&format!("order-{}", rand::random_range(0..keys)))),
            ("x-delay-action", text(if number % 10 == 0 { "cancel" } else { "replace" })),
        ];
        confirms.push(publish(&channel, EXCHANGE, headers, &[7; 256]).await?);
        if confirms.len() as u64 == IN_FLIGHT || number == count {
            let oldest = if number == count { confirms.len() } else { confirms.len() / 2 };
            if !try_join_all(confirms.drain(..oldest)).await?.iter().all(|confirm| confirm.is_ack()) {
                return Err("the broker refused an operation".into());
            }
        }
    }
    Ok(connection.close(200, "done".into()).await?)
}

async fn publish<const N: usize>(
    channel: &Channel,
    exchange: &str,
    headers: [(&str, AMQPValue); N],
    body: &[u8],
) -> lapin::Result<PublisherConfirm> {
    let properties = BasicProperties::default().with_delivery_mode(2).with_headers(arguments(headers));
    channel
        .basic_publish(format!("holdover.to.{exchange}").into(), "".into(), Default::default(), body, properties)
        .await
}
