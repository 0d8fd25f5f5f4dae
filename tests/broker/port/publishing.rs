//! Held publishes: their confirms, their refusals, and that none is lost.

use holdover::amqp::method;
use lapin::Confirmation;

use super::bare::{self, Bare};
use super::*;

#[tokio::test]
async fn held_forwarded_returned_and_nacked_publishes_share_a_channel() {
    let PortScene { app, mut scene } = PortScene::new().await;
    app.declare_queue("full", table([("x-max-length", 0.into()), ("x-overflow", text("reject-publish"))])).await;
    let messages = (0..400).map(|number| match number % 4 {
        0 => later(number.to_string(), 50).mandatory(),
        1 => message(number.to_string()).to(DELAYED),
        2 => message(number.to_string()).to("").routing_key("nowhere").mandatory(),
        _ => message(number.to_string()).to("").routing_key("full"),
    });
    let mut returns = 0;
    for (number, outcome) in app.try_send_all(messages).await.into_iter().enumerate() {
        // lapin does not pair a return with its own confirm, so they are only counted.
        let (Confirmation::Ack(returned) | Confirmation::Nack(returned)) = outcome.as_ref().unwrap() else { panic!() };
        returns += usize::from(returned.is_some());
        assert_eq!(outcome.unwrap().is_nack(), number % 4 == 3, "publish {number}");
    }
    assert_eq!(returns, 100);
    let mut arrived: Vec<_> = scene.drain().await.iter().map(Arrival::number).collect();
    arrived.sort_unstable();
    assert_eq!(arrived, (0..400).filter(|number| number % 4 < 2).collect::<Vec<_>>());
}

#[tokio::test]
async fn closing_right_after_publishing_without_confirms_loses_nothing() {
    let mut port = PortScene::new().await;
    let channel = port.app.new_channel().await;
    for _ in 0..200 {
        fire(&channel, later("channel", HOUR)).await;
    }
    channel.close(200, "".into()).await.unwrap();
    let channel = port.app.new_channel().await;
    for _ in 0..200 {
        fire(&channel, later("connection", HOUR)).await;
    }
    port.app.disconnect().await;
    port.scene.holdover.kill().await;
    port.scene.start_again().await;
    assert_eq!(port.scene.holdover.metric(PENDING).await, 400.0);

    let mut abrupt = Bare::connect(&port.scene, 0).await;
    (0..200).for_each(|_| abrupt.publish(1, DELAYED, &bare::properties([bare::delay("1h")]), b"socket"));
    abrupt.0.shut_down().await.unwrap();
    port.scene.holdover.wait_for(PENDING, 600).await;
}

#[tokio::test]
async fn every_confirmed_message_survives_kill_9_under_load() {
    let mut scene = Scene::new().await;
    let (app, mut confirmed) = (Client::connect(&url(&scene, "guest:guest").await).await, Vec::new());
    let (progress, mut rounds) = tokio::sync::watch::channel(0);
    let load = async {
        for round in 0.. {
            let numbers = round * 100..(round + 1) * 100;
            let outcomes =
                app.try_send_all(numbers.clone().map(|n| message(n.to_string()).to(EXCHANGE).delay(500))).await;
            confirmed.extend(numbers.zip(&outcomes).filter(|(_, outcome)| outcome.is_ok()).map(|(number, _)| number));
            progress.send_replace(round);
            if outcomes.iter().any(Result::is_err) {
                break;
            }
        }
    };
    let kill = async {
        drop(rounds.wait_for(|round| *round >= 8).await);
        scene.holdover.kill().await;
    };
    tokio::join!(load, kill);

    scene.start_again().await;
    let arrived: std::collections::HashSet<_> = scene.drain().await.iter().map(Arrival::number).collect();
    assert!(confirmed.len() >= 900 && confirmed.iter().all(|number| arrived.contains(number)));
}

/// Imitates a transacted Spring AMQP channel, and the JMS client.
#[tokio::test]
async fn a_commit_makes_held_messages_durable_and_a_rollback_drops_them() {
    let PortScene { app, mut scene } = PortScene::new().await;
    let channel = app.new_channel().await;
    channel.tx_select().await.unwrap();
    fire(&channel, later("rolled back", 1)).await;
    channel.tx_rollback().await.unwrap();

    let failing = app.new_channel().await;
    failing.tx_select().await.unwrap();
    fire(&failing, later("never committed", 1)).await;
    fire(&failing, message("bad").to("missing")).await;
    failing.tx_commit().await.unwrap_err();

    let sent = now_ms();
    fire(&channel, message("committed").to(DELAYED).header("x-delay", 1500.into())).await;
    channel.tx_commit().await.unwrap();
    scene.holdover.kill().await;
    scene.start_again().await;
    let arrival = scene.inbox.expect("committed").await;
    arrival.assert_not_before(sent + 1500);
    assert_eq!(arrival.header("x-delay"), Some(&(-1500).into()));
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn what_cannot_be_held_closes_the_channel_with_its_cause() {
    let mut port = PortScene::new().await;
    let cases = [
        (later("", i64::MAX), &["x-delay", "9223372036854775807", "10 years"][..]),
        (message("").to(DELAYED).header("x-delay", text("abc")), &["x-delay", "abc"]),
        (message("").to(DELAYED).header("x-delay", f64::NAN.into()), &["x-delay", "NaN"]),
        (later("", 1).key("k").header("x-delay-action", text("undo")), &["undo"]),
        (later("", 1).with(|all| all.with_reply_to("amq.rabbitmq.reply-to".into())), &["direct reply-to"]),
        (later("", 1).with(|all| all.with_expiration("soon".into())), &["invalid expiration"]),
        (later("", 1).header("CC", text("not a list")), &["CC"]),
    ];
    for (message, words) in cases {
        let client = port.connect("guest:guest").await;
        client.send(later("good", 1)).await;
        assert_publish_refused(client, message, 406, words).await;
        port.scene.inbox.expect("good").await;
    }
    port.scene.assert_nothing_more_arrives().await;
    assert_eq!(port.scene.holdover.metric(PARKED).await, 0.0);
}

#[tokio::test]
async fn what_is_no_delay_is_forwarded_untouched() {
    let PortScene { app, mut scene } = PortScene::new().await;
    for delay in [(-32000i16).into(), 0.into(), text("-1"), true.into()] {
        app.send(message("now").to(DELAYED).header("x-delay", delay.clone())).await;
        let arrival = scene.inbox.expect("now").await;
        assert_eq!((arrival.header("x-delay"), arrival.header_names().len()), (Some(&delay), 1));
    }
}

#[tokio::test]
async fn empty_and_16_mib_bodies_come_out_whole() {
    let PortScene { app, mut scene } = PortScene::new().await;
    for size in [0, 16 << 20] {
        let body: Vec<u8> = (0..size).map(|at: u32| (at % 251) as u8).collect();
        app.send(later(body.clone(), 1)).await;
        assert!(scene.inbox.next().await.body == body);
    }
}

#[tokio::test]
async fn a_store_with_no_room_blocks_publishers_as_an_alarm_does() {
    let scene = Scene::with(|settings| settings.set("min-free-disk", "1000PiB")).await;
    let mut client = Bare::connect(&scene, 0).await;
    client.publish(1, EXCHANGE, &bare::properties([bare::delay("1")]), b"held");
    let blocked = client.expect(method::CONNECTION_BLOCKED).await;
    assert!(blocked.arguments().name().unwrap().contains("low on disk"));

    // The held message stays unconfirmed, or its confirm would come first.
    client.publish(2, EXCHANGE, &[0, 0], b"forwarded");
    assert_eq!(client.expect(method::ACK).await.channel, 2);
}

#[tokio::test]
async fn sigterm_confirms_what_was_taken_and_says_why_it_closes() {
    let mut port = PortScene::new().await;
    let mut client = Bare::connect(&port.scene, 0).await;
    client.publish(1, DELAYED, &bare::properties([bare::delay("1h")]), b"held");
    client.expect(method::ACK).await;
    let closed = client.expect_close(method::CONNECTION_CLOSE, 320, "shutting down");
    tokio::join!(port.scene.holdover.stop(), closed);
}

#[tokio::test]
async fn a_channel_that_the_broker_closes_under_a_delayed_publish_takes_no_other_with_it() {
    let scene = Scene::new().await;
    let mut client = Bare::connect(&scene, 0).await;
    client.publish(1, "missing", &[0, 0], b"bad");
    client.publish(1, EXCHANGE, &bare::properties([bare::delay("1h")]), b"body");
    client.expect_close(method::CHANNEL_CLOSE, 404, "missing").await;
    client.0.outbox.bare_method(1, method::CHANNEL_CLOSE_OK);
    client.publish(2, EXCHANGE, &[0, 0], b"good");
    client.expect(method::ACK).await;
}

#[tokio::test]
async fn a_publish_that_could_not_be_stored_is_never_acked() {
    let port = PortScene::new().await;
    let keyed = |number: usize| later("", HOUR).key(&number.to_string());
    port.app.send(keyed(0)).await;
    port.scene.vhost.permit(&port.scene.vhost.user, [".*", "^later$", ".*"]).await;
    // A busy channel keeps its permissions, so the exchange has to go too.
    let relay = port.scene.client.channel.exchange_delete("holdover.relay".into(), Default::default());
    relay.await.unwrap();
    let outcomes = port.app.try_send_all((1..2000).map(keyed)).await;
    assert!(!outcomes.iter().any(|outcome| matches!(outcome, Ok(Confirmation::Ack(_)))));
}
