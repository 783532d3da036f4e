//! Blocks coming and going.

use foldhash::HashMap;
use memscope_ledger::{Event, Kind, Layer, Text};

use super::{
    Context, Place, Replay,
    cells::{Key, Role},
    device::HighWater,
    floor::{Floor, Stair},
    place_of,
    segments::extent,
};
use crate::{Phase, adjust};

/// A flat buffer has many tensors in it, and a damaged trace any number.
const MAX_TENSORS_A_BLOCK: usize = 4096;

#[derive(Clone, Copy)]
pub(crate) struct Live {
    pub address: u64,
    pub size: u64,
    pub cell: u32,
    /// `None` if it was found at the attach.
    pub site: Option<u32>,
    pub clock: u64,
    pub ts_ns: i64,
}

/// What a `label` row says.
pub(crate) struct Tensor {
    pub name: Option<Text>,
    pub owner: Option<Text>,
    pub holder: Option<Text>,
    pub size: u64,
    pub ts_ns: i64,
}

/// One source line's calls of one entry point.
#[derive(Default)]
pub(crate) struct Site {
    pub bytes: u64,
    pub floor: Floor,
}

#[derive(Default)]
pub(crate) struct Sites {
    pub all: Vec<Site>,
    by_key: HashMap<(Place, Option<Text>, u32), u32>,
    /// By cell, which saves a lookup for each allocation.
    by_cell: Vec<Option<u32>>,
}

impl Sites {
    fn index_of(&mut self, cell: u32, key: &Key, line: u32) -> u32 {
        let cell = cell as usize;
        self.by_cell.resize(self.by_cell.len().max(cell + 1), None);
        *self.by_cell[cell].get_or_insert_with(|| {
            *self.by_key.entry((key.place, key.api.clone(), line)).or_insert_with(|| {
                self.all.push(Site::default());
                self.all.len() as u32 - 1
            })
        })
    }
}

impl Replay {
    pub fn key_of(&self, block: &Live) -> &Key {
        &self.cells.all[block.cell as usize].key
    }

    /// What keeps a block's tensors alive, as the latest walk described it.
    pub fn holder_of(&self, id: u64) -> Option<&Text> {
        self.tensors.get(&id)?.iter().find_map(|tensor| tensor.holder.as_ref())
    }

    pub(super) fn add_block(&mut self, event: &Event, address: u64, context: Context<'_>) {
        let (Some(id), Some(layer)) = (event.block_id, event.layer) else { return };
        // Only a damaged trace uses an id twice.
        self.remove_block(id);
        if layer == Layer::Pool {
            self.refresh_roles(context);
        }
        let (index, is_existing, place) =
            (context.stacks.index_of(event.stack_id), event.kind == Kind::Existing, place_of(event));
        let stack = &context.stacks[index];
        if !is_existing && self.steps.allocate(event.tid, index, stack, self.clock) {
            self.cells.end_phase(false);
        }
        let (api, module) = (event.api.clone(), event.module.clone());
        let role = if is_existing && layer == Layer::Driver { Role::Segment } else { Role::InUse };
        let key = Key { place, layer, stack: index, api, module, role, is_existing, named_owner: None };
        let cell = self.cells.index_of(key, self.clock, context);
        if matches!(stack.phase, Some(Phase::Backward | Phase::Optimizer)) {
            self.cells.touch(cell);
        }
        let site = (!is_existing).then(|| self.sites.index_of(cell, &self.cells.all[cell as usize].key, stack.line));
        let block = Live { address, size: event.size.unwrap_or(0), cell, site, clock: self.clock, ts_ns: event.ts_ns };
        self.live.insert(id, block);
        self.count(&block, true);
        self.count_at_site(&block, true);
        if layer == Layer::Pool {
            // Each row of a census has the total of them all.
            self.state_totals(place, &event.api, [event.pool_allocated.filter(|_| !is_existing), event.pool_reserved]);
            self.occupy(extent(address, block.size), context);
        } else if event.handle.is_none() {
            self.add_segment(event, address, index);
        }

        let device = self.devices.entry(place).or_default();
        let usage = device.usage();
        device.observe(layer, HighWater { number: 0, usage, ts_ns: event.ts_ns, clock: self.clock, stack: index });
        if layer == Layer::Pool && !is_existing {
            device.history.offer(|| (event.ts_ns, usage));
        }
        if stack.phase == Some(Phase::Profile) {
            let most = device.profile.map_or(0, |(most, _)| most).max(usage.of(device.main_layer()));
            device.profile = Some((most, self.clock));
        }
        self.has_existing |= is_existing;
        if !is_existing {
            self.active = Some((self.active.map_or(event.ts_ns, |(first, _)| first), event.ts_ns));
            self.clock += 1;
        }
    }

    pub(super) fn remove_block(&mut self, id: u64) {
        let Some(block) = self.live.remove(&id) else { return };
        self.tensors.remove(&id);
        self.last_free = self.clock;
        self.count(&block, false);
        self.count_at_site(&block, false);
        let Key { layer, place, role, .. } = *self.key_of(&block);
        if layer == Layer::Pool {
            if block.site.is_none() {
                self.note_displaced(block.size);
            }
            self.vacate(extent(block.address, block.size));
        } else {
            self.remove_backing(id, &block, place, role);
        }
    }

    pub(super) fn note_displaced(&mut self, size: u64) {
        /// Lost events make such frees without end.
        const MAX_DISPLACED: usize = 1 << 20;
        if self.displaced.len() < MAX_DISPLACED {
            self.displaced.push((self.clock, size));
        }
    }

    fn count(&mut self, block: &Live, is_added: bool) {
        let cell = &mut self.cells.all[block.cell as usize];
        let device = self.devices.entry(cell.key.place).or_default();
        cell.count(block.size, is_added, device.peak(cell.key.layer).number);
        match (cell.key.layer, cell.key.role) {
            (Layer::Pool, _) => adjust(&mut device.pool(&cell.key.api).traced, block.size, is_added),
            (Layer::Driver, Role::Segment) => {}
            (Layer::Driver, _) => adjust(&mut device.outside, block.size, is_added),
        }
    }

    fn count_at_site(&mut self, block: &Live, is_added: bool) {
        if let Some(site) = block.site.map(|site| &mut self.sites.all[site as usize]) {
            adjust(&mut site.bytes, block.size, is_added);
            site.floor.set(Stair { level: site.bytes, clock: self.clock, ts_ns: self.now });
        }
    }

    pub(super) fn state_totals(&mut self, place: Place, api: &Option<Text>, [allocated, reserved]: [Option<u64>; 2]) {
        let device = self.devices.entry(place).or_default();
        let pool = device.pool(api);
        let shrunk = pool.reserved.zip(reserved).map_or(0, |(before, now)| before.saturating_sub(now));
        (pool.allocated, pool.reserved) = (allocated, reserved);
        // With one pool, its own figure now covers all that was released. With two, it covers its own part.
        device.released = if device.pools.len() == 1 { 0 } else { device.released.saturating_sub(shrunk) };
    }

    /// Moves a block to another cell.
    pub(super) fn reclassify(&mut self, id: u64, context: Context<'_>, change: impl FnOnce(&mut Key)) {
        let Some(&block) = self.live.get(&id) else { return };
        let mut key = self.key_of(&block).clone();
        change(&mut key);
        let since = self.cells.all[block.cell as usize].since;
        let moved = Live { cell: self.cells.index_of(key, since, context), ..block };
        self.count(&block, false);
        self.count(&moved, true);
        self.live.insert(id, moved);
    }

    pub(super) fn label(&mut self, event: &Event, context: Context<'_>) {
        let Some((id, block)) = event.block_id.and_then(|id| Some((id, *self.live.get(&id)?))) else { return };
        let tensors = self.tensors.entry(id).or_default();
        // A block's rows come together, and replace those before.
        if tensors.first().is_some_and(|known| known.ts_ns != event.ts_ns) {
            tensors.clear();
        }
        let is_first = tensors.is_empty();
        if tensors.len() < MAX_TENSORS_A_BLOCK {
            let (name, owner, holder) = (event.name.clone(), event.owner.clone(), event.holder.clone());
            tensors.push(Tensor { name, owner, holder, size: event.size.unwrap_or(0), ts_ns: event.ts_ns });
        }
        if event.owner == self.key_of(&block).named_owner || !(is_first || self.key_of(&block).named_owner.is_none()) {
            return;
        }
        // The label also holds for a peak that the block was already live at.
        let Key { place, layer, .. } = *self.key_of(&block);
        let peak = *self.devices.entry(place).or_default().peak(layer);
        self.reclassify(id, context, |key| key.named_owner.clone_from(&event.owner));
        if let Some(moved) = self.live.get(&id).filter(|_| block.clock <= peak.clock) {
            self.cells.all[block.cell as usize].amend_peak(block.size, false);
            self.cells.all[moved.cell as usize].amend_peak(block.size, true);
        }
    }
}
