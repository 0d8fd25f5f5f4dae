//! `holdover migrate`: from the plugin's exchanges to plain ones with a front.

use std::path::{Path, PathBuf};

use clap::Args;

use super::{Failure, output};
use crate::amqp::management::Management;
use crate::config::{BrokerFlags, ManagementFlags};
use crate::migrate::{Conversion, MigrateError, Scope, file, live};

#[derive(Args)]
#[command(after_help = "On a live broker each exchange is deleted and declared again, which needs a user with the \
                        administrator tag. Stop its publishers first, and keep the plugin enabled until it has \
                        delivered what it holds. After an interruption, run the same command again.")]
pub struct Flags {
    /// Show what would be converted, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// Only in this vhost [default: all]
    #[arg(long, value_name = "NAME")]
    vhost: Option<String>,

    /// Only this exchange [default: all of the plugin's]
    #[arg(long, value_name = "NAME")]
    exchange: Option<String>,

    /// Go ahead although the plugin may hold messages, as its timer is suspended on every node
    #[arg(long, conflicts_with = "definitions")]
    plugin_suspended: bool,

    /// Convert this definitions file in place of a live broker, and print the result
    #[arg(long, value_name = "FILE")]
    definitions: Option<PathBuf>,

    /// Write the converted definitions to this file, which may be the same one
    #[arg(long, value_name = "FILE", requires = "definitions")]
    into: Option<PathBuf>,

    #[command(flatten)]
    broker: BrokerFlags,

    #[command(flatten)]
    management: ManagementFlags,
}

const SUSPEND: &str = "a message that falls due while its exchange is being replaced would be lost. Run \
                       `rabbitmqctl eval 'sys:suspend(rabbit_delayed_message).'` on every node, migrate with \
                       --plugin-suspended, and then run the same with sys:resume";

pub async fn run(flags: Flags) -> Result<(), Failure> {
    let scope = Scope { vhost: flags.vhost.clone(), exchange: flags.exchange.clone() };
    if let Some(path) = &flags.definitions {
        return rewrite(&flags, path, &scope);
    }
    let management = flags.management.management(&flags.broker).map_err(Failure::usage)?;
    let management = management
        .ok_or_else(|| Failure::usage("give --management-url to convert a live broker, or --definitions for a file"))?;
    convert(&flags, &management, &scope).await
}

fn rewrite(flags: &Flags, path: &Path, scope: &Scope) -> Result<(), Failure> {
    let rewritten = file::rewrite(path, scope).map_err(Failure::other)?;
    match &flags.into {
        _ if flags.dry_run => {}
        Some(into) => file::write(into, &rewritten.text, path).map_err(Failure::other)?,
        None => output::write(rewritten.text.as_bytes())?,
    }
    rewritten.conversions.iter().for_each(|conversion| report(flags, conversion));
    sum_up(flags, rewritten.conversions.len());
    Ok(())
}

async fn convert(flags: &Flags, management: &Management, scope: &Scope) -> Result<(), Failure> {
    let survey = live::survey(management, scope).await.map_err(Failure::other)?;
    let held: u64 = survey.conversions.iter().map(|conversion| conversion.exchange.messages_delayed).sum();
    let risk = match (held, survey.nodes) {
        _ if flags.plugin_suspended => None,
        (1.., _) => Some(format!("the plugin holds {held} message(s) for these exchanges")),
        (_, 2..) if survey.conversions.len() > survey.unfinished => {
            Some("the plugin may hold messages on the cluster's other nodes".into())
        }
        _ => None,
    };
    if let Some(risk) = risk.as_ref().filter(|_| !flags.dry_run) {
        return Err(Failure::other(format!("nothing was changed: {risk}, and {SUSPEND}")));
    }
    for (index, conversion) in survey.conversions.iter().enumerate() {
        if !flags.dry_run {
            let converted = live::convert(management, conversion, index < survey.unfinished).await;
            for binding in converted.map_err(|error| interrupted(conversion, &error))? {
                let (source, destination) = (binding.source, binding.destination);
                eprintln!("left out the binding from {source:?} to {destination:?}: one of them is gone");
            }
        }
        report(flags, conversion);
    }
    sum_up(flags, survey.conversions.len());
    match risk {
        Some(risk) => eprintln!("note: {risk}, and {SUSPEND}"),
        None if flags.plugin_suspended && !flags.dry_run => {
            eprintln!("now run `rabbitmqctl eval 'sys:resume(rabbit_delayed_message).'` on every node");
        }
        None => {}
    }
    Ok(())
}

fn interrupted(conversion: &Conversion, error: &MigrateError) -> Failure {
    Failure::other(format!(
        "{error}\n{conversion} may be half converted. Run the same command again to finish, before the plugin resumes"
    ))
}

fn report(flags: &Flags, conversion: &Conversion) {
    let verb = if flags.dry_run { "would convert" } else { "converted" };
    let (kind, bindings) = (conversion.kind().unwrap_or_default(), conversion.bindings.len());
    eprintln!("{verb} {conversion} to the type {kind:?}, with {bindings} binding(s)");
}

fn sum_up(flags: &Flags, count: usize) {
    match count {
        0 => eprintln!("found no x-delayed-message exchange to convert"),
        _ if flags.dry_run => eprintln!("{count} exchange(s) to convert; nothing was changed"),
        _ => eprintln!("{count} exchange(s) converted; their publishers must now connect to Holdover's AMQP port"),
    }
}
