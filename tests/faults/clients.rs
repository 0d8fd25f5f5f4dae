//! The applications: they publish, replace and cancel through every way in, consume, and write the history.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;
use tokio_util::sync::CancellationToken;

use crate::cluster::{Cluster, SIZE};
use crate::harness::vhost::http_client;
use crate::harness::wait::eventually;
use crate::harness::{EXCHANGE, FRONT, Message, QUEUE, message, now_ms, table, text};
use crate::history::{Delivery, History, Revocation, Story};
use crate::line::{Line, PATIENCE, amqp_url};

pub const TOKEN: &str = "fault-suite-token";
/// Between the starts of two plots.
const PACE: Duration = Duration::from_millis(40);
/// The front on each node, and then the AMQP port of each sidecar.
const WAYS: usize = 2 * SIZE;
/// Some messages fall due at once, and some only after the fault that they were sent before.
const DELAYS: std::ops::Range<i64> = 1..8000;

pub struct Clients {
    vhost: &'static str,
    lines: [Line; WAYS],
    /// Each running sidecar's HTTP address.
    admins: Mutex<[Option<String>; SIZE]>,
    http: reqwest::Client,
    pub history: Mutex<History>,
}

/// What is done about one message. Each has a key of its own, so an unanswered request leaves no doubt about others.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Plot {
    Plain,
    Keyed,
    Cancel,
    Replace,
    CancelByApi,
}

impl Clients {
    pub fn new(cluster: &Cluster, vhost: &'static str) -> Arc<Clients> {
        let lines = std::array::from_fn(|way| match cluster.nodes.get(way) {
            Some(node) => Line::to(amqp_url(&node.address(), vhost)),
            None => Line::default(),
        });
        Arc::new(Clients { vhost, lines, admins: Mutex::default(), http: http_client(), history: Mutex::default() })
    }

    /// Tells the clients a sidecar's AMQP and HTTP addresses, or that it has none.
    pub fn set_sidecar(&self, index: usize, addresses: Option<(String, String)>) {
        let (amqp, http) = addresses.unzip();
        self.lines[SIZE + index].set_url(amqp.map(|address| amqp_url(&address, self.vhost)));
        self.admins.lock().unwrap()[index] = http;
    }

    /// Starts plots at a steady pace until `stop`, and lets them end.
    pub async fn produce(self: Arc<Self>, seed: u64, stop: CancellationToken) {
        let (mut rng, mut plots, mut pace) = (StdRng::seed_from_u64(seed), JoinSet::new(), tokio::time::interval(PACE));
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while stop.run_until_cancelled(pace.tick()).await.is_some() {
            plots.spawn(self.clone().play(StdRng::from_rng(&mut rng)));
            while let Some(ended) = plots.try_join_next() {
                ended.unwrap();
            }
        }
        plots.join_all().await;
    }

    async fn play(self: Arc<Self>, mut rng: StdRng) {
        use Plot::*;
        let plots = [Plain, Plain, Plain, Keyed, Cancel, Cancel, Replace, CancelByApi];
        let (plot, delay) = (plots[rng.random_range(0..plots.len())], rng.random_range(DELAYS));
        let key = format!("{:016x}", rng.random::<u64>());
        let scheduled = self.schedule(rng.random_range(0..WAYS), delay, Some(&*key).filter(|_| plot != Plain)).await;
        let Some(number) = scheduled.filter(|_| !matches!(plot, Plain | Keyed)) else { return };

        // Right behind the message, at any time while it waits, or around its due time.
        let pause = [0, rng.random_range(0..delay), delay - rng.random_range(0..50)][rng.random_range(0..3)];
        tokio::time::sleep(Duration::from_millis(pause.max(0) as u64)).await;
        self.edit(number, |story| story.revocation = Some(Revocation::Unanswered));
        let way = rng.random_range(0..WAYS);
        let confirmed = || Revocation::Confirmed { at: now_ms() };
        let revocation = match plot {
            Replace => self.schedule(way, rng.random_range(DELAYS), Some(&key)).await.map(|_| confirmed()),
            Cancel => {
                let cancel = addressed(message(""), way, Some(&key)).header("x-delay-action", text("cancel"));
                self.lines[way].publish(cancel).await.then(confirmed)
            }
            _ => self.cancel_by_api(way, &key).await,
        };
        self.edit(number, |story| story.revocation = revocation.or(story.revocation));
    }

    /// Returns the message's number if it was confirmed.
    async fn schedule(&self, way: usize, delay: i64, key: Option<&str>) -> Option<u64> {
        let number = {
            let History(stories) = &mut *self.history.lock().unwrap();
            let number = stories.len() as u64;
            stories.insert(number, Story { due: now_ms() + delay, ..Story::default() });
            number
        };
        let message = message(number.to_string()).routing_key(&(number % 4).to_string()).delay(delay);
        let confirmed = self.lines[way].publish(addressed(message, way, key)).await;
        self.edit(number, |story| story.confirmed = confirmed);
        confirmed.then_some(number)
    }

    /// Asks the sidecars in turn, for as long as they answer that another is the owner.
    async fn cancel_by_api(&self, first: usize, key: &str) -> Option<Revocation> {
        for index in first..first + SIZE {
            let Some(address) = self.admins.lock().unwrap()[index % SIZE].clone() else { continue };
            let request = self.http.post(format!("http://{address}/api/v1/cancel?key={key}"));
            let answer: Value = request.bearer_auth(TOKEN).timeout(PATIENCE).send().await.ok()?.json().await.ok()?;
            match (answer["count"].as_u64(), answer["error"].as_str()) {
                (Some(0), _) => return Some(Revocation::NotPending { at: now_ms() }),
                (Some(_), _) => return Some(Revocation::Cancelled),
                (_, Some("not_owner")) => {}
                (_, Some("unsettled" | "store")) => break,
                _ => panic!("a cancel was answered with {answer}"),
            }
        }
        None
    }

    /// Consumes at one node, for ever.
    pub async fn consume(self: Arc<Self>, url: String) {
        loop {
            let _ = self.consume_until_it_fails(Line::to(url.clone())).await;
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    async fn consume_until_it_fails(&self, line: Line) -> Option<()> {
        let subscribe = async {
            let channel = line.channel().await?;
            channel.basic_qos(50, Default::default()).await.ok()?;
            channel.basic_consume(QUEUE.into(), "".into(), Default::default(), table([])).await.ok()
        };
        let mut consumer = tokio::time::timeout(PATIENCE, subscribe).await.ok()??;
        loop {
            let delivery = consumer.next().await?.ok()?;
            let seen = Delivery { at: now_ms(), redelivered: delivery.redelivered };
            let number = String::from_utf8_lossy(&delivery.data).parse().expect("no cancel is ever delivered");
            self.edit(number, |story| story.deliveries.push(seen));
            delivery.ack(Default::default()).await.ok()?;
        }
    }

    /// Returns once a plain and a keyed message have gone all the way through each way in.
    pub async fn probe(&self) {
        let probes = (0..WAYS).flat_map(|way| [(way, false), (way, true)]).map(async |(way, is_keyed)| {
            let what = format!("a confirm through way {way} in {}", self.vhost);
            let confirmed = eventually(&what, async || {
                let key = is_keyed.then(|| format!("probe {}", rand::random::<u64>()));
                self.schedule(way, 1, key.as_deref()).await.ok_or("none".into())
            });
            confirmed.await
        });
        let mut numbers = join_all(probes).await;
        eventually(&format!("the probes in {} to arrive", self.vhost), async || {
            numbers.retain(|number| self.history.lock().unwrap().0[number].deliveries.is_empty());
            numbers.is_empty().then_some(()).ok_or(format!("{numbers:?} are missing"))
        })
        .await;
    }

    fn edit(&self, number: u64, change: impl FnOnce(&mut Story)) {
        change(self.history.lock().unwrap().0.get_mut(&number).unwrap());
    }
}

fn addressed(message: Message, way: usize, key: Option<&str>) -> Message {
    let message = message.to(if way < SIZE { FRONT } else { EXCHANGE });
    key.into_iter().fold(message, Message::key)
}
