//! A vendor's C function, described as data. Each returns an `int` that is 0 on success.

use memscope_common::{Capture, EventRecord, Operand, Site};
use memscope_ledger::{Event, Kind, Layer, Space, Text};

use crate::{DeviceId, Observation, probe::value};

/// What a function does to its subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Allocates memory at an address.
    Alloc,
    /// Frees it.
    Free,
    /// Allocates physical memory behind a handle.
    AllocHandle,
    /// Takes another reference to a handle, or imports one.
    RefHandle,
    /// Drops a reference to a handle.
    FreeHandle,
    /// Reserves address space.
    Reserve,
    /// Gives it back.
    Unreserve,
    /// Maps a handle, which is the first detail, at an address.
    Map,
    /// Removes a mapping.
    Unmap,
    /// Chooses the thread's device.
    SetDevice,
    /// Chooses the thread's context, and with it some device.
    SetContext,
    /// Asks how much memory the thread's device has. The subject is the free bytes and the size is the total, both
    /// through out-pointers; the details say whether the question is about the whole device.
    Measure,
}

/// How far down a vendor's stack a function is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// What applications call.
    Api,
    /// Between the two.
    Runtime,
    /// What talks to the kernel.
    Driver,
}

/// What a call's arguments say about its memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// Where it is.
    pub space: Option<Space>,
    /// On which device.
    pub device: DeviceId,
    /// The owner tag.
    pub module: Option<Text>,
    /// It is only address space.
    pub is_reservation: bool,
}

impl Placement {
    /// They say nothing.
    pub const UNKNOWN: Self = Self { space: None, device: DeviceId::Unknown, module: None, is_reservation: false };
}

/// Further values to capture, and how to read a [`Placement`] from them.
#[derive(Clone, Copy, Debug)]
pub struct Details {
    /// What to capture.
    pub operands: [Operand; 2],
    /// What it means.
    pub read: fn([u64; 2]) -> Placement,
}

impl Details {
    /// Captures nothing, and says nothing.
    pub const NONE: Self = Self { operands: [Operand::UNUSED; 2], read: |_| Placement::UNKNOWN };
}

/// One row of a vendor's table.
#[derive(Clone, Copy, Debug)]
pub struct Api {
    /// Its symbol.
    pub symbol: &'static str,
    /// See [`Level`].
    pub level: Level,
    /// See [`Action`].
    pub action: Action,
    /// The address or handle, or the out-pointer that will receive it.
    pub subject: Operand,
    /// Its size in bytes.
    pub size: Operand,
    /// See [`Details`].
    pub details: Details,
}

impl Api {
    fn has_out_pointer(&self) -> bool {
        matches!(self.action, Action::Alloc | Action::AllocHandle | Action::RefHandle | Action::Reserve)
    }

    pub(crate) fn site(&self) -> Site {
        let gives_back = matches!(self.action, Action::Free | Action::FreeHandle | Action::Unreserve | Action::Unmap);
        let is_context = matches!(self.action, Action::SetDevice | Action::SetContext);
        let is_measure = self.action == Action::Measure;
        let [first, second] = self.details.operands;
        Site {
            timing: match (gives_back, is_context) {
                (true, _) => Site::AT_ENTRY,
                // These do much more than the others, and a pending return would cut the stacks of all that they call.
                (_, true) => Site::AT_HIT,
                _ => Site::AT_RETURN,
            },
            family: self.action as u8,
            out_pointers: if is_measure { 2 } else { self.has_out_pointer().into() },
            wants_stack: (!gives_back && !is_context && !is_measure).into(),
            event_flags: if is_context || is_measure { EventRecord::CONTEXT } else { 0 },
            operands: [self.subject, self.size, first, second, Operand::UNUSED, Operand::UNUSED],
        }
    }

    fn size_in(&self, capture: &Capture) -> Option<u64> {
        value(capture, 1).filter(|_| self.size != Operand::UNUSED)
    }

    fn placement_in(&self, capture: &Capture) -> Placement {
        value(capture, 2).zip(value(capture, 3)).map_or(Placement::UNKNOWN, |values| (self.details.read)(values.into()))
    }

    pub(crate) fn observe(&self, inner: &Self, record: &EventRecord) -> Observation {
        let failed = record.status != 0;
        let subject = value(&record.outer, 0).filter(|_| !(failed && self.has_out_pointer()));
        let placement = inner.placement_in(&record.inner);
        let (kind, handle) = match self.action {
            Action::SetDevice => return Observation::DeviceChosen(subject.map(|id| id as u32)),
            Action::SetContext => return Observation::DeviceChosen(None),
            Action::Measure if failed || placement.space.is_none() => return Observation::Nothing,
            Action::Measure => {
                let (space, size) = (placement.space, self.size_in(&record.outer));
                let event = Event { space, size, device_free: subject, ..Event::new(Kind::Capacity) };
                return Observation::Event(event, placement.device);
            }
            _ if subject.is_none() && !failed => return Observation::Lost,
            _ if subject == Some(0) => return Observation::Nothing,
            Action::Alloc if placement.is_reservation => (Kind::Reserve, None),
            Action::Alloc => (Kind::Alloc, None),
            Action::Free => (Kind::Free, None),
            Action::AllocHandle => (Kind::Alloc, subject),
            Action::RefHandle => (Kind::Ref, subject),
            Action::FreeHandle => (Kind::Free, subject),
            Action::Reserve => (Kind::Reserve, None),
            Action::Unreserve => (Kind::Unreserve, None),
            Action::Map => (Kind::Map, value(&record.outer, 2)),
            Action::Unmap => (Kind::Unmap, None),
        };
        let kind = match (failed, kind) {
            (false, kind) => kind,
            (true, Kind::Alloc) => Kind::AllocFailed,
            (true, _) => Kind::CallFailed,
        };
        let event = Event {
            layer: Some(Layer::Driver),
            api: Some(self.symbol.into()),
            module: placement.module,
            space: placement.space,
            address: subject,
            size: inner.size_in(&record.inner),
            requested: self.size_in(&record.outer),
            handle,
            status: failed.then_some(record.status),
            ..Event::new(kind)
        };
        Observation::Event(event, placement.device)
    }
}
