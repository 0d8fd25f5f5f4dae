//! `holdover publish`.

use crate::harness::*;

async fn publish(url: &str, exchange: &str, delay: &str) -> Exit {
    let target = ["--amqp-url", url, "--exchange", exchange];
    let message = ["--routing-key", "a.b", "--delay", delay, "你好, later"];
    run(&[&["publish"], &target[..], &message].concat(), &[]).await
}

#[tokio::test]
async fn it_sends_a_persistent_delayed_message() {
    let mut scene = Scene::new().await;
    let sent = now_ms();
    let exit = publish(&scene.vhost.url(), EXCHANGE, "1s 500ms").await;
    exit.assert(0, &[]);

    let arrival = scene.inbox.expect("你好, later").await;
    arrival.assert_on_time(sent + 1500);
    assert_eq!(arrival.routing_key, "a.b");
    assert_eq!(arrival.properties.delivery_mode(), &Some(2));
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn an_exchange_that_is_not_delayed_fails_and_names_the_fix() {
    let vhost = Vhost::new().await;
    let exit = publish(&vhost.url(), "amq.topic", "1s").await;
    exit.assert(1, &["amq.topic", "--delayed-exchange"]);
}

#[tokio::test]
async fn an_impossible_delay_is_refused_before_sending() {
    let mut scene = Scene::new().await;
    for delay in ["abc", "11years"] {
        let exit = publish(&scene.vhost.url(), EXCHANGE, delay).await;
        exit.assert(2, &["delay", delay]);
    }
    scene.assert_nothing_more_arrives().await;
    assert_eq!(scene.holdover.metric(PARKED).await, 0.0);
}

#[tokio::test]
async fn a_wrong_password_fails_and_names_the_fix() {
    let vhost = Vhost::new().await;
    vhost.set_password("something else").await;
    let exit = publish(&vhost.url(), EXCHANGE, "1s").await;
    exit.assert(1, &["password", "--amqp-url"]);
}
