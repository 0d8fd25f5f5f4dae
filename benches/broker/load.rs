//! What is published, and how.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use humantime::{format_duration, parse_duration};

use crate::report::number;

#[derive(Clone, Copy, Debug)]
pub enum Amount {
    Messages(u64),
    Time(Duration),
}

/// Delays, spread evenly over a range of milliseconds.
#[derive(Clone, Copy, Debug)]
pub struct Delay {
    pub shortest: u64,
    pub longest: u64,
}

impl Delay {
    pub const fn millis(shortest: u64, longest: u64) -> Self {
        Self { shortest, longest }
    }

    pub const fn minutes(shortest: u64, longest: u64) -> Self {
        Self::millis(shortest * 60_000, longest * 60_000)
    }
}

impl FromStr for Delay {
    type Err = crate::Error;

    fn from_str(text: &str) -> crate::Result<Self> {
        let millis = |text| parse_duration(text).map(|delay| delay.as_millis() as u64);
        let (shortest, longest) = text.split_once("..").unwrap_or((text, text));
        let delay = Self::millis(millis(shortest)?, millis(longest)?);
        if delay.shortest == 0 || delay.shortest > delay.longest {
            return Err("a range starts at 1ms or more, and ends no earlier".into());
        }
        Ok(delay)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub amount: Amount,
    /// Messages that are pending before the measurement starts.
    pub backlog: u64,
    /// Per second; `None` is as fast as they are taken.
    pub rate: Option<u32>,
    pub delay: Option<Delay>,
    /// The epoch millisecond from which delays count, if not from each publish.
    pub origin: Option<u64>,
    /// How far the publishers may run ahead of the consumer.
    pub lead: Option<u64>,
    pub body: usize,
    pub publishers: u32,
    /// `None` turns confirms off.
    pub in_flight: Option<u64>,
    pub exchanges: u32,
    pub distinct_routing_keys: bool,
    pub redeclare: bool,
    pub keyed: bool,
}

impl Default for Load {
    fn default() -> Self {
        Self {
            amount: Amount::Time(Duration::from_secs(3)),
            backlog: 0,
            rate: None,
            delay: None,
            origin: None,
            lead: None,
            body: 256,
            publishers: 1,
            in_flight: Some(1000),
            exchanges: 1,
            distinct_routing_keys: false,
            redeclare: false,
            keyed: false,
        }
    }
}

impl Load {
    /// Messages of the same shape, sent the quickest way, to prepare for a measurement.
    pub fn bulk(&self, messages: u64, delay: Delay) -> Self {
        Self {
            amount: Amount::Messages(messages),
            delay: self.delay.and(Some(delay)),
            body: self.body,
            exchanges: self.exchanges,
            distinct_routing_keys: self.distinct_routing_keys,
            keyed: self.keyed,
            ..Self::default()
        }
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |count: u64| number(count as f64);
        let time = |millis| format_duration(Duration::from_millis(millis));
        let size = count(self.body as u64);
        let parts = [
            Some(match self.amount {
                Amount::Messages(messages) => format!("{} persistent messages of {size} B", count(messages)),
                Amount::Time(time) => format!("Persistent messages of {size} B for {}", format_duration(time)),
            }),
            self.rate.map(|rate| format!("{}/s", count(rate.into()))),
            self.delay.map(|Delay { shortest, longest }| match shortest == longest {
                true => format!("delayed by {}", time(shortest)),
                false => format!("delayed by {} to {}", time(shortest), time(longest)),
            }),
            Some(self.in_flight.map_or("no confirms".into(), |limit| format!("{} in flight", count(limit)))),
            (self.backlog > 0).then(|| format!("on top of {} pending", count(self.backlog))),
            (self.publishers > 1).then(|| format!("{} publishers", self.publishers)),
            (self.exchanges > 1).then(|| format!("{} exchanges", self.exchanges)),
            self.distinct_routing_keys.then(|| "distinct routing keys".into()),
            self.redeclare.then(|| "a declare before every publish".into()),
            self.keyed.then(|| "all keyed".into()),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}
