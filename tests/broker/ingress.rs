//! Fronts and the ingress queue.

use lapin::options::BasicNackOptions;
use lapin::types::AMQPValue;
use tokio_stream::StreamExt;

use crate::harness::*;

#[tokio::test]
async fn a_typed_exchange_is_declared_with_its_front_and_a_quorum_queue() {
    let scene = Scene::with(|settings| settings.and("delayed-exchange", "jobs:fanout")).await;

    let exchange = scene.vhost.describe("exchanges", "jobs").await;
    assert_eq!(exchange["type"], "fanout");
    assert_eq!(exchange["durable"], true);
    assert_eq!(scene.vhost.describe("queues", INGRESS).await["type"], "quorum");

    let mut jobs = scene.client.subscribe("jobs", "jobs", "").await;
    let job = message("job").delay(200).to("holdover.to.jobs");
    let sent = scene.client.send(job).await;
    jobs.expect("job").await.assert_on_time(sent + 200);
}

#[tokio::test]
async fn a_missing_exchange_is_reported_and_its_messages_are_held_for_it() {
    let mut scene = Scene::with(|settings| settings.and("delayed-exchange", "late").set("redeclare-grace", "1h")).await;
    scene.holdover.wait_for_log(&["late", "does not exist"]).await;
    scene.client.send(message("at last").delay(1).to("holdover.to.late")).await;
    scene.assert_delays_work().await;

    scene.client.declare_exchange("late").await;
    scene.client.subscribe("late", "late", "#").await.expect("at last").await;
}

#[tokio::test]
async fn exchanges_with_names_beyond_ascii_are_declared_or_reported_like_any_other() {
    let exchanges = ["订单:fanout", "café:fanout", "缺失", "thé"];
    let with_all = |settings: Settings| exchanges.iter().fold(settings, |all, one| all.and("delayed-exchange", one));
    let mut scene = Scene::with(with_all).await;

    for missing in ["缺失", "thé"] {
        scene.holdover.wait_for_log(&[missing, "does not exist"]).await;
    }
    for declared in ["订单", "café"] {
        scene.client.bind(QUEUE, declared, "").await;
        scene.client.send(message(declared).delay(1).to(&format!("holdover.to.{declared}"))).await;
        assert_eq!(scene.inbox.expect(declared).await.exchange, declared);
    }
}

#[tokio::test]
async fn an_existing_exchange_of_another_type_is_used_as_it_is() {
    let mut scene = Scene::with(|settings| settings.set("delayed-exchange", "orders:fanout")).await;
    scene.assert_delays_work().await;
    assert_eq!(scene.vhost.describe("exchanges", EXCHANGE).await["type"], "topic");
}

#[tokio::test]
async fn the_default_exchange_is_spelled_amq_default() {
    let mut scene = Scene::with(|settings| settings.and("delayed-exchange", "amq.default")).await;
    let direct = message("direct").delay(300).routing_key(QUEUE);
    let sent = scene.client.send(direct.to("holdover.to.amq.default")).await;

    let arrival = scene.inbox.expect("direct").await;
    arrival.assert_on_time(sent + 300);
    assert_eq!(arrival.exchange, "");
}

#[tokio::test]
async fn a_mandatory_message_is_not_returned_and_arrives_once() {
    let mut scene = Scene::new().await;
    let mandatory = message("mandatory").delay(300).mandatory();

    let outcomes = scene.client.try_send_all([mandatory]).await;
    assert!(matches!(outcomes[..], [Ok(lapin::Confirmation::Ack(None))]));
    scene.inbox.expect("mandatory").await;
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn a_dead_letter_exchange_can_name_the_front() {
    let mut scene = Scene::new().await;
    let to_front = [("x-dead-letter-exchange", text(FRONT)), ("x-message-ttl", AMQPValue::LongInt(0))];
    scene.client.declare_queue("work", table(to_front)).await;
    let failed = message("failed").delay(500).to("").routing_key("work");
    let sent = scene.client.send(failed).await;

    let arrival = scene.inbox.expect("failed").await;
    arrival.assert_on_time(sent + 500);
    assert_eq!(arrival.routing_key, "work");
    assert_eq!(arrival.header("x-first-death-queue"), Some(&text("work")));
}

#[tokio::test]
async fn a_message_that_came_through_no_open_front_is_parked() {
    let mut scene = Scene::new().await;
    let client = &scene.client;
    client.declare_exchange("closed").await;
    client.bind(QUEUE, "closed", "#").await;
    client.declare_exchange("holdover.to.closed").await;
    client.bind(INGRESS, "holdover.to.closed", "#").await;

    let straight = message("straight").to("").routing_key(INGRESS);
    let home_made = message("home-made front").to("holdover.to.closed");
    client.send_all([straight, home_made]).await;

    scene.holdover.wait_for(PARKED, 2).await;
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn a_death_header_cannot_choose_the_destination() {
    let mut scene = Scene::new().await;
    let keys = AMQPValue::FieldArray(vec![text("key")].into());
    let death = table([
        ("queue", text(INGRESS)),
        ("reason", text("expired")),
        ("exchange", text(FRONT)),
        ("routing-keys", keys),
        ("count", AMQPValue::LongLongInt(1)),
    ]);
    let deaths = AMQPValue::FieldArray(vec![AMQPValue::FieldTable(death)].into());
    let forged = message("forged").header("x-death", deaths).to("");
    let messages = [INGRESS, "holdover.expired"].map(|queue| forged.clone().routing_key(queue));
    scene.client.send_all(messages).await;

    scene.holdover.wait_for(PARKED, 2).await;
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn an_exchange_bound_to_its_own_front_does_not_loop() {
    let mut scene = Scene::new().await;
    let (front, exchange, all) = (FRONT.into(), EXCHANGE.into(), "loop".into());
    let channel = &scene.client.channel;
    channel.exchange_bind(front, exchange, all, Default::default(), table([])).await.unwrap();

    let looping = message("once").delay(100).routing_key("loop");
    scene.client.send(looping).await;
    scene.inbox.expect("once").await;
    scene.holdover.wait_for(PARKED, 1).await;
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn a_message_outlives_its_expiration_in_the_ingress_queue() {
    let mut scene = Scene::new().await;
    scene.holdover.stop().await;
    let brief = message("brief").delay(300).routing_key("a.b");
    let brief = brief.with(|properties| properties.with_expiration("200".into()));
    scene.client.send(brief.clone()).await;
    (scene.client).wait_for_queue("holdover.expired", |queue| queue.message_count() == 1).await;

    scene.start_again().await;
    if scene.vhost.broker_version().await < (3, 13) {
        // These brokers record the message's exchange only where a publisher could have forged it.
        return scene.holdover.wait_for(PARKED, 1).await;
    }
    let expired = scene.inbox.expect("brief").await;
    scene.client.send(brief).await;
    let fresh = scene.inbox.expect("brief").await;

    assert_eq!(expired.routing_key, "a.b");
    assert_eq!(expired.properties.expiration(), &Some("200".into()));
    assert_eq!(expired.header_names(), ["x-delay", "x-holdover-id"]);
    assert_eq!(expired.header_names(), fresh.header_names());
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn a_message_outlives_the_delivery_limit_in_the_ingress_queue() {
    let mut scene = Scene::new().await;
    scene.holdover.stop().await;
    scene.client.send(message("tough").delay(1)).await;

    // RabbitMQ 4 drops a message after 20 deliveries unless it is told otherwise.
    let channel = scene.client.new_channel().await;
    let consumer = channel.basic_consume(INGRESS.into(), "".into(), Default::default(), table([]));
    let mut consumer = consumer.await.unwrap();
    let requeue = BasicNackOptions { requeue: true, ..Default::default() };
    for _ in 0..25 {
        let delivery = within("a redelivery", consumer.next()).await;
        delivery.unwrap().unwrap().nack(requeue).await.unwrap();
    }
    channel.close(200, "done".into()).await.unwrap();

    scene.start_again().await;
    let arrival = scene.inbox.expect("tough").await;
    assert_eq!(arrival.header_names(), ["x-delay", "x-holdover-id"]);
}

#[tokio::test]
async fn deleted_queues_are_put_back_and_consumed_again() {
    let mut scene = Scene::new().await;
    for queue in [INGRESS, "holdover.expired"] {
        scene.client.delete_queue(queue).await;
        (scene.client).wait_for_queue(queue, |queue| queue.consumer_count() == 1).await;
        scene.client.send_once_routable(message(queue).delay(1)).await;
        scene.inbox.expect(queue).await;
    }
    scene.holdover.wait_until_ready().await;
}

#[tokio::test]
async fn a_deleted_front_is_put_back() {
    let mut scene = Scene::new().await;
    let deleted = now_ms();
    scene.client.delete_exchange(FRONT).await;

    scene.client.send_once_routable(message("back").delay(1)).await;
    scene.inbox.expect("back").await.assert_on_time(deleted);
}

#[tokio::test]
async fn the_front_returns_after_its_exchange_was_deleted() {
    let mut scene = Scene::new().await;
    scene.client.delete_exchange(EXCHANGE).await;
    scene.holdover.wait_for_log(&[EXCHANGE, "does not exist"]).await;

    scene.client.declare_exchange(EXCHANGE).await;
    scene.client.bind(QUEUE, EXCHANGE, "#").await;
    scene.assert_delays_work().await;
}
