//! A place to probe, and the meaning of what is captured there.

use memscope_common::{Capture, EventRecord, Operand, Site, VALUES};
use memscope_ledger::{Event, Layer};

use crate::{api::Api, marker::Marker, torch_npu};

/// An instruction to probe.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    /// Its link-time address.
    pub address: u64,
    /// The start of the function that it is in.
    pub function: u64,
    /// What a hit means.
    pub role: Role,
}

/// What a hit means.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// A vendor's C function was called.
    Api(&'static Api),
    /// torch_npu's allocator did something.
    TorchNpu(torch_npu::PoolSite),
    /// A thread began a backward pass, and will wait while others run it.
    Backward,
    /// Something began that may be a step.
    Marker(&'static Marker),
}

/// How an event names its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceId {
    /// It does not.
    Unknown,
    /// It is whichever the thread chose last.
    Current,
    /// An index into the process's list of visible devices.
    User(u32),
    /// The driver's number, within the process's container.
    Logical(u32),
}

/// What a record turned out to be.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "nearly all are events, and none is stored")]
pub enum Observation {
    /// A row, still without its time, process, stack and device.
    Event(Event, DeviceId),
    /// The thread chose a device, or a context whose device is not known.
    DeviceChosen(Option<u32>),
    /// See [`Role::Backward`].
    Backward,
    /// It changes nothing.
    Nothing,
    /// An event whose values could not be read, because their page was away just then.
    Lost,
    /// The site is not what it was taken for, and nothing from its layer can be trusted.
    Implausible,
}

pub(crate) const fn site_at_hit(operands: [Operand; VALUES], wants_stack: bool) -> Site {
    Site { timing: Site::AT_HIT, family: 0, out_pointers: 0, wants_stack: wants_stack as u8, event_flags: 0, operands }
}

/// Value `index`, if it could be read.
pub(crate) fn value(capture: &Capture, index: usize) -> Option<u64> {
    (capture.unreadable & 1 << index == 0).then(|| capture.values[index])
}

impl Role {
    /// What the kernel side is to do there.
    pub fn site(&self) -> Site {
        match self {
            Self::Api(api) => api.site(),
            Self::TorchNpu(site) => site.site(),
            Self::Marker(marker) => marker.site(),
            Self::Backward => {
                Site { event_flags: EventRecord::CONTEXT, ..site_at_hit([Operand::UNUSED; VALUES], true) }
            }
        }
    }

    /// The layer that its events belong to.
    pub fn layer(&self) -> Option<Layer> {
        match self {
            Self::Api(_) => Some(Layer::Driver),
            Self::TorchNpu(_) => Some(Layer::Pool),
            Self::Backward | Self::Marker(_) => None,
        }
    }

    /// Whether it needs a return probe. Only C functions do: an exception that passes one aborts the process.
    pub fn needs_return(&self) -> bool {
        self.site().timing != Site::AT_HIT
    }

    pub(crate) fn gives_back(&self) -> bool {
        match self {
            Self::Api(api) => api.site().timing == Site::AT_ENTRY,
            Self::TorchNpu(site) => matches!(site, torch_npu::PoolSite::Free(_)),
            Self::Backward | Self::Marker(_) => false,
        }
    }

    /// Interprets a record whose outermost site has this role, and whose innermost has the role `inner`.
    pub fn observe(&self, inner: &Self, record: &EventRecord) -> Observation {
        match (self, inner) {
            (Self::Api(outer), Self::Api(inner)) => outer.observe(inner, record),
            (Self::Api(_), _) => Observation::Implausible,
            (Self::TorchNpu(site), _) => site.observe(&record.outer),
            (Self::Backward, _) => Observation::Backward,
            (Self::Marker(marker), _) => marker.observe(&record.outer),
        }
    }
}
