//! Runs the programs in `examples/`, with the config file that they name.

#![allow(clippy::duplicate_mod, dead_code, reason = "each is a whole program, with its own `main` and `mod common`")]

#[path = "../../examples/device_command.rs"]
mod device_command;
#[path = "../../examples/idempotent_consumer.rs"]
mod idempotent_consumer;
#[path = "../../examples/retry_with_backoff.rs"]
mod retry_with_backoff;
#[path = "../../examples/unpaid_order.rs"]
mod unpaid_order;

use std::time::{Duration, UNIX_EPOCH};

use crate::harness::*;

const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/holdover.toml");
const TOKEN: &str = "s3cr3t-token";

async fn start() -> (Vhost, Holdover) {
    let vhost = Vhost::new().await;
    let holdover = Settings::new(&vhost.url()).set("config", CONFIG).set("token", TOKEN).start().await;
    (vhost, holdover)
}

#[tokio::test]
async fn only_the_unpaid_order_is_closed() {
    let (vhost, holdover) = start().await;
    let url = format!("http://{}", holdover.address("http").await);
    assert_eq!(unpaid_order::run(&vhost.guest_url(), &url, TOKEN).await.unwrap(), "order-2");
    holdover.wait_for("holdover_cancelled_total", 1).await;
    holdover.wait_for(PENDING, 0).await;
}

#[tokio::test]
async fn a_device_gets_its_command_once_at_the_set_time() {
    let (vhost, holdover) = start().await;
    let due = now_ms() + 500;
    let command = device_command::run(&vhost.guest_url(), UNIX_EPOCH + Duration::from_millis(due as u64)).await;
    assert_eq!(command.unwrap(), "switch off");
    assert!(now_ms() >= due);
    holdover.wait_for(PENDING, 0).await;
}

#[tokio::test]
async fn retries_end_in_success_or_in_the_dead_letter_queue() {
    let (vhost, _holdover) = start().await;
    let endings = retry_with_backoff::run(&vhost.guest_url()).await.unwrap();
    assert_eq!(endings, ["flaky succeeded on try 2", "hopeless went to jobs.dead after 4 tries"]);
    vhost.client().await.consume("jobs.dead").await.expect("hopeless").await;
}

#[tokio::test]
async fn an_idempotent_consumer_acts_once_on_each_message() {
    let (vhost, _holdover) = start().await;
    assert_eq!(idempotent_consumer::run(&vhost.guest_url()).await.unwrap(), (3, 2));
}
