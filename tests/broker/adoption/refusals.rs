//! Queues that Holdover must leave to the broker, and how it says so.

use lapin::ExchangeKind;
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};

use super::*;

#[tokio::test]
async fn an_unfit_queue_is_refused_with_the_cause() {
    let app = App::new().await;
    let (client, leading_to) = (&app.client, |exchange| table([("x-dead-letter-exchange", text(exchange))]));
    let internal = ExchangeDeclareOptions { internal: true, ..Default::default() };
    client.channel.exchange_declare("inner".into(), ExchangeKind::Fanout, internal, table([])).await.unwrap();
    let fleeting = QueueDeclareOptions { durable: true, auto_delete: true, ..Default::default() };
    client.channel.queue_declare("fleeting".into(), fleeting, dead_lettering([])).await.unwrap();
    client.declare_queue("bare", table([])).await;
    client.declare_queue("astray", leading_to("nowhere")).await;
    client.declare_queue("inward", leading_to("inner")).await;
    client.declare_queue("busy", dead_lettering([])).await;
    let _application = client.consume("busy").await;

    let causes = [
        ("bare", "no dead-letter exchange"),
        ("astray", "NOT_FOUND"),
        ("inward", "internal exchange"),
        ("busy", "an application consumes it"),
        ("fleeting", "auto-delete"),
    ];
    let holdover = causes.iter().fold(app.adopting("bare"), |all, (queue, _)| all.and("adopt-queue", queue)).spawn();
    for (queue, cause) in causes {
        holdover.wait_for_log(&[queue, "refused", cause]).await;
        holdover.wait_until_unready(&[queue, cause]).await;
    }
    assert_eq!(holdover.metric(ADOPTED).await, 0.0);
}

#[tokio::test]
async fn a_queue_stays_the_brokers_until_holdover_has_the_rights() {
    let mut app = App::waiting().await;
    let (all, own) = (".*", r"^holdover\.");
    app.vhost.tag_user("").await;
    app.vhost.permit(&app.vhost.user, [all, own, own]).await;
    let holdover = app.adopting(WAIT).spawn();
    holdover.wait_until_unready(&[WAIT, "set_user_tags"]).await;

    app.vhost.tag_user("management").await;
    holdover.wait_until_unready(&[WAIT, EXCHANGE, "write permission"]).await;
    app.assert_left_to_the_broker().await;

    app.vhost.permit(&app.vhost.user, [all, all, own]).await;
    holdover.wait_until_unready(&[WAIT, "read permission"]).await;

    app.vhost.permit(&app.vhost.user, [all; 3]).await;
    holdover.wait_until_ready().await;
    app.assert_adopted().await;

    app.vhost.tag_user("").await;
    holdover.wait_for_log(&["last known settings"]).await;
    app.assert_adopted().await;
}

#[tokio::test]
async fn a_wrong_management_url_is_not_taken_for_a_missing_queue() {
    let app = App::waiting().await;
    let settings = app.adopting(WAIT);
    let wrong = format!("{}/typo", settings.get("management-url"));
    settings.set("management-url", &wrong).spawn().wait_until_unready(&[WAIT, "--management-url"]).await;
}

#[tokio::test]
async fn settings_that_cannot_work_are_refused_at_the_start() {
    let adopting = |queue| Settings::new("amqp://127.0.0.1:1").set("adopt-queue", queue);
    adopting(WAIT).run_to_exit().await.assert(2, &[WAIT, "--management-url", "dead_letter_exchange"]);
    adopting("holdover.ingress").run_to_exit().await.assert(2, &["--adopt-queue", "Holdover's own"]);
    let file = scratch_file("[queue.wait]\nmessage_ttl = 5");
    adopting(WAIT).set("config", &file).run_to_exit().await.assert(2, &["message_ttl", "dead_letter_exchange"]);
}
