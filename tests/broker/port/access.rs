//! Nobody gains rights by going through the port.

use reqwest::Method;
use serde_json::json;

use super::*;

/// Adds a user with these permissions, and gives its login.
async fn add_user(vhost: &Vhost, permissions: [&str; 3]) -> (String, String) {
    let name = format!("app-of-{}", vhost.name);
    vhost.api(Method::PUT, &format!("users/{name}"), json!({ "password": "pw", "tags": "" })).await;
    vhost.permit(&name, permissions).await;
    (format!("{name}:pw"), name)
}

#[tokio::test]
async fn a_user_needs_the_same_permissions_as_with_the_plugin_and_no_more() {
    let mut port = PortScene::new().await;
    let (login, _) = add_user(&port.scene.vhost, ["^own$", "^own$", "^own$"]).await;
    assert_publish_refused(port.connect(&login).await, later("", 1), 403, &["write access", DELAYED]).await;
    let app = port.connect(&login).await;
    assert_refused(declare_delayed(&app.new_channel().await, "foreign", "topic").await, 403, &["configure access"]);
    declare_delayed(&app.channel, "own", "topic").await.unwrap();
    let channel = app.new_channel().await;
    let bound = channel.exchange_bind("own".into(), EXCHANGE.into(), "#".into(), Default::default(), table([])).await;
    assert_refused(bound, 403, &["read access", EXCHANGE]);

    port.app.bind(QUEUE, "own", "#").await;
    app.send(message("allowed").to("own").delay(1)).await;
    port.scene.inbox.expect("allowed").await;
    port.scene.assert_nothing_more_arrives().await;
}

#[tokio::test]
async fn topic_permissions_are_checked_for_every_routing_key() {
    let mut port = PortScene::new().await;
    let (login, name) = add_user(&port.scene.vhost, [".*"; 3]).await;
    let path = format!("topic-permissions/{}/{name}", port.scene.vhost.name);
    port.scene.vhost.api(Method::PUT, &path, json!({ "exchange": DELAYED, "write": "^ok", "read": ".*" })).await;
    let keys = (0..50).map(|number| format!("{}.{number}", if number == 40 { "no" } else { "ok" }));
    let mut outcomes = port.connect(&login).await.try_send_all(keys.map(|key| later("", 1).routing_key(&key))).await;
    assert!(outcomes[..40].iter().all(Result::is_ok));
    assert_refused(outcomes.remove(40), 403, &["no.40"]);
    assert_eq!(port.scene.drain().await.len(), 40);
}

#[tokio::test]
async fn a_user_id_must_be_the_clients_own_and_one_that_holdover_may_use() {
    let mut port = PortScene::new().await;
    let signed = |user: &str| later("signed", 1).with(|properties| properties.with_user_id(user.into()));
    assert_publish_refused(port.connect("guest:guest").await, signed(&port.scene.vhost.user), 406, &["user_id"]).await;
    assert_publish_refused(port.connect("guest:guest").await, signed("guest"), 403, &["impersonator"]).await;

    // The broker reads a user's tags at login.
    port.scene.vhost.tag_user("impersonator").await;
    port.scene.holdover.stop().await;
    port.scene.start_again().await;
    port.connect("guest:guest").await.send(signed("guest")).await;
    assert_eq!(port.scene.inbox.expect("signed").await.properties.user_id(), &Some("guest".into()));
}

#[tokio::test]
async fn a_revoked_permission_takes_effect_within_five_seconds() {
    let port = PortScene::new().await;
    let (login, name) = add_user(&port.scene.vhost, [".*"; 3]).await;
    let app = port.connect(&login).await;
    app.send(later("", HOUR)).await;
    port.scene.vhost.permit(&name, [".*", "^$", ".*"]).await;
    wait_until(now_ms() + 5000).await;
    assert_publish_refused(app, later("", HOUR), 403, &["write access"]).await;
}

#[tokio::test]
async fn an_internal_exchange_and_a_closed_front_take_no_publishes() {
    let port = PortScene::new().await;
    let internal = ExchangeDeclareOptions { internal: true, ..Default::default() };
    let (kind, arguments) =
        (ExchangeKind::Custom("x-delayed-message".into()), table([("x-delayed-type", text("topic"))]));
    port.app.channel.exchange_declare("inner".into(), kind, internal, arguments).await.unwrap();
    for exchange in ["inner", "holdover.to.later"] {
        assert_publish_refused(port.connect("guest:guest").await, later("", 1).to(exchange), 403, &["internal"]).await;
    }
}

#[tokio::test]
async fn a_client_is_told_what_holdovers_own_user_lacks() {
    let port = PortScene::new().await;
    let Vhost { user, .. } = &port.scene.vhost;
    port.scene.vhost.permit(user, [".*", "^holdover\\.", ".*"]).await;
    assert_publish_refused(port.connect("guest:guest").await, later("", 1), 403, &[user, "write access", DELAYED])
        .await;

    let closed = Vhost::new().await;
    let app = Client::connect(&port.scene.holdover.port_url(&closed).await).await;
    assert_refused(declare_delayed(&app.new_channel().await, DELAYED, "topic").await, 403, &[user, &closed.name]);
    let mut inbox = app.subscribe(QUEUE, "amq.fanout", "").await;
    app.send(message("not delayed").to("amq.fanout").delay(HOUR)).await;
    inbox.expect("not delayed").await;
}

/// Runs itself again in a network namespace, where it has an address that is not loopback and reaches nobody else.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn guest_cannot_log_in_from_another_address() {
    const INSIDE: &str = "IN_OWN_NETWORK";
    if std::env::var_os(INSIDE).is_none() {
        let script = r#"ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$0" --exact "$1""#;
        let mut again = tokio::process::Command::new("unshare");
        again.args(["--map-root-user", "--net", "sh", "-c", script]).arg(std::env::current_exe().unwrap());
        let output = again
            .arg("port::access::guest_cannot_log_in_from_another_address")
            .env(INSIDE, "1")
            .output()
            .await
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        return assert!(text.contains("1 passed"), "{text}");
    }
    let scene = Scene::with(|settings| settings.set("proxy-listen", "192.0.2.1:0")).await;
    for mechanism in ["plain", "amqplain"] {
        let url = format!("{}?auth_mechanism={mechanism}", url(&scene, "guest:guest").await);
        assert_refused(lapin::Connection::connect(&url, Default::default()).await, 403, &["guest", "localhost"]);
    }
    let (login, _) = add_user(&scene.vhost, [".*"; 3]).await;
    Client::connect(&url(&scene, &login).await).await.send(message("").to(EXCHANGE).delay(1)).await;
}
