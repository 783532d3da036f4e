//! Running totals of one layer on one device.

use std::collections::BTreeMap;

use foldhash::HashMap;
use memscope_ledger::{Block, Event, Kind, Text};

/// Bytes now, and at most.
#[derive(Clone, Copy, Default)]
pub(crate) struct Gauge {
    pub live: u64,
    pub peak: u64,
}

impl Gauge {
    /// Says whether that is a new peak.
    fn set(&mut self, live: u64) -> bool {
        let is_peak = live > self.peak;
        *self = Self { live, peak: self.peak.max(live) };
        is_peak
    }
}

/// One module of the driver, or one pool.
#[derive(Default)]
pub(crate) struct Part {
    /// A pool's own figure where it gives one, and otherwise `traced`.
    pub bytes: Gauge,
    /// In blocks whose allocation is in the trace.
    pub traced: u64,
    pub blocks: u64,
    pub reserved: Option<u64>,
}

/// What one source line holds.
#[derive(Default)]
pub(crate) struct Holder {
    pub bytes: u64,
    pub blocks: u64,
    /// In blocks that are older than the last gap.
    pub uncertain: u64,
    pub stack_id: Option<u64>,
    /// What it held at peak number `peak_seen`. It is noted just before the next change, so a peak costs nothing.
    at_peak: u64,
    peak_seen: u64,
}

impl Holder {
    pub fn bytes_at_peak(&self, peaks: u64) -> u64 {
        if self.peak_seen == peaks { self.at_peak } else { self.bytes }
    }
}

#[derive(Default)]
pub(crate) struct LayerGauges {
    pub total: Gauge,
    /// How many times the total has reached a new peak.
    pub peaks: u64,
    pub parts: BTreeMap<Option<Text>, Part>,
    /// By index of location.
    pub holders: HashMap<u32, Holder>,
    last_gap: u64,
}

impl LayerGauges {
    /// Counts `block` in, or out.
    pub fn count(&mut self, block: &Block, part: Option<Text>, location: u32, is_added: bool) {
        let size = block.size.unwrap_or(0);
        let step = |total: u64, amount: u64| {
            if is_added { total.saturating_add(amount) } else { total.saturating_sub(amount) }
        };
        let holder = self.holders.entry(location).or_default();
        (holder.at_peak, holder.peak_seen) = (holder.bytes_at_peak(self.peaks), self.peaks);
        (holder.bytes, holder.blocks) = (step(holder.bytes, size), step(holder.blocks, 1));
        if is_added {
            holder.stack_id = block.stack_id;
        } else if block.id < Some(self.last_gap) {
            holder.uncertain = holder.uncertain.saturating_sub(size);
        }
        let part = self.parts.entry(part).or_default();
        (part.traced, part.blocks) = (step(part.traced, size), step(part.blocks, 1));
    }

    /// Brings the totals up to date after `event`, which changed `part`.
    pub fn settle(&mut self, part: Option<Text>, event: Option<&Event>) {
        let part = self.parts.entry(part).or_default();
        let others = self.total.live.saturating_sub(part.bytes.live);
        // Each row of a census has the total of them all.
        let own_total = event.filter(|event| event.kind != Kind::Existing).and_then(|event| event.pool_allocated);
        part.bytes.set(own_total.unwrap_or(part.traced));
        part.reserved = event.and_then(|event| event.pool_reserved).or(part.reserved);
        self.peaks += u64::from(self.total.set(others.saturating_add(part.bytes.live)));
    }

    /// Makes the present the peak.
    pub fn restart(&mut self) {
        self.peaks += 1;
        let gauges = self.parts.values_mut().map(|part| &mut part.bytes).chain([&mut self.total]);
        gauges.for_each(|gauge| gauge.peak = gauge.live);
    }

    /// Events were lost before `seq`, and the free of any block that is live now may be among them.
    pub fn doubt_all(&mut self, seq: u64) {
        self.last_gap = seq;
        self.holders.values_mut().for_each(|holder| holder.uncertain = holder.bytes);
    }
}
