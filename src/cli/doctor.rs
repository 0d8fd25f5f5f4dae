//! `holdover doctor`: the findings, for people or as JSON.

use std::io::{self, Write};

use clap::Args;
use serde_json::json;

use super::Failure;
use crate::config::{Config, RunFlags, Tables};
use crate::doctor::{self, Finding, Level};

#[derive(Args)]
#[command(
    after_help = "It takes the settings of `holdover run`, and changes nothing. It exits with 1 if a check fails."
)]
pub struct Flags {
    /// How to print the findings
    #[arg(long, value_name = "FORMAT", default_value = "table", value_parser = ["table", "json"])]
    output: String,

    #[command(flatten)]
    settings: RunFlags,
}

pub async fn run(flags: Flags, tables: Tables) -> Result<(), Failure> {
    let config = Config::new(flags.settings, tables).map_err(Failure::usage)?;
    let findings = doctor::examine(&config).await;
    let printed = match flags.output.as_str() {
        "json" => writeln!(io::stdout(), "{}", json!({ "version": 1, "findings": findings })),
        _ => print(&findings),
    };
    printed.map_err(Failure::other)?;
    match findings.iter().filter(|finding| finding.level == Level::Fail).count() {
        0 => Ok(()),
        failed => Err(Failure::other(format!("{failed} check(s) failed"))),
    }
}

fn print(findings: &[Finding]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    for group in findings.chunk_by(|one, other| one.vhost == other.vhost) {
        group[0].vhost.iter().try_for_each(|vhost| writeln!(out, "\nvhost {vhost:?}"))?;
        group.iter().try_for_each(|finding| writeln!(out, "{finding}"))?;
    }
    Ok(())
}
