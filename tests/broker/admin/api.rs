//! The HTTP API.

use std::os::unix::fs::PermissionsExt;

use lapin::types::AMQPValue;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::operator::bodies;
use super::*;
use crate::harness::vhost::{SECRET, http_client};
use crate::harness::wait::eventually;

const MANUAL: &str = include_str!("../../../docs/api.md");

#[tokio::test]
async fn every_documented_endpoint_needs_the_token_and_refuses_unknown_parameters() {
    let (scene, operator) = scene().await;
    let paths = operator.openapi["paths"].as_object().unwrap();
    assert!(paths.contains_key("/cancel"));
    for (path, operations) in paths {
        let method: Method = operations.as_object().unwrap().keys().next().unwrap().to_uppercase().parse().unwrap();
        assert!(path == "/openapi.json" || MANUAL.contains(&format!("{path}`")), "the manual lacks {path}");
        let path = path.replace("{id}", &"0".repeat(32));
        let request = || http_client().request(method.clone(), format!("{}/api/v1{path}", operator.url));
        for request in [request(), request().bearer_auth(&operator.token[1..])] {
            assert_eq!(request.send().await.unwrap().status(), 401, "{path}");
        }
        let (status, problem) = operator.call(method, &format!("{path}?exchagne=orders"), "").await;
        assert_eq!((status, &problem["error"]), (400, &json!("bad_request")), "{path}");
    }
    for (target, status) in [("/nothing", 404), ("/purge", 405)] {
        let response = operator.request(Method::GET, target).send().await.unwrap();
        assert_eq!(response.status(), status);
        assert!(response.json::<Value>().await.unwrap()["message"].is_string());
    }
    let file = std::fs::metadata(format!("{}/token", scene.settings.get("data-dir"))).unwrap();
    assert_eq!(file.permissions().mode() & 0o777, 0o600);
    assert!(!scene.holdover.log().contains(&operator.token));
}

#[tokio::test]
async fn a_token_can_come_from_a_file() {
    let file = scratch_file(format!("\u{feff}{SECRET}\r\n"));
    let scene = Scene::with(|settings| settings.set("token-file", &file)).await;
    let operator = Operator::with_token(&scene.holdover, &scene.settings, SECRET).await;
    operator.run(&format!("stats --token-file {file}")).await.assert(0, &[]);
    operator.run("stats").await.assert(2, &["cannot read the token", "--token"]);
    operator.run("stats --token wrong").await.assert(1, &["token is wrong"]);
    let blank = scene.settings.clone().set("token", " ").set("data-dir", &scratch_path("data"));
    blank.run_to_exit().await.assert(1, &["--token", "no spaces"]);
}

#[tokio::test]
async fn counts_the_histogram_and_pages_agree_with_what_was_sent() {
    let (scene, operator) = scene().await;
    let start = (now_ms() + HOUR) / 60_000 * 60_000;
    let numbered = |number: i64| {
        let parity = if number % 2 == 0 { "even" } else { "odd" };
        message(number.to_string()).routing_key(parity).due_at(start + number * 2000)
    };
    scene.client.send_all((0..100).rev().map(numbered)).await;
    scene.holdover.wait_for(PENDING, 100).await;

    let stats = operator.get("/stats").await;
    assert_eq!((&stats["pending"], &stats["exchanges"][0]["exchange"]), (&json!(100), &json!(EXCHANGE)));
    assert_eq!(operator.get("/stats?vhost=other").await["pending"], 0);
    let histogram = operator.get(&format!("/histogram?from={}&bins=2", start + 60_000)).await;
    assert_eq!(json!([histogram["before"], histogram["counts"], histogram["after"]]), json!([30, [30, 30], 10]));

    let first = operator.get("/messages?limit=50").await;
    let second = operator.get(&format!("/messages?limit=50&after={}", first["next"].as_str().unwrap())).await;
    let listed = [&first, &second].map(|page| bodies(page["messages"].as_array().unwrap())).concat();
    assert_eq!(listed, (0..100).map(|number| number.to_string()).collect::<Vec<_>>());
    assert_eq!(second["next"], Value::Null);
    let span = format!("due_from={}&due_before={}", start + 2000, start + 10_000);
    assert_eq!(operator.bodies(&format!("/messages?routing_key=odd&{span}")).await, ["1", "3"]);
    assert_eq!(operator.call(Method::GET, "/messages?limit=1001", "").await.0, 400);
}

#[tokio::test]
async fn large_headers_shorten_a_page_and_lose_nothing() {
    let (scene, operator) = scene().await;
    let padding = text(&"x".repeat(100_000));
    scene.client.send_all((0..12).map(|_| message("").header("padding", padding.clone()).delay(HOUR))).await;
    scene.holdover.wait_for(PENDING, 12).await;
    assert!(operator.bodies("/messages").await.len() < 12);
    assert_eq!(operator.run("list --output json").await.json_lines().len(), 12);
}

#[tokio::test]
async fn a_message_with_a_binary_key_and_body_is_found_shown_and_cancelled() {
    let (scene, operator) = scene().await;
    let (key, body) = (AMQPValue::ByteArray(b"\xff\0"[..].into()), vec![0x80; 100_000]);
    let sent = message(body.clone()).header("x-delay-key", key).with(|properties| properties.with_priority(3));
    scene.client.send(sent.delay(HOUR)).await;

    let id = operator.get("/messages?key=%FF%00").await["messages"][0]["id"].as_str().unwrap().to_owned();
    let shown = operator.get(&format!("/messages/{id}")).await;
    assert_eq!(
        json!([shown["key"], shown["body_size"], shown["body_truncated"]]),
        json!([{"base64": "/wA="}, 100_000, true])
    );
    assert_eq!(json!([shown["properties"]["priority"], shown["properties"]["headers"]["x-delay"]]), json!([3, -HOUR]));
    assert_eq!(operator.run(&format!("show --id {id} --body")).await.stdout, body);

    assert_eq!(operator.post(&format!("/cancel?id={id}")).await["count"], 1);
    assert_eq!(operator.call(Method::GET, &format!("/messages/{id}"), "").await.0, 404);
}

#[tokio::test]
async fn a_cancel_right_behind_its_publish_finds_it_by_any_name() {
    let (mut scene, operator) = scene().await;
    let named = [
        ("key", message("").key("订单")),
        ("message_id", message("").with(|properties| properties.with_message_id("订单".into()))),
        ("correlation_id", message("").with(|properties| properties.with_correlation_id("订单".into()))),
    ];
    for (name, named) in named {
        scene.client.send(named.delay(HOUR)).await;
        assert_eq!(operator.post(&format!("/cancel?{name}=订单&dry_run=true")).await["count"], 1);
        assert_eq!(operator.post(&format!("/cancel?{name}=订单")).await["count"], 1);
        assert_eq!(operator.post(&format!("/cancel?{name}=订单")).await["count"], 0);
    }
    scene.holdover.kill().await;
    scene.start_again().await;
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn without_a_broker_a_cancel_gives_no_answer_and_a_purge_warns() {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.ports.amqp).await;
    let url = vhost.url_at(relay.port);
    let scene = Scene::in_vhost(vhost, |settings| settings.set("amqp-url", &url)).await;
    let operator = Operator::of(&scene.holdover, &scene.settings).await;
    scene.client.send(message("stored").delay(HOUR)).await;
    scene.holdover.wait_for(PENDING, 1).await;
    relay.cut();
    scene.holdover.wait_until_unready(&["topology"]).await;
    scene.client.send(message("queued").key("k").delay(HOUR)).await;

    let (status, problem) = operator.call(Method::POST, "/cancel?key=k", "").await;
    assert_eq!((status, &problem["error"]), (503, &json!("unsettled")), "{problem}");
    assert!(!operator.get("/stats").await["problems"].as_array().unwrap().is_empty());
    operator.run("purge --approve").await.assert(0, &["Purged 1 message", "warning", "not yet stored"]);

    relay.mend();
    scene.holdover.wait_until_ready().await;
    assert_eq!(operator.post("/cancel?key=k").await["count"], 1);
}

#[tokio::test]
async fn a_replay_does_not_overtake_a_cancel_in_the_ingress_queue() {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.ports.amqp).await;
    let url = vhost.url_at(relay.port);
    let with_dead_end =
        |settings: Settings| settings.set("redeclare-grace", "0s").and("delayed-exchange", "lost:topic");
    let mut scene = Scene::in_vhost(vhost, |settings| with_dead_end(settings).set("amqp-url", &url)).await;
    let operator = Operator::of(&scene.holdover, &scene.settings).await;
    let invalid = message("plain").header("x-delay", text("abc"));
    scene.client.send_all([message("cancelled").key("k").to(DEAD_END).delay(1), invalid]).await;
    scene.holdover.wait_for(PARKED, 2).await;
    relay.cut();
    scene.holdover.wait_until_unready(&["topology"]).await;
    scene.client.send(cancel("k").to(DEAD_END)).await;

    let (status, problem) = operator.call(Method::POST, "/parked/replay", "").await;
    assert_eq!((status, &problem["error"]), (503, &json!("unsettled")), "{problem}");
    operator.run("parked replay --reason invalid").await.assert(0, &["Replayed 1 message", "warning"]);

    relay.mend();
    scene.holdover.wait_until_ready().await;
    assert_eq!(operator.post("/parked/replay").await["count"], 0);
    scene.inbox.expect("plain").await;
}

#[tokio::test]
async fn a_request_that_could_change_more_than_was_meant_changes_nothing() {
    let (scene, operator) = scene().await;
    scene.client.send(message("kept").key("k").delay(HOUR)).await;
    for (target, body, words) in [
        ("/purge", "", "approve=true"),
        ("/release?exchange=orders", "", "approve=true"),
        ("/purge?approve=true&key=", "", "key: it is empty"),
        ("/purge?approve=true", r#"{"exchange": "other"}"#, "takes no body"),
        ("/cancel?exchange=orders", "", "needs a key"),
        ("/reschedule?key=k", "", "to: it is missing"),
        ("/reschedule?key=k&to=5000", "", "give a unit"),
        ("/reschedule?key=k&to=11years", "", "10 years"),
    ] {
        let (status, problem) = operator.call(Method::POST, target, body).await;
        assert!(status == 400 && problem["message"].as_str().unwrap().contains(words), "{target}: {problem}");
    }
    assert_eq!(operator.call(Method::POST, "/pause?exchange=orders&vhost=typo", "").await.0, 404);
    assert_eq!(operator.post("/pause?exchange=amq.default").await["exchange"], "amq.default");
    assert_eq!(operator.bodies("/messages?key=k&due_from=50m&due_before=2h").await, ["kept"]);
}

#[tokio::test]
async fn connections_past_the_limit_are_refused_and_silent_ones_are_closed() {
    let (_scene, operator) = scene().await;
    let mut silent = Vec::new();
    for _ in 0..300 {
        silent.push(TcpStream::connect(&operator.address).await.unwrap());
    }
    let read = async |socket: &mut TcpStream| {
        let mut answer = String::new();
        within("the connection to close", socket.read_to_string(&mut answer)).await.unwrap();
        answer
    };
    assert!(read(&mut silent[299]).await.starts_with("HTTP/1.1 503"));
    silent[0].write_all(b"GET /healthz HT").await.unwrap();
    assert!(!read(&mut silent[0]).await.contains("200"));
    eventually("a free connection", async || {
        let response = http_client().get(format!("{}/healthz", operator.url)).send().await;
        response.and_then(reqwest::Response::error_for_status).map_err(|error| error.to_string())
    })
    .await;
}
