//! What commands print: tables, JSON and progress, with users' text made safe for a terminal.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use super::{Exit, Failure};
use crate::admin::Text;
use crate::clock::Millis;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Output {
    Table,
    Json,
}

/// Unlike `println!`, does not panic when the reader has gone, as `head` does.
pub fn write(bytes: &[u8]) -> Result<(), Failure> {
    let mut out = io::stdout().lock();
    out.write_all(bytes).and_then(|()| out.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Failure { exit: Exit::ReaderGone, message: String::new() },
        _ => Failure::other(format!("cannot write to standard output: {error}")),
    })
}

pub fn line(text: impl Display) -> Result<(), Failure> {
    write(format!("{text}\n").as_bytes())
}

/// One line for each value.
pub fn json<T: Serialize>(values: impl IntoIterator<Item = T>) -> Result<(), Failure> {
    let mut lines = Vec::new();
    for value in values {
        serde_json::to_writer(&mut lines, &value).map_err(Failure::other)?;
        lines.push(b'\n');
    }
    write(&lines)
}

pub fn warn(warnings: impl IntoIterator<Item: AsRef<str>>) {
    warnings.into_iter().for_each(|warning| eprintln!("warning: {}", safe(warning.as_ref())));
}

/// Escapes the characters that would move the cursor or turn the text around.
pub fn safe(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Bytes that are not UTF-8 are written as a shell's `$'...'` takes them.
pub fn readable(text: &Text) -> String {
    match text {
        Text::Plain(text) => text.clone(),
        binary => binary.clone().into_bytes().unwrap_or_default().escape_ascii().to_string(),
    }
}

pub fn messages(count: u64) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}

/// Such as "in 1h 30m", or "5s ago".
pub fn relative(time: Millis, now: Millis) -> String {
    let span = humantime::format_duration(Duration::from_secs(time.abs_diff(now) / 1000)).to_string();
    let span = span.split(' ').take(2).collect::<Vec<_>>().join(" ");
    if time >= now { format!("in {span}") } else { format!("{span} ago") }
}

/// Aligns rows in columns, without borders, and leaves out a column that has only its heading.
pub fn table(rows: &[Vec<String>]) -> String {
    let rows: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(|cell| safe(cell)).collect()).collect();
    let cells = |column: usize| rows.iter().filter_map(move |row| row.get(column));
    let columns: Vec<_> = (0..rows.first().map_or(0, Vec::len))
        .filter(|&column| cells(column).skip(1).any(|cell| !cell.is_empty()))
        .map(|column| (column, cells(column).map(|cell| cell.width()).max().unwrap_or(0)))
        .collect();
    let lines = rows.iter().map(|row| {
        let cells = columns.iter().filter_map(|&(column, width)| Some((row.get(column)?, width)));
        let padded: String = cells.map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - cell.width())).collect();
        padded.trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}

pub enum Unit {
    Messages,
    Bytes,
}

/// On standard error, if that is a terminal. It is cleared when dropped.
pub fn progress(doing: &'static str, unit: Unit, total: Option<u64>) -> ProgressBar {
    let template = match (unit, total) {
        (Unit::Messages, Some(_)) => "{msg} {wide_bar} {human_pos}/{human_len}, {eta} left",
        (Unit::Bytes, Some(_)) => "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left",
        (Unit::Messages, None) => "{spinner} {msg}, {elapsed}",
        (Unit::Bytes, None) => "{spinner} {msg} {bytes}, {elapsed}",
    };
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    let style = ProgressStyle::with_template(template).expect("the templates are constants, and valid");
    let bar = bar.with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(120));
    bar
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_lines_up_wide_characters_and_disarms_escapes() {
        let rows = [["A", "EMPTY", "B"], ["订单", "", "x"], ["a", "", "\x1b[2J\n"]];
        let rows = rows.map(|row| row.map(String::from).to_vec());
        assert_eq!(table(&rows), "A     B\n订单  x\na     \\u{1b}[2J\\n");
    }

    #[test]
    fn relative_times_keep_two_units() {
        assert_eq!(relative(5_415_000, 0), "in 1h 30m");
        assert_eq!(relative(0, 5_900), "5s ago");
    }
}
