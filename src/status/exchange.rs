//! The metrics of one exchange.
//!
//! These are bare numbers, which get their names and labels only in a scrape. The library's own metrics take
//! kilobytes for each exchange, and its vectors take the labels `("ab", "c")` and `("a", "bc")` for one series.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

const LATENESS_BUCKETS: [f64; 13] = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0, 300.0, 3600.0];
const MICROS: f64 = 1e6;

/// What the store holds for one exchange.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    pub vhost: String,
    pub exchange: String,
    pub pending: u64,
    pub pending_bytes: u64,
    pub parked: u64,
}

#[derive(Debug, Default)]
pub struct ExchangeSeries {
    pub accepted: Counter,
    pub released: Counter,
    pub cancelled: Counter,
    pub dropped: Counter,
    pub retries: Counter,
    pub lateness: Lateness,
}

#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn inc(&self) {
        self.inc_by(1);
    }

    pub fn inc_by(&self, count: u64) {
        self.0.fetch_add(count, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Debug, Default)]
pub struct Lateness {
    /// The last is for all that is beyond the highest bound.
    buckets: [Counter; LATENESS_BUCKETS.len() + 1],
    micros: Counter,
}

impl Lateness {
    pub fn observe(&self, seconds: f64) {
        self.buckets[LATENESS_BUCKETS.partition_point(|bound| *bound < seconds)].inc();
        self.micros.inc_by((seconds * MICROS).round() as u64);
    }

    fn histogram(&self) -> proto::Histogram {
        let (mut histogram, mut buckets, mut count) = (proto::Histogram::default(), Vec::new(), 0);
        for (bound, within) in LATENESS_BUCKETS.into_iter().zip(&self.buckets) {
            count += within.get();
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(count);
            buckets.push(bucket);
        }
        histogram.set_bucket(buckets);
        histogram.set_sample_count(count + self.buckets[LATENESS_BUCKETS.len()].get());
        histogram.set_sample_sum(self.micros.get() as f64 / MICROS);
        histogram
    }
}

/// One exchange in a scrape.
pub struct Row<'a> {
    pub vhost: &'a str,
    pub exchange: &'a str,
    pub series: &'a ExchangeSeries,
    pub backlog: Option<&'a Backlog>,
}

#[derive(Clone, Copy)]
enum Reading {
    Counter(fn(&ExchangeSeries) -> &Counter),
    Gauge(fn(&Backlog) -> u64),
    Lateness,
}

const FAMILIES: [(&str, &str, Reading); 9] = [
    ("holdover_accepted_total", "Messages taken in.", Reading::Counter(|it| &it.accepted)),
    ("holdover_cancelled_total", "Messages cancelled, replaced or purged.", Reading::Counter(|it| &it.cancelled)),
    (
        "holdover_dropped_total",
        "Parked messages dropped, and messages that yielded to `keep`.",
        Reading::Counter(|it| &it.dropped),
    ),
    (
        "holdover_parked_messages",
        "Messages set aside until someone replays or drops them.",
        Reading::Gauge(|it| it.parked),
    ),
    (
        "holdover_pending_bytes",
        "Stored size of the messages waiting to be released.",
        Reading::Gauge(|it| it.pending_bytes),
    ),
    ("holdover_pending_messages", "Messages waiting to be released.", Reading::Gauge(|it| it.pending)),
    ("holdover_release_lateness_seconds", "Time from due to sent, of confirmed releases.", Reading::Lateness),
    (
        "holdover_release_retries_total",
        "Releases that failed and will be tried again.",
        Reading::Counter(|it| &it.retries),
    ),
    ("holdover_released_total", "Messages whose release the broker confirmed.", Reading::Counter(|it| &it.released)),
];

/// Each is built when it is asked for, so that a scrape need not hold all at once. None is empty.
pub fn families(rows: &[Row<'_>]) -> impl Iterator<Item = MetricFamily> {
    FAMILIES.into_iter().filter(|_| !rows.is_empty()).map(|(name, help, reading)| {
        let mut family = MetricFamily::default();
        family.set_name(name.into());
        family.set_help(help.into());
        family.set_field_type(match reading {
            Reading::Counter(_) => MetricType::COUNTER,
            Reading::Gauge(_) => MetricType::GAUGE,
            Reading::Lateness => MetricType::HISTOGRAM,
        });
        family.set_metric(rows.iter().map(|row| row.metric(reading)).collect());
        family
    })
}

impl Row<'_> {
    fn metric(&self, reading: Reading) -> Metric {
        let exchange = if self.exchange.is_empty() { "amq.default" } else { self.exchange };
        let mut metric = Metric::from_label(vec![label("exchange", exchange), label("vhost", self.vhost)]);
        match reading {
            Reading::Counter(field) => {
                let mut counter = proto::Counter::default();
                counter.set_value(field(self.series).get() as f64);
                metric.set_counter(counter);
            }
            Reading::Gauge(field) => {
                let mut gauge = proto::Gauge::default();
                gauge.set_value(self.backlog.map_or(0, field) as f64);
                metric.set_gauge(gauge);
            }
            Reading::Lateness => metric.set_histogram(self.series.lateness.histogram()),
        }
        metric
    }
}

fn label(name: &str, value: &str) -> LabelPair {
    let mut label = LabelPair::default();
    label.set_name(name.into());
    label.set_value(value.into());
    label
}

#[cfg(test)]
mod tests {
    use prometheus::{Histogram, HistogramOpts};

    use super::*;

    #[test]
    fn lateness_is_counted_as_by_the_librarys_histogram() {
        let ours = Lateness::default();
        let theirs = Histogram::with_opts(HistogramOpts::new("a", "b").buckets(LATENESS_BUCKETS.into())).unwrap();
        for seconds in [0.0, 0.25, 0.5, 1.0, 3600.0, 5000.0] {
            ours.observe(seconds);
            theirs.observe(seconds);
        }
        assert_eq!(&ours.histogram(), prometheus::core::Metric::metric(&theirs).get_histogram());
    }
}
