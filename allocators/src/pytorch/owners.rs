//! The tensors of modules and optimizers, under the names that `named_parameters()` gives.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use memscope_ledger::Text;
use memscope_symbols::python::heap::{Heap, Link, Reference};

use super::{Extent, Label, Owner, tensor::Tensors};

const MODULE: &str = "Module";
const OPTIMIZER: &str = "Optimizer";
/// FSDP2 keeps a parameter's shard here while the module has the whole of it.
const SHARD: &str = "FSDPParam";

/// The classes whose instances [`read`] wants.
pub(super) const ROLES: [&str; 3] = [MODULE, OPTIMIZER, SHARD];

const MAX_NAME_BYTES: usize = 512;
const MAX_LABELS: usize = 1 << 19;

struct Reader<'r, 'a> {
    heap: &'r mut Heap<'a>,
    tensors: &'r mut Tensors,
    module_names: HashMap<u64, Text>,
    /// By the parameter's object.
    parameter_names: HashMap<u64, Option<Text>>,
    /// A tensor that has several names keeps its first.
    labelled: HashSet<Extent>,
    labels: Vec<Label>,
}

pub(super) fn read(heap: &mut Heap<'_>, tensors: &mut Tensors, instances: &[u64]) -> Vec<Label> {
    let [modules, optimizers, shards] = ROLES.map(|role| {
        let has_role = |&object: &u64| heap.class_of(object).is_some_and(|class| class.derives_from(role));
        instances.iter().copied().filter(has_role).collect::<Vec<_>>()
    });
    let (module_names, parameter_names, labelled, labels) = Default::default();
    let mut reader = Reader { heap, tensors, module_names, parameter_names, labelled, labels };
    for root in reader.roots_first(&modules) {
        reader.model(root);
    }
    for shard in shards {
        reader.shard(shard);
    }
    optimizers.into_iter().for_each(|optimizer| reader.optimizer(optimizer));
    reader.labels
}

fn join(prefix: &str, name: &str) -> Text {
    let whole = if prefix.is_empty() { name.to_owned() } else { format!("{prefix}.{name}") };
    whole[..whole.floor_char_boundary(MAX_NAME_BYTES)].into()
}

impl Reader<'_, '_> {
    /// What is in the container that has this name or key.
    fn items(&mut self, references: &[Reference], name: &str) -> Vec<Reference> {
        self.heap.find(references, name).map(|container| self.heap.items(container)).unwrap_or_default()
    }

    fn children(&mut self, module: u64) -> Vec<Reference> {
        let attributes = self.heap.attributes(module);
        self.items(&attributes, "_modules")
    }

    /// Those that are no other's child, the largest first so that a model names the layers that it shares with some
    /// helper; and then the rest, for the sake of a model that is its own descendant.
    fn roots_first(&mut self, modules: &[u64]) -> Vec<u64> {
        let is_child: HashSet<u64> =
            modules.iter().flat_map(|&module| self.children(module)).map(|(_, child)| child).collect();
        let mut ordered = modules.to_vec();
        ordered.sort_by_cached_key(|&module| Reverse(if is_child.contains(&module) { 0 } else { self.size(module) }));
        ordered
    }

    fn size(&mut self, root: u64) -> usize {
        let (mut seen, mut waiting) = (HashSet::from_iter([root]), vec![root]);
        while let Some(module) = waiting.pop() {
            waiting
                .extend(self.children(module).into_iter().map(|(_, child)| child).filter(|&child| seen.insert(child)));
        }
        seen.len()
    }

    fn model(&mut self, root: u64) {
        let mut waiting = vec![(root, Text::from(""))];
        while let Some((module, prefix)) = waiting.pop() {
            if self.module_names.contains_key(&module) {
                continue;
            }
            if self.module_names.len() + waiting.len() > MAX_LABELS {
                self.heap.has_met_limit = true;
                return;
            }
            let attributes = self.heap.attributes(module);
            for (parameter, name) in self.named(&attributes, "_parameters", &prefix) {
                self.parameter(parameter, Some(name));
            }
            for (buffer, name) in self.named(&attributes, "_buffers", &prefix) {
                let extent = self.tensors.extent(self.heap, buffer);
                self.label(extent, Owner::Buffer, Some(name));
            }
            waiting.extend(self.named(&attributes, "_modules", &prefix).into_iter().rev());
            self.module_names.insert(module, prefix);
        }
    }

    /// The values of the dictionary called `name`, each with its key after `prefix`.
    fn named(&mut self, attributes: &[Reference], name: &str, prefix: &str) -> Vec<(u64, Text)> {
        let entries = self.items(attributes, name).into_iter().take(MAX_LABELS);
        entries.filter_map(|(key, value)| Some((value, join(prefix, &self.heap.name_of(key)?)))).collect()
    }

    fn shard(&mut self, shard: u64) -> Option<()> {
        let (parameter, place) =
            (self.heap.attribute(shard, "sharded_param")?, self.heap.attribute(shard, "_module_info")?);
        let (module, name) = (self.heap.attribute(place, "module")?, self.heap.attribute(place, "param_name")?);
        let name = join(self.module_names.get(&module)?, &self.heap.text(name)?);
        self.parameter(parameter, Some(name));
        Some(())
    }

    fn optimizer(&mut self, optimizer: u64) {
        let attributes = self.heap.attributes(optimizer);
        for (_, group) in self.items(&attributes, "param_groups") {
            let settings = self.heap.items(group);
            self.items(&settings, "params").into_iter().for_each(|(_, parameter)| self.parameter(parameter, None));
        }
        for (key, state) in self.items(&attributes, "state") {
            let Link::Value(parameter) = key else { continue };
            let prefix = self.parameter_names.get(&parameter).cloned().flatten();
            for (key, value) in self.heap.items(state) {
                let extent = self.tensors.extent(self.heap, value);
                let name = prefix.as_ref().zip(self.heap.name_of(key)).map(|(prefix, key)| join(prefix, &key));
                self.label(extent, Owner::OptimizerState, name);
            }
        }
    }

    fn parameter(&mut self, parameter: u64, name: Option<Text>) {
        if self.parameter_names.len() > MAX_LABELS {
            self.heap.has_met_limit = true;
        } else if !self.parameter_names.contains_key(&parameter) {
            let (weight, gradient) =
                (self.tensors.extent(self.heap, parameter), self.tensors.gradient(self.heap, parameter));
            self.label(weight, Owner::Weight, name.clone());
            self.label(gradient, Owner::Gradient, name.clone());
            self.parameter_names.insert(parameter, name);
        }
    }

    fn label(&mut self, extent: Option<Extent>, owner: Owner, name: Option<Text>) {
        if self.labels.len() == MAX_LABELS {
            self.heap.has_met_limit = true;
        } else if let Some(extent) = extent.filter(|&extent| self.labelled.insert(extent)) {
            self.labels.push(Label { extent, name, owner: Some(owner), holder: None });
        }
    }
}
