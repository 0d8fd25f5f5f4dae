//! `cancel`, `reschedule`, `release`, `purge`, `parked replay`, `parked drop`, `pause` and `resume`.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io::{self, IsTerminal};
use std::time::Duration;

use clap::Args;
use indicatif::ProgressBar;
use reqwest::Method;
use serde_json::json;

use super::client::Client;
use super::selection::{NAMING_FLAGS, Query, Selection};
use super::sidecars::Sidecars;
use crate::admin::api::Change;
use crate::admin::api::model::{Outcome, Pause, Stats};
use crate::cli::output::{self, Output, Unit, messages};
use crate::cli::{Exit, Failure};
use crate::store::State;

const PROGRESS_POLL: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Flags {
    /// Count the selected messages, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// Change many messages without being asked first
    #[arg(long)]
    approve: bool,

    /// Never ask; fail if --approve is needed
    #[arg(long)]
    non_interactive: bool,

    /// Succeed even if the named message is not there
    #[arg(long)]
    idempotently: bool,

    #[command(flatten)]
    selection: Selection,
}

/// What it is to do, and to have done.
fn verbs(change: Change) -> (&'static str, &'static str) {
    match change {
        Change::Cancel => ("cancel", "Cancelled"),
        Change::Reschedule => ("reschedule", "Rescheduled"),
        Change::Release => ("release", "Released"),
        Change::Purge => ("purge", "Purged"),
        Change::Replay => ("replay", "Replayed"),
        Change::Drop => ("drop", "Dropped"),
    }
}

pub async fn run(
    change: Change,
    flags: Flags,
    further: Query,
    sidecars: &mut Sidecars,
    format: Output,
) -> Result<(), Failure> {
    let (is_named, query) = (flags.selection.names_messages(), flags.selection.add_to(further));
    if change == Change::Cancel && !is_named {
        return Err(Failure::usage(format!("name the message with {NAMING_FLAGS}; to remove many, use `purge`")));
    }
    let mut expected = None;
    if change.needs_approval() && !(is_named || flags.approve || flags.dry_run) {
        let preview = send(change, query.clone().with_flag("dry_run", true), sidecars, None).await?;
        ask_approval(change, &preview, flags.non_interactive)?;
        expected = Some(preview.count);
    }
    let query = query.with_flag("dry_run", flags.dry_run).with_flag("approve", change != Change::Cancel);
    let outcome = send(change, query, sidecars, expected).await?;

    let (verb, done) = verbs(change);
    let is_missing = is_named && outcome.count == 0;
    if format == Output::Json {
        let mut answer = json!(outcome);
        answer["left_out"] = json!(sidecars.failure_lines());
        output::json([answer])?;
    } else if outcome.dry_run {
        output::line(format!("Would {verb} {}.", what(&outcome)))?;
    } else if !is_missing || flags.idempotently {
        let due = outcome.due.as_ref().filter(|_| change == Change::Reschedule);
        output::line(format!(
            "{done} {}{}.",
            what(&outcome),
            due.map(|due| format!(", due {due}")).unwrap_or_default()
        ))?;
    }
    if is_missing && !flags.idempotently {
        let state = if change.state() == Some(State::Parked) { "parked" } else { "pending" };
        let message = format!("not {state}{}, so there is nothing to {verb}", place(&outcome));
        return Err(Failure { exit: Exit::NotFound, message });
    }
    Ok(())
}

fn what(outcome: &Outcome) -> String {
    messages(outcome.count) + &place(outcome)
}

fn place(outcome: &Outcome) -> String {
    outcome.vhost.as_ref().map(|vhost| format!(" in vhost {vhost:?}")).unwrap_or_default()
}

fn ask_approval(change: Change, preview: &Outcome, non_interactive: bool) -> Result<(), Failure> {
    let intent = format!("{} {}", verbs(change).0, what(preview));
    if non_interactive || !io::stdin().is_terminal() {
        return Err(Failure::usage(format!("this would {intent}; add --approve to go ahead")));
    }
    eprint!("This will {intent}, and cannot be undone. Go ahead? [y/N] ");
    let answer = io::stdin().lines().next().transpose().map_err(Failure::other)?.unwrap_or_default();
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::other("nothing was changed")),
    }
}

/// Sends a change to every store, and adds up the outcomes. `expected` is its count, if that is known.
async fn send(
    change: Change,
    query: Query,
    sidecars: &mut Sidecars,
    expected: Option<u64>,
) -> Result<Outcome, Failure> {
    let expected = expected.filter(|_| matches!(change, Change::Purge | Change::Drop));
    let bar = output::progress("Working", Unit::Messages, expected);
    let clients: Vec<_> = sidecars.stores().map(|(client, _)| client.clone()).collect();
    let answers = tokio::select! {
        answers = sidecars.ask::<Outcome>(Method::POST, change.path(), &query) => answers?,
        never = follow_removal(&clients, &bar), if expected.is_some() => match never {},
    };
    bar.finish_and_clear();
    output::warn(answers.iter().flat_map(|(_, outcome)| &outcome.warning));
    let vhosts: BTreeSet<_> = answers.iter().map(|(_, outcome)| outcome.vhost.clone()).collect();
    let total = answers.into_iter().fold(Outcome::default(), |total, (_, outcome)| Outcome {
        count: total.count + outcome.count,
        warning: total.warning.or(outcome.warning),
        ..outcome
    });
    Ok(Outcome { vhost: total.vhost.filter(|_| vhosts.len() == 1), ..total })
}

/// Moves the bar as the stores empty.
async fn follow_removal(clients: &[Client], bar: &ProgressBar) -> Infallible {
    let mut at_first = None;
    loop {
        let counts = clients.iter().map(|client| client.json(client.request(Method::GET, "/stats", &Query::default())));
        if let Ok(all) = futures_util::future::try_join_all(counts).await {
            let stored: u64 = all.iter().map(|stats: &Stats| stats.counts.pending + stats.counts.parked).sum();
            bar.set_position(at_first.get_or_insert(stored).saturating_sub(stored));
        }
        tokio::time::sleep(PROGRESS_POLL).await;
    }
}

pub async fn pause(path: &str, exchange: String, sidecars: &mut Sidecars, format: Output) -> Result<(), Failure> {
    let answers = sidecars.ask(Method::POST, path, &Query::default().with("exchange", Some(exchange))).await?;
    let Some((_, answer @ Pause { vhost, exchange, paused })) = answers.first() else { return Ok(()) };
    if format == Output::Json {
        return output::json([answer]);
    }
    let entries = sidecars.stores().flat_map(|(_, stats)| &stats.exchanges);
    let entries = entries.filter(|entry| (&entry.vhost, &entry.exchange) == (vhost, exchange));
    let pending = messages(entries.map(|entry| entry.counts.pending).sum());
    let done = if *paused { "Paused" } else { "Resumed" };
    output::line(format!("{done} release to {exchange:?} in vhost {vhost:?}, which has {pending} pending."))
}
