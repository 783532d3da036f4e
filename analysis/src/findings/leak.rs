//! Call sites whose live bytes keep growing.

use std::{
    collections::BTreeMap,
    fmt::{self, Display, Formatter},
};

use memscope_ledger::{Named as _, Space, Text};
use serde::Serialize;

use super::{
    Whose,
    suspicion::{Objection, growth_of, object, object_without_steps},
    write_stack,
};
use crate::{
    Bytes, Location, Printable, adjust,
    format::{Counted, Seconds},
    replay::{Context, Live, Replay, floor::Growth},
    seconds, sum,
};

/// A call site whose live bytes keep growing.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Leak {
    /// Where the memory is.
    #[serde(flatten)]
    pub whose: Whose,
    /// The line that allocates it.
    #[serde(flatten)]
    pub location: Location,
    /// `pool` or `driver`.
    pub layer: &'static str,
    /// The entry point or pool.
    pub api: Option<Text>,
    /// The label of most of it.
    pub owner: String,
    /// What the site holds at the end.
    pub bytes: u64,
    /// In how many blocks.
    pub blocks: u64,
    /// By how much it grew after the first quarter of its life. Leaks are ranked by this.
    pub growth_bytes: u64,
    /// Its rate over that time.
    pub bytes_per_step: Option<u64>,
    /// Likewise.
    pub bytes_per_hour: Option<u64>,
    /// The age of its oldest block.
    pub age_s: f64,
    /// At this rate, if the device's size is known.
    pub seconds_until_full: Option<f64>,
    /// What keeps most of its tensors alive, if that was found.
    pub holder: Option<Text>,
    /// Why it may be no leak, if it may be none.
    pub doubt: Option<&'static str>,
    /// There is no doubt.
    pub certain: bool,
    /// The stack that grew most, innermost first.
    pub stack: Vec<Location>,
    /// That stack's id, as a decimal string.
    pub stack_id: Option<String>,
}

fn most<T: Ord>(weights: impl Iterator<Item = (T, u64)>) -> Option<T> {
    let mut totals = BTreeMap::<T, u64>::new();
    weights.for_each(|(item, weight)| adjust(totals.entry(item).or_default(), weight, true));
    totals.into_iter().max_by_key(|(_, total)| *total).map(|(item, _)| item)
}

impl Leak {
    /// Worst first. `end_ns` is when the recording ended.
    pub(crate) fn all_of(replay: &Replay, end_ns: i64, context: Context<'_>) -> Vec<Self> {
        let end_ns = replay.exited.unwrap_or(end_ns);
        let sites = (0u32..).zip(&replay.sites.all);
        let mut growing: BTreeMap<u32, _> =
            sites.filter_map(|(index, site)| Some((index, (growth_of(&site.floor, replay)?, Vec::new())))).collect();
        for (id, block) in &replay.live {
            if let Some((_, blocks)) = block.site.and_then(|site| growing.get_mut(&site)) {
                blocks.push((*id, block));
            }
        }
        growing
            .into_values()
            .filter_map(|(growth, blocks)| Self::of(replay, growth, &blocks, end_ns, context))
            .collect()
    }

    fn of(
        replay: &Replay,
        (growth, is_by_steps): (Growth, bool),
        blocks: &[(u64, &Live)],
        end_ns: i64,
        context: Context<'_>,
    ) -> Option<Self> {
        let recent: Vec<_> = blocks.iter().copied().filter(|(_, block)| block.clock >= growth.from.clock).collect();
        let cell = &replay.cells.all[most(recent.iter().map(|(_, block)| (block.cell, block.size)))? as usize];
        let (key, stack) = (&cell.key, &context.stacks[cell.key.stack]);
        let has_gap = blocks.iter().any(|(id, _)| *id < replay.last_gap);
        let objections = [
            has_gap.then_some(Objection::Doubt("events were lost, and the frees of these blocks may be among them")),
            object(replay, &growth, cell, &recent, context),
            if is_by_steps { None } else { object_without_steps(replay, &growth, cell, end_ns, context) },
        ];
        let mut doubt = None;
        for objection in objections.into_iter().flatten() {
            let Objection::Doubt(reason) = objection else { return None };
            doubt = doubt.or(Some(reason));
        }
        let steps = replay.steps.best().map(|steps| steps.passed(growth.to.clock) - steps.passed(growth.from.clock));
        let bytes_per_hour = growth.bytes_per_hour();
        let headroom = replay.devices.get(&key.place).and_then(|device| device.headroom(context.options.device_memory));
        let until_full = headroom.zip(bytes_per_hour).filter(|(_, rate)| *rate > 0 && key.place.0 == Space::Device);
        let holders = recent.iter().filter_map(|(id, block)| Some((replay.holder_of(*id)?.clone(), block.size)));
        Some(Self {
            whose: Whose::of(replay, key.place),
            location: context.stacks.location(stack.line),
            layer: key.layer.name(),
            api: key.api.clone(),
            owner: cell.owner().into(),
            bytes: sum(blocks.iter().map(|(_, block)| block.size)),
            blocks: blocks.len() as u64,
            growth_bytes: growth.bytes(),
            bytes_per_step: steps.and_then(|steps| growth.bytes().checked_div(steps)),
            bytes_per_hour,
            age_s: seconds(blocks.iter().map(|(_, block)| block.ts_ns).min()?, end_ns),
            seconds_until_full: until_full.map(|(headroom, rate)| headroom as f64 / rate as f64 * 3600.0),
            holder: most(holders),
            doubt,
            certain: doubt.is_none(),
            stack: context.stacks.frames(key.stack),
            stack_id: stack.id.map(|id| (id as i64).to_string()),
        })
    }

    pub(crate) fn headline(&self) -> String {
        let rate = match (self.bytes_per_step, self.bytes_per_hour) {
            (Some(step), _) => format!(", growing by {} a step", Bytes(step)),
            (None, Some(hour)) => format!(", growing by {} an hour", Bytes(hour)),
            (None, None) => ", growing".into(),
        };
        let kind = if self.certain { "Leak" } else { "Possible leak" };
        format!("{kind}: {} holds {}{rate} ({}).", self.location, Bytes(self.bytes), self.whose)
    }
}

impl Display for Leak {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "  {}", self.location)?;
        write_stack(f, &self.stack, &self.location)?;
        let (blocks, api) = (Counted(self.blocks, "block"), Printable(self.api.as_deref().unwrap_or(self.layer)));
        writeln!(
            f,
            "    {} in {blocks} from {api}, the oldest {} old ({})",
            Bytes(self.bytes),
            Seconds(self.age_s),
            self.whose
        )?;
        let rates =
            [self.bytes_per_step.map(|rate| (rate, "a step")), self.bytes_per_hour.map(|rate| (rate, "an hour"))];
        let rates: Vec<String> =
            rates.into_iter().flatten().map(|(rate, unit)| format!("{} {unit}", Bytes(rate))).collect();
        if !rates.is_empty() {
            write!(f, "    Grows by {}", rates.join(", "))?;
            self.seconds_until_full
                .iter()
                .try_for_each(|time| write!(f, "; the device is full in {}", Seconds(*time)))?;
            writeln!(f)?;
        }
        self.holder.iter().try_for_each(|holder| writeln!(f, "    Kept alive by {}", Printable(holder)))?;
        self.doubt.iter().try_for_each(|doubt| writeln!(f, "    Not certain: {doubt}"))
    }
}
