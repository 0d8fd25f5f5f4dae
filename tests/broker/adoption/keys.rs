//! Cancelling what went into an adopted queue.

use super::*;

/// More than Holdover takes from a queue at once.
const BACKLOG: usize = 3000;
const TOKEN: &str = "s3cr3t-token";

/// How many messages the admin API cancels.
async fn cancel_by(holdover: &Holdover, parameter: &str, id: &str) -> Value {
    let url = format!("http://{}/api/v1/cancel?{parameter}={id}", holdover.address("http").await);
    let response = http_client().post(url).bearer_auth(TOKEN).send().await.unwrap();
    let outcome: Value = response.json().await.unwrap();
    outcome.get("count").unwrap_or(&outcome).clone()
}

fn keyed(app: &App) -> Settings {
    app.adopting(WAIT).set("config", &scratch_file("[queue.wait]\nkey_from = 'correlation_id'"))
}

fn order(id: &str, ttl: i64) -> Message {
    expiring(id, ttl).with(|properties| properties.with_correlation_id(id.into()))
}

fn cancel_order(id: &str) -> Message {
    cancel(id).to("").routing_key(WAIT)
}

fn backlog() -> impl Iterator<Item = Message> {
    (0..BACKLOG).map(|_| expiring("backlog", HOUR))
}

#[tokio::test]
async fn a_key_replaces_and_a_cancel_right_behind_its_schedule_wins() {
    let mut app = App::waiting().await;
    let holdover = keyed(&app).start().await;
    app.client
        .send_all([order("paid", 2000), cancel_order("paid"), order("unpaid", HOUR), order("unpaid", 2100)])
        .await;
    app.inbox.expect("unpaid").await;
    holdover.wait_for(PENDING, 0).await;
    holdover.wait_for(RELEASED, 1).await;
}

#[tokio::test]
async fn a_cancel_sent_while_holdover_is_down_wins_from_behind_a_backlog() {
    for kind in ["classic", "quorum"] {
        let mut app = App::new().await;
        app.client.declare_queue(WAIT, dead_lettering([("x-queue-type", text(kind))])).await;
        let settings = keyed(&app);
        let mut holdover = settings.start().await;
        app.client.send_all([order("paid", 3000), order("unpaid", 3000)]).await;
        holdover.wait_for(PENDING, 2).await;
        let overdue = now_ms() + 3000;
        holdover.stop().await;

        app.client.send_all(backlog().chain([cancel_order("paid")])).await;
        wait_until(overdue).await;
        let _holdover = settings.start().await;
        // They have one destination, so the other would have come first.
        app.inbox.expect("unpaid").await;
    }
}

#[tokio::test]
async fn an_admin_cancel_waits_for_what_is_still_in_the_queue() {
    let app = App::waiting().await;
    app.client.send_all(backlog().chain([order("paid", HOUR)])).await;
    // The second queue never exists, and must not hold up the answer.
    let holdover = keyed(&app).and("adopt-queue", "missing").set("token", TOKEN).spawn();
    holdover.wait_for_log(&["adopted the queue"]).await;
    assert_eq!(cancel_by(&holdover, "key", "paid").await, 1);

    for round in 0..20 {
        let id = format!("order-{round}");
        app.client.send(order(&id, HOUR)).await;
        assert_eq!(cancel_by(&holdover, ["key", "correlation_id"][round % 2], &id).await, 1);
    }
    assert_eq!(cancel_by(&holdover, "key", "paid").await, 0);

    app.client.send(order("by-hand", HOUR)).await;
    let url = format!("http://{}", holdover.address("http").await);
    run(&["cancel", "--url", &url, "--token", TOKEN, "--queue", WAIT, "--key", "by-hand"], &[]).await.assert(0, &[]);
    assert_eq!(holdover.metric(PENDING).await, BACKLOG as f64);
}

#[tokio::test]
async fn a_barrier_on_a_standby_waits_for_the_sidecar_that_consumes() {
    let app = App::waiting().await;
    let consumer = app.adopting(WAIT).set("instance", "consumer").start().await;
    let standby = app.adopting(WAIT).set("instance", "standby").set("token", TOKEN).start().await;

    consumer.signal(rustix::process::Signal::STOP);
    app.client.send_all(backlog()).await;
    consumer.signal(rustix::process::Signal::CONT);
    assert_eq!(cancel_by(&standby, "correlation_id", "none").await, 0);
    assert_eq!(consumer.metric(PENDING).await, BACKLOG as f64);
}

#[tokio::test]
async fn a_standby_repeats_a_barrier_that_gets_no_answer() {
    let app = App::waiting().await;
    let consumer = app.adopting(WAIT).set("instance", "consumer").start().await;
    let standby = app.adopting(WAIT).set("instance", "standby").set("token", TOKEN).start().await;
    let seat = format!("holdover.adopted.{:08x}.{WAIT}", crc32fast::hash(WAIT.as_bytes()));
    let mut tap = app.client.subscribe("tap", "holdover.adopted", &seat).await;

    consumer.signal(rustix::process::Signal::STOP);
    let thaw_at_a_repeat = async {
        let mut tokens = std::collections::HashSet::new();
        within("a repeated call", async {
            loop {
                let call = tap.next().await;
                if call.properties.reply_to().is_some() && !tokens.insert(call.body) {
                    break;
                }
            }
        })
        .await;
        consumer.signal(rustix::process::Signal::CONT);
    };
    assert_eq!(tokio::join!(cancel_by(&standby, "correlation_id", "none"), thaw_at_a_repeat).0, 0);
}
