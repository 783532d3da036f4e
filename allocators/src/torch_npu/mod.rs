//! torch_npu's caching and workspace pools.
//!
//! Both pass every allocation and free to one hidden function, the profiler's reporter, whether or not profiling is
//! on. The probes sit on the calls of it, so none needs a return probe, and the allocator is free to throw.

pub mod census;
mod locate;

use std::sync::LazyLock;

pub use locate::{LocateError, Located, locate};
use memscope_common::{Capture, Operand, Site};
use memscope_ledger::{Event, Kind, Layer, Space, Text};

use crate::{DeviceId, Observation, probe::site_at_hit};

/// The library's usual name.
pub const LIBRARY: &str = "libtorch_npu.so";

/// `c10_npu::NPUCachingAllocator::MallocBlock`, which every version exports.
pub(crate) const ANCHOR: &str = "_ZN7c10_npu19NPUCachingAllocator11MallocBlockEmPvi";

/// `c10::DeviceType::PrivateUse1`, the first byte of every report.
pub(crate) const DEVICE_TYPE: u8 = 20;

/// No device has this much, so a larger size is no size.
const MAX_BLOCK_BYTES: u64 = 1 << 46;

/// One of the two pools, numbered as in a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// Tensors.
    Caching = 0,
    /// Operators' scratch space, with `TASK_QUEUE_ENABLE=2`.
    Workspace = 1,
}

impl Pool {
    fn api(self) -> Text {
        static NAMES: LazyLock<[Text; 2]> = LazyLock::new(|| ["torch_npu".into(), "torch_npu_workspace".into()]);
        NAMES[self as usize].clone()
    }
}

/// A call instruction in the allocator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolSite {
    /// It reports an allocation.
    Alloc(Pool),
    /// It reports a free.
    Free(Pool),
    /// It adds an out-of-memory entry to the allocator's history, just before the error is thrown.
    OutOfMemory,
}

impl PoolSite {
    pub(crate) fn site(self) -> Site {
        if self == Self::OutOfMemory {
            // The action, the device's free bytes, the rounded size, the device.
            let [action, free, size, device] = [1, 2, 3, 5].map(Operand::argument);
            return site_at_hit([action, free, size, device, Operand::UNUSED, Operand::UNUSED], true);
        }
        // `MemoryUsage`: four one-byte tags, the address, the size, and the allocated, reserved and active totals.
        site_at_hit([0, 8, 16, 24, 32, 40].map(|offset| Operand::field(0, offset)), matches!(self, Self::Alloc(_)))
    }

    pub(crate) fn observe(self, capture: &Capture) -> Observation {
        let observed = match self {
            _ if capture.unreadable != 0 => return Observation::Lost,
            Self::Alloc(pool) => report(capture, pool, Kind::Alloc),
            Self::Free(pool) => report(capture, pool, Kind::Free),
            Self::OutOfMemory => out_of_memory(capture),
        };
        observed.map_or(Observation::Implausible, |(event, device)| Observation::Event(event, DeviceId::User(device)))
    }
}

fn pool_event(pool: Pool, kind: Kind, size: u64) -> Event {
    let (layer, space) = (Some(Layer::Pool), Some(Space::Device));
    Event { layer, space, api: Some(pool.api()), size: Some(size), ..Event::new(kind) }
}

fn report(capture: &Capture, pool: Pool, kind: Kind) -> Option<(Event, u32)> {
    let [tags, address, size, allocated, reserved, active] = capture.values;
    let [device_type, device, third, fourth, ..] = tags.to_le_bytes();
    let is_free = kind == Kind::Free;
    let size = if is_free { size.wrapping_neg() } else { size };
    // Older wheels, up to 2.5.1, name no pool: they have the kind, and then whether the caller is external.
    let has_tags = (third, fourth) == (pool as u8, is_free.into()) || (third == is_free.into() && fourth <= 1);
    if device_type != DEVICE_TYPE || !has_tags || size > MAX_BLOCK_BYTES {
        return None;
    }
    // The totals are signed, and the older workspace pool leaves the last two at 0.
    let total = |bytes: u64| (bytes <= MAX_BLOCK_BYTES).then_some(bytes);
    let event = Event {
        address: Some(address),
        pool_allocated: total(allocated),
        pool_reserved: total(reserved).filter(|_| reserved >= allocated),
        pool_active: total(active).filter(|_| active >= allocated),
        ..pool_event(pool, kind, size)
    };
    Some((event, device.into()))
}

fn out_of_memory(capture: &Capture) -> Option<(Event, u32)> {
    let [action, free, size, device, ..] = capture.values;
    let event = Event { device_free: Some(free), ..pool_event(Pool::Caching, Kind::AllocFailed, size) };
    (u64::from(action as u32) == locate::OUT_OF_MEMORY_ACTION).then_some((event, (device as u8).into()))
}
