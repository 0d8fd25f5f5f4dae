//! What happens at the due time, above all when the broker does not simply confirm.

use lapin::types::AMQPValue;

use crate::harness::*;

fn without_grace(settings: Settings) -> Settings {
    settings.set("redeclare-grace", "0s")
}

/// A second delayed exchange, `other`, with nothing bound to it.
async fn scene_with_other(adjust: impl FnOnce(Settings) -> Settings) -> Scene {
    let vhost = Vhost::new().await;
    vhost.client().await.declare_exchange("other").await;
    Scene::in_vhost(vhost, |settings| adjust(settings.and("delayed-exchange", "other"))).await
}

fn for_other(body: &str) -> Message {
    message(body).delay(1).to("holdover.to.other")
}

#[tokio::test]
async fn bindings_are_evaluated_at_release() {
    let mut scene = Scene::new().await;
    scene.client.send(message("held").delay(3000)).await;
    scene.holdover.wait_for(ACCEPTED, 1).await;
    scene.holdover.stop().await;

    let mut newcomer = scene.client.subscribe("new", EXCHANGE, "key").await;
    scene.start_again().await;
    newcomer.expect("held").await;
    scene.inbox.expect("held").await;
}

#[tokio::test]
async fn a_deleted_exchange_parks_its_messages_and_delays_no_other() {
    let mut scene = scene_with_other(without_grace).await;
    let mut other = scene.client.subscribe("other", "other", "#").await;
    scene.holdover.stop().await;
    let due = now_ms() + 1500;
    let pairs = (0..10).map(|number| [message("orphan"), for_other(&number.to_string())]);
    let messages = pairs.flatten().map(|message| message.due_at(due));
    scene.client.send_all(messages).await;

    scene.client.delete_exchange(EXCHANGE).await;
    scene.holdover = scene.settings.spawn();

    for number in 0..10 {
        other.expect(&number.to_string()).await.assert_on_time(due);
    }
    scene.holdover.wait_for(PARKED, 10).await;
    scene.holdover.wait_for(PENDING, 0).await;
    let metrics = scene.holdover.metrics().await;
    assert_eq!(metrics.sum_where(PARKED, &[("exchange", EXCHANGE)]), 10.0);
}

#[tokio::test]
async fn an_unroutable_message_is_retried_while_clients_redeclare() {
    let scene = scene_with_other(|settings| settings.set("redeclare-grace", "1h")).await;
    scene.client.send(for_other("patient")).await;
    scene.holdover.wait_for_at_least(RETRIES, 1).await;

    let mut other = scene.client.subscribe("other", "other", "#").await;
    other.expect("patient").await;
    assert_eq!(scene.holdover.metric(PARKED).await, 0.0);
}

#[tokio::test]
async fn an_unroutable_message_is_parked_when_the_grace_ends_and_stays_parked() {
    let mut scene = scene_with_other(|settings| settings.set("redeclare-grace", "2s")).await;
    scene.client.send(for_other("nowhere")).await;
    scene.holdover.wait_for(PARKED, 1).await;
    scene.holdover.wait_for_log(&["no queue is bound"]).await;

    scene.holdover.kill().await;
    scene.client.bind(QUEUE, "other", "#").await;
    scene.start_again().await;
    scene.assert_nothing_more_arrives().await;
    assert_eq!(scene.holdover.metric(PARKED).await, 1.0);
}

#[tokio::test]
async fn only_unroutable_messages_are_dropped_after_the_retention() {
    let brief = |settings| without_grace(settings).set("unroutable-retention", "1s");
    let scene = scene_with_other(brief).await;
    let refused = message("refused").header("x-delay", text("abc"));
    scene.client.send_all([refused, for_other("nowhere")]).await;

    scene.holdover.wait_for(DROPPED, 1).await;
    scene.holdover.wait_for(PARKED, 1).await;
    let metrics = scene.holdover.metrics().await;
    assert_eq!(metrics.sum_where(PARKED, &[("exchange", EXCHANGE)]), 1.0);
}

#[tokio::test]
async fn among_unroutable_messages_exactly_the_routable_ones_arrive() {
    let scene = scene_with_other(without_grace).await;
    let mut even = scene.client.subscribe("even", "other", "0").await;
    // One due time puts returns and acks under the same `multiple` confirm.
    let due = now_ms() + 1000;
    let messages = (0..200).map(|number: usize| {
        let message = for_other(&number.to_string()).due_at(due);
        message.routing_key(&(number % 2).to_string())
    });
    scene.client.send_all(messages).await;

    for number in (0..200).step_by(2) {
        even.expect(&number.to_string()).await;
    }
    scene.holdover.wait_for(PARKED, 100).await;
    scene.holdover.wait_for(RELEASED, 100).await;
}

/// Binds to `other` a queue that refuses all publishes until someone consumes it.
async fn bind_full_queue(client: &Client) {
    let limit = [("x-max-length", AMQPValue::LongInt(10)), ("x-overflow", text("reject-publish"))];
    client.declare_queue("full", table(limit)).await;
    client.bind("full", "other", "#").await;
    let filler = message("filler").to("").routing_key("full");
    client.send_all(vec![filler; 10]).await;
}

#[tokio::test]
async fn a_full_queue_gets_its_messages_in_order_later_and_delays_no_other() {
    let mut scene = scene_with_other(without_grace).await;
    bind_full_queue(&scene.client).await;
    let messages = (0..5).map(|number| for_other(&number.to_string()));
    scene.client.send_all(messages).await;
    scene.holdover.wait_for_at_least(RETRIES, 2).await;

    scene.assert_delays_work().await;
    scene.holdover.wait_for(PENDING, 5).await;

    let mut full = scene.client.consume("full").await;
    full.take(10).await;
    for number in 0..5 {
        full.expect(&number.to_string()).await;
    }
    scene.holdover.wait_for(PENDING, 0).await;
    assert_eq!(scene.holdover.metric(PARKED).await, 0.0);
}

#[tokio::test]
async fn after_a_nack_only_the_oldest_message_is_repeated_under_one_id() {
    let scene = scene_with_other(without_grace).await;
    bind_full_queue(&scene.client).await;
    let mut sibling = scene.client.subscribe("sibling", "other", "#").await;
    scene.client.send(for_other("oldest")).await;
    let id = sibling.expect("oldest").await.id();
    assert_eq!(sibling.expect("oldest").await.id(), id);

    scene.client.send(for_other("younger")).await;
    scene.holdover.wait_for(PENDING, 2).await;
    for _ in 0..2 {
        assert_eq!(sibling.expect("oldest").await.id(), id);
    }
}

#[tokio::test]
async fn a_queue_without_quorum_gets_its_message_later_and_delays_no_other() {
    let mut scene = scene_with_other(without_grace).await;
    scene.client.declare_quorum_queue("frail").await;
    scene.client.bind("frail", "other", "#").await;
    // With its only member stopped, the queue neither confirms nor nacks.
    let member = format!("quorum_queues, {{'{}_frail', node()}}", scene.vhost.name);
    let broker = Broker::shared().await;
    let stop = format!("ok = ra:stop_server({member}).");
    broker.ctl(&["eval", &stop]).await;

    scene.client.send(for_other("kept")).await;
    scene.assert_delays_work().await;
    scene.holdover.wait_for(PENDING, 1).await;

    let restart = format!("ok = ra:restart_server({member}).");
    broker.ctl(&["eval", &restart]).await;
    scene.client.consume("frail").await.expect("kept").await;
    scene.holdover.wait_for(PENDING, 0).await;
    assert_eq!(scene.holdover.metric(PARKED).await, 0.0);
}

/// Releases `refused` in the middle of a burst, and checks what becomes of it and of the burst.
async fn assert_parked_alone(mut scene: Scene, refused: Message, brokers_words: &str) {
    let due = now_ms() + 1000;
    let mut burst: Vec<_> = (0..40).map(|number| message(number.to_string())).collect();
    burst.insert(20, refused);
    let burst = burst.into_iter().map(|message| message.due_at(due));
    scene.client.send_all(burst).await;

    scene.holdover.wait_for(PARKED, 1).await;
    scene.holdover.wait_for_log(&[brokers_words]).await;
    let mut copies = [0; 40];
    for arrival in scene.drain().await {
        arrival.assert_on_time(due);
        copies[arrival.number()] += 1;
    }
    // Those sent just ahead of it may be enqueued and never confirmed, so one repeat is allowed.
    assert!(copies.iter().all(|n| matches!(n, 1 | 2)), "{copies:?}");
    assert_eq!(scene.holdover.metric(PARKED).await, 1.0);
}

#[tokio::test]
async fn a_forbidden_routing_key_parks_that_message_alone() {
    let vhost = Vhost::new().await;
    vhost.permit_topics(EXCHANGE, "^key$").await;
    let scene = Scene::in_vhost(vhost, without_grace).await;
    let forbidden = message("forbidden").routing_key("secret");
    assert_parked_alone(scene, forbidden, "ACCESS_REFUSED").await;
}

#[tokio::test]
async fn a_user_id_that_holdover_may_not_use_parks_that_message_alone() {
    let foreign = message("foreign").with(|properties| properties.with_user_id("guest".into()));
    assert_parked_alone(Scene::new().await, foreign, "user_id").await;
}

#[tokio::test]
async fn an_overdue_backlog_drains_oldest_first_and_no_faster_than_the_limit() {
    let mut scene = Scene::with(|settings| settings.set("max-release-rate", "20")).await;
    let due = now_ms() + 4000;
    let newest_first = (0..60).rev();
    let backlog = newest_first.map(|number| message(number.to_string()).due_at(due + number));
    scene.client.send_all(backlog).await;
    scene.holdover.wait_for(ACCEPTED, 60).await;
    scene.holdover.stop().await;
    wait_until(due + 60).await;

    let restarted = now_ms();
    scene.start_again().await;
    for number in 0..60 {
        let arrival = scene.inbox.expect(&number.to_string()).await;
        // A second's worth may go out at once.
        arrival.assert_not_before(restarted + (number - 20) * 50);
    }
}
