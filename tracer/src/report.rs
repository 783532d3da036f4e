//! `memscope-trace report`.

use std::io::{self, BufWriter, Write};

use anyhow::anyhow;
use memscope_analysis::{Printable, Summary};

use crate::{
    cli::{Format, ReportOptions},
    host::caller,
    terminal,
};

pub fn run(options: &ReportOptions) -> anyhow::Result<()> {
    let summary = memscope_analysis::summarize(&options.trace)?;
    let Some(path) = &options.output else { return terminal::print(|out| write(out, &summary, options.format)) };
    let mut file = BufWriter::new(memscope_store::create_file(path, caller::owner())?);
    let written = write(&mut file, &summary, options.format).and_then(|()| file.flush());
    written.map_err(|error| anyhow!("cannot write {}: {error}; free some space or choose another file", path.display()))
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
