//! Input beyond a stated limit gets a quick refusal that names it.

use bytes::BufMut;
use holdover::amqp::frame::PROTOCOL_HEADER;
use holdover::amqp::method;
use holdover::message::table::{self as raw_table, Entry, Value};

use super::bare::{self, Bare, FRAME_MAX};
use super::*;

#[tokio::test]
async fn other_protocols_are_answered_with_our_header() {
    let scene = Scene::new().await;
    for header in [&b"AMQP\0\x01\0\0"[..], b"GET / HTTP/1.1\r\n\r\n"] {
        let mut client = Bare::dial(&scene).await;
        client.0.outbox.bytes.put_slice(header);
        while within("the end", client.0.exchange()).await.is_ok() {}
        assert_eq!(client.0.inbox, PROTOCOL_HEADER[..]);
    }
}

#[tokio::test]
async fn a_client_that_does_not_finish_its_handshake_is_dropped() {
    let scene = Scene::new().await;
    Bare::dial(&scene).await.frame().await.unwrap_err();
    scene.holdover.wait_for_log(&["handshake within 10 s"]).await;
}

#[tokio::test]
async fn connections_beyond_the_limit_are_told_so() {
    let scene = Scene::with(|settings| settings.set("proxy-max-connections", "1")).await;
    let _first = Bare::connect(&scene, 0).await;
    let mut second = Bare::dial(&scene).await;
    second.0.outbox.bytes.put_slice(PROTOCOL_HEADER);
    second.expect_close(method::CONNECTION_CLOSE, 530, "--proxy-max-connections").await;
}

#[tokio::test]
async fn broken_framing_closes_only_that_connection() {
    let mut scene = Scene::new().await;
    let too_large = [&[3, 0, 1][..], &(FRAME_MAX as u32 + 1).to_be_bytes()].concat();
    let cases = [
        (&too_large[..], 501, "frame_max"),
        (&[9, 0, 1, 0, 0, 0, 0, 0xce], 501, "unknown type"),
        (&[3, 0, 1, 0, 0, 0, 0, 0xce], 505, "out of place"),
        (&[1, 0, 3, 0, 0, 0, 0, 0xce], 530, "channel_max"),
    ];
    for (bytes, code, words) in cases {
        let mut client = Bare::connect(&scene, 0).await;
        client.0.outbox.bytes.put_slice(bytes);
        client.expect_close(method::CONNECTION_CLOSE, code, words).await;
    }
    scene.assert_delays_work().await;
}

/// Sends a publish's method and header, which announces a body of `size`.
fn announce(client: &mut Bare, channel: u16, size: u64) {
    let properties = bare::properties([bare::delay("1h")]);
    client.publish(channel, EXCHANGE, &properties, b"");
    let end = client.0.outbox.bytes.len() - 1 - properties.len();
    client.0.outbox.bytes[end - 8..end].copy_from_slice(&size.to_be_bytes());
}

#[tokio::test]
async fn a_message_that_is_too_large_is_refused_before_its_body_is_sent() {
    let scene = Scene::new().await;
    let mut client = Bare::connect(&scene, 0).await;
    announce(&mut client, 1, u64::MAX);
    client.expect_close(method::CHANNEL_CLOSE, 406, "128 MiB").await;
    if scene.vhost.broker_version().await.0 >= 4 {
        announce(&mut client, 2, (16 << 20) + 1);
        client.expect_close(method::CHANNEL_CLOSE, 406, "larger than configured max size").await;
    }
}

#[tokio::test]
async fn a_transaction_cannot_buffer_without_end() {
    let port = PortScene::new().await;
    let channel = port.app.new_channel().await;
    channel.tx_select().await.unwrap();
    for _ in 0..17 {
        let Message { body, properties, .. } = later(vec![0; 8 << 20], HOUR);
        let _ = channel.basic_publish(DELAYED.into(), "".into(), Default::default(), &body, properties).await;
    }
    port.scene.holdover.wait_for_log(&["RESOURCE_ERROR", "129 MiB"]).await;
    port.scene.holdover.wait_for("holdover_proxy_buffered_bytes", 0).await;
}

#[tokio::test]
async fn a_stalled_large_message_holds_up_no_small_one_and_no_large_one_for_ever() {
    let mut port = PortScene::new().await;
    let mut stalled = Bare::connect(&port.scene, 0).await;
    announce(&mut stalled, 1, 16 << 20);
    stalled.0.flush().await.unwrap();
    port.scene.holdover.wait_for_at_least("holdover_proxy_buffered_bytes", 16 << 20).await;
    port.app.send_all((0..1000).map(|_| later([0; 500], 1))).await;
    port.scene.inbox.take(1000).await;

    port.app.send(later(vec![0; 1 << 20], 1)).await;
    stalled.expect_close(method::CONNECTION_CLOSE, 506, "unfinished message").await;
}

#[tokio::test]
async fn headers_nested_too_deep_are_refused() {
    let scene = Scene::new().await;
    let mut client = Bare::connect(&scene, 0).await;
    let nested = |depth| {
        let inner =
            (1..depth).fold(Vec::new(), |inner, _| raw_table::encode_array([Value { tag: b'A', data: &inner }]));
        bare::properties([bare::delay("1h"), Entry::new("deep", Value { tag: b'A', data: &inner })])
    };
    client.publish(1, EXCHANGE, &nested(64), b"");
    client.publish(1, EXCHANGE, &nested(65), b"");
    client.expect(method::ACK).await;
    client.expect_close(method::CHANNEL_CLOSE, 406, "64 deep").await;
}
