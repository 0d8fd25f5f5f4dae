//! Three RabbitMQ nodes, which reach each other only over [`Cable`]s.

use std::fs;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use bytes::BufMut;
use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::cable::Cable;
use crate::harness::broker::{finish, port_of};
use crate::harness::sandbox::{self, BROKER_SCRIPT};
use crate::harness::{vhost::request, wait::eventually};
use crate::records;

pub const SIZE: usize = 3;
/// Nodes give each other up after 10 s of silence instead of 60, which lets a partition be short.
const CONF: &str = "net_ticktime = 10\nmanagement_agent.disable_metrics_collector = true\n";

pub struct Node {
    dir: String,
    name: String,
    pub amqp_port: u16,
    management_port: u16,
    epmd_port: u16,
    dist_port: u16,
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    /// With the nodes at their two ends.
    cables: Vec<([usize; 2], Cable)>,
}

impl Node {
    async fn prepare(seed: Option<&Node>) -> Node {
        let dir = sandbox::scratch_path("broker");
        let join = seed.map(|seed| format!("cluster_formation.classic_config.nodes.1 = {}@localhost", seed.name));
        let mut prepare = sandbox::command(BROKER_SCRIPT);
        prepare.args(["prepare", &dir]).env("BROKER_CONF", CONF.to_owned() + &join.unwrap_or_default());
        let name = finish(prepare).await.trim().trim_end_matches("@localhost").to_owned();
        let logs = format!("{}/{name}", records::FOLDER);
        fs::create_dir_all(&logs).unwrap();
        std::os::unix::fs::symlink(logs, format!("{dir}/log")).unwrap();
        let port = |name| port_of(&dir, name);
        let (amqp_port, management_port) = (port("amqp"), port("management"));
        Node { name, amqp_port, management_port, epmd_port: port("epmd"), dist_port: port("dist"), dir }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.amqp_port)
    }

    /// Runs a verb of `scripts/broker`.
    pub async fn script(&self, verb: &str, args: &[&str]) {
        let mut command = sandbox::command(BROKER_SCRIPT);
        // Three nodes with a scheduler on every core would spend their time waiting for each other.
        command.args([verb, &self.dir]).args(args).env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", "+S 1 +SDcpu 1");
        finish(command).await;
    }

    async fn api(&self, method: Method, path: &str, body: Value) -> Result<Value, String> {
        let response = request(self.management_port, method, path).json(&body).send().await;
        let response = response.and_then(reqwest::Response::error_for_status).map_err(|error| error.to_string())?;
        Ok(response.json().await.unwrap_or_default())
    }
}

impl Cluster {
    pub async fn start() -> Cluster {
        let mut nodes = Vec::<Node>::new();
        while nodes.len() < SIZE {
            let node = Node::prepare(nodes.first()).await;
            // A node that has not started does not hold its ports yet.
            if nodes.iter().all(|other| other.name != node.name) {
                nodes.push(node);
            }
        }
        let (cookie, mut cables) = (rand::random::<u128>(), Vec::new());
        for (from, node) in nodes.iter().enumerate() {
            let path = format!("{}/.erlang.cookie", node.dir);
            write!(fs::File::options().create_new(true).write(true).mode(0o400).open(path).unwrap(), "{cookie}")
                .unwrap();
            for (to, peer) in nodes.iter().enumerate().filter(|(to, _)| *to != from) {
                let cable = Cable::to(peer.dist_port).await;
                tokio::spawn(keep_registered(node.epmd_port, peer.name.clone(), cable.port));
                cables.push(([from, to], cable));
            }
        }
        nodes[0].script("start", &[]).await;
        join_all(nodes[1..].iter().map(|node| node.script("start", &[]))).await;
        let cluster = Cluster { nodes, cables };
        cluster.wait_until_whole().await;
        cluster
    }

    pub async fn wait_until_whole(&self) {
        for node in &self.nodes {
            eventually("a node to see the others", async || {
                let seen = node.api(Method::GET, "nodes?columns=name,running", Value::Null).await?;
                let running = seen.as_array().into_iter().flatten().filter(|peer| peer["running"] == true);
                (running.count() == SIZE).then_some(()).ok_or(seen.to_string())
            })
            .await;
        }
    }

    pub async fn add_vhost(&self, vhost: &str) {
        let all = json!({ "configure": ".*", "write": ".*", "read": ".*" });
        self.nodes[0].api(Method::PUT, &format!("vhosts/{vhost}"), json!({})).await.unwrap();
        self.nodes[0].api(Method::PUT, &format!("permissions/{vhost}/guest"), all).await.unwrap();
    }

    /// The node that leads a quorum queue.
    pub async fn leader(&self, vhost: &str, queue: &str) -> usize {
        eventually("a leader", async || {
            let queue = self.nodes[0].api(Method::GET, &format!("queues/{vhost}/{queue}"), Value::Null).await?;
            let is_leader = |node: &Node| queue["node"] == format!("{}@localhost", node.name);
            self.nodes.iter().position(is_leader).ok_or(queue.to_string())
        })
        .await
    }

    /// Cuts a node off from the other two, or joins it again. Its clients still reach it.
    pub fn set_cut(&self, node: usize, is_cut: bool) {
        self.cables.iter().filter(|(ends, _)| ends.contains(&node)).for_each(|(_, cable)| cable.set_cut(is_cut));
    }
}

/// Each node asks an epmd of its own for its peers' ports. This tells that epmd, at each start, the port of a cable.
async fn keep_registered(epmd_port: u16, peer: String, cable_port: u16) {
    loop {
        let _ = register(epmd_port, &peer, cable_port).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Sends `ALIVE2_REQ`, which holds for as long as the connection does.
async fn register(epmd_port: u16, name: &str, port: u16) -> io::Result<usize> {
    let mut request = vec![b'x'];
    request.put_u16(port);
    // A visible node on TCP, with the highest and the lowest protocol version.
    request.put_slice(&[b'M', 0, 0, 6, 0, 6]);
    request.put_u16(name.len() as u16);
    request.put_slice(name.as_bytes());
    request.put_u16(0);
    let mut epmd = TcpStream::connect((Ipv4Addr::LOCALHOST, epmd_port)).await?;
    epmd.write_all(&[&(request.len() as u16).to_be_bytes(), &request[..]].concat()).await?;
    epmd.read_to_end(&mut Vec::new()).await
}
