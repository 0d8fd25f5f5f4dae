//! `holdover doctor`. Where a fix is a command, the test runs it as printed.

use lapin::types::AMQPValue;
use serde_json::{Value, json};

use crate::harness::*;

struct Report {
    code: i32,
    findings: Vec<Value>,
}

/// Keeps what is about this vhost or about none, since other tests have theirs on the same broker.
async fn doctor(vhost: &Vhost, flags: &[&str]) -> Report {
    let (url, data) = (vhost.url(), scratch_path("data"));
    let variables = [("HOLDOVER_DATA_DIR", &*data), ("HOLDOVER_MIN_FREE_DISK", "1MiB"), ("HOLDOVER_AMQP_URL", &url)];
    let exit = run(&[&["doctor", "--output=json"], flags].concat(), &variables).await;
    let report: Value = serde_json::from_str(exit.output.lines().next().unwrap()).expect(&exit.output);
    assert_eq!(report["version"], 1);
    Report { code: exit.code.unwrap(), findings: report["findings"].as_array().unwrap().clone() }
}

/// Holdover's own user, who sees no other test's vhost.
async fn management_flag(vhost: &Vhost, tags: &str) -> String {
    vhost.tag_user(tags).await;
    format!("--management-url=http://127.0.0.1:{}", vhost.ports.management)
}

/// Waits for the level of the policy check, since RabbitMQ 3 shows policies seconds late.
async fn doctor_once_policies_are(level: &str, vhost: &Vhost, flags: &[&str]) -> Report {
    wait::eventually(&format!("policies to be {level}"), async || {
        let report = doctor(vhost, flags).await;
        let levels: Vec<_> = report.of("policies").iter().map(|finding| finding["level"].clone()).collect();
        let is_settled = !levels.is_empty() && levels.iter().all(|seen| seen == level);
        is_settled.then_some(report).ok_or(format!("{levels:?}"))
    })
    .await
}

impl Report {
    fn of(&self, check: &str) -> Vec<&Value> {
        self.findings.iter().filter(|finding| finding["check"] == check).collect()
    }

    #[track_caller]
    fn assert_ok(&self, checks: &[&str]) {
        for check in checks {
            let levels: Vec<_> = self.of(check).iter().map(|finding| &finding["level"]).collect();
            assert_eq!(levels, ["ok"], "{check}: {:#?}", self.findings);
        }
    }

    /// The fix of the finding that has all of `words`.
    #[track_caller]
    fn fix(&self, level: &str, check: &str, words: &[&str]) -> String {
        let says = |finding: &&Value| words.iter().all(|word| finding["text"].as_str().unwrap().contains(word));
        let found = self.of(check).into_iter().filter(says).find(|finding| finding["level"] == level);
        let found = found.unwrap_or_else(|| panic!("no {level} {check} {words:?} in {:#?}", self.findings));
        found["fix"].as_str().unwrap().into()
    }
}

async fn apply(fix: &str) {
    for command in fix.split("; ") {
        let words = shlex::split(command).unwrap();
        assert_eq!(words[0], "rabbitmqctl");
        Broker::shared().await.ctl(&words[1..].iter().map(String::as_str).collect::<Vec<_>>()).await;
    }
}

#[tokio::test]
async fn a_sound_setup_passes_and_is_left_as_it_was() {
    let mut scene = Scene::new().await;
    scene.client.wait_for_queue(INGRESS, |queue| queue.consumer_count() > 0).await;
    let api = management_flag(&scene.vhost, "management,impersonator").await;
    let definitions = async || {
        let mut all: Value = scene.vhost.admin().get(&["definitions", &scene.vhost.name]).await.unwrap();
        // Holdover may still be probing the broker's clock, through an exchange that comes and goes.
        for list in all.as_object_mut().unwrap().values_mut().filter_map(Value::as_array_mut) {
            list.retain(|entry| !entry.to_string().contains("holdover.probe."));
        }
        all
    };
    let before = definitions().await;
    let report = doctor_once_policies_are("ok", &scene.vhost, &[&api, "--delayed-exchange=orders"]).await;
    report.assert_ok(&["disk", "connection", "management", "plugin", "permissions", "ingress", "owner"]);
    report.assert_ok(&["exchanges", "adoption", "impersonator", "policies", "routes"]);
    assert_eq!((report.code, definitions().await), (0, before));
    scene.assert_nothing_more_arrives().await;
    assert_eq!(scene.holdover.metric(PARKED).await, 0.0);
}

#[tokio::test]
async fn without_the_management_api_it_checks_the_rest_and_says_what_it_left_out() {
    let scene = Scene::new().await;
    let report = doctor(&scene.vhost, &["--delayed-exchange=orders", "--delayed-exchange=订单"]).await;
    report.assert_ok(&["connection", "permissions"]);
    assert!(report.fix("skip", "management", &["policies"]).contains("--management-url"));
    assert!(report.fix("fail", "exchanges", &["订单", "does not exist"]).contains("--delayed-exchange="));
    assert_eq!(report.code, 1);

    apply(&report.fix("warn", "impersonator", &["lacks the impersonator tag"])).await;
    doctor(&scene.vhost, &[]).await.assert_ok(&["impersonator"]);
}

#[tokio::test]
async fn the_permissions_that_it_prints_are_enough_to_run_on() {
    let vhost = Vhost::new().await;
    vhost.permit(&vhost.user, ["^$", "^$", "^$"]).await;
    let report = doctor(&vhost, &["--delayed-exchange=orders"]).await;
    report.fix("warn", "ingress", &["has not run here yet"]);
    apply(&report.fix("fail", "permissions", &[r#"configure on "holdover.ingress""#, r#"write on "orders""#])).await;
    doctor(&vhost, &["--delayed-exchange=orders"]).await.assert_ok(&["permissions"]);

    let mut scene = Scene::in_vhost(vhost, |settings| settings).await;
    scene.assert_delays_work().await;
    scene.vhost.permit(&scene.vhost.user, [".*", ".*", "ingress|relay|orders"]).await;
    let report = doctor(&scene.vhost, &["--delayed-exchange=orders"]).await;
    report.fix("fail", "permissions", &[r#"lacks read on "holdover.expired""#]);
}

#[tokio::test]
async fn a_policy_that_could_drop_ingress_messages_is_named_and_overridden() {
    let scene = Scene::new().await;
    let api = management_flag(&scene.vhost, "management").await;
    let policy = json!({ "pattern": ".*", "apply-to": "queues", "definition": { "message-ttl": 60000 } });
    scene.vhost.admin().put(&["policies", &scene.vhost.name, "short lives"], &policy).await.unwrap();
    let report = doctor_once_policies_are("fail", &scene.vhost, &[&api]).await;
    apply(&report.fix("fail", "policies", &["holdover.", "short lives", "message-ttl = 60000"])).await;
    doctor_once_policies_are("ok", &scene.vhost, &[&api]).await;
}

#[tokio::test]
async fn routes_around_the_delay_and_queues_to_adopt_are_listed() {
    let scene = Scene::new().await;
    let api = management_flag(&scene.vhost, "policymaker").await;
    let dead_letters = |exchange| ("x-dead-letter-exchange", text(exchange));
    let client = &scene.client;
    client
        .declare_queue(
            "wait 30m",
            table([dead_letters("amq.direct"), ("x-message-ttl", AMQPValue::LongInt(1_800_000))]),
        )
        .await;
    for (queue, exchange) in [("direct", EXCHANGE), ("proper", FRONT), ("closed", "holdover.to.other")] {
        client.declare_queue(queue, table([dead_letters(exchange)])).await;
    }
    let _consumer = client.consume("direct").await;
    scene.vhost.import(&json!({
        "exchanges": [{ "name": "events", "type": "fanout", "durable": true, "auto_delete": false, "arguments": {} }],
        "bindings": [{ "source": "events", "destination": EXCHANGE, "destination_type": "exchange", "routing_key": "", "arguments": {} }],
        "policies": [{ "name": "spare", "pattern": "^events$", "apply-to": "exchanges", "priority": 0, "definition": { "alternate-exchange": EXCHANGE } }],
    })).await;

    let report =
        doctor(&scene.vhost, &[&api, "--delayed-exchange=orders", "--adopt-queue=proper", "--adopt-queue=inbox"]).await;
    assert!(report.fix("warn", "routes", &[r#"queue "direct" dead-letters"#]).contains(FRONT));
    assert!(report.fix("warn", "routes", &[r#"exchange "events" passes"#]).contains(FRONT));
    assert!(report.fix("warn", "routes", &[r#""events" is bound"#]).contains("AMQP port"));
    assert!(report.fix("fail", "routes", &[r#"queue "closed""#]).contains("--delayed-exchange=other"));
    assert_eq!(report.of("routes").len(), 4);
    assert!(report.fix("note", "adoption", &["wait 30m", "after 30m"]).ends_with("--adopt-queue='wait 30m'"));
    report.fix("note", "adoption", &["closed", "own expiration"]);
    report.fix("fail", "adoption", &["inbox", "no dead-letter exchange"]);
    assert_eq!(report.of("adoption").len(), 3);
}

#[tokio::test]
async fn an_absent_owner_is_a_failure() {
    let mut scene = Scene::with(|settings| settings.set("instance", "first")).await;
    scene.client.send(message("keyed").delay(HOUR).key("k")).await;
    scene.holdover.wait_for(PENDING, 1).await;
    doctor(&scene.vhost, &[]).await.assert_ok(&["owner"]);
    scene.holdover.stop().await;
    scene.client.wait_for_queue(INGRESS, |queue| queue.consumer_count() == 0).await;
    assert!(doctor(&scene.vhost, &[]).await.fix("fail", "owner", &["first", "absent"]).contains("handover --force"));
}

#[tokio::test]
async fn a_bad_login_a_dead_node_and_a_full_disk_each_get_their_fix() {
    let vhost = Vhost::new().await;
    let relay = Relay::to(vhost.ports.amqp).await;
    relay.cut();
    let urls = [vhost.url_at(relay.port), vhost.url().replace(&vhost.password, "wrong")];
    let api = format!("--management-url=http://127.0.0.1:{}", vhost.ports.management);
    let exit =
        run(&["doctor", "--amqp-url", &urls[0], "--amqp-url", &urls[1], "--min-free-disk=1EiB", &api], &[]).await;
    exit.assert(1, &["FAIL  disk", "fix: free or add space", "fix: check the user name and password"]);
    exit.assert(1, &[&format!("127.0.0.1:{}", relay.port), "FAIL  management", "4 check(s) failed"]);
}
