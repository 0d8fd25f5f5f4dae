//! Flags, variables and the configuration file.

use std::net::{Ipv4Addr, TcpListener};

use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn everything_can_be_set_in_the_file() {
    let vhost = Vhost::new().await;
    let (url, dir) = (vhost.url(), scratch_path("data"));
    let file = scratch_file(format!(
        r#"
        amqp_url = ["{url}"]
        data_dir = "{dir}"
        delayed_exchange = ["{EXCHANGE}"]
        instance = "from-file"
        http_listen = "127.0.0.1:0"
        proxy_listen = "off"
        max_release_rate = 1000
        min_free_disk = "1MiB"
        unroutable_retention = "1d"
        redeclare_grace = "5s"
        shutdown_timeout = "10s"
        log_format = "json"
        log_level = "info"
        "#
    ));

    let mut scene = Scene::in_vhost(vhost, |_| Settings::none().set("config", &file)).await;
    scene.assert_delays_work().await;
    assert!(std::fs::exists(dir).unwrap());
}

#[tokio::test]
async fn everything_can_be_set_in_the_environment() {
    let vhost = Vhost::new().await;
    let dir = scratch_path("data");
    let settings = Settings::none()
        .env("HOLDOVER_AMQP_URL", &vhost.url())
        .env("HOLDOVER_DATA_DIR", &dir)
        .env("HOLDOVER_DELAYED_EXCHANGE", EXCHANGE)
        .env("HOLDOVER_HTTP_LISTEN", "127.0.0.1:0")
        .env("HOLDOVER_PROXY_LISTEN", "off")
        .env("HOLDOVER_MIN_FREE_DISK", "1MiB")
        .env("HOLDOVER_LOG_FORMAT", "json");

    let mut scene = Scene::in_vhost(vhost, |_| settings).await;
    scene.assert_delays_work().await;
    assert!(std::fs::exists(dir).unwrap());
}

#[tokio::test]
async fn a_flag_beats_a_variable_which_beats_the_file() {
    let vhost = Vhost::new().await;
    let dirs = ["flag", "variable", "file"].map(scratch_path);
    let file = scratch_file(format!("data_dir = {:?}", dirs[2]));
    let in_file = Settings::new(&vhost.url()).without("data-dir");
    let in_file = in_file.env("HOLDOVER_CONFIG", &file);
    let in_variable = in_file.clone().env("HOLDOVER_DATA_DIR", &dirs[1]);
    let in_flag = in_variable.clone().set("data-dir", &dirs[0]);

    for (settings, expected) in
        [(in_flag, [true, false, false]), (in_variable, [true, true, false]), (in_file, [true, true, true])]
    {
        settings.start().await.stop().await;
        let created = dirs.each_ref().map(|dir| std::fs::exists(dir).unwrap());
        assert_eq!(created, expected);
    }
}

#[tokio::test]
async fn further_vhosts_in_the_file_are_served_and_kept_apart() {
    let (first, second) = (Vhost::new().await, Vhost::new().await);
    second.permit(&first.user, [".*"; 3]).await;
    let name = &second.name;
    let file = format!("[vhost.{name:?}]\ndelayed_exchange = [\"{EXCHANGE}:topic\"]");
    let file = scratch_file(file);
    let mut scene = Scene::in_vhost(first, |settings| settings.set("config", &file)).await;

    let client = second.client().await;
    let mut inbox = client.subscribe(QUEUE, EXCHANGE, "#").await;
    let sent = client.send(message("second").delay(300)).await;
    inbox.expect("second").await.assert_on_time(sent + 300);

    scene.assert_nothing_more_arrives().await;
    let metrics = scene.holdover.metrics().await;
    assert_eq!(metrics.sum_where(ACCEPTED, &[("vhost", name)]), 1.0);
}

#[tokio::test]
async fn only_the_flag_narrows_migrate_to_a_vhost() {
    let exchange = |vhost| {
        json!({ "vhost": vhost, "name": EXCHANGE, "type": "x-delayed-message", "durable": true, "auto_delete": false,
                "internal": false, "arguments": { "x-delayed-type": "topic" } })
    };
    let definitions = scratch_file(json!({ "exchanges": [exchange("a"), exchange("b")] }).to_string());
    let migrate = ["migrate", "--dry-run", "--definitions", &definitions];
    run(&migrate, &[("HOLDOVER_VHOST", "a")]).await.assert(0, &["2 exchange(s) to convert"]);
    run(&[&migrate[..], &["--vhost", "a"]].concat(), &[]).await.assert(0, &["1 exchange(s) to convert"]);
}

#[tokio::test]
async fn a_bad_value_exits_with_2_and_names_its_setting() {
    let vhost = Vhost::new().await;
    let too_long = "x".repeat(250);
    for (flag, value) in [
        ("amqp-url", vhost.url().replace("amqp:", "http:").as_str()),
        ("amqp-url", &vhost.url().replace("127.0.0.1:", "127.0.0.1:x")),
        ("delayed-exchange", ""),
        ("delayed-exchange", &too_long),
        ("http-listen", "9673x"),
        ("log-format", "xml"),
        ("max-release-rate", "fast"),
        ("min-free-disk", "lots"),
        ("shutdown-timeout", "-1s"),
        ("unroutable-retention", "a week"),
    ] {
        let settings = Settings::new(&vhost.url()).set(flag, value);
        settings.run_to_exit().await.assert(2, &[flag]);
    }
}

#[tokio::test]
async fn a_missing_file_exits_with_2_and_is_named() {
    let vhost = Vhost::new().await;
    for flag in ["config", "amqp-password-file", "amqp-ca-file"] {
        let path = scratch_path("missing");
        let settings = Settings::new(&vhost.tls_url("localhost")).set(flag, &path);
        settings.run_to_exit().await.assert(2, &[&path]);
    }
}

#[tokio::test]
async fn a_mistake_in_the_file_exits_with_2_and_quotes_no_password() {
    let vhost = Vhost::new().await;
    let url = vhost.url();
    for (contents, named) in [
        ("data_dri = \"x\"".to_owned(), "data_dri"),
        ("[vhost.a]\ndelayed = []".to_owned(), "delayed"),
        (format!("amqp_uri = [\"{url}\"]"), "amqp_uri"),
        (format!("\namqp_url = [\"{url}]"), "line 2"),
    ] {
        let file = scratch_file(contents);
        let settings = Settings::new(&url).set("config", &file);
        settings.run_to_exit().await.assert(2, &[&file, named]);
    }
}

#[tokio::test]
async fn a_taken_port_exits_with_1_and_is_named() {
    let vhost = Vhost::new().await;
    let taken = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let settings = Settings::new(&vhost.url()).set("http-listen", &address);
    settings.run_to_exit().await.assert(1, &[&address]);
}

#[tokio::test]
async fn help_shows_no_password_from_the_environment() {
    let vhost = Vhost::new().await;
    let url = vhost.url();
    for command in ["run", "publish"] {
        let exit = run(&[command, "--help"], &[("HOLDOVER_AMQP_URL", &url)]).await;
        exit.assert(0, &["--amqp-url"]);
        assert!(!exit.output.contains(&vhost.password));
    }
}

#[test]
fn a_closed_standard_output_ends_a_command_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = sandbox::command(env!("CARGO_BIN_EXE_holdover"));
    let ended = command.args(["completions", "bash"]).stdout(writer).output().unwrap();
    assert_eq!((ended.status.code(), &ended.stderr[..]), (Some(141), &b""[..]));
}
