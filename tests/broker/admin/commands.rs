//! The admin commands, with one sidecar.

use serde_json::json;

use super::operator::{BINARY, bodies, finish};
use super::*;

#[tokio::test]
async fn tables_show_users_text_as_text() {
    let (scene, operator) = scene().await;
    scene.client.send(message("你好\x1b[2J").key("订单-7").routing_key("a.b").delay(HOUR)).await;
    let escaped = "你好\\u{1b}[2J";
    operator.run("show --key 订单-7").await.assert(0, &["pending", "a.b", "header x-delay", "-3600000", escaped]);
    operator.run("list").await.assert(0, &["ROUTING KEY", "订单-7", "in 59m", escaped]);
    operator.run("stats").await.assert(0, &["PENDING", &scene.vhost.name, EXCHANGE]);
    assert_eq!(operator.run("show --key 订单-7 --output json").await.json()["body"], "你好\x1b[2J");
}

#[tokio::test]
async fn exit_codes_tell_done_from_not_pending_from_misuse() {
    let (mut scene, operator) = scene().await;
    scene.client.send(message("close order").key("order-7").delay(HOUR)).await;
    operator.run("cancel --exchange orders").await.assert(2, &["--key", "purge"]);
    operator.run("cancel --key=").await.assert(2, &["key", "empty"]);
    operator.run("cancel --key order-7 --exchange other").await.assert(3, &["not pending"]);
    operator.run("cancel --key order-7 --exchange orders").await.assert(0, &["Cancelled 1 message"]);
    assert_eq!(operator.run("cancel --key order-7 --output json").await.assert(3, &[]).json()["count"], 0);
    operator.run("cancel --key order-7 --idempotently").await.assert(0, &["Cancelled 0 messages"]);
    operator.run("show --key order-7").await.assert(3, &["no such message"]);
    let with_login = operator.run("stats --url http://me:hunter2@127.0.0.1").await;
    assert!(!with_login.assert(2, &["--url"]).exit.output.contains("hunter2"));
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn the_config_file_of_the_sidecar_serves_the_commands_too() {
    let (scene, operator) = scene().await;
    let (data, address) = (scene.settings.get("data-dir"), &operator.address);
    let config = scratch_file(format!("data_dir = {data:?}\nhttp_listen = {address:?}\nlog_level = \"warn\"\n"));
    run(&["parked", "list"], &[("HOLDOVER_CONFIG", &config)]).await.assert(0, &["No messages"]);
}

#[tokio::test]
async fn a_message_is_delivered_once_at_its_new_time() {
    let (mut scene, operator) = scene().await;
    scene.client.send_all(["moved", "freed"].map(|name| message(name).key(name).delay(HOUR))).await;
    for _ in 0..2 {
        let ran = operator.run(&format!("reschedule --key moved --at {}", (now_ms() / HOUR + 9) * HOUR)).await;
        ran.assert(0, &["Rescheduled 1 message"]);
    }
    let asked = now_ms();
    operator.run("reschedule --key moved --to 700ms").await.assert(0, &[]);
    scene.inbox.expect("moved").await.assert_not_before(asked + 700);

    let id = operator.run("list --output json --key freed").await.json()["id"].as_str().unwrap().to_owned();
    operator.run(&format!("release --id {id}")).await.assert(0, &["Released 1 message"]);
    assert_eq!(scene.inbox.expect("freed").await.id(), id);
    scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn a_purge_needs_approval_reports_its_count_and_stays_in_its_vhost() {
    let (home, other) = (Vhost::new().await, Vhost::new().await);
    other.permit(&home.user, [".*"; 3]).await;
    let config = scratch_file(format!("[vhost.{:?}]\ndelayed_exchange = [\"orders:topic\"]\n", other.name));
    let scene = Scene::in_vhost(home, |settings| settings.set("config", &config)).await;
    let operator = Operator::of(&scene.holdover, &scene.settings).await;
    let three = || ["a", "b", "c"].map(|key| message(key).key(key).delay(HOUR));
    other.client().await.send_all(three()).await;
    scene.client.send_all(three()).await;

    operator.run("purge").await.assert(2, &["would purge 3 messages", "--approve"]);
    operator.run("purge --dry-run").await.assert(0, &["Would purge 3 messages"]);
    let at_a_terminal = async |answer: &str| {
        let mut terminal = operator.command("python3");
        terminal.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])", BINARY, "purge"]);
        finish(terminal, answer.as_bytes()).await
    };
    at_a_terminal("\n").await.assert(0, &["will purge 3 messages", "nothing was changed"]);
    at_a_terminal("y\n").await.assert(0, &["Purged 3 messages"]);

    operator.run(&format!("cancel --key a --vhost {}", other.name)).await.assert(0, &["Cancelled 1"]);
    let stats = operator.run("stats --output json").await.json();
    assert_eq!(json!([stats["pending"], stats["exchanges"][0]["vhost"]]), json!([2, other.name]));
    let purged = operator.run(&format!("purge --vhost {} --approve --output json", other.name)).await;
    assert_eq!(purged.json()["count"], 2);
}

#[tokio::test]
async fn a_pause_holds_one_exchange_across_a_restart() {
    let (mut scene, operator) = scene_with_dead_end().await;
    let mut other_inbox = scene.client.subscribe("other", "lost", "#").await;
    operator.run("pause --exchange orders").await.assert(0, &["Paused"]);
    scene.client.send_all([message("first").delay(1), message("second").delay(2)]).await;
    assert_eq!(operator.post("/purge?dry_run=true").await["count"], 2);
    scene.holdover.kill().await;
    scene.start_again().await;

    scene.client.send(message("unaffected").to(DEAD_END).delay(100)).await;
    other_inbox.expect("unaffected").await;
    let operator = Operator::of(&scene.holdover, &scene.settings).await;
    operator.run("stats").await.assert(0, &["paused"]);
    let resumed = now_ms();
    operator.run("resume --exchange orders").await.assert(0, &["Resumed", "2 messages"]);
    scene.inbox.expect("first").await.assert_not_before(resumed);
    scene.inbox.expect("second").await;
}

#[tokio::test]
async fn parked_messages_are_listed_replayed_dropped_and_cancelled() {
    let (scene, operator) = scene_with_dead_end().await;
    scene.client.send_all(["replayed", "cancelled"].map(|name| message(name).key(name).to(DEAD_END).delay(1))).await;
    scene.client.send_all([message("dropped").header("x-delay", text("abc")), message("pending").delay(HOUR)]).await;
    scene.holdover.wait_for(PARKED, 3).await;
    operator.run("parked list").await.assert(0, &["unroutable: ", "invalid: x-delay \"abc\""]);
    assert_eq!(operator.bodies("/parked?reason=invalid").await, ["dropped"]);
    assert_eq!(bodies(&operator.run("list --state pending --output json").await.json_lines()), ["pending"]);

    operator.run("release --key cancelled").await.assert(3, &["not pending"]);
    operator.run("cancel --key cancelled").await.assert(0, &["Cancelled 1"]);
    let mut inbox = scene.client.subscribe("found", "lost", "#").await;
    operator.run("parked replay --exchange lost").await.assert(0, &["Replayed 1 message"]);
    inbox.expect("replayed").await;
    operator.run("parked drop").await.assert(2, &["--approve"]);
    operator.run("parked drop --approve").await.assert(0, &["Dropped 1 message"]);
    scene.holdover.wait_for(PENDING, 1).await;
    assert_eq!(operator.bodies("/messages").await, ["pending"]);
}

#[tokio::test]
async fn bash_completes_commands_and_flags() {
    let script = r#"source <("$0" completions bash); COMP_WORDS=(holdover parked drop --app); COMP_CWORD=3
        _holdover holdover --app drop; echo "${COMPREPLY[@]}""#;
    let mut bash = sandbox::command("bash");
    bash.args(["-c", script, BINARY]);
    assert_eq!(finish(bash, b"").await.stdout, b"--approve\n");
}
