//! The flags that select messages, and the query that they become. The sidecar checks the values.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use clap::{Args, ValueEnum};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};

#[derive(Args)]
#[command(next_help_heading = "Selection")]
pub struct Selection {
    /// Where the messages go when due; amq.default for the default exchange
    #[arg(long, value_name = "NAME")]
    exchange: Option<OsString>,

    /// The adopted queue that they came from
    #[arg(long, value_name = "NAME")]
    queue: Option<OsString>,

    /// The whole routing key
    #[arg(long, value_name = "KEY")]
    routing_key: Option<OsString>,

    /// The publisher's name for a message: x-delay-key, or what key_from names
    #[arg(long)]
    key: Option<OsString>,

    /// Holdover's id for a message, as `list` prints it
    #[arg(long)]
    id: Option<OsString>,

    /// The property message_id. Takes a scan
    #[arg(long, value_name = "ID")]
    message_id: Option<OsString>,

    /// The property correlation_id. Takes a scan
    #[arg(long, value_name = "ID")]
    correlation_id: Option<OsString>,

    /// Due at or after this: now, a duration from now such as 30m, or a time such as 2030-01-31T09:00:00Z
    #[arg(long, value_name = "TIME")]
    due_from: Option<OsString>,

    /// Due before this
    #[arg(long, value_name = "TIME")]
    due_before: Option<OsString>,
}

pub const NAMING_FLAGS: &str = "--key, --id, --message-id or --correlation-id";

impl Selection {
    /// Whether it is of particular messages, and not of all that share a destination or a time.
    pub fn names_messages(&self) -> bool {
        [&self.key, &self.id, &self.message_id, &self.correlation_id].iter().any(|name| name.is_some())
    }

    pub fn add_to(&self, query: Query) -> Query {
        let values = [
            ("exchange", &self.exchange),
            ("queue", &self.queue),
            ("routing_key", &self.routing_key),
            ("key", &self.key),
            ("id", &self.id),
            ("message_id", &self.message_id),
            ("correlation_id", &self.correlation_id),
            ("due_from", &self.due_from),
            ("due_before", &self.due_before),
        ];
        values
            .into_iter()
            .fold(query, |query, (name, value)| query.with(name, value.as_deref().map(OsStrExt::as_bytes)))
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum State {
    Pending,
    Parked,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Reason {
    /// No route, or no such exchange, at the due time
    Unroutable,
    /// The broker refused the release
    Refused,
    /// Holdover could not take it as it was sent
    Invalid,
    /// Its stored bytes failed their check
    Damaged,
}

/// The query of a URL. Values are bytes, since keys need not be text.
#[derive(Clone, Default)]
pub struct Query(Vec<String>);

impl Query {
    pub fn with(mut self, name: &str, value: Option<impl AsRef<[u8]>>) -> Self {
        self.0.extend(value.map(|value| format!("{name}={}", percent_encode(value.as_ref(), NON_ALPHANUMERIC))));
        self
    }

    pub fn with_flag(self, name: &str, is_set: bool) -> Self {
        self.with(name, is_set.then_some("true"))
    }

    pub fn with_choice(self, name: &str, choice: Option<impl ValueEnum>) -> Self {
        self.with(name, choice.and_then(|choice| choice.to_possible_value()).as_ref().map(|value| value.get_name()))
    }

    pub fn encode(&self) -> String {
        self.0.join("&")
    }
}
