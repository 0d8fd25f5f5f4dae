//! A partition that does not heal.

use crate::cluster::Cluster;
use crate::harness::*;
use crate::line::amqp_url;

const VHOST: &str = "partitioned";

#[tokio::test(flavor = "multi_thread")]
async fn the_owner_leaves_a_node_that_is_cut_off() {
    let _turn = crate::ONE_CLUSTER.lock().await;
    let cluster = Cluster::start().await;
    cluster.add_vhost(VHOST).await;
    let urls: Vec<_> = cluster.nodes.iter().map(|node| amqp_url(&node.address(), VHOST)).collect();
    let client = Client::connect(&urls[1]).await;
    client.declare_exchange(EXCHANGE).await;
    let mut inbox = client.subscribe(QUEUE, EXCHANGE, "#").await;
    let settings = Settings::new(&urls[0]).and("amqp-url", &urls[1]).and("amqp-url", &urls[2]);
    let holdover = settings.set("delayed-exchange", EXCHANGE).start().await;
    let keyed = |key: &str| message(key).delay(1).header("x-delay-key", text(key));
    client.send(keyed("before")).await;
    inbox.expect("before").await;

    cluster.set_cut(0, true);
    holdover.wait_for_log(&["cut off", &cluster.nodes[0].address()]).await;
    client.send(keyed("front")).await;
    inbox.until("front").await;
    let app = Client::connect(&amqp_url(&holdover.address("amqp").await, VHOST)).await;
    app.send(keyed("port").to(EXCHANGE)).await;
    inbox.until("port").await;
}
