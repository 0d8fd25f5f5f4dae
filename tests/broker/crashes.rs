//! `kill -9` of either process.

use crate::harness::*;

#[tokio::test]
async fn killing_holdover_under_load_loses_nothing() {
    let mut scene = Scene::new().await;
    let mut load = Load::start(scene.vhost.client().await);
    for _ in 0..4 {
        load.run_for_a_while().await;
        scene.holdover.kill().await;
        scene.start_again().await;
    }

    load.finish().await.check(&scene.drain().await);
    assert_eq!(scene.holdover.metric(PARKED).await, 0.0);
}

#[tokio::test]
async fn killing_the_broker_under_load_loses_nothing() {
    let broker = Broker::exclusive().await;
    let mut scene = Scene::on(&broker).await;
    // Unconsumed and a quorum queue, so that whatever the broker confirmed survives the kill.
    scene.client.delete_queue(QUEUE).await;
    scene.client.declare_quorum_queue(QUEUE).await;
    scene.client.bind(QUEUE, EXCHANGE, "#").await;
    // The broker saves its directory of quorum queues lazily, and a kill would make it forget the newest.
    broker.ctl(&["eval", "[dets:sync(Table) || Table <- dets:all()]."]).await;

    let mut load = Load::start(scene.vhost.client().await);
    scene.holdover.wait_for_at_least(RELEASED, 1).await;
    load.run_for_a_while().await;
    broker.kill().await;
    let ledger = load.finish().await;
    scene.holdover.wait_for(CONNECTED, 0).await;
    broker.start().await;

    scene.holdover.wait_until_ready().await;
    scene.reconnect().await;
    ledger.check(&scene.drain().await);
    assert_eq!(scene.holdover.metric(PARKED).await, 0.0);
}

#[tokio::test]
async fn counts_are_right_after_a_kill() {
    let mut scene = Scene::new().await;
    let bad = message("bad").header("x-delay", text("abc"));
    let mut messages = vec![message("far").delay(HOUR); 100];
    messages.push(bad);
    scene.client.send_all(messages).await;
    scene.holdover.wait_for(PENDING, 100).await;
    scene.holdover.wait_for(PARKED, 1).await;
    let bytes = scene.holdover.metric("holdover_pending_bytes").await;
    // A clean stop sends every ack, so the kill below cannot cause a second intake.
    scene.holdover.stop().await;
    scene.start_again().await;

    scene.holdover.kill().await;
    scene.start_again().await;
    let metrics = scene.holdover.metrics().await;
    assert_eq!(metrics.sum(PENDING), 100.0);
    assert_eq!(metrics.sum(PARKED), 1.0);
    assert_eq!(metrics.sum("holdover_pending_bytes"), bytes);
}
