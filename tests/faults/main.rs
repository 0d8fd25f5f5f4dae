//! Faults under load, on a three-node cluster with three sidecars for each store. See `docs/fault-testing.md`.

// Only Linux can change the limits of another process.
#![cfg(target_os = "linux")]

#[allow(dead_code, unused_imports, reason = "most of it is for the broker tests")]
#[path = "../broker/harness/mod.rs"]
mod harness;

mod cable;
mod clients;
mod cluster;
mod database;
mod faults;
mod fleet;
mod history;
mod line;
mod partition;
mod records;

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::faults::{Fault, World};
use self::records::say;

/// Two clusters at once would starve each other.
static ONE_CLUSTER: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[tokio::test(flavor = "multi_thread")]
async fn a_short_run_keeps_the_promises() {
    use Fault::*;
    run(&[KillSidecar, FreezeSidecar, KillNode, PromoteStandby, Handover], Duration::ZERO, 1).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes; scripts/faults runs it"]
async fn a_long_run_keeps_the_promises() {
    let setting = |name| std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; use scripts/faults"));
    let duration = humantime::parse_duration(&setting("FAULTS_DURATION")).expect("a duration such as 5m");
    let seed = setting("FAULTS_SEED").parse().expect("a whole number as the seed");
    let named = |name: &str| {
        let fault = Fault::ALL.into_iter().find(|fault| format!("{fault:?}") == name);
        fault.unwrap_or_else(|| panic!("{name} is not one of {:?}", Fault::ALL))
    };
    let chosen: Vec<_> = setting("FAULTS_ONLY").split_whitespace().map(named).collect();
    run(if chosen.is_empty() { &Fault::ALL } else { &chosen }, duration, seed).await;
}

/// Strikes with each fault once, and then with more of them until `duration` is over.
async fn run(faults: &[Fault], duration: Duration, seed: u64) {
    let _turn = ONE_CLUSTER.lock().await;
    records::clear();
    let (mut world, mut rng) = (World::start().await, StdRng::seed_from_u64(seed));
    world.recover().await;
    let (began, stop) = (Instant::now(), CancellationToken::new());
    let load: JoinSet<_> =
        world.fleets.iter().map(|fleet| fleet.clients.clone().produce(rng.random(), stop.clone())).collect();

    let (mut round, mut struck) = (Vec::new(), 0);
    while struck < faults.len() || began.elapsed() < duration {
        if round.is_empty() {
            round = faults.to_vec();
            round.shuffle(&mut rng);
        }
        let fault = round.remove(0);
        say(format_args!("{:>5} s  {fault:?}", began.elapsed().as_secs()));
        world.strike(fault, struck < faults.len() || rng.random(), &mut rng).await;
        world.recover().await;
        struck += 1;
    }
    stop.cancel();
    load.join_all().await;

    let verdicts = join_all(world.fleets.iter_mut().map(async |fleet| (fleet.name, fleet.verdict().await))).await;
    say(format_args!(
        "\n{struck} faults in {} s, seed {seed}\n\n{}",
        began.elapsed().as_secs(),
        records::table(&verdicts)
    ));
    for (fleet, (name, verdict)) in world.fleets.iter().zip(&verdicts) {
        let history = fleet.clients.history.lock().unwrap();
        verdict.violations().take(20).for_each(|number| say(format_args!("{name} {number}: {:?}", history.0[number])));
    }
    for (name, verdict) in &verdicts {
        assert_eq!(verdict.violations().count(), 0, "promises were broken on {name}; logs are in {}", records::FOLDER);
        assert!(verdict.delivered > 0 && verdict.revoked > 0, "the load did not reach {name}");
    }
}
