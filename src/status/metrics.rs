//! The Prometheus metrics, and the scrape.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use prometheus::core::Collector;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder,
};

use super::exchange::{self, Backlog, ExchangeSeries, Row};

/// Temporary exchanges come and go, so the series of one that is unused for this long are dropped.
const IDLE_SERIES: Duration = Duration::from_secs(15 * 60);
const COMMIT_BUCKETS: [f64; 9] = [0.0002, 0.0005, 0.001, 0.002, 0.005, 0.02, 0.1, 0.5, 2.0];
const VALID: &str = "metric names are constants, and valid";

#[derive(Debug)]
pub struct ProxySeries {
    pub connections: IntGauge,
    pub buffered_bytes: IntGauge,
    pub held: IntCounter,
    pub forwarded: IntCounter,
    pub refused: IntCounter,
    pub undelayed: IntCounter,
}

impl ProxySeries {
    fn new(registry: &Registry) -> Self {
        let gauge = |name, help| register(registry, IntGauge::new(name, help));
        let publishes = Opts::new("holdover_proxy_publishes_total", "Publishes on the AMQP port.");
        let publishes = register(registry, IntCounterVec::new(publishes, &["outcome"]));
        let [held, forwarded, refused] = ["held", "forwarded", "refused"].map(|it| publishes.with_label_values(&[it]));
        let undelayed =
            IntCounter::new("holdover_proxy_undelayed_total", "Publishes with a delay to a plain exchange.");
        Self {
            connections: gauge("holdover_proxy_connections", "Clients of the AMQP port."),
            buffered_bytes: gauge("holdover_proxy_buffered_bytes", "Held messages that are not yet stored."),
            undelayed: register(registry, undelayed),
            held,
            forwarded,
            refused,
        }
    }
}

#[derive(Debug, Default)]
struct Exchanges {
    series: BTreeMap<(String, String), (Arc<ExchangeSeries>, Instant)>,
    pruned_at: Option<Instant>,
}

#[derive(Debug)]
pub struct Metrics {
    registry: Registry,
    exchanges: Mutex<Exchanges>,
    pub broker_connected: IntGaugeVec,
    pub broker_blocked: IntGaugeVec,
    pub owner_absent: IntGaugeVec,
    pub oldest_overdue: GaugeVec,
    pub store_blocked: IntGauge,
    pub store_shared: IntGauge,
    pub store_bytes: IntGauge,
    pub free_disk_bytes: IntGauge,
    pub commit_seconds: Histogram,
    pub proxy: ProxySeries,
}

fn register<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect(VALID);
    registry.register(Box::new(metric.clone())).expect(VALID);
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let registry = Registry::new();
        let gauge = |name, help| register(&registry, IntGauge::new(name, help));
        let by_vhost = |name, help| register(&registry, IntGaugeVec::new(Opts::new(name, help), &["vhost"]));
        let build = Opts::new("holdover_build_info", "Always 1.").const_label("version", env!("CARGO_PKG_VERSION"));
        register(&registry, IntGauge::with_opts(build)).set(1);
        #[cfg(target_os = "linux")]
        registry.register(Box::new(prometheus::process_collector::ProcessCollector::for_self())).expect(VALID);
        let overdue = Opts::new("holdover_oldest_overdue_seconds", "How late the oldest unreleased message is.");
        let commits = HistogramOpts::new("holdover_store_commit_seconds", "Time to make a group of changes durable.");
        Self {
            broker_connected: by_vhost("holdover_broker_connected", "1 while the release connection is up."),
            broker_blocked: by_vhost("holdover_broker_blocked", "1 while a broker alarm blocks releases."),
            owner_absent: by_vhost("holdover_owner_absent", "1 while the owner of the keys takes no messages."),
            oldest_overdue: register(&registry, GaugeVec::new(overdue, &["vhost"])),
            store_blocked: gauge("holdover_store_blocked", "1 while the store takes no messages."),
            store_shared: gauge("holdover_store_shared", "1 if other sidecars report this same backlog."),
            store_bytes: gauge("holdover_store_bytes", "Disk space that the store occupies."),
            free_disk_bytes: gauge("holdover_disk_free_bytes", "Free space on the data folder's disk."),
            commit_seconds: register(&registry, Histogram::with_opts(commits.buckets(COMMIT_BUCKETS.into()))),
            proxy: ProxySeries::new(&registry),
            exchanges: Mutex::default(),
            registry,
        }
    }
}

impl Metrics {
    /// The series of an exchange. They are exported for as long as someone holds them, and a while longer.
    pub fn exchange(&self, vhost: &str, exchange: &str) -> Arc<ExchangeSeries> {
        let now = Instant::now();
        let mut exchanges = self.exchanges.lock().expect("no holder panics");
        if exchanges.pruned_at.is_none_or(|at| now - at > IDLE_SERIES / 10) {
            exchanges.pruned_at = Some(now);
            exchanges.series.retain(|_, (series, used)| {
                if Arc::strong_count(series) > 1 {
                    *used = now;
                }
                now - *used < IDLE_SERIES
            });
        }
        let entry = exchanges.series.entry((vhost.into(), exchange.into()));
        let (series, used) = entry.or_insert_with(|| (Arc::default(), now));
        *used = now;
        series.clone()
    }

    /// The gauge of a configured queue. To be asked for once.
    pub fn queue_adopted(&self, vhost: &str, queue: &str) -> IntGauge {
        let opts = Opts::new("holdover_queue_adopted", "1 while this sidecar consumes a queue named by --adopt-queue.");
        register(&self.registry, IntGauge::with_opts(opts.const_label("vhost", vhost).const_label("queue", queue)))
    }

    /// Drops the series of a vhost that is no longer served.
    pub fn forget_vhost(&self, vhost: &str) {
        let _ = self.broker_connected.remove_label_values(&[vhost]);
        let _ = self.broker_blocked.remove_label_values(&[vhost]);
        let _ = self.owner_absent.remove_label_values(&[vhost]);
        let _ = self.oldest_overdue.remove_label_values(&[vhost]);
    }

    /// Drops the free space, for a store whose disk is out of sight. A zero would raise an alarm.
    pub fn forget_disk(&self) {
        let _ = self.registry.unregister(Box::new(self.free_disk_bytes.clone()));
    }

    /// Everything, in the text format.
    pub fn render(&self, backlogs: &[Backlog]) -> prometheus::Result<String> {
        let backlogs: HashMap<_, _> =
            backlogs.iter().map(|backlog| ((&backlog.vhost, &backlog.exchange), backlog)).collect();
        let _held: Vec<_> = backlogs.keys().map(|(vhost, exchange)| self.exchange(vhost, exchange)).collect();
        let exchanges = self.exchanges.lock().expect("no holder panics").series.clone();

        let rows = exchanges.iter().map(|((vhost, exchange), (series, _))| Row {
            vhost,
            exchange,
            series,
            backlog: backlogs.get(&(vhost, exchange)).copied(),
        });
        let (rows, mut text) = (rows.collect::<Vec<_>>(), String::new());
        for family in exchange::families(&rows).chain(self.registry.gather()) {
            TextEncoder::new().encode_utf8(&[family], &mut text)?;
        }
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_apart_and_stay_text() {
        let metrics = Metrics::default();
        metrics.exchange("ab", "c").accepted.inc_by(1);
        metrics.exchange("a", "bc").accepted.inc_by(2);
        metrics.exchange("/", "\"}\n").accepted.inc_by(3);
        let text = metrics.render(&[]).unwrap();
        assert!(text.contains("holdover_accepted_total{exchange=\"c\",vhost=\"ab\"} 1\n"), "{text}");
        assert!(text.contains("holdover_accepted_total{exchange=\"bc\",vhost=\"a\"} 2\n"));
        assert!(text.contains("holdover_accepted_total{exchange=\"\\\"}\\n\",vhost=\"/\"} 3\n"));
        assert_eq!(text.matches("# TYPE holdover_accepted_total").count(), 1);
    }
}
