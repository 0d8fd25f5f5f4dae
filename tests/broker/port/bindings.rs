//! Bindings into a delayed exchange.

use holdover::topology::inlet::{Beacon, Inlet};

use super::*;

async fn bind(app: &Client, destination: &str, source: &str) {
    app.channel
        .exchange_bind(destination.into(), source.into(), "#".into(), Default::default(), table([]))
        .await
        .unwrap();
}

#[tokio::test]
async fn what_flows_through_such_a_binding_is_delayed_until_it_is_unbound() {
    let PortScene { app, mut scene } = PortScene::new().await;
    app.declare_exchange("source").await;
    bind(&app, DELAYED, "source").await;
    let sent = scene.client.send(message("delayed").to("source").delay(400)).await;
    scene.inbox.expect("delayed").await.assert_on_time(sent + 400);

    scene.holdover.stop().await;
    let short_lived =
        message("expired").to("source").delay(1).with(|properties| properties.with_expiration("300".into()));
    wait_until(scene.client.send(short_lived).await + 400).await;
    scene.start_again().await;
    assert_eq!(scene.inbox.expect("expired").await.header_names(), ["x-delay", "x-holdover-id"]);

    let app = Client::connect(&url(&scene, "guest:guest").await).await;
    app.channel
        .exchange_unbind(DELAYED.into(), "source".into(), "#".into(), Default::default(), table([]))
        .await
        .unwrap();
    let outcome = app.try_send_all([message("unbound").to("source").mandatory()]).await.remove(0);
    assert!(matches!(outcome, Ok(lapin::Confirmation::Ack(Some(_)))), "{outcome:?}");
}

#[tokio::test]
async fn a_cycle_of_delayed_exchanges_passes_each_once() {
    let PortScene { app, mut scene } = PortScene::new().await;
    declare_delayed(&app.channel, "other", "topic").await.unwrap();
    let mut other = app.subscribe("other", "other", "#").await;
    bind(&app, DELAYED, "other").await;
    bind(&app, "other", DELAYED).await;

    for body in ["first", "second", "third"] {
        app.send(later(body, 100)).await;
        scene.inbox.expect(body).await;
        other.expect(body).await;
    }
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn a_cancel_that_waits_behind_a_binding_wins_over_an_overdue_message() {
    let PortScene { app, mut scene } = PortScene::new().await;
    app.declare_exchange("source").await;
    bind(&app, DELAYED, "source").await;
    let (due, keyed) = (now_ms() + 4000, |key| message(key).to("source").header("x-delay-key", text(key)));
    scene.client.send_all(["paid", "unpaid"].map(|key| keyed(key).due_at(due))).await;
    scene.holdover.wait_for(PENDING, 2).await;
    scene.holdover.stop().await;

    let cancel = |key| keyed(key).header("x-delay-action", text("cancel"));
    scene.client.send_all((0..2500).map(|_| cancel("other")).chain([cancel("paid")])).await;
    wait_until(due).await;
    scene.start_again().await;
    scene.inbox.expect("unpaid").await;
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn a_binding_made_through_one_sidecar_is_served_by_the_one_that_owns_the_keys() {
    let mut scene = Scene::new().await;
    scene.client.send(message("owned").delay(1).header("x-delay-key", text("k"))).await;
    scene.inbox.expect("owned").await;
    let other = scene.settings.clone().set("data-dir", &scratch_path("data")).set("instance", "other").start().await;
    let app =
        Client::connect(&format!("amqp://guest:guest@{}/{}", other.address("amqp").await, scene.vhost.name)).await;
    app.declare_exchange("source").await;
    bind(&app, EXCHANGE, "source").await;
    scene.client.send(message("bound").to("source").delay(1)).await;
    scene.inbox.expect("bound").await;
}

#[tokio::test]
async fn a_binding_is_served_by_a_sidecar_that_was_never_told_of_it() {
    let PortScene { app, mut scene } = PortScene::new().await;
    app.declare_exchange("source").await;
    bind(&app, DELAYED, "source").await;
    scene.holdover.stop().await;
    let sent = scene.client.send(message("bound").to("source").delay(300)).await;

    scene.settings = scene.settings.set("data-dir", &scratch_path("data"));
    scene.start_again().await;
    scene.inbox.expect("bound").await.assert_not_before(sent + 300);
    assert_eq!(scene.holdover.metric(PARKED).await, 0.0);
}

#[tokio::test]
async fn a_keyed_release_waits_for_an_inlet_that_has_not_answered_a_roll_call() {
    let PortScene { app, mut scene } = PortScene::new().await;
    app.declare_exchange("source").await;
    bind(&app, EXCHANGE, "source").await;
    scene.holdover.stop().await;
    Beacon::of(EXCHANGE).delete(&scene.vhost.control().await).await.unwrap();

    let keyed = |key| message(key).header("x-delay-key", text(key));
    scene.client.send_all(["paid", "unpaid"].map(|key| keyed(key).delay(1))).await;
    scene.client.send(keyed("paid").to("source").header("x-delay-action", text("cancel"))).await;
    scene.settings = scene.settings.set("data-dir", &scratch_path("data"));
    scene.start_again().await;
    scene.inbox.expect("unpaid").await;
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn a_bystander_hears_of_an_inlet_while_the_owner_is_absent_and_forgets_it_when_it_goes() {
    let PortScene { app, mut scene } = PortScene::new().await;
    let keyed = || later("keyed", HOUR).header("x-delay-key", text("k"));
    app.send(keyed()).await;
    scene.holdover.wait_for(PENDING, 1).await;
    let other = scene.settings.clone().set("data-dir", &scratch_path("data")).set("instance", "other").start().await;
    let app =
        Client::connect(&format!("amqp://guest:guest@{}/{}", other.address("amqp").await, scene.vhost.name)).await;
    // It has looked for the inlet, and found none.
    app.send(keyed()).await;
    scene.holdover.stop().await;

    let (control, inlet) = (scene.vhost.control().await, Inlet::of(DELAYED));
    inlet.declare(&control).await.unwrap();
    Beacon::of(DELAYED).declare(&control).await.unwrap();
    wait::eventually("a keyed publish to wait behind the inlet", async || {
        fire(&app.channel, keyed()).await;
        if inlet.is_empty(&control).await.unwrap() { Err("no marker is in it".into()) } else { Ok(()) }
    })
    .await;

    Beacon::of(DELAYED).delete(&control).await.unwrap();
    inlet.delete(&control).await.unwrap();
    app.send(keyed()).await;
}

#[tokio::test]
async fn an_inlet_goes_with_its_exchange() {
    let PortScene { app, scene } = PortScene::new().await;
    app.declare_exchange("source").await;
    bind(&app, DELAYED, "source").await;
    let (control, queues) =
        (scene.vhost.control().await, ["in", "ex", "id"].map(|kind| format!("holdover.{kind}.later")));
    for queue in &queues {
        scene.client.wait_for_queue(queue, |_| true).await;
    }
    app.delete_exchange(DELAYED).await;
    for queue in &queues {
        let is_gone = async || control.queue(queue).await.unwrap().map_or(Ok(()), |_| Err("it is there".into()));
        wait::eventually(&format!("{queue} to go"), is_gone).await;
    }
}

#[tokio::test]
async fn a_roll_call_has_a_route_even_with_no_inlet() {
    let scene = Scene::new().await;
    scene.client.send_once_routable(message("").to("holdover.inlets")).await;
}
