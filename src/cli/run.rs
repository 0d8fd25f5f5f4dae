//! `holdover run`: logging and signals around the sidecar.

use std::io::{self, IsTerminal};

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::Failure;
use crate::clock::Clock;
use crate::config::{Config, LogFormat, RunFlags, Tables};
use crate::sidecar;

pub async fn run(flags: RunFlags, tables: Tables) -> Result<(), Failure> {
    let config = Config::new(flags, tables).map_err(Failure::usage)?;
    start_logging(&config.flags);
    // The store survives a crash at any point, while a sidecar that has lost a task would fail in silence.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!(%panic, "internal error");
        std::process::abort();
    }));
    // Each client of the AMQP port takes two descriptors, and the usual soft limit is 1,024.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    // Left to itself this signal kills; handled, a write past the file size limit fails like any other.
    let _file_too_large = signal(SignalKind::from_raw(Signal::XFSZ.as_raw())).map_err(Failure::other)?;

    let mut terminate = signal(SignalKind::terminate()).map_err(Failure::other)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Failure::other)?;
    let stop = CancellationToken::new();
    let signals = async {
        for _ in 0..2 {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            stop.cancel();
        }
    };
    tokio::select! {
        ended = sidecar::run(config, Clock::default(), stop.clone()) => ended.map_err(Failure::other),
        () = signals => Err(Failure::other("stopped at once by a second signal; what was in flight will be repeated")),
    }
}

/// Only Holdover's own events are logged: libraries repeat its errors, and their debug output has secrets.
fn start_logging(flags: &RunFlags) {
    let own = tracing_subscriber::registry().with(Targets::new().with_target("holdover", flags.log_level));
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    match flags.log_format {
        LogFormat::Text => own.with(lines.with_ansi(io::stderr().is_terminal())).init(),
        LogFormat::Json => own.with(lines.json().flatten_event(true)).init(),
    }
}
