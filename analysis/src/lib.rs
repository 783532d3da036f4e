//! Events in, answers out. Nothing here needs privileges.

mod analyzer;
mod diff;
mod findings;
mod format;
mod location;
mod options;
mod read;
mod replay;
mod report;
mod rules;
mod stacks;
mod summary;

pub use analyzer::Analyzer;
pub use diff::{Diff, LineChange, Moment, diff_moments, diff_traces};
pub use findings::*;
pub use format::{Bytes, Printable};
pub use location::Location;
pub use options::{Analysis, Filter, Options};
pub use read::{OnProgress, ReadError, analyze};
pub use report::Report;
pub use rules::{Phase, Rules, RulesError};
pub use summary::*;

/// Sizes come from a file, so their sum may not fit.
fn sum(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

/// `total` with `amount` added or taken away.
fn adjust(total: &mut u64, amount: u64, is_added: bool) {
    *total = if is_added { total.saturating_add(amount) } else { total.saturating_sub(amount) };
}

fn seconds(from_ns: i64, to_ns: i64) -> f64 {
    to_ns.saturating_sub(from_ns) as f64 / 1e9
}
