//! Bindings into a delayed exchange.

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
