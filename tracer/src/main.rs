//! The `memscope-trace` command.

mod bpf;
mod cli;
mod doctor;
mod host;
mod record;
mod report;
mod target;
mod terminal;

use std::{io, process::ExitCode};

use clap::CommandFactory as _;

use crate::cli::{Cli, Command};

fn main() -> ExitCode {
    let cli = Cli::from_arguments();
    terminal::start_logging(cli.verbose);
    run(cli).unwrap_or_else(|error| {
        terminal::line(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

fn run(cli: Cli) -> anyhow::Result<ExitCode> {
    match cli.subcommand {
        None => return record::run(cli.record),
        Some(Command::Snapshot(options)) => return record::run(options.into()),
        Some(Command::Doctor(options)) => return doctor::run(&options),
        Some(Command::Report(options)) => return report::run(&options),
        Some(Command::Diff(options)) => report::diff(&options)?,
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "memscope-trace", &mut script);
            terminal::print(|out| out.write_all(&script))?;
        }
        Some(Command::Man) => {
            terminal::print(|out: &mut dyn io::Write| clap_mangen::Man::new(Cli::command()).render(out))?
        }
        Some(Command::SeccompSubject) => bpf::seccomp::be_subject()?,
    }
    Ok(ExitCode::SUCCESS)
}
