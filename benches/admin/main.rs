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

#[tokio::main]
async fn main() -> Result {
    let mut numbers = std::env::args().filter_map(|argument| argument.parse::<u64>().ok());
    let (count, keyed_one_in) = (numbers.next().unwrap_or(1_000_000), numbers.next().unwrap_or(10).max(1));
    let keys = count.div_ceil(keyed_one_in);
    if keys < REQUESTS {
        return Err(format!("at least {REQUESTS} messages must have a key").into());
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
    row("export", block_in_place(|| export(&rig, count))).await?;
    let started = Instant::now();
    rig.call(Method::GET, "/api/v1/messages?message_id=none").await?;
    row("scan for a message_id", Ok(rate(count, started))).await?;
    let cancel = async |index| match rig.change(&format!("/cancel?key=order-{}", index * (keys / REQUESTS))).await? {
        1 => Ok(()),
        _ => Err("a key was not pending".into()),
    };
    row("cancel by key", latency(cancel).await).await?;

    let started = Instant::now();
    traffic::replace_and_cancel(&rig.amqp_url, KEYED_OPERATIONS, keys).await?;
    // Answers once all of them are stored.
    while rig.change("/cancel?key=none").await.is_err() && started.elapsed() < Duration::from_secs(120) {}
    row("replace and cancel by header", Ok(rate(KEYED_OPERATIONS, started))).await?;

    let started = Instant::now();
    let purged = rig.change("/purge?exchange=orders&approve=true").await?;
    row("purge", Ok(rate(purged, started))).await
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
