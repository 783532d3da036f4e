//! Some live memory, by owner and by line.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fmt::{self, Display, Formatter},
};

use memscope_ledger::Layer;
use serde::Serialize;

use super::SHOWN;
use crate::{
    Bytes, Location, adjust,
    replay::{
        Context, Place, Replay,
        cells::{Cell, Role},
    },
    sum,
};

/// How many lines are kept.
const MAX_LINES: usize = 20;

/// Bytes by label.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Owners(pub BTreeMap<String, u64>);

impl Owners {
    pub(crate) fn add(&mut self, owner: &str, bytes: u64) {
        if bytes > 0 {
            adjust(self.0.entry(owner.into()).or_default(), bytes, true);
        }
    }

    /// All of them together.
    pub fn total(&self) -> u64 {
        sum(self.0.values().copied())
    }

    pub(crate) fn largest_first(&self) -> Vec<(&str, u64)> {
        let mut owners: Vec<(&str, u64)> = self.0.iter().map(|(owner, bytes)| (owner.as_str(), *bytes)).collect();
        owners.sort_by_key(|(_, bytes)| Reverse(*bytes));
        owners
    }
}

impl Display for Owners {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let parts = self.largest_first().into_iter().filter(|(_, bytes)| *bytes > 0);
        let parts: Vec<String> =
            parts.map(|(owner, bytes)| format!("{} {}", crate::Printable(owner), Bytes(bytes))).collect();
        f.write_str(&if parts.is_empty() { "nothing".into() } else { parts.join(", ") })
    }
}

/// What one line holds for one owner.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Share {
    /// The line.
    #[serde(flatten)]
    pub location: Location,
    /// The label.
    pub owner: String,
    /// How much.
    pub bytes: u64,
}

/// Live memory at some moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Holdings {
    /// All of it.
    pub owners: Owners,
    /// The largest shares that have a line.
    pub lines: Vec<Share>,
}

impl Holdings {
    /// What is in use in one place: `bytes` says how much of each cell counts.
    pub(crate) fn of(replay: &Replay, place: Place, context: Context<'_>, bytes: impl Fn(&Cell) -> u64) -> Self {
        let (mut owners, mut lines) = (Owners::default(), BTreeMap::<(u32, &str), u64>::new());
        for cell in replay.cells.all.iter().filter(|cell| (cell.key.place, cell.key.role) == (place, Role::InUse)) {
            let (bytes, line) = (bytes(cell), context.stacks[cell.key.stack].line);
            owners.add(cell.owner(), bytes);
            if bytes > 0 && line != 0 {
                adjust(lines.entry((line, cell.owner())).or_default(), bytes, true);
            }
        }
        let mut lines: Vec<_> = lines.into_iter().collect();
        lines.sort_by_key(|(_, bytes)| Reverse(*bytes));
        let share = |((line, owner), bytes): ((u32, &str), u64)| Share {
            location: context.stacks.location(line),
            owner: owner.into(),
            bytes,
        };
        Self { owners, lines: lines.into_iter().take(MAX_LINES).map(share).collect() }
    }

    /// What one layer has in use now.
    pub(crate) fn now(replay: &Replay, place: Place, layer: Layer, context: Context<'_>) -> Self {
        let holdings = Self::of(replay, place, context, |cell| if cell.key.layer == layer { cell.bytes } else { 0 });
        holdings.making_up(replay.devices.get(&place).map_or(0, |device| device.usage().of(layer)))
    }

    /// A pool's own total also covers blocks that the trace never saw.
    pub(crate) fn making_up(mut self, total: u64) -> Self {
        self.owners.add("before_attach", total.saturating_sub(self.owners.total()));
        self
    }

    pub(crate) fn write(&self, f: &mut Formatter<'_>, title: &str) -> fmt::Result {
        if self.owners.total() > 0 {
            writeln!(f, "    {title}: {}", self.owners)?;
        }
        let mut shown = self.lines.iter().take(SHOWN);
        shown.try_for_each(|share| {
            writeln!(f, "    {:>10}  {} [{}]", Bytes(share.bytes), share.location, crate::Printable(&share.owner))
        })
    }
}
