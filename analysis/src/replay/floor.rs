//! The floor under a quantity: for each past moment, the least that it has been since. Memory that comes and goes
//! leaves no mark on it, so a leak is a floor that keeps rising.

/// Stairs are merged when there are this many.
const MAX_STAIRS: usize = 1024;
/// A floor's life is judged in this many equal windows.
const WINDOWS: u64 = 16;

/// The quantity has not been below `level` since then.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stair {
    pub level: u64,
    pub clock: u64,
    pub ts_ns: i64,
}

#[derive(Default)]
pub(crate) struct Floor {
    /// Rising, oldest first.
    stairs: Vec<Stair>,
    /// The longest that a stair stood and then fell. A younger one may yet do the same.
    longest_lived: u64,
    highest: u64,
    deepest_fall: u64,
}

/// A floor that is still rising, from the end of its warm-up to its latest proven stair.
pub(crate) struct Growth {
    pub from: Stair,
    pub to: Stair,
    pub began: Stair,
    /// How long it has been rising, in the unit that it was judged by.
    pub span: u64,
}

impl Floor {
    pub fn set(&mut self, now: Stair) {
        let mut since = now;
        while let Some(fallen) = self.stairs.pop_if(|top| top.level > now.level) {
            since = fallen;
        }
        self.longest_lived = self.longest_lived.max(now.clock.saturating_sub(since.clock));
        self.highest = self.highest.max(now.level);
        self.deepest_fall = self.deepest_fall.max(self.highest - now.level);
        if now.level > self.stairs.last().map_or(0, |top| top.level) {
            self.stairs.push(Stair { level: now.level, ..since });
        }
        if self.stairs.len() >= MAX_STAIRS {
            let width = now.clock.saturating_sub(self.stairs[0].clock) / (MAX_STAIRS as u64 / 4) + 1;
            let top = self.stairs.pop();
            self.stairs.dedup_by_key(|stair| stair.clock / width);
            self.stairs.extend(top);
        }
    }

    /// Whether memory of this age has been given back before.
    pub fn has_outlived(&self, age: u64) -> bool {
        age <= self.longest_lived && self.deepest_fall > 0
    }

    /// Judges it as of clock `end`. `unit` turns a clock into steps, or leaves it as it is.
    pub fn growth(&self, end: u64, unit: impl Fn(u64) -> u64) -> Option<Growth> {
        let proven_until = end.checked_sub(self.longest_lived)?;
        // The last step may be unfinished.
        let horizon = unit(proven_until).checked_sub(1)?;
        let mut points: Vec<(u64, Stair)> = Vec::new();
        for (at, stair) in self.stairs.iter().map(|stair| (unit(stair.clock), *stair)).filter(|(at, _)| *at <= horizon)
        {
            points.pop_if(|(last, _)| *last == at);
            points.push((at, stair));
        }
        let (&(first, began), &(last, to)) = (points.first()?, points.last()?);
        let span = horizon - first;
        let window = |at: u64| u128::from(at.saturating_sub(first)) * u128::from(WINDOWS) / (u128::from(span) + 1);
        let mut windows: Vec<u128> = points.iter().map(|(at, _)| window(*at)).collect();
        windows.dedup();
        let late_windows = windows.iter().filter(|&&window| window >= u128::from(WINDOWS / 2 - 1)).count();
        if windows.len() < 4 || late_windows < 2 {
            return None;
        }

        let stair_at = |at: u64| points.iter().rfind(|(when, _)| *when <= at).map_or(began, |(_, stair)| *stair);
        let (from, middle) = (stair_at(first + span / 4), stair_at(first + span / 2));
        let (rise, early_rise, late_rise) =
            (to.level - began.level, middle.level - from.level, to.level - middle.level);
        // A cache that is filling up slows down, and then stops.
        let late_points = points.iter().filter(|(at, _)| at.saturating_sub(first) >= span / 2).count();
        let is_even = late_rise >= rise / 3 && late_points * 3 >= points.len();
        let keeps_pace = late_rise >= early_rise / 2 && (late_windows >= 6 || is_even);
        let pauses = points[1..].windows(2).map(|pair| pair[1].0.saturating_sub(pair[0].0));
        let is_recent = horizon - last <= (pauses.max().unwrap_or(0).saturating_mul(3) / 2).max(span / 10);
        // The floor of a quantity that only wanders rises too, but by less than it has fallen.
        let is_no_swing = to.level - from.level > self.deepest_fall
            || proven_until.saturating_sub(began.clock) / 8 >= self.longest_lived;
        // The rate is taken from a rise, since the floor may have been level for long before it.
        let rising = points.iter().find(|(at, _)| *at >= first + span / 4).map_or(from, |(_, stair)| *stair);
        (keeps_pace && is_recent && is_no_swing).then_some(Growth { from: rising, to, began, span })
    }
}

impl Growth {
    pub fn bytes(&self) -> u64 {
        self.to.level - self.from.level
    }

    pub fn bytes_per_hour(&self) -> Option<u64> {
        let hours = crate::seconds(self.from.ts_ns, self.to.ts_ns) / 3600.0;
        (hours > 0.0).then(|| (self.bytes() as f64 / hours) as u64)
    }
}
