//! Real client libraries, used as with the plugin, against the AMQP port. The programs are in `tests/clients`.
//!
//! Spring AMQP and MassTransit are not run. Their two tests imitate, with lapin, what they are known to send.

use lapin::ExchangeKind;
use lapin::options::ExchangeDeclareOptions;
use lapin::types::AMQPValue;

use crate::harness::*;

const DELAYS: [i64; 3] = [900, 300, 600];

/// A Holdover with no settings for any exchange, and the URL of its AMQP port.
async fn port() -> (Holdover, String, Vhost) {
    let vhost = Vhost::new().await;
    vhost.tag_user("impersonator").await;
    let holdover = Settings::new(&vhost.url()).start().await;
    let url = holdover.port_url(&vhost).await;
    (holdover, url, vhost)
}

/// Runs a client, checks that Holdover held each of its messages, and gives the `x-delay` headers that it saw.
async fn delay_with(client: &str) -> Vec<i64> {
    let (holdover, url, _vhost) = port().await;
    let mut command =
        tokio::process::Command::from(sandbox::command(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/clients")));
    command.args(["run", client, &url]).args(DELAYS.map(|delay| delay.to_string())).kill_on_drop(true);
    let output = within(client, command.output()).await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let numbers = |line: &str| line.split(' ').map(|number| number.parse().unwrap()).collect();
    let mut arrivals: Vec<Vec<i64>> = String::from_utf8(output.stdout).unwrap().lines().map(numbers).collect();
    arrivals.sort();
    assert_eq!(arrivals.iter().map(|arrival| arrival[0]).collect::<Vec<_>>(), [300, 600, 900]);
    assert!(arrivals.iter().all(|arrival| arrival[1] >= arrival[0]), "one came early: {arrivals:?}");
    holdover.wait_for(RELEASED, 3).await;
    holdover.wait_for(ACCEPTED, 3).await;
    arrivals.iter().filter_map(|arrival| arrival.get(2).copied()).collect()
}

#[tokio::test]
async fn aio_pika_works_unchanged() {
    assert_eq!(delay_with("aio-pika").await, [-300, -600, -900]);
}

#[tokio::test]
async fn taskiq_works_unchanged() {
    delay_with("taskiq").await;
}

#[tokio::test]
async fn amqplib_works_unchanged() {
    assert_eq!(delay_with("amqplib").await, [-300, -600, -900]);
}

#[tokio::test]
async fn the_java_client_works_unchanged_in_transactions() {
    assert_eq!(delay_with("java").await, [-300, -600, -900]);
}

async fn declare_delayed(client: &Client, name: &str, kind: &str, options: ExchangeDeclareOptions) {
    let (plugin, arguments) =
        (ExchangeKind::Custom("x-delayed-message".into()), table([("x-delayed-type", text(kind))]));
    client.channel.exchange_declare(name.into(), plugin, options, arguments).await.unwrap();
}

#[tokio::test]
async fn an_imitation_of_spring_sends_in_a_transaction_and_republishes_the_header() {
    let (_holdover, url, _vhost) = port().await;
    let client = Client::connect(&url).await;
    declare_delayed(&client, EXCHANGE, "topic", ExchangeDeclareOptions { durable: true, ..Default::default() }).await;
    let mut inbox = client.subscribe(QUEUE, EXCHANGE, "#").await;
    client.bind(QUEUE, "amq.topic", "#").await;
    let transacted = client.new_channel().await;
    transacted.tx_select().await.unwrap();

    // Spring writes 32 bits up to 3.1.1, and 64 from then on.
    for (sent_as, arrives_as) in [
        (AMQPValue::LongInt(300), AMQPValue::LongInt(-300)),
        (AMQPValue::LongLongInt(300), AMQPValue::LongLongInt(-300)),
    ] {
        let properties = message("").header("x-delay", sent_as).properties.with_user_id("guest".into());
        let sent = now_ms();
        transacted.basic_publish(EXCHANGE.into(), "k".into(), Default::default(), b"held", properties).await.unwrap();
        transacted.tx_commit().await.unwrap();
        let arrival = inbox.expect("held").await;
        arrival.assert_on_time(sent + 300);
        assert_eq!(arrival.header("x-delay"), Some(&arrives_as));
        assert_eq!(arrival.properties.user_id(), &Some("guest".into()));
    }
    client.send(message("forwarded").to("amq.topic").delay(HOUR)).await;
    inbox.expect("forwarded").await;
}

#[tokio::test]
async fn an_imitation_of_masstransit_delays_through_a_temporary_exchange_bound_to_its_target() {
    let (_holdover, url, _vhost) = port().await;
    let client = Client::connect(&url).await;
    client.declare_exchange("endpoint").await;
    let mut inbox = client.subscribe(QUEUE, "endpoint", "copy").await;
    let temporary = ExchangeDeclareOptions { auto_delete: true, ..Default::default() };
    declare_delayed(&client, "endpoint_delay", "fanout", temporary).await;
    let (target, source) = ("endpoint".into(), "endpoint_delay".into());
    client.channel.exchange_bind(target, source, "".into(), Default::default(), table([])).await.unwrap();

    // It routes only by its BCC, and would expire while it waits if that began at the publish.
    let copies = AMQPValue::FieldArray(vec![text("copy")].into());
    let scheduled = message("scheduled").to("endpoint_delay").mandatory().delay(1500).header("BCC", copies);
    let sent = client.send(scheduled.with(|it| it.with_priority(3).with_expiration("1000".into()))).await;
    let arrival = inbox.expect("scheduled").await;
    arrival.assert_on_time(sent + 1500);
    assert_eq!((arrival.properties.priority(), arrival.header("BCC")), (&Some(3), None));
}
