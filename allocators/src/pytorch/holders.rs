//! What keeps a tensor alive, in the words of the program: `train.py: global history (list, 4,012 tensors)`.
//!
//! Of the containers on a path to the tensor, the holder is the one with the most items that lead to tensors, since
//! that is the one that grows. If there is none, it is the variable or attribute that refers to the tensor itself.

use std::{cmp::Reverse, iter};

use foldhash::{HashMap, HashSet};
use memscope_ledger::Text;
use memscope_symbols::python::heap::{Graph, Heap, Link, Referrer, Shape};

use super::{Extent, Label, tensor::Tensors};

/// How far from a tensor its holder may be, and a holder from a name.
const MAX_STEPS: usize = 6;
const MAX_REFERENCES: usize = 1 << 21;
const MAX_NAME_CHARACTERS: usize = 60;

/// A node's index, and a reference from it.
type Step = (u32, Link);

/// One reference to a tensor.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Held {
    pub extent: Extent,
    from: Step,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    tensors: usize,
    /// How many of its references lead to them.
    branches: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Holder {
    Container(u32),
    Variable(Step),
}

pub(super) fn read(heap: &mut Heap<'_>, tensors: &mut Tensors, graph: &Graph) -> Vec<Held> {
    let mut held = Vec::new();
    for &node in &graph.referrers {
        for (link, object) in heap.references(graph.nodes[node as usize].referrer) {
            if held.len() == MAX_REFERENCES {
                heap.has_met_limit = true;
                return held;
            }
            held.extend(tensors.extent(heap, object).map(|extent| Held { extent, from: (node, link) }));
        }
    }
    held
}

/// One label for each tensor that has a holder.
pub(super) fn describe(heap: &mut Heap<'_>, graph: &Graph, held: &[Held]) -> Vec<Label> {
    let mut paths = Paths { heap, graph, counts: HashMap::default(), shapes: HashMap::default() };
    held.iter().for_each(|held| paths.count(held.from.0));
    let mut choices: Vec<_> = held.iter().map(|held| (paths.holder(held.from), held.extent)).collect();
    // Among equals the walk's order stands, which has `__main__` first.
    choices.sort_by_key(|((branches, _), _)| Reverse(*branches));

    let (mut texts, mut labelled) = (HashMap::default(), HashSet::default());
    let label = |((_, holder), extent)| {
        let holder: Text = texts.entry(holder).or_insert_with(|| paths.text(holder)).clone()?;
        labelled.insert(extent).then_some(Label { extent, name: None, owner: None, holder: Some(holder) })
    };
    choices.into_iter().filter_map(label).collect()
}

struct Paths<'p, 'a> {
    heap: &'p mut Heap<'a>,
    graph: &'p Graph,
    counts: HashMap<u32, Counts>,
    /// Whether each node is a container, and whether it is a `torch.nn.Module`.
    shapes: HashMap<u32, (bool, bool)>,
}

impl<'p> Paths<'p, '_> {
    /// `node`, and those through which it was reached.
    fn ancestors(&self, node: u32) -> impl Iterator<Item = u32> + use<'p> {
        let nodes = &self.graph.nodes;
        iter::successors(Some(node), |&node| nodes[node as usize].parent.map(|(parent, _)| parent)).take(MAX_STEPS)
    }

    fn count(&mut self, referrer: u32) {
        let mut is_new_branch = true;
        for node in self.ancestors(referrer) {
            let counts = self.counts.entry(node).or_default();
            counts.branches += usize::from(is_new_branch);
            is_new_branch = counts.tensors == 0;
            counts.tensors += 1;
        }
    }

    /// With its number of branches.
    fn holder(&mut self, from: Step) -> (usize, Holder) {
        let mut best = (0, Holder::Variable(from));
        for node in self.ancestors(from.0) {
            let (is_container, is_model) = *self.shapes.entry(node).or_insert_with(|| {
                let Referrer::Object(object) = self.graph.nodes[node as usize].referrer else { return (false, false) };
                let class = self.heap.class_of(object);
                class.map_or((false, false), |class| (class.shape.is_container(), class.derives_from("Module")))
            });
            // What each layer keeps is the layer's doing, and not that of the list of layers.
            if is_model {
                break;
            }
            let branches = self.counts.get(&node).map_or(0, |counts| counts.branches);
            // A container with one branch counts only if it is the tensor's own.
            if is_container && branches > best.0 && (branches > 1 || node == from.0) {
                best = (branches, Holder::Container(node));
            }
        }
        best
    }

    fn text(&mut self, holder: Holder) -> Option<Text> {
        let text = match holder {
            Holder::Variable(step) => format!("{} (tensor)", self.path(step)?),
            Holder::Container(index) => {
                let (node, count) = (self.graph.nodes[index as usize], self.counts.get(&index)?.tensors);
                let Referrer::Object(object) = node.referrer else { return None };
                let (path, class) = (self.path(node.parent?)?, self.heap.class_of(object)?);
                format!("{path} ({}, {} tensor{})", class.name(), grouped(count), if count == 1 { "" } else { "s" })
            }
        };
        Some(text.into())
    }

    /// The nearest name above a reference, and the subscripts from there down to it.
    fn path(&mut self, (mut node, mut link): Step) -> Option<String> {
        let mut subscripts = String::new();
        for _ in 0..MAX_STEPS {
            let (referrer, name) = (self.graph.nodes[node as usize].referrer, self.heap.name_of(link).map(shortened));
            let subscript = match (link, name) {
                (Link::Named(_) | Link::Slot(_), name) => return Some(self.place(referrer, &name?)? + &subscripts),
                (_, Some(key)) => format!("['{key}']"),
                _ if self.shape(referrer) == Some(Shape::Cell) => String::new(),
                _ => "[…]".to_owned(),
            };
            subscripts.insert_str(0, &subscript);
            (node, link) = self.graph.nodes[node as usize].parent?;
        }
        None
    }

    fn shape(&mut self, referrer: Referrer) -> Option<Shape> {
        let Referrer::Object(object) = referrer else { return None };
        Some(self.heap.class_of(object)?.shape)
    }

    fn place(&mut self, referrer: Referrer, name: &str) -> Option<String> {
        let object = match referrer {
            Referrer::Object(object) => object,
            Referrer::Frame { code, .. } => {
                let (file, function) = self.heap.code_names(code)?;
                return Some(format!("{}: local {name} in {}", file_name(&file), shortened(function)));
            }
        };
        let class = self.heap.class_of(object)?;
        Some(match class.shape {
            Shape::Module => {
                let mut text = |name| self.heap.attribute(object, name).and_then(|value| self.heap.text(value));
                format!("{}: global {name}", file_name(&text("__file__").or_else(|| text("__name__"))?))
            }
            Shape::Type => format!("{}.{name}", self.heap.class_at(object)?.name()),
            _ => format!("{}.{name}", class.name()),
        })
    }
}

fn shortened(name: String) -> String {
    match name.char_indices().nth(MAX_NAME_CHARACTERS) {
        Some((end, _)) => format!("{}…", &name[..end]),
        None => name,
    }
}

/// The last part of a path, and for a package the one before it too.
fn file_name(path: &str) -> String {
    let mut parts = path.rsplit('/');
    shortened(match (parts.next().unwrap_or_default(), parts.next()) {
        (name @ "__init__.py", Some(package)) => format!("{package}/{name}"),
        (name, _) => name.to_owned(),
    })
}

/// As in 4,012.
fn grouped(count: usize) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", grouped(count / 1000), count % 1000) }
}
