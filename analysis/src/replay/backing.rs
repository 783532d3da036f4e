//! Which driver memory is a pool's, and what is asleep: mapped once, released under its tensors, and to be mapped again.

use std::ops::Range;

use memscope_ledger::{Event, Kind, Layer};

use super::{
    Context, Live, Place, Replay,
    cells::Role,
    device::HighWater,
    place_of,
    segments::{Segment, extent},
};
use crate::{SleepCycle, adjust};

const MAX_CYCLES: usize = 10_000;

impl Replay {
    pub(super) fn add_segment(&mut self, event: &Event, address: u64, stack: u32) {
        let size = event.size.unwrap_or(0);
        let has_own_range = self.segments.reservations.get(&address).is_some_and(|&range| range <= size);
        let segment = Segment {
            place: place_of(event),
            size,
            block: event.block_id,
            stack,
            is_pools: event.kind == Kind::Existing,
            is_page: (event.kind == Kind::Map && !has_own_range) || event.name.as_deref() == Some("expandable"),
            is_private: (event.kind == Kind::Map && has_own_range) || event.name.as_deref() == Some("private"),
            is_asleep: false,
            live_bytes: 0,
        };
        // Their release was lost.
        let stale: Vec<u64> =
            self.segments.overlapping(extent(address, size.max(1))).map(|(start, _)| *start).collect();
        stale.into_iter().for_each(|start| self.drop_segment(start));
        self.segments.all.insert(address, segment);
    }

    fn drop_segment(&mut self, address: u64) {
        if let Some(segment) = self.segments.all.remove(&address).filter(|segment| segment.is_asleep) {
            self.count_asleep(&segment, false);
            adjust(&mut self.devices.entry(segment.place).or_default().released, segment.size, segment.is_pools);
        }
    }

    fn count_asleep(&mut self, segment: &Segment, is_asleep: bool) {
        if segment.is_pools {
            let device = self.devices.entry(segment.place).or_default();
            adjust(&mut device.asleep_reserved, segment.size, is_asleep);
            adjust(&mut device.asleep_allocated, segment.live_bytes, is_asleep);
            self.has_stale_roles |= segment.live_bytes > 0;
        }
    }

    /// A driver block has gone.
    pub(super) fn remove_backing(&mut self, id: u64, block: &Live, place: Place, role: Role) {
        if self.segments.all.get(&block.address).is_some_and(|segment| segment.block == Some(id)) {
            self.segments.all.remove(&block.address);
            if role == Role::Segment {
                adjust(&mut self.devices.entry(place).or_default().released, block.size, true);
            }
        }
    }

    /// A pool has put a block in `range`.
    pub(super) fn occupy(&mut self, range: Range<u64>, context: Context<'_>) {
        let mut claimed = Vec::new();
        self.segments.fill(range, true, |segment, bytes| {
            if segment.is_asleep && segment.is_pools {
                adjust(&mut self.devices.entry(segment.place).or_default().asleep_allocated, bytes, true);
            } else if !segment.is_asleep && !std::mem::replace(&mut segment.is_pools, true) {
                claimed.extend(segment.block);
            }
        });
        claimed.into_iter().for_each(|id| self.reclassify(id, context, |key| key.role = Role::Segment));
    }

    pub(super) fn vacate(&mut self, range: Range<u64>) {
        self.segments.fill(range, false, |segment, bytes| {
            if segment.is_asleep && segment.is_pools {
                adjust(&mut self.devices.entry(segment.place).or_default().asleep_allocated, bytes, false);
            }
        });
    }

    pub(super) fn unmap(&mut self, address: u64, context: Context<'_>) {
        if self.sleeping.is_none() {
            self.refresh_roles(context);
        }
        let Some(segment) = self.segments.all.get_mut(&address).filter(|segment| !segment.is_asleep) else { return };
        if segment.is_private || segment.live_bytes > 0 {
            (segment.is_asleep, segment.block) = (true, None);
            let segment = segment.clone();
            self.count_asleep(&segment, true);
            self.sleeping.get_or_insert((segment.place, self.now));
        } else if let Some(segment) = self.segments.all.remove(&address).filter(|segment| segment.is_pools) {
            adjust(&mut self.devices.entry(segment.place).or_default().released, segment.size, true);
        }
    }

    pub(super) fn unreserve(&mut self, address: u64) {
        self.segments.reservations.remove(&address);
        self.drop_segment(address);
        if self.sleeping.is_some() && self.segments.all.values().all(|segment| !segment.is_asleep) {
            self.sleeping = None;
        }
    }

    pub(super) fn map(&mut self, event: &Event, address: u64, context: Context<'_>) {
        let Some(before) = self.segments.all.get(&address).filter(|segment| segment.is_asleep).cloned() else {
            let handle = event.block_id.and_then(|id| self.live.get(&id));
            return self.add_segment(event, address, handle.map_or(0, |handle| self.key_of(handle).stack));
        };
        // The new pages are for what the first were for, and are no part of what survived the sleep.
        let Some(id) = event.block_id else { return };
        self.reclassify(id, context, |key| (key.stack, key.role) = (before.stack, Role::Segment));
        if self.sleeping.is_some() {
            self.refresh_roles(context);
        }
        if let Some(cycle) = self.current_cycle(context).filter(|_| self.cycles.len() < MAX_CYCLES) {
            self.cycles.push(SleepCycle { woke_s: Some(crate::seconds(context.started, self.now)), ..cycle });
        }
        self.sleeping = None;
        if !before.is_pools {
            self.reclassify(id, context, |key| key.role = Role::InUse);
        }
        self.count_asleep(&before, false);
        self.segments.all.insert(address, Segment { is_asleep: false, block: Some(id), ..before });
    }

    /// The sleep that is under way.
    pub fn current_cycle(&self, context: Context<'_>) -> Option<SleepCycle> {
        self.sleeping.map(|(place, since)| SleepCycle::of(self, place, since, context))
    }

    /// Marks blocks as asleep or awake. It looks at all of them, so it waits until a whole sleep or wake has passed.
    pub(super) fn refresh_roles(&mut self, context: Context<'_>) {
        if !std::mem::take(&mut self.has_stale_roles) {
            return;
        }
        let is_stale = |block: &Live| {
            let is_asleep = self.segments.overlapping(extent(block.address, 1)).any(|(_, segment)| segment.is_asleep);
            self.key_of(block).layer == Layer::Pool && is_asleep != (self.key_of(block).role == Role::Asleep)
        };
        let stale: Vec<u64> = self.live.iter().filter(|(_, block)| is_stale(block)).map(|(id, _)| *id).collect();
        for id in stale {
            self.reclassify(id, context, |key| {
                key.role = if key.role == Role::Asleep { Role::InUse } else { Role::Asleep }
            });
        }
        // Waking can make a peak with no allocation.
        for device in self.devices.values_mut() {
            let now = HighWater { usage: device.usage(), ts_ns: self.now, clock: self.clock, ..HighWater::default() };
            device.observe(Layer::Pool, now);
        }
    }
}
