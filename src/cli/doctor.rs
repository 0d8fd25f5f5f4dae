//! `holdover doctor`: the findings, for people or as JSON.

use clap::Args;
use serde_json::json;

use super::Failure;
use super::output::{self, Output, safe};
use crate::config::{Config, RunFlags, Tables};
use crate::doctor::{self, Finding, Level};

#[derive(Args)]
#[command(
    after_help = "It takes the settings of `holdover run`, and changes nothing. It exits with 1 if a check fails."
)]
pub struct Flags {
    /// How to print the findings
    #[arg(long, value_name = "FORMAT", default_value = "table")]
    output: Output,

    #[command(flatten)]
    settings: RunFlags,
}

pub async fn run(flags: Flags, tables: Tables) -> Result<(), Failure> {
    let config = Config::new(flags.settings, tables).map_err(Failure::usage)?;
    let findings = doctor::examine(&config).await;
    match flags.output {
        Output::Json => output::json([json!({ "version": 1, "findings": findings })])?,
        Output::Table => print(&findings)?,
    }
    match findings.iter().filter(|finding| finding.level == Level::Fail).count() {
        0 => Ok(()),
        failed => Err(Failure::other(format!("{failed} check(s) failed"))),
    }
}

fn print(findings: &[Finding]) -> Result<(), Failure> {
    for group in findings.chunk_by(|one, other| one.vhost == other.vhost) {
        group[0].vhost.iter().try_for_each(|vhost| output::line(format!("\nvhost {vhost:?}")))?;
        group.iter().try_for_each(|finding| output::line(lines(finding)))?;
    }
    Ok(())
}

fn lines(Finding { level, check, text, fix, .. }: &Finding) -> String {
    let fix = fix.as_ref().map(|fix| format!("\n{:20}fix: {}", "", safe(fix))).unwrap_or_default();
    format!("{:<4}  {check:<12}  {}{fix}", format!("{level:?}").to_uppercase(), safe(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text_on_a_terminal() {
        let (text, fix) = ("a\u{1b}[2J\n延迟".into(), Some("b\u{202e}".into()));
        let lines = lines(&Finding { level: Level::Ok, check: "disk", vhost: None, text, fix });
        assert_eq!(lines, "OK    disk          a\\u{1b}[2J\\n延迟\n                    fix: b\\u{202e}");
    }
}
