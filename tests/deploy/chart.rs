//! The Helm chart.

use serde_json::{Value, json};

use crate::harness::{Authority, Postgres, scratch_file};
use crate::rig::{Namespace, Network, Pod, Tool, find, path, string, wait_for_status};

const PASSWORD: &str = "s3cr3t";

fn least_values() -> Value {
    json!({
        "image": { "repository": "registry.example/holdover" },
        "existingSecret": "holdover",
        "broker": { "urls": ["amqp://holdover@rabbitmq"] },
        "delayedExchanges": ["delayed:topic"],
    })
}

fn helm(line: &str, values: &Value) -> Tool {
    Tool::line(line).args(&[&path("deploy/helm/holdover"), "--values", &scratch_file(values.to_string())])
}

fn secret(name: &str, data: Value) -> Value {
    json!({ "kind": "Secret", "metadata": { "name": name }, "stringData": data })
}

async fn install(values: &Value) -> Vec<Value> {
    helm("helm lint --strict", values).run().await;
    let mut objects = Namespace::new().await.apply(&helm("helm template holdover", values).run().await).await;
    objects.push(secret("holdover", json!({ "password": PASSWORD, "token": "s3cr3t-token-for-the-api" })));
    objects
}

async fn wait_for_probe(pod: &Pod<'_>, probe: &str, status: u16) {
    let request = &pod.spec_of("holdover")[probe]["httpGet"];
    wait_for_status(pod.port(&request["port"]), string(&request["path"]), status).await;
}

async fn assert_helm_test_passes(objects: &[Value]) {
    let (container, _) = Pod { template: find(objects, "Pod", "holdover-test"), objects }.container("test");
    container.start().process.wait_for_exit().await.assert(0, &[]);
}

#[tokio::test]
async fn the_least_values_delay_messages() {
    let (network, objects) = (Network::new().await, install(&least_values()).await);
    let pod = Pod { template: &find(&objects, "StatefulSet", "holdover")["spec"]["template"], objects: &objects };
    let running = pod.container("holdover").0.start();
    // The broker refuses the login so far, which must restart nothing.
    wait_for_probe(&pod, "startupProbe", 200).await;
    wait_for_probe(&pod, "livenessProbe", 200).await;
    wait_for_probe(&pod, "readinessProbe", 503).await;
    network.add_user_as_documented(PASSWORD).await;
    wait_for_probe(&pod, "readinessProbe", 200).await;

    network.assert_front_delays().await;
    network.assert_port_delays(pod.behind("holdover", 5672)).await;
    assert_eq!(pod.behind("holdover-pods", 9673), 9673);
    assert!(pod.matches(&find(&objects, "PodDisruptionBudget", "holdover")["spec"]["selector"]["matchLabels"]));
    assert_helm_test_passes(&objects).await;
    running.stop().await;
}

#[tokio::test]
async fn postgresql_and_tls_on_every_side_delay_messages() {
    let authority = Authority::of_brokers();
    let (network, database) = (Network::new().await, Postgres::with_tls(authority).await);
    let mut values = least_values();
    values["broker"] = json!({
        "urls": ["amqps://holdover@localhost:1", "amqps://holdover@localhost"],
        "caSecret": "tls",
        "clientCertSecret": "tls",
    });
    values["image"]["pullSecrets"] = json!(["registry"]);
    values["replicas"] = json!(3);
    values["postgres"] = json!({ "urlSecret": "database", "caSecret": "tls" });
    values["proxy"] = json!({ "tlsSecret": "tls" });
    values["podMonitor"] = json!({ "enabled": true, "labels": { "release": "monitoring" } });
    values["config"] = json!("max_release_rate = 1000\n[exchange.delayed]\nkey_from = \"message_id\"\n");
    values["extraEnv"] = json!([{ "name": "HOLDOVER_INSTANCE", "value": "from-extra-env" }]);
    values["tolerations"] = json!([{ "operator": "Exists" }]);
    let mut objects = install(&values).await;

    let (certificate, key) = authority.issue("localhost");
    let ca = std::fs::read_to_string(authority.ca_file()).unwrap();
    objects.push(secret("tls", json!({ "ca.crt": ca, "tls.crt": certificate, "tls.key": key })));
    objects.push(secret("database", json!({ "url": Postgres::url_at(&format!("localhost:{}", database.port)) })));
    network.add_user_as_documented(PASSWORD).await;
    let pod = Pod { template: &find(&objects, "Deployment", "holdover")["spec"]["template"], objects: &objects };
    let running = pod.container("holdover").0.start();
    wait_for_probe(&pod, "readinessProbe", 200).await;

    network.assert_front_delays().await;
    running.process.wait_for_log(&["from-extra-env"]).await;
    let metrics = wait_for_status(pod.scraped_by(find(&objects, "PodMonitor", "holdover")), "/metrics", 200).await;
    assert!(metrics.contains("\nholdover_store_shared 1\n"), "{metrics}");
    // Past a verified handshake, another protocol's greeting is answered with AMQP's.
    let url = format!("https://localhost:{}", pod.behind("holdover", 5671));
    let curl = Tool::line("curl --silent --http0.9 --noproxy * --cacert").args(&[&authority.ca_file(), &url]);
    let (Ok(answer) | Err(answer)) = curl.try_run().await;
    assert!(answer.starts_with("AMQP"), "{answer:?}");
    assert_helm_test_passes(&objects).await;
    running.stop().await;
}

#[tokio::test]
async fn without_the_amqp_port_there_is_no_service_for_it() {
    let mut values = least_values();
    values["proxy"] = json!({ "enabled": false });
    let objects = install(&values).await;
    let pod = Pod { template: &find(&objects, "StatefulSet", "holdover")["spec"]["template"], objects: &objects };
    assert_eq!(pod.env("holdover")["HOLDOVER_PROXY_LISTEN"], "off");
    assert_eq!(objects.iter().filter(|object| object["kind"] == "Service").count(), 1);
}

#[tokio::test]
async fn bad_values_are_refused_by_name() {
    for (name, value, words) in [
        ("replicaCount", json!(3), "replicaCount"),
        ("existingSecret", json!(""), "existingSecret"),
        ("broker", json!({ "urls": [] }), "urls"),
        ("broker", json!({ "urls": ["amqp://holdover:s3cr3t@rabbitmq"] }), "the password belongs in existingSecret"),
    ] {
        let mut values = least_values();
        values[name] = value;
        let error = helm("helm template holdover", &values).try_run().await.unwrap_err();
        assert!(error.contains(words) && !error.contains(PASSWORD), "{error}");
    }
}
