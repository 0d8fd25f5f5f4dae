//! Measurements of memory and disk.

use std::time::Duration;

use crate::ledger::Ledger;
use crate::load::Load;
use crate::plugin::PluginNode;
use crate::report::Figures;
use crate::rig::Rig;
use crate::sidecar::Sidecar;
use crate::usage::{MIB, Process};
use crate::{Result, client};

/// The process that holds the messages: Holdover, or the whole broker with the plugin.
fn holder(rig: &Rig<'_>) -> Option<Process> {
    rig.sidecar.as_ref().and_then(Sidecar::process).or_else(|| rig.plugin?.process())
}

fn memory_mib(rig: &Rig<'_>) -> Option<f64> {
    holder(rig)?.resident_mib()
}

async fn disk_bytes(rig: &Rig<'_>) -> Result<Option<f64>> {
    match &rig.sidecar {
        Some(sidecar) => sidecar.disk_bytes().await.map(Some),
        None => Ok(rig.plugin.map(PluginNode::disk_bytes)),
    }
}

pub async fn idle(rig: &Rig<'_>) -> Result<Figures> {
    let (targets, before) = (rig.targets(), memory_mib(rig));
    let mut links = Vec::new();
    for target in targets.iter().cycle().take(rig.options.connections as usize) {
        links.push(target.connect().await?);
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    let (after, connections) = (memory_mib(rig), links.len() as f64);
    client::close_all(links).await;
    let growth = after.zip(before).map(|(after, before)| after - before);
    Ok(Figures::default()
        .with("connections", connections)
        .with("memory added, MiB", growth)
        .with("each, KiB", growth.map(|mib| mib * 1024.0 / connections))
        .with("memory, MiB", after))
}

pub async fn restart(rig: &mut Rig<'_>, load: &Load) -> Result<Figures> {
    let ledger = Ledger::new();
    rig.deposit(load, &ledger).await?;
    let pending = (load.backlog + ledger.sent()) as f64;
    let full = Figures::default()
        .with("pending", pending)
        .with("memory, MiB", memory_mib(rig))
        .with("disk, B each", disk_bytes(rig).await?.map(|bytes| bytes / pending))
        .and(rig.footprint().await?);

    let time = match (&mut rig.sidecar, rig.plugin) {
        (Some(sidecar), _) => sidecar.kill_and_restart().await?,
        (_, Some(plugin)) => plugin.kill_and_restart().await?,
        _ => return Err("there is nothing to restart".into()),
    };
    let lost = rig.lost().await?;
    // The plugin makes no such promise, so its loss is only a figure.
    if let Some(lost @ 1..) = lost.filter(|_| rig.sidecar.is_some()) {
        return Err(format!("{lost} messages were lost to the kill").into());
    }
    Ok(Figures::compared()
        .with("ready after, ms", time.as_secs_f64() * 1000.0)
        .with("lost", lost.map(|lost| lost as f64))
        .with("memory when ready, MiB", memory_mib(rig))
        .and(full))
}

pub async fn refill(rig: &Rig<'_>, load: &Load) -> Result<Figures> {
    let mut figures = Figures::default();
    for cycle in 1..=rig.options.cycles {
        let (ledger, mut most) = (Ledger::new(), 0.0);
        let sample = async || {
            most = disk_bytes(rig).await?.unwrap_or_default().max(most);
            Ok(())
        };
        repeat_during(rig.flow(load, &ledger), Duration::from_millis(50), sample).await?;
        figures = figures.with(format!("most disk in round {cycle}, MiB"), most / MIB);
    }
    Ok(figures.and(rig.footprint().await?))
}

/// Does `chore` once a period, without holding up `work`, until that is done or either fails.
pub async fn repeat_during<T>(
    work: impl Future<Output = Result<T>>,
    period: Duration,
    mut chore: impl AsyncFnMut() -> Result,
) -> Result<T> {
    let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + period, period);
    let chores = async {
        loop {
            ticks.tick().await;
            chore().await?;
        }
    };
    tokio::select! {
        outcome = work => outcome,
        failed = chores => failed,
    }
}
