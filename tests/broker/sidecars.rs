//! Several sidecars in one vhost, each with a file of its own.

use crate::harness::*;

const OWNER_ABSENT: &str = "holdover_owner_absent";
const CANCELLED: &str = "holdover_cancelled_total";

/// The scene's Holdover is called `first`, and is the active consumer of the ingress queue.
async fn scene() -> Scene {
    Scene::with(|settings| settings.set("instance", "first")).await
}

fn another(scene: &Scene, instance: &str) -> Settings {
    scene.settings.clone().set("instance", instance).set("data-dir", &scratch_path("data"))
}

fn keyed(body: &str, key: &str) -> Message {
    message(body).header("x-delay-key", text(key))
}

fn cancel(key: &str) -> Message {
    keyed("cancel", key).header("x-delay-action", text("cancel"))
}

/// Makes the scene's Holdover the owner, with one message under the key `far`.
async fn claim(scene: &Scene) {
    scene.client.send(keyed("far", "far").delay(HOUR)).await;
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
async fn keyed_operations_keep_their_order_when_the_standby_takes_over() {
    let mut scene = scene().await;
    let second = another(&scene, "second").start().await;
    scene.holdover.signal(rustix::process::Signal::STOP);
    // More than the frozen sidecar can prefetch, so some are handed back and some were never handed out.
    let due = now_ms() + 500;
    let versions = (0..1200).map(|version| keyed(&version.to_string(), "kept").due_at(due));
    scene
        .client
        .send_all([keyed("gone", "gone").due_at(due)].into_iter().chain(versions).chain([cancel("gone")]))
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
    scene.client.send(keyed("again", "key").delay(1)).await;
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
