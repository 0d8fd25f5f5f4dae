//! What goes in comes out.

use holdover::codec::{PutStrings, Reader};
use lapin::BasicProperties;
use lapin::types::AMQPValue::{self, *};

use crate::harness::*;

fn list(items: impl Into<Vec<AMQPValue>>) -> AMQPValue {
    FieldArray(items.into().into())
}

#[tokio::test]
async fn every_property_and_header_arrives_unchanged() {
    let mut scene = Scene::new().await;
    let headers = table([
        ("bool", Boolean(true)),
        ("bytes", ByteArray(vec![0, 255, 206].into())),
        ("double", Double(0.1)),
        ("list", list([ShortShortInt(-1), text(""), Void])),
        ("nested", FieldTable(table([("x-delay", LongInt(7))]))),
        ("time", Timestamp(1_700_000_000)),
        ("订单", text("已支付")),
    ]);
    let properties = BasicProperties::default()
        .with_content_type("application/json".into())
        .with_content_encoding("identity".into())
        .with_headers(headers)
        .with_delivery_mode(1)
        .with_priority(7)
        .with_correlation_id("correlation".into())
        .with_reply_to("replies".into())
        .with_expiration("600000".into())
        .with_message_id("message".into())
        .with_timestamp(1_600_000_000)
        .with_type("order.closed".into())
        .with_app_id("shop".into())
        .with_cluster_id("cluster".into());
    let original = message("{}").routing_key("订单.closed").with(|_| properties);
    scene.client.send(original.clone().delay(100)).await;

    let arrival = scene.inbox.expect("{}").await;
    let expected = original.delay(-100).header("x-holdover-id", text(&arrival.id()));
    assert_eq!(arrival.properties, expected.properties);
    assert_eq!((arrival.exchange.as_str(), arrival.routing_key.as_str()), (EXCHANGE, "订单.closed"));
}

#[tokio::test]
async fn a_message_without_properties_gains_only_its_id() {
    let mut scene = Scene::new().await;
    let bare = message("bare").routing_key("").with(|_| BasicProperties::default());
    scene.client.send(bare.clone()).await;

    let arrival = scene.inbox.expect("bare").await;
    assert_eq!(arrival.properties, bare.header("x-holdover-id", text(&arrival.id())).properties);
    assert_eq!(arrival.routing_key, "");
}

#[tokio::test]
async fn bodies_from_empty_to_16_mib_arrive_unchanged_also_after_a_restart() {
    // What fits one frame at RabbitMQ's default frame_max.
    const FRAME: usize = 131_072 - 8;
    let mut scene = Scene::new().await;
    // 251 is prime, so no misplaced piece can look right.
    let pattern: Vec<u8> = (0..=250).collect();
    let bodies = [0, 1, FRAME, FRAME + 1, 16 << 20].map(|size| pattern.repeat(size / 251 + 1)[..size].to_vec());
    scene.client.send_all(bodies.iter().map(|body| message(body.clone()).delay(2000))).await;
    scene.holdover.wait_for(ACCEPTED, 5).await;
    scene.holdover.stop().await;
    scene.start_again().await;

    for body in bodies {
        assert!(scene.inbox.next().await.body == body, "the body of {} bytes differs", body.len());
    }
}

#[tokio::test]
async fn expiration_starts_at_release() {
    let mut scene = Scene::new().await;
    let expired = [("x-dead-letter-exchange", text("")), ("x-dead-letter-routing-key", text("expired"))];
    scene.client.declare_queue("unread", table(expired)).await;
    scene.client.bind("unread", EXCHANGE, "#").await;
    scene.client.declare_queue("expired", table([])).await;
    let mut expired = scene.client.consume("expired").await;

    let brief = message("brief").delay(1500).with(|properties| properties.with_expiration("1000".into()));
    let sent = scene.client.send(brief).await;

    scene.inbox.expect("brief").await.assert_on_time(sent + 1500);
    expired.expect("brief").await.assert_on_time(sent + 2500);
}

#[tokio::test]
async fn cc_routes_at_release_and_makes_no_second_copy() {
    let mut scene = Scene::new().await;
    let mut copy = scene.client.subscribe("copy", EXCHANGE, "audit").await;
    let sent = scene.client.send(message("both").delay(300).header("CC", list([text("audit")]))).await;

    let arrival = copy.expect("both").await;
    arrival.assert_on_time(sent + 300);
    assert_eq!(arrival.routing_key, "key");
    assert_eq!(arrival.header("CC"), Some(&list([text("audit")])));
    scene.inbox.expect("both").await;
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn user_id_is_kept_when_holdovers_user_is_an_impersonator() {
    let vhost = Vhost::new().await;
    vhost.tag_user("impersonator").await;
    let mut scene = Scene::in_vhost(vhost, |settings| settings).await;

    scene.client.send(message("signed").delay(1).with(|properties| properties.with_user_id("guest".into()))).await;
    assert_eq!(scene.inbox.expect("signed").await.properties.user_id(), &Some("guest".into()));
}

/// A header as on the wire. `value` starts with its tag.
fn entry(name: &[u8], value: &[u8]) -> Vec<u8> {
    let mut entry = Vec::new();
    entry.put_short(name);
    entry.extend(value);
    entry
}

/// A value that is written with its length: a string, a table or an array.
fn sized(tag: u8, data: &[u8]) -> Vec<u8> {
    let mut value = vec![tag];
    value.put_long(data);
    value
}

/// Properties with these headers and a `correlation_id` that is not text.
fn raw_properties(headers: &[&[u8]]) -> Vec<u8> {
    let mut properties = vec![0x24, 0x00];
    properties.put_long(headers.concat());
    properties.put_short(b"\xff\xfe\0\x80id");
    properties
}

/// A scene in which a raw client takes the place of lapin's consumer.
async fn raw_scene() -> (Scene, RawClient) {
    let scene = Scene::new().await;
    scene.client.delete_queue(QUEUE).await;
    // Of the ingress queue's kind, so that the broker rewrites a direct publish in the same way.
    scene.client.declare_quorum_queue("raw").await;
    scene.client.bind("raw", EXCHANGE, "#").await;
    let raw = RawClient::consuming(&scene.vhost, "raw").await;
    (scene, raw)
}

/// Sends `headers` and an `x-delay` of 100, and expects them back with `negated` and an id.
///
/// The broker itself sorts headers and rewrites some tags, so the measure is a direct publish of what is expected.
async fn assert_round_trip(raw: &mut RawClient, routing_key: &[u8], headers: &[u8], [delay, negated]: [&[u8]; 2]) {
    let message = |own: &[&[u8]]| RawMessage {
        routing_key: routing_key.into(),
        properties: raw_properties(&[headers, &own.concat()]),
        body: b"\xce\0".into(),
    };
    let sent = now_ms();
    let delayed = raw.round_trip(FRONT, &message(&[&entry(b"x-delay", delay)])).await;
    assert!(now_ms() >= sent + 100);

    let id_name = entry(b"x-holdover-id", b"S");
    let at = delayed.properties.windows(id_name.len()).position(|bytes| bytes == id_name).expect("an id");
    let id = Reader(&delayed.properties[at + id_name.len()..]).long().unwrap();
    let expected = message(&[&entry(b"x-delay", negated), &entry(b"x-holdover-id", &sized(b'S', id))]);
    let direct = raw.round_trip(EXCHANGE, &expected).await;
    assert_eq!(delayed.properties.escape_ascii().to_string(), direct.properties.escape_ascii().to_string());
    assert_eq!((delayed.routing_key, delayed.body), (expected.routing_key, expected.body));
}

const NARROW_DELAY: [&[u8]; 2] = [b"I\0\0\0\x64", b"I\xff\xff\xff\x9c"];

#[tokio::test]
async fn binary_routing_keys_correlation_ids_and_header_names_arrive_unchanged() {
    let (_scene, mut raw) = raw_scene().await;
    let headers = entry(b"\xc3\x28\0name", &sized(b'S', b"\xff\0"));
    for routing_key in [&b"\xff\0\xfe"[..], &[0x80; 255]] {
        assert_round_trip(&mut raw, routing_key, &headers, NARROW_DELAY).await;
    }
}

#[tokio::test]
async fn unsorted_repeated_and_deeply_nested_headers_arrive_as_on_a_direct_publish() {
    let (_scene, mut raw) = raw_scene().await;
    let unsorted = [entry(b"z", b"b\x01"), entry(b"a", b"b\x02"), entry(b"z", b"b\x03")].concat();
    assert_round_trip(&mut raw, b"key", &unsorted, NARROW_DELAY).await;

    let deep = (0..500).fold(entry(b"core", b"V"), |inner, _| entry(b"n", &sized(b'F', &inner)));
    assert_round_trip(&mut raw, b"key", &deep, NARROW_DELAY).await;
}

#[tokio::test]
async fn the_tag_that_python_and_php_use_for_large_numbers_is_understood() {
    let (_scene, mut raw) = raw_scene().await;
    let large = entry(b"large", b"L\x01\0\0\0\0\0\0\0");
    let delay: [&[u8]; 2] = [b"L\0\0\0\0\0\0\0\x64", b"l\xff\xff\xff\xff\xff\xff\xff\x9c"];
    assert_round_trip(&mut raw, b"key", &large, delay).await;
}

#[tokio::test]
async fn headers_that_leave_no_room_for_the_id_park_that_message_alone() {
    let mut scene = Scene::new().await;
    let crowded = message("crowded").delay(1).header("filler", text(&"x".repeat(131_072 - 70)));
    scene.client.send_all([crowded, message("next").delay(1)]).await;

    scene.inbox.expect("next").await;
    scene.holdover.wait_for(PARKED, 1).await;
    scene.holdover.wait_for_log(&["frame"]).await;
    scene.assert_nothing_more_arrives().await;
}
