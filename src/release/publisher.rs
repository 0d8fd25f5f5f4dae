//! Publishes on one connection, and works out from confirms, returns and closes what became of each message.
//!
//! One bad publish closes its channel without saying which, and leaves its neighbours in doubt. So each
//! exchange has a line with a channel of its own, and a message unlike any that has passed is sent alone.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use super::{Item, Load};
use crate::amqp::frame::Outbox;
use crate::amqp::method::{Confirm, Publish};
use crate::amqp::{Closed, SAFE_SIZE};
use crate::clock::{Millis, Now};
use crate::message::properties::{Properties, Property};
use crate::message::{Fields, Id, delay};
use crate::store::Siding;

const MAX_CHANNELS: u16 = 256;
const MAX_PROVEN: usize = 10_000;
/// A queue without a majority never confirms, and soon has the broker stop reading the whole connection.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(5);
/// A retry is alone on its line, so it holds up nothing, and sending it again would only repeat it.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_STRIKES: u8 = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Confirmed {
        sent: Now,
    },
    Unroutable(String),
    Refused(String),
    /// Worth trying again later.
    Failed(&'static str),
}

#[derive(Debug)]
struct Sent {
    item: Item,
    tag: u64,
    at: (Now, Instant),
    returned: bool,
}

/// Messages that go out in order on one channel: an exchange's, or the retries of one destination.
#[derive(Debug, Default)]
struct Line {
    queued: VecDeque<Item>,
    in_flight: VecDeque<Sent>,
    /// Borrowed while anything is in flight.
    channel: Option<u16>,
    /// Nothing may join what is in flight.
    alone: bool,
}

#[derive(Debug, Default)]
struct Channel {
    /// 0 until the channel is opened.
    last_tag: u64,
    line: Option<Siding>,
}

/// What the broker has accepted on this connection.
#[derive(Debug, Default)]
struct Proven {
    size: usize,
    users: HashSet<Vec<u8>>,
    /// Routing keys, for the exchanges on which it has refused one.
    topics: HashMap<String, HashSet<Vec<u8>>>,
}

fn user_of<'a>(message: &Fields<'a>) -> Option<&'a [u8]> {
    Properties::parse(message.properties).ok()?.get(Property::UserId)
}

impl Proven {
    fn covers(&self, message: &Fields<'_>) -> bool {
        message.body.len() <= self.size.max(SAFE_SIZE)
            && user_of(message).is_none_or(|user| self.users.contains(user))
            && (self.topics.is_empty()
                || self.topics.get(message.exchange).is_none_or(|keys| keys.contains(message.routing_key)))
    }

    fn add(&mut self, message: &Fields<'_>) {
        let remember = |set: &mut HashSet<Vec<u8>>, value: &[u8]| {
            if set.len() >= MAX_PROVEN {
                set.clear();
            }
            set.insert(value.into());
        };
        self.size = self.size.max(message.body.len());
        user_of(message).inspect(|user| remember(&mut self.users, user));
        self.topics.get_mut(message.exchange).into_iter().for_each(|keys| remember(keys, message.routing_key));
    }
}

#[derive(Debug, Default)]
pub struct Publisher {
    lines: HashMap<Siding, Line>,
    /// Channel 1 comes first.
    channels: Vec<Channel>,
    free_channels: Vec<u16>,
    channel_max: u16,
    proven: Proven,
    /// The line pushed to last, to save building its name for every message.
    last_line: Option<Siding>,
    pub retry_lines: usize,
    pub load: Load,
    outcomes: Vec<(Item, Outcome)>,
}

impl Publisher {
    pub fn new(channel_max: u16) -> Self {
        Self { channel_max: channel_max.min(MAX_CHANNELS), ..Self::default() }
    }

    pub fn push(&mut self, item: Item) {
        self.load.add(&item);
        let fields = item.message.fields();
        let is_retry = item.round.as_ref().is_some_and(|round| round.routing_key.is_some());
        // While a destination has a line of retries, its new messages follow them there.
        let own_line = (is_retry || self.retry_lines > 0).then(|| Siding::for_destination(&fields));
        let name = match own_line.filter(|name| is_retry || self.lines.contains_key(name)) {
            Some(name) => name,
            None => {
                let last =
                    self.last_line.take().filter(|last| last.routing_key.is_none() && last.exchange == fields.exchange);
                last.unwrap_or_else(|| Siding::for_exchange(fields.exchange))
            }
        };
        match self.lines.get_mut(&name) {
            Some(line) => line.queued.push_back(item),
            None => {
                self.retry_lines += usize::from(is_retry);
                self.lines.insert(name.clone(), Line { queued: [item].into(), ..Line::default() });
            }
        }
        self.last_line = Some(name);
    }

    /// Writes out all that may be sent now.
    pub fn send(&mut self, outbox: &mut Outbox, at: (Now, Instant)) {
        for (name, line) in &mut self.lines {
            while let Some(item) = line.queued.front() {
                let fields = item.message.fields();
                let alone = item.suspect || !self.proven.covers(&fields);
                if !line.in_flight.is_empty() && (alone || line.alone) {
                    break;
                }
                let Some(properties) = delay::with_id(fields.properties, fields.id).ok().filter(|all| outbox.fits(all))
                else {
                    let why = "its properties are unreadable, or with x-holdover-id exceed the broker's frame_max";
                    self.outcomes.extend(line.queued.pop_front().map(|item| (item, Outcome::Refused(why.into()))));
                    continue;
                };
                let unopened = Some(self.channels.len() as u16 + 1).filter(|number| *number <= self.channel_max);
                let Some(number) = line.channel.or_else(|| self.free_channels.pop()).or(unopened) else { break };
                self.channels.resize_with(self.channels.len().max(number.into()), Channel::default);
                let channel = &mut self.channels[usize::from(number) - 1];
                if line.channel.replace(number).is_none() {
                    channel.line = Some(name.clone());
                }
                if channel.last_tag == 0 {
                    outbox.open_confirm_channel(number);
                }
                channel.last_tag += 1;
                let publish = Publish::to(fields.exchange.as_bytes(), fields.routing_key).mandatory();
                outbox.publish(number, publish, &properties, fields.body);
                line.alone = alone;
                let tag = channel.last_tag;
                line.in_flight.extend(line.queued.pop_front().map(|item| Sent { item, tag, at, returned: false }));
            }
        }
        self.lines.retain(|name, line| {
            let is_done = line.queued.is_empty() && line.in_flight.is_empty();
            self.retry_lines -= usize::from(is_done && name.routing_key.is_some());
            !is_done
        });
    }

    fn line_on<'a>(lines: &'a mut HashMap<Siding, Line>, channels: &[Channel], number: u16) -> Option<&'a mut Line> {
        lines.get_mut(channels.get(usize::from(number).checked_sub(1)?)?.line.as_ref()?)
    }

    /// A return comes before its confirm, and names its message only by content.
    pub fn handle_return(&mut self, channel: u16, id: Id) {
        let line = Self::line_on(&mut self.lines, &self.channels, channel);
        if let Some(sent) = line.and_then(|line| line.in_flight.iter_mut().find(|sent| sent.item.message.id() == id)) {
            sent.returned = true;
        }
    }

    pub fn handle_confirm(&mut self, channel: u16, confirm: Confirm) {
        let Some(line) = Self::line_on(&mut self.lines, &self.channels, channel) else { return };
        let first = if confirm.multiple { 0 } else { line.in_flight.partition_point(|sent| sent.tag < confirm.tag) };
        let count = line.in_flight.range(first..).take_while(|sent| confirm.covers(sent.tag)).count();
        for Sent { item, at, returned, .. } in line.in_flight.drain(first..first + count) {
            if line.alone {
                self.proven.add(&item.message.fields());
            }
            let outcome = match (confirm.ack, returned) {
                (false, _) => Outcome::Failed("the broker sent a nack; a queue may be full"),
                (true, true) => Outcome::Unroutable("no queue is bound for its routing key".into()),
                (true, false) => Outcome::Confirmed { sent: at.0 },
            };
            self.outcomes.push((item, outcome));
        }
        if line.in_flight.is_empty() {
            line.channel = None;
            self.channels[usize::from(channel) - 1].line = None;
            self.free_channels.push(channel);
        }
    }

    pub fn handle_channel_close(&mut self, number: u16, closed: &Closed) {
        let line = Self::line_on(&mut self.lines, &self.channels, number);
        let Some(channel) = usize::from(number).checked_sub(1).and_then(|index| self.channels.get_mut(index)) else {
            return;
        };
        let (name, Some(line)) = (std::mem::take(channel).line, line) else { return };
        self.free_channels.push(number);
        line.channel = None;

        let is_topic = closed.text.contains("access to topic");
        if let Some(name) = name.filter(|_| is_topic) {
            self.proven.topics.insert(name.exchange, HashSet::new());
        }
        let in_flight = line.in_flight.drain(..).map(|sent| sent.item);
        let outcome =
            if closed.code == Closed::NOT_FOUND { Outcome::Unroutable } else { Outcome::Refused }(closed.to_string());
        if closed.code == Closed::NOT_FOUND || closed.code == Closed::ACCESS_REFUSED && !is_topic {
            // The fault is the exchange's, so it is the same for the whole line.
            self.outcomes.extend(in_flight.chain(line.queued.drain(..)).map(|item| (item, outcome.clone())));
        } else if in_flight.len() == 1 {
            self.outcomes.extend(in_flight.map(|item| (item, outcome.clone())));
        } else {
            in_flight.rev().for_each(|item| line.queued.push_front(Item { suspect: true, ..item }));
        }
    }

    pub fn take_outcomes(&mut self) -> Vec<(Item, Outcome)> {
        self.outcomes.iter().for_each(|(item, _)| self.load.remove(item));
        std::mem::take(&mut self.outcomes)
    }

    /// Takes back what is queued for an exchange and not yet sent.
    pub fn withdraw(&mut self, exchange: &str) -> Vec<Item> {
        let lines = self.lines.iter_mut().filter(|(name, _)| name.exchange == exchange);
        let mut items: Vec<_> = lines.flat_map(|(_, line)| line.queued.drain(..)).collect();
        items.iter().for_each(|item| self.load.remove(item));
        items.sort_by_key(|item| item.message.position());
        items
    }

    /// Fails the messages that have gone unconfirmed for too long, counting from `since` at the
    /// earliest. Says whether there was one, after which the connection is of no more use.
    pub fn time_out(&mut self, since: Instant, now: Instant) -> bool {
        let before = self.outcomes.len();
        for (name, line) in &mut self.lines {
            let limit =
                if name.routing_key.is_some() && line.in_flight.len() == 1 { RETRY_TIMEOUT } else { CONFIRM_TIMEOUT };
            let overdue = line.in_flight.partition_point(|sent| now > sent.at.1.max(since) + limit);
            let why = || Outcome::Failed("the broker did not confirm; a queue may have lost its majority");
            self.outcomes.extend(line.in_flight.drain(..overdue).map(|sent| (sent.item, why())));
        }
        self.outcomes.len() > before
    }

    /// The broker dropped the connection over something that it was sent. Finds out what, try by try.
    pub fn blame(&mut self, closed: &Closed) {
        let is_alone = self.lines.values().map(|line| line.in_flight.len()).sum::<usize>() == 1;
        for line in self.lines.values_mut() {
            for Sent { item, .. } in &mut line.in_flight {
                item.suspect = true;
                item.strikes += u8::from(is_alone);
            }
            let is_culprit = line.in_flight.front().is_some_and(|sent| sent.item.strikes >= MAX_STRIKES);
            let culprit = is_culprit.then(|| line.in_flight.pop_front()).flatten();
            self.outcomes.extend(culprit.map(|sent| (sent.item, Outcome::Refused(closed.to_string()))));
        }
    }

    pub fn oldest_due(&self) -> Option<Millis> {
        let fronts = self
            .lines
            .values()
            .filter_map(|line| line.in_flight.front().map(|sent| &sent.item).or(line.queued.front()));
        fronts.map(|item| item.message.due()).min()
    }

    /// What was sent and is unconfirmed, and what was not sent.
    pub fn into_items(self) -> (Vec<Item>, Vec<Item>) {
        let (mut sent, mut unsent) = (Vec::new(), Vec::new());
        for line in self.lines.into_values() {
            sent.extend(line.in_flight.into_iter().map(|sent| sent.item));
            unsent.extend(line.queued);
        }
        sent.sort_by_key(|item| item.message.position());
        (sent, unsent)
    }
}
