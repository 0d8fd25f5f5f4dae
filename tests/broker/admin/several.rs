//! The admin commands, with several sidecars.

use reqwest::Method;
use serde_json::json;

use super::operator::bodies;
use super::*;

const TOKEN: &str = "shared-token";

/// Two sidecars in one vhost, of which the scene's consumes the ingress queue.
async fn pair(adjust: impl FnOnce(Settings) -> Settings) -> (Scene, Holdover, [Operator; 2]) {
    let scene = Scene::with(|settings| adjust(settings).set("token", TOKEN).set("instance", "first")).await;
    let settings = scene.settings.clone().set("instance", "second").set("data-dir", &scratch_path("data"));
    let second = settings.start().await;
    let operators = [
        Operator::with_token(&scene.holdover, &scene.settings, TOKEN).await,
        Operator::with_token(&second, &settings, TOKEN).await,
    ];
    (scene, second, operators)
}

async fn on_both([first, second]: &[Operator; 2], command: &str) -> operator::Ran {
    first.run(&format!("{command} --url {} --url {} --token {TOKEN}", first.url, second.url)).await
}

#[tokio::test]
async fn answers_are_merged_and_a_missing_sidecar_is_reported() {
    let (scene, mut second, operators) = pair(|settings| settings).await;
    let start = now_ms() + HOUR;
    let routed = |number: i64| {
        let store = if number % 10 == 0 { "second" } else { "first" };
        message(number.to_string()).routing_key(store).due_at(start + number)
    };
    // More than a page.
    scene.client.send_all((0..1200).map(routed)).await;
    let moved = operators[0].run(&format!("export --routing-key second --token {TOKEN}")).await;
    operators[1].feed(&format!("import --token {TOKEN}"), &moved.stdout).await.assert(0, &["Imported 120"]);
    assert_eq!(operators[0].post("/purge?routing_key=second&approve=true").await["count"], 120);

    assert_eq!(on_both(&operators, "stats --output json").await.json()["exchanges"][0]["pending"], 1200);
    let listed = bodies(&on_both(&operators, "list --output json").await.json_lines());
    assert_eq!(listed, (0..1200).map(|number| number.to_string()).collect::<Vec<_>>());
    assert_eq!(bodies(&on_both(&operators, "list --limit 2 --output json").await.json_lines()), ["0", "1"]);
    assert_eq!(on_both(&operators, "export").await.json_lines().len(), 1200);
    on_both(&operators, "purge --dry-run").await.assert(0, &["1200 messages"]);
    on_both(&operators, "import").await.assert(2, &["a store each"]);

    // A frozen process keeps its port, and answers nothing.
    second.signal(rustix::process::Signal::STOP);
    let [stats, cancel, export] = ["stats --output json", "cancel --key k", "export"].map(|it| on_both(&operators, it));
    let (stats, cancel, export) = tokio::join!(stats, cancel, export);
    operators[0]
        .feed(&format!("import --token {TOKEN}"), &export.assert(4, &[]).stdout)
        .await
        .assert(1, &["cut short"]);
    assert_eq!(stats.assert(4, &["incomplete", &operators[1].url, "unreachable"]).json()["pending"], 1080);
    cancel.assert(4, &[&operators[1].url]);
    second.kill().await;
}

#[tokio::test]
async fn only_the_owner_can_say_that_a_key_is_not_pending() {
    let (scene, _second, operators) = pair(|settings| settings).await;
    scene.client.send(message("held").key("k").delay(HOUR)).await;
    for (method, target) in [(Method::POST, "/cancel?key=k"), (Method::GET, "/messages?key=k")] {
        let (status, problem) = operators[1].call(method, target, "").await;
        assert!(status == 409 && problem["message"].as_str().unwrap().contains("\"first\""), "{problem}");
    }
    on_both(&operators, "show --key k").await.assert(0, &["held"]);
    on_both(&operators, "cancel --key k").await.assert(0, &["Cancelled 1 message"]);
    on_both(&operators, "cancel --key k").await.assert(3, &["not pending"]);
}

#[tokio::test]
async fn a_shared_store_is_counted_once() {
    let database = Postgres::new().await;
    let (scene, _second, operators) = pair(|settings| settings.set("postgres-url", &database.url())).await;
    scene.client.send_all(["a", "b"].map(|key| message(key).key(key).delay(HOUR))).await;
    on_both(&operators, "purge --dry-run").await.assert(0, &["2 messages"]);
    let stats = on_both(&operators, "stats --output json").await.json();
    assert_eq!(json!([stats["pending"], stats["sidecars"][1]["instance"]]), json!([2, "second"]));
    assert_eq!(bodies(&on_both(&operators, "list --output json").await.json_lines()), ["a", "b"]);
    assert_eq!(on_both(&operators, "export").await.json_lines().len(), 2);
    assert_eq!(operators[1].post("/cancel?key=a").await["count"], 1);
}
