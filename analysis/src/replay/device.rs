//! One process's running totals on one device.

use memscope_ledger::{Layer, Text};

use super::thinned::Thinned;
use crate::sum;

#[derive(Default)]
pub(crate) struct Pool {
    pub api: Option<Text>,
    /// The pool's own figures, which include what it held before the attach.
    pub allocated: Option<u64>,
    pub reserved: Option<u64>,
    /// In blocks that the trace knows.
    pub traced: u64,
}

/// The moment at which a layer had the most in use.
#[derive(Clone, Copy, Default)]
pub(crate) struct HighWater {
    /// How many times it has been raised.
    pub number: u64,
    pub usage: Usage,
    pub ts_ns: i64,
    pub clock: u64,
    pub stack: u32,
}

/// The three add up to what the process takes from the device.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// In the pool's blocks, less those that are asleep.
    pub allocated: u64,
    /// Held by the pool, and free.
    pub cached: u64,
    /// Driver memory that is no pool's.
    pub outside: u64,
}

impl Usage {
    pub fn reserved(&self) -> u64 {
        self.allocated.saturating_add(self.cached)
    }

    pub fn total(&self) -> u64 {
        self.reserved().saturating_add(self.outside)
    }

    pub fn of(&self, layer: Layer) -> u64 {
        if layer == Layer::Pool { self.allocated } else { self.outside }
    }
}

#[derive(Default)]
pub(crate) struct Device {
    pub pools: Vec<Pool>,
    pub outside: u64,
    /// Segments given back since the pools last stated their totals.
    pub released: u64,
    /// The sizes of the pool's segments that are asleep, and of the blocks in them.
    pub asleep_reserved: u64,
    pub asleep_allocated: u64,
    pub capacity: Option<u64>,
    /// What was last known to be taken on the device and not by anything in the trace.
    pub unseen: Option<u64>,
    /// By layer.
    pub peaks: [HighWater; 2],
    /// The most that was allocated in a server's profile run, and the clock at its end.
    pub profile: Option<(u64, u64)>,
    pub history: Thinned<(i64, Usage), 128>,
}

impl Device {
    pub fn pool(&mut self, api: &Option<Text>) -> &mut Pool {
        /// A damaged trace could name any number.
        const MAX_POOLS: usize = 16;
        let index = self.pools.iter().position(|pool| pool.api == *api).unwrap_or(self.pools.len().min(MAX_POOLS));
        if index == self.pools.len() {
            self.pools.push(Pool { api: api.clone(), ..Pool::default() });
        }
        &mut self.pools[index]
    }

    pub fn usage(&self) -> Usage {
        let allocated = |pool: &Pool| pool.allocated.unwrap_or(pool.traced);
        let reserved = sum(self.pools.iter().map(|pool| pool.reserved.unwrap_or(allocated(pool))));
        let reserved = reserved.saturating_sub(self.released).saturating_sub(self.asleep_reserved);
        let allocated = sum(self.pools.iter().map(allocated)).saturating_sub(self.asleep_allocated);
        Usage { allocated, cached: reserved.saturating_sub(allocated), outside: self.outside }
    }

    /// The layer that says most about it.
    pub fn main_layer(&self) -> Layer {
        if self.pools.is_empty() { Layer::Driver } else { Layer::Pool }
    }

    pub fn peak(&self, layer: Layer) -> &HighWater {
        &self.peaks[layer as usize]
    }

    /// Notes the present if it is a new peak of `layer`.
    pub fn observe(&mut self, layer: Layer, now: HighWater) {
        let peak = &mut self.peaks[layer as usize];
        if now.usage.of(layer) > peak.usage.of(layer) {
            *peak = HighWater { number: peak.number + 1, ..now };
        }
    }

    /// How much more could have been allocated at the peak, had the pool wasted nothing.
    pub fn headroom(&self, stated_capacity: Option<u64>) -> Option<u64> {
        let Usage { allocated, outside, .. } = self.peak(self.main_layer()).usage;
        let taken = sum([allocated, outside.max(self.outside), self.unseen.unwrap_or(0)]);
        Some(stated_capacity.or(self.capacity)?.saturating_sub(taken))
    }
}
