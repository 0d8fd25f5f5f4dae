//! Keeps the reference pages in step with the code. `tests/deploy` also checks the metrics' types and labels.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use clap::{Args, Command, FromArgMatches, arg, value_parser};
use holdover::config::{self, Config, RunFlags};

const CONFIGURATION: &str = include_str!("../docs/configuration.md");
const METRICS: &str = include_str!("../docs/metrics.md");

/// The first two cells of each table row that starts with this code.
fn rows(page: &str, start: &str) -> BTreeMap<String, String> {
    let rows = page.lines().filter(|line| line.starts_with(&format!("| `{start}")));
    let cells = rows.map(|row| row.split('|').map(|cell| cell.trim().trim_matches('`').to_owned()).collect());
    cells.map(|cells: Vec<_>| (cells[1].clone(), cells[2].clone())).collect()
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

#[test]
fn the_configuration_page_has_every_flag_with_its_default() {
    let run = RunFlags::augment_args(Command::new("run"));
    let flags = run.get_arguments().map(|flag| {
        let declared = flag.get_default_values().first().map(|value| value.to_string_lossy().into_owned());
        // A default that the code applies is stated in the help: as a value, or in words.
        let help = flag.get_help().unwrap().to_string();
        let stated = help.split_once("[default: ").map(|(_, rest)| rest.trim_end_matches(']').to_owned());
        let default = declared.or(stated.filter(|stated| !stated.contains(' ')));
        (format!("--{}", flag.get_long().unwrap()), default.unwrap_or_default())
    });
    let (flags, documented) = (flags.collect::<BTreeSet<_>>(), rows(CONFIGURATION, "--").into_iter().collect());
    let differences: Vec<_> = flags.symmetric_difference(&documented).collect();
    assert!(differences.is_empty(), "docs/configuration.md and `holdover run` differ in {differences:?}");
}

#[test]
fn the_configuration_pages_example_is_accepted() {
    let example = CONFIGURATION.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, example).unwrap();
    let run =
        RunFlags::augment_args(Command::new("run")).arg(arg!(--config <FILE>).value_parser(value_parser!(PathBuf)));
    let root = Command::new("holdover").subcommand(run);
    let arguments = vec!["holdover".into(), "run".into(), "--config".into(), file.path().into()];
    let (arguments, tables) = config::layer(&root, arguments, |_| None).unwrap();
    let flags = RunFlags::from_arg_matches(root.get_matches_from(arguments).subcommand().unwrap().1).unwrap();
    let plans = Config::new(flags, tables).unwrap().plans;
    assert!(plans["/"].key_from("orders").is_some() && plans["billing"].key_from("invoices").is_some());
}

#[test]
fn the_metrics_page_has_every_metric() {
    let mut defined = BTreeSet::new();
    for file in files_under(Path::new("src/status")) {
        let source = std::fs::read_to_string(file).unwrap();
        let literals = source.split("#[cfg(test)]").next().unwrap().split("\"holdover_").skip(1);
        defined.extend(literals.map(|rest| format!("holdover_{}", rest.split('"').next().unwrap())));
    }
    let documented = rows(METRICS, "holdover_").into_keys().collect();
    let differences: Vec<_> = defined.symmetric_difference(&documented).collect();
    assert!(differences.is_empty(), "docs/metrics.md and src/status differ in {differences:?}");
}
