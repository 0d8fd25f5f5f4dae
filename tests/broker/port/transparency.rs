//! All that is not delayed passes as if Holdover were not there.

use holdover::amqp::frame::{Frame, Kind, Outbox};
use holdover::amqp::method::{self, Publish};
use holdover::message::table::{Entry, Value};
use lapin::options::BasicGetOptions;

use super::bare::{self, Bare, FRAME_MAX};
use super::*;

#[tokio::test]
async fn get_credential_refresh_and_the_brokers_errors_pass_through() {
    let port = PortScene::new().await;
    port.app.declare_queue("direct", table([])).await;
    port.app.send(message(vec![7; 300_000]).to("").routing_key("direct")).await;
    let got = port.app.channel.basic_get("direct".into(), BasicGetOptions::default()).await.unwrap().unwrap();
    assert!(got.data == [7; 300_000]);
    got.ack(Default::default()).await.unwrap();
    assert_publish_refused(port.connect("guest:guest").await, message("").to("missing").delay(5), 404, &["missing"])
        .await;

    let connection =
        lapin::Connection::connect(&url(&port.scene, "guest:guest").await, Default::default()).await.unwrap();
    connection.update_secret("guest".into(), "test".into()).await.unwrap();
    let refused = lapin::Connection::connect(&url(&port.scene, "guest:wrong").await, Default::default()).await;
    assert_refused(refused, 403, &["Login was refused"]);
}

#[tokio::test]
async fn interleaved_channels_and_small_frames_keep_every_byte() {
    let mut port = PortScene::new().await;
    let mut client = Bare::connect(&port.scene, 0).await;
    let frames = |channel, properties: &[u8], fill| {
        let mut outbox = Outbox { frame_max: FRAME_MAX, ..Outbox::default() };
        outbox.publish(channel, Publish::to(DELAYED.as_bytes(), b"key"), properties, &[fill; 5 * FRAME_MAX]);
        std::iter::from_fn(move || Frame::split(&mut outbox.bytes, FRAME_MAX).unwrap())
    };
    for (held, forwarded) in frames(1, &bare::properties([bare::delay("1000")]), 1).zip(frames(2, &[0, 0], 2)) {
        client.0.outbox.forward(&held);
        client.0.outbox.forward(&forwarded);
    }
    let channels = [client.expect(method::ACK).await.channel, client.expect(method::ACK).await.channel];
    assert_eq!(channels[0] + channels[1], 3);
    let mut bodies = [port.scene.inbox.next().await.body, port.scene.inbox.next().await.body];
    bodies.sort();
    assert!(bodies == [[1; 5 * FRAME_MAX], [2; 5 * FRAME_MAX]]);
}

#[tokio::test]
async fn names_and_values_that_are_not_text_are_held_as_bytes() {
    let scene = Scene::new().await;
    scene.client.declare_queue("raw", table([])).await;
    let kind = ExchangeKind::Custom("x-delayed-message".into());
    let app = Client::connect(&url(&scene, "guest:guest").await).await;
    app.channel
        .exchange_declare("fan".into(), kind, Default::default(), table([("x-delayed-type", text("fanout"))]))
        .await
        .unwrap();
    app.bind("raw", "fan", "").await;
    let mut consumer = RawClient::consuming(&scene.vhost, "raw").await;

    let mut client = Bare::connect(&scene, 0).await;
    let odd = Entry::new(b"\xff", Value::text(b"\0\xfe"));
    client.0.outbox.publish(1, Publish::to(b"fan", b"\xff\0"), &bare::properties([odd, bare::delay("1")]), b"body");
    client.expect(method::ACK).await;
    let nothing = RawMessage { routing_key: b"nowhere".into(), properties: vec![0, 0], body: Vec::new() };
    let arrival = consumer.round_trip("", &nothing).await;
    assert_eq!(arrival.routing_key, b"\xff\0");
    assert!(arrival.properties.windows(9).any(|bytes| bytes == b"\x01\xffS\0\0\0\x02\0\xfe"));
}

#[tokio::test]
async fn confirms_of_held_messages_never_land_inside_a_delivery() {
    let PortScene { app, scene } = PortScene::new().await;
    app.declare_queue("big", table([])).await;
    scene.client.send_all((0..40).map(|_| message(vec![1; 500_000]).to("").routing_key("big"))).await;
    let options = lapin::options::BasicConsumeOptions { no_ack: true, ..Default::default() };
    let consumer = app.channel.basic_consume("big".into(), "".into(), options, table([])).await.unwrap();
    let publish = async {
        for _ in 0..100 {
            app.send(later("held", HOUR)).await;
        }
    };
    use tokio_stream::StreamExt;
    let sizes = consumer.take(40).map(|delivery| delivery.unwrap().data.len()).collect::<Vec<_>>();
    assert_eq!(tokio::join!(publish, within("deliveries", sizes)).1, [500_000; 40]);
}

#[tokio::test]
async fn a_client_that_sends_only_held_messages_outlives_the_heartbeat_and_a_silent_one_does_not() {
    let port = PortScene::new().await;
    let (mut busy, mut silent) = (Bare::connect(&port.scene, 2).await, Bare::connect(&port.scene, 2).await);
    let properties = bare::properties([bare::delay("1h")]);
    let outlive = async {
        loop {
            busy.publish(1, DELAYED, &properties, b"");
            busy.expect(method::ACK).await;
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    let be_dropped = async {
        while let Ok(frame) = silent.frame().await {
            assert_eq!(frame.kind, Kind::Heartbeat);
        }
    };
    tokio::select! {
        () = outlive => {}
        () = be_dropped => {}
    }
    busy.publish(2, DELAYED, &[0, 0], b"");
    while busy.expect(method::ACK).await.channel != 2 {}
}

#[tokio::test]
async fn the_brokers_alarm_reaches_the_client() {
    let broker = Broker::exclusive().await;
    let scene = Scene::on(&broker).await;
    let mut client = Bare::connect(&scene, 0).await;
    broker.ctl(&["set_vm_memory_high_watermark", "0"]).await;
    client.publish(1, EXCHANGE, &[0, 0], b"");
    let mut seen = async |wanted| while client.frame().await.unwrap().method_id() != Some(wanted) {};
    seen(method::CONNECTION_BLOCKED).await;
    broker.ctl(&["set_vm_memory_high_watermark", "0.6"]).await;
    seen(method::CONNECTION_UNBLOCKED).await;
}
