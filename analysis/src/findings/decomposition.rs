//! What a process's memory is for, at the end of the trace.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fmt::{self, Display, Formatter},
};

use memscope_ledger::Layer;
use serde::Serialize;

use super::{Holdings, Owners, SHOWN, Whose};
use crate::{
    Bytes, Printable,
    replay::{Context, Place, Replay, cells::Role},
};

/// The tensors of one part of a model, by the names that the process gives them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ModelLayer {
    /// Such as `layers.3`, or `lm_head`.
    pub name: String,
    /// The tensors' own bytes.
    pub bytes: u64,
    /// The same, by owner.
    pub owners: Owners,
}

/// One process's memory in one place. `modules`, and `pool` with `outside_pool`, each add up to `bytes`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Decomposition {
    /// Which.
    #[serde(flatten)]
    pub whose: Whose,
    /// All that it takes, as far as the trace shows.
    pub bytes: u64,
    /// By the driver's module.
    pub modules: Owners,
    /// The pool's segments by owner, with `cached` for what is free in them.
    pub pool: Owners,
    /// The other driver memory by owner.
    pub outside_pool: Owners,
    /// Tensors whose pages have been released. They take no memory.
    pub asleep: Owners,
    /// The bytes of blocks that are no part of a model, by what keeps them alive: the largest few.
    pub holders: Owners,
    /// In the order of their names.
    pub model_layers: Vec<ModelLayer>,
}

/// A name up to its first index, or else its first part.
fn layer_of(name: &str) -> (&str, Option<u64>) {
    let mut end: usize = 0;
    for part in name.split('.') {
        if let Ok(index) = part.parse() {
            return (&name[..end], Some(index));
        }
        end += part.len() + 1;
    }
    let module = name.match_indices('.').map(|(end, _)| &name[..end]).take_while(|start| !is_tensor(start)).last();
    (module.unwrap_or(name), None)
}

/// An optimizer's state is named after its parameter, and so has one part more.
fn is_tensor(name: &str) -> bool {
    matches!(name.rsplit('.').next(), Some("weight" | "bias"))
}

fn model_layers(replay: &Replay, place: Place) -> Vec<ModelLayer> {
    let mut layers = BTreeMap::<(&str, Option<u64>), Owners>::new();
    for (id, tensors) in &replay.tensors {
        let is_here = replay.live.get(id).is_some_and(|block| replay.key_of(block).place == place);
        for tensor in tensors.iter().filter(|_| is_here) {
            if let (Some(name), Some(owner)) = (&tensor.name, &tensor.owner) {
                layers.entry(layer_of(name)).or_default().add(owner, tensor.size);
            }
        }
    }
    let layer = |((start, index), owners): ((&str, Option<u64>), Owners)| {
        let name = index.map_or_else(|| start.into(), |index| format!("{start}{index}"));
        ModelLayer { name, bytes: owners.total(), owners }
    };
    layers.into_iter().map(layer).collect()
}

fn holders(replay: &Replay, place: Place) -> Owners {
    const MAX_HOLDERS: usize = 20;
    let (mut all, mut largest) = (Owners::default(), Owners::default());
    for (id, block) in replay.live.iter().filter(|(_, block)| replay.key_of(block).place == place) {
        replay.holder_of(*id).inspect(|holder| all.add(holder, block.size));
    }
    all.largest_first().into_iter().take(MAX_HOLDERS).for_each(|(holder, bytes)| largest.add(holder, bytes));
    largest
}

impl Decomposition {
    pub(crate) fn all_of(replay: &Replay, context: Context<'_>) -> Vec<Self> {
        let all = replay.devices.iter().map(|(&place, device)| {
            let usage = device.usage();
            let (mut modules, mut asleep) = (Owners::default(), Owners::default());
            for cell in replay.cells.all.iter().filter(|cell| cell.key.place == place) {
                if cell.key.layer == Layer::Driver {
                    modules.add(cell.key.module.as_deref().unwrap_or("unknown"), cell.bytes);
                } else if cell.key.role == Role::Asleep {
                    asleep.add(cell.owner(), cell.bytes);
                }
            }
            // Segments that the trace did not see made, or pages that the pool keeps and has not mapped.
            let bytes = modules.total().max(usage.total());
            modules.add(
                if replay.has_driver_layer || replay.has_existing { "before_attach" } else { "unknown" },
                bytes - modules.total(),
            );
            let outside_pool = Holdings::now(replay, place, Layer::Driver, context).owners;
            let mut pool = Holdings::now(replay, place, Layer::Pool, context).owners;
            pool.add("cached", bytes.saturating_sub(outside_pool.total()).saturating_sub(pool.total()));
            let (whose, model_layers) = (Whose::of(replay, place), model_layers(replay, place));
            Self { whose, bytes, modules, pool, outside_pool, asleep, holders: holders(replay, place), model_layers }
        });
        all.filter(|one| one.bytes > 0 || one.asleep.total() > 0).collect()
    }
}

impl Display for Decomposition {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "  {}: {} ({})", self.whose, Bytes(self.bytes), self.modules)?;
        for (owners, remark) in [(&self.pool, ""), (&self.outside_pool, ", outside the pool")] {
            for (owner, bytes) in owners.largest_first() {
                let percent = bytes as f64 * 100.0 / self.bytes.max(1) as f64;
                writeln!(f, "    {:>10} {percent:>4.0}%  {}{remark}", Bytes(bytes), Printable(owner))?;
            }
        }
        if self.asleep.total() > 0 {
            writeln!(f, "    Asleep, and taking no memory: {}", self.asleep)?;
        }
        if self.holders.total() > 0 {
            writeln!(f, "    Other tensors, by what keeps them alive:")?;
        }
        for (holder, bytes) in self.holders.largest_first().into_iter().take(SHOWN) {
            writeln!(f, "    {:>10}  {}", Bytes(bytes), Printable(holder))?;
        }
        let mut layers: Vec<&ModelLayer> = self.model_layers.iter().collect();
        layers.sort_by_key(|layer| Reverse(layer.bytes));
        if !layers.is_empty() {
            writeln!(f, "    By model layer, largest first:")?;
        }
        for layer in layers.iter().take(2 * SHOWN) {
            writeln!(f, "    {:>10}  {} ({})", Bytes(layer.bytes), Printable(&layer.name), layer.owners)?;
        }
        match layers.get(2 * SHOWN..).unwrap_or_default() {
            [] => Ok(()),
            rest => writeln!(
                f,
                "    {:>10}  ({} more)",
                Bytes(crate::sum(rest.iter().map(|layer| layer.bytes))),
                rest.len()
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::layer_of;

    #[test]
    fn tensors_are_grouped_by_their_first_index_or_their_module() {
        assert_eq!(layer_of("model.layers.13.mlp.0.weight.exp_avg"), ("model.layers.", Some(13)));
        assert_eq!(layer_of("0.weight"), ("", Some(0)));
        assert_eq!(layer_of("model.norm.weight"), ("model.norm", None));
        assert_eq!(layer_of("model.norm.weight.exp_avg"), ("model.norm", None));
        assert_eq!(layer_of("weight"), ("weight", None));
    }
}
