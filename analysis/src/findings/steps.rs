//! How a process's steps were found.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use crate::{
    Printable,
    format::Counted,
    replay::{Context, Replay},
};

/// One process's steps.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct StepCount {
    /// The process.
    pub pid: u32,
    /// `function`, `mstx`, `optimizer`, `backward` or `time_windows`.
    pub source: &'static str,
    /// With `function`, its name.
    pub function: Option<String>,
    /// How many there were; 0 with `time_windows`.
    pub count: u64,
}

impl StepCount {
    pub(crate) fn of(replay: &Replay, context: Context<'_>) -> Self {
        let steps = replay.steps.best();
        let (source, function) = match steps.map_or("time_windows", |steps| steps.source) {
            "step_function" => ("function", context.options.step_function.clone()),
            "known_function" => ("function", Some(context.options.rules.step_functions.join(" or "))),
            source => (source, None),
        };
        let before =
            |steps: crate::replay::steps::Steps<'_>| replay.since.checked_sub(1).map_or(0, |at| steps.passed(at));
        Self {
            pid: replay.pid,
            source,
            function,
            count: steps.map_or(0, |steps| steps.boundaries.count - before(steps)),
        }
    }
}

impl Display for StepCount {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let steps = Counted(self.count, "step");
        match (self.source, &self.function) {
            (_, Some(function)) => write!(f, "{steps}, found by calls of {}", Printable(function)),
            ("mstx", _) => write!(f, "{steps}, found by mstx ranges"),
            ("optimizer", _) => write!(f, "{steps}, found by optimizer steps"),
            ("backward", _) => write!(f, "{steps}, found by backward passes"),
            _ => f.write_str("no steps found, so growth is judged in time windows; --step-function NAME names a step"),
        }
    }
}
