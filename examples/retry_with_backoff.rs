//! Retries failed jobs after growing delays, and moves one that keeps failing to a dead-letter queue.
//!
//! One wait queue serves every delay, since under Holdover a short one does not wait behind a long one.
//!
//! ```sh
//! holdover run --config examples/holdover.toml &
//! cargo run --example retry_with_backoff
//! ```

mod common;

use common::{Broker, Result, header, next, table, text};
use lapin::BasicProperties;
use lapin::message::Delivery;

const JOBS: &str = "jobs";
const WAIT: &str = "jobs.wait";
const DEAD: &str = "jobs.dead";
const DELAYS_MS: [u32; 3] = [200, 400, 800];

#[tokio::main]
async fn main() -> Result<()> {
    run(&common::amqp_url()).await.map(drop)
}

/// Returns how each job ended.
pub async fn run(amqp_url: &str) -> Result<Vec<String>> {
    let broker = Broker::connect(amqp_url).await?;
    let mut jobs = broker.consume(JOBS).await?;
    broker.declare(DEAD, table([])).await?;
    let arguments = table([("x-dead-letter-exchange", text("")), ("x-dead-letter-routing-key", text(JOBS))]);
    broker.declare_adopted(WAIT, arguments).await?;

    for job in ["hopeless", "flaky"] {
        broker.publish("", JOBS, BasicProperties::default(), job).await?;
    }
    let mut endings = Vec::new();
    while endings.len() < 2 {
        let (delivery, job) = next(&mut jobs).await?;
        let retries = retries(&delivery).unwrap_or(0);
        // The headers go along, so that the count does.
        let properties = delivery.properties.clone();
        if work(&job, retries) {
            endings.push(format!("{job} succeeded on try {}", retries + 1));
        } else if let Some(delay) = DELAYS_MS.get(retries) {
            println!("{job} failed; again in {delay} ms");
            broker.publish("", WAIT, properties.with_expiration(delay.to_string().into()), &job).await?;
        } else {
            broker.publish("", DEAD, properties, &job).await?;
            endings.push(format!("{job} went to {DEAD} after {} tries", retries + 1));
        }
        delivery.ack(Default::default()).await?;
    }
    println!("{}", endings.join("\n"));
    broker.close().await?;
    Ok(endings)
}

fn work(job: &str, retries: usize) -> bool {
    job == "flaky" && retries > 0
}

/// How often the message has expired in the wait queue, which is where it died last.
fn retries(delivery: &Delivery) -> Option<usize> {
    let latest = header(delivery, "x-death")?.as_array()?.as_slice().first()?.as_field_table()?;
    latest.inner().get("count")?.as_long_long_int()?.try_into().ok()
}
