//! `holdover migrate`.
//!
//! The plugin is in no broker package. So that exchanges of its type can exist, one test registers its name for the
//! broker's own fanout type. Messages that the plugin holds are beyond these tests.

use holdover::topology::declare::{self, Front};
use holdover::topology::inlet::{Beacon, Inlet};
use lapin::ExchangeKind;
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use serde_json::{Value, json};

use crate::harness::*;

const DELAYED: &str = "订单 a/b";

fn exchange(name: &str, kind: &str, auto_delete: bool, arguments: Value) -> Value {
    json!({ "name": name, "type": kind, "durable": true, "auto_delete": auto_delete, "internal": false, "arguments": arguments })
}

fn binding(source: &str, kind: &str, destination: &str, key: &str, arguments: Value) -> Value {
    json!({ "source": source, "destination_type": kind, "destination": destination, "routing_key": key, "arguments": arguments })
}

/// `events` is auto-delete, and has no other binding to keep it alive.
fn with_the_plugin() -> Value {
    json!({
        "exchanges": [
            exchange(DELAYED, "x-delayed-message", false, json!({ "x-delayed-type": "topic", "alternate-exchange": "amq.fanout" })),
            exchange("events", "fanout", true, json!({})),
        ],
        "queues": [{ "name": QUEUE, "durable": true, "auto_delete": false, "arguments": {} }],
        "bindings": [
            binding(DELAYED, "queue", QUEUE, "order.*", json!({ "weight": 3 })),
            binding("events", "exchange", DELAYED, "", json!({})),
        ],
        "policies": [{ "name": "spare", "pattern": "^订单", "apply-to": "exchanges", "priority": 0, "definition": { "alternate-exchange": "amq.topic" } }],
    })
}

/// All exchanges and bindings, transient ones included, in a form that two vhosts can share.
async fn topology(vhost: &Vhost) -> Vec<String> {
    let mut lines = Vec::new();
    for (kind, columns) in [
        ("exchanges", "name,type,durable,auto_delete,internal,arguments,policy"),
        ("bindings", "source,destination,destination_type,routing_key,arguments"),
    ] {
        let listed: Vec<Value> = vhost.admin().get(&[kind, &vhost.name]).await.unwrap();
        let line = |item: &Value| json!(columns.split(',').map(|column| &item[column]).collect::<Vec<_>>()).to_string();
        lines.extend(listed.iter().map(line));
    }
    lines.sort();
    lines
}

async fn migrate(url: &str, flags: &[&str]) -> Exit {
    run(&[&["migrate", "--management-url", url], flags].concat(), &[]).await
}

/// A vhost with the plugin's exchange, and a client whose exclusive queue is bound to it.
async fn populated(broker: &Broker) -> (Vhost, Client) {
    let vhost = Vhost::on(broker).await;
    vhost.import(&with_the_plugin()).await;
    let client = vhost.client().await;
    client.channel.queue_declare("mine".into(), QueueDeclareOptions::exclusive(), table([])).await.unwrap();
    client.bind("mine", DELAYED, "mine").await;
    (vhost, client)
}

/// Runs the application as it was: it publishes through the binding into the exchange, then declares it and publishes.
async fn assert_it_delays(vhost: &Vhost) {
    vhost.tag_user("management").await;
    let api = format!("--management-url=http://127.0.0.1:{}", vhost.ports.management);
    let doctor = run(&["doctor", "--amqp-url", &vhost.url(), &api], &[]).await;
    doctor.assert(1, &[&format!("nothing consumes \"holdover.in.{DELAYED}\"")]);
    let holdover = Settings::new(&vhost.url()).start().await;
    let client =
        Client::connect(&format!("amqp://guest:guest@{}/{}", holdover.address("amqp").await, vhost.name)).await;
    let mut inbox = client.consume(QUEUE).await;
    let sent = client.send(message("undeclared").to("events").routing_key("order.new").delay(300)).await;
    inbox.expect("undeclared").await.assert_not_before(sent + 300);

    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    let arguments = table([("x-delayed-type", text("topic")), ("alternate-exchange", text("amq.fanout"))]);
    let kind = ExchangeKind::Custom("x-delayed-message".into());
    client.channel.exchange_declare(DELAYED.into(), kind, durable, arguments).await.unwrap();
    for exchange in [DELAYED, "events"] {
        let sent = client.send(message(exchange).to(exchange).routing_key("order.new").delay(300)).await;
        inbox.expect(exchange).await.assert_on_time(sent + 300);
    }
}

/// One test, since it needs a node of its own.
#[tokio::test]
async fn a_live_broker_is_converted_wherever_the_migration_is_interrupted() {
    let broker = Broker::exclusive().await;
    broker
        .ctl(&["eval", r#"rabbit_registry:register(exchange, <<"x-delayed-message">>, rabbit_exchange_type_fanout)."#])
        .await;
    let converted = converts_without_a_fault(&broker).await;
    finishes_after_any_interruption(&broker, &converted).await;
    leaves_out_a_binding_whose_queue_has_gone(&broker).await;
    changes_nothing_if_one_exchange_cannot_be_converted(&broker).await;
    broker.ctl(&["eval", r#"rabbit_registry:unregister(exchange, <<"x-delayed-message">>)."#]).await;
}

async fn converts_without_a_fault(broker: &Broker) -> Vec<String> {
    let (vhost, _client) = populated(broker).await;
    let (url, before) = (vhost.admin_url(), topology(&vhost).await);
    let doctor = run(&["doctor", "--amqp-url", &vhost.url(), "--management-url", &url], &[]).await;
    assert!(doctor.output.contains("is still the plugin's"), "{}", doctor.output);
    migrate(&url, &["--dry-run"]).await.assert(0, &["would convert", DELAYED, "topic", "3 binding(s)"]);
    migrate(&url, &["--exchange=other"]).await.assert(0, &["found no"]);
    migrate(&url, &["--vhost=/"]).await.assert(0, &["found no"]);
    assert_eq!(topology(&vhost).await, before);

    migrate(&url, &[]).await.assert(0, &["1 exchange(s) converted"]);
    let after = topology(&vhost).await;
    let inlet = format!(r#"["events","holdover.in.{DELAYED}""#);
    for line in before {
        let expected = line.replace("x-delayed-message", "topic").replace(&format!(r#"["events","{DELAYED}""#), &inlet);
        assert!(after.contains(&expected), "no {expected} in {after:#?}");
    }
    migrate(&url, &[]).await.assert(0, &["found no"]);
    assert_eq!(topology(&vhost).await, after);
    assert_it_delays(&vhost).await;
    after
}

async fn finishes_after_any_interruption(broker: &Broker, converted: &[String]) {
    for changes in 1.. {
        let (vhost, _client) = populated(broker).await;
        let first = migrate(&vhost.admin_url_lasting(changes).await, &[]).await;
        if first.code != Some(0) {
            first.assert(1, &["Run the same command again"]);
            migrate(&vhost.admin_url(), &[]).await.assert(0, &[]);
        }
        assert_eq!(topology(&vhost).await, converted, "after {changes} changes");
        let parameters: Value = vhost.admin().get(&["global-parameters"]).await.unwrap();
        assert!(!parameters.to_string().contains("holdover"), "{parameters}");
        if first.code == Some(0) {
            return assert!(changes > 3, "the interruptions did not happen");
        }
    }
}

async fn leaves_out_a_binding_whose_queue_has_gone(broker: &Broker) {
    let (vhost, client) = populated(broker).await;
    migrate(&vhost.admin_url_lasting(3).await, &[]).await.assert(1, &[]);
    assert_eq!(vhost.admin().exchange(&vhost.name, DELAYED).await.unwrap(), None);
    let doctor = run(&["doctor", "--amqp-url", &vhost.url(), "--management-url", &vhost.admin_url()], &[]).await;
    doctor.assert(1, &["was interrupted", "fix: holdover migrate"]);
    client.delete_queue("mine").await;
    migrate(&vhost.admin_url(), &[]).await.assert(0, &["left out the binding", "mine", "1 exchange(s) converted"]);
    assert!(topology(&vhost).await.iter().any(|line| line.contains("order.*")));
}

async fn changes_nothing_if_one_exchange_cannot_be_converted(broker: &Broker) {
    let (vhost, client) = populated(broker).await;
    let long = exchange(&"x".repeat(250), "x-delayed-message", false, json!({ "x-delayed-type": "direct" }));
    vhost.import(&json!({ "exchanges": [long] })).await;
    let binary = table([("tag", lapin::types::AMQPValue::LongString(vec![0xff].into()))]);
    client.channel.queue_bind(QUEUE.into(), DELAYED.into(), "".into(), Default::default(), binary).await.unwrap();
    let before = topology(&vhost).await;
    migrate(&vhost.admin_url(), &[]).await.assert(1, &["nothing was changed", "243 bytes", "binary argument"]);
    assert_eq!(topology(&vhost).await, before);
}

#[tokio::test]
async fn a_user_who_is_no_administrator_is_told_so() {
    let vhost = Vhost::new().await;
    vhost.tag_user("management").await;
    let url = format!("http://127.0.0.1:{}", vhost.ports.management);
    migrate(&url, &["--amqp-url", &vhost.url()]).await.assert(1, &[&vhost.user, "set_user_tags"]);
    run(&["migrate"], &[]).await.assert(2, &["--management-url", "--definitions"]);
}

async fn rewrite(contents: impl AsRef<[u8]>) -> String {
    let path = scratch_file(contents);
    run(&["migrate", "--definitions", &path, "--into", &path], &[]).await.assert(0, &[]);
    std::fs::read_to_string(path).unwrap()
}

#[tokio::test]
async fn a_stock_broker_imports_a_converted_file_and_has_what_holdover_would_declare() {
    let converted = rewrite(with_the_plugin().to_string()).await;
    assert_eq!(rewrite(&converted).await, converted);
    assert_eq!(rewrite(format!("\u{feff}{:#}", with_the_plugin()).replace('\n', "\r\n")).await, converted);

    let (imported, declared) = (Vhost::new().await, Vhost::new().await);
    imported.import(&serde_json::from_str(&converted).unwrap()).await;
    let plain = with_the_plugin().to_string().replace("x-delayed-message", "topic");
    let mut plain: Value = serde_json::from_str(&plain).unwrap();
    plain["bindings"].as_array_mut().unwrap().pop();
    declared.import(&plain).await;
    let (inlet, front) = (Inlet::of(DELAYED), format!("holdover.to.{DELAYED}"));
    for vhost in [&declared, &imported] {
        // Declaring the inlet over the imported one fails if a queue's arguments differ.
        let control = vhost.control().await;
        inlet.declare(&control).await.unwrap();
        declare::front(&control, &front, Front::Closed { durable: true }).await.unwrap();
    }
    Beacon::of(DELAYED).declare(&declared.control().await).await.unwrap();
    declare::tie(&declared.control().await, &front, DELAYED).await.unwrap();
    declared.import(&json!({ "bindings": [binding("events", "exchange", &inlet.name, "", json!({}))] })).await;
    assert_eq!(topology(&imported).await, topology(&declared).await);
    Beacon::of(DELAYED).declare(&imported.control().await).await.unwrap();
    assert_it_delays(&imported).await;
}

#[tokio::test]
async fn a_file_of_many_vhosts_keeps_them_apart_and_all_else_as_it_was() {
    let in_vhost = |vhost: &str, mut entry: Value| {
        entry["vhost"] = vhost.into();
        entry
    };
    let original = json!({
        "users": [{ "name": "app", "password_hash": "abc", "tags": [] }],
        "exchanges": [
            in_vhost("a", exchange("x", "x-delayed-message", false, json!({ "x-delayed-type": "direct" }))),
            in_vhost("b", exchange("x", "fanout", false, json!([]))),
        ],
        "bindings": [
            in_vhost("a", binding("amq.topic", "queue", "x", "", json!({}))),
            in_vhost("a", binding("x", "exchange", "x", "", json!({}))),
            in_vhost("b", binding("amq.topic", "exchange", "x", "", json!({}))),
        ],
    });
    let mut converted: Value = serde_json::from_str(&rewrite(original.to_string()).await).unwrap();
    let front = converted["exchanges"].as_array_mut().unwrap().pop().unwrap();
    let tie = converted["bindings"].as_array_mut().unwrap().pop().unwrap();
    assert_eq!(
        [&front["vhost"], &front["name"], &tie["vhost"], &tie["source"]],
        ["a", "holdover.to.x", "a", "holdover.to.x"]
    );
    assert_eq!(converted.to_string(), original.to_string().replace("x-delayed-message", "direct"));
}

#[tokio::test]
async fn a_bad_file_is_refused_with_the_cause_and_left_alone() {
    let untyped =
        json!({ "exchanges": [exchange("x", "x-delayed-message", false, json!({ "x-delayed-type": "Direct" }))] })
            .to_string();
    let cases: [(&[u8], &str); 6] = [
        (b"{\n\"exchanges\": [,]}", "line 2"),
        (b"\xff\xfe{\0}\0", "not UTF-8"),
        (br#"{"name": "a package"}"#, "export_definitions"),
        (br#"{"exchanges": {}}"#, "not a list"),
        (br#"{"bindings": [{"source": "x"}]}"#, "entry 1 of \"bindings\""),
        (untyped.as_bytes(), "x-delayed-type"),
    ];
    for (contents, cause) in cases {
        let path = scratch_file(contents);
        run(&["migrate", "--definitions", &path, "--into", &path], &[]).await.assert(1, &[cause]);
        assert_eq!(std::fs::read(path).unwrap(), contents);
    }
}
