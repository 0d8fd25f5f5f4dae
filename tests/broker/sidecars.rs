//! Several sidecars in one vhost, each with a file of its own.

use crate::harness::*;

const OWNER_ABSENT: &str = "holdover_owner_absent";
const CANCELLED: &str = "holdover_cancelled_total";
const TOKEN: &str = "a-token-for-all-sidecars";

/// The scene's Holdover is called `first`, and is the active consumer of the ingress queue.
async fn scene() -> Scene {
    Scene::with(|settings| settings.set("instance", "first").set("token", TOKEN)).await
}

fn another(scene: &Scene, instance: &str) -> Settings {
    scene.settings.clone().set("instance", instance).set("data-dir", &scratch_path("data"))
}

/// Makes the scene's Holdover the owner, with one message under the key `far`.
async fn claim(scene: &Scene) {
    scene.client.send(message("far").key("far").delay(HOUR)).await;
    scene.holdover.wait_for(PENDING, 1).await;
}

#[tokio::test]
async fn a_standby_takes_over_the_ingress_queue_and_each_keeps_what_it_stored() {
    let mut scene = scene().await;
    let second = another(&scene, "second").start().await;
    scene.client.send(message("kept").delay(HOUR)).await;
    scene.flush().await;
    assert_eq!(second.metric(ACCEPTED).await, 0.0);

    scene.holdover.kill().await;
    let sent = scene.client.send(message("after").delay(200)).await;
    scene.inbox.until("after").await;
    assert!(now_ms() >= sent + 200);
    assert_eq!(second.metric(OWNER_ABSENT).await, 0.0);
    scene.start_again().await;
    assert_eq!(scene.holdover.metric(PENDING).await, 1.0);
}

#[tokio::test]
async fn after_the_first_key_only_the_owner_takes_messages_and_its_absence_is_loud() {
    let mut scene = scene().await;
    let second = another(&scene, "second").start().await;
    claim(&scene).await;
    scene.holdover.kill().await;
    scene.client.send_all([message("plain").delay(1), cancel("far")]).await;

    second.wait_for(OWNER_ABSENT, 1).await;
    second.wait_for_log(&["ERROR", "owner is absent", r#""owner":"first""#, "handover"]).await;
    second.wait_until_ready().await;
    let third = another(&scene, "third").start().await;
    third.wait_for(OWNER_ABSENT, 1).await;
    scene.client.wait_for_queue(INGRESS, |queue| queue.consumer_count() == 0 && queue.message_count() >= 2).await;

    scene.start_again().await;
    scene.inbox.expect("plain").await;
    scene.holdover.wait_for(PENDING, 0).await;
    for bystander in [second, third] {
        bystander.wait_for(OWNER_ABSENT, 0).await;
        assert_eq!(bystander.metric(ACCEPTED).await, 0.0);
    }
}

#[tokio::test]
async fn a_sidecar_with_no_room_leaves_the_keys_to_one_that_has() {
    let mut scene = Scene::with(|settings| settings.set("instance", "first").set("min-free-disk", "1000PiB")).await;
    scene.client.wait_for_queue(INGRESS, |queue| queue.consumer_count() == 1).await;
    let second = another(&scene, "second").set("min-free-disk", "0").start().await;
    scene.client.send(message("keyed").key("a").delay(1)).await;
    scene.inbox.expect("keyed").await;
    assert_eq!(second.metric(ACCEPTED).await, 1.0);
}

#[tokio::test]
async fn keyed_operations_keep_their_order_when_the_standby_takes_over() {
    let mut scene = scene().await;
    let second = another(&scene, "second").start().await;
    scene.holdover.signal(rustix::process::Signal::STOP);
    // More than the frozen sidecar can prefetch, so some are handed back and some were never handed out.
    let due = now_ms() + 500;
    let versions = (0..1200).map(|version| message(version.to_string()).key("kept").due_at(due));
    scene
        .client
        .send_all([message("gone").key("gone").due_at(due)].into_iter().chain(versions).chain([cancel("gone")]))
        .await;
    scene.holdover.kill().await;

    scene.inbox.expect("1199").await;
    second.wait_for(PENDING, 0).await;
    assert_eq!(second.metric(CANCELLED).await, 1200.0);
    assert!(scene.flush().await.is_empty());
}

#[tokio::test]
async fn a_sidecar_with_the_owners_name_and_another_file_is_not_the_owner() {
    let mut scene = scene().await;
    claim(&scene).await;
    let twin = another(&scene, "first").start().await;
    scene.holdover.kill().await;
    twin.wait_for(OWNER_ABSENT, 1).await;

    scene.settings = scene.settings.clone().set("instance", "renamed");
    scene.start_again().await;
    scene.client.send(cancel("far")).await;
    scene.holdover.wait_for(PENDING, 0).await;
}

#[tokio::test]
async fn an_owner_that_comes_back_without_its_disk_takes_its_place_again() {
    let mut scene = scene().await;
    claim(&scene).await;
    scene.holdover.stop().await;
    scene.client.wait_for_queue(INGRESS, |queue| queue.consumer_count() == 0).await;

    scene.holdover = another(&scene, "first").start().await;
    scene.holdover.wait_for_log(&["WARN", "another data folder"]).await;
    scene.client.send(message("again").key("key").delay(1)).await;
    scene.inbox.expect("again").await;
}

#[tokio::test]
async fn an_owner_claims_again_when_the_broker_has_forgotten_it() {
    let mut scene = scene().await;
    claim(&scene).await;
    scene.holdover.stop().await;
    for name in ["holdover.owner.1", "holdover.term.1"] {
        scene.client.delete_exchange(name).await;
    }

    scene.start_again().await;
    let second = another(&scene, "second").start().await;
    second.wait_for_log(&["another sidecar owns", r#""owner":"first""#]).await;
}

/// Runs an admin command against these sidecars.
async fn admin(args: &[&str], sidecars: &[&Holdover]) -> Exit {
    let mut urls = Vec::new();
    for sidecar in sidecars {
        urls.push(format!("--url=http://{}", sidecar.address("http").await));
    }
    let args: Vec<_> = args.iter().copied().chain(urls.iter().map(String::as_str)).collect();
    run(&args, &[("HOLDOVER_TOKEN", TOKEN)]).await
}

async fn post(sidecar: &Holdover, path: &str, body: &str) -> (u16, String) {
    let request = vhost::http_client().post(format!("http://{}/api/v1{path}", sidecar.address("http").await));
    let response = request.bearer_auth(TOKEN).body(body.to_owned()).send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

#[tokio::test]
async fn a_bystander_points_to_the_owner_and_never_says_not_pending() {
    let scene = scene().await;
    let second = another(&scene, "second").start().await;
    // The cancel is right behind it, so the second may not have heard of an owner yet.
    let order =
        message("order").key("order").delay(HOUR).with(|properties| properties.with_correlation_id("17".into()));
    scene.client.send(order).await;
    for selection in ["key=order", "correlation_id=17"] {
        let (status, answer) = post(&second, &format!("/cancel?{selection}"), "").await;
        assert!(status == 409 && answer.contains("not_owner") && answer.contains("first"), "{status} {answer}");
    }

    admin(&["cancel", "--key=order"], &[&second, &scene.holdover]).await.assert(0, &[]);
    assert_eq!(scene.holdover.metric(PENDING).await, 0.0);
}

#[tokio::test]
async fn a_sidecar_that_has_never_served_the_vhost_points_to_the_owner_too() {
    let scene = scene().await;
    claim(&scene).await;
    let elsewhere = Vhost::new().await;
    elsewhere.permit(&scene.vhost.user, [".*"; 3]).await;
    let url = scene.vhost.url().replace(&scene.vhost.name, &elsewhere.name);
    let second = another(&scene, "second").set("amqp-url", &url).start().await;
    assert_eq!(post(&second, &format!("/cancel?vhost={}&key=far", scene.vhost.name), "").await.0, 409);
}

#[tokio::test]
async fn a_key_is_cancelled_through_another_sidecars_port() {
    let mut scene = scene().await;
    let second = another(&scene, "second").start().await;
    let through = async |sidecar: &Holdover| Client::connect(&sidecar.port_url(&scene.vhost).await).await;
    through(&scene.holdover).await.send(message("order").key("order").delay(HOUR).to(EXCHANGE)).await;
    let other_port = through(&second).await;
    other_port.send_all([cancel("order").to(EXCHANGE), message("kept").key("kept").delay(1).to(EXCHANGE)]).await;

    scene.inbox.expect("kept").await;
    scene.assert_nothing_more_arrives().await;
    assert_eq!((scene.holdover.metric(CANCELLED).await, second.metric(ACCEPTED).await), (1.0, 0.0));
}

#[tokio::test]
async fn keys_imported_without_a_broker_are_claimed_later_and_a_bystander_warns_of_them() {
    let scene = scene().await;
    let relay = Relay::to(scene.vhost.ports.amqp).await;
    relay.cut();
    let second = another(&scene, "second").set("amqp-url", &scene.vhost.url_at(relay.port)).spawn();
    let line = serde_json::json!({
        "version": 1, "id": "7".repeat(32), "due_ms": now_ms() + HOUR, "vhost": scene.vhost.name,
        "exchange": EXCHANGE, "routing_key": "key", "key": "far", "properties": "AAA=", "body": "",
    });
    assert_eq!(post(&second, "/import", &line.to_string()).await.0, 200);

    relay.mend();
    scene.holdover.wait_for_log(&["another sidecar owns", r#""owner":"second""#]).await;
    scene.client.send(cancel("far")).await;
    second.wait_for(CANCELLED, 1).await;
    assert!(post(&scene.holdover, "/import", &line.to_string()).await.1.contains("holdover handover"));
}

#[tokio::test]
async fn a_handover_moves_the_keyed_messages_and_the_role() {
    let mut scene = scene().await;
    let second = another(&scene, "second").start().await;
    let many = (0..1500).map(|number| message("many").key(&number.to_string()).delay(HOUR));
    scene.client.send_all(many.chain([message("plain").delay(HOUR)])).await;
    scene.holdover.wait_for(PENDING, 1501).await;
    admin(&["handover"], &[&second]).await.assert(2, &["first", "--force"]);
    admin(&["handover", "--force"], &[&second]).await.assert(1, &["first", "not gone"]);

    admin(&["handover"], &[&scene.holdover, &second]).await.assert(0, &["second", "1500"]);
    assert_eq!((scene.holdover.metric(PENDING).await, second.metric(PENDING).await), (1.0, 1500.0));
    scene.client.send_all([cancel("7"), message("sooner").key("8").delay(1)]).await;
    scene.inbox.expect("sooner").await;
    second.wait_for(PENDING, 1498).await;

    admin(&["handover", "--to=first"], &[&scene.holdover, &second]).await.assert(0, &["first", "1498"]);
    scene.client.send(cancel("9")).await;
    scene.holdover.wait_for(PENDING, 1498).await;
}

#[tokio::test]
async fn a_handover_that_broke_off_holds_cancels_back_until_it_is_finished() {
    let mut scene = scene().await;
    let settings = another(&scene, "second");
    let mut second = settings.start().await;
    claim(&scene).await;
    assert_eq!(post(&second, "/handover/begin", "").await.0, 200);
    scene.holdover.wait_for(OWNER_ABSENT, 1).await;
    second.kill().await;
    scene.client.send(cancel("far")).await;
    let second = settings.start().await;
    second.wait_for(OWNER_ABSENT, 1).await;

    admin(&["handover"], &[&scene.holdover, &second]).await.assert(0, &["second"]);
    second.wait_for(CANCELLED, 1).await;
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn a_forced_handover_replaces_a_lost_owner_whose_keys_can_follow_later() {
    let mut scene = scene().await;
    let second = another(&scene, "second").start().await;
    claim(&scene).await;
    scene.holdover.kill().await;
    second.wait_for(OWNER_ABSENT, 1).await;
    scene.client.send(message("waited").key("key").delay(1)).await;

    admin(&["handover", "--force"], &[&second]).await.assert(0, &["second"]);
    scene.inbox.expect("waited").await;

    scene.start_again().await;
    scene.holdover.wait_for_log(&["WARN", "taken over", r#""owner":"second""#]).await;
    admin(&["handover", "--to=second"], &[&scene.holdover, &second]).await.assert(0, &["Moved 1 "]);
    scene.client.send(cancel("far")).await;
    second.wait_for(CANCELLED, 1).await;
}

#[tokio::test]
async fn a_returned_owners_old_message_does_not_displace_the_current_one() {
    let mut scene = scene().await;
    let second = another(&scene, "second").start().await;
    claim(&scene).await;
    scene.holdover.kill().await;
    second.wait_for(OWNER_ABSENT, 1).await;
    admin(&["handover", "--force"], &[&second]).await.assert(0, &["second"]);
    scene.client.send(message("current").key("far").delay(HOUR)).await;
    second.wait_for(PENDING, 1).await;
    scene.start_again().await;

    let both = [&scene.holdover, &second];
    admin(&["handover"], &both).await.assert(2, &["nothing was changed", r#"--to "second""#]);
    admin(&["handover", "--to=second"], &both).await.assert(0, &[]);
    admin(&["handover"], &both).await.assert(0, &[r#""first" owns"#, "Moved 1 "]);
    admin(&["release", "--key=far"], &both).await.assert(0, &[]);
    scene.inbox.expect("current").await;
}
