//! The usual starting point: a ready Holdover, a delayed exchange and a queue that takes all from it.

use super::inbox::Arrival;
use super::{Broker, Client, Holdover, Inbox, PENDING, Settings, Vhost, message};

pub const EXCHANGE: &str = "orders";
pub const FRONT: &str = "holdover.to.orders";
pub const QUEUE: &str = "inbox";
pub const INGRESS: &str = "holdover.ingress";

/// Fields drop in this order, so Holdover is gone before its vhost is.
pub struct Scene {
    pub holdover: Holdover,
    pub settings: Settings,
    pub inbox: Inbox,
    pub client: Client,
    pub vhost: Vhost,
}

impl Scene {
    pub async fn new() -> Scene {
        Scene::with(|settings| settings).await
    }

    pub async fn with(adjust: impl FnOnce(Settings) -> Settings) -> Scene {
        Scene::in_vhost(Vhost::new().await, adjust).await
    }

    pub async fn on(broker: &Broker) -> Scene {
        Scene::in_vhost(Vhost::on(broker).await, |settings| settings).await
    }

    pub async fn in_vhost(vhost: Vhost, adjust: impl FnOnce(Settings) -> Settings) -> Scene {
        let scene = Scene::unready(vhost, adjust).await;
        scene.holdover.wait_until_ready().await;
        scene
    }

    /// Does not wait for Holdover to become ready.
    pub async fn unready(vhost: Vhost, adjust: impl FnOnce(Settings) -> Settings) -> Scene {
        let client = vhost.client().await;
        client.declare_exchange(EXCHANGE).await;
        let inbox = client.subscribe(QUEUE, EXCHANGE, "#").await;
        let settings = adjust(Settings::new(&vhost.url()).set("delayed-exchange", EXCHANGE));
        Scene { holdover: settings.spawn(), settings, inbox, client, vhost }
    }

    /// Starts Holdover again on the same data, after `stop` or `kill`.
    pub async fn start_again(&mut self) {
        self.holdover = self.settings.start().await;
    }

    /// Replaces the test's own connection, after the broker was away.
    pub async fn reconnect(&mut self) {
        self.client = self.vhost.client().await;
        self.client.wait_for_queue(QUEUE, |_| true).await;
        self.inbox = self.client.consume(QUEUE).await;
    }

    /// All that has yet to be read from the inbox, once Holdover has nothing left to release.
    ///
    /// Markers stand in for a sleep. The first shows that the ingress queue has been taken in,
    /// and the second that all which was pending by then has arrived.
    pub async fn drain(&mut self) -> Vec<Arrival> {
        let mut arrivals = self.flush().await;
        self.holdover.wait_for(PENDING, 0).await;
        arrivals.extend(self.flush().await);
        arrivals
    }

    /// What arrives ahead of an undelayed message sent through the front now.
    pub async fn flush(&mut self) -> Vec<Arrival> {
        let marker = super::sandbox::unique_name("marker");
        self.client.send(message(marker.as_str())).await;
        self.inbox.until(&marker).await
    }

    pub async fn assert_nothing_more_arrives(&mut self) {
        let extra: Vec<_> = self.drain().await.iter().map(Arrival::text).collect();
        assert!(extra.is_empty(), "also arrived: {extra:?}");
    }

    /// Sends one delayed message all the way through.
    pub async fn assert_delays_work(&mut self) {
        let sent = self.client.send(message("probe").delay(200)).await;
        self.inbox.expect("probe").await.assert_on_time(sent + 200);
    }
}
