//! Every query parameter, with what the OpenAPI document says of it.

use std::ops::RangeInclusive;

pub const MAX_PAGE: u64 = 1000;

pub struct Parameter {
    pub name: &'static str,
    pub kind: Kind,
    pub is_required: bool,
    pub about: &'static str,
}

pub enum Kind {
    Text,
    Flag,
    Choice(&'static [&'static str]),
    Number { range: RangeInclusive<u64>, default: u64 },
}

const fn optional(name: &'static str, kind: Kind, about: &'static str) -> Parameter {
    Parameter { name, kind, is_required: false, about }
}

const fn text(name: &'static str, about: &'static str) -> Parameter {
    optional(name, Kind::Text, about)
}

const fn number(name: &'static str, most: u64, default: u64, about: &'static str) -> Parameter {
    optional(name, Kind::Number { range: 1..=most, default }, about)
}

pub const VHOST: Parameter =
    text("vhost", "Without it, a read covers every vhost, and a change only that of the sidecar's --amqp-url.");
pub const EXCHANGE: Parameter = text("exchange", "Where the messages go when due. The default one is amq.default.");
pub const QUEUE: Parameter = text("queue", "The adopted queue that the messages came from.");
pub const ROUTING_KEY: Parameter = text("routing_key", "The whole routing key.");
pub const KEY: Parameter = text("key", "The publisher's name for a message: x-delay-key, or what key_from names.");
pub const ID: Parameter = text("id", "Holdover's id for a message, which finds it in any vhost.");
pub const MESSAGE_ID: Parameter = text("message_id", "The property. Takes a scan.");
pub const CORRELATION_ID: Parameter = text("correlation_id", "The property. Takes a scan.");
pub const DUE_FROM: Parameter =
    text("due_from", "Due at or after this time: now, 30m, RFC 3339 or epoch milliseconds.");
pub const DUE_BEFORE: Parameter = text("due_before", "Due before this time, written like due_from.");
pub const SELECTION: &[Parameter] =
    &[VHOST, EXCHANGE, QUEUE, ROUTING_KEY, KEY, ID, MESSAGE_ID, CORRELATION_ID, DUE_FROM, DUE_BEFORE];

pub const STATE: Parameter = optional("state", Kind::Choice(&["pending", "parked"]), "Without it, both.");
pub const REASON: Parameter =
    optional("reason", Kind::Choice(&["unroutable", "refused", "invalid", "damaged"]), "Why they are parked.");

pub const LIMIT: Parameter = number("limit", MAX_PAGE, 100, "At most this many. Large headers make a page shorter.");
pub const AFTER: Parameter = text("after", "The `next` of the page before.");

pub const DRY_RUN: Parameter = optional("dry_run", Kind::Flag, "Count, and change nothing.");
pub const APPROVE: Parameter = optional(
    "approve",
    Kind::Flag,
    "Needed, except by a replay, if no key, id, message_id or correlation_id is given.",
);
pub const TO: Parameter =
    Parameter { is_required: true, ..text("to", "The new due time: 30m from now, RFC 3339 or epoch milliseconds.") };
pub const ONE_EXCHANGE: Parameter = Parameter { is_required: true, ..EXCHANGE };

pub const FROM: Parameter = text("from", "The start of the first bin, rounded down to a minute. Without it, now.");
pub const MINUTES: Parameter = number("minutes", 6_000_000, 1, "The length of each bin.");
pub const BINS: Parameter = number("bins", 1000, 60, "The number of bins.");

pub const END_LINE: Parameter =
    optional("end_line", Kind::Flag, "End with an empty line, which shows that nothing was cut off on the way.");
pub const ONLY_VHOST: Parameter = Parameter { about: "Leave out the lines of every other vhost.", ..VHOST };
pub const FIRST_LINE: Parameter =
    number("first_line", 1 << 53, 1, "The number of the body's first line, if a file is sent in parts.");
