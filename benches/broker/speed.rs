//! Measurements of rate and lateness.

use std::time::{Duration, Instant};

use crate::Result;
use crate::ledger::{Ledger, now_micros};
use crate::load::{Amount, Delay, Load};
use crate::report::Figures;
use crate::rig::Rig;

const RATE: &str = "messages/s";
/// How long after its first publish a burst falls due.
const FIRST_NOTICE: Duration = Duration::from_secs(3);
const LONGEST_NOTICE: Duration = Duration::from_secs(300);

fn rate(messages: u64, time: Duration) -> f64 {
    (messages as f64 / time.as_secs_f64()).round()
}

pub async fn intake(rig: &mut Rig<'_>, load: &Load) -> Result<Figures> {
    let (ledger, cpu) = (Ledger::new(), rig.cpu_meter());
    let time = rig.deposit(load, &ledger).await?;
    let figures = Figures::compared().with(RATE, rate(ledger.sent(), time)).and(cpu.read(ledger.sent()));
    match rig.lost().await? {
        Some(lost @ 1..) => Err(format!("{lost} messages are neither pending nor queued").into()),
        _ => Ok(figures.and(rig.footprint().await?)),
    }
}

pub async fn sustained(rig: &Rig<'_>, load: &Load) -> Result<Figures> {
    let delay = load.delay.unwrap_or(Delay::millis(0, 0));
    // Without a limit, a fast intake would finish first, and the rest would measure a drain.
    // This one leaves room for 100,000 a second, or for 2.5 GB a second of large bodies.
    let per_milli = (2_500_000.0 / load.body as f64).min(100.0);
    let load = Load { lead: Some((per_milli * (delay.longest + 100) as f64).ceil() as u64), ..*load };

    let (ledger, cpu) = (Ledger::new(), rig.cpu_meter());
    let start = rig.flow(&load, &ledger).await?.start;
    let first_due = start + Duration::from_millis(if rig.way.delays() { delay.shortest } else { 0 });
    let time = ledger.last_arrival().ok_or("nothing was sent")? - first_due;
    Ok(Figures::compared()
        .with(RATE, rate(ledger.sent(), time))
        .and(cpu.read(ledger.sent()))
        .and(rig.footprint().await?))
}

pub async fn lateness(rig: &Rig<'_>, load: &Load) -> Result<Figures> {
    let (ledger, cpu) = (Ledger::new(), rig.cpu_meter());
    let publishing = rig.flow(load, &ledger).await?;
    Ok(Figures::compared()
        .and(ledger.take_lateness())
        .with("sent/s", rate(ledger.sent(), publishing.end - publishing.start))
        .and(cpu.read(ledger.sent()))
        .and(rig.footprint().await?))
}

pub async fn burst(rig: &mut Rig<'_>, load: &Load) -> Result<Figures> {
    let (ledger, time, cpu);
    if rig.way.delays() {
        let start;
        (ledger, start) = schedule_burst(rig, load).await?;
        tokio::time::sleep_until(start.into()).await;
        cpu = rig.cpu_meter();
        time = rig.await_queued(ledger.sent()).await? - start;
    } else {
        (ledger, cpu) = (Ledger::new(), rig.cpu_meter());
        time = rig.deposit(load, &ledger).await?;
    }
    let figures = Figures::compared().with(RATE, rate(ledger.sent(), time)).and(cpu.read(ledger.sent()));
    rig.withdraw(&ledger).await?;
    Ok(figures.and(rig.footprint().await?))
}

/// Stores every message, with due times that start only after that. Returns when they start.
async fn schedule_burst(rig: &mut Rig<'_>, load: &Load) -> Result<(Ledger, Instant)> {
    let (Amount::Messages(_), Some(delay)) = (load.amount, load.delay) else {
        return Err("a burst takes --messages, not --duration".into());
    };
    let window = Some(Delay::millis(0, delay.longest - delay.shortest));
    // A sample cannot tell how long the intake takes, since the plugin slows down as it fills. Only trying can.
    let mut notice = FIRST_NOTICE;
    while notice <= LONGEST_NOTICE {
        let (start, origin) = (Instant::now() + notice, now_micros() / 1000 + notice.as_millis() as u64);
        let ledger = Ledger::new();
        let time = rig.deposit(&Load { delay: window, origin: Some(origin), ..*load }, &ledger).await?;
        if Instant::now() < start {
            return Ok((ledger, start));
        }
        eprintln!("  the intake had not finished when the burst fell due, after {notice:.1?}; starting again");
        rig.withdraw(&ledger).await?;
        notice = notice.max(time) * 2;
    }
    Err(format!("the intake would need more than {LONGEST_NOTICE:?}; try fewer --messages").into())
}
