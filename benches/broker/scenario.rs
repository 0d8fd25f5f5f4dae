//! The catalogue: each scenario's name, load and ways.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;

use crate::load::{Amount, BACKLOG_DELAY, Delay, Load};
use crate::report::Figures;
use crate::rig::Rig;
use crate::way::Way;
use crate::{Result, footprint, soak, speed};

/// Those that leave messages pending come last, since a plugin known only by its URL cannot be emptied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// Publish, delay and consume, as fast as the consumer is served
    Sustained,
    /// Publish, delay and consume large messages
    Large,
    /// Lateness at the consumer under a light load
    #[value(name = "lateness-1k")]
    Lateness1k,
    /// Lateness at the consumer under a heavy load
    #[value(name = "lateness-10k")]
    Lateness10k,
    /// How fast messages that fall due together reach a queue with no consumer
    Burst,
    /// A burst within one millisecond. The plugin and adopted queues take no absolute time, so theirs is wider
    SameMillisecond,
    /// Publish and consume with no delay, through the port and directly
    Undelayed,
    /// The memory that idle connections to the port take
    Idle,
    /// Disk space over rounds of filling and draining
    Refill,
    /// Intake, waiting for each confirm
    OneConfirm,
    /// Intake, until every message is stored
    Intake,
    /// Memory and disk with a backlog, and the time until ready after kill -9
    Restart,
    /// Memory, disk and lateness over time, under mixed traffic and admin requests; give it a --duration
    Soak,
}

impl Scenario {
    pub fn description(self) -> String {
        self.to_possible_value().and_then(|value| value.get_help().map(ToString::to_string)).unwrap_or_default()
    }

    /// `duration` is the one on the command line, on which a soak's delays depend.
    pub fn load(self, duration: Option<Duration>) -> Load {
        let delayed = |delay| Load { delay: Some(delay), ..Load::default() };
        // Short, so that filling and emptying the pipeline is a small part of the run.
        let brief = delayed(Delay::millis(100, 100));
        let paced = |rate| Load { rate: Some(rate), ..delayed(Delay::millis(500, 1500)) };
        let over_an_hour = delayed(Delay::minutes(1, 61));
        match self {
            Self::Sustained => brief,
            Self::Large => Load { body: 16 << 10, ..brief },
            Self::Lateness1k => paced(1000),
            Self::Lateness10k => paced(10_000),
            Self::Burst => Load { amount: Amount::Messages(100_000), ..delayed(Delay::millis(1, 1000)) },
            Self::SameMillisecond => Load { amount: Amount::Messages(100_000), ..delayed(Delay::millis(1, 1)) },
            Self::Undelayed | Self::Idle => Load::default(),
            Self::Refill => Load { amount: Amount::Messages(50_000), ..delayed(Delay::millis(2000, 3000)) },
            Self::OneConfirm => Load { in_flight: Some(1), ..over_an_hour },
            Self::Intake => over_an_hour,
            Self::Restart => Load { amount: Amount::Messages(100_000), ..delayed(BACKLOG_DELAY) },
            Self::Soak => soak::load(duration.unwrap_or(Duration::from_secs(30))),
        }
    }

    pub fn usual_ways(self) -> &'static [Way] {
        use Way::*;
        match self {
            Self::Sustained | Self::Large => &[Port, Ingress, Plugin, Plain, QuorumThenClassic],
            Self::Lateness1k | Self::Lateness10k | Self::Burst | Self::OneConfirm | Self::Intake => {
                &[Port, Ingress, Plugin, Plain]
            }
            Self::Undelayed => &[Port, Plain],
            Self::Restart => &[Port, Plugin],
            Self::SameMillisecond => &[Port, Ingress, Plain],
            Self::Idle | Self::Refill => &[Port],
            Self::Soak => &[Mixed],
        }
    }

    pub fn applies_to(self, way: Way) -> bool {
        match self {
            Self::Undelayed => way == Way::Port || !way.is_holdover(),
            Self::Idle => way == Way::Port,
            Self::Refill | Self::Soak => way.is_holdover(),
            Self::Restart => way.delays(),
            _ => true,
        }
    }

    pub async fn measure(self, rig: &mut Rig<'_>, load: &Load) -> Result<Figures> {
        match self {
            Self::Sustained | Self::Large | Self::Undelayed => speed::sustained(rig, load).await,
            Self::Lateness1k | Self::Lateness10k => speed::lateness(rig, load).await,
            Self::Burst | Self::SameMillisecond => speed::burst(rig, load).await,
            Self::OneConfirm | Self::Intake => speed::intake(rig, load).await,
            Self::Idle => footprint::idle(rig).await,
            Self::Refill => footprint::refill(rig, load).await,
            Self::Restart => footprint::restart(rig, load).await,
            Self::Soak => soak::run(rig, load).await,
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
