//! Every live block, for programs.

use memscope_ledger::{Named as _, Text};
use serde::Serialize;

use super::Whose;
use crate::{
    Location,
    replay::{Context, Replay, cells::Role},
};

/// A block that is live at the end of the trace, other than a pool's segment.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LiveBlock {
    /// Whose.
    #[serde(flatten)]
    pub whose: Whose,
    /// `pool` or `driver`.
    pub layer: &'static str,
    /// Its address, or its physical handle.
    pub address: u64,
    /// Its bytes.
    pub size: u64,
    /// Its label.
    pub owner: String,
    /// Its pages have been released.
    pub asleep: bool,
    /// The tensors in it, as far as their names were found.
    pub names: Vec<Text>,
    /// Where it was made.
    #[serde(flatten)]
    pub location: Location,
}

impl LiveBlock {
    pub(crate) fn all_of(replay: &Replay, context: Context<'_>) -> Vec<Self> {
        let blocks = replay.live.iter().filter(|(_, block)| replay.key_of(block).role != Role::Segment);
        let all = blocks.map(|(id, block)| {
            let cell = &replay.cells.all[block.cell as usize];
            Self {
                whose: Whose::of(replay, cell.key.place),
                layer: cell.key.layer.name(),
                address: block.address,
                size: block.size,
                owner: cell.owner().into(),
                asleep: cell.key.role == Role::Asleep,
                names: replay.tensors.get(id).into_iter().flatten().filter_map(|tensor| tensor.name.clone()).collect(),
                location: context.stacks.location(context.stacks[cell.key.stack].location),
            }
        });
        all.collect()
    }
}
