//! Measurements of rate and lateness.

use std::time::{Duration, Instant};

use crate::Result;
use crate::ledger::{Ledger, now_micros};
use crate::load::{Amount, Delay, Load};
use crate::report::Figures;
use crate::rig::Rig;

const RATE: &str = "messages/s";

fn rate(messages: u64, time: Duration) -> f64 {
    (messages as f64 / time.as_secs_f64()).round()
}

pub async fn intake(rig: &mut Rig<'_>, load: &Load) -> Result<Figures> {
    let (ledger, cpu) = (Ledger::new(), rig.cpu_meter());
    let time = rig.deposit(load, &ledger).await?;
    let figures = Figures::compared().with(RATE, rate(ledger.sent(), time)).and(cpu.read(ledger.sent()));
    match rig.lost().await? {
        Some(lost @ 1..) => Err(format!("{lost} messages are neither pending nor queued").into()),
        _ => Ok(figures.and(rig.footprint())),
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
    let first_due = start + Duration::from_millis(if rig.topology.way.delays() { delay.shortest } else { 0 });
    let time = ledger.last_arrival().ok_or("nothing was sent")? - first_due;
    Ok(Figures::compared().with(RATE, rate(ledger.sent(), time)).and(cpu.read(ledger.sent())).and(rig.footprint()))
}

pub async fn lateness(rig: &Rig<'_>, load: &Load) -> Result<Figures> {
    let (ledger, cpu) = (Ledger::new(), rig.cpu_meter());
    let publishing = rig.flow(load, &ledger).await?;
    Ok(Figures::compared()
        .and(ledger.take_lateness())
        .with("sent/s", rate(ledger.sent(), publishing.end - publishing.start))
        .and(cpu.read(ledger.sent()))
        .and(rig.footprint()))
}

pub async fn burst(rig: &mut Rig<'_>, load: &Load) -> Result<Figures> {
    let ledger = Ledger::new();
    let figures = if rig.topology.way.delays() {
        release_at_once(rig, load, &ledger).await?
    } else {
        let cpu = rig.cpu_meter();
        let time = rig.deposit(load, &ledger).await?;
        Figures::compared().with(RATE, rate(ledger.sent(), time)).and(cpu.read(ledger.sent()))
    };
    rig.consume_during(&ledger, async { Ok(()) }).await?;
    Ok(figures.and(rig.footprint()))
}

/// Stores every message, with due times that start only after that, and times their way into the queue.
async fn release_at_once(rig: &mut Rig<'_>, load: &Load, ledger: &Ledger) -> Result<Figures> {
    const SAMPLE: u32 = 10;
    let (Amount::Messages(messages), Some(delay)) = (load.amount, load.delay) else {
        return Err("a burst takes --messages, not --duration".into());
    };
    // A sample shows how long the intake will take. Its own messages are out of the way before the burst.
    let sample_size = messages.div_ceil(SAMPLE.into());
    let (sample, amount) = (Ledger::new(), Amount::Messages(sample_size));
    let sample_time = rig.deposit(&Load { amount, delay: Some(Delay::millis(500, 1000)), ..*load }, &sample).await?;
    let notice = (sample_time * SAMPLE).mul_f64(1.5) + Duration::from_secs(2);

    let (start, origin) = (Instant::now() + notice, now_micros() / 1000 + notice.as_millis() as u64);
    let window = Delay::millis(0, delay.longest - delay.shortest);
    rig.deposit(&Load { delay: Some(window), origin: Some(origin), ..*load }, ledger).await?;
    if Instant::now() > start {
        return Err("the intake slowed down, and had not finished when the burst fell due".into());
    }
    tokio::time::sleep_until(start.into()).await;

    let cpu = rig.cpu_meter();
    let time = rig.await_queued(sample.sent() + ledger.sent()).await? - start;
    Ok(Figures::compared().with(RATE, rate(ledger.sent(), time)).and(cpu.read(ledger.sent())))
}
