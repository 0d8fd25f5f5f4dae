//! Holdover on one host: the Compose file and the systemd unit.

use reqwest::Method;
use serde_json::json;

use crate::harness::scratch_file;
use crate::rig::{Container, Network, Tool, dockerfile, items, path, read, setting, string, strings, wait_for_status};

#[tokio::test]
async fn the_compose_file_delays_messages() {
    let network = Network::new().await;
    let compose = Tool::new("docker-compose", &["--file", &path("deploy/compose/compose.yaml")]);
    // The output is a Compose file again, so a dollar sign is still doubled.
    let config = compose.args(&["config", "--format", "json"]).run().await.replace("$$", "$");
    let services = &serde_json::from_str::<serde_json::Value>(&config).unwrap()["services"];
    for service in services.as_object().unwrap().values() {
        assert!(items(&service["ports"]).iter().all(|port| port["host_ip"] == "127.0.0.1"), "{service}");
        for file in items(&service["volumes"]).iter().filter(|volume| volume["type"] == "bind") {
            assert!(std::fs::exists(string(&file["source"])).unwrap(), "{file}");
        }
    }

    let broker = &services["rabbitmq"]["environment"];
    let administrator = json!({ "password": broker["RABBITMQ_DEFAULT_PASS"], "tags": "administrator" });
    network.api(Method::PUT, &format!("users/{}", string(&broker["RABBITMQ_DEFAULT_USER"])), administrator).await;
    let curl = Tool::new(string(&services["broker-user"]["entrypoint"][0]), &[]).env("no_proxy", "*");
    strings(&services["broker-user"]["command"]).iter().fold(curl, |curl, arg| curl.args(&[arg])).run().await;

    let (service, mut container) = (&services["holdover"], Container::of_image());
    let variables = service["environment"].as_object().unwrap();
    container.env.extend(variables.iter().map(|(name, value)| (name.clone(), string(value).into())));
    assert_eq!(dockerfile("VOLUME"), [string(&service["volumes"][0]["target"])]);
    container.volume(string(&service["volumes"][0]["target"]));
    let running = container.start();
    let port = |index: usize| service["ports"][index]["target"].as_u64().unwrap().try_into().unwrap();
    wait_for_status(port(1), "/readyz", 200).await;
    network.assert_front_delays().await;
    network.assert_port_delays(port(0)).await;
    container.exec(&["holdover", "stats"]).await.assert(0, &[]);
    let console = wait_for_status(port(1), "/", 200).await;
    assert!(console.contains("<title>Holdover"), "{console}");
    running.stop().await;
}

#[tokio::test]
async fn the_compose_files_prometheus_accepts_its_settings() {
    let config = read("deploy/compose/prometheus.yml");
    let rules = "/etc/prometheus/holdover-alerts.yml";
    assert!(read("deploy/compose/compose.yaml").contains(&format!("grafana/alerts.yml:{rules}:")));
    let config = scratch_file(config.replace(rules, &path("grafana/alerts.yml")));
    let report = Tool::new("promtool", &["check", "config", &config]).run().await;
    assert!(report.contains("1 rule files found"), "{report}");
}

#[tokio::test]
async fn systemd_accepts_the_unit_and_finds_it_confined() {
    let unit = crate::harness::scratch_path("holdover") + ".service";
    let text = read("deploy/systemd/holdover.service").replace("/usr/local/bin/holdover", &setting("BINARY"));
    std::fs::write(&unit, text).unwrap();
    // This makes an unknown key an error.
    Tool::line("systemd-analyze verify --recursive-errors=no").args(&[&unit]).run().await;
    Tool::line("systemd-analyze security --offline=true --threshold=20").args(&[&unit]).run().await;
}

#[tokio::test]
async fn the_units_command_delays_messages() {
    let (network, unit) = (Network::new().await, read("deploy/systemd/holdover.service"));
    let value = |key: &str| unit.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap();
    network.add_user_as_documented("s3cr3t").await;

    let mut container = Container::of_image();
    container.env.clear();
    let command = value("ExecStart").replace("${CREDENTIALS_DIRECTORY}", "/run/credentials");
    (container.entrypoint, container.args) = (command.split(' ').map(Into::into).collect(), Vec::new());
    let (credential, _) = value("LoadCredential").split_once(':').unwrap();
    container.mount_read_only(&scratch_file("s3cr3t\n"), &format!("/run/credentials/{credential}"));
    container.mount_read_only(&path("deploy/systemd/holdover.toml"), "/etc/holdover/holdover.toml");
    container.volume(&format!("/var/lib/{}", value("StateDirectory")));
    let running = container.start();
    wait_for_status(9673, "/readyz", 200).await;
    network.assert_front_delays().await;
    network.assert_port_delays(5673).await;
    container.exec(&["holdover", "--config", "/etc/holdover/holdover.toml", "stats"]).await.assert(0, &[]);
    running.stop().await;
}
