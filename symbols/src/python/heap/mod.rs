//! The objects of a running interpreter, read from outside.
//!
//! The process is not paused, so any object may change or be freed while it is read. That gives a wrong or missing
//! reference and never a fault; a caller that needs certainty reads twice.

mod class;
mod containers;
mod graph;
pub mod layout;
mod roots;

use std::rc::Rc;

pub use class::{Class, Shape};
use foldhash::HashMap;
pub use graph::{Graph, Interest, Node};

use self::layout::{HeapLayout, fixed::OB_TYPE};
use super::{Version, code};
use crate::Memory;

/// Longer strings are cut.
const MAX_TEXT_BYTES: usize = 1024;

/// How one object refers to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Link {
    /// As an item of a sequence or set, a dictionary's key, or the content of a cell.
    Item,
    /// As a dictionary's value, under this key.
    Value(u64),
    /// As an attribute, global or local, whose name is this `str`.
    Named(u64),
    /// As a slot, whose name is this C string.
    Slot(u64),
}

/// A reference, and the address of the object that it leads to.
pub type Reference = (Link, u64);

/// What can hold references.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Referrer {
    /// The object at this address.
    Object(u64),
    /// A running function.
    Frame {
        /// Where its frame is.
        address: u64,
        /// Its code object.
        code: u64,
    },
}

/// One interpreter's objects.
pub struct Heap<'a> {
    /// The process.
    pub memory: Memory<'a>,
    /// A reference led to something that is no object, so objects were changing.
    pub has_met_change: bool,
    /// Something was too large to be read whole.
    pub has_met_limit: bool,
    version: &'static Version,
    layout: HeapLayout,
    classes: HashMap<u64, Rc<Class>>,
}

impl<'a> Heap<'a> {
    /// The objects of an interpreter of this version.
    pub fn new(memory: Memory<'a>, version: &'static Version) -> Self {
        let layout = HeapLayout::of(version.layout.minor);
        Self { memory, has_met_change: false, has_met_limit: false, version, layout, classes: HashMap::default() }
    }

    fn minor(&self) -> u8 {
        self.version.layout.minor
    }

    /// Notes a failure to read what was referred to.
    fn expect<T>(&mut self, read: Option<T>) -> Option<T> {
        self.has_met_change |= read.is_none() && !self.memory.is_late() && !self.has_met_limit;
        read
    }

    /// `None` if there is no object at this address.
    pub fn class_of(&mut self, object: u64) -> Option<Rc<Class>> {
        let class = self.memory.word(object, OB_TYPE)?;
        self.class_at(class)
    }

    /// The text of a `str`.
    pub fn text(&mut self, object: u64) -> Option<String> {
        self.class_of(object).filter(|class| class.shape == Shape::Text)?;
        let layout = &self.version.layout;
        let (start, width, length) = code::string_shape(layout, &self.memory.bytes(object, 40)?)?;
        code::string(layout, &self.memory.bytes(object, start + length.saturating_mul(width).min(MAX_TEXT_BYTES))?)
    }

    /// The name or key of a reference, if it has one that is text.
    pub fn name_of(&mut self, link: Link) -> Option<String> {
        match link {
            Link::Item => None,
            Link::Value(text) | Link::Named(text) => self.text(text),
            Link::Slot(name) => self.memory.c_string(name),
        }
    }

    /// The target of the reference with this name or key.
    pub fn find(&mut self, references: &[Reference], name: &str) -> Option<u64> {
        references.iter().find(|(link, _)| self.name_of(*link).as_deref() == Some(name)).map(|(_, target)| *target)
    }

    /// An attribute that is stored in the object itself, as opposed to its class.
    pub fn attribute(&mut self, object: u64, name: &str) -> Option<u64> {
        let attributes = self.attributes(object);
        self.find(&attributes, name)
    }

    /// All that `referrer` refers to.
    pub fn references(&mut self, referrer: Referrer) -> Vec<Reference> {
        match referrer {
            Referrer::Frame { address, code } => self.locals(address, code).unwrap_or_default(),
            Referrer::Object(object) => {
                let mut references = self.items(object);
                references.extend(self.attributes(object));
                references
            }
        }
    }
}
