//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Parser, ValueEnum, value_parser};
use url::Url;

use crate::load::{Amount, Delay, Load, in_flight_for};
use crate::scenario::Scenario;
use crate::way::Way;

/// Measures Holdover on a real broker, beside a plain queue and the delayed-message plugin.
#[derive(Parser)]
#[command(override_usage = "scripts/bench [OPTIONS] [SCENARIO]...")]
pub struct Options {
    /// What to measure [default: all but soak]
    #[arg(value_name = "SCENARIO")]
    scenarios: Vec<Scenario>,
    /// The ways to compare, separated by commas [default: those that suit the scenario]
    #[arg(long = "way", value_name = "WAY", value_delimiter = ',', requires_if("plugin", "plugin_url"))]
    ways: Vec<Way>,
    /// Report the median of this many runs
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub runs: u32,

    /// A broker that nothing else uses: its queue holdover.ingress is deleted [default: a throwaway one]
    #[arg(long, value_name = "URL", help_heading = "Servers")]
    pub amqp_url: Url,
    /// That broker's management API, which --vhosts and adopted queues need
    #[arg(long, value_name = "URL", help_heading = "Servers")]
    pub management_url: Option<Url>,
    /// A throwaway broker with the plugin
    #[arg(long, value_name = "URL", help_heading = "Servers")]
    pub plugin_url: Option<Url>,
    /// The folder in which scripts/broker runs that broker. With it, what the plugin holds is counted, and deleted
    /// after each trial, and `restart` kills that broker. Without it, each trial leaves its backlog to the next
    #[arg(long, value_name = "DIR", requires = "plugin_url", help_heading = "Servers")]
    pub plugin_dir: Option<PathBuf>,
    /// The binary to measure [default: this checkout's]
    #[arg(long, value_name = "PATH", help_heading = "Servers")]
    #[arg(default_value = env!("CARGO_BIN_EXE_holdover"), hide_default_value = true)]
    pub holdover: PathBuf,
    /// A further argument for `holdover run`; repeat it for each word
    #[arg(long = "holdover-arg", value_name = "ARG", allow_hyphen_values = true, help_heading = "Servers")]
    pub holdover_args: Vec<String>,
    /// A shell command to run before each new Holdover starts, such as one that empties its database
    #[arg(long, value_name = "COMMAND", help_heading = "Servers")]
    pub prepare: Option<String>,
    /// Where Holdover's data folders go; it should be on a real disk [default: target/tmp]
    #[arg(long, value_name = "DIR", help_heading = "Servers")]
    #[arg(default_value = env!("CARGO_TARGET_TMPDIR"), hide_default_value = true)]
    pub temp_dir: PathBuf,

    /// How long to publish
    #[arg(long, value_parser = humantime::parse_duration, help_heading = "Load")]
    duration: Option<Duration>,
    /// How many messages to publish, in place of a duration
    #[arg(long, conflicts_with = "duration", value_parser = value_parser!(u64).range(1..), help_heading = "Load")]
    messages: Option<u64>,
    /// Messages to put in first, due in one to two hours
    #[arg(long, value_name = "MESSAGES", value_parser = value_parser!(u64).range(1..), help_heading = "Load")]
    backlog: Option<u64>,
    /// Messages per second
    #[arg(long, value_parser = value_parser!(u32).range(1..), help_heading = "Load")]
    rate: Option<u32>,
    /// One delay, such as 500ms, or a range, such as 1ms..1year. For `burst`, its width is that of the burst
    #[arg(long, help_heading = "Load")]
    delay: Option<Delay>,
    /// Draw a quarter of the delays evenly from each power of ten, so that a wide range has short ones too
    #[arg(long, help_heading = "Load")]
    mixed_delays: bool,
    /// The size of a body, such as 0, 256 or 16MiB
    #[arg(long, value_name = "SIZE", help_heading = "Load")]
    body: Option<ByteSize>,
    /// Connections that publish; each vhost gets at least one
    #[arg(long, value_parser = value_parser!(u32).range(1..), help_heading = "Load")]
    publishers: Option<u32>,
    /// Connect to Holdover's AMQP port with TLS
    #[arg(long, help_heading = "Load")]
    tls: bool,
    /// Whether to use publisher confirms
    #[arg(long, value_name = "on|off", default_value = "on", help_heading = "Load")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    confirms: bool,
    /// Unconfirmed messages, shared among the publishers, who get at least one each [default: 1000, within 64 MiB]
    #[arg(long, value_name = "MESSAGES", value_parser = value_parser!(u64).range(1..), help_heading = "Load")]
    in_flight: Option<u64>,
    /// Exchanges to spread the messages over
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..), help_heading = "Load")]
    exchanges: u32,
    /// Vhosts to spread the messages over, each with those exchanges. Leaves out the plugin
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..), help_heading = "Load")]
    vhosts: u32,
    /// Route this share to a full reject-publish queue, and measure the rest. Leaves out the ways with no delay
    #[arg(long, value_name = "PERCENT", value_parser = value_parser!(u32).range(..100), help_heading = "Load")]
    broken: Option<u32>,
    /// Give each message a routing key of its own
    #[arg(long, conflicts_with = "broken", help_heading = "Load")]
    distinct_routing_keys: bool,
    /// Declare and bind the exchange before every publish, as some frameworks do
    #[arg(long, help_heading = "Load")]
    redeclare: bool,
    /// Give each message an x-delay-key of its own
    #[arg(long, help_heading = "Load")]
    keyed: bool,
    /// Connections that `idle` opens
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..), help_heading = "Load")]
    pub connections: u32,
    /// How often `refill` fills and drains
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..), help_heading = "Load")]
    pub cycles: u32,

    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    pub fn scenarios(&self) -> Vec<Scenario> {
        if !self.scenarios.is_empty() {
            return self.scenarios.clone();
        }
        Scenario::value_variants().iter().copied().filter(|&scenario| scenario != Scenario::Soak).collect()
    }

    pub fn ways(&self, scenario: Scenario) -> Vec<Way> {
        let wanted = if self.ways.is_empty() { scenario.usual_ways() } else { &self.ways };
        let is_at_hand = |way| match (way, scenario) {
            (Way::Plugin, _) if self.vhosts > 1 => false,
            (Way::Plugin, Scenario::Restart) => self.plugin_dir.is_some(),
            (Way::Plugin, _) => self.plugin_url.is_some(),
            _ => way.delays() || self.broken.is_none(),
        };
        wanted.iter().copied().filter(|&way| scenario.applies_to(way) && is_at_hand(way)).collect()
    }

    /// A scenario's load, with what the command line changes.
    pub fn load(&self, scenario: Scenario) -> Load {
        let load = scenario.load(self.duration);
        let amount = self.messages.map(Amount::Messages).or(self.duration.map(Amount::Time));
        let body = self.body.map_or(load.body, |size| size.as_u64() as usize);
        let mixed_bodies = load.mixed_bodies && self.body.is_none();
        let usual_in_flight = load.in_flight.map(|usual| usual.min(in_flight_for(body)));
        Load {
            amount: amount.unwrap_or(load.amount),
            backlog: self.backlog.unwrap_or(load.backlog),
            rate: self.rate.or(load.rate),
            delay: load.delay.map(|usual| self.delay.unwrap_or(usual)),
            mixed_delays: load.mixed_delays || self.mixed_delays,
            body,
            mixed_bodies,
            publishers: self.publishers.unwrap_or(load.publishers),
            tls: self.tls,
            in_flight: self.in_flight.or(usual_in_flight).filter(|_| self.confirms),
            exchanges: self.exchanges,
            vhosts: self.vhosts,
            // A fanout exchange, which distinct routing keys need, has no way to single some out.
            broken_percent: if self.distinct_routing_keys { 0 } else { self.broken.unwrap_or(load.broken_percent) },
            distinct_routing_keys: self.distinct_routing_keys,
            redeclare: self.redeclare,
            keyed: self.keyed,
            ..load
        }
    }
}
