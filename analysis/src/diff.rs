//! What changed between two traces, or two moments of one. Call sites are told apart by file, line and function, so
//! addresses and pids do not matter.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fmt::{self, Display, Formatter},
    path::Path,
    time::Duration,
};

use memscope_ledger::{Layer, Named as _, Space, Text};
use serde::Serialize;

use crate::{
    Analyzer, Bytes, Location, OnProgress, Options, Owners, Printable, ReadError, adjust,
    read::feed,
    replay::{Context, Live, Replay, cells::Role},
    sum,
};

const SHOWN_CHANGES: usize = 20;

/// A point in a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// Each process's nth step boundary, counting from 1.
    Step(u64),
    /// Since the recording began.
    Time(Duration),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    layer: Layer,
    space: Space,
    location: Location,
    what: Option<Text>,
}

#[derive(Default)]
struct State {
    /// Bytes and blocks.
    sites: BTreeMap<Key, [u64; 2]>,
    owners: Owners,
    lost_events: u64,
    has_blocks_without_lines: bool,
}

/// One call site's live memory on both sides.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct LineChange {
    /// The line.
    #[serde(flatten)]
    pub location: Location,
    /// For blocks that have no line: their holder, or else their owner.
    pub what: Option<Text>,
    /// `pool`, or `driver` for memory outside the pool.
    pub layer: &'static str,
    /// `device` or `host`.
    pub space: &'static str,
    /// On the first side.
    pub bytes_before: u64,
    /// On the second.
    pub bytes_after: u64,
    /// The second less the first.
    pub bytes_change: i64,
    /// Likewise.
    pub blocks_change: i64,
}

/// The result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Diff {
    /// On both sides together.
    pub lost_events: u64,
    /// The sum of `changes`.
    pub bytes_change: i64,
    /// Largest first, up or down.
    pub changes: Vec<LineChange>,
    /// The pool by owner, with `cached`.
    pub owners_before: Owners,
    /// Likewise.
    pub owners_after: Owners,
    /// Some memory was older than its recording.
    pub has_blocks_without_lines: bool,
}

fn change(before: u64, after: u64) -> i64 {
    (i128::from(after) - i128::from(before)).clamp(-i128::from(i64::MAX), i64::MAX.into()) as i64
}

/// A holder's count of tensors differs from one side to the other.
fn holder_of(replay: &Replay, id: u64) -> Option<Text> {
    let holder = &**replay.holder_of(id)?;
    Some(holder.rsplit_once(" (").map_or(holder, |(path, _)| path).into())
}

impl State {
    fn add(&mut self, key: Key, bytes: u64, blocks: u64) {
        self.has_blocks_without_lines |= key.what.is_some();
        let [held, count] = self.sites.entry(key).or_default();
        adjust(held, bytes, true);
        *count += blocks;
    }

    fn add_block(&mut self, replay: &Replay, id: u64, block: &Live, context: Context<'_>) {
        let cell = &replay.cells.all[block.cell as usize];
        let (space, device) = cell.key.place;
        if cell.key.role == Role::InUse && context.options.filter.has_device(space.name(), device) {
            let line = context.stacks[cell.key.stack].line;
            let what = (line == 0).then(|| holder_of(replay, id).unwrap_or_else(|| cell.owner().into()));
            self.add(
                Key { layer: cell.key.layer, space, location: context.stacks.location(line), what },
                block.size,
                1,
            );
        }
    }

    /// Also gives how long the trace is, up to its filter's end.
    fn of(mut analyzer: Analyzer) -> (Self, f64) {
        let mut state = Self { lost_events: analyzer.progress().lost_events, ..Self::default() };
        let (context, replays, end) = analyzer.settle();
        let is_between = context.options.filter.to.is_some();
        for replay in replays.values().filter(|replay| !(is_between && replay.exited.is_some())) {
            replay.live.iter().for_each(|(id, block)| state.add_block(replay, *id, block, context));
            for (&(space, number), device) in &replay.devices {
                if context.options.filter.has_device(space.name(), number) {
                    let unseen =
                        sum(device.pools.iter().map(|pool| pool.allocated.unwrap_or(0).saturating_sub(pool.traced)));
                    let key = Key {
                        layer: Layer::Pool,
                        space,
                        location: Location::default(),
                        what: Some("before_attach".into()),
                    };
                    (unseen > 0).then(|| state.add(key, unseen, 0));
                }
            }
            let parts = crate::Decomposition::all_of(replay, context);
            let parts = parts.iter().filter(|one| context.options.filter.has_device(one.whose.space, one.whose.device));
            parts.flat_map(|one| &one.pool.0).for_each(|(owner, bytes)| state.owners.add(owner, *bytes));
        }
        (state, crate::seconds(context.started, end))
    }

    fn against(mut self, after: Self) -> Diff {
        let mut sides: BTreeMap<Key, [[u64; 2]; 2]> =
            std::mem::take(&mut self.sites).into_iter().map(|(key, held)| (key, [held, [0; 2]])).collect();
        after.sites.into_iter().for_each(|(key, held)| sides.entry(key).or_default()[1] = held);
        let changes =
            sides.into_iter().filter(|(_, [before, after])| before != after).map(|(key, [before, after])| LineChange {
                location: key.location,
                what: key.what,
                layer: key.layer.name(),
                space: key.space.name(),
                bytes_before: before[0],
                bytes_after: after[0],
                bytes_change: change(before[0], after[0]),
                blocks_change: change(before[1], after[1]),
            });
        let mut changes: Vec<LineChange> = changes.collect();
        changes.sort_by_key(|line| Reverse(line.bytes_change.abs()));
        Diff {
            lost_events: self.lost_events.saturating_add(after.lost_events),
            bytes_change: changes.iter().fold(0, |total, line| total.saturating_add(line.bytes_change)),
            changes,
            owners_before: self.owners,
            owners_after: after.owners,
            has_blocks_without_lines: self.has_blocks_without_lines || after.has_blocks_without_lines,
        }
    }
}

/// Compares what is live at the ends of two traces.
pub fn diff_traces(paths: [&Path; 2], options: &Options, on_progress: OnProgress<'_>) -> Result<Diff, ReadError> {
    let [before, after] = paths.map(|path| {
        let mut analyzer = Analyzer::new(options.clone());
        feed(path, &mut analyzer, on_progress).map(|()| State::of(analyzer).0)
    });
    Ok(before?.against(after?))
}

/// Compares what is live at two moments of one trace.
pub fn diff_moments(
    path: &Path,
    moments: [Moment; 2],
    options: &Options,
    on_progress: OnProgress<'_>,
) -> Result<Diff, ReadError> {
    // Which sign of steps is the best is known only at the end.
    let mut whole = Analyzer::new(options.clone());
    if moments.iter().any(|moment| matches!(moment, Moment::Step(_))) {
        feed(path, &mut whole, on_progress)?;
    }
    let (_, replays, _) = whole.settle();
    let [before, after] = moments.map(|moment| {
        let mut analyzer = Analyzer::new(options.clone());
        match moment {
            Moment::Time(time) => analyzer.options.filter.to = Some(time),
            Moment::Step(step) => {
                let steps = replays.iter().filter_map(|(id, replay)| Some((*id, replay.steps.best()?)));
                let most = steps.clone().map(|(_, steps)| steps.boundaries.count).max().unwrap_or(0);
                if !(1..=most).contains(&step) {
                    return Err(ReadError::NoSuchStep(step, most));
                }
                // A process that has no such step is taken as it ends, and so is the same on both sides.
                steps.for_each(|(id, steps)| analyzer.replays.entry(id).or_default().stop_at = steps.clock_of(step));
            }
        }
        feed(path, &mut analyzer, on_progress)?;
        match (State::of(analyzer), moment) {
            // Durations are shown to a tenth of a second.
            ((_, end), Moment::Time(time)) if time.as_secs_f64() > end + 0.1 => {
                Err(ReadError::NoSuchTime(time.as_secs_f64(), end))
            }
            ((state, _), _) => Ok(state),
        }
    });
    Ok(before?.against(after?))
}

fn signed(bytes: i64) -> String {
    format!("{}{}", if bytes < 0 { '-' } else { '+' }, Bytes(bytes.unsigned_abs()))
}

impl Display for Diff {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.changes.is_empty() {
            writeln!(f, "No line's live memory changed.")?;
        } else {
            writeln!(f, "Live memory changed by {}.\n", signed(self.bytes_change))?;
            writeln!(f, "  {:>11} {:>10} {:>10} {:>8}  where", "change", "before", "after", "blocks")?;
        }
        for line in self.changes.iter().take(SHOWN_CHANGES) {
            let (before, after) = (Bytes(line.bytes_before), Bytes(line.bytes_after));
            write!(f, "  {:>11} {before:>10} {after:>10} {:>+8}  ", signed(line.bytes_change), line.blocks_change)?;
            match &line.what {
                Some(what) => write!(f, "{}", Printable(what))?,
                None => write!(f, "{}", line.location)?,
            }
            let place = [("host", " [pinned host]"), ("driver", " [outside the pool]")].into_iter();
            writeln!(
                f,
                "{}",
                place
                    .into_iter()
                    .find(|(name, _)| [line.space, line.layer].contains(name))
                    .map_or("", |(_, text)| text)
            )?;
        }
        if self.changes.len() > SHOWN_CHANGES {
            writeln!(f, "  ({} more in --format json)", self.changes.len() - SHOWN_CHANGES)?;
        }
        writeln!(f, "\nPool before: {}\nPool after:  {}", self.owners_before, self.owners_after)?;
        if self.has_blocks_without_lines {
            writeln!(f, "Note: blocks that are older than their recording have no line, and go by holder or owner.")?;
        }
        if self.lost_events > 0 {
            writeln!(
                f,
                "Note: {} events were lost, so some blocks may be missing or already freed.",
                self.lost_events
            )?;
        }
        Ok(())
    }
}
