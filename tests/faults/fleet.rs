//! Three sidecars in one vhost, on one kind of store, with their clients.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};
use tokio::task::JoinSet;

use crate::cable::Cable;
use crate::clients::{Clients, TOKEN};
use crate::cluster::{Cluster, Node, SIZE};
use crate::database::Database;
use crate::harness::*;
use crate::history::Verdict;
use crate::line::amqp_url;
use crate::records;

pub struct Sidecar {
    name: String,
    index: usize,
    settings: Settings,
    pub process: Holdover,
    /// To each broker node, and to the database.
    cables: Vec<Cable>,
    clients: Arc<Clients>,
}

pub struct Fleet {
    /// The name of the store, and of the vhost.
    pub name: &'static str,
    pub sidecars: Vec<Sidecar>,
    pub clients: Arc<Clients>,
    url: String,
    consumers: JoinSet<()>,
}

impl Sidecar {
    async fn new(cluster: &Cluster, database: Option<&Database>, fleet: &Fleet, index: usize) -> Sidecar {
        let name = format!("{}-{index}", fleet.name);
        let mut settings = Settings::new("").without("amqp-url").set("instance", &name);
        // With SIGXFSZ ignored, a write past the limit on file size fails and the process lives.
        settings = settings.set("delayed-exchange", EXCHANGE).set("token", TOKEN).after("trap '' XFSZ");
        let mut cables = Vec::new();
        for node in cluster.nodes.iter().cycle().skip(index).take(SIZE) {
            let cable = Cable::to(node.amqp_port).await;
            settings = settings.and("amqp-url", &amqp_url(&format!("127.0.0.1:{}", cable.port), fleet.name));
            cables.push(cable);
        }
        if let Some(database) = database {
            let (url, to_servers) = database.connect().await;
            settings = settings.set("postgres-url", &url);
            cables.extend(to_servers);
        }
        let sidecar =
            Sidecar { name, index, process: settings.spawn(), settings, cables, clients: fleet.clients.clone() };
        sidecar.announce().await;
        sidecar
    }

    async fn announce(&self) {
        self.process.wait_until_ready().await;
        let addresses = (self.process.address("amqp").await, self.process.address("http").await);
        self.clients.set_sidecar(self.index, Some(addresses));
    }

    pub async fn kill(&mut self) {
        self.clients.set_sidecar(self.index, None);
        self.process.kill().await;
    }

    pub async fn stop(&mut self) {
        self.clients.set_sidecar(self.index, None);
        self.process.stop().await;
    }

    pub async fn start_again(&mut self) {
        self.save_log();
        self.process = self.settings.spawn();
        self.announce().await;
    }

    pub fn replace_disk(&mut self) {
        self.settings = self.settings.clone().set("data-dir", &scratch_path("data"));
    }

    /// Makes every write to a file fail, or work again.
    pub fn set_disk_full(&self, is_full: bool) {
        let inherited = getrlimit(Resource::Fsize);
        let limit = if is_full { Rlimit { current: Some(0), ..inherited } } else { inherited };
        prlimit(Some(self.process.pid()), Resource::Fsize, limit).unwrap();
    }

    pub fn set_cut(&self, is_cut: bool) {
        self.cables.iter().for_each(|cable| cable.set_cut(is_cut));
    }

    pub async fn admin_url(&self) -> String {
        format!("http://{}", self.process.address("http").await)
    }

    fn save_log(&self) {
        records::append_to(&format!("{}.log", self.name)).write_all(self.process.log().as_bytes()).unwrap();
    }
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        self.save_log();
    }
}

impl Fleet {
    pub async fn start(cluster: &Cluster, name: &'static str, database: Option<&Database>) -> Fleet {
        cluster.add_vhost(name).await;
        let url = amqp_url(&cluster.nodes[0].address(), name);
        let client = Client::connect(&url).await;
        client.declare_exchange(EXCHANGE).await;
        let arguments = table([("x-queue-type", text("quorum")), ("x-delivery-limit", i32::MAX.into())]);
        client.declare_queue(QUEUE, arguments).await;
        client.bind(QUEUE, EXCHANGE, "#").await;

        let clients = Clients::new(cluster, name);
        let consume = |node: &Node| clients.clone().consume(amqp_url(&node.address(), name));
        let consumers = cluster.nodes.iter().map(consume).collect();
        let mut fleet = Fleet { name, sidecars: Vec::new(), clients, url, consumers };
        for index in 0..SIZE {
            let sidecar = Sidecar::new(cluster, database, &fleet, index).await;
            fleet.sidecars.push(sidecar);
        }
        fleet
    }

    /// The sidecar that consumes the ingress queue, which takes in far more than the others.
    pub async fn busiest(&self) -> usize {
        let (before, _) = tokio::join!(self.each(ACCEPTED), tokio::time::sleep(Duration::from_secs(1)));
        let after = self.each(ACCEPTED).await;
        (0..SIZE).max_by_key(|index| after[*index] - before[*index]).unwrap()
    }

    async fn each(&self, metric: &str) -> Vec<u64> {
        join_all(self.sidecars.iter().map(async |sidecar| sidecar.process.metric(metric).await as u64)).await
    }

    /// After the load has ended: waits until nothing more can arrive, and judges the history.
    pub async fn verdict(&mut self) -> Verdict {
        // What a probe goes through, everything before it has left.
        self.clients.probe().await;
        for sidecar in &self.sidecars {
            sidecar.process.wait_for(PENDING, 0).await;
        }
        Client::connect(&self.url).await.wait_for_queue(QUEUE, |queue| queue.message_count() == 0).await;
        self.clients.probe().await;
        assert!(self.consumers.try_join_next().is_none(), "a consumer has panicked");
        assert_eq!(self.each(PARKED).await, [0; SIZE], "messages were parked in {}", self.name);
        self.clients.history.lock().unwrap().check()
    }
}
