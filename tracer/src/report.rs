//! `memscope-trace report`.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
};

use anyhow::Context as _;
use memscope_analysis::{Printable, Summary};

use crate::{
    cli::{Format, ReportOptions},
    terminal,
};

pub fn run(options: &ReportOptions) -> anyhow::Result<()> {
    let summary = memscope_analysis::summarize(&options.trace)?;
    let Some(path) = &options.output else { return terminal::print(|out| write(out, &summary, options.format)) };
    let write_file = || {
        let mut file = BufWriter::new(File::create_new(path)?);
        write(&mut file, &summary, options.format)?;
        file.flush()
    };
    write_file()
        .map_err(|error| anyhow::anyhow!("{error}; choose a new file in a writable directory"))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn write(out: &mut dyn Write, summary: &Summary, format: Format) -> io::Result<()> {
    match format {
        Format::Text => write!(out, "{summary}"),
        Format::Json => {
            // JSON leaves some control characters raw, and it is often read in a terminal.
            for character in serde_json::to_string_pretty(summary)?.chars() {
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
