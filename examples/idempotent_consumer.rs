//! Acts once on a message that is delivered twice, by remembering its `x-holdover-id`.
//!
//! Delivery is at least once: a crash of Holdover, the broker or the consumer can repeat a message. A repeat has the
//! same id, and two messages that merely look alike have different ones.
//!
//! ```sh
//! holdover run --config examples/holdover.toml &
//! cargo run --example idempotent_consumer
//! ```

mod common;

use std::collections::HashSet;

use common::{Broker, Result, header, next, table};
use lapin::BasicProperties;
use lapin::options::BasicRejectOptions;

const DEVICE: &str = "feeder-3";

#[tokio::main]
async fn main() -> Result<()> {
    run(&common::amqp_url()).await.map(drop)
}

/// Returns how many deliveries came, and how many were acted on.
pub async fn run(amqp_url: &str) -> Result<(usize, usize)> {
    let broker = Broker::connect(amqp_url).await?;
    let mut commands = broker.consume(DEVICE).await?;
    broker.bind(DEVICE, "devices", DEVICE).await?;
    for delay in [200, 400] {
        let properties = BasicProperties::default().with_headers(table([("x-delay", delay.into())]));
        broker.publish("holdover.to.devices", DEVICE, properties, "one portion").await?;
    }

    // In an application this is a table with a unique key, written in the same transaction as the work.
    let mut done = HashSet::new();
    let (mut deliveries, mut acknowledged) = (0, 0);
    while acknowledged < 2 {
        let (delivery, command) = next(&mut commands).await?;
        deliveries += 1;
        let id = header(&delivery, "x-holdover-id").and_then(|id| id.as_long_string()).ok_or("a message has no id")?;
        if done.insert(id.to_string()) {
            println!("{id}: {command}");
        } else {
            println!("{id}: done already");
        }
        if deliveries == 1 {
            // As if the consumer had crashed between its work and the acknowledgement.
            delivery.reject(BasicRejectOptions { requeue: true }).await?;
        } else {
            delivery.ack(Default::default()).await?;
            acknowledged += 1;
        }
    }
    broker.close().await?;
    Ok((deliveries, done.len()))
}
