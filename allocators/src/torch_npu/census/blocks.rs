//! The allocator's `Block`: a piece of a segment, linked to its neighbours. Every version has the same fields.

use foldhash::HashSet;
use memscope_symbols::Memory;

use super::{
    Allocated, CensusError,
    containers::{DeviceAllocator, MAX_BLOCKS},
};
use crate::torch_npu::MAX_BLOCK_BYTES;

/// The top of any address space.
const MAX_ADDRESS: u64 = 1 << 57;

pub(super) struct Block {
    pub address: u64,
    pub size: u64,
    requested: u64,
    is_allocated: bool,
    /// Otherwise it is the part of an expandable segment that has no memory behind it.
    pub is_mapped: bool,
    pub is_private: bool,
    pub previous: u64,
    pub next: u64,
    /// Its `ExpandableSegment`, or 0.
    pub expandable: u64,
}

impl Block {
    /// `None` if there is no block of this device at `at`, or no longer.
    pub fn read(memory: &mut Memory<'_>, at: u64, allocator: &DeviceAllocator) -> Option<Self> {
        let [device, _, _, _, _, _, size, requested, pool, address, flags, previous, next, _, expandable] =
            memory.fields(at)?;
        let [is_allocated @ 0..=1, is_mapped @ 0..=1, ..] = flags.to_le_bytes() else { return None };
        let is_plausible = device as u32 == allocator.device
            && (1..=MAX_BLOCK_BYTES).contains(&size)
            && (1..MAX_ADDRESS).contains(&address)
            && pool != 0;
        let (is_allocated, is_mapped, is_private) = (is_allocated == 1, is_mapped == 1, !allocator.contains(pool));
        is_plausible.then_some(Self {
            address,
            size,
            requested,
            is_allocated,
            is_mapped,
            is_private,
            previous,
            next,
            expandable,
        })
    }

    pub fn allocated(&self) -> Option<Allocated> {
        self.is_allocated.then_some(Allocated {
            address: self.address,
            size: self.size,
            requested: Some(self.requested),
        })
    }
}

/// One pass. A block that moves in its container while that is read is still found through its neighbours.
pub(super) fn read_all(memory: &mut Memory<'_>, allocator: &DeviceAllocator) -> Result<Vec<Block>, CensusError> {
    let mut waiting = allocator.block_addresses(memory)?;
    let (mut seen, mut blocks) = (HashSet::default(), Vec::new());
    while let Some(at) = waiting.pop() {
        if seen.len() > MAX_BLOCKS {
            return Err(CensusError::TooLarge);
        }
        if seen.insert(at)
            && let Some(block) = Block::read(memory, at, allocator)
        {
            waiting.extend([block.previous, block.next]);
            blocks.push(block);
        }
    }
    Ok(blocks)
}
