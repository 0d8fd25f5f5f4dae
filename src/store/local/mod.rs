//! The default store: a redb file and its journal, in the data folder.
//!
//! Calls become jobs for the `engine`, the one thread that owns the `ledger`. The ledger keeps each vhost's
//! messages in lanes on the `disk`, and feeds the `lookahead` from which release claims them.

mod catalog;
mod disk;
mod engine;
mod ledger;
mod lookahead;
mod rows;
mod schedule;
mod sweep;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;

use self::catalog::Catalog;
pub use self::disk::Sizes;
use self::disk::{Disk, LaneId, Slot, View};
use self::engine::Engine;
use self::ledger::Ledger;
use self::schedule::LocalSchedule;
use self::sweep::Sweep;
use super::{Bins, Budget, Edit, Listed, Result, Schedule, Selector, Store, StoreError};
use crate::message::{Action, Message, Operation, Position};
use crate::status::{Backlog, Metrics};

const EXPORT_BATCH: Budget = Budget { messages: 1024, bytes: 512 << 10 };

#[derive(Clone, Debug)]
pub struct Settings {
    pub folder: PathBuf,
    /// Intake stops while the disk has fewer bytes free.
    pub min_free_disk: u64,
    pub sizes: Sizes,
}

pub struct LocalStore {
    engine: Engine,
}

impl LocalStore {
    pub fn open(settings: Settings, metrics: Arc<Metrics>) -> Result<Self> {
        let disk = Disk::open(&settings.folder, settings.sizes)?;
        let catalog = Catalog::load(&disk.view, metrics.clone())?;
        Ok(Self { engine: Engine::start(Ledger { disk, catalog }, settings, metrics)? })
    }

    /// Counts what one sweep has edited, and says whether a message can have moved behind it.
    async fn edit_once(&self, selector: &Selector, edit: Edit) -> Result<(u64, bool)> {
        let (mut sweep, mut edited, mut is_done) = (Sweep::new(selector, Position::FIRST), 0, false);
        while !is_done {
            until_clear(&self.engine.full).await?;
            let step = move |ledger: &mut Ledger| {
                let Some(found) = sweep.step(ledger)? else { return Ok((sweep, edited, true)) };
                for (lane, message) in &found.messages {
                    edited += u64::from(ledger.book(&found.vhost).edit(*lane, message, edit)?);
                }
                Ok((sweep, edited, false))
            };
            (sweep, edited, is_done) = self.engine.read(step).await?;
        }
        Ok((edited, sweep.met_siding))
    }
}

#[async_trait]
impl Store for LocalStore {
    async fn write(&self, operations: Vec<Operation>) -> Result<()> {
        if operations.iter().any(|operation| operation.action != Action::Cancel) {
            until_clear(&self.engine.exhausted).await?;
        }
        until_clear(&self.engine.full).await?;
        self.engine.change(|ledger| ledger.write(operations)).await
    }

    fn blocked(&self) -> watch::Receiver<Option<String>> {
        self.engine.blocked.clone()
    }

    fn vhosts(&self) -> watch::Receiver<BTreeSet<String>> {
        self.engine.vhosts.clone()
    }

    async fn schedule(&self, vhost: &str) -> Result<Arc<dyn Schedule>> {
        let (vhost, name) = (Arc::from(vhost), vhost.to_owned());
        let lookahead = self.engine.read(move |ledger| Ok(ledger.book(&name).vhost.lookahead.clone())).await?;
        Ok(Arc::new(LocalSchedule { vhost, lookahead, engine: self.engine.clone() }))
    }

    async fn forget(&self, vhost: &str) -> Result<bool> {
        let vhost = vhost.to_owned();
        self.engine.change(move |ledger| Ok(ledger.catalog.forget(&mut ledger.disk, &vhost))).await
    }

    async fn backlogs(&self) -> Result<Vec<Backlog>> {
        self.engine.read(|ledger| Ok(ledger.catalog.backlogs())).await
    }

    async fn histogram(&self, vhost: Option<&str>, bins: Bins) -> Result<Vec<u64>> {
        let name = vhost.map(str::to_owned);
        let job = move |ledger: &mut Ledger| {
            let mut counts = vec![0; bins.count + 2];
            for vhost in
                ledger.catalog.vhosts.values().filter(|vhost| name.as_ref().is_none_or(|name| *name == vhost.name))
            {
                for lane in vhost.lanes().filter(|lane| *lane != vhost.parked_lane()) {
                    ledger.disk.view.count_minutes(lane, |minute, count| counts[bins.index(minute)] += count)?;
                }
            }
            Ok(counts.into_iter().map(|count| count.max(0) as u64).collect())
        };
        self.engine.read(job).await
    }

    async fn list(&self, selector: &Selector, from: Position, limit: usize, body_limit: usize) -> Result<Vec<Listed>> {
        let (mut sweep, mut page) = (Sweep::new(selector, from), Vec::<Listed>::new());
        sweep.step_size = limit.max(1);
        loop {
            let found;
            (found, sweep) = self.engine.read(move |ledger| Ok((sweep.step(ledger)?, sweep))).await?;
            let Some(found) = found else { return Ok(page) };
            page.extend(found.messages.iter().map(|(_, message)| Listed::new(message, body_limit)));
            page.sort_by_key(|listed| listed.message.position());
            page.dedup_by_key(|listed| listed.message.position());
            page.truncate(limit);
            if page.len() == limit {
                sweep.end = page.last().map_or(Position::FIRST, |last| last.message.position());
            }
        }
    }

    async fn edit(&self, selector: &Selector, edit: Edit) -> Result<u64> {
        let (mut edited, may_have_missed) = self.edit_once(selector, edit).await?;
        if may_have_missed && matches!(edit, Edit::Cancel | Edit::Drop) {
            edited += self.edit_once(selector, edit).await?.0;
        }
        self.engine.change(move |_| Ok(edited)).await
    }

    async fn export(&self) -> Result<BoxStream<'static, Result<Vec<Message>>>> {
        let snapshot = |ledger: &mut Ledger| {
            let vhosts = ledger.catalog.vhosts.values();
            let lanes: Vec<_> = vhosts.flat_map(|vhost| vhost.lanes().map(|lane| (vhost.name.clone(), lane))).collect();
            Ok((ledger.disk.view.snapshot(), lanes))
        };
        let (mut view, lanes) = self.engine.read(snapshot).await?;
        let (sender, batches) = mpsc::channel(1);
        tokio::task::spawn_blocking(move || {
            for (vhost, lane) in lanes {
                let mut next = Some(Position::FIRST);
                while let Some(position) = next {
                    let batch = export_batch(&mut view, &vhost, lane, position).map(|(batch, resume)| {
                        next = resume;
                        batch
                    });
                    let failed = batch.is_err();
                    if sender.blocking_send(batch).is_err() || failed {
                        return;
                    }
                }
            }
        });
        Ok(ReceiverStream::new(batches).boxed())
    }

    async fn import(&self, messages: Vec<Message>) -> Result<u64> {
        self.blocked().wait_for(Option::is_none).await.map_err(|_| StoreError::Closed)?;
        until_clear(&self.engine.full).await?;
        self.engine.change(|ledger| ledger.import(messages)).await
    }

    async fn set_paused(&self, vhost: &str, exchange: &str, paused: bool) -> Result<()> {
        let (vhost, exchange) = (vhost.to_owned(), exchange.to_owned());
        let job = move |ledger: &mut Ledger| {
            ledger.book(&vhost).vhost.lookahead.set_paused(&exchange, paused);
            ledger.disk.set_row(&rows::of_exchange(rows::PAUSED, &vhost, &exchange), paused.then_some(&[]));
            Ok(())
        };
        self.engine.change(job).await
    }

    async fn paused(&self) -> Result<Vec<(String, String)>> {
        let job = |ledger: &mut Ledger| {
            let mut paused = Vec::new();
            for vhost in ledger.catalog.vhosts.values() {
                paused.extend(vhost.lookahead.paused().iter().map(|exchange| (vhost.name.clone(), exchange.clone())));
            }
            Ok(paused)
        };
        self.engine.read(job).await
    }

    async fn note(&self, name: &str) -> Result<Option<String>> {
        let name = rows::note(name);
        let value = self.engine.read(move |ledger| ledger.disk.view.row(&name)).await?;
        Ok(value.map(|value| String::from_utf8_lossy(&value).into_owned()))
    }

    async fn set_note(&self, name: &str, value: Option<&str>) -> Result<()> {
        let (name, value) = (rows::note(name), value.map(str::to_owned));
        let job = move |ledger: &mut Ledger| {
            ledger.disk.set_row(&name, value.as_deref().map(str::as_bytes));
            Ok(())
        };
        self.engine.change(job).await
    }

    async fn close(&self) -> Result<()> {
        self.engine.close().await
    }
}

async fn until_clear(flag: &watch::Receiver<bool>) -> Result<()> {
    flag.clone().wait_for(|is_set| !is_set).await.map(drop).map_err(|_| StoreError::Closed)
}

fn export_batch(
    view: &mut View,
    vhost: &str,
    lane: LaneId,
    position: Position,
) -> Result<(Vec<Message>, Option<Position>)> {
    let (mut batch, mut budget) = (Vec::new(), EXPORT_BATCH);
    let next = view.read(Slot { lane, position }, |position, record| {
        let message = Message::decode(Bytes::copy_from_slice(record));
        batch.push(message.unwrap_or_else(|why| Message::damaged(record, vhost, position, why)));
        budget.spend(record.len());
        if budget.is_spent() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    Ok((batch, next))
}
