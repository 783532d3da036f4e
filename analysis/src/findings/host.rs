//! Growth of ordinary host memory, which no probe sees.

use std::fmt::{self, Display, Formatter};

use memscope_ledger::{Space, Totals};
use serde::Serialize;

use crate::{
    Bytes,
    format::Seconds,
    replay::{
        Replay,
        floor::{Floor, Stair},
        thinned::Thinned,
    },
    seconds, sum,
};

/// Less than this is an interpreter settling in.
const LEAST_BYTES: u64 = 32 << 20;
const LEAST_S: f64 = 1.0;
/// With no allocation to show that a process has finished starting, its imports must not be taken for growth.
const LEAST_IDLE_S: f64 = 20.0;

pub(crate) type HostSamples = Thinned<Totals, 512>;

/// A process whose resident memory keeps growing, and not because of what it pins.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HostGrowth {
    /// The process.
    pub pid: u32,
    /// Its resident bytes at the end.
    pub rss_bytes: u64,
    /// By how much they grew.
    pub growth_bytes: u64,
    /// How fast.
    pub bytes_per_hour: Option<u64>,
    /// What its cgroup used at the end.
    pub cgroup_bytes: Option<u64>,
    /// That cgroup's limit.
    pub cgroup_limit: Option<u64>,
    /// Until the cgroup reaches its limit at this rate. Its page cache can be reclaimed, so it may be longer.
    pub seconds_until_full: Option<f64>,
}

impl HostGrowth {
    pub(crate) fn of(samples: &HostSamples, replay: Option<&Replay>) -> Option<Self> {
        let active = replay.and_then(|replay| replay.active);
        let least = if active.is_some() { LEAST_S } else { LEAST_IDLE_S };
        let (first, last) = active.unwrap_or((i64::MIN, i64::MAX));
        let pinned_since = |ts_ns: i64| {
            let blocks = replay
                .into_iter()
                .flat_map(|replay| replay.live.values().map(move |block| (block, replay.key_of(block))));
            sum(blocks
                .filter(|(block, key)| key.place.0 == Space::Host && block.ts_ns >= ts_ns)
                .map(|(block, _)| block.size))
        };
        // A job that has stopped working, or is shutting down, is judged up to its last allocation.
        [i64::MAX, last].into_iter().find_map(|until| {
            let samples: Vec<&Totals> =
                samples.items.iter().filter(|row| (first..=until).contains(&row.ts_ns)).collect();
            let mut floor = Floor::default();
            for (clock, row) in (0..).zip(&samples) {
                floor.set(Stair { level: row.rss_bytes.unwrap_or(0), clock, ts_ns: row.ts_ns });
            }
            let (growth, latest) = (floor.growth(samples.len() as u64, |clock| clock)?, samples.last()?);
            let is_real = growth.bytes() >= LEAST_BYTES.max(pinned_since(growth.from.ts_ns).saturating_mul(2))
                && seconds(growth.began.ts_ns, growth.to.ts_ns) >= least;
            let bytes_per_hour = growth.bytes_per_hour();
            let room = latest.cgroup_limit.zip(latest.cgroup_bytes).map(|(limit, used)| limit.saturating_sub(used));
            is_real.then(|| Self {
                pid: latest.pid,
                rss_bytes: latest.rss_bytes.unwrap_or(0),
                growth_bytes: growth.to.level - growth.began.level,
                bytes_per_hour,
                cgroup_bytes: latest.cgroup_bytes,
                cgroup_limit: latest.cgroup_limit,
                seconds_until_full: room
                    .zip(bytes_per_hour)
                    .map(|(room, rate)| room as f64 / rate.max(1) as f64 * 3600.0),
            })
        })
    }
}

impl Display for HostGrowth {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (pid, growth, now) = (self.pid, Bytes(self.growth_bytes), Bytes(self.rss_bytes));
        write!(f, "Ordinary host memory grows: pid {pid} rose by {growth} to {now}")?;
        self.bytes_per_hour.iter().try_for_each(|rate| write!(f, ", {} an hour", Bytes(*rate)))?;
        self.seconds_until_full
            .iter()
            .try_for_each(|time| write!(f, ", and fills its cgroup in {}", Seconds(*time)))?;
        f.write_str(". It is not device memory; a heap profiler such as memray finds its line.")
    }
}
