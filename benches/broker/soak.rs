//! Mixed traffic in a steady state, with an operator's requests beside it and samples along the way.

use std::time::{Duration, Instant, SystemTime};

use reqwest::Method;

use crate::Result;
use crate::footprint::repeat_during;
use crate::ledger::Ledger;
use crate::load::{Amount, Delay, Load};
use crate::report::Figures;
use crate::rig::Rig;
use crate::sidecar::Sidecar;
use crate::topology::BROKEN_ROUTING_KEY;
use crate::usage::{MIB, Process};

const LONGEST_DELAY: Duration = Duration::from_secs(5 * 60);
const ADMIN_PERIOD: Duration = Duration::from_secs(5);

pub fn load(duration: Duration) -> Load {
    // The backlog is level once the longest delay has passed, so growth from then on is a leak.
    let longest = (duration / 6).clamp(Duration::from_secs(1), LONGEST_DELAY);
    Load {
        amount: Amount::Time(duration),
        rate: Some(2000),
        delay: Some(Delay::millis(1, longest.as_millis() as u64)),
        mixed_delays: true,
        body: 256 << 10,
        mixed_bodies: true,
        publishers: 12,
        reconnect_after: Some(Duration::from_secs(7)),
        broken_percent: 1,
        key_churn_percent: 10,
        ..Load::default()
    }
}

/// Prints its samples as it goes, and returns the greatest of each figure.
pub async fn run(rig: &Rig<'_>, load: &Load) -> Result<Figures> {
    let sidecar = rig.sidecar.as_ref().ok_or("a soak needs Holdover")?;
    let period = match load.amount {
        Amount::Time(time) => (time / 20).clamp(Duration::from_secs(1), Duration::from_secs(180)),
        Amount::Messages(_) => Duration::from_secs(1),
    };
    let (ledger, start, cpu) = (Ledger::new(), Instant::now(), rig.cpu_meter());
    let take_sample = async || -> Result<Figures> {
        Ok(Figures::default()
            .with("second", start.elapsed().as_secs() as f64)
            .with("sent", ledger.sent() as f64)
            .with("pending", sidecar.pending(&rig.prefix).await? as f64)
            .with("memory, MiB", sidecar.process().and_then(Process::resident_mib))
            .with("disk, MiB", sidecar.disk_bytes().await? / MIB)
            .and(ledger.take_lateness())
            .with("generator's memory, MiB", Process(std::process::id()).resident_mib()))
    };
    let mut greatest = take_sample().await?;
    println!("\nSamples of a soak through {}:\n\n{}", rig.way, greatest.heading());
    let mut record = async || {
        let sample = take_sample().await?;
        println!("{}", sample.row());
        greatest.keep_greatest(&sample);
        Ok(())
    };
    let mut failed_rounds = 0;
    let operate = async || {
        // It fails the soak, but only at the end: the samples are still worth having.
        if let Err(error) = operate(rig, sidecar).await {
            eprintln!("  at second {}: {error}", start.elapsed().as_secs());
            failed_rounds += 1;
        }
        Ok(())
    };
    let work = repeat_during(rig.flow(load, &ledger), ADMIN_PERIOD, operate);
    repeat_during(work, period, &mut record).await?;
    record().await?;

    match (ledger.early(), failed_rounds) {
        (0, 0) => println!("\nEverything owed arrived, once and not early. Nothing cancelled or replaced did."),
        (0, _) => return Err(format!("{failed_rounds} rounds of admin requests failed").into()),
        (early, _) => return Err(format!("{early} messages came early").into()),
    }
    let peak = sidecar.process().and_then(Process::peak_resident_mib);
    Ok(greatest.with("peak memory, MiB", peak).and(cpu.read(ledger.sent())))
}

/// Reads what Prometheus and the console read, and purges what is stuck, which would otherwise pile up.
async fn operate(rig: &Rig<'_>, sidecar: &Sidecar) -> Result {
    for path in ["metrics", "readyz", "api/v1/stats", "api/v1/histogram", "api/v1/messages", "api/v1/parked"] {
        sidecar.call(Method::GET, path, &[]).await?;
    }
    // Those that are overdue by less stay, so that the destination is being retried all the time.
    let stuck = humantime::format_rfc3339_seconds(SystemTime::now() - 4 * ADMIN_PERIOD).to_string();
    for vhost in rig.vhosts.names() {
        let query =
            [("vhost", vhost), ("routing_key", BROKEN_ROUTING_KEY), ("due_before", &stuck), ("approve", "true")];
        sidecar.call(Method::POST, "api/v1/purge", &query).await?;
    }
    Ok(())
}
