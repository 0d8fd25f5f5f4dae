//! `holdover completions`.

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::{Cli, Failure, output};

#[derive(Args)]
pub struct Flags {
    shell: Shell,
}

pub fn run(flags: &Flags) -> Result<(), Failure> {
    // Into a buffer, since the generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(flags.shell, &mut Cli::command(), "holdover", &mut script);
    output::write(&script)
}
