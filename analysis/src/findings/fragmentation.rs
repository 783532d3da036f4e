//! What a pool holds and does not use, and what stops it from giving that back.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fmt::{self, Display, Formatter},
};

use memscope_ledger::{Layer, Text};
use serde::Serialize;

use super::Whose;
use crate::{
    Bytes, Location, Printable,
    format::Counted,
    replay::{
        Context, Live, Place, Replay,
        segments::{Segment, extent},
    },
    seconds, sum,
};

/// A pool's totals at one time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Sample {
    /// Since the recording began.
    pub time_s: f64,
    /// In its blocks.
    pub allocated_bytes: u64,
    /// Held from the driver.
    pub reserved_bytes: u64,
}

/// One process's pool on one device, at the end of the trace.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fragmentation {
    /// Which.
    #[serde(flatten)]
    pub whose: Whose,
    /// In its blocks.
    pub allocated_bytes: u64,
    /// Held from the driver.
    pub reserved_bytes: u64,
    /// What `empty_cache()` would give back, of the segments that the trace knows.
    pub reclaimable_bytes: u64,
    /// The reserved bytes in segments that it does not know.
    pub unknown_bytes: u64,
    /// The largest free piece of the known segments.
    pub largest_free_bytes: Option<u64>,
    /// Evenly spread over its allocations, and then the end.
    pub timeline: Vec<Sample>,
}

/// A segment that is less than half full, and so cannot be given back.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PinnedSegment {
    /// Whose.
    #[serde(flatten)]
    pub whose: Whose,
    /// Where it starts.
    pub address: u64,
    /// Its bytes.
    pub size: u64,
    /// Those in live blocks.
    pub live_bytes: u64,
    /// How many blocks those are.
    pub blocks: u64,
    /// Where the oldest of them that has a line was made.
    #[serde(flatten)]
    pub location: Location,
    /// That block's holder or tensor's name, if one was found.
    pub what: Option<Text>,
}

fn segments(replay: &Replay, place: Place) -> impl Iterator<Item = (u64, &Segment)> {
    let all = replay.segments.all.iter().map(|(address, segment)| (*address, segment));
    all.filter(move |(_, segment)| segment.place == place && segment.is_pools && !segment.is_asleep)
}

fn pool_blocks(replay: &Replay, place: Place) -> impl Iterator<Item = &Live> {
    replay
        .live
        .values()
        .filter(move |block| (replay.key_of(block).layer, replay.key_of(block).place) == (Layer::Pool, place))
}

/// What `empty_cache()` would give back.
pub(super) fn reclaimable_bytes(replay: &Replay, place: Place, context: Context<'_>) -> u64 {
    let is_graphs = |segment: &Segment| {
        let owners = context.options.rules.owners(&context.stacks[segment.stack].rules, [None; 2], false);
        owners.is_some_and(|[owner, _]| &*owner == "graph_pool")
    };
    let empty = segments(replay, place).filter(|(_, one)| one.live_bytes == 0 && !one.is_private && !is_graphs(one));
    sum(empty.map(|(_, segment)| segment.size))
}

/// `None` if no segment is known.
pub(super) fn largest_free_run(replay: &Replay, place: Place) -> Option<u64> {
    let mut runs: Vec<(std::ops::Range<u64>, bool)> = Vec::new();
    for (address, segment) in segments(replay, place) {
        let range = extent(address, segment.size);
        match runs.last_mut() {
            Some((run, true))
                if segment.is_page && run.end == address && !replay.segments.reservations.contains_key(&address) =>
            {
                run.end = range.end
            }
            _ => runs.push((range, segment.is_page)),
        }
    }
    let mut blocks: Vec<_> = pool_blocks(replay, place).map(|block| extent(block.address, block.size)).collect();
    blocks.sort_unstable_by_key(|block| block.start);
    let largest_in = |(run, _): (std::ops::Range<u64>, bool)| {
        let first = blocks.partition_point(|block| block.end <= run.start);
        let (mut free_from, mut largest) = (run.start, 0);
        for block in blocks[first..].iter().take_while(|block| block.start < run.end) {
            (largest, free_from) = (block.start.saturating_sub(free_from).max(largest), block.end);
        }
        run.end.saturating_sub(free_from).max(largest)
    };
    runs.into_iter().map(largest_in).max()
}

impl Fragmentation {
    pub(crate) fn all_of(replay: &Replay, context: Context<'_>) -> Vec<Self> {
        let pools = replay.devices.iter().filter(|(_, device)| !device.pools.is_empty());
        let all = pools.map(|(&place, device)| {
            let usage = device.usage();
            let samples = device.history.items.iter().copied().chain([(replay.now, usage)]);
            let timeline = samples.map(|(ts_ns, usage)| Sample {
                time_s: seconds(context.started, ts_ns),
                allocated_bytes: usage.allocated,
                reserved_bytes: usage.reserved(),
            });
            Self {
                whose: Whose::of(replay, place),
                allocated_bytes: usage.allocated,
                reserved_bytes: usage.reserved(),
                reclaimable_bytes: reclaimable_bytes(replay, place, context),
                unknown_bytes: usage.reserved().saturating_sub(sum(segments(replay, place).map(|(_, one)| one.size))),
                largest_free_bytes: largest_free_run(replay, place),
                timeline: timeline.collect(),
            }
        });
        all.collect()
    }

    /// If the pool holds much that it does not use.
    pub(crate) fn headline(&self) -> Option<String> {
        const WORTH_SAYING: u64 = 64 << 20;
        let cached = self.reserved_bytes - self.allocated_bytes;
        (cached >= WORTH_SAYING.max(self.reserved_bytes / 4)).then(|| {
            let (cached, reserved, whose) = (Bytes(cached), Bytes(self.reserved_bytes), self.whose);
            format!("Cached, not leaked: {cached} of the pool's {reserved} is free; {} ({whose}).", self.reclaim())
        })
    }

    fn reclaim(&self) -> String {
        let bound = if self.unknown_bytes > 0 { "at least " } else { "" };
        format!("empty_cache() would return {bound}{}", Bytes(self.reclaimable_bytes))
    }

    /// One bar for each stretch of the timeline, on the scale of the most that was reserved.
    fn chart(&self, bytes: fn(&Sample) -> u64) -> String {
        const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
        let top = self.timeline.iter().map(|sample| sample.reserved_bytes).max().unwrap_or(0).max(1) as f64;
        let stretches = self.timeline.chunks(self.timeline.len().div_ceil(44).max(1));
        let bar = |stretch: &[Sample]| {
            BARS[((stretch.iter().map(bytes).max().unwrap_or(0) as f64 / top * 7.0).round() as usize).min(7)]
        };
        stretches.map(bar).collect()
    }
}

impl Display for Fragmentation {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "  {}: {}", self.whose, self.reclaim())?;
        self.largest_free_bytes
            .iter()
            .try_for_each(|bytes| write!(f, "; the largest free piece is {}", Bytes(*bytes)))?;
        writeln!(
            f,
            "\n    reserved  {:>10}  {}",
            Bytes(self.reserved_bytes),
            self.chart(|sample| sample.reserved_bytes)
        )?;
        writeln!(
            f,
            "    allocated {:>10}  {}",
            Bytes(self.allocated_bytes),
            self.chart(|sample| sample.allocated_bytes)
        )?;
        if self.unknown_bytes > 0 {
            writeln!(f, "    {} is in segments that the trace did not see made.", Bytes(self.unknown_bytes))?;
        }
        Ok(())
    }
}

impl PinnedSegment {
    pub(crate) fn all_of(replay: &Replay, context: Context<'_>) -> Vec<Self> {
        // The count of its blocks, and the id of the one to blame.
        let mut pinned = BTreeMap::<u64, (&Segment, u64, u64)>::new();
        let rank = |id: &u64| (replay.key_of(&replay.live[id]).stack == 0, *id);
        for (&id, block) in replay.live.iter().filter(|(_, block)| replay.key_of(block).layer == Layer::Pool) {
            for (&address, segment) in replay.segments.overlapping(extent(block.address, block.size)) {
                if segment.live_bytes < segment.size / 2 && !segment.is_asleep {
                    let (_, count, oldest) = pinned.entry(address).or_insert((segment, 0, id));
                    (*count, *oldest) = (*count + 1, std::cmp::min_by_key(*oldest, id, rank));
                }
            }
        }
        let describe = |(address, (segment, blocks, oldest)): (u64, (&Segment, u64, u64))| Self {
            whose: Whose::of(replay, segment.place),
            address,
            size: segment.size,
            live_bytes: segment.live_bytes,
            blocks,
            location: context.stacks.location(context.stacks[replay.key_of(&replay.live[&oldest]).stack].location),
            what: replay.holder_of(oldest).or_else(|| replay.tensors.get(&oldest)?.first()?.name.as_ref()).cloned(),
        };
        pinned.into_iter().map(describe).collect()
    }

    pub(crate) fn rank(&self) -> Reverse<u64> {
        Reverse(self.size - self.live_bytes)
    }
}

impl Display for PinnedSegment {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (size, live, blocks) = (Bytes(self.size), Bytes(self.live_bytes), Counted(self.blocks, "block"));
        write!(f, "    {size:>10} pinned by {live} in {blocks}: ")?;
        match &self.what {
            Some(what) if self.location == Location::default() => Printable(what).fmt(f)?,
            _ => self.location.fmt(f)?,
        }
        writeln!(f, " (pid {})", self.whose.pid)
    }
}
