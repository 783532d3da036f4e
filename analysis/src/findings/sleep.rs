//! What stays on the device while an inference engine sleeps.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use super::{Holdings, Whose};
use crate::{
    Bytes, Location,
    replay::{Context, Place, Replay},
    seconds, sum,
};

/// Less than this is not worth a verdict.
const LEAST_BYTES: u64 = 1 << 20;

/// What became of the memory that a sleep did not release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SleepVerdict {
    /// Next to nothing stayed.
    Released,
    /// What stayed, or the growth in it, is mostly the pool's cache.
    Cached,
    /// It is in use, and does not keep growing.
    InUse,
    /// It is in use, and has reached a new high in two sleeps running.
    Leaked,
}

/// One sleep, as things stood just before it ended.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SleepCycle {
    /// Whose.
    #[serde(flatten)]
    pub whose: Whose,
    /// Since the recording began.
    pub slept_s: f64,
    /// Likewise; `None` if it is still asleep.
    pub woke_s: Option<f64>,
    /// Unmapped under its tensors.
    pub released_bytes: u64,
    /// Still on the device: `cached_bytes` and `in_use_bytes`.
    pub survived_bytes: u64,
    /// Free in the pool.
    pub cached_bytes: u64,
    /// In live tensors, or outside the pool.
    pub in_use_bytes: u64,
    /// What was in use.
    #[serde(flatten)]
    pub holdings: Holdings,
    /// See [`SleepVerdict`].
    pub verdict: SleepVerdict,
    /// With `leaked`, the line that grew most.
    pub grew_at: Option<Location>,
}

impl SleepCycle {
    pub(crate) fn of(replay: &Replay, place: Place, since_ns: i64, context: Context<'_>) -> Self {
        let (whose, usage) =
            (Whose::of(replay, place), replay.devices.get(&place).map(|d| d.usage()).unwrap_or_default());
        let in_use = usage.allocated.saturating_add(usage.outside);
        let holdings = Holdings::of(replay, place, context, |cell| cell.bytes).making_up(in_use);
        let verdict = if usage.cached >= LEAST_BYTES.max(in_use / 2) {
            SleepVerdict::Cached
        } else if in_use < LEAST_BYTES {
            SleepVerdict::Released
        } else {
            SleepVerdict::InUse
        };
        let asleep = replay.segments.all.values().filter(|segment| segment.is_asleep && segment.place == place);
        Self {
            whose,
            slept_s: seconds(context.started, since_ns),
            woke_s: None,
            released_bytes: sum(asleep.map(|segment| segment.size)),
            survived_bytes: usage.total(),
            cached_bytes: usage.cached,
            in_use_bytes: in_use,
            holdings,
            verdict,
            grew_at: None,
        }
    }

    /// Every sleep, each judged beside those around it.
    pub(crate) fn all_of(replay: &Replay, context: Context<'_>) -> Vec<Self> {
        let mut cycles: Vec<Self> = replay.cycles.iter().cloned().chain(replay.current_cycle(context)).collect();
        let mut highest = None;
        let is_new_high = |cycle: &Self| {
            let before = highest.replace(cycle.in_use_bytes.max(highest.unwrap_or(0)));
            before.is_some_and(|before| cycle.in_use_bytes.saturating_sub(before) >= LEAST_BYTES)
        };
        let rises: Vec<bool> = cycles.iter().map(is_new_high).collect();
        for index in 1..cycles.len() {
            let Ok([before, cycle]) = cycles.get_disjoint_mut([index - 1, index]) else { continue };
            // One rise alone is something that was made late, and once.
            if rises[index] && (rises[index - 1] || rises.get(index + 1) == Some(&true)) {
                let lines = cycle.holdings.lines.iter().map(|share| &share.location);
                let grew_at = lines.max_by_key(|at| cycle.held_at(at).saturating_sub(before.held_at(at))).cloned();
                (cycle.verdict, cycle.grew_at) = (SleepVerdict::Leaked, grew_at);
            } else if cycle.cached_bytes.saturating_sub(before.cached_bytes) >= LEAST_BYTES {
                cycle.verdict = SleepVerdict::Cached;
            }
        }
        cycles
    }

    fn held_at(&self, location: &Location) -> u64 {
        sum(self.holdings.lines.iter().filter(|share| share.location == *location).map(|share| share.bytes))
    }

    fn conclusion(&self) -> String {
        match (self.verdict, &self.grew_at) {
            (SleepVerdict::Released, _) => "released".into(),
            (SleepVerdict::Cached, _) => {
                "cached, not leaked; empty_cache() after the sleep returns its empty segments".into()
            }
            (SleepVerdict::InUse, _) => "in use".into(),
            (SleepVerdict::Leaked, Some(line)) => format!("leaked, most at {line}"),
            (SleepVerdict::Leaked, None) => "leaked".into(),
        }
    }

    pub(crate) fn headline(&self) -> String {
        format!("Sleep: {} survived the last one ({}): {}.", Bytes(self.survived_bytes), self.whose, self.conclusion())
    }
}

impl Display for SleepCycle {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (released, cached) = (Bytes(self.released_bytes), Bytes(self.cached_bytes));
        writeln!(f, "  At {:.1} s it released {released} ({}): {}", self.slept_s, self.whose, self.conclusion())?;
        writeln!(f, "    Survived: cached {cached}; in use {}", self.holdings.owners)
    }
}
