//! The most that was in use, and how much room that left.

use std::fmt::{self, Display, Formatter};

use memscope_ledger::{Layer, Named as _, Space};
use serde::Serialize;

use super::{Holdings, When, Whose};
use crate::{
    Bytes, Location,
    replay::{Context, Replay, cells::Cell},
};

/// What a server's profile run did not foresee.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct AfterProfile {
    /// The most that was in use during that run.
    pub profile_peak_bytes: u64,
    /// Allocated after it: in the pool and live at the peak, or outside the pool and live at the end.
    #[serde(flatten)]
    pub holdings: Holdings,
}

/// One process's peak on one device.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Peak {
    /// Which.
    #[serde(flatten)]
    pub whose: Whose,
    /// When it was first reached.
    #[serde(flatten)]
    pub when: When,
    /// The allocation that reached it.
    #[serde(flatten)]
    pub location: Location,
    /// `pool`, or `driver` for a process without one.
    pub layer: &'static str,
    /// In use in that layer.
    pub bytes: u64,
    /// What the pool held from the driver then.
    pub reserved_bytes: u64,
    /// The driver memory outside the pool then.
    pub outside_pool_bytes: u64,
    /// The device's size, if known.
    pub capacity_bytes: Option<u64>,
    /// How much more could have been allocated, had the pool wasted nothing.
    pub headroom_bytes: Option<u64>,
    /// What was live.
    #[serde(flatten)]
    pub holdings: Holdings,
    /// For a server whose start-up is in the trace.
    pub after_profile: Option<AfterProfile>,
}

impl Peak {
    pub(crate) fn all_of(replay: &Replay, context: Context<'_>) -> Vec<Self> {
        let devices = replay.devices.iter().filter(|((space, _), _)| *space == Space::Device);
        let peaks = devices.map(|(&place, device)| {
            let layer = device.main_layer();
            let peak = device.peak(layer);
            let at_peak = |cell: &Cell| if cell.key.layer == layer { cell.bytes_at_peak(peak.number) } else { 0 };
            let after_profile = device.profile.map(|(profile_peak_bytes, ended)| {
                let bytes = |cell: &Cell| match cell.key.layer {
                    _ if cell.since <= ended => 0,
                    Layer::Driver if layer == Layer::Pool => cell.bytes,
                    _ => at_peak(cell),
                };
                AfterProfile { profile_peak_bytes, holdings: Holdings::of(replay, place, context, bytes) }
            });
            Self {
                whose: Whose::of(replay, place),
                when: When::of(replay, peak.ts_ns, peak.clock, peak.stack, context),
                location: context.stacks.location(context.stacks[peak.stack].location),
                layer: layer.name(),
                bytes: peak.usage.of(layer),
                reserved_bytes: peak.usage.reserved(),
                outside_pool_bytes: peak.usage.outside,
                capacity_bytes: context.options.device_memory.or(device.capacity),
                headroom_bytes: device.headroom(context.options.device_memory),
                holdings: Holdings::of(replay, place, context, at_peak).making_up(peak.usage.of(layer)),
                after_profile,
            }
        });
        peaks.filter(|peak| peak.bytes > 0).collect()
    }

    pub(crate) fn headline(&self) -> String {
        let room = self.headroom_bytes.map(|bytes| format!(", with {} to spare", Bytes(bytes))).unwrap_or_default();
        format!("Peak: {} {}{room} ({}).", Bytes(self.bytes), self.when, self.whose)
    }
}

impl Display for Peak {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "  {}", self.headline())?;
        if self.location != Location::default() {
            writeln!(f, "    Reached by {}", self.location)?;
        }
        self.holdings.write(f, "Live then")?;
        self.after_profile.iter().try_for_each(|after| {
            let title = format!("Allocated after the profile run, which peaked at {}", Bytes(after.profile_peak_bytes));
            after.holdings.write(f, &title)
        })
    }
}
