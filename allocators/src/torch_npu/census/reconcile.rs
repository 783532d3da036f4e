//! From a blurred reading and the events since the attach to what was live at the attach.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use memscope_ledger::{Event, Kind, Layer, Space};

use super::{Allocated, CensusError, DeviceReading, Reading, segments::Segment};
use crate::torch_npu::{Pool, pool_event};

/// What the probes saw a process do, from the attach until some time after the reading.
pub struct Seen<'a> {
    /// In order.
    pub events: &'a [&'a Event],
    /// The layers that are probed. The others get no rows, since nothing would keep them up to date.
    pub layers: &'a [Layer],
}

impl Reading {
    /// The `existing` rows, segments first. `on_host` gives the number that events have for a device.
    pub fn reconcile(
        &self,
        seen: &Seen<'_>,
        mut on_host: impl FnMut(u32) -> Option<u32>,
    ) -> Result<Vec<Event>, CensusError> {
        let (mut rows, mut block_rows) = (Vec::new(), Vec::new());
        let is_in_use =
            |reading: &&DeviceReading| reading.totals.reserved_history != (0, 0) || reading.totals.reserved != 0;
        for reading in self.0.iter().filter(is_in_use) {
            let device = on_host(reading.device);
            let segments = older_segments(reading, seen.events);
            let reserved = segments.iter().map(|segment| segment.size).sum();
            if seen.layers.contains(&Layer::Driver) {
                rows.extend(segments.into_iter().map(|segment| Event { device, ..segment_row(segment) }));
            }
            if seen.layers.contains(&Layer::Pool) {
                let (blocks, allocated) = older_blocks(reading, seen.events, device)?;
                block_rows.extend(blocks.into_iter().map(|block| Event {
                    device,
                    address: Some(block.address),
                    requested: block.requested,
                    pool_allocated: Some(allocated),
                    pool_reserved: Some(reserved).filter(|&reserved| reserved >= allocated),
                    ..pool_event(Pool::Caching, Kind::Existing, block.size)
                }));
            }
        }
        rows.append(&mut block_rows);
        Ok(rows)
    }
}

fn segment_row(segment: Segment) -> Event {
    let name = segment.is_expandable.then_some("expandable").or(segment.is_private.then_some("private"));
    Event {
        layer: Some(Layer::Driver),
        module: Some("APP".into()),
        address: Some(segment.address),
        name: name.map(Into::into),
        ..pool_event(Pool::Caching, Kind::Existing, segment.size)
    }
}

/// Those that no event has made. One that is given back after the reading was there at the attach too.
fn older_segments(reading: &DeviceReading, events: &[&Event]) -> Vec<Segment> {
    let is_making = |event: &&&Event| {
        let is_at_address = event.kind == Kind::Map || (event.kind == Kind::Alloc && event.handle.is_none());
        event.layer == Some(Layer::Driver) && event.space != Some(Space::Host) && is_at_address
    };
    let made: HashSet<u64> = events.iter().filter(is_making).filter_map(|event| event.address).collect();
    reading.segments.iter().copied().filter(|segment| !made.contains(&segment.address)).collect()
}

/// With their sum, which is the allocator's own.
fn older_blocks(
    reading: &DeviceReading,
    events: &[&Event],
    device: Option<u32>,
) -> Result<(Vec<Allocated>, u64), CensusError> {
    let api = Some(Pool::Caching.api());
    let (mut expected, mut touched) = (None, Touched::default());
    let (mut allocated_since, mut blocks) = (HashSet::default(), BTreeMap::new());
    for event in events.iter().filter(|event| event.device == device && event.api == api) {
        let (Kind::Alloc | Kind::Free, Some(address), Some(size)) = (event.kind, event.address, event.size) else {
            continue;
        };
        let undo = if event.kind == Kind::Alloc { u64::saturating_sub } else { u64::saturating_add };
        expected = expected.or(event.pool_allocated.map(|after| undo(after, size)));
        touched.add(address, size);
        if event.kind == Kind::Alloc {
            allocated_since.insert(address);
        } else if !allocated_since.contains(&address) {
            blocks.insert(address, Allocated { address, size, requested: None });
        }
    }
    let touched = touched.merged();
    for &block in &reading.blocks {
        let later = touched.partition_point(|&(_, end)| end <= block.address);
        let is_untouched = touched.get(later).is_none_or(|&(start, _)| start >= block.address + block.size);
        // Only the reading has the requested size of a block that was freed after it.
        let is_same = |freed: &Allocated| freed.size == block.size && !allocated_since.contains(&block.address);
        if is_untouched || blocks.get(&block.address).is_some_and(is_same) {
            blocks.insert(block.address, block);
        }
    }
    let found = blocks.values().fold(0u64, |sum, block| sum.saturating_add(block.size));
    match expected.unwrap_or(reading.totals.allocated) {
        expected if expected == found => Ok((blocks.into_values().collect(), found)),
        expected => Err(CensusError::Blocks { device: reading.device, found, expected }),
    }
}

/// The memory that events have been about: the furthest end for each start.
#[derive(Default)]
struct Touched(HashMap<u64, u64>);

impl Touched {
    fn add(&mut self, address: u64, size: u64) {
        let end = self.0.entry(address).or_default();
        *end = address.saturating_add(size).max(*end);
    }

    /// Starts and ends, in order and without overlaps.
    fn merged(self) -> Vec<(u64, u64)> {
        let mut ranges: Vec<_> = self.0.into_iter().collect();
        ranges.sort_unstable();
        ranges.dedup_by(|later, earlier| {
            let overlaps = later.0 <= earlier.1;
            earlier.1 = if overlaps { earlier.1.max(later.1) } else { earlier.1 };
            overlaps
        });
        ranges
    }
}

#[cfg(test)]
mod tests {
    use super::{super::containers::Totals, *};

    /// Addresses and sizes.
    type Pieces<'a> = &'a [(u64, u64)];

    /// The address, size and requested size in each row, for a pool that held `at_attach` bytes.
    fn reconcile(
        (blocks, segments): (Pieces<'_>, Pieces<'_>),
        at_attach: u64,
        happened: &[(Layer, Kind, u64, u64)],
    ) -> Result<Vec<(u64, u64, Option<u64>)>, CensusError> {
        let mut allocated = at_attach;
        let event = |&(layer, kind, address, size)| {
            if layer == Layer::Pool {
                allocated = if kind == Kind::Alloc { allocated + size } else { allocated - size };
            }
            let (device, address, pool_allocated) = (Some(0), Some(address), Some(allocated));
            let api = (layer == Layer::Pool).then(|| Pool::Caching.api());
            Event { layer: Some(layer), api, device, address, pool_allocated, ..pool_event(Pool::Caching, kind, size) }
        };
        let events: Vec<Event> = happened.iter().map(event).collect();
        let segment = |&(address, size)| Segment { address, size, is_expandable: false, is_private: false };
        let reading = Reading(vec![DeviceReading {
            device: 0,
            totals: Totals { allocated, reserved: 1000, reserved_history: (1000, 0) },
            blocks: blocks.iter().map(|&(address, size)| Allocated { address, size, requested: Some(1) }).collect(),
            segments: segments.iter().map(segment).collect(),
        }]);
        let seen = Seen { events: &events.iter().collect::<Vec<_>>(), layers: &[Layer::Driver, Layer::Pool] };
        let rows = reading.reconcile(&seen, Some)?;
        Ok(rows.into_iter().map(|row| (row.address.unwrap(), row.size.unwrap(), row.requested)).collect())
    }

    #[test]
    fn events_settle_what_changed_during_the_reading() {
        use {Kind::*, Layer::*};
        let happened = [
            // Freed before the reading, and its address used again.
            (Pool, Free, 100, 10),
            (Pool, Alloc, 100, 10),
            // Freed after the reading.
            (Pool, Free, 200, 20),
            // New, and read halfway through a merge as a block at 310.
            (Pool, Alloc, 300, 30),
            (Pool, Free, 300, 30),
            (Driver, Alloc, 1000, 500),
            (Pool, Alloc, 1000, 50),
        ];
        let blocks = [(100, 10), (200, 20), (310, 30), (400, 40), (1000, 50)];
        let rows = reconcile((&blocks, &[(100, 500), (1000, 500)]), 70, &happened);
        assert_eq!(rows, Ok(vec![(100, 500, None), (100, 10, None), (200, 20, Some(1)), (400, 40, Some(1))]));
    }

    #[test]
    fn a_block_that_was_missed_fails_the_census() {
        let failure = Err(CensusError::Blocks { device: 0, found: 10, expected: 30 });
        assert_eq!(reconcile((&[(100, 10)], &[]), 30, &[]), failure);
        assert_eq!(reconcile((&[(100, 10)], &[]), 30, &[(Layer::Pool, Kind::Alloc, 300, 5)]), failure);
    }
}
