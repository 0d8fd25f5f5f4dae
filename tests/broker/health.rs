//! `/healthz`, `/readyz`, `/metrics` and the log.

use crate::harness::*;

#[tokio::test]
async fn readiness_follows_the_broker_and_liveness_does_not() {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.ports.amqp).await;
    let holdover = Settings::new(&vhost.url_at(relay.port)).start().await;
    assert_eq!(holdover.get("/healthz").await.0, 200);
    assert_eq!(holdover.metric(CONNECTED).await, 1.0);

    relay.cut();
    holdover.wait_until_unready(&[&relay.port.to_string()]).await;
    holdover.wait_for(CONNECTED, 0).await;
    assert_eq!(holdover.get("/healthz").await.0, 200);

    relay.mend();
    holdover.wait_until_ready().await;
    holdover.wait_for(CONNECTED, 1).await;
}

#[tokio::test]
async fn every_accepted_message_is_counted_under_its_vhost_and_exchange() {
    let scene = Scene::with(|settings| settings.and("delayed-exchange", "订单:fanout")).await;
    let far = message([0; 1000]).delay(HOUR);
    let messages = [
        vec![far.clone(); 3],
        vec![message("soon").delay(100); 2],
        vec![message("bad").header("x-delay", text("abc"))],
        vec![far.to("holdover.to.订单"); 4],
    ];
    scene.client.send_all(messages.concat()).await;
    scene.holdover.wait_for(ACCEPTED, 10).await;
    scene.holdover.wait_for(RELEASED, 2).await;
    scene.holdover.wait_for(PENDING, 7).await;

    let metrics = scene.holdover.metrics().await;
    let of = |name, exchange| metrics.sum_where(name, &[("vhost", &scene.vhost.name), ("exchange", exchange)]);
    let counts = |exchange| [ACCEPTED, PENDING, RELEASED, PARKED].map(|name| of(name, exchange));
    assert_eq!(counts(EXCHANGE), [6.0, 3.0, 2.0, 1.0]);
    assert_eq!(counts("订单"), [4.0, 4.0, 0.0, 0.0]);
    let bytes = of("holdover_pending_bytes", EXCHANGE);
    assert!((3000.0..4000.0).contains(&bytes), "{bytes}");
    assert_eq!(metrics.sum("holdover_release_lateness_seconds_count"), 2.0);
    scene.holdover.wait_for(OVERDUE, 0).await;
}

#[tokio::test]
async fn lateness_shows_while_a_message_is_overdue_and_after_its_release() {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.ports.amqp).await;
    let url = vhost.url_at(relay.port);
    let mut scene = Scene::in_vhost(vhost, |settings| settings.set("amqp-url", &url)).await;
    scene.client.send(message("late").delay(2000)).await;
    scene.holdover.wait_for(ACCEPTED, 1).await;

    relay.cut();
    scene.holdover.wait_for_at_least(OVERDUE, 1).await;
    relay.mend();
    scene.inbox.expect("late").await;
    scene.holdover.wait_for(OVERDUE, 0).await;
    let lateness = "holdover_release_lateness_seconds_sum";
    scene.holdover.wait_for_at_least(lateness, 1).await;
}

#[tokio::test]
async fn the_documented_metrics_exist_before_any_message() {
    let scene = Scene::new().await;
    let metrics = scene.holdover.metrics().await;
    let gauges = [PENDING, "holdover_pending_bytes", PARKED, OVERDUE, CONNECTED, STORE_BLOCKED];
    let counters = [ACCEPTED, RELEASED, DROPPED, RETRIES];
    let kinds = (gauges.map(|name| (name, "gauge")).into_iter())
        .chain(counters.map(|name| (name, "counter")))
        .chain([("holdover_release_lateness_seconds", "histogram")]);
    for (name, kind) in kinds {
        let line = format!("# TYPE {name} {kind}\n");
        assert!(metrics.text().contains(&line), "no {line}");
    }
}

#[tokio::test]
async fn every_line_of_a_json_log_is_an_object_and_no_line_has_a_body() {
    let mut scene = Scene::with(|settings| settings.set("log-level", "debug")).await;
    let bad = message("private words").header("x-delay", text("a\n\"b"));
    scene.client.send(bad).await;
    scene.assert_delays_work().await;
    scene.holdover.stop().await;

    let log = scene.holdover.log();
    assert!(!log.contains("private words"));
    for line in log.lines() {
        let entry: serde_json::Value = serde_json::from_str(line).expect(line);
        let complete = ["timestamp", "level", "message"].map(|field| entry[field].is_string());
        assert_eq!(complete, [true; 3], "{line}");
    }
}

#[tokio::test]
async fn the_default_log_is_plain_text_without_colour_codes_in_a_pipe() {
    let vhost = Vhost::new().await;
    let holdover = Settings::new(&vhost.url()).without("log-format").spawn();
    let line = holdover.wait_for_log(&["listening", "127.0.0.1"]).await;
    assert!(!line.starts_with('{') && !line.contains('\x1b'), "{line:?}");
}
