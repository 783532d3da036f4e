//! The allocator's containers. Their places change with every version, so each is recognised by its shape.

use std::ops::Range;

use memscope_symbols::{Architecture, Memory};

use super::{CensusError, blocks::Block};

/// How far into each object its containers may be.
const ALLOCATOR_WORDS: usize = 24;
const DEVICE_ALLOCATOR_BYTES: u64 = 2560;
const PRIVATE_POOL_WORDS: usize = 48;

/// Enough that some are still blocks when they are read.
const SAMPLED_ITEMS: usize = 64;

const MAX_DEVICES: u64 = 128;
const MAX_PRIVATE_POOLS: u64 = 1 << 14;
pub(super) const MAX_BLOCKS: usize = 1 << 21;

/// A `ska::flat_hash_map` or set.
struct HashTable {
    entries: u64,
    /// With those past the end, into which the last ones overflow.
    slots: u64,
}

impl HashTable {
    /// It has a power of two of slots, the shift that brings a hash into them, and a load factor of a half.
    fn recognise(words: &[u64; 4]) -> Option<Self> {
        let [entries, last_slot, settings, length] = *words;
        let [shift, overflow, ..] = settings.to_le_bytes();
        let is_table = settings >> 32 == u64::from(0.5f32.to_bits())
            && last_slot.checked_add(1)?.is_power_of_two()
            && u32::from(shift) == last_slot.max(1).leading_zeros();
        is_table.then(|| Self { entries, slots: if length == 0 { 0 } else { last_slot + u64::from(overflow) } })
    }

    fn all_in(words: &[u64]) -> impl Iterator<Item = Self> {
        words.array_windows().filter_map(Self::recognise)
    }

    /// The last word of each entry, if an entry has `width` words. Its first byte is negative if it is empty.
    fn pointers(&self, memory: &mut Memory<'_>, width: usize) -> Vec<u64> {
        let words = memory.words_up_to(self.entries, self.slots as usize * width);
        words.chunks_exact(width).filter(|entry| entry[0] as i8 >= 0).map(|entry| entry[width - 1]).collect()
    }
}

/// Adds what is in each `std::set` of pointers among `words`, which were read at `address`.
fn add_tree_items(memory: &mut Memory<'_>, address: u64, words: &[u64], items: &mut Vec<u64>) {
    for (&[colour, root, first, last, length], header) in words.array_windows().zip((address..).step_by(8)) {
        let has_shape = colour as u32 == 0 && first != 0 && last != 0 && (1..=MAX_BLOCKS as u64).contains(&length);
        if !has_shape || memory.word(root, 8) != Some(header) {
            continue;
        }
        // A tree that is being rebalanced may lead round in a circle.
        let mut waiting = vec![root];
        for _ in 0..(length as usize * 2 + 64).min(MAX_BLOCKS.saturating_sub(items.len())) {
            let Some(node) = waiting.pop() else { break };
            if let Some([_, _, left, right, item]) = memory.fields(node) {
                waiting.extend([left, right].into_iter().filter(|&child| child != 0));
                items.push(item);
            }
        }
    }
}

/// The first `std::vector` in the allocator whose items have hash tables.
pub(super) fn device_allocators(memory: &mut Memory<'_>, allocator: u64) -> Option<Vec<u64>> {
    let allocator = memory.word(allocator, 0)?;
    memory.words_up_to(allocator, ALLOCATOR_WORDS).array_windows().find_map(|&[start, end, capacity]| {
        let count = end.checked_sub(start).filter(|bytes| bytes.is_multiple_of(8) && end <= capacity)? / 8;
        let devices = memory.words(start, Some(count).filter(|count| (1..=MAX_DEVICES).contains(count))? as usize)?;
        let first = memory.words_up_to(devices[0], DEVICE_ALLOCATOR_BYTES as usize / 8);
        HashTable::all_in(&first).next().map(|_| devices)
    })
}

/// What `memory_stats()` would say.
#[derive(Clone, Copy, Debug)]
pub(super) struct Totals {
    pub allocated: u64,
    pub reserved: u64,
    /// All bytes that were ever reserved, and given back.
    pub reserved_history: (u64, u64),
}

/// A `DeviceCachingAllocator`.
pub(super) struct DeviceAllocator {
    pub device: u32,
    /// It ends somewhere in here.
    extent: Range<u64>,
    statistics_offset: u64,
}

impl DeviceAllocator {
    /// `next` is where the nearest other one starts.
    pub fn new(device: u32, address: u64, next: Option<u64>, architecture: Architecture) -> Self {
        let end = address.saturating_add(DEVICE_ALLOCATOR_BYTES).min(next.unwrap_or(u64::MAX));
        // They follow a `pthread_mutex_t`.
        let statistics_offset = match architecture {
            Architecture::X86_64 => 40,
            Architecture::Aarch64 => 48,
        };
        Self { device, extent: address..end, statistics_offset }
    }

    /// Whether a `BlockPool` is one of its own two, as opposed to a graph's or a `MemPool`'s.
    pub fn contains(&self, pool: u64) -> bool {
        self.extent.contains(&pool)
    }

    pub fn totals(&self, memory: &mut Memory<'_>) -> Result<Totals, CensusError> {
        // Each statistic is a current value, a peak, all increases and all decreases, for both pools and then each.
        const STATISTIC_WORDS: usize = 12;
        const ALLOCATED_BYTES: u64 = 4 * STATISTIC_WORDS as u64 * 8;
        let address = self.extent.start.saturating_add(self.statistics_offset + ALLOCATED_BYTES);
        let [allocated, .., reserved, _, taken, given_back] =
            memory.fields::<{ STATISTIC_WORDS + 4 }>(address).ok_or(CensusError::Unreadable)?;
        Ok(Totals { allocated, reserved, reserved_history: (taken, given_back) })
    }

    /// The addresses of the active blocks and the free ones. Some may be no block's.
    pub fn block_addresses(&self, memory: &mut Memory<'_>) -> Result<Vec<u64>, CensusError> {
        let Range { start, end } = self.extent;
        let words = memory.words_up_to(start, (end - start) as usize / 8);
        let tables: Vec<_> = HashTable::all_in(&words).collect();
        if tables.iter().any(|table| table.slots > MAX_BLOCKS as u64 * 4) {
            return Err(CensusError::TooLarge);
        }
        // The active set is the first table that holds blocks. From 2.13 the statistics have a table before it.
        let active = tables.iter().find_map(|table| {
            let items = table.pointers(memory, 2);
            items.iter().take(SAMPLED_ITEMS).any(|&at| Block::read(memory, at, self).is_some()).then_some(items)
        });
        let mut blocks = active.unwrap_or_default();
        add_tree_items(memory, start, &words, &mut blocks);
        // One of the others leads from a pair of numbers to each private pool.
        for table in tables.iter().filter(|table| table.slots <= MAX_PRIVATE_POOLS) {
            for pool in table.pointers(memory, 4) {
                let words = memory.words_up_to(pool, PRIVATE_POOL_WORDS);
                add_tree_items(memory, pool, &words, &mut blocks);
            }
        }
        Ok(blocks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_factor_alone_is_no_table() {
        let slots = |words| HashTable::recognise(&words).map(|table| table.slots);
        assert_eq!(slots([0x7000, 1023, 0x3f00_0000_0000_0a36, 300]), Some(1033));
        assert_eq!(slots([0x7000, 0, 0x3f00_0000_0000_033f, 0]), Some(0));
        assert_eq!(slots([0x7000, 0, 0x3f00_0000_0000_0301, 0]), None);
    }
}
