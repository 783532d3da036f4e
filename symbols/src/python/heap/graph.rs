//! A breadth-first walk over all that can be reached, which keeps a shortest path to each object.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};

use super::{Class, Heap, Link, Referrer, Shape, class::Attributes, layout::fixed::OB_SIZE};

/// About 250 MiB in all.
const MAX_NODES: usize = 3 << 20;
/// Larger containers are left until last, so that a data set cannot use up the time before a model is found.
const LARGE_CONTAINER: u64 = 10_000;

/// What the caller wants to know about the instances of a class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Nothing.
    None,
    /// Which they are.
    Instances,
    /// What refers to them. They are not looked into.
    Referrers,
}

/// Something that was reached.
#[derive(Clone, Copy, Debug)]
pub struct Node {
    /// What it is.
    pub referrer: Referrer,
    /// The index of the node that it was first reached from, and how. Roots have none.
    pub parent: Option<(u32, Link)>,
}

/// What a walk found.
#[derive(Default)]
pub struct Graph {
    /// Parents come before their children.
    pub nodes: Vec<Node>,
    /// The objects of [`Interest::Instances`].
    pub instances: Vec<u64>,
    /// The indices of the nodes that refer to an object of [`Interest::Referrers`].
    pub referrers: Vec<u32>,
}

struct Walk<'h, 'a, F> {
    heap: &'h mut Heap<'a>,
    ask: F,
    /// By class.
    interests: HashMap<u64, Interest>,
    graph: Graph,
    seen: HashSet<u64>,
    queue: VecDeque<u32>,
    large: VecDeque<u32>,
}

impl Graph {
    /// Walks until the heap's deadline. `runtime` is the address of `_PyRuntime`; `None` means that no interpreter
    /// was found there.
    pub fn walk(heap: &mut Heap<'_>, runtime: u64, interest: impl Fn(&Class) -> Interest) -> Option<Self> {
        let roots = heap.roots(runtime)?;
        let (interests, graph, seen, queue, large) = Default::default();
        let mut walk = Walk { heap, ask: interest, interests, graph, seen, queue, large };
        roots.into_iter().for_each(|root| walk.add_root(root));
        while let Some(index) = walk.queue.pop_front().or_else(|| walk.large.pop_front())
            && !walk.heap.memory.is_late()
        {
            walk.expand(index);
        }
        Some(walk.graph)
    }
}

impl<F: Fn(&Class) -> Interest> Walk<'_, '_, F> {
    fn add_root(&mut self, referrer: Referrer) {
        if let Referrer::Object(module) = referrer {
            let Some(class) = self.heap.class_of(module).filter(|_| self.seen.insert(module)) else { return };
            // Its globals would otherwise be met again, as a plain dictionary.
            if let Attributes::Dictionary(offset) = class.attributes {
                self.seen.extend(self.heap.memory.word(module, offset));
            }
        }
        self.add(Node { referrer, parent: None }, false);
    }

    fn add(&mut self, node: Node, is_large: bool) {
        let queue = if is_large { &mut self.large } else { &mut self.queue };
        queue.push_back(self.graph.nodes.len() as u32);
        self.graph.nodes.push(node);
    }

    fn expand(&mut self, index: u32) {
        let mut references = self.heap.references(self.graph.nodes[index as usize].referrer);
        if references.len() as u64 > LARGE_CONTAINER {
            // Neighbours share pages, and so do the objects that they refer to.
            references.sort_unstable_by_key(|(_, object)| *object);
        }
        for (link, object) in references {
            let class = self.heap.class_of(object);
            let Some(class) = self.heap.expect(class) else { continue };
            let interest = *self.interests.entry(class.address).or_insert_with(|| (self.ask)(&class));
            if interest == Interest::Referrers {
                if self.graph.referrers.last() != Some(&index) {
                    self.graph.referrers.push(index);
                }
            } else if self.graph.nodes.len() >= MAX_NODES {
                self.heap.has_met_limit = true;
            } else if !class.is_leaf() && self.seen.insert(object) {
                self.graph.instances.extend((interest == Interest::Instances).then_some(object));
                let is_large = self.is_large(object, class.shape);
                self.add(Node { referrer: Referrer::Object(object), parent: Some((index, link)) }, is_large);
            }
        }
    }

    /// Every container has its length, or for a set nearly that, in the same place.
    fn is_large(&mut self, object: u64, shape: Shape) -> bool {
        shape.is_container() && self.heap.memory.word(object, OB_SIZE).is_some_and(|length| length > LARGE_CONTAINER)
    }
}
