//! Holdover in the broker's pod: `deploy/kubernetes/`.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Client, message};
use crate::rig::{Namespace, Network, Pod, Tool, find, items, path, read, strings, wait_for_status};

/// Applies one form, and gives its objects together with the Secrets that the manual has the reader create.
async fn apply(namespace: &Namespace, form: &str) -> Vec<Value> {
    let manifests = Tool::new("kubectl", &["kustomize", &path(&format!("deploy/kubernetes/{form}"))]).run().await;
    let mut objects = namespace.apply(&format!("{manifests}---\n{}", read("deploy/kubernetes/podmonitor.yaml"))).await;
    let secret = |name, data| json!({ "kind": "Secret", "metadata": { "name": name }, "stringData": data });
    objects.push(secret("rabbitmq-default-user", json!({ "username": "guest", "password": "guest" })));
    objects.push(secret("holdover", json!({ "password": "s3cr3t \"\\@/\n", "token": "s3cr3t-token-for-the-api\n" })));
    objects
}

/// Runs the Job's command, with the curl on PATH in place of its image.
async fn create_broker_user(objects: &[Value]) {
    let job = Pod { template: &find(objects, "Job", "holdover-broker-user")["spec"]["template"], objects };
    let spec = job.spec_of("curl");
    let mut curl = Tool::line(&strings(&spec["command"]).join(" ")).env("no_proxy", "*");
    for arg in strings(&spec["args"]) {
        curl = curl.args(&[&arg]);
    }
    job.env("curl").iter().fold(curl, |curl, (name, value)| curl.env(name, value)).run().await;
}

async fn assert_serves(workload: &Value, objects: &[Value]) {
    let network = Network::new().await;
    let pod = Pod { template: &workload["spec"]["template"], objects };
    let (container, _) = pod.container("holdover");
    let running = container.start();
    let http = pod.scraped_by(find(objects, "PodMonitor", "holdover"));
    // As in a new cluster, the sidecar is there before its user.
    wait_for_status(http, "/readyz", 503).await;
    create_broker_user(objects).await;
    wait_for_status(http, "/readyz", 200).await;

    network.assert_front_delays().await;
    network.assert_port_delays(pod.behind("holdover", 5672)).await;
    container.exec(&["holdover", "stats", "--url", "http://rabbitmq-nodes:9673"]).await.assert(0, &[]);
    container.exec(&["holdover", "doctor"]).await.assert(0, &[]);
    let metrics = wait_for_status(http, "/metrics", 200).await;
    assert!(metrics.contains("holdover_released_total{exchange=\"delayed\""), "{metrics}");
    assert!(pod.matches(&find(objects, "PodDisruptionBudget", "rabbitmq")["spec"]["selector"]["matchLabels"]));
    running.stop().await;
}

/// The StatefulSet that the operator would make of the override, less its own settings for the broker.
fn statefulset_of(cluster: &Value) -> Value {
    let mut spec = cluster["spec"]["override"]["statefulSet"]["spec"].clone();
    let labels = json!({ "app.kubernetes.io/name": cluster["metadata"]["name"] });
    spec["selector"] = json!({ "matchLabels": labels });
    spec["template"]["metadata"] = json!({ "labels": labels });
    let containers = &mut spec["template"]["spec"]["containers"];
    assert_eq!(containers[0], json!({ "name": "rabbitmq" }), "the operator takes container zero for the broker");
    containers[0]["image"] = cluster["spec"]["image"].clone();
    containers[0]["securityContext"] = containers[1]["securityContext"].clone();
    json!({ "apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": { "name": "rabbitmq-server" }, "spec": spec })
}

#[tokio::test]
async fn the_plain_statefulset_delays_messages() {
    let objects = apply(&Namespace::new().await, "statefulset").await;
    assert_serves(find(&objects, "StatefulSet", "rabbitmq"), &objects).await;
}

#[tokio::test]
async fn the_operators_cluster_delays_messages() {
    let namespace = Namespace::new().await;
    let objects = apply(&namespace, "operator").await;
    let cluster = find(&objects, "RabbitmqCluster", "rabbitmq");
    let workload = namespace.apply(&statefulset_of(cluster).to_string()).await.remove(0);

    let claims = items(&workload["spec"]["volumeClaimTemplates"]);
    assert_eq!(claims[0]["metadata"]["name"], "persistence");
    assert_eq!(claims[0]["spec"]["resources"]["requests"]["storage"], cluster["spec"]["persistence"]["storage"]);
    assert_eq!(claims[1]["metadata"]["name"], "holdover-data");
    assert_serves(&workload, &objects).await;
}

#[tokio::test]
async fn a_misspelt_field_or_a_privileged_pod_would_be_noticed() {
    let (namespace, manifests) = (Namespace::new().await, read("deploy/kubernetes/statefulset/rabbitmq.yaml"));
    let error = namespace.try_apply(&manifests.replace("readOnly:", "readonly:")).await.unwrap_err();
    assert!(error.contains("readonly"), "{error}");
    let error = namespace.try_apply(&manifests.replace("Escalation: false", "Escalation: true")).await.unwrap_err();
    assert!(error.contains("PodSecurity"), "{error}");
}

/// A pod is ready while each of its containers runs and has no failing probe.
#[tokio::test]
async fn a_sick_sidecar_leaves_its_pod_ready_and_recovers() {
    let _network = Network::new().await;
    let objects = apply(&Namespace::new().await, "statefulset").await;
    let pod = Pod { template: &find(&objects, "StatefulSet", "rabbitmq")["spec"]["template"], objects: &objects };
    let operator = apply(&Namespace::new().await, "operator").await;
    let operator = statefulset_of(find(&operator, "RabbitmqCluster", "rabbitmq"));
    for template in [pod.template, &operator["spec"]["template"]] {
        let sidecar = &template["spec"]["containers"][1];
        assert_eq!(sidecar["command"], json!(["holdover-supervise"]));
        assert!(!sidecar.to_string().contains("Probe"), "{sidecar}");
        let secrets: Vec<_> = items(&template["spec"]["volumes"]).iter().filter_map(|it| it.get("secret")).collect();
        assert!(matches!(secrets[..], [secret] if secret["optional"] == true), "{secrets:?}");
    }

    let (container, volumes) = pod.container("holdover");
    let (password, aside) = (volumes["holdover-secret"].clone() + "/password", crate::harness::scratch_path("aside"));
    std::fs::rename(&password, &aside).unwrap();
    let running = container.start();
    running.process.wait_for_log(&["holdover exited with status 2"]).await;
    std::fs::rename(&aside, &password).unwrap();
    create_broker_user(&objects).await;
    wait_for_status(9673, "/readyz", 200).await;

    let client = Client::connect("amqp://guest:guest@127.0.0.1:5672/%2f").await;
    let mut inbox = client.subscribe("inbox", "delayed", "#").await;
    let sent = client.send(message("survivor").to("holdover.to.delayed").delay(2000)).await;
    running.signal(2, Signal::KILL).await;
    running.process.wait_for_log(&["holdover exited with status 137"]).await;
    inbox.expect("survivor").await.assert_not_before(sent + 2000);
    running.stop().await;
}
