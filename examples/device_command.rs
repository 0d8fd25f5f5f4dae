//! Sends a device a command at a set time, and moves that time by sending the command again under the same key.
//!
//! ```sh
//! holdover run --config examples/holdover.toml &
//! cargo run --example device_command
//! ```

mod common;

use std::time::{Duration, SystemTime};

use common::{Broker, Result, next, table, text};
use humantime::format_rfc3339_millis as rfc3339;
use lapin::BasicProperties;

const DEVICE: &str = "lamp-7";

#[tokio::main]
async fn main() -> Result<()> {
    run(&common::amqp_url(), SystemTime::now() + Duration::from_secs(2)).await.map(drop)
}

/// Returns the command that the device got.
pub async fn run(amqp_url: &str, time: SystemTime) -> Result<String> {
    let broker = Broker::connect(amqp_url).await?;
    let mut commands = broker.consume(DEVICE).await?;
    broker.bind(DEVICE, "devices", DEVICE).await?;

    schedule(&broker, "switch off", time + Duration::from_secs(3600)).await?;
    schedule(&broker, "switch off", time).await?;

    let (delivery, command) = next(&mut commands).await?;
    println!("{DEVICE} got {command:?} at {}", rfc3339(SystemTime::now()));
    delivery.ack(Default::default()).await?;
    broker.close().await?;
    Ok(command)
}

async fn schedule(broker: &Broker, command: &str, time: SystemTime) -> Result<()> {
    let time = rfc3339(time).to_string();
    let headers = table([("x-opt-delivery-time", text(&time)), ("x-delay-key", text(&format!("{DEVICE} {command}")))]);
    broker.publish("holdover.to.devices", DEVICE, BasicProperties::default().with_headers(headers), command).await?;
    println!("{DEVICE} is to {command} at {time}");
    Ok(())
}
