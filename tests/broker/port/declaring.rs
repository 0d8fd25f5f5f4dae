//! Declaring `x-delayed-message`, in each way that frameworks do.

use holdover::topology::declare::{self, Front};
use lapin::options::{ExchangeDeclareOptions, ExchangeDeleteOptions};

use super::*;

#[tokio::test]
async fn a_plugin_client_gets_its_delays_in_due_order() {
    let PortScene { app, scene } = PortScene::new().await;
    let mut inbox = app.subscribe("own", DELAYED, "#").await;
    let sent = app.send_all([1500, 500, 1000].map(|delay| later(delay.to_string(), delay))).await;
    for delay in [500, 1000, 1500] {
        let arrival = inbox.expect(&delay.to_string()).await;
        arrival.assert_on_time(sent + delay);
        assert_eq!(arrival.exchange, DELAYED);
        assert_eq!(arrival.header("x-delay"), Some(&(-delay).into()));
        assert_eq!(arrival.header_names(), ["x-delay", "x-holdover-id"]);
    }
    assert_eq!(scene.vhost.describe("exchanges", DELAYED).await["type"], "topic");
}

#[tokio::test]
async fn a_missing_or_self_naming_type_is_refused_unless_the_exchange_is_delayed_already() {
    let port = PortScene::new().await;
    for arguments in [table([]), table([("x-delayed-type", text("x-delayed-message"))])] {
        let outcome = declare_with(&port.app.new_channel().await, "new", arguments.clone()).await;
        assert_refused(outcome, 406, &["x-delayed-type"]);
        declare_with(&port.app.channel, DELAYED, arguments).await.unwrap();
    }
    assert_refused(declare_delayed(&port.app.new_channel().await, DELAYED, "fanout").await, 406, &["inequivalent"]);
    assert_refused(declare_delayed(&port.app.new_channel().await, &"x".repeat(244), "direct").await, 406, &["243"]);
}

#[tokio::test]
async fn a_plain_exchange_becomes_delayed_at_once_and_stops_being_so_when_deleted() {
    for name in ["plain", "订单"] {
        let PortScene { app, mut scene } = PortScene::new().await;
        let publisher = Client::connect(&url(&scene, "guest:guest").await).await;
        for _ in 0..2 {
            app.declare_exchange(name).await;
            app.bind(QUEUE, name, "#").await;
            publisher.send(message("at once").to(name).delay(HOUR)).await;
            assert_eq!(scene.inbox.expect("at once").await.header("x-delay"), Some(&HOUR.into()));

            declare_delayed(&app.channel, name, "topic").await.unwrap();
            let sent = publisher.send(message("held").to(name).delay(300)).await;
            scene.inbox.expect("held").await.assert_on_time(sent + 300);
            app.delete_exchange(name).await;
        }
        assert_eq!(scene.holdover.metric("holdover_proxy_undelayed_total").await, 2.0);
    }
}

#[tokio::test]
async fn a_vhost_that_no_setting_names_is_served_also_after_a_restart() {
    let (mut scene, other) = (Scene::new().await, Vhost::new().await);
    other.permit(&scene.vhost.user, [".*"; 3]).await;
    let address = scene.holdover.address("amqp").await;
    let app = Client::connect(&format!("amqp://guest:guest@{address}/{}", other.name)).await;
    declare_delayed(&app.channel, DELAYED, "fanout").await.unwrap();
    let consumer = other.client().await;
    let mut inbox = consumer.subscribe(QUEUE, DELAYED, "").await;
    let sent = app.send_all([later("plain", 1500), later("keyed", 1600).header("x-delay-key", text("k"))]).await;

    scene.holdover.kill().await;
    scene.start_again().await;
    inbox.expect("plain").await.assert_not_before(sent + 1500);
    inbox.expect("keyed").await.assert_not_before(sent + 1600);
}

/// Imitates what MassTransit puts on the wire.
#[tokio::test]
async fn a_temporary_delay_exchange_bound_to_its_target_routes_by_cc_and_bcc_with_no_return() {
    let PortScene { app, scene } = PortScene::new().await;
    let temporary = ExchangeDeclareOptions { auto_delete: true, ..Default::default() };
    let (kind, arguments) =
        (ExchangeKind::Custom("x-delayed-message".into()), table([("x-delayed-type", text("fanout"))]));
    app.channel.exchange_declare("Shop:Order_delay".into(), kind, temporary, arguments).await.unwrap();
    app.declare_exchange("Shop:Order").await;
    let (target, source) = ("Shop:Order".into(), "Shop:Order_delay".into());
    app.channel.exchange_bind(target, source, "".into(), Default::default(), table([])).await.unwrap();
    let mut inboxes = [app.subscribe("a", "Shop:Order", "copy").await, app.subscribe("b", "Shop:Order", "blind").await];

    let keys = |key| lapin::types::AMQPValue::FieldArray(vec![text(key)].into());
    let order = message("order")
        .to("Shop:Order_delay")
        .delay(300)
        .mandatory()
        .header("CC", keys("copy"))
        .header("BCC", keys("blind"));
    let sent = app.send(order.with(|properties| properties.with_priority(5).with_expiration("60000".into()))).await;
    for inbox in &mut inboxes {
        let arrival = inbox.expect("order").await;
        arrival.assert_on_time(sent + 300);
        assert_eq!(arrival.header_names(), ["CC", "x-delay", "x-holdover-id"]);
        assert_eq!(arrival.properties.priority(), &Some(5));
    }
    assert_eq!(scene.holdover.metric(PARKED).await, 0.0);
}

#[tokio::test]
async fn asking_about_a_name_that_is_not_ascii_does_not_take_a_connection_each_time() {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.ports.amqp).await;
    let url = vhost.url_at(relay.port);
    let PortScene { app, scene: _scene } =
        PortScene::from(Scene::in_vhost(vhost, |settings| settings.set("amqp-url", &url)).await).await;
    declare_delayed(&app.channel, "订单", "topic").await.unwrap();
    let connections = relay.connections();
    for _ in 0..20 {
        declare_delayed(&app.channel, "订单", "topic").await.unwrap();
    }
    // RabbitMQ 3 has dropped the one on which the name was first found missing.
    assert!(relay.connections() <= connections + 2, "{connections} became {}", relay.connections());
}

#[tokio::test]
async fn a_repeated_declare_brings_back_what_was_deleted_meanwhile() {
    let PortScene { app, mut scene } = PortScene::new().await;
    let (direct, port) = (&scene.client.channel, &app.channel);
    let deletions = [(direct, DELAYED, false), (direct, "holdover.to.later", false), (port, DELAYED, false)];
    for (channel, name, nowait) in deletions.into_iter().chain([(port, DELAYED, true); 5]) {
        for _ in 0..3 {
            declare_delayed(port, DELAYED, "topic").await.unwrap();
        }
        channel.exchange_delete(name.into(), ExchangeDeleteOptions { nowait, if_unused: false }).await.unwrap();
        declare_delayed(port, DELAYED, "topic").await.unwrap();
        app.bind(QUEUE, DELAYED, "#").await;
        let sent = app.send(later(name, 200)).await;
        scene.inbox.expect(name).await.assert_not_before(sent + 200);
    }
}

#[tokio::test]
async fn a_repeated_declare_brings_back_an_exchange_whose_front_alone_was_put_back() {
    let PortScene { app, scene } = PortScene::new().await;
    let control = scene.vhost.control().await;
    for _ in 0..20 {
        for _ in 0..3 {
            declare_delayed(&app.channel, DELAYED, "topic").await.unwrap();
        }
        scene.client.delete_exchange(DELAYED).await;
        declare::front(&control, "holdover.to.later", Front::Open).await.unwrap();
        declare_delayed(&app.channel, DELAYED, "topic").await.unwrap();
        assert!(control.exchange_exists(DELAYED).await.unwrap());
    }
}

#[tokio::test]
async fn a_repeated_declare_is_not_passed_on_while_the_brokers_agreement_lasts() {
    let port = PortScene::new().await;
    let vhost = &port.scene.vhost;
    let declare = async || declare_delayed(&port.app.new_channel().await, DELAYED, "topic").await;
    // A slow machine may need several tries to get this far while the agreement lasts.
    wait::eventually("a declare that the broker would have refused", async || {
        vhost.permit("guest", [".*"; 3]).await;
        declare().await.unwrap();
        vhost.permit("guest", ["^$", ".*", ".*"]).await;
        declare().await.map_err(|error| error.to_string())
    })
    .await;
    let refusal = wait::eventually("a refusal", async || declare().await.err().ok_or("agreed".into())).await;
    assert_refused(Err::<(), _>(refusal), 403, &[DELAYED]);
}
