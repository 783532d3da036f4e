//! Events in, answers out. Nothing here needs privileges.

mod gauge;
mod location;
mod summarizer;
mod summary;
mod text;

use std::path::Path;

pub use location::Location;
use memscope_ledger::Frame;
use memscope_store::{StoreError, TraceReader};
pub use summarizer::{Progress, Summarizer};
pub use summary::*;
pub use text::{Bytes, Printable};

/// Sums up the trace at `path`.
pub fn summarize(path: &Path) -> Result<Summary, StoreError> {
    let trace = TraceReader::open(path)?;
    let mut summarizer = Summarizer::default();
    trace.for_each(|recording| summarizer.add_recording(recording))?;
    trace.for_each(|process| summarizer.add_process(process))?;
    trace.for_each(|notice| summarizer.add_notice(notice))?;

    /// More than any stack has, so that a damaged table cannot fill memory.
    const MAX_FRAMES: usize = 1 << 16;
    let mut stack: Vec<Frame> = Vec::new();
    trace.for_each(|frame: Frame| {
        if stack.first().is_some_and(|first| first.stack_id != frame.stack_id) {
            summarizer.add_stack(&stack);
            stack.clear();
        }
        if stack.len() < MAX_FRAMES {
            stack.push(frame);
        }
    })?;
    summarizer.add_stack(&stack);

    trace.for_each(|mut event| summarizer.apply(&mut event))?;
    Ok(summarizer.finish())
}
