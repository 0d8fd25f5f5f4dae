//! The command line: one file for each family of commands.

mod admin;
mod completions;
mod doctor;
mod migrate;
mod output;
mod publish;
mod run;

use std::fmt::Display;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::config::{self, RunFlags, Tables};

/// More would cost memory and bring no speed: the broker is the limit long before.
const MAX_WORKER_THREADS: usize = 4;

/// Delayed messages for stock RabbitMQ
#[derive(Parser)]
#[command(name = "holdover", version, max_term_width = 120)]
#[command(after_help = "Each setting is also a variable (--data-dir is HOLDOVER_DATA_DIR) and a key of the \
                        config file (data_dir). Flags come first, then variables, then the file.")]
struct Cli {
    /// A TOML file with settings
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Hold messages until they are due
    Run(Box<RunFlags>),
    /// Send one delayed message through an open front
    Publish(Box<publish::Flags>),
    #[command(flatten)]
    Admin(Box<admin::Command>),
    /// Print a completion script for a shell
    Completions(completions::Flags),
    /// Convert the plugin's exchanges, on a live broker or in a definitions file
    Migrate(Box<migrate::Flags>),
    /// Look for what would lose, refuse or not delay messages, and print the fixes
    Doctor(Box<doctor::Flags>),
}

/// What a command tells the shell when it fails.
#[derive(Clone, Copy, Debug)]
enum Exit {
    Failed = 1,
    BadUsage = 2,
    /// The named message is not there.
    NotFound = 3,
    /// Some sidecars answered, and some did not.
    Partial = 4,
    /// Standard output was closed. The code is the shell's for SIGPIPE.
    ReaderGone = 141,
}

struct Failure {
    exit: Exit,
    message: String,
}

impl Failure {
    fn usage(error: impl Display) -> Self {
        Self { exit: Exit::BadUsage, message: error.to_string() }
    }

    fn other(error: impl Display) -> Self {
        Self { exit: Exit::Failed, message: error.to_string() }
    }
}

pub fn main() -> ExitCode {
    match execute() {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure { exit: exit @ Exit::ReaderGone, .. }) => ExitCode::from(exit as u8),
        Err(Failure { exit, message }) => {
            eprintln!("error: {message}");
            ExitCode::from(exit as u8)
        }
    }
}

fn execute() -> Result<(), Failure> {
    let layered = config::layer(&Cli::command(), std::env::args_os().collect(), |name| std::env::var(name).ok());
    let (arguments, tables) = layered.map_err(Failure::usage)?;
    let command = Cli::parse_from(arguments).command;
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKER_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .enable_all()
        .build()
        .map_err(Failure::other)?;
    let outcome = runtime.block_on(dispatch(command, tables));
    runtime.shutdown_background();
    outcome
}

async fn dispatch(command: Command, tables: Tables) -> Result<(), Failure> {
    match command {
        Command::Run(flags) => run::run(*flags, tables).await,
        Command::Publish(flags) => publish::run(*flags).await,
        Command::Admin(command) => admin::run(*command).await,
        Command::Completions(flags) => completions::run(&flags),
        Command::Migrate(flags) => migrate::run(*flags).await,
        Command::Doctor(flags) => doctor::run(*flags, tables).await,
    }
}
