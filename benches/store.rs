//! The local store alone, durable: `cargo bench --bench store -- [MESSAGES]`.
//!
//! Takes in 256-byte messages with delays spread over an hour, and drains them in due order.

use std::collections::VecDeque;
use std::error::Error;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use holdover::clock::{Clock, Millis};
use holdover::message::{Fields, Ids, Message, Position};
use holdover::store::local::{LocalStore, Settings, Sizes};
use holdover::store::{Budget, Fate, Store};

const BATCH: usize = 500;
const WRITES_IN_FLIGHT: usize = 2;
const HOUR: Millis = 3_600_000;
/// About what a persistent message with `x-delay` has.
const PROPERTIES: [u8; 20] = [0; 20];

type Outcome = Result<(), Box<dyn Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    let count = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(1_000_000);
    // The system's folder for temporary files may be in memory.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let settings = Settings { folder: folder.path().into(), min_free_disk: 0, sizes: Sizes::default() };
    let store = Arc::new(LocalStore::open(settings, Arc::default())?);

    let started = Instant::now();
    fill(&store, count).await?;
    println!("in:   {:.0}/s", count as f64 / started.elapsed().as_secs_f64());
    println!("disk: {} B per message", disk_use(folder.path())? / count as u64);

    let started = Instant::now();
    drain(&store, count).await?;
    println!("out:  {:.0}/s", count as f64 / started.elapsed().as_secs_f64());
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().filter_map(|line| line.strip_prefix("VmHWM:")).for_each(|peak| println!("peak: {}", peak.trim()));
    Ok(store.close().await?)
}

async fn fill(store: &Arc<LocalStore>, count: usize) -> Outcome {
    let (ids, clock, mut writes) = (Ids::new(1), Clock::default(), VecDeque::new());
    for first in (0..count).step_by(BATCH) {
        let now = clock.now();
        let operations = (first..count.min(first + BATCH)).map(|_| {
            let due = now.ceil() + rand::random_range(0..HOUR);
            let names = Fields { vhost: "/", exchange: "orders", routing_key: b"order.close", ..Fields::EMPTY };
            Message::new(Fields { id: ids.next(due, now), due, properties: &PROPERTIES, body: &[7; 256], ..names })
                .into()
        });
        let (store, operations) = (store.clone(), operations.collect());
        writes.push_back(tokio::spawn(async move { store.write(operations).await }));
        for write in writes.drain(..writes.len().saturating_sub(WRITES_IN_FLIGHT - 1)) {
            write.await??;
        }
    }
    for write in writes {
        write.await??;
    }
    Ok(())
}

async fn drain(store: &LocalStore, mut left: usize) -> Outcome {
    let (schedule, mut last) = (store.schedule("/").await?, Position::FIRST);
    while left > 0 {
        let claimed = schedule.claim_due(Millis::MAX, Budget { messages: BATCH, bytes: usize::MAX }).await?;
        if claimed.is_empty() {
            schedule.changed().await;
        }
        if !claimed.iter().map(Message::position).all(|next| std::mem::replace(&mut last, next) < next) {
            return Err("messages came out of order".into());
        }
        left -= claimed.len();
        schedule.settle(claimed.into_iter().map(|message| (message, Fate::Released)).collect());
    }
    // Waits until the last removal is durable.
    Ok(store.write(Vec::new()).await?)
}

fn disk_use(folder: &Path) -> std::io::Result<u64> {
    folder.read_dir()?.map(|entry| Ok(entry?.metadata()?.blocks() * 512)).sum()
}
