//! The dashboard, the alerts and the metrics page, against what a real Prometheus finds in real sidecars.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::harness::wait::eventually;
use crate::harness::{Client, HOUR, PENDING, Postgres, Scene, message, scratch_file, scratch_path, text};
use crate::rig::{Namespace, Prometheus, Tool, find, items, path, read, setting, string};

fn dashboard() -> Value {
    serde_json::from_str(&read("grafana/dashboard.json")).unwrap()
}

/// Fills in variables as Grafana does: these as given, and the rest as "All".
fn interpolate(query: &str, chosen: &[(&str, &str)]) -> String {
    let mut query = query.replace("$__rate_interval", "5s");
    for variable in items(&dashboard()["templating"]["list"]).iter().filter(|it| it["type"] == "query") {
        let name = string(&variable["name"]);
        let choice = chosen.iter().find(|(chosen, _)| *chosen == name);
        query = query.replace(&format!("${name}"), choice.map_or(string(&variable["allValue"]), |(_, value)| value));
    }
    query
}

fn query_of(title: &str, chosen: &[(&str, &str)]) -> String {
    let dashboard = dashboard();
    let panel = items(&dashboard["panels"]).iter().find(|panel| panel["title"] == title).unwrap();
    interpolate(string(&panel["targets"][0]["expr"]), chosen)
}

/// Leaves 3 messages pending and 1 parked.
async fn fill(scene: &Scene) {
    scene.client.send_all((0..3).map(|_| message("later").delay(HOUR))).await;
    scene.client.send(message("unreadable").header("x-delay", text("soon"))).await;
}

/// Sends short delays through a sidecar's AMQP port, without end.
async fn keep_busy(scene: &Scene) {
    let client = Client::connect(&scene.holdover.port_url(&scene.vhost).await).await;
    let mut inbox = client.subscribe("busy", "busy", "#").await;
    loop {
        client.send(message("soon").to("busy").delay(20)).await;
        inbox.expect("soon").await;
    }
}

#[tokio::test]
async fn every_query_finds_data_and_a_shared_backlog_counts_once() {
    let database = Postgres::new().await;
    let config = scratch_file("adopt_queue = ['wait']\nqueue.wait.dead_letter_exchange = 'orders'");
    let local = Scene::with(|settings| settings.and("delayed-exchange", "busy:topic").set("config", &config)).await;
    let shared = Scene::with(|settings| settings.set("postgres-url", &database.url()).set("instance", "one")).await;
    let twin = shared.settings.clone().set("instance", "two").set("data-dir", &scratch_path("data")).start().await;
    fill(&local).await;
    fill(&shared).await;
    twin.wait_for(PENDING, 3).await;
    let targets =
        [local.holdover.address("http").await, shared.holdover.address("http").await, twin.address("http").await];
    let prometheus =
        Prometheus::scraping(&[("shop/holdover", &targets[..1]), ("shop/shared-holdover", &targets[1..])]).await;

    let checks = async {
        prometheus.wait_for(&format!("sum({PENDING}{{exchange='orders'}})"), |sum| sum == [9.0]).await;
        prometheus.wait_for(&query_of("Pending", &[("exchange", "orders")]), |sum| sum == [6.0]).await;
        prometheus.wait_for(&query_of("Parked", &[]), |sum| sum == [2.0]).await;
        prometheus.wait_for(&query_of("Pending", &[("vhost", &shared.vhost.name)]), |sum| sum == [3.0]).await;
        prometheus.wait_for(&query_of("Pending", &[("instance", &targets[2])]), |sum| sum == [3.0]).await;
        assert_dashboard_finds_data(&prometheus).await;
        assert_alerts_find_data(&prometheus).await;
        assert_metrics_page_is_true(&prometheus).await;
    };
    tokio::select! {
        () = checks => {}
        () = keep_busy(&local) => {}
    }
}

async fn assert_dashboard_finds_data(prometheus: &Prometheus) {
    let dashboard = dashboard();
    for panel in items(&dashboard["panels"]).iter().filter(|panel| panel["type"] != "row") {
        assert!(!items(&panel["targets"]).is_empty(), "{panel}");
        for target in items(&panel["targets"]) {
            prometheus.wait_for(&interpolate(string(&target["expr"]), &[]), |_| true).await;
        }
    }
    for variable in items(&dashboard["templating"]["list"]).iter().filter(|it| it["type"] == "query") {
        let arguments = string(&variable["query"]).strip_prefix("label_values(").unwrap().trim_end_matches(')');
        let (series, label) = arguments.rsplit_once(", ").unwrap();
        let values = prometheus.api(&format!("label/{label}/values"), &[("match[]", &interpolate(series, &[]))]).await;
        assert!(!items(&values).is_empty(), "{variable}");
    }
}

async fn assert_alerts_find_data(prometheus: &Prometheus) {
    let (rules, runbook) = (prometheus.api("rules", &[]).await, read("docs/runbook.md"));
    let rules = items(&rules["groups"][0]["rules"]);
    assert_eq!(rules.len(), runbook.matches("\n## Holdover").count());
    for rule in rules {
        let name = string(&rule["name"]);
        assert!(runbook.contains(&format!("\n## {name}\n")), "{name} is not in the runbook");
        assert_eq!(rule["annotations"]["runbook"], format!("docs/runbook.md#{}", name.to_lowercase()));
        assert!(read("grafana/alerts.test.yml").contains(&format!("alertname: {name}\n")), "{name} has no unit test");
        // With `bool`, a comparison keeps the healthy series too.
        let query = string(&rule["query"]);
        let query =
            [" > ", " < ", " == "].iter().fold(query.to_owned(), |it, op| it.replace(op, &format!("{op}bool ")));
        prometheus.wait_for(&query, |_| true).await;
    }
    prometheus.wait_for("count(ALERTS{alertname='HoldoverMessagesParked'})", |count| count == [2.0]).await;
}

/// The page's tables have a row for each metric: its name, its type and its labels.
async fn assert_metrics_page_is_true(prometheus: &Prometheus) {
    let page = read("docs/metrics.md");
    let rows = page.lines().filter(|line| line.starts_with("| `holdover_")).map(|line| line.replace('`', ""));
    let documented: BTreeSet<_> = rows.map(|row| row.split(" |").take(3).collect::<Vec<_>>().join(" |")).collect();
    eventually("docs/metrics.md to agree with the metrics", async || {
        let kinds: BTreeMap<String, Value> = serde_json::from_value(prometheus.api("metadata", &[]).await).unwrap();
        let mut actual = BTreeSet::new();
        for (name, about) in kinds.iter().filter(|(name, _)| name.starts_with("holdover_")) {
            let labels = prometheus.api("labels", &[("match[]", &format!("{{__name__=~'{name}(_count)?'}}"))]).await;
            let is_own = |label: &&str| !["__name__", "instance", "job", "namespace"].contains(label);
            let labels = items(&labels).iter().map(string).filter(is_own).collect::<Vec<_>>().join(", ");
            actual.insert(format!("| {name} | {} | {labels}", string(&about[0]["type"])).trim_end().to_owned());
        }
        let differences: Vec<_> = actual.symmetric_difference(&documented).collect();
        differences.is_empty().then_some(()).ok_or(format!("{differences:#?}"))
    })
    .await;
}

#[tokio::test]
async fn the_alerts_pass_their_unit_tests() {
    Tool::new("promtool", &["test", "rules", &path("grafana/alerts.test.yml")]).run().await;
}

#[tokio::test]
async fn the_manifests_carry_the_dashboard_and_the_alerts() {
    let objects = Namespace::new().await.apply(&Tool::new(&path("grafana/manifests"), &[]).run().await).await;
    let carried = &find(&objects, "ConfigMap", "holdover-dashboard")["data"]["holdover.json"];
    assert_eq!(*carried, read("grafana/dashboard.json"));
    let rules = &find(&objects, "PrometheusRule", "holdover")["spec"]["groups"][0]["rules"];
    assert_eq!(items(rules).len(), read("grafana/alerts.yml").matches("- alert:").count());
}

/// Grafana publishes its schema as TypeScript types, so the compiler is the validator.
async fn check_against_schema(dashboard: &str) -> Result<String, String> {
    let (folder, modules) = (scratch_path("schema"), setting("TOOLS") + "/grafana/node_modules");
    std::fs::create_dir(&folder).unwrap();
    std::os::unix::fs::symlink(&modules, format!("{folder}/node_modules")).unwrap();
    let source = format!("{folder}/dashboard.ts");
    let types = include_str!("dashboard.d.ts");
    std::fs::write(&source, format!("{types}\nexport const dashboard: DashboardFile = {dashboard};")).unwrap();
    let flags = "--noEmit --strict --skipLibCheck --lib es2020 --module preserve --moduleResolution bundler";
    Tool::new(&format!("{modules}/.bin/tsc"), &[&source]).args(&flags.split(' ').collect::<Vec<_>>()).try_run().await
}

#[tokio::test]
async fn the_dashboard_fits_grafanas_schema() {
    let dashboard = read("grafana/dashboard.json");
    check_against_schema(&dashboard).await.unwrap_or_else(|error| panic!("{error}"));
    let spoilt = dashboard.replacen("\"background\"", "\"backdrop\"", 1).replacen("\"fillOpacity\"", "\"opacity\"", 1);
    let errors = check_against_schema(&spoilt).await.unwrap_err();
    assert!(errors.contains("backdrop") && errors.contains("opacity"), "{errors}");
}
