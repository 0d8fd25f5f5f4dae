//! The admin API and commands on a large store: `cargo bench --bench admin -- [MESSAGES] [KEYED_ONE_IN]`.
//!
//! Starts a RabbitMQ and a sidecar, imports 256-byte messages that fall due over an hour, and times each kind of
//! admin work. Meanwhile other messages fall due, and each row of the table gives their lateness.

mod rig;
mod traffic;

use std::io::{BufWriter, Read, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::{Parser, value_parser};
use holdover::clock::{Clock, Millis};
use holdover::message::Ids;
use reqwest::Method;
use tokio::task::block_in_place;

use self::rig::Rig;
use self::traffic::Probe;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const EXCHANGE: &str = "orders";
const HOUR: Millis = 3_600_000;
const REQUESTS: u64 = 51;
const KEYED_OPERATIONS: u64 = 50_000;

/// Times the admin API and commands on a store of the given size.
#[derive(Parser)]
struct Options {
    #[arg(default_value_t = 1_000_000)]
    messages: u64,
    /// One message in this many has a key
    #[arg(default_value_t = 10, value_parser = value_parser!(u64).range(1..))]
    keyed_one_in: u64,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main]
async fn main() -> Result {
    let Options { messages: count, keyed_one_in, .. } = Options::parse();
    let keys = count.div_ceil(keyed_one_in);
    if keys < 2 * REQUESTS {
        return Err(format!("at least {} messages must have a key", 2 * REQUESTS).into());
    }
    let rig = Rig::start().await?;
    let probe = Probe::start(&rig.amqp_url).await?;
    println!("{count} messages, of which {keys} have a key.\n\n| Work | Result | Lateness meanwhile | Peak memory |");
    println!("|---|---|---|---|");
    let row = async |work: &str, result: Result<String>| -> Result {
        println!("| {work} | {} | {} | {} |", result?, probe.lateness().await, rig.peak_memory());
        Ok(())
    };

    tokio::time::sleep(Duration::from_secs(2)).await;
    row("nothing", Ok(String::new())).await?;
    row("import", block_in_place(|| import(&rig, count, keyed_one_in))).await?;
    for target in ["/api/v1/stats", "/metrics", "/api/v1/histogram?minutes=5", "/api/v1/messages?exchange=orders"] {
        row(target, latency(async |_| rig.call(Method::GET, target).await.map(drop)).await).await?;
    }
    let show = format!("/api/v1/messages/{}", rig.first_id().await?);
    row("show", latency(async |_| rig.call(Method::GET, &show).await.map(drop)).await).await?;
    let pause_and_resume = async |_| {
        for verb in ["pause", "resume"] {
            rig.call(Method::POST, &format!("/api/v1/{verb}?exchange={EXCHANGE}")).await?;
        }
        Ok(())
    };
    row("pause and resume", latency(pause_and_resume).await).await?;
    row("export", block_in_place(|| export(&rig, count))).await?;
    let started = Instant::now();
    rig.call(Method::GET, "/api/v1/messages?message_id=none").await?;
    row("scan for a message_id", Ok(rate(count, started))).await?;

    // The requests name keys from all over the store. There are two such sets, since each gets used up.
    let by_key = async |request: &str, set: u64| {
        latency(async |index| {
            match rig.change(&format!("{request}key=order-{}", index * (keys / REQUESTS) + set)).await? {
                1 => Ok(()),
                count => Err(format!("{request} changed {count} messages").into()),
            }
        })
        .await
    };
    row("reschedule by key", by_key("/reschedule?to=3h&", 0).await).await?;
    row("cancel by key", by_key("/cancel?", 0).await).await?;
    row("release by key", by_key("/release?", 1).await).await?;
    await_parked(&rig).await?;
    row("parked list", latency(async |_| rig.call(Method::GET, "/api/v1/parked").await.map(drop)).await).await?;
    row("parked replay by key", by_key("/parked/replay?", 1).await).await?;
    await_parked(&rig).await?;
    row("parked drop by key", by_key("/parked/drop?", 1).await).await?;

    let started = Instant::now();
    traffic::replace_and_cancel(&rig.amqp_url, KEYED_OPERATIONS, keys).await?;
    // Answers once all of them are stored.
    while rig.change("/cancel?key=none").await.is_err() && started.elapsed() < Duration::from_secs(120) {}
    row("replace and cancel by header", Ok(rate(KEYED_OPERATIONS, started))).await?;

    let started = Instant::now();
    let purged = rig.change("/purge?exchange=orders&approve=true").await?;
    row("purge", Ok(rate(purged, started))).await
}

/// Waits until one set of keys has been released and found no route.
async fn await_parked(rig: &Rig) -> Result {
    let deadline = Instant::now() + Duration::from_secs(60);
    while rig.change("/parked/drop?dry_run=true").await? < REQUESTS {
        if Instant::now() > deadline {
            return Err("the released messages were not parked".into());
        }
    }
    Ok(())
}

fn rate(count: u64, started: Instant) -> String {
    format!("{:.0}/s", count as f64 / started.elapsed().as_secs_f64())
}

async fn latency(request: impl AsyncFn(u64) -> Result) -> Result<String> {
    let mut times = Vec::new();
    for index in 0..REQUESTS {
        let started = Instant::now();
        request(index).await?;
        times.push(started.elapsed());
    }
    times.sort();
    Ok(format!("median {:.1?}, slowest {:.1?}", times[times.len() / 2], times[times.len() - 1]))
}

/// In due order, as in an export, and with keys in no order.
fn import(rig: &Rig, count: u64, keyed_one_in: u64) -> Result<String> {
    let (started, clock, ids) = (Instant::now(), Clock::default(), Ids::new(1));
    let (first_due, keys) = (clock.now().ceil() + HOUR, count.div_ceil(keyed_one_in));
    let mut command = rig.command().arg("import").stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    let mut out = BufWriter::with_capacity(1 << 20, command.stdin.take().ok_or("no standard input")?);
    let names = format!(r#""version":1,"vhost":"/","exchange":"{EXCHANGE}","routing_key":"order.close""#);
    let content = format!(r#""properties":"EAAC","body":"{}""#, BASE64_STANDARD.encode([7; 256]));
    for number in 0..count {
        let due = first_due + number * HOUR / count;
        if number % keyed_one_in == 0 {
            // A prime above any count, so that each key comes up once.
            write!(out, r#"{{"key":"order-{}","#, number / keyed_one_in * 1_000_000_007 % keys)?;
        } else {
            write!(out, "{{")?;
        }
        writeln!(out, r#""id":"{}","due_ms":{due},{names},{content}}}"#, ids.next(due, clock.now()))?;
    }
    out.flush()?;
    drop(out);
    if command.wait()?.success() { Ok(rate(count, started)) } else { Err("the import failed".into()) }
}

fn export(rig: &Rig, count: u64) -> Result<String> {
    let started = Instant::now();
    let mut command = rig.command().args(["export", "--exchange", EXCHANGE]).stdout(Stdio::piped()).spawn()?;
    let (mut input, mut buffer, mut lines) = (command.stdout.take().ok_or("no standard output")?, vec![0; 1 << 20], 0);
    while let length @ 1.. = input.read(&mut buffer)? {
        lines += buffer[..length].iter().filter(|byte| **byte == b'\n').count() as u64;
    }
    let is_whole = command.wait()?.success() && lines == count;
    if is_whole { Ok(rate(count, started)) } else { Err(format!("the export has {lines} lines").into()) }
}
