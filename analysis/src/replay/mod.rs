//! One process's memory, event by event, in space that follows its live blocks and distinct stacks. The findings are
//! read from here.
//!
//! The clock counts the process's allocations, so idle time does not count and results do not depend on its speed.

mod backing;
mod blocks;
pub(crate) mod cells;
pub(crate) mod device;
mod failures;
pub(crate) mod floor;
pub(crate) mod segments;
pub(crate) mod steps;
pub(crate) mod thinned;

use std::collections::BTreeMap;

use foldhash::HashMap;
use memscope_ledger::{Change, Event, Kind, Layer, Space, Text};

pub(crate) use self::blocks::{Live, Tensor};
use self::{
    blocks::Sites,
    cells::Cells,
    device::{Device, HighWater},
    failures::Failures,
    floor::{Floor, Stair},
    segments::Segments,
    steps::StepSigns,
};
use crate::{Options, SleepCycle, stacks::Stacks};

/// A space, and a device in it.
pub(crate) type Place = (Space, Option<u32>);

/// A job that has only freed for this long is not shutting down.
const MAX_TRAILING: usize = 1 << 21;

#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub stacks: &'a Stacks,
    pub options: &'a Options,
    /// When the recording began.
    pub started: i64,
}

/// Something given back.
enum Release {
    Block(u64),
    /// The size of a pool block that the trace never saw made.
    Unknown(u64),
    Totals(Place, Option<Text>, [Option<u64>; 2]),
    Mapping(u64),
    Reservation(u64),
}

#[derive(Default)]
pub(crate) struct Replay {
    pub pid: u32,
    pub clock: u64,
    pub now: i64,
    /// The clock from which findings count.
    pub since: u64,
    /// By block id.
    pub live: HashMap<u64, Live>,
    pub tensors: HashMap<u64, Vec<Tensor>>,
    pub cells: Cells,
    pub sites: Sites,
    pub devices: BTreeMap<Place, Device>,
    pub segments: Segments,
    pub steps: StepSigns,
    pub failures: Failures,
    pub cycles: Vec<SleepCycle>,
    /// The device that has gone to sleep, and when.
    sleeping: Option<(Place, i64)>,
    /// Blocks have yet to be marked as asleep, or awake.
    has_stale_roles: bool,
    /// What was given back since the last allocation. It may turn out to be the process shutting down.
    trailing: Vec<(i64, Release)>,
    /// The state is that from before it shut down.
    pub has_torn_down: bool,
    /// When it exited, or began to shut down.
    pub exited: Option<i64>,
    pub is_attached_late: bool,
    /// The clock and size of each free of a pool block from before the attach.
    pub displaced: Vec<(u64, u64)>,
    /// The `seq` before which events were lost.
    pub last_gap: u64,
    /// The clock at the latest free.
    pub last_free: u64,
    /// The times of its first and latest allocations.
    pub active: Option<(i64, i64)>,
    pub has_driver_layer: bool,
    pub has_existing: bool,
    /// The clock at which to stand still.
    pub stop_at: Option<u64>,
    is_stopped: bool,
}

fn place_of(event: &Event) -> Place {
    let space = event.space.unwrap_or_default();
    (space, event.device.filter(|_| space == Space::Device))
}

impl Replay {
    pub fn apply(&mut self, event: &Event, change: &Change, context: Context<'_>) {
        if self.is_stopped {
            return;
        }
        self.pid = event.pid;
        self.has_driver_layer |= event.layer == Some(Layer::Driver) && event.kind != Kind::Existing;
        let mut release = |release| self.trailing.push((event.ts_ns, release));
        let is_pool_free = (event.kind, event.layer) == (Kind::Free, Some(Layer::Pool));
        match (event.kind, event.address) {
            (Kind::Unmap, Some(address)) => release(Release::Mapping(address)),
            (Kind::Unreserve, Some(address)) => release(Release::Reservation(address)),
            _ if is_pool_free && change.removed.is_none() => release(Release::Unknown(event.size.unwrap_or(0))),
            _ => {}
        }
        change.removed.iter().filter_map(|block| block.id).for_each(|id| release(Release::Block(id)));
        if is_pool_free {
            release(Release::Totals(place_of(event), event.api.clone(), [event.pool_allocated, event.pool_reserved]));
        }
        match event.kind {
            Kind::Gap => self.last_gap = event.seq,
            Kind::Exit => self.exit(event.ts_ns, context),
            // It is the tracer's doing, and may come in the middle of a shutdown.
            Kind::Label => self.label(event, context),
            Kind::Free | Kind::Unmap | Kind::Unreserve | Kind::Unref if self.trailing.len() < MAX_TRAILING => {}
            _ => self.advance(event, context),
        }
    }

    fn advance(&mut self, event: &Event, context: Context<'_>) {
        self.release_trailing(context);
        self.now = event.ts_ns;
        self.follow_failures(event, context);
        match (event.kind, event.address) {
            (Kind::Alloc, _) if self.stop_at == Some(self.clock) => self.is_stopped = true,
            (Kind::Alloc | Kind::Existing, Some(address)) => self.add_block(event, address, context),
            (Kind::Reserve, Some(address)) => {
                self.segments.reservations.insert(address, event.size.unwrap_or(0));
            }
            (Kind::Map, Some(address)) => self.map(event, address, context),
            (Kind::Step, _) if self.steps.mark(event.name.as_deref().unwrap_or_default(), event.tid, self.clock) => {
                self.cells.end_phase(false);
            }
            (Kind::Capacity, _) => {
                let device = self.devices.entry(place_of(event)).or_default();
                device.capacity = event.size.or(device.capacity);
                self.note_free_bytes(event);
            }
            _ => {}
        }
    }

    /// Works out what else is on the device from its free bytes.
    fn note_free_bytes(&mut self, event: &Event) {
        let device = self.devices.entry(place_of(event)).or_default();
        let taken = device.capacity.zip(event.device_free).map(|(total, free)| total.saturating_sub(free));
        // Before its first pool event, a late attach does not know how much of that is this process's.
        if !device.pools.is_empty() || device.outside > 0 {
            device.unseen = taken.map(|taken| taken.saturating_sub(device.usage().total())).or(device.unseen);
        }
    }

    fn release_trailing(&mut self, context: Context<'_>) {
        let mut trailing = std::mem::take(&mut self.trailing);
        for (ts_ns, release) in trailing.drain(..) {
            self.now = ts_ns;
            match release {
                Release::Block(id) => self.remove_block(id),
                Release::Unknown(size) => self.note_displaced(size),
                Release::Totals(place, api, totals) => self.state_totals(place, &api, totals),
                Release::Mapping(address) => self.unmap(address, context),
                Release::Reservation(address) => self.unreserve(address),
            }
        }
        self.trailing = trailing;
    }

    /// An interpreter frees nearly everything as it shuts down, leaks included. Old blocks going give that away, and
    /// it began with the first block whose like had not been freed before.
    fn exit(&mut self, ts_ns: i64, context: Context<'_>) {
        let frees = |test: &dyn Fn(&Live) -> bool| {
            self.trailing.iter().position(|(_, release)| match release {
                Release::Block(id) => self.live.get(id).is_some_and(test),
                other => matches!(other, Release::Unknown(_)),
            })
        };
        let is_routine = |block: &Live| {
            block.site.is_some_and(|site| self.sites.all[site as usize].floor.has_outlived(self.clock - block.clock))
        };
        let first_old = frees(&|block| block.clock <= self.clock / 2);
        let start = first_old.map(|old| frees(&|block| !is_routine(block)).unwrap_or(old).min(old));
        self.exited = Some(start.map_or(ts_ns, |start| self.trailing[start].0));
        self.has_torn_down = start.is_some();
        self.trailing.truncate(start.unwrap_or(usize::MAX));
        self.settle(context);
    }

    /// Brings the state up to date, for reading the findings.
    pub fn settle(&mut self, context: Context<'_>) {
        self.release_trailing(context);
        self.refresh_roles(context);
        self.confirm_failures();
        self.steps.close(self.clock);
        self.cells.end_phase(true);
    }

    /// Forgets what has been found so far, and keeps what is live.
    pub fn restart(&mut self, ts_ns: i64, context: Context<'_>) {
        self.release_trailing(context);
        self.refresh_roles(context);
        (self.since, self.failures, self.cycles) = (self.clock, Failures::default(), Vec::new());
        for site in &mut self.sites.all {
            site.floor = Floor::default();
            site.floor.set(Stair { level: site.bytes, clock: self.clock, ts_ns });
        }
        for device in self.devices.values_mut() {
            let now = HighWater { usage: device.usage(), ts_ns, clock: self.clock, ..HighWater::default() };
            device.peaks = device.peaks.map(|peak| HighWater { number: peak.number + 1, ..now });
            device.history = Default::default();
        }
    }
}
