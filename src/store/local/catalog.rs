//! Each vhost's lanes and counts. They live in memory, and are saved as rows with the changes that they count.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::disk::{Disk, LaneId, View};
use super::lookahead::Lookahead;
use super::rows::{self, Stub};
use crate::codec::Reader;
use crate::status::{Backlog, ExchangeSeries, Metrics};
use crate::store::{Result, Siding};

/// What one exchange has stored: messages and bytes, pending and then parked.
struct Tally {
    counts: [u64; 4],
    series: Arc<ExchangeSeries>,
    unsaved: bool,
}

pub struct Vhost {
    pub name: String,
    pub lookahead: Arc<Lookahead>,
    pub siding_lanes: HashMap<Siding, LaneId>,
    /// With the number of messages in each.
    sidings: BTreeMap<LaneId, (Siding, u64)>,
    tallies: HashMap<String, Tally>,
    metrics: Arc<Metrics>,
    unsaved_tallies: Vec<String>,
    unsaved_sidings: BTreeSet<LaneId>,
}

impl Vhost {
    fn new(name: &str, lane: LaneId, metrics: Arc<Metrics>) -> Self {
        Self {
            name: name.into(),
            lookahead: Arc::new(Lookahead::new(lane)),
            siding_lanes: HashMap::new(),
            sidings: BTreeMap::new(),
            tallies: HashMap::new(),
            metrics,
            unsaved_tallies: Vec::new(),
            unsaved_sidings: BTreeSet::new(),
        }
    }

    /// Where pending messages are, unless they wait in a siding.
    pub fn main_lane(&self) -> LaneId {
        self.lookahead.lane
    }

    pub fn parked_lane(&self) -> LaneId {
        self.main_lane() + 1
    }

    /// In rising order.
    pub fn lanes(&self) -> impl Iterator<Item = LaneId> {
        [self.main_lane(), self.parked_lane()].into_iter().chain(self.sidings.keys().copied())
    }

    fn tally(&mut self, exchange: &str) -> &mut Tally {
        if !self.tallies.contains_key(exchange) {
            let series = self.metrics.exchange(&self.name, exchange);
            self.tallies.insert(exchange.into(), Tally { counts: [0; 4], series, unsaved: false });
        }
        let tally = self.tallies.get_mut(exchange).expect("inserted above");
        if !std::mem::replace(&mut tally.unsaved, true) {
            self.unsaved_tallies.push(exchange.into());
        }
        tally
    }

    pub fn series(&mut self, exchange: &str) -> &ExchangeSeries {
        &self.tally(exchange).series
    }

    /// Counts a message in (`sign` is 1) or out (-1).
    pub fn count(&mut self, stub: Stub<'_>, sign: i64) {
        let first = if stub.slot.lane == self.parked_lane() { 2 } else { 0 };
        let counts = &mut self.tally(stub.exchange).counts[first..];
        counts[0] = counts[0].saturating_add_signed(sign);
        counts[1] = counts[1].saturating_add_signed(sign * stub.size as i64);
        if let Some((_, count)) = self.sidings.get_mut(&stub.slot.lane) {
            *count = count.saturating_add_signed(sign);
            self.unsaved_sidings.insert(stub.slot.lane);
        }
    }

    fn add_siding(&mut self, siding: Siding, lane: LaneId, count: u64) {
        self.siding_lanes.insert(siding.clone(), lane);
        self.sidings.insert(lane, (siding, count));
    }

    pub fn has_messages_for(&self, exchange: &str) -> bool {
        self.tallies.contains_key(exchange)
    }

    fn save(&mut self, disk: &mut Disk) {
        for exchange in self.unsaved_tallies.drain(..) {
            let Some(tally) = self.tallies.get_mut(&exchange) else { continue };
            tally.unsaved = false;
            let value = (tally.counts[0] + tally.counts[2] > 0).then(|| rows::numbers(&tally.counts));
            disk.set_row(&rows::of_exchange(rows::TALLY, &self.name, &exchange), value.as_deref());
            if value.is_none() {
                self.tallies.remove(&exchange);
            }
        }
        for lane in std::mem::take(&mut self.unsaved_sidings) {
            let Some((siding, count)) = self.sidings.get(&lane) else { continue };
            let value = (*count > 0).then(|| rows::numbers(&[lane, *count]));
            disk.set_row(&rows::siding(&self.name, siding), value.as_deref());
            if value.is_none() {
                self.siding_lanes.remove(siding);
                self.sidings.remove(&lane);
            }
        }
    }
}

pub struct Catalog {
    pub vhosts: BTreeMap<String, Vhost>,
    next_lane: LaneId,
    metrics: Arc<Metrics>,
}

impl Catalog {
    pub fn load(view: &View, metrics: Arc<Metrics>) -> Result<Self> {
        let mut vhosts = BTreeMap::new();
        for (name, value) in view.rows(&[rows::VHOST])? {
            let name = Reader(&name).name()?;
            let mut vhost = Vhost::new(name, Reader(&value).u64()?, metrics.clone());
            let rows_of = |kind| view.rows(&rows::name(kind, [name.as_bytes()]));
            for (exchange, value) in rows_of(rows::TALLY)? {
                let mut value = Reader(&value);
                vhost.tally(Reader(&exchange).name()?).counts =
                    [value.u64()?, value.u64()?, value.u64()?, value.u64()?];
            }
            for (siding, value) in rows_of(rows::SIDING)? {
                let (mut siding, mut value) = (Reader(&siding), Reader(&value));
                let siding =
                    Siding { exchange: siding.name()?.into(), routing_key: siding.short().ok().map(Into::into) };
                vhost.add_siding(siding, value.u64()?, value.u64()?);
            }
            for exchange in rows_of(rows::PAUSED)?.keys() {
                vhost.lookahead.set_paused(Reader(exchange).name()?, true);
            }
            vhosts.insert(name.to_owned(), vhost);
        }
        let next_lane = vhosts.values().flat_map(Vhost::lanes).max().map_or(0, |last| last + 1);
        Ok(Self { vhosts, next_lane, metrics })
    }

    /// The vhost of this name, which is added if it is new.
    pub fn vhost(&mut self, disk: &mut Disk, name: &str) -> &mut Vhost {
        if !self.vhosts.contains_key(name) {
            disk.set_row(&rows::name(rows::VHOST, [name.as_bytes()]), Some(&rows::numbers(&[self.next_lane])));
            self.vhosts.insert(name.into(), Vhost::new(name, self.next_lane, self.metrics.clone()));
            self.next_lane += 2;
        }
        self.vhosts.get_mut(name).expect("inserted above")
    }

    /// The lane of a siding, which lasts until it is saved empty.
    pub fn siding_lane(&mut self, disk: &mut Disk, vhost: &str, siding: &Siding) -> LaneId {
        if let Some(lane) = self.vhost(disk, vhost).siding_lanes.get(siding) {
            return *lane;
        }
        let lane = self.next_lane;
        self.next_lane += 1;
        self.vhost(disk, vhost).add_siding(siding.clone(), lane, 0);
        lane
    }

    /// Removes a vhost that has no messages and no paused exchange.
    pub fn forget(&mut self, disk: &mut Disk, name: &str) -> bool {
        self.save(disk);
        let is_empty =
            self.vhosts.get(name).is_none_or(|vhost| vhost.tallies.is_empty() && vhost.lookahead.paused().is_empty());
        if is_empty && self.vhosts.remove(name).is_some() {
            disk.set_row(&rows::name(rows::VHOST, [name.as_bytes()]), None);
        }
        is_empty
    }

    /// Must come before every commit.
    pub fn save(&mut self, disk: &mut Disk) {
        self.vhosts.values_mut().for_each(|vhost| vhost.save(disk));
    }

    pub fn backlogs(&self) -> Vec<Backlog> {
        let mut backlogs = Vec::new();
        for vhost in self.vhosts.values() {
            for (exchange, &Tally { counts: [pending, pending_bytes, parked, _], .. }) in &vhost.tallies {
                backlogs.push(Backlog {
                    vhost: vhost.name.clone(),
                    exchange: exchange.clone(),
                    pending,
                    pending_bytes,
                    parked,
                });
            }
        }
        backlogs.retain(|backlog| backlog.pending + backlog.parked > 0);
        backlogs.sort_by(|a, b| (&a.vhost, &a.exchange).cmp(&(&b.vhost, &b.exchange)));
        backlogs
    }

    pub fn stored_bytes(&self) -> u64 {
        let tallies = self.vhosts.values().flat_map(|vhost| vhost.tallies.values());
        tallies.map(|tally| tally.counts[1] + tally.counts[3]).sum()
    }
}
