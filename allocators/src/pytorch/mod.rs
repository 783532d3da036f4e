//! PyTorch's tensors among a process's Python objects: what each is for, what it is called, and what holds it.

mod holders;
mod owners;
mod tensor;

use std::time::{Duration, Instant};

use foldhash::HashSet;
use memscope_ledger::{Event, Kind, Text};
use memscope_symbols::{
    Memory, ReadAt,
    python::{
        Version,
        heap::{Class, Graph, Heap, Interest},
    },
};

pub use self::tensor::Extent;
use self::tensor::Tensors;

/// What a tensor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    /// A parameter of a module or an optimizer.
    Weight,
    /// A parameter's `grad`.
    Gradient,
    /// What an optimizer keeps for a parameter.
    OptimizerState,
    /// A module's registered buffer.
    Buffer,
}

impl Owner {
    fn name(self) -> &'static str {
        match self {
            Self::Weight => "weight",
            Self::Gradient => "gradient",
            Self::OptimizerState => "optimizer_state",
            Self::Buffer => "buffer",
        }
    }
}

/// What is known of one tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    /// Its memory.
    pub extent: Extent,
    /// As `named_parameters()` would give it.
    pub name: Option<Text>,
    /// See [`Owner`].
    pub owner: Option<Owner>,
    /// What keeps it alive, if it has no owner.
    pub holder: Option<Text>,
}

impl Label {
    /// Its row. The ledger adds its block and device.
    pub fn into_event(self) -> Event {
        let Self { extent, name, owner, holder } = self;
        let (address, size, owner) = (Some(extent.block), Some(extent.bytes), owner.map(|owner| owner.name().into()));
        Event { address, size, name, owner, holder, ..Event::new(Kind::Label) }
    }
}

/// The tensors of one process.
#[derive(Debug, Default)]
pub struct Labels {
    /// Each was read twice, with the same result.
    pub found: Vec<Label>,
    /// Time or room ran out.
    pub is_cut_short: bool,
    /// Objects changed or vanished meanwhile.
    pub has_met_change: bool,
}

/// There is no interpreter state where there should be one.
#[derive(Debug, thiserror::Error)]
#[error("its Python interpreter's modules were not found")]
pub struct NoInterpreter;

/// A process whose modules, optimizers and references to tensors have been found.
pub struct Survey<'a> {
    heap: Heap<'a>,
    graph: Graph,
    limit: Duration,
}

impl<'a> Survey<'a> {
    /// Walks all objects, which is most of the work. `runtime` is the address of `_PyRuntime`. This may take half of
    /// `limit`, and [`Survey::labels`] the other half.
    pub fn take(
        memory: &'a dyn ReadAt,
        version: &'static Version,
        runtime: u64,
        limit: Duration,
    ) -> Result<Self, NoInterpreter> {
        let mut heap = Heap::new(Memory::cached(memory, Instant::now() + limit / 2), version);
        let graph = Graph::walk(&mut heap, runtime, interest);
        let graph = graph.or_else(|| heap.memory.is_late().then(Graph::default)).ok_or(NoInterpreter)?;
        Ok(Self { heap, graph, limit })
    }

    /// Reads the tensors themselves. Nothing about them is taken from before this call, so a label is true of a
    /// block that is live from its start to its end.
    pub fn labels(self) -> Labels {
        let Self { mut heap, graph, limit } = self;
        let (mut tensors, mut is_cut_short) = (Tensors::default(), heap.memory.is_late());
        // A tensor that is freed between two of the pointers to its storage would give its name to another's block.
        let [(mut owned, mut held), (owned_again, held_again)] = [(); 2].map(|()| {
            heap.memory.restart(Instant::now() + limit / 4);
            let owned = owners::read(&mut heap, &mut tensors, &graph.instances);
            let held = holders::read(&mut heap, &mut tensors, &graph);
            is_cut_short |= heap.memory.is_late();
            (owned, held)
        });
        let differs = keep_common(&mut owned, &owned_again) | keep_common(&mut held, &held_again);

        let owned_blocks: HashSet<u64> = owned.iter().chain(&owned_again).map(|label| label.extent.block).collect();
        held.retain(|held| !owned_blocks.contains(&held.extent.block));
        heap.memory.restart(Instant::now() + limit / 4);
        owned.extend(holders::describe(&mut heap, &graph, &held));
        Labels {
            found: owned,
            has_met_change: heap.has_met_change || (differs && !is_cut_short),
            is_cut_short: is_cut_short || heap.has_met_limit || heap.memory.is_late(),
        }
    }
}

fn interest(class: &Class) -> Interest {
    match () {
        () if tensor::is_tensor(class) => Interest::Referrers,
        () if owners::ROLES.iter().any(|role| class.derives_from(role)) => Interest::Instances,
        () => Interest::None,
    }
}

/// Says whether they differed.
fn keep_common<T: Eq + std::hash::Hash>(first: &mut Vec<T>, second: &[T]) -> bool {
    if first == second {
        return false;
    }
    let second: HashSet<&T> = second.iter().collect();
    first.retain(|item| second.contains(item));
    true
}
