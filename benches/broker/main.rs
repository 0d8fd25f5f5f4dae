//! Drives a real broker and the real `holdover` binary, and prints what it measured as Markdown.
//!
//! A trial is one [`Scenario`] through one [`Way`], on a [`Rig`] of its own. Run it with `scripts/bench`.

mod client;
mod consumer;
mod footprint;
mod keys;
mod ledger;
mod load;
mod options;
mod plugin;
mod publisher;
mod relay;
mod report;
mod rig;
mod scenario;
mod sidecar;
mod soak;
mod speed;
mod template;
mod topology;
mod usage;
mod vhosts;
mod way;

use std::process::ExitCode;

use clap::Parser;

use crate::options::Options;
use crate::report::{Figures, Table};
use crate::rig::Rig;
use crate::scenario::Scenario;
use crate::way::Way;

type Error = Box<dyn std::error::Error + Send + Sync>;
type Result<T = ()> = std::result::Result<T, Error>;

// One thread, so that the generator leaves the other cores to what it measures.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    // `cargo test --all-targets` and a bare `cargo bench` come here too, with no broker.
    if std::env::args().skip(1).all(|argument| argument == "--bench") {
        eprintln!("This benchmark needs a broker: run scripts/bench.");
        return ExitCode::SUCCESS;
    }
    let options = Options::parse();
    // Returning, unlike the signal's default, ends the sidecar and removes its data.
    let passed = tokio::select! {
        passed = run(&options) => passed,
        _ = tokio::signal::ctrl_c() => false,
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns whether every trial passed. One that fails does not stop the rest.
async fn run(options: &Options) -> bool {
    let mut passed = true;
    println!("{}", report::preamble(options.runs));
    for scenario in options.scenarios() {
        let (load, ways) = (options.load(scenario), options.ways(scenario));
        if ways.is_empty() {
            eprintln!("{scenario}: skipped, since it applies to none of the chosen ways");
            continue;
        }
        let mut table = Table::default();
        // The ways take turns, so that a drift in the machine's speed falls on all of them.
        for run in 1..=options.runs {
            for &way in &ways {
                eprintln!("{scenario} through {way}, run {run} of {}", options.runs);
                let outcome = trial(options, scenario, way, &load).await;
                if let Err(error) = &outcome {
                    eprintln!("  failed: {error}");
                    passed = false;
                }
                table.add(way, outcome.ok());
            }
        }
        println!("\n### {scenario}\n\n{}. {load}.\n\n{table}", scenario.description());
    }
    passed
}

async fn trial(options: &Options, scenario: Scenario, way: Way, load: &load::Load) -> Result<Figures> {
    let mut rig = Rig::new(options, way, load).await?;
    let figures = async {
        rig.start().await?;
        scenario.measure(&mut rig, load).await
    };
    let figures = figures.await;
    let cleared = rig.clear().await;
    figures.and_then(|figures| cleared.map(|()| figures))
}
