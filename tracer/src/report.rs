//! `memscope-trace report` and `diff`.

use std::{
    fmt::Display,
    io::{self, BufWriter, IsTerminal as _, Write},
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use clap::{CommandFactory as _, error::ErrorKind};
use memscope_analysis::{Filter, OnProgress, Options, Printable};
use serde::Serialize;

use crate::{
    cli::{Cli, DiffOptions, Format, OutputOptions, ReportOptions},
    host::caller,
    terminal,
};

pub fn run(options: &ReportOptions) -> Result<ExitCode> {
    let (from, to) = (options.from, options.to);
    if from.zip(to).is_some_and(|(from, to)| from >= to) {
        Cli::command().error(ErrorKind::ValueValidation, "--from is not before --to; swap them").exit();
    }
    let asked = Options {
        filter: Filter { from, to, ..options.output.filter() },
        lists_blocks: options.blocks,
        ..options.analysis.options()?
    };
    let report = with_progress(|on_progress| memscope_analysis::analyze(&options.trace, asked, on_progress))?;
    deliver(&report, &options.output)?;
    Ok(options.analysis.exit_code(&report))
}

pub fn diff(options: &DiffOptions) -> Result<()> {
    let asked = Options { filter: options.output.filter(), ..options.meaning.options()? };
    let (first, second) = (options.trace.as_path(), options.later.as_ref().unwrap_or(&options.trace));
    let diff = with_progress(|on_progress| match options.between {
        Some(moments) => memscope_analysis::diff_moments(first, moments, &asked, on_progress),
        None => memscope_analysis::diff_traces([first, second], &asked, on_progress),
    })?;
    deliver(&diff, &options.output)
}

/// Shows a bar on a terminal, once the work has gone on for long enough to need one.
fn with_progress<T>(work: impl FnOnce(OnProgress<'_>) -> T) -> T {
    const WIDTH: usize = 30;
    let (has_terminal, mut next) = (io::stderr().is_terminal(), Instant::now() + Duration::from_millis(500));
    let result = work(&mut |done, total| {
        if has_terminal && Instant::now() >= next {
            next = Instant::now() + Duration::from_millis(100);
            let bar = total.map(|total| {
                let part = (done as f64 / total.max(1) as f64).min(1.0);
                format!("[{:<WIDTH$}] {:3.0}% ", "#".repeat((part * WIDTH as f64) as usize), part * 100.0)
            });
            terminal::status(&format!("{}{done} events read", bar.unwrap_or_default()));
        }
    });
    terminal::clear_status();
    result
}

fn deliver(result: &(impl Display + Serialize), options: &OutputOptions) -> Result<()> {
    let Some(path) = &options.output else { return terminal::print(|out| write(out, result, options.format)) };
    let mut file = BufWriter::new(memscope_store::create_file(path, caller::owner())?);
    let written = write(&mut file, result, options.format).and_then(|()| file.flush());
    written.map_err(|error| anyhow!("cannot write {}: {error}; free some space or choose another file", path.display()))
}

fn write(out: &mut dyn Write, result: &(impl Display + Serialize), format: Format) -> io::Result<()> {
    match format {
        Format::Text => write!(out, "{result}"),
        Format::Json => {
            // JSON leaves some control characters raw, and it is often read in a terminal.
            for character in serde_json::to_string_pretty(result)?.chars() {
                if character != '\n' && Printable::is_unsafe(character) {
                    write!(out, "\\u{:04x}", u32::from(character))?;
                } else {
                    write!(out, "{character}")?;
                }
            }
            writeln!(out)
        }
    }
}
