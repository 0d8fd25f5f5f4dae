//! Passwords, permissions and TLS. The harness also checks every log and HTTP reply for passwords.

use crate::harness::*;

#[tokio::test]
async fn a_wrong_password_names_the_fix_and_is_retried() {
    let vhost = Vhost::new().await;
    vhost.set_password("something else").await;
    let mut scene = Scene::unready(vhost, |settings| settings.set("log-level", "trace")).await;

    let advice = ["ACCESS_REFUSED", "password", "--amqp-url"];
    scene.holdover.wait_until_unready(&advice).await;
    scene.holdover.wait_for_log(&advice).await;

    scene.vhost.set_password(&scene.vhost.password).await;
    scene.holdover.wait_until_ready().await;
    scene.assert_delays_work().await;
}

#[tokio::test]
async fn a_missing_vhost_is_named() {
    let vhost = Vhost::new().await;
    let holdover = Settings::new(&format!("{}-typo", vhost.url())).spawn();
    let typo = format!("{}-typo", vhost.name);
    holdover.wait_until_unready(&[&typo, "add_vhost"]).await;
}

#[tokio::test]
async fn a_missing_permission_names_the_fix_and_is_retried() {
    let (all, none) = (".*", "^$");
    for permissions in [[none, all, all], [all, none, all], [all, all, none]] {
        let vhost = Vhost::new().await;
        vhost.permit(&vhost.user, permissions).await;
        let mut scene = Scene::unready(vhost, |settings| settings).await;

        let advice = ["set_permissions", &scene.vhost.user, &scene.vhost.name];
        scene.holdover.wait_until_unready(&advice).await;
        scene.holdover.wait_for_log(&advice).await;

        scene.vhost.permit(&scene.vhost.user, [all; 3]).await;
        scene.holdover.wait_until_ready().await;
        scene.assert_delays_work().await;
    }
}

#[tokio::test]
async fn rights_on_its_own_names_and_write_on_the_exchange_are_enough() {
    let vhost = Vhost::new().await;
    let (own, with_exchange) = (r"^holdover\.", r"^(holdover\..*|orders)$");
    vhost.permit(&vhost.user, [own, with_exchange, own]).await;

    let mut scene = Scene::in_vhost(vhost, |settings| settings).await;
    scene.assert_delays_work().await;
}

#[tokio::test]
async fn the_password_can_come_from_a_file() {
    let vhost = Vhost::new().await;
    let password = format!("{}:/@%#? é", vhost.password);
    vhost.set_password(&password).await;
    let url = vhost.url().replace(&format!(":{}", vhost.password), "");
    let file = scratch_file(format!("{password}\n"));

    let from_file = |settings: Settings| {
        let settings = settings.set("amqp-url", &url).set("log-level", "trace");
        settings.set("amqp-password-file", &file)
    };
    let mut scene = Scene::in_vhost(vhost, from_file).await;
    scene.assert_delays_work().await;
}

/// `trusted` is the authority that Holdover trusts, and `signer` the one behind its own certificate.
async fn over_tls(host: &str, trusted: &Authority, signer: Option<&Authority>) -> Scene {
    let vhost = Vhost::new().await;
    let url = vhost.tls_url(host);
    Scene::unready(vhost, |settings| {
        let settings = settings.set("amqp-url", &url);
        let settings = settings.set("amqp-ca-file", &trusted.ca_file());
        let Some((certificate, key)) = signer.map(Authority::client_files) else {
            return settings;
        };
        let settings = settings.set("amqp-cert-file", &certificate);
        settings.set("amqp-key-file", &key)
    })
    .await
}

#[tokio::test]
async fn amqps_works_with_a_private_authority_and_a_client_certificate() {
    let authority = Authority::of_brokers();
    let mut scene = over_tls("localhost", authority, Some(authority)).await;
    scene.holdover.wait_until_ready().await;
    scene.assert_delays_work().await;

    // Many TLS records, in both directions.
    let body = vec![7; 1 << 20];
    scene.client.send(message(body.clone()).delay(1)).await;
    assert!(scene.inbox.next().await.body == body);
}

#[tokio::test]
async fn a_broker_signed_by_another_authority_is_not_trusted() {
    let (stranger, authority) = (Authority::generate(), Authority::of_brokers());
    let scene = over_tls("localhost", &stranger, Some(authority)).await;
    let advice = ["certificate", "--amqp-ca-file"];
    scene.holdover.wait_until_unready(&advice).await;
}

#[tokio::test]
async fn a_broker_certified_for_another_name_is_not_trusted() {
    let authority = Authority::of_brokers();
    let scene = over_tls("127.0.0.1", authority, Some(authority)).await;
    let reason = ["certificate", "not valid for"];
    scene.holdover.wait_until_unready(&reason).await;
}

#[tokio::test]
async fn a_missing_client_certificate_names_the_fix() {
    let scene = over_tls("localhost", Authority::of_brokers(), None).await;
    scene.holdover.wait_until_unready(&["--amqp-cert-file"]).await;
}
