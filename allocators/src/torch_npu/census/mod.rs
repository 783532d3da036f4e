//! The blocks and segments that the caching pool holds, read from a process that is not paused.
//!
//! A [`Reading`] of a busy job is a blur: it has every block that stayed live while it was taken, and some of those
//! that did not. [`Reading::reconcile`] settles those from the events that the probes saw meanwhile.

mod blocks;
mod containers;
mod reconcile;
mod segments;

use std::time::Instant;

use memscope_symbols::{Architecture, Memory, ReadAt};

use self::{
    containers::Totals,
    segments::{Outline, Segment},
};
pub use reconcile::Seen;

/// `c10_npu::NPUCachingAllocator::allocator`, which points to the allocator in use.
pub const ALLOCATOR: &str = "_ZN7c10_npu19NPUCachingAllocator9allocatorE";

/// Each pass may miss the end of a segment whose blocks are changing, but seldom the same one.
const PASSES: usize = 6;

/// Why a census cannot be trusted. On a busy job, another try may succeed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CensusError {
    /// A pointer led nowhere.
    #[error("the allocator's tables could not be read")]
    Unreadable,
    /// Time or room ran out.
    #[error("it has too many blocks to read in time")]
    TooLarge,
    /// The segments do not add up.
    #[error("the segments found on device {device} do not make up the {expected} bytes that the allocator reserves")]
    Segments {
        /// As the process numbers it.
        device: u32,
        /// The allocator's total.
        expected: u64,
    },
    /// The blocks do not add up.
    #[error("the blocks found on device {device} come to {found} bytes, and the allocator counts {expected}")]
    Blocks {
        /// As the process numbers it.
        device: u32,
        /// Their sum.
        found: u64,
        /// The allocator's total.
        expected: u64,
    },
}

/// A block that was seen allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Allocated {
    address: u64,
    size: u64,
    requested: Option<u64>,
}

/// What one device's pool was seen to hold.
#[derive(Debug)]
struct DeviceReading {
    /// As the process numbers it.
    device: u32,
    totals: Totals,
    blocks: Vec<Allocated>,
    /// These do add up to the reserved total.
    segments: Vec<Segment>,
}

/// What the pools of a process were seen to hold.
#[derive(Debug)]
pub struct Reading(Vec<DeviceReading>);

/// The addresses of the allocators of a process's devices. There are none until it first uses one. `allocator` is the
/// address of [`ALLOCATOR`].
pub fn device_allocators(memory: &dyn ReadAt, allocator: u64, deadline: Instant) -> Vec<u64> {
    containers::device_allocators(&mut Memory::direct(memory, deadline), allocator).unwrap_or_default()
}

impl Reading {
    /// Reads the pools of these [`device_allocators`].
    pub fn take(
        memory: &dyn ReadAt,
        architecture: Architecture,
        allocators: &[u64],
        deadline: Instant,
    ) -> Result<Self, CensusError> {
        let mut memory = Memory::direct(memory, deadline);
        let read = |(device, &address)| {
            let next = allocators.iter().copied().filter(|&other| other > address).min();
            let allocator = containers::DeviceAllocator::new(device, address, next, architecture);
            read_device(&mut memory, &allocator)
        };
        let devices = (0..).zip(allocators).map(read).collect::<Result<_, _>>();
        if memory.is_late() { Err(CensusError::TooLarge) } else { devices.map(Self) }
    }
}

fn read_device(memory: &mut Memory<'_>, allocator: &containers::DeviceAllocator) -> Result<DeviceReading, CensusError> {
    let (device, before) = (allocator.device, allocator.totals(memory)?);
    let mut outline = Outline::default();
    for _ in 0..PASSES {
        let blocks = blocks::read_all(memory, allocator)?;
        blocks.iter().for_each(|block| outline.add(memory, block));
        let totals = allocator.totals(memory)?;
        // What earlier passes saw may have been given back since.
        if totals.reserved_history != before.reserved_history {
            break;
        }
        if let Some(segments) = outline.segments(totals.reserved) {
            let blocks = blocks.iter().filter_map(blocks::Block::allocated).collect();
            return Ok(DeviceReading { device, totals, blocks, segments });
        }
    }
    Err(CensusError::Segments { device, expected: before.reserved })
}
