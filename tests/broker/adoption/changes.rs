//! Queues, policies, consumers and sidecars that come and go.

use super::*;

#[tokio::test]
async fn a_queue_is_adopted_when_it_appears_and_again_when_declared_anew() {
    let mut app = App::new().await;
    let holdover = app.adopting(WAIT).start().await;
    holdover.wait_for_log(&[WAIT, "does not exist"]).await;
    app.client.declare_queue(WAIT, dead_lettering([])).await;
    holdover.wait_for(ADOPTED, 1).await;
    app.assert_adopted().await;

    app.client.delete_queue(WAIT).await;
    app.client.declare_queue(WAIT, dead_lettering([("x-dead-letter-routing-key", text("anew"))])).await;
    app.client.send_all([expiring("long", HOUR), expiring("short", 100)]).await;
    assert_eq!(app.inbox.expect("short").await.routing_key, "anew");
}

#[tokio::test]
async fn a_new_policy_is_followed() {
    let mut app = App::waiting().await;
    app.set_policy(WAIT, json!({ "message-ttl": HOUR })).await;
    let holdover = app.adopting(WAIT).start().await;

    app.set_policy(WAIT, json!({ "message-ttl": 300, "dead-letter-routing-key": "changed" })).await;
    holdover.wait_for_log(&["new settings", "changed"]).await;
    let sent = app.client.send(waiting("after")).await;
    let arrival = app.inbox.expect("after").await;
    arrival.assert_on_time(sent + 300);
    assert_eq!(arrival.routing_key, "changed");
    holdover.wait_for(RELEASED, 1).await;
}

#[tokio::test]
async fn a_queue_is_given_up_while_an_application_consumes_it() {
    for kind in ["classic", "quorum"] {
        let mut app = App::new().await;
        app.client.declare_queue(WAIT, dead_lettering([("x-queue-type", text(kind))])).await;
        let holdover = app.adopting(WAIT).start().await;

        let other = app.vhost.client().await;
        let mut taken = other.consume(WAIT).await;
        // Not even those sent before Holdover has noticed are kept from the application.
        app.client.send_all((0..10).map(|_| expiring("the application's", HOUR))).await;
        taken.take(10).await;
        holdover.wait_for_log(&["an application consumes it"]).await;
        app.client.wait_for_queue(WAIT, |queue| queue.consumer_count() == 1).await;
        assert_eq!(holdover.metric(ADOPTED).await, 0.0);
        assert_eq!(holdover.get("/readyz").await.0, 200);

        other.disconnect().await;
        holdover.wait_for(ADOPTED, 1).await;
        app.assert_adopted().await;
    }
}

#[tokio::test]
async fn what_waits_at_adoption_is_not_early_and_leaving_loses_nothing() {
    let mut app = App::waiting().await;
    let sent = app.client.send_all([expiring("blocker", HOUR), expiring("before", 1500)]).await;
    let settings = app.adopting(WAIT);
    let mut holdover = settings.start().await;
    app.inbox.expect("before").await.assert_on_time(sent + 1500);

    // After a slow start the broker has expired the second message itself, so the count varies.
    holdover.wait_for(PENDING, 1).await;
    let accepted = holdover.metric(ACCEPTED).await as u32;
    let sent = app.client.send(expiring("held", 3000)).await;
    holdover.wait_for(ACCEPTED, accepted + 1).await;
    holdover.stop().await;
    let _holdover = settings.without("adopt-queue").without("management-url").start().await;

    app.client.send(expiring("the rest", 100)).await;
    let mut arrivals = app.inbox.take(2).await;
    arrivals.sort_by_key(Arrival::text);
    assert_eq!(arrivals.iter().map(Arrival::text).collect::<Vec<_>>(), ["held", "the rest"]);
    arrivals[0].assert_on_time(sent + 3000);
    assert_eq!(arrivals[1].header("x-holdover-id"), None);
}

#[tokio::test]
async fn sidecars_do_not_refuse_each_other_and_one_takes_over() {
    let mut app = App::waiting().await;
    let mut first = app.adopting(WAIT).set("instance", "first").start().await;
    let file = scratch_file("[queue.wait]\ndead_letter_exchange = 'orders'");
    let second = app.adopting(WAIT).set("instance", "second").without("management-url").set("config", &file);
    let second = second.start().await;
    second.wait_for_log(&["standing by"]).await;
    app.assert_adopted().await;

    first.kill().await;
    second.wait_for(ADOPTED, 1).await;
    app.assert_adopted().await;
    assert!(!(first.log() + &second.log()).contains("refused"));
}

#[tokio::test]
async fn a_name_in_any_script_is_awaited_and_shared() {
    const NAME: &str = "订单/超时";
    let mut app = App::new().await;
    let file = scratch_file(format!("[queue.'{NAME}']\ndead_letter_exchange = 'orders'"));
    let first = app.adopting(NAME).set("config", &file).start().await;
    let second = app.adopting(NAME).start().await;
    second.wait_for_log(&["standing by"]).await;

    app.client.declare_queue(NAME, dead_lettering([])).await;
    app.client.send_all([expiring("long", HOUR), expiring("short", 100)].map(|one| one.routing_key(NAME))).await;
    assert_eq!(app.inbox.expect("short").await.header("x-first-death-queue"), Some(&text(NAME)));
    assert!(!first.log().contains("INTERNAL_ERROR"), "a connection was dropped: {}", first.log());
}
