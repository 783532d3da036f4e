//! A row of the `events` table. `docs/trace-format.md` describes the columns for users.

use crate::{Text, named};

named! {
    /// What happened.
    Kind {
        /// Memory was taken.
        #[default]
        Alloc = "alloc",
        /// Memory was given back.
        Free = "free",
        /// The caller of this layer asked for memory and got an error.
        AllocFailed = "alloc_failed",
        /// Any other probed call gave an error.
        CallFailed = "call_failed",
        /// Address space was reserved. It is not memory.
        Reserve = "reserve",
        /// Reserved address space was given back.
        Unreserve = "unreserve",
        /// A physical handle was mapped at an address.
        Map = "map",
        /// That mapping was removed.
        Unmap = "unmap",
        /// One more reference to a physical handle was taken, or another process's was imported.
        Ref = "ref",
        /// Such a reference was dropped, which frees no memory of this process.
        Unref = "unref",
        /// A block or a pool's segment was found live at the attach.
        Existing = "existing",
        /// A tensor in a live block was found among the process's objects.
        Label = "label",
        /// Something began that shows where the job's steps are.
        Step = "step",
        /// The process asked how much memory its device has.
        Capacity = "capacity",
        /// Events of this process were lost, some time before this row.
        Gap = "gap",
        /// The process exited or called `exec`.
        Exit = "exit",
    }
}

named! {
    /// Pool blocks lie inside driver blocks, so the layers are never added up.
    Layer {
        /// A block inside a framework's pool.
        #[default]
        Pool = "pool",
        /// Memory taken from the device runtime or driver.
        Driver = "driver",
    }
}

named! {
    /// Where memory is.
    Space {
        /// On an accelerator.
        #[default]
        Device = "device",
        /// Pinned in the host.
        Host = "host",
    }
}

/// One thing that a process did.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    /// Nanoseconds since the Unix epoch.
    pub ts_ns: i64,
    /// The order in which the ledger applied it, from 0.
    pub seq: u64,
    /// Its [`crate::Process`].
    pub process_id: u32,
    /// As the tracer's pid namespace numbers it.
    pub pid: u32,
    /// Likewise.
    pub tid: u32,
    /// What happened.
    pub kind: Kind,
    /// Absent on rows that are no call of an allocator.
    pub layer: Option<Layer>,
    /// The outermost entry point, or the pool.
    pub api: Option<Text>,
    /// The driver's owner tag.
    pub module: Option<Text>,
    /// Where the memory is.
    pub space: Option<Space>,
    /// The device's number on the host.
    pub device: Option<u32>,
    /// The block's address, or its physical handle.
    pub address: Option<u64>,
    /// Bytes, as the innermost layer saw them.
    pub size: Option<u64>,
    /// Bytes that the caller asked for.
    pub requested: Option<u64>,
    /// The physical handle that this is about.
    pub handle: Option<u64>,
    /// Shared by the rows about one block.
    pub block_id: Option<u64>,
    /// Its [`crate::Frame`]s.
    pub stack_id: Option<u64>,
    /// A stack was wanted, and was dropped to keep room for events.
    pub stack_lost: bool,
    /// The kind of step or segment, or the tensor's name.
    pub name: Option<Text>,
    /// What a labelled tensor is for.
    pub owner: Option<Text>,
    /// What keeps a labelled tensor alive.
    pub holder: Option<Text>,
    /// How many events this one stands for.
    pub weight: f64,
    /// The error code of a failed call.
    pub status: Option<u32>,
    /// The pool's own total of allocated bytes on this device, after the event.
    pub pool_allocated: Option<u64>,
    /// Likewise, the bytes that it holds from the driver.
    pub pool_reserved: Option<u64>,
    /// Likewise, allocated bytes and those that a stream is still using.
    pub pool_active: Option<u64>,
    /// The device's free bytes when a pool ran out of memory, or the process asked.
    pub device_free: Option<u64>,
    /// How many events a gap stands for.
    pub lost: Option<u64>,
}

impl Event {
    /// An event that stands for itself alone, with nothing else filled in.
    pub fn new(kind: Kind) -> Self {
        Self { kind, weight: 1.0, ..Self::default() }
    }
}
