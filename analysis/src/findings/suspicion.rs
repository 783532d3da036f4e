//! Whether a call site grows, and what other than a leak could explain it.

use std::cmp::Reverse;

use memscope_ledger::{Layer, Space};

use crate::{
    Phase,
    replay::{
        Context, Live, Replay,
        cells::{Cell, Role},
        floor::{Floor, Growth},
    },
    seconds, sum,
};

/// Growth must go on for this part of the recording, or for this many steps.
const LEAST_PART: u64 = 4;
const ENOUGH_STEPS: u64 = 50;

/// Growth with no free amid it is a job setting itself up, if it then rests for this long and many times longer.
/// If it is over sooner than this, it may be the same.
const REST_S: f64 = 2.0;

/// No optimizer's state is more than this many times the weights: a master copy and three moments, at twice the precision.
const LARGEST_STATE: u64 = 8;

/// The growth, and whether it was seen from step to step.
pub(super) fn growth_of(floor: &Floor, replay: &Replay) -> Option<(Growth, bool)> {
    let by_steps = replay.steps.best().and_then(|steps| {
        let all = steps.passed(replay.clock) - steps.passed(replay.since);
        let growth = floor.growth(replay.clock, |clock| steps.passed(clock))?;
        (growth.span >= ENOUGH_STEPS.min(all / LEAST_PART)).then_some((growth, true))
    });
    by_steps.or_else(|| {
        let growth = floor.growth(replay.clock, |clock| clock)?;
        (growth.span >= (replay.clock - replay.since) / LEAST_PART).then_some((growth, false))
    })
}

/// What speaks against growth being a leak.
pub(super) enum Objection {
    Doubt(&'static str),
    Explained,
}

/// A model's outermost stacks occur once a pass, and those in its layers many times.
fn forward_passes(replay: &Replay, context: Context<'_>) -> u64 {
    let cells = replay.cells.all.iter().filter(|cell| cell.key.layer == Layer::Pool);
    let cells = cells
        .map(|cell| (&context.stacks[cell.key.stack], cell.made))
        .filter(|(stack, _)| stack.phase == Some(Phase::Forward));
    cells.max_by_key(|(stack, made)| (Reverse(stack.python_frames), *made)).map_or(0, |(_, made)| made)
}

/// Growth that steps do not show may be one pass, one load or one round of evaluation.
pub(super) fn object_without_steps(
    replay: &Replay,
    growth: &Growth,
    cell: &Cell,
    end_ns: i64,
    context: Context<'_>,
) -> Option<Objection> {
    let (busy, rest) = (seconds(growth.began.ts_ns, growth.to.ts_ns), seconds(growth.to.ts_ns, end_ns));
    let is_burst = replay.last_free <= growth.from.clock && replay.failures.confirmed.is_empty();
    let is_one_step =
        replay.steps.best().is_some_and(|steps| steps.passed(growth.to.clock) - steps.passed(growth.from.clock) < 2);
    match context.stacks[cell.key.stack].phase {
        Some(Phase::Load | Phase::Profile | Phase::Warmup | Phase::Backward | Phase::Optimizer) => {
            Some(Objection::Explained)
        }
        Some(Phase::Forward) if forward_passes(replay, context) < 4 => Some(Objection::Explained),
        _ if is_one_step && replay.has_torn_down || is_burst && rest > REST_S.max(10.0 * busy) => {
            Some(Objection::Explained)
        }
        _ if is_one_step => {
            Some(Objection::Doubt("it grew within one step, and may be freed when that ends; record for longer"))
        }
        _ if is_burst && busy < REST_S => {
            Some(Objection::Doubt("it grew in one burst, as when a job sets itself up; record for longer"))
        }
        Some(Phase::Forward) if replay.is_attached_late && replay.last_free <= growth.from.clock => {
            Some(Objection::Doubt("this may be part of one long forward pass; record for longer"))
        }
        _ => None,
    }
}

/// `cell` holds most of the `recent` blocks, which are those that make up the growth.
pub(super) fn object(
    replay: &Replay,
    growth: &Growth,
    cell: &Cell,
    recent: &[(u64, &Live)],
    context: Context<'_>,
) -> Option<Objection> {
    let key = &cell.key;
    let held = |owner: &str| {
        sum(replay
            .cells
            .all
            .iter()
            .filter(|one| one.key.role == Role::InUse && one.owner() == owner)
            .map(|one| one.bytes))
    };
    let is_lazy_state = cell.owner() == "optimizer_state"
        && Some(held("weight"))
            .filter(|&bytes| bytes > 0)
            .is_none_or(|bytes| held("optimizer_state") / LARGEST_STATE <= bytes);
    // A buffer that was full at the attach seems to grow as its old blocks give way to new ones.
    let sizes = recent.iter().map(|(_, block)| block.size);
    let sizes = sizes.clone().min()?..=sizes.max()?;
    let displaced = replay.displaced.iter().filter(|(clock, size)| *clock >= growth.from.clock && sizes.contains(size));
    let is_turnover = key.layer == Layer::Pool && sum(displaced.map(|(_, size)| *size)) > growth.bytes() / 4 * 3;
    let may_be_segments = (key.layer, key.place.0) == (Layer::Driver, Space::Device)
        && context.stacks[key.stack].is_through_pool == Some(true)
        && replay.devices.values().all(|device| device.pools.is_empty());
    if key.role == Role::Segment || is_lazy_state || is_turnover {
        Some(Objection::Explained)
    } else {
        may_be_segments.then_some(Objection::Doubt(
            "these may be a pool's segments, and only cached; record with --layers driver,pool",
        ))
    }
}
