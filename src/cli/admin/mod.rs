//! The commands that talk to the admin API of one or more running sidecars.

mod backup;
mod change;
mod client;
mod handover;
mod inspect;
mod numbering;
mod selection;
mod sidecars;

use clap::{Args, Subcommand};

use self::selection::{Query, Reason, Selection, State};
use self::sidecars::{Sidecars, TargetFlags};
use super::Failure;
use super::output::Output;
use crate::admin::api::Change;

#[derive(Subcommand)]
pub enum Command {
    /// Count what is pending and parked, by exchange
    Stats(Admin<NoFlags>),
    /// List messages in due order
    List(Admin<ListFlags>),
    /// Show a message with its headers and body
    Show(Admin<inspect::ShowFlags>),
    /// Take back a message, pending or parked, so that it is never delivered
    Cancel(Admin<change::Flags>),
    /// Give pending messages a new due time
    Reschedule(Admin<RescheduleFlags>),
    /// Release pending messages now
    Release(Admin<change::Flags>),
    /// Remove the pending messages of a vhost, or a selection of them
    Purge(Admin<change::Flags>),
    /// Stop releasing to an exchange, until `resume`
    Pause(Admin<ExchangeFlags>),
    /// Release to a paused exchange again
    Resume(Admin<ExchangeFlags>),
    /// List, replay or drop the messages that could not be delivered
    #[command(subcommand)]
    Parked(Parked),
    /// Write a backup of pending and parked messages to standard output, as JSON Lines
    Export(Admin<Selection>),
    /// Add the messages of a backup, read from standard input
    Import(Admin<NoFlags>),
    /// Make another sidecar the owner of a vhost's keys, and move the keyed messages to it
    Handover(Admin<handover::Flags>),
}

#[derive(Subcommand)]
pub enum Parked {
    /// List parked messages, and why they are parked
    List(Admin<WithReason<inspect::ListFlags>>),
    /// Try parked messages again
    Replay(Admin<WithReason<change::Flags>>),
    /// Remove parked messages
    Drop(Admin<WithReason<change::Flags>>),
}

/// A command's own flags, and those that all have.
#[derive(Args)]
pub struct Admin<Own: Args> {
    #[command(flatten)]
    own: Own,

    #[command(flatten)]
    target: TargetFlags,
}

#[derive(Args)]
pub struct NoFlags {}

#[derive(Args)]
#[group(skip)]
pub struct ListFlags {
    /// Only these [default: both]
    #[arg(long)]
    state: Option<State>,

    #[command(flatten)]
    list: inspect::ListFlags,
}

#[derive(Args)]
pub struct RescheduleFlags {
    /// The new due time: a duration from now such as 30m, or a time such as 2030-01-31T09:00:00Z
    #[arg(long, value_name = "TIME", visible_aliases = ["delay", "at"])]
    to: String,

    #[command(flatten)]
    change: change::Flags,
}

#[derive(Args)]
pub struct ExchangeFlags {
    /// The exchange; amq.default for the default one
    #[arg(long, value_name = "NAME")]
    exchange: String,
}

#[derive(Args)]
pub struct WithReason<Own: Args> {
    /// Only those parked for this reason
    #[arg(long)]
    reason: Option<Reason>,

    #[command(flatten)]
    own: Own,
}

pub async fn run(command: Command) -> Result<(), Failure> {
    let by_reason = |reason| Query::default().with_choice("reason", reason);
    match command {
        Command::Stats(admin) => admin.run(async |_, sidecars, output| inspect::stats(sidecars, output)).await,
        Command::List(admin) => {
            let only = Query::default().with_choice("state", admin.own.state);
            admin.run(async |own, sidecars, output| inspect::list(own.list, only, sidecars, output).await).await
        }
        Command::Show(admin) => admin.run(inspect::show).await,
        Command::Cancel(admin) => admin.change(Change::Cancel, |own| (own, Query::default())).await,
        Command::Release(admin) => admin.change(Change::Release, |own| (own, Query::default())).await,
        Command::Purge(admin) => admin.change(Change::Purge, |own| (own, Query::default())).await,
        Command::Reschedule(admin) => {
            admin.change(Change::Reschedule, |own| (own.change, Query::default().with("to", Some(own.to)))).await
        }
        Command::Pause(admin) => admin.pause("/pause").await,
        Command::Resume(admin) => admin.pause("/resume").await,
        Command::Parked(Parked::List(admin)) => {
            let only = by_reason(admin.own.reason).with_choice("state", Some(State::Parked));
            admin.run(async |flags, sidecars, output| inspect::list(flags.own, only, sidecars, output).await).await
        }
        Command::Parked(Parked::Replay(admin)) => {
            admin.change(Change::Replay, |flags| (flags.own, by_reason(flags.reason))).await
        }
        Command::Parked(Parked::Drop(admin)) => {
            admin.change(Change::Drop, |flags| (flags.own, by_reason(flags.reason))).await
        }
        Command::Export(admin) => admin.run(async |only, sidecars, _| backup::export(&only, sidecars).await).await,
        Command::Handover(admin) => admin.run(handover::run).await,
        Command::Import(admin) => admin.run(async |_, sidecars, output| backup::import(sidecars, output).await).await,
    }
}

impl<Own: Args> Admin<Own> {
    async fn run(
        self,
        work: impl AsyncFnOnce(Own, &mut Sidecars, Output) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut sidecars = Sidecars::connect(&self.target).await?;
        let outcome = work(self.own, &mut sidecars, self.target.output).await;
        sidecars.conclude(outcome)
    }

    async fn change(self, change: Change, split: impl FnOnce(Own) -> (change::Flags, Query)) -> Result<(), Failure> {
        self.run(async |own, sidecars, output| {
            let (flags, further) = split(own);
            change::run(change, flags, further, sidecars, output).await
        })
        .await
    }
}

impl Admin<ExchangeFlags> {
    async fn pause(self, path: &str) -> Result<(), Failure> {
        self.run(async |own, sidecars, output| change::pause(path, own.exchange, sidecars, output).await).await
    }
}
