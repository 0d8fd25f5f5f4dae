//! TLS on the port, and towards the broker.

use std::path::Path;

use holdover::amqp::method;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::bare::{self, Bare};
use super::*;

async fn connect(scene: &Scene, authority: &Authority) -> std::io::Result<Bare> {
    let config = holdover::amqp::tls::client_config(Some(Path::new(&authority.ca_file())), None).unwrap();
    let socket = TcpStream::connect(scene.holdover.address("amqp").await).await?;
    Ok(Bare::over(TlsConnector::from(config).connect("localhost".try_into().unwrap(), socket).await?, scene).await)
}

#[tokio::test]
async fn a_renewed_certificate_is_served_without_a_restart() {
    let (old, new) = (Authority::generate(), Authority::generate());
    let (certificate, key) = old.issue("localhost");
    let (cert_file, key_file) = (scratch_file(certificate), scratch_file(key));
    let mut scene =
        Scene::with(|settings| settings.set("proxy-cert-file", &cert_file).set("proxy-key-file", &key_file)).await;
    let mut early = connect(&scene, &old).await.unwrap();

    let (certificate, key) = new.issue("localhost");
    std::fs::write(&cert_file, certificate).unwrap();
    connect(&scene, &old).await.expect("the old pair serves until the key follows");
    std::fs::write(&key_file, key).unwrap();
    connect(&scene, &new).await.unwrap();
    assert!(connect(&scene, &old).await.is_err());

    early.publish(1, EXCHANGE, &bare::properties([bare::delay("1")]), b"over TLS");
    early.expect(method::ACK).await;
    scene.inbox.expect("over TLS").await;
}

#[tokio::test]
async fn a_client_cannot_borrow_holdovers_certificate() {
    let (vhost, authority) = (Vhost::new().await, Authority::of_brokers());
    let (url_with_tls, (certificate, key)) = (vhost.tls_url("localhost"), authority.client_files());
    let scene = Scene::in_vhost(vhost, |settings| {
        let settings = settings.set("amqp-url", &url_with_tls).set("amqp-ca-file", &authority.ca_file());
        settings.set("amqp-cert-file", &certificate).set("amqp-key-file", &key)
    });
    // This listener lets in only those with a certificate.
    lapin::Connection::connect(&url(&scene.await, "guest:guest").await, Default::default()).await.unwrap_err();
}
