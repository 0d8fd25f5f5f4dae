//! `export` and `import`.

use std::io::{self, IsTerminal};

use indicatif::ProgressBar;
use reqwest::Method;
use tokio::io::{AsyncBufRead, BufReader};

use super::client::Client;
use super::numbering::{Ending, Numbering, Reading};
use super::selection::{Query, Selection};
use super::sidecars::Sidecars;
use crate::admin::api::model::Imported;
use crate::admin::backup;
use crate::cli::Failure;
use crate::cli::output::{self, Output, Unit, messages};

/// A backup is sent in parts of whole lines, so that a slow source never leaves a request waiting.
const PART_SIZE: usize = 4 << 20;
const READ_SIZE: usize = 1 << 20;
const WRITE_SIZE: usize = 64 << 10;

pub async fn export(selection: &Selection, sidecars: &Sidecars) -> Result<(), Failure> {
    let query = sidecars.in_vhost(selection.add_to(Query::default())).with_flag("end_line", true);
    let total = sidecars.stores().map(|(_, stats)| stats.counts.pending + stats.counts.parked).sum();
    let bar = output::progress("Exporting", Unit::Messages, Some(total));
    if io::stdout().is_terminal() {
        bar.set_draw_target(indicatif::ProgressDrawTarget::hidden());
    }
    let mut numbering = Numbering::default();
    let copy_all = async {
        for (client, _) in sidecars.stores() {
            copy(client, &query, &mut numbering, &bar).await?;
        }
        Ok(())
    };
    let copied: Result<(), Failure> = copy_all.await;
    numbering.finish(copied.is_ok() && sidecars.failures.is_empty());
    copied.and(output::write(&numbering.out))?;
    drop(bar);
    if io::stderr().is_terminal() {
        eprintln!("Exported {}.", messages(numbering.lines));
    }
    Ok(())
}

/// Copies one store's export up to its empty line. A proxy may pass off a broken answer as one that has ended.
async fn copy(client: &Client, query: &Query, numbering: &mut Numbering, bar: &ProgressBar) -> Result<(), Failure> {
    let incomplete = |cause: String| Failure::other(format!("the export is incomplete: {cause}"));
    let (mut input, mut line) = (client.stream("/export", query).await?, Vec::new());
    loop {
        line.clear();
        backup::read_line(&mut input, &mut line).await.map_err(|error| incomplete(error.to_string()))?;
        match line.strip_suffix(b"}\n") {
            Some(unclosed) => numbering.push(unclosed),
            None if line == b"\n" => return Ok(()),
            None => return Err(incomplete(format!("{}: the answer ended early", client.name))),
        }
        if numbering.out.len() >= WRITE_SIZE {
            output::write(&std::mem::take(&mut numbering.out))?;
            bar.set_position(numbering.lines);
        }
    }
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
    let mut reading = Reading::default();
    while part.lines > 0 {
        reading.push(&part.bytes);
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
    report(&total, format)?;
    judge(reading.ending())
}

fn report(total: &Imported, format: Output) -> Result<(), Failure> {
    if format == Output::Json {
        return output::json([total]);
    }
    let others = [(total.skipped, "already there"), (total.ignored, "left out, being of other vhosts")];
    let others = others.iter().filter(|(count, _)| *count > 0).map(|(count, why)| format!("; {count} {why}"));
    output::line(format!("Imported {}{}.", messages(total.imported), others.collect::<String>()))
}

fn judge(ending: Ending) -> Result<(), Failure> {
    let doubt = match ending {
        Ending::Last => return Ok(()),
        Ending::Empty => "the input is empty: so was the store, or else the export failed",
        Ending::Unknown => "the input does not end with an export's last line, which is fine if it was filtered",
        Ending::CutShort(line) => {
            return Err(Failure::other(format!(
                "the file was cut short after line {line} of the export. All of its lines are imported; import a \
                 whole export to add the rest, which adds nothing twice"
            )));
        }
    };
    output::warn([doubt]);
    Ok(())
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
