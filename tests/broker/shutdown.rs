//! SIGTERM, and the start that follows it.

use rustix::process::Signal;

use crate::harness::*;

#[tokio::test]
async fn a_message_due_while_holdover_is_down_arrives_after_its_restart() {
    let mut scene = Scene::new().await;
    let sent = scene.client.send(message("held").delay(2000)).await;
    scene.holdover.wait_for(ACCEPTED, 1).await;

    scene.holdover.stop().await;
    wait_until(sent + 3000).await;
    scene.start_again().await;

    let arrival = scene.inbox.expect("held").await;
    arrival.assert_not_before(sent + 2000);
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn clean_restarts_under_load_lose_and_repeat_nothing() {
    let mut scene = Scene::new().await;
    let mut load = Load::start(scene.vhost.client().await);
    for _ in 0..3 {
        load.run_for_a_while().await;
        scene.holdover.stop().await;
        scene.start_again().await;
    }

    let ledger = load.finish().await;
    let arrivals = scene.drain().await;
    assert_eq!(ledger.check(&arrivals), 0, "repeats");
    let ids: std::collections::HashSet<_> = arrivals.iter().map(Arrival::id).collect();
    assert_eq!(ids.len(), arrivals.len(), "an id was used twice");
}

#[tokio::test]
async fn the_deadline_ends_a_shutdown_that_the_broker_holds_up() {
    let broker = Broker::exclusive().await;
    let vhost = Vhost::on(&broker).await;
    let mut scene = Scene::in_vhost(vhost, |settings| settings.set("shutdown-timeout", "1s")).await;
    let sent = scene.client.send(message("held").delay(2000)).await;
    scene.holdover.wait_for(ACCEPTED, 1).await;
    broker.freeze().await;
    wait_until(sent + 2500).await;

    let asked = now_ms();
    scene.holdover.signal(Signal::TERM);
    let exit = scene.holdover.wait_for_exit().await;
    assert!(exit.code.is_some());
    assert!(now_ms() - asked < 15_000, "the default deadline was used");

    broker.thaw().await;
    scene.start_again().await;
    scene.inbox.expect("held").await;
}

#[tokio::test]
async fn it_stops_cleanly_without_ever_having_reached_a_broker() {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.ports.amqp).await;
    relay.cut();
    for signal in [Signal::TERM, Signal::INT] {
        let mut holdover = Settings::new(&vhost.url_at(relay.port)).spawn();
        holdover.wait_until_unready(&[&relay.port.to_string()]).await;
        holdover.signal(signal);
        holdover.wait_for_exit().await.assert(0, &[]);
    }
}
