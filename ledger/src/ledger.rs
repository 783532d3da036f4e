//! Which blocks are live.

use foldhash::HashMap;

use crate::{Event, Kind, Layer, Space, Text};

/// A block, mapping or reservation, as the event that made it described it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// Its `block_id`: the `seq` of the event that allocated it.
    pub id: Option<u64>,
    /// Its address, or its physical handle.
    pub address: u64,
    /// When it was made, or found.
    pub ts_ns: i64,
    /// Its layer.
    pub layer: Layer,
    /// The entry point or pool that made it.
    pub api: Option<Text>,
    /// The driver's owner tag.
    pub module: Option<Text>,
    /// Where it is.
    pub space: Option<Space>,
    /// On which device.
    pub device: Option<u32>,
    /// Its bytes.
    pub size: Option<u64>,
    /// Its physical handle.
    pub handle: Option<u64>,
    /// Where it was made.
    pub stack_id: Option<u64>,
}

impl Block {
    fn of(event: &Event) -> Self {
        Self {
            id: event.block_id,
            address: event.address.unwrap_or(0),
            ts_ns: event.ts_ns,
            layer: event.layer.unwrap_or_default(),
            api: event.api.clone(),
            module: event.module.clone(),
            space: event.space,
            device: event.device,
            size: event.size,
            handle: event.handle,
            stack_id: event.stack_id,
        }
    }

    /// Frees and unmaps name only an address; the rest is what was seen when the block was made.
    fn describe(&self, event: &mut Event) {
        event.block_id = self.id;
        event.size = event.size.or(self.size);
        event.module = self.module.clone();
        event.space = self.space.or(event.space);
        event.device = self.device.or(event.device);
        event.handle = self.handle;
    }
}

/// What an event did to the live memory of its process.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Change {
    /// The block that it freed, or that it replaced because that block's free was never seen.
    pub removed: Option<Block>,
    /// The block that it allocated.
    pub added: Option<Block>,
}

/// Handles and addresses are separate number spaces, and a pool's first block has its segment's address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    layer: Layer,
    is_handle: bool,
    address: u64,
}

impl Key {
    fn handle(handle: u64) -> Self {
        Self { layer: Layer::Driver, is_handle: true, address: handle }
    }
}

#[derive(Default)]
struct Holdings {
    blocks: HashMap<Key, Block>,
    /// References to handles beyond the one that allocated them.
    extra_references: HashMap<Key, u64>,
    mappings: HashMap<u64, Block>,
    reservations: HashMap<u64, Block>,
}

/// The live blocks of every process.
#[derive(Default)]
pub struct Ledger {
    processes: HashMap<u32, Holdings>,
}

impl Ledger {
    /// Applies the next event, and fills in what only the ledger knows: its block's id, the size of a free, and
    /// whether a free only drops a reference. Applying the completed events again gives the same changes.
    pub fn apply(&mut self, event: &mut Event) -> Change {
        if event.kind == Kind::Exit {
            self.processes.remove(&event.process_id);
        }
        if let (Kind::Label, Some(address)) = (event.kind, event.address) {
            self.pool_block(event.process_id, address).inspect(|block| block.describe(event));
        }
        let (Some(layer), Some(address)) = (event.layer, event.address) else { return Change::default() };
        let key = Key { layer, is_handle: event.handle.is_some(), address };
        self.processes.entry(event.process_id).or_default().apply(key, event)
    }

    /// The live pool block that starts at `address`.
    pub fn pool_block(&self, process_id: u32, address: u64) -> Option<&Block> {
        self.processes.get(&process_id)?.blocks.get(&Key { layer: Layer::Pool, is_handle: false, address })
    }

    /// A process's live blocks, in no order.
    pub fn live(&self, process_id: u32) -> impl Iterator<Item = &Block> {
        self.processes.get(&process_id).into_iter().flat_map(|holdings| holdings.blocks.values())
    }
}

impl Holdings {
    fn apply(&mut self, key: Key, event: &mut Event) -> Change {
        let mut change = Change::default();
        match event.kind {
            Kind::Alloc | Kind::Existing => {
                event.block_id = event.block_id.or(Some(event.seq));
                let block = Block::of(event);
                self.extra_references.remove(&key);
                change = Change { removed: self.blocks.insert(key, block.clone()), added: Some(block) };
            }
            Kind::Free | Kind::Unref | Kind::Unreserve => change.removed = self.give_back(key, event),
            Kind::Ref => {
                *self.extra_references.entry(key).or_default() += 1;
                self.blocks.get(&key).inspect(|block| block.describe(event));
            }
            Kind::Reserve => {
                self.reservations.insert(key.address, Block { handle: None, ..Block::of(event) });
            }
            Kind::Map => {
                event.handle.and_then(|handle| self.blocks.get(&Key::handle(handle))).inspect(|b| b.describe(event));
                self.mappings.insert(key.address, Block::of(event));
            }
            Kind::Unmap => {
                match self.mappings.remove(&key.address) {
                    Some(mapping) => mapping.describe(event),
                    // A page that was found at the attach is known by its address, and not by its handle.
                    None => change.removed = self.blocks.remove(&key).inspect(|block| block.describe(event)),
                }
            }
            Kind::AllocFailed
            | Kind::CallFailed
            | Kind::Label
            | Kind::Step
            | Kind::Capacity
            | Kind::Gap
            | Kind::Exit => {}
        }
        change
    }

    fn give_back(&mut self, key: Key, event: &mut Event) -> Option<Block> {
        if event.kind != Kind::Unreserve
            && let Some(references) = self.extra_references.remove(&key)
        {
            if references > 1 {
                self.extra_references.insert(key, references - 1);
            }
            event.kind = Kind::Unref;
            self.blocks.get(&key).inspect(|block| block.describe(event));
            return None;
        }
        if event.kind == Kind::Free
            && let Some(block) = self.blocks.remove(&key)
        {
            block.describe(event);
            return Some(block);
        }
        // The driver also reserves and releases address space through its ordinary pair of calls.
        if (key.layer, key.is_handle) == (Layer::Driver, false)
            && let Some(reservation) = self.reservations.remove(&key.address)
        {
            event.kind = Kind::Unreserve;
            reservation.describe(event);
        }
        None
    }
}
