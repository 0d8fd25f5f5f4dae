//! Closes an order that is not paid within three seconds, and cancels that timeout when it is paid.
//!
//! The queue and the publisher are those of any TTL queue. Only the cancel speaks to Holdover.
//!
//! ```sh
//! holdover run --config examples/holdover.toml &
//! HOLDOVER_TOKEN=$(cat holdover-data/token) cargo run --example unpaid_order
//! ```

mod common;

use common::{Broker, Result, next, table, text};
use lapin::BasicProperties;

const TIMEOUTS: &str = "orders.timeout";
const TO_CLOSE: &str = "orders.close";

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("HOLDOVER_URL").unwrap_or_else(|_| "http://127.0.0.1:9673".into());
    let token = std::env::var("HOLDOVER_TOKEN").map_err(|_| "set HOLDOVER_TOKEN to the text in holdover-data/token")?;
    run(&common::amqp_url(), &url, &token).await.map(drop)
}

/// Returns the order that was closed.
pub async fn run(amqp_url: &str, holdover_url: &str, token: &str) -> Result<String> {
    let broker = Broker::connect(amqp_url).await?;
    let mut to_close = broker.consume(TO_CLOSE).await?;
    let arguments = table([
        ("x-message-ttl", 3000.into()),
        ("x-dead-letter-exchange", text("")),
        ("x-dead-letter-routing-key", text(TO_CLOSE)),
    ]);
    broker.declare_adopted(TIMEOUTS, arguments).await?;

    for order in ["order-1", "order-2"] {
        broker.publish("", TIMEOUTS, BasicProperties::default().with_correlation_id(order.into()), order).await?;
        println!("{order} is placed");
    }

    if cancel_timeout(holdover_url, token, "order-1").await? {
        println!("order-1 is paid, and will not be closed");
    } else {
        println!("order-1 is paid too late, and needs a refund");
    }

    let (delivery, order) = next(&mut to_close).await?;
    println!("{order} is closed, unpaid");
    delivery.ack(Default::default()).await?;
    broker.close().await?;
    Ok(order)
}

/// `true` means that the timeout will never be delivered, and `false` that it was not pending.
async fn cancel_timeout(holdover_url: &str, token: &str, order: &str) -> Result<bool> {
    let request = reqwest::Client::builder().no_proxy().build()?.post(format!("{holdover_url}/api/v1/cancel"));
    // `key_from` in the config file has made the correlation id the key.
    let response = request.query(&[("queue", TIMEOUTS), ("key", order)]).bearer_auth(token).send().await?;
    let outcome: serde_json::Value = response.error_for_status()?.json().await?;
    Ok(outcome["count"] == 1)
}
