//! Finding a job's steps. Every sign is counted all along, and the best one that occurred is chosen when asked.

use std::collections::BTreeMap;

use super::thinned::Thinned;
use crate::{Phase, stacks::Stack};

/// How many of a step function's lines, or stacks, are watched.
const MAX_CANDIDATES: usize = 64;

/// The clocks at which steps begin or end.
pub(crate) type Boundaries = Thinned<u64, { 1 << 17 }>;

/// The calls of a function, as seen from the allocations made in it.
#[derive(Default)]
struct Calls {
    /// The thread that is in it, and at which line.
    inside: Option<(u32, u32)>,
    /// When it was come into from outside.
    entries: Boundaries,
    /// When each line was come to.
    by_line: BTreeMap<u32, Boundaries>,
    /// For a function that never shows a thread leaving its one allocating line.
    by_stack: BTreeMap<u32, Boundaries>,
}

fn tick(candidates: &mut BTreeMap<u32, Boundaries>, key: u32, clock: u64) {
    if candidates.len() < MAX_CANDIDATES || candidates.contains_key(&key) {
        candidates.entry(key).or_default().offer(|| clock);
    }
}

impl Calls {
    fn allocate(&mut self, tid: u32, line: Option<u32>, stack: u32, clock: u64) {
        let Some(line) = line else {
            self.inside.take_if(|(thread, _)| *thread == tid);
            return;
        };
        if self.inside.is_none() {
            self.entries.offer(|| clock);
        }
        if self.inside.replace((tid, line)).is_none_or(|(_, before)| before != line) {
            tick(&mut self.by_line, line, clock);
        }
        if self.by_line.values().all(|line| line.count < 3) {
            tick(&mut self.by_stack, stack, clock);
        }
    }

    /// A call begins at the first line that recurs, unless that is a branch and calls are seen to begin more often.
    fn boundaries(&self) -> Option<&Boundaries> {
        let by_line = self.by_line.values().find(|line| line.count > 1);
        by_line.map(|line| if self.entries.count > line.count { &self.entries } else { line }).or_else(|| {
            let latest = self.by_stack.values().filter_map(|stack| stack.items.last()).max()?;
            let recurs = |stack: &&Boundaries| stack.count > 2 && stack.items.last() >= Some(&(latest - latest / 4));
            self.by_stack.values().filter(recurs).min_by_key(|stack| stack.count).or(Some(&self.entries))
        })
    }
}

/// The steps that were chosen.
#[derive(Clone, Copy)]
pub(crate) struct Steps<'a> {
    pub source: &'static str,
    pub boundaries: &'a Boundaries,
}

impl Steps<'_> {
    /// How many boundaries had passed by `clock`.
    pub fn passed(&self, clock: u64) -> u64 {
        let Thinned { items, stride, count } = self.boundaries;
        let Some(index) = items.partition_point(|&boundary| boundary <= clock).checked_sub(1) else { return 0 };
        // Between two that were kept, and after the last, steps are taken to be alike.
        let next = index.min(items.len().saturating_sub(2));
        let length = items.get(next + 1).map_or(1, |end| end - items[next]).max(1);
        let within = ((clock - items[index]).saturating_mul(*stride) / length).min(stride - 1);
        (index as u64 * stride + within + 1).min(*count)
    }

    /// The step that `clock` is in, counting from 1. An optimizer's step or a backward pass ends one.
    pub fn number(&self, clock: u64) -> Option<u64> {
        Some(self.passed(clock) + u64::from(matches!(self.source, "optimizer" | "backward"))).filter(|&step| step > 0)
    }

    /// The clock of a boundary, counting from 1.
    pub fn clock_of(&self, boundary: u64) -> Option<u64> {
        let Thinned { items, stride, count } = self.boundaries;
        items.get((boundary.checked_sub(1).filter(|index| index < count)? / stride) as usize).copied()
    }
}

#[derive(Default)]
pub(crate) struct StepSigns {
    functions: [Calls; 2],
    mstx: Boundaries,
    optimizer: Boundaries,
    backward: Boundaries,
    /// Once optimizers' markers have been seen: whether one has yet to be counted. A closure splits a step in two.
    has_new_marker: Option<bool>,
    /// The backward pass or optimizer step that is under way, and the thread that will go on after it.
    open: Option<(Phase, Option<u32>)>,
}

impl StepSigns {
    /// Takes a `step` row, and says whether it ended a phase.
    pub fn mark(&mut self, name: &str, tid: u32, clock: u64) -> bool {
        match name {
            "backward" => self.enter(Phase::Backward, Some(tid), clock),
            "optimizer" => {
                self.has_new_marker = Some(true);
                self.enter(Phase::Optimizer, Some(tid), clock)
            }
            "mstx" => {
                self.mstx.offer(|| clock);
                false
            }
            _ => false,
        }
    }

    /// Takes an allocation, and says whether it ended a phase.
    pub fn allocate(&mut self, tid: u32, index: u32, stack: &Stack, clock: u64) -> bool {
        // A backward pass has its caller's frames, and another thread.
        if stack.python_frames > 0 && stack.phase != Some(Phase::Backward) {
            for (calls, line) in self.functions.iter_mut().zip(stack.step_lines) {
                calls.allocate(tid, line, index, clock);
            }
        }
        match (stack.phase, self.open) {
            (Some(Phase::Backward), _) => self.enter(Phase::Backward, None, clock),
            (Some(Phase::Optimizer), _) => self.enter(Phase::Optimizer, Some(tid), clock),
            (_, Some((_, thread))) if thread.map_or(stack.python_frames > 0, |thread| thread == tid) => {
                self.close(clock)
            }
            _ => false,
        }
    }

    fn enter(&mut self, phase: Phase, thread: Option<u32>, clock: u64) -> bool {
        if self.open.is_some_and(|(open, _)| open == phase) {
            return false;
        }
        let has_closed = self.close(clock);
        self.open = Some((phase, thread));
        has_closed
    }

    /// Ends the phase that is under way, and says whether there was one.
    pub fn close(&mut self, clock: u64) -> bool {
        let Some((phase, _)) = self.open.take() else { return false };
        if phase == Phase::Backward {
            self.backward.offer(|| clock);
        } else if self.has_new_marker.as_mut().is_none_or(std::mem::take) {
            self.optimizer.offer(|| clock);
        }
        true
    }

    pub fn best(&self) -> Option<Steps<'_>> {
        let signs = [
            ("step_function", self.functions[0].boundaries()),
            ("mstx", Some(&self.mstx)),
            ("known_function", self.functions[1].boundaries()),
            // Without its marker, an optimizer that allocates only its state is seen just once.
            ("optimizer", Some(&self.optimizer).filter(|steps| steps.count > 1 || self.backward.count < 10)),
            ("backward", Some(&self.backward)),
        ];
        let steps =
            signs.into_iter().filter_map(|(source, boundaries)| Some(Steps { source, boundaries: boundaries? }));
        steps.into_iter().find(|steps| steps.boundaries.count > 0)
    }
}
