//! Standard error: messages, the log and the status line. All of it is escaped, since any may quote a target.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::{Mutex, PoisonError},
};

use anyhow::Context as _;
use memscope_analysis::Printable;

const ERASE_LINE: &str = "\r\x1b[K";

/// Whether the cursor is at the end of a status line.
static STATUS_IS_SHOWN: Mutex<bool> = Mutex::new(false);

fn write(text: &str, is_status: bool) {
    let mut shown = STATUS_IS_SHOWN.lock().unwrap_or_else(PoisonError::into_inner);
    let erase = if std::mem::replace(&mut *shown, is_status) { ERASE_LINE } else { "" };
    // A recording outlives its terminal.
    let _ = io::stderr().write_all(format!("{erase}{text}").as_bytes());
}

/// Prints one line.
pub fn line(message: impl Display) {
    write(&format!("{}\n", Printable(&message.to_string())), false);
}

/// Shows `status` until the next thing is printed. Only for a terminal.
pub fn status(status: &str) {
    let width = rustix::termios::tcgetwinsize(io::stderr()).map_or(0, |size| size.ws_col);
    let width = if width == 0 { 80 } else { usize::from(width) };
    write(&format!("{status:.*}", width - 1), true);
}

pub fn clear_status() {
    write("", false);
}

/// Writes a result to standard output. A reader that has seen enough is no error.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let source = match record.target().split("::").next() {
            Some("probes") => "bpf",
            Some("memscope_trace") => "debug",
            // aya logs every relocation.
            _ => return,
        };
        line(format_args!("{source}: {}", record.args()));
    }

    fn flush(&self) {}
}

pub fn start_logging(verbose: bool) {
    if verbose && log::set_logger(&Logger).is_ok() {
        log::set_max_level(log::LevelFilter::Debug);
    }
}
