//! A real Prometheus, with the alert rules loaded.

use serde_json::{Value, json};

use super::network::{get, wait_for_status};
use super::tool::{Server, Tool, items, path, string};
use crate::harness::wait::eventually;
use crate::harness::{scratch_file, scratch_path};

pub struct Prometheus {
    _server: Server,
}

impl Prometheus {
    /// Scrapes each address under its job's name, with the labels that a PodMonitor would add.
    pub async fn scraping(jobs: &[(&str, &[String])]) -> Prometheus {
        let job = |(name, targets): &(&str, &[String])| json!({ "job_name": name, "static_configs": [{ "targets": targets, "labels": { "namespace": "shop" } }] });
        let config = json!({
            "global": { "scrape_interval": "250ms", "evaluation_interval": "1s" },
            "rule_files": [path("grafana/alerts.yml")],
            "scrape_configs": jobs.iter().map(job).collect::<Vec<_>>(),
        });
        let server = Tool::line("prometheus --web.listen-address=127.0.0.1:9090").args(&[
            "--config.file",
            &scratch_file(config.to_string()),
            "--storage.tsdb.path",
            &scratch_path("tsdb"),
        ]);
        let prometheus = Prometheus { _server: server.serve() };
        wait_for_status(9090, "/-/ready", 200).await;
        prometheus
    }

    pub async fn api(&self, path: &str, parameters: &[(&str, &str)]) -> Value {
        let url = url::Url::parse_with_params(&format!("http://127.0.0.1:9090/api/v1/{path}"), parameters).unwrap();
        let (status, body) = get(url.as_str()).await.unwrap();
        assert_eq!(status, 200, "{parameters:?}: {body}");
        serde_json::from_str::<Value>(&body).unwrap()["data"].take()
    }

    /// Waits until the query gives numbers that are as `wanted`. NaN draws nothing, and does not count.
    pub async fn wait_for(&self, query: &str, wanted: impl Fn(&[f64]) -> bool) {
        eventually(query, async || {
            let answer = self.api("query", &[("query", query)]).await;
            let values = items(&answer["result"]).iter().map(|series| string(&series["value"][1]).parse().unwrap());
            let values: Vec<f64> = values.filter(|value: &f64| !value.is_nan()).collect();
            (!values.is_empty() && wanted(&values)).then_some(()).ok_or(answer.to_string())
        })
        .await;
    }
}
