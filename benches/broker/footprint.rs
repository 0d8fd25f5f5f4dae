//! Measurements of memory and disk.

use std::time::{Duration, Instant};

use crate::ledger::Ledger;
use crate::load::{Amount, Load};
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

fn disk_bytes(rig: &Rig<'_>) -> Option<f64> {
    rig.sidecar.as_ref().map(Sidecar::disk_bytes).or_else(|| Some(rig.plugin?.disk_bytes()))
}

fn disk_mib(rig: &Rig<'_>) -> Option<f64> {
    disk_bytes(rig).map(|bytes| bytes / MIB)
}

pub async fn idle(rig: &Rig<'_>) -> Result<Figures> {
    let (url, before) = (rig.entrance_url()?, memory_mib(rig));
    let mut links = Vec::new();
    for _ in 0..rig.options.connections {
        links.push(client::connect(&url).await?);
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    let (after, connections) = (memory_mib(rig), links.len() as f64);
    for link in links {
        link.close().await;
    }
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
        .with("disk, B each", disk_bytes(rig).map(|bytes| bytes / pending))
        .and(rig.footprint());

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
        let sample = || most = disk_mib(rig).unwrap_or_default().max(most);
        sample_during(rig.flow(load, &ledger), Duration::from_millis(50), sample).await?;
        figures = figures.with(format!("most disk in round {cycle}, MiB"), most);
    }
    Ok(figures.and(rig.footprint()))
}

/// Prints its samples as it goes, and returns the worst of each figure.
pub async fn soak(rig: &Rig<'_>, load: &Load) -> Result<Figures> {
    let period = match load.amount {
        Amount::Time(time) => (time / 10).clamp(Duration::from_millis(100), Duration::from_secs(60)),
        Amount::Messages(_) => Duration::from_secs(1),
    };
    let (ledger, start, cpu) = (Ledger::new(), Instant::now(), rig.cpu_meter());
    let take_sample = || {
        Figures::default()
            .with("second", start.elapsed().as_secs_f64())
            .with("under way", ledger.outstanding() as f64)
            .with("memory, MiB", memory_mib(rig))
            .with("disk, MiB", disk_mib(rig))
            .and(ledger.take_lateness())
    };
    let mut worst = take_sample();
    println!("\nSamples of a soak through {}:\n\n{}", rig.topology.way, worst.heading());
    let mut record = || {
        let sample = take_sample();
        println!("{}", sample.row());
        worst.keep_greatest(&sample);
    };
    sample_during(rig.flow(load, &ledger), period, &mut record).await?;
    record();
    Ok(worst.and(cpu.read(ledger.sent())))
}

async fn sample_during<T>(work: impl Future<Output = T>, period: Duration, mut sample: impl FnMut()) -> T {
    let mut work = std::pin::pin!(work);
    let mut ticks = tokio::time::interval_at((Instant::now() + period).into(), period);
    loop {
        tokio::select! {
            outcome = &mut work => return outcome,
            _ = ticks.tick() => sample(),
        }
    }
}
