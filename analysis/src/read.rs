//! Feeding a stored trace to an [`Analyzer`].

use std::{path::Path, sync::mpsc, thread};

use memscope_ledger::{Event, Frame, Recording};
use memscope_store::{StoreError, TraceReader};

use crate::{Analyzer, Options, Report};

/// More than any stack has, so that a damaged table cannot fill memory.
const MAX_FRAMES: usize = 1 << 16;

/// Told now and then how many events have been read, and how many there are if the trace says.
pub type OnProgress<'a> = &'a mut dyn FnMut(u64, Option<u64>);

/// Why there is nothing to report.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// A trace cannot be read.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The filter names none of its processes.
    #[error("the trace has none of those processes; `report` without --pid lists its own")]
    NoSuchProcess,
    /// Or none of its devices.
    #[error("nothing was allocated on those devices; `report` without --device lists the trace's own")]
    NoSuchDevice,
    /// No process has that step.
    #[error(
        "the trace has no step {0}, only {1}; give steps from 1, name them with --step-function, or give times such as 10s"
    )]
    NoSuchStep(u64, u64),
    /// The recording had ended by then.
    #[error("the trace ends at {1:.1} s, before {0:.1} s; give a time since the start of the recording")]
    NoSuchTime(f64, f64),
}

/// Reports on the trace at `path`.
pub fn analyze(path: &Path, options: Options, on_progress: OnProgress<'_>) -> Result<Report, ReadError> {
    let mut analyzer = Analyzer::new(options);
    feed(path, &mut analyzer, on_progress)?;
    Ok(analyzer.finish())
}

pub(crate) fn feed(path: &Path, analyzer: &mut Analyzer, on_progress: OnProgress<'_>) -> Result<(), ReadError> {
    let trace = TraceReader::open(path)?;
    let mut total = None;
    trace.for_each(|recording: Recording| {
        total = recording.event_rows.or(total);
        analyzer.add_recording(recording);
    })?;
    trace.for_each(|process| analyzer.add_process(process))?;
    trace.for_each(|notice| analyzer.add_notice(notice))?;
    trace.for_each(|totals| analyzer.add_totals(&totals))?;

    let mut stack: Vec<Frame> = Vec::new();
    trace.for_each(|frame: Frame| {
        if stack.first().is_some_and(|first| first.stack_id != frame.stack_id) {
            analyzer.add_stack(&stack);
            stack.clear();
        }
        if stack.len() < MAX_FRAMES {
            stack.push(frame);
        }
    })?;
    analyzer.add_stack(&stack);

    // Decoding costs about as much as analysing, so it has a thread of its own.
    let (sender, batches) = mpsc::sync_channel::<Vec<Event>>(4);
    thread::scope(|scope| {
        let decoding = scope.spawn(move || trace.for_each_batch(|batch| drop(sender.send(batch))));
        let mut done = 0;
        for mut batch in batches {
            batch.iter_mut().for_each(|event| analyzer.apply(event));
            done += batch.len() as u64;
            on_progress(done, total);
        }
        decoding.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    analyzer.check_filter()
}
