//! What is published, and how.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use humantime::{format_duration, parse_duration};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::report::number;

/// Late enough that none of it falls due during a trial.
pub const BACKLOG_DELAY: Delay = Delay::minutes(60, 120);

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
    /// A quarter of the delays are spread evenly over the powers of ten.
    pub mixed_delays: bool,
    /// The epoch millisecond from which delays count, if not from each publish.
    pub origin: Option<u64>,
    /// How far the publishers may run ahead of the consumer.
    pub lead: Option<u64>,
    pub body: usize,
    /// Most bodies are small, and `body` is the limit.
    pub mixed_bodies: bool,
    pub publishers: u32,
    /// How long a publisher keeps a connection.
    pub reconnect_after: Option<Duration>,
    pub tls: bool,
    /// `None` turns confirms off.
    pub in_flight: Option<u64>,
    pub exchanges: u32,
    pub vhosts: u32,
    /// The share that goes to a queue which takes nothing.
    pub broken_percent: u32,
    pub distinct_routing_keys: bool,
    pub redeclare: bool,
    pub keyed: bool,
    /// The share that schedules, replaces or cancels by key.
    pub key_churn_percent: u32,
}

/// How many unconfirmed messages keep a broker busy without filling its memory.
pub fn in_flight_for(body: usize) -> u64 {
    ((64 << 20) / body.max(1)).clamp(1, 1000) as u64
}

impl Default for Load {
    fn default() -> Self {
        Self {
            amount: Amount::Time(Duration::from_secs(3)),
            backlog: 0,
            rate: None,
            delay: None,
            mixed_delays: false,
            origin: None,
            lead: None,
            body: 256,
            mixed_bodies: false,
            publishers: 1,
            reconnect_after: None,
            tls: false,
            in_flight: Some(1000),
            exchanges: 1,
            vhosts: 1,
            broken_percent: 0,
            distinct_routing_keys: false,
            redeclare: false,
            keyed: false,
            key_churn_percent: 0,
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
            mixed_bodies: self.mixed_bodies,
            in_flight: Some(in_flight_for(self.body)),
            exchanges: self.exchanges,
            distinct_routing_keys: self.distinct_routing_keys,
            keyed: self.keyed,
            ..Self::default()
        }
    }

    pub fn draw_delay(&self, random: &mut SmallRng) -> u64 {
        let Some(Delay { shortest, longest }) = self.delay else { return 0 };
        if self.mixed_delays && random.random_ratio(1, 4) {
            (shortest as f64 * (longest as f64 / shortest.max(1) as f64).powf(random.random())) as u64
        } else {
            random.random_range(shortest..=longest)
        }
    }

    /// It follows from the serial number, so that the consumer can check it.
    pub fn body_size(&self, serial: u64) -> usize {
        if !self.mixed_bodies {
            return self.body;
        }
        let mut random = SmallRng::seed_from_u64(serial);
        let limit = match random.random_range(0..1000) {
            0..20 => 0,
            20..950 => self.body / 256,
            950..998 => self.body / 16,
            _ => self.body,
        };
        random.random_range(0..=limit)
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |count: u64| number(count as f64);
        let time = |millis| format_duration(Duration::from_millis(millis));
        let size = format!("{}{}", if self.mixed_bodies { "0 to " } else { "" }, count(self.body as u64));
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
            self.mixed_delays.then(|| "a quarter of them evenly over the powers of ten".into()),
            Some(self.in_flight.map_or("no confirms".into(), |limit| format!("{} in flight", count(limit)))),
            (self.backlog > 0).then(|| format!("on top of {} pending", count(self.backlog))),
            (self.publishers > 1).then(|| format!("{} publishers", self.publishers)),
            self.reconnect_after.map(|time| format!("reconnecting every {}", format_duration(time))),
            self.tls.then(|| "TLS to the AMQP port".into()),
            (self.vhosts > 1).then(|| format!("{} vhosts", self.vhosts)),
            (self.broken_percent > 0).then(|| format!("{}% to a full queue and not measured", self.broken_percent)),
            (self.exchanges > 1).then(|| format!("{} exchanges", self.exchanges)),
            self.distinct_routing_keys.then(|| "distinct routing keys".into()),
            self.redeclare.then(|| "a declare before every publish".into()),
            self.keyed.then(|| "all keyed".into()),
            (self.key_churn_percent > 0)
                .then(|| format!("{}% keyed, with replaces and cancels", self.key_churn_percent)),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}
