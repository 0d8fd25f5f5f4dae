//! Reading `/metrics`.

pub const ACCEPTED: &str = "holdover_accepted_total";
pub const CONNECTED: &str = "holdover_broker_connected";
pub const DROPPED: &str = "holdover_dropped_total";
pub const OVERDUE: &str = "holdover_oldest_overdue_seconds";
pub const PARKED: &str = "holdover_parked_messages";
pub const PENDING: &str = "holdover_pending_messages";
pub const RELEASED: &str = "holdover_released_total";
pub const RETRIES: &str = "holdover_release_retries_total";
pub const STORE_BLOCKED: &str = "holdover_store_blocked";

pub struct Metrics(pub(super) String);

impl Metrics {
    /// The sum of a metric's series; zero if it has none.
    pub fn sum(&self, name: &str) -> f64 {
        self.sum_where(name, &[])
    }

    pub fn sum_where(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let wanted = |series: &str| {
            let has = |(label, value): &(&str, &str)| series.contains(&format!("{label}={value:?}"));
            series.split('{').next() == Some(name) && labels.iter().all(has)
        };
        let samples = self.0.lines().filter_map(|line| line.rsplit_once(' '));
        samples.filter(|(series, _)| wanted(series)).map(|(_, value)| value.parse::<f64>().unwrap()).sum()
    }

    pub fn text(&self) -> &str {
        &self.0
    }
}
