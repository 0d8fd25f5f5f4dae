//! A real kube-apiserver and etcd. With no controllers and no nodes, it validates and stores, and runs nothing.

use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::tool::{Server, Tool, items, setting};
use crate::harness::sandbox::{scratch_file, scratch_path, unique_name};
use crate::harness::wait::eventually;

const TOKEN: &str = "test-token";

struct Cluster {
    kubeconfig: String,
    _servers: [Server; 2],
}

impl Cluster {
    async fn shared() -> &'static Cluster {
        static CLUSTER: OnceCell<Cluster> = OnceCell::const_new();
        CLUSTER.get_or_init(Cluster::boot).await
    }

    async fn boot() -> Cluster {
        // Its ports are the usual ones, and free only in the script's network.
        setting("TOOLS");
        let etcd = Tool::new("etcd", &["--data-dir", &scratch_path("etcd")]).serve();
        let pair = rcgen::KeyPair::generate().unwrap();
        let key = scratch_file(pair.serialize_pem() + &pair.public_key_pem());
        let (certificates, tokens) = (scratch_path("certificates"), scratch_file(format!("{TOKEN},admin,1\n")));
        let mut api_server = Tool::line(
            "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 \
             --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 \
             --service-account-issuer=tests --disable-admission-plugins=ServiceAccount",
        )
        .args(&["--cert-dir", &certificates, "--token-auth-file", &tokens])
        .args(&["--service-account-key-file", &key, "--service-account-signing-key-file", &key])
        .serve();
        let server =
            json!({ "server": "https://127.0.0.1:6443", "certificate-authority": certificates + "/apiserver.crt" });
        let kubeconfig = json!({
            "clusters": [{ "name": "tests", "cluster": server }],
            "users": [{ "name": "tests", "user": { "token": TOKEN } }],
            "contexts": [{ "name": "tests", "context": { "cluster": "tests", "user": "tests" } }],
            "current-context": "tests",
        });
        let kubeconfig = scratch_file(kubeconfig.to_string());
        let ready = eventually("kube-apiserver", async || kubectl(&kubeconfig, "get --raw /readyz").try_run().await);
        tokio::select! {
            _ = ready => {}
            _ = api_server.child.wait() => panic!("kube-apiserver has exited"),
        }

        let create = kubectl(&kubeconfig, "create --filename");
        match std::env::var("CRDS") {
            Ok(folder) => create.args(&[&folder]).run().await,
            Err(_) => create.args(&["-"]).input(&stand_in_definitions()).run().await,
        };
        kubectl(&kubeconfig, "wait --for condition=established crd --all").run().await;
        Cluster { kubeconfig, _servers: [etcd, api_server] }
    }
}

fn kubectl(kubeconfig: &str, line: &str) -> Tool {
    let cache = format!("{kubeconfig}.cache");
    Tool::line(&format!("kubectl {line}")).env("KUBECONFIG", kubeconfig).env("KUBECACHEDIR", &cache)
}

/// The operators' own CRDs are in no package, so these accept any `spec`.
fn stand_in_definitions() -> String {
    let kinds = [
        ("rabbitmq.com", "v1beta1", "RabbitmqCluster"),
        ("monitoring.coreos.com", "v1", "PodMonitor"),
        ("monitoring.coreos.com", "v1", "PrometheusRule"),
    ];
    let anything = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
    let schema = json!({ "openAPIV3Schema": { "type": "object", "properties": { "spec": anything } } });
    let definition = |(group, version, kind): (&str, &str, &str)| {
        let plural = kind.to_lowercase() + "s";
        let versions = json!([{ "name": version, "served": true, "storage": true, "schema": schema }]);
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": { "name": format!("{plural}.{group}") },
            "spec": { "group": group, "scope": "Namespaced", "names": { "kind": kind, "plural": plural }, "versions": versions },
        })
        .to_string()
    };
    kinds.map(definition).join("\n")
}

/// One in which a pod that falls short of the "restricted" security standard is an error.
pub struct Namespace {
    cluster: &'static Cluster,
    name: String,
}

impl Namespace {
    pub async fn new() -> Namespace {
        let namespace = Namespace { cluster: Cluster::shared().await, name: unique_name("namespace") };
        let metadata = json!({ "name": namespace.name, "labels": { "pod-security.kubernetes.io/warn": "restricted" } });
        namespace.apply(&json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata }).to_string()).await;
        namespace
    }

    /// The objects as the server stored them.
    pub async fn try_apply(&self, manifests: &str) -> Result<Vec<Value>, String> {
        let apply = "apply --server-side --validate=strict --warnings-as-errors --output json --filename -";
        let output = kubectl(&self.cluster.kubeconfig, apply)
            .args(&["--namespace", &self.name])
            .input(manifests)
            .try_run()
            .await?;
        let stored: Value = serde_json::from_str(&output).unwrap();
        Ok(if stored["kind"] == "List" { items(&stored["items"]).into() } else { vec![stored] })
    }

    pub async fn apply(&self, manifests: &str) -> Vec<Value> {
        self.try_apply(manifests).await.unwrap_or_else(|error| panic!("{error}"))
    }
}

#[track_caller]
pub fn find<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    let found = objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name);
    found.unwrap_or_else(|| panic!("no {kind} {name}"))
}
