//! What a run leaves behind for whoever looks into a failure, and what it prints.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::Write;

use crate::history::Verdict;

pub const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/faults");

pub fn clear() {
    let _ = fs::remove_dir_all(FOLDER);
    fs::create_dir_all(FOLDER).unwrap();
}

pub fn append_to(name: &str) -> File {
    File::options().create(true).append(true).open(format!("{FOLDER}/{name}")).unwrap()
}

/// Prints past the test runner, which holds back `println!`.
pub fn say(line: impl Display) {
    writeln!(std::io::stdout().lock(), "{line}").unwrap();
    writeln!(append_to("run.log"), "{} {line}", jiff::Timestamp::now()).unwrap();
}

/// A Markdown table with a column for each store.
pub fn table(verdicts: &[(&str, Verdict)]) -> String {
    let row = |label: &str, cell: &dyn Fn(&(&str, Verdict)) -> String| {
        verdicts.iter().fold(format!("| {label:<30} |"), |row, column| format!("{row} {:>8} |", cell(column)))
    };
    let counts = |label, count: fn(&Verdict) -> usize| row(label, &|(_, verdict)| count(verdict).to_string());
    [
        row("Messages", &|(store, _)| store.to_string()),
        row(&"-".repeat(30), &|_| "-------:".into()),
        counts("Sent", |verdict| verdict.sent),
        counts("Confirmed", |verdict| verdict.confirmed),
        counts("Cancelled or replaced in time", |verdict| verdict.revoked),
        counts("Delivered", |verdict| verdict.delivered),
        counts("Repeats", |verdict| verdict.repeats),
        counts("Lost", |verdict| verdict.lost.len()),
        counts("Early", |verdict| verdict.early.len()),
        counts("Delivered after a cancel", |verdict| verdict.delivered_though_revoked.len()),
        counts("Falsely \"not pending\"", |verdict| verdict.falsely_not_pending.len()),
    ]
    .join("\n")
}
