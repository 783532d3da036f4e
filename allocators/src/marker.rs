//! Functions whose calls show where a job's steps are.

use memscope_common::{Capture, EventRecord, Operand, Site, VALUES};
use memscope_ledger::{Event, Kind};

use crate::{
    DeviceId, Observation,
    probe::{site_at_hit, value},
};

/// The library of Huawei's marker API.
pub(crate) const MSTX_LIBRARY: &str = "libms_tools_ext.so";

/// The first parameter of a C++ function that returns an object: x86-64 passes the object's address before it.
const AFTER_RESULT: u8 = cfg!(target_arch = "x86_64") as u8;

/// A function that is told the name of what begins.
#[derive(Debug)]
pub struct Marker {
    /// The `name` of its `step` rows.
    pub name: &'static str,
    /// Whether it is called often, and so is probed only together with the pool.
    pub is_frequent: bool,
    /// How its symbol starts, since C++ parameters differ between builds.
    symbol: &'static str,
    /// The first 16 bytes of that name.
    text: [Operand; 2],
    /// How the name of a step starts.
    wanted: &'static [u8],
}

const fn mstx(symbol: &'static str, argument: u8) -> Marker {
    let text = [Operand::field(argument, 0), Operand::field(argument, 8)];
    Marker { name: "mstx", is_frequent: false, symbol, text, wanted: b"step start\0" }
}

static MARKERS: [Marker; 3] = [
    // `torch.optim.Optimizer` names each step for the profiler, whether or not that is running. Both ABIs'
    // `std::string` begin with a pointer to the characters.
    Marker {
        name: "optimizer",
        is_frequent: true,
        symbol: "_ZN5torch8autograd8profiler25record_function_enter_newE",
        text: [Operand::indirect(AFTER_RESULT, 0), Operand::indirect(AFTER_RESULT, 8)],
        wanted: b"Optimizer.step#",
    },
    mstx("mstxRangeStartA", 0),
    mstx("mstxDomainRangeStartA", 1),
];

pub(crate) fn named(symbol: &[u8]) -> Option<&'static Marker> {
    MARKERS.iter().find(|marker| symbol.starts_with(marker.symbol.as_bytes()))
}

/// A `step` row.
pub fn step(name: &str) -> Event {
    Event { name: Some(name.into()), ..Event::new(Kind::Step) }
}

impl Marker {
    pub(crate) fn site(&self) -> Site {
        let mut operands = [Operand::UNUSED; VALUES];
        operands[..2].copy_from_slice(&self.text);
        Site { event_flags: EventRecord::CONTEXT, ..site_at_hit(operands, false) }
    }

    pub(crate) fn observe(&self, capture: &Capture) -> Observation {
        let text = [0, 1].map(|index| value(capture, index).unwrap_or(0).to_ne_bytes());
        if text.as_flattened().starts_with(self.wanted) {
            Observation::Event(step(self.name), DeviceId::Unknown)
        } else {
            Observation::Nothing
        }
    }
}
