//! The driver memory that lies behind a process's addresses, and how much of each piece the pool's blocks fill.

use std::{collections::BTreeMap, ops::Range};

use super::Place;
use crate::adjust;

/// A driver block, or a mapping of a physical handle.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub place: Place,
    pub size: u64,
    /// The driver block or handle behind it. It has none while it is asleep.
    pub block: Option<u64>,
    /// Where its memory was first asked for.
    pub stack: u32,
    /// A pool has put a block in it.
    pub is_pools: bool,
    /// It is a page of a larger range, so a free run goes on into its neighbours.
    pub is_page: bool,
    /// It has a range to itself or belongs to a private pool, so `empty_cache()` leaves it.
    pub is_private: bool,
    pub is_asleep: bool,
    pub live_bytes: u64,
}

#[derive(Default)]
pub(crate) struct Segments {
    /// By address. None overlaps another.
    pub all: BTreeMap<u64, Segment>,
    /// Sizes of reserved ranges, by address.
    pub reservations: BTreeMap<u64, u64>,
}

pub(crate) fn extent(address: u64, size: u64) -> Range<u64> {
    address..address.saturating_add(size)
}

impl Segments {
    /// Those that overlap `range`, last first.
    pub fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = (&u64, &Segment)> {
        self.all.range(..range.end).rev().take_while(move |(start, one)| start.saturating_add(one.size) > range.start)
    }

    /// Counts a pool block in or out, and tells `changed` of each segment, with the bytes that lie in it.
    pub fn fill(&mut self, block: Range<u64>, is_added: bool, mut changed: impl FnMut(&mut Segment, u64)) {
        for (&start, segment) in self.all.range_mut(..block.end).rev() {
            let end = start.saturating_add(segment.size);
            if end <= block.start {
                break;
            }
            let bytes = end.min(block.end) - start.max(block.start);
            adjust(&mut segment.live_bytes, bytes, is_added);
            changed(segment, bytes);
        }
    }
}
