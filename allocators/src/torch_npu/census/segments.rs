//! Segments, from the blocks in them. The allocator keeps no list of its segments, and on a busy job no chain of
//! blocks can be followed from end to end; but where a segment starts and ends stays true whichever block says so.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use memscope_symbols::Memory;

use super::blocks::Block;

/// Pages are 2 MiB for small blocks, and from 20 MiB to 1 GiB for large ones.
const SMALLEST_PAGE: u64 = 2 << 20;
const LARGEST_PAGE: u64 = 1 << 30;
/// A terabyte of the smallest.
const MAX_PAGES: usize = 1 << 19;

/// One allocation from the driver: an ordinary segment, or a page of an expandable one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    pub address: u64,
    pub size: u64,
    pub is_expandable: bool,
    pub is_private: bool,
}

/// An `ExpandableSegment`.
#[derive(Clone, Copy)]
struct Reservation {
    start: u64,
    page_bytes: u64,
}

impl Reservation {
    /// It has its address, its number of pages and their size in a row.
    fn of(memory: &mut Memory<'_>, block: &Block) -> Option<Self> {
        memory.fields::<8>(block.expandable)?.array_windows().find_map(|&[start, pages, page_bytes]| {
            let is_page = (SMALLEST_PAGE..=LARGEST_PAGE).contains(&page_bytes) && page_bytes.is_multiple_of(1 << 20);
            let has_block = block.address.checked_sub(start)? < pages.checked_mul(page_bytes)?;
            (is_page && has_block).then_some(Self { start, page_bytes })
        })
    }
}

/// What the blocks seen so far say.
#[derive(Default)]
pub(super) struct Outline {
    /// With whether the segment is private.
    starts: BTreeMap<u64, bool>,
    ends: BTreeSet<u64>,
    pages: BTreeMap<u64, Segment>,
    reservations: HashMap<u64, Reservation>,
    /// Pages that were added or looked at, to bound the work.
    steps: usize,
}

impl Outline {
    pub fn add(&mut self, memory: &mut Memory<'_>, block: &Block) {
        if block.expandable == 0 {
            self.starts.extend((block.previous == 0).then_some((block.address, block.is_private)));
            self.ends.extend((block.next == 0).then_some(block.address + block.size));
        } else if block.is_mapped {
            self.add_pages(memory, block);
        }
    }

    fn add_pages(&mut self, memory: &mut Memory<'_>, block: &Block) -> Option<()> {
        let known = self.reservations.get(&block.expandable).copied();
        let reservation @ Reservation { start, page_bytes } = known.or_else(|| Reservation::of(memory, block))?;
        self.reservations.insert(block.expandable, reservation);
        let first = block.address - block.address.checked_sub(start)? % page_bytes;
        let pages = (first..block.address + block.size).step_by(page_bytes as usize);
        for (index, address) in pages.enumerate().take(MAX_PAGES.saturating_sub(self.steps)) {
            self.steps += usize::from(index > 0);
            let page = Segment { address, size: page_bytes, is_expandable: true, is_private: block.is_private };
            self.pages.insert(address, page);
        }
        Some(())
    }

    /// `None` unless starts and ends take turns, and the segments come to `reserved` bytes.
    pub fn segments(&self, reserved: u64) -> Option<Vec<Segment>> {
        let mut segments: Vec<Segment> = self.pages.values().copied().collect();
        let mut last_end = 0;
        for ((&address, &is_private), &end) in self.starts.iter().zip(&self.ends) {
            let size = end.checked_sub(address).filter(|&size| size > 0 && address >= last_end)?;
            segments.push(Segment { address, size, is_expandable: false, is_private });
            last_end = end;
        }
        let total = segments.iter().try_fold(0u64, |total, segment| total.checked_add(segment.size))?;
        (self.starts.len() == self.ends.len() && total == reserved).then_some(segments)
    }
}
