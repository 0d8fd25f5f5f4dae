//! The client half of `scripts/demo`, and an example of delaying messages with a plain AMQP client.
//!
//! It expects `holdover run --delayed-exchange demo:fanout`.
//!
//! - `demo send AMQP_URL HTTP_ADDRESS` sends delays of 3 s, 1 s and 2 s, and times their arrival.
//! - `demo plugin PORT_URL` does the same as a client of the plugin would, on Holdover's AMQP port.
//! - `demo watch AMQP_URL` prints whatever arrives.

use std::time::{Duration, Instant};

use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, Consumer, ExchangeKind};
use tokio::time::{sleep, timeout};
use tokio_stream::StreamExt;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const EXCHANGE: &str = "demo";
/// Publishing here instead of to `EXCHANGE` is the only change that an application makes.
const FRONT: &str = "holdover.to.demo";
const PLUGIN_EXCHANGE: &str = "demo.plugin";
const QUEUE: &str = "demo";
const PATIENCE: Duration = Duration::from_secs(30);

#[tokio::main]
async fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["send", url, http] => {
            timeout(PATIENCE, wait_until_ready(http)).await.map_err(|_| "Holdover did not become ready")??;
            println!("\nAny client, publishing to {FRONT} on the broker:");
            with_queue(url, async |channel, arrivals| send(channel, FRONT, arrivals).await).await
        }
        ["plugin", url] => {
            println!("\nAn unchanged client of the plugin, on Holdover's AMQP port:");
            with_queue(url, send_like_a_plugin_client).await
        }
        ["watch", url] => with_queue(url, watch).await,
        _ => Err("usage: demo send AMQP_URL HTTP_ADDRESS | demo plugin PORT_URL | demo watch AMQP_URL".into()),
    }
}

async fn send_like_a_plugin_client(channel: Channel, arrivals: Consumer) -> Result<()> {
    let mut arguments = FieldTable::default();
    arguments.insert("x-delayed-type".into(), AMQPValue::LongString("fanout".into()));
    let (kind, options) = (ExchangeKind::Custom("x-delayed-message".into()), Default::default());
    channel.exchange_declare(PLUGIN_EXCHANGE.into(), kind, options, arguments).await?;
    channel
        .queue_bind(QUEUE.into(), PLUGIN_EXCHANGE.into(), "".into(), Default::default(), FieldTable::default())
        .await?;
    send(channel, PLUGIN_EXCHANGE, arrivals).await
}

async fn send(channel: Channel, exchange: &str, mut arrivals: Consumer) -> Result<()> {
    let mut pending = Vec::new();
    for seconds in [3, 1, 2] {
        let delay = Duration::from_secs(seconds);
        let body = format!("wait {seconds} s");
        pending.push((delay, Instant::now(), body.clone()));
        publish(&channel, exchange, &body, delay).await?;
        println!("sent      \"{body}\"");
    }

    pending.sort();
    for (delay, sent, body) in pending {
        let arrival = timeout(PATIENCE, arrivals.next()).await?;
        let arrival = arrival.ok_or("the queue was deleted")??;
        let waited = sent.elapsed();
        if arrival.data != body.as_bytes() {
            return Err(format!("another message arrived before \"{body}\"").into());
        }
        let lateness = waited.checked_sub(delay).ok_or("a message came early")?;
        println!("received  \"{body}\" after {:.3} s, {} ms late", waited.as_secs_f64(), lateness.as_millis());
    }
    Ok(())
}

async fn publish(channel: &Channel, exchange: &str, body: &str, delay: Duration) -> Result<()> {
    let mut headers = FieldTable::default();
    let millis = AMQPValue::LongLongInt(delay.as_millis().try_into()?);
    headers.insert("x-delay".into(), millis);
    let properties = BasicProperties::default().with_headers(headers).with_delivery_mode(2);

    let (key, options) = ("hello".into(), Default::default());
    let confirm = channel.basic_publish(exchange.into(), key, options, body.as_bytes(), properties).await?;
    if !confirm.await?.is_ack() {
        return Err("the broker refused a message".into());
    }
    Ok(())
}

async fn watch(_: Channel, mut arrivals: Consumer) -> Result<()> {
    while let Some(arrival) = arrivals.try_next().await? {
        println!("received  {:?}", String::from_utf8_lossy(&arrival.data));
    }
    Ok(())
}

/// Runs `work` with a confirming channel and a consumer on a queue bound to the exchange.
async fn with_queue(url: &str, work: impl AsyncFn(Channel, Consumer) -> Result<()>) -> Result<()> {
    let connection = Connection::connect(url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;

    let none = FieldTable::default;
    channel.queue_declare(QUEUE.into(), QueueDeclareOptions::durable(), none()).await?;
    let (key, options) = ("".into(), Default::default());
    channel.queue_bind(QUEUE.into(), EXCHANGE.into(), key, options, none()).await?;
    let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let arrivals = channel.basic_consume(QUEUE.into(), "".into(), options, none()).await?;

    work(channel, arrivals).await?;
    Ok(connection.close(200, "done".into()).await?)
}

/// The exchange and its front exist once Holdover says that it is ready.
async fn wait_until_ready(http: &str) -> Result<()> {
    let client = reqwest::Client::builder().no_proxy().build()?;
    let url = format!("http://{http}/readyz");
    while !client.get(&url).send().await?.status().is_success() {
        sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}
