//! `export` and `import`.

use std::io::{self, IsTerminal};

use reqwest::Method;
use tokio::io::{AsyncBufRead, BufReader};

use super::output::{self, Output, Unit, messages};
use super::selection::{Query, Selection};
use super::sidecars::Sidecars;
use crate::admin::api::model::Imported;
use crate::admin::backup;
use crate::cli::Failure;

/// A backup is sent in parts of whole lines, so that a slow source never leaves a request waiting.
const PART_SIZE: usize = 4 << 20;
const READ_SIZE: usize = 1 << 20;

pub async fn export(selection: &Selection, sidecars: &Sidecars) -> Result<(), Failure> {
    let query = sidecars.in_vhost(selection.add_to(Query::default()));
    let total = sidecars.stores().map(|(_, stats)| stats.counts.pending + stats.counts.parked).sum();
    let bar = output::progress("Exporting", Unit::Messages, Some(total));
    if io::stdout().is_terminal() {
        bar.set_draw_target(indicatif::ProgressDrawTarget::hidden());
    }
    for (client, _) in sidecars.stores() {
        let mut response = client.send(client.request(Method::GET, "/export", &query)).await?;
        let incomplete = |error| Failure::other(format!("the export is incomplete: {}", client.broken(&error)));
        while let Some(chunk) = response.chunk().await.map_err(incomplete)? {
            output::write(&chunk)?;
            bar.inc(chunk.iter().filter(|byte| **byte == b'\n').count() as u64);
        }
    }
    let count = bar.position();
    drop(bar);
    if io::stderr().is_terminal() {
        eprintln!("Exported {}.", messages(count));
    }
    Ok(())
}

pub async fn import(sidecars: &mut Sidecars, format: Output) -> Result<(), Failure> {
    if io::stdin().is_terminal() {
        return Err(Failure::usage("the backup is read from standard input: holdover import < backup.jsonl"));
    }
    if !sidecars.failures.is_empty() {
        return Err(sidecars.total_failure());
    }
    let [(client, _)] = sidecars.stores().collect::<Vec<_>>()[..] else {
        return Err(Failure::usage("these sidecars have a store each; give the --url of the one to import into"));
    };
    let size = rustix::fs::fstat(io::stdin()).ok().map(|file| file.st_size as u64).filter(|size| *size > 0);
    let bar = output::progress("Importing", Unit::Bytes, size);
    let mut input = BufReader::with_capacity(READ_SIZE, tokio::io::stdin());
    let (mut total, mut first_line, mut part) = (Imported::default(), 1, read_part(&mut input).await?);
    while part.lines > 0 {
        let (lines, size) = (part.lines, part.bytes.len() as u64);
        let query = sidecars.in_vhost(Query::default()).with("first_line", Some(first_line.to_string()));
        let sent = client.json::<Imported>(client.request(Method::POST, "/import", &query).body(part.bytes));
        let answer;
        (answer, part) = tokio::try_join!(async { Ok(sent.await?) }, read_part(&mut input))?;
        total += answer;
        first_line += lines;
        bar.inc(size);
    }
    drop(bar);
    output::warn(&total.warning);
    if format == Output::Json {
        return output::json([total]);
    }
    let others = [(total.skipped, "already there"), (total.ignored, "left out, being of other vhosts")];
    let others = others.iter().filter(|(count, _)| *count > 0).map(|(count, why)| format!("; {count} {why}"));
    output::line(format!("Imported {}{}.", messages(total.imported), others.collect::<String>()))
}

#[derive(Default)]
pub struct Part {
    pub bytes: Vec<u8>,
    pub lines: u64,
}

async fn read_part(input: &mut (impl AsyncBufRead + Unpin)) -> Result<Part, Failure> {
    next_part(input).await.map_err(|error| Failure::other(format!("cannot read standard input: {error}")))
}

pub async fn next_part(input: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Part> {
    let mut part = Part::default();
    while part.bytes.len() < PART_SIZE && backup::read_line(input, &mut part.bytes).await? {
        part.lines += 1;
    }
    Ok(part)
}
