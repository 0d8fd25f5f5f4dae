//! Replacing, keeping and cancelling by key, through a front and through the port, with faults in between.

use crate::harness::*;
use crate::port;

const CANCELLED: &str = "holdover_cancelled_total";

#[derive(Clone, Copy, Debug)]
enum Way {
    Front,
    Port,
}

const WAYS: [Way; 2] = [Way::Front, Way::Port];

async fn send(scene: &Scene, way: Way, messages: impl IntoIterator<Item = Message>) -> i64 {
    match way {
        Way::Front => scene.client.send_all(messages).await,
        Way::Port => {
            let app = Client::connect(&port::url(scene, "guest:guest").await).await;
            app.send_all(messages.into_iter().map(|message| message.to(EXCHANGE))).await
        }
    }
}

#[tokio::test]
async fn a_key_scheduled_again_is_delivered_once_at_its_new_time() {
    let mut scene = Scene::new().await;
    for way in WAYS {
        let messages = [
            message("old").key("a").delay(HOUR),
            message("old").key("b").delay(2000),
            message("earlier").key("a").delay(100),
            message("later").key("b").delay(2200),
        ];
        let sent = send(&scene, way, messages).await;
        scene.inbox.expect("earlier").await.assert_on_time(sent + 100);
        scene.inbox.expect("later").await.assert_on_time(sent + 2200);
    }
    scene.assert_nothing_more_arrives().await;
    scene.holdover.wait_for(CANCELLED, 4).await;
}

#[tokio::test]
async fn of_100_with_one_key_replace_delivers_the_last_and_keep_the_first() {
    let mut scene = Scene::new().await;
    for way in WAYS {
        let due = now_ms() + 3000;
        let hundred = |action| {
            let one = move |number: usize| message(format!("{action} {number}")).due_at(due);
            (1..=100).map(move |number| one(number).key(action).header("x-delay-action", text(action)))
        };
        send(&scene, way, hundred("keep").chain(hundred("replace"))).await;
        scene.inbox.expect("keep 1").await;
        let arrival = scene.inbox.expect("replace 100").await;
        assert_eq!(arrival.header_names(), ["x-delay-key", "x-holdover-id"]);
    }
    scene.assert_nothing_more_arrives().await;
    assert_eq!(scene.holdover.metric(DROPPED).await, 198.0);
}

#[tokio::test]
async fn a_cancel_right_behind_its_schedule_wins_whichever_way_each_took_and_despite_a_kill() {
    let mut scene = Scene::new().await;
    for (first, second) in WAYS.into_iter().flat_map(|first| WAYS.map(|second| (first, second))) {
        send(&scene, first, [message("paid").key("order-1").delay(HOUR)]).await;
        send(&scene, second, [cancel("order-1")]).await;
        scene.holdover.kill().await;
        scene.start_again().await;
        // Nothing is pending, or this would wait for an hour.
        scene.assert_nothing_more_arrives().await;
    }
}

#[tokio::test]
async fn a_cancel_sent_while_holdover_is_down_wins_over_an_overdue_message() {
    let mut scene = Scene::new().await;
    let due = now_ms() + 4000;
    let messages = ["paid", "unpaid"].map(|order| message(order).due_at(due).key(order));
    send(&scene, Way::Port, messages).await;
    scene.holdover.wait_for(PENDING, 2).await;
    scene.holdover.kill().await;

    // The cancel lies behind more than one prefetch.
    let backlog = (0..2500).map(|_| cancel("other"));
    send(&scene, Way::Front, backlog.chain([cancel("paid")])).await;
    wait_until(due).await;
    scene.start_again().await;
    scene.inbox.expect("unpaid").await;
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn below_the_free_disk_floor_cancels_still_count_and_keyed_messages_still_go_out() {
    let mut scene = Scene::new().await;
    // Holdover must have stopped by then, on a busy machine too.
    let due = now_ms() + 10_000;
    let messages = ["paid", "unpaid"].map(|order| message(order).due_at(due).key(order));
    send(&scene, Way::Port, messages).await;
    scene.holdover.wait_for(PENDING, 2).await;
    scene.holdover.stop().await;
    send(&scene, Way::Front, [cancel("paid")]).await;

    scene.holdover = scene.settings.clone().set("min-free-disk", "1000PiB").spawn();
    scene.inbox.expect("unpaid").await;
    scene.holdover.wait_for(PENDING, 0).await;
    assert_eq!(scene.holdover.metric(CANCELLED).await, 1.0);
    assert_eq!(scene.holdover.metric(STORE_BLOCKED).await, 1.0);
}

#[tokio::test]
async fn at_the_due_moment_a_cancel_confirmed_in_time_wins_and_no_message_is_unaccounted_for() {
    let mut scene = Scene::new().await;
    let start = now_ms() + 1500;
    let due = |number: usize| start + 10 * number as i64;
    let order = |number: usize| message(number.to_string()).due_at(due(number)).key(&number.to_string());
    send(&scene, Way::Port, (0..100).map(order)).await;

    let mut in_time = Vec::new();
    for number in 0..100 {
        wait_until(due(number) - number as i64 % 10).await;
        scene.client.send(cancel(&number.to_string())).await;
        in_time.extend((now_ms() < due(number)).then_some(number));
    }
    let arrived: Vec<_> = scene.drain().await.iter().map(Arrival::number).collect();
    assert!(in_time.iter().all(|number| !arrived.contains(number)), "{in_time:?} {arrived:?}");
    assert_eq!(arrived.len() as f64 + scene.holdover.metric(CANCELLED).await, 100.0);
}

#[tokio::test]
async fn a_property_can_be_the_key_and_a_cancel_reaches_a_parked_message() {
    let config = scratch_file(format!("[exchange.{EXCHANGE}]\nkey_from = \"correlation_id\"\n"));
    let scene = Scene::with(|settings| settings.set("config", &config).set("redeclare-grace", "0s")).await;
    scene.client.delete_queue(QUEUE).await;
    let about = |message: Message| message.with(|properties| properties.with_correlation_id("order-7".into()));
    for way in WAYS {
        send(&scene, way, [about(message("unroutable").delay(1))]).await;
        scene.holdover.wait_for(PARKED, 1).await;
        send(&scene, way, [about(message("").header("x-delay-action", text("cancel")))]).await;
        scene.holdover.wait_for(PARKED, 0).await;
    }
}
