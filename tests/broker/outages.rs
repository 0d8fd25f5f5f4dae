//! A broker that is absent, unreachable, frozen or under an alarm.

use std::net::Ipv4Addr;

use crate::harness::*;

#[tokio::test]
async fn a_message_due_while_the_broker_is_down_arrives_after_its_restart() {
    let broker = Broker::exclusive().await;
    let mut scene = Scene::on(&broker).await;
    // Without a consumer, the message is still there to see whenever it is released.
    scene.client.disconnect().await;
    let publisher = scene.vhost.client().await;
    let sent = publisher.send(message("held").delay(2000)).await;
    scene.holdover.wait_for(ACCEPTED, 1).await;

    broker.stop().await;
    scene.holdover.wait_for(CONNECTED, 0).await;
    wait_until(sent + 2000).await;
    broker.start().await;

    scene.reconnect().await;
    let arrival = scene.inbox.expect("held").await;
    arrival.assert_not_before(sent + 2000);
    scene.holdover.wait_until_ready().await;
    scene.holdover.wait_for(PENDING, 0).await;
    assert_eq!(scene.holdover.metric(PARKED).await, 0.0);
}

#[tokio::test]
async fn started_before_the_broker_it_is_alive_but_unready_until_the_broker_comes() {
    let broker = Broker::exclusive().await;
    let vhost = Vhost::on(&broker).await;
    broker.stop().await;

    let settings = Settings::new(&vhost.url()).set("delayed-exchange", "orders:topic");
    let holdover = settings.spawn();
    let port = vhost.ports.amqp.to_string();
    holdover.wait_until_unready(&[&port, "refused"]).await;
    assert_eq!(holdover.get("/healthz").await.0, 200);
    assert_eq!(holdover.metric(CONNECTED).await, 0.0);

    broker.start().await;
    holdover.wait_until_ready().await;
    let client = vhost.client().await;
    let mut inbox = client.subscribe(QUEUE, EXCHANGE, "#").await;
    let sent = client.send(message("first").delay(200)).await;
    inbox.expect("first").await.assert_on_time(sent + 200);
}

#[tokio::test]
async fn missed_heartbeats_reveal_a_frozen_broker() {
    let broker = Broker::exclusive().await;
    let vhost = Vhost::on(&broker).await;
    let url = format!("{}?heartbeat=2", vhost.url());
    let mut scene = Scene::in_vhost(vhost, |settings| settings.set("amqp-url", &url)).await;
    scene.client.send(message("held").delay(2000)).await;
    scene.holdover.wait_for(ACCEPTED, 1).await;

    broker.freeze().await;
    scene.holdover.wait_for(CONNECTED, 0).await;
    scene.holdover.wait_until_unready(&[]).await;
    assert_eq!(scene.holdover.get("/healthz").await.0, 200);

    broker.thaw().await;
    scene.holdover.wait_until_ready().await;
    let arrivals = scene.drain().await;
    assert!(arrivals.iter().any(|arrival| arrival.text() == "held"));
}

#[tokio::test]
async fn heartbeats_keep_an_idle_connection_open() {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.ports.amqp).await;
    let url = format!("{}?heartbeat=2", vhost.url_at(relay.port));
    let mut scene = Scene::in_vhost(vhost, |settings| settings.set("amqp-url", &url)).await;
    scene.assert_delays_work().await;
    let connections = relay.connections();

    // Longer than the broker waits for a silent peer.
    let sent = scene.client.send(message("idle").delay(7000)).await;
    scene.inbox.expect("idle").await.assert_on_time(sent + 7000);
    assert_eq!(relay.connections(), connections);
}

#[tokio::test]
async fn under_a_memory_alarm_intake_goes_on_and_release_waits() {
    let broker = Broker::exclusive().await;
    let mut scene = Scene::on(&broker).await;
    scene.holdover.stop().await;
    // More than any prefetch window, so that they all get in only if acks get through.
    let messages = (0..5000).map(|number| message(number.to_string()).delay(1));
    scene.client.send_all(messages).await;

    broker.ctl(&["set_vm_memory_high_watermark", "0"]).await;
    scene.holdover = scene.settings.spawn();
    scene.holdover.wait_for(PENDING, 5000).await;
    scene.holdover.wait_for_at_least(OVERDUE, 1).await;
    assert_eq!(scene.holdover.metric(RELEASED).await, 0.0);

    broker.ctl(&["set_vm_memory_high_watermark", "0.6"]).await;
    let arrivals = scene.drain().await;
    assert!(arrivals.iter().map(Arrival::number).eq(0..5000));
}

#[tokio::test]
async fn of_several_urls_whichever_answers_is_used() {
    let vhost = Vhost::new().await;
    let first = Relay::to(vhost.ports.amqp).await;
    let second = Relay::to(vhost.ports.amqp).await;
    let urls = [&first, &second].map(|relay| vhost.url_at(relay.port));
    first.cut();
    let both = |settings: Settings| settings.set("amqp-url", &urls[0]).and("amqp-url", &urls[1]);
    let mut scene = Scene::in_vhost(vhost, both).await;
    let sent = scene.client.send(message("held").delay(1500)).await;
    scene.holdover.wait_for(ACCEPTED, 1).await;

    first.mend();
    second.cut();
    let arrival = scene.inbox.expect("held").await;
    arrival.assert_not_before(sent + 1500);
    scene.drain().await;
    assert!(first.connections() > 0);
}

#[tokio::test]
async fn a_node_that_accepts_and_says_nothing_is_passed_over() {
    let vhost = Vhost::new().await;
    let silent = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let urls = [vhost.url_at(silent.local_addr().unwrap().port()), vhost.url()];
    let both = |settings: Settings| settings.set("amqp-url", &urls[0]).and("amqp-url", &urls[1]);

    Scene::in_vhost(vhost, both).await.assert_delays_work().await;
}

#[tokio::test]
async fn connections_cut_under_load_lose_nothing() {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.ports.amqp).await;
    let url = vhost.url_at(relay.port);
    let mut scene = Scene::in_vhost(vhost, |settings| settings.set("amqp-url", &url)).await;

    let mut load = Load::start(scene.vhost.client().await);
    for _ in 0..2 {
        load.run_for_a_while().await;
        relay.cut();
        scene.holdover.wait_for(CONNECTED, 0).await;
        relay.mend();
        scene.holdover.wait_until_ready().await;
    }
    load.finish().await.check(&scene.drain().await);
}
