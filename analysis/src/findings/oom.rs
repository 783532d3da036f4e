//! Why a request failed, and what was live then.

use std::fmt::{self, Display, Formatter};

use memscope_ledger::{Event, Layer, Named as _, Space};
use serde::Serialize;

use super::{
    Holdings, When, Whose,
    fragmentation::{largest_free_run, reclaimable_bytes},
    write_stack,
};
use crate::{
    Bytes, Location,
    replay::{Context, Place, Replay},
    sum,
};

/// A pool asks the driver for up to this much more than it was asked for.
const ROUNDING: u64 = 20 << 20;

/// Every pool wastes some memory and every device has some overhead. They are to blame beyond these parts of the whole.
const USUAL_CACHED_PART: u64 = 20;
const USUAL_OUTSIDE_PART: u64 = 7;

/// Why there was no memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// What is in use and the request together are more than there is.
    Exhaustion,
    /// There was enough, in pieces that were too small.
    Fragmentation,
    /// Something other than the pool had taken what was needed.
    OutsidePool,
    /// The device had room, and the pool was not allowed it.
    FractionCap,
    /// A direct request failed while the pool held enough unused.
    PoolCache,
    /// The host would pin no more.
    HostExhaustion,
    /// It was the first that the pool did after the attach, and there was no census.
    Unknown,
}

impl Cause {
    fn explain(self) -> [&'static str; 2] {
        match self {
            Self::Exhaustion => [
                "the device was really full",
                "Need less: fix any leak, and try a smaller batch, activation checkpointing or sharding. \
                 empty_cache() will not help.",
            ],
            Self::Fragmentation => [
                "fragmentation",
                "Set PYTORCH_NPU_ALLOC_CONF=expandable_segments:True, or free the small blocks that pin segments. \
                 empty_cache() will not help: no segment is empty.",
            ],
            Self::OutsidePool => [
                "memory outside the pool",
                "Shrink what lies outside, such as HCCL's buffers (HCCL_BUFFSIZE) or direct aclrtMalloc calls, and look \
                 for other processes on the card with `npu-smi info`.",
            ],
            Self::FractionCap => [
                "a set_per_process_memory_fraction cap",
                "The device had room: raise or remove torch.npu.set_per_process_memory_fraction().",
            ],
            Self::PoolCache => [
                "the pool was caching what was needed",
                "Call torch.npu.empty_cache() before this line, or allocate this memory before the pool grows.",
            ],
            Self::Unknown => {
                ["unknown", "What the pool held is not in the trace: attach earlier, and without --no-census."]
            }
            Self::HostExhaustion => ["the host would pin no more", "Pin less, or give the job more host memory."],
        }
    }
}

/// A failure that reached the application.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Oom {
    /// Where memory was wanted.
    #[serde(flatten)]
    pub whose: Whose,
    /// The line that asked.
    #[serde(flatten)]
    pub location: Location,
    /// When.
    #[serde(flatten)]
    pub when: When,
    /// `pool` or `driver`.
    pub layer: &'static str,
    /// Bytes, after a pool's rounding.
    pub requested: u64,
    /// Why.
    pub cause: Cause,
    /// What to do.
    pub advice: &'static str,
    /// In the pool's blocks, if known.
    pub allocated_bytes: Option<u64>,
    /// Held by the pool, and free.
    pub cached_bytes: Option<u64>,
    /// The largest piece of that.
    pub largest_free_bytes: Option<u64>,
    /// This process's driver memory outside the pool.
    pub outside_pool_bytes: u64,
    /// Taken on the device by other processes, the system, or this one before the attach.
    pub unseen_bytes: Option<u64>,
    /// Free on the device.
    pub device_free_bytes: Option<u64>,
    /// What the pool had in use.
    #[serde(flatten)]
    pub pool: Holdings,
    /// What was outside it.
    pub outside_pool: Holdings,
    /// Innermost first.
    pub stack: Vec<Location>,
}

impl Oom {
    pub(crate) fn of(
        replay: &Replay,
        event: &Event,
        place: Place,
        [has_driver_failed, is_detailed]: [bool; 2],
        context: Context<'_>,
    ) -> Self {
        let (layer, stack) = (event.layer.unwrap_or_default(), context.stacks.index_of(event.stack_id));
        let device = replay.devices.get(&place);
        let usage = device.map(|device| device.usage()).unwrap_or_default();
        let (requested, free) = (event.requested.or(event.size).unwrap_or(0), event.device_free.unwrap_or(0));
        let capacity = context.options.device_memory.or(device.and_then(|device| device.capacity));
        let unseen =
            capacity.zip(event.device_free).map(|(all, free)| all.saturating_sub(free).saturating_sub(usage.total()));
        let outside = usage.outside.saturating_add(unseen.unwrap_or(0));
        let whole = sum([usage.reserved(), outside, free]);

        let is_fragmented = sum([usage.cached, free]) >= requested && usage.cached >= whole / USUAL_CACHED_PART;
        let is_crowded = sum([outside, usage.cached, free]) >= requested && outside >= whole / USUAL_OUTSIDE_PART;
        let is_pool_known = !replay.is_attached_late || device.is_some_and(|device| !device.pools.is_empty());
        let needed = requested.saturating_add(if replay.has_driver_layer { 0 } else { ROUNDING });
        let cause = match layer {
            _ if place.0 == Space::Host => Cause::HostExhaustion,
            Layer::Driver if reclaimable_bytes(replay, place, context) >= requested => Cause::PoolCache,
            Layer::Driver if usage.cached >= requested => Cause::Fragmentation,
            Layer::Driver => Cause::Exhaustion,
            Layer::Pool if free >= needed && !has_driver_failed => Cause::FractionCap,
            Layer::Pool if !is_pool_known => Cause::Unknown,
            Layer::Pool if is_crowded && !(is_fragmented && usage.cached >= outside) => Cause::OutsidePool,
            Layer::Pool if is_fragmented => Cause::Fragmentation,
            Layer::Pool => Cause::Exhaustion,
        };
        let holdings =
            |layer| if is_detailed { Holdings::now(replay, place, layer, context) } else { Holdings::default() };
        Self {
            whose: Whose::of(replay, place),
            location: context.stacks.location(context.stacks[stack].location),
            when: When::of(replay, event.ts_ns, replay.clock, stack, context),
            layer: layer.name(),
            requested,
            cause,
            advice: cause.explain()[1],
            allocated_bytes: is_pool_known.then_some(usage.allocated),
            cached_bytes: is_pool_known.then_some(usage.cached),
            largest_free_bytes: (is_detailed && layer == Layer::Pool)
                .then(|| largest_free_run(replay, place))
                .flatten(),
            outside_pool_bytes: usage.outside,
            unseen_bytes: unseen,
            device_free_bytes: event.device_free,
            pool: holdings(Layer::Pool),
            outside_pool: holdings(Layer::Driver),
            stack: if is_detailed { context.stacks.frames(stack) } else { Vec::new() },
        }
    }

    pub(crate) fn headline(&self) -> String {
        let (requested, cause) = (Bytes(self.requested), self.cause.explain()[0]);
        format!("Out of memory: {} asked for {requested} ({}). Cause: {cause}.", self.location, self.whose)
    }
}

impl Display for Oom {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.headline())?;
        write_stack(f, &self.stack, &self.location)?;
        writeln!(f, "    {}", self.advice)?;
        write!(f, "    It was {}", self.when)?;
        if let Some((allocated, cached)) =
            self.allocated_bytes.zip(self.cached_bytes).filter(|totals| *totals != (0, 0))
        {
            write!(f, "; the pool had {} in use and {} cached", Bytes(allocated), Bytes(cached))?;
        }
        self.largest_free_bytes
            .iter()
            .filter(|bytes| **bytes > 0)
            .try_for_each(|bytes| write!(f, ", at most {} in one piece", Bytes(*bytes)))?;
        self.device_free_bytes.iter().try_for_each(|bytes| write!(f, "; the device had {} free", Bytes(*bytes)))?;
        writeln!(f, ".")?;
        self.pool.write(f, "In the pool")?;
        self.outside_pool.write(f, "Outside the pool")?;
        let mut unseen = self.unseen_bytes.iter().filter(|bytes| **bytes > 0);
        unseen.try_for_each(|bytes| {
            writeln!(f, "    Other processes, the system, or older than the attach: {}", Bytes(*bytes))
        })
    }
}
