//! Type objects, and what they say about their instances.

use std::rc::Rc;

use super::{Heap, layout::fixed::*};

const MAX_CLASSES: usize = 1 << 16;
const MAX_ANCESTORS: usize = 32;
const MAX_SLOTS: usize = 128;
const MAX_NAME_CHARACTERS: usize = 80;

/// What kind of built-in object an instance is, or derives from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each has the name of its type")]
pub enum Shape {
    List,
    Tuple,
    Dict,
    Deque,
    Set,
    Cell,
    Text,
    Module,
    Type,
    Other,
}

impl Shape {
    /// Whether it has items.
    pub fn is_container(self) -> bool {
        matches!(self, Self::List | Self::Tuple | Self::Dict | Self::Deque | Self::Set)
    }
}

/// Where an instance keeps its attributes, other than slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attributes {
    None,
    /// In a dictionary that it points to from this offset.
    Dictionary(u64),
    /// From 3.11: in a dictionary or an array of values, which it points to from before its start. From 3.13 the
    /// array is inside it, at this offset.
    Managed(Option<u64>),
}

/// A type.
#[derive(Debug)]
pub struct Class {
    /// Where it is.
    pub address: u64,
    /// See [`Shape`].
    pub shape: Shape,
    /// Its `tp_name`, and then those of its bases. Only a type that is written in C has its module in its name.
    names: Vec<String>,
    pub(super) attributes: Attributes,
    /// The address of each one's name, and its offset.
    pub(super) slots: Vec<(u64, u64)>,
}

impl Class {
    /// Its name, without any module.
    pub fn name(&self) -> &str {
        self.names.first().and_then(|name| name.rsplit('.').next()).unwrap_or_default()
    }

    /// Whether it or one of its bases has this `tp_name`.
    pub fn derives_from(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    /// Whether its instances refer to nothing that can be followed.
    pub(super) fn is_leaf(&self) -> bool {
        matches!(self.shape, Shape::Text | Shape::Other) && self.attributes == Attributes::None && self.slots.is_empty()
    }
}

impl Heap<'_> {
    /// The type whose object is at `address`.
    pub fn class_at(&mut self, address: u64) -> Option<Rc<Class>> {
        if let Some(class) = self.classes.get(&address) {
            return Some(class.clone());
        }
        let class = Rc::new(self.read_class(address)?);
        if self.classes.len() == MAX_CLASSES {
            self.classes.clear();
        }
        self.classes.insert(address, class.clone());
        Some(class)
    }

    fn read_class(&mut self, address: u64) -> Option<Class> {
        let metaclass = self.memory.word(address, OB_TYPE)?;
        self.memory.word(metaclass, TP_FLAGS).filter(|flags| flags & TYPE_SUBCLASS != 0)?;
        let (flags, order) = (self.memory.word(address, TP_FLAGS)?, self.memory.word(address, TP_MRO)?);
        // A static type that nothing has readied has no order yet.
        let ancestors = if order == 0 { vec![address] } else { self.tuple_items(order, MAX_ANCESTORS)? };
        let (mut names, mut slots) = (Vec::new(), Vec::new());
        for ancestor in ancestors {
            let name = self.memory.word(ancestor, TP_NAME)?;
            names.push(self.memory.c_string(name)?.chars().take(MAX_NAME_CHARACTERS).collect());
            self.read_slots(ancestor, &mut slots)?;
        }
        let attributes = match self.memory.word(address, TP_DICTOFFSET)? {
            _ if self.minor() >= 13 && flags & INLINE_VALUES != 0 => {
                Attributes::Managed(Some(self.memory.word(address, TP_BASICSIZE)?))
            }
            _ if self.minor() >= 11 && flags & MANAGED_DICT != 0 => Attributes::Managed(None),
            offset @ 1..=0xffff => Attributes::Dictionary(offset),
            _ => Attributes::None,
        };
        Some(Class { address, shape: shape(flags, &names), names, attributes, slots })
    }

    fn read_slots(&mut self, class: u64, slots: &mut Vec<(u64, u64)>) -> Option<()> {
        let members = self.memory.word(class, TP_MEMBERS)?;
        let is_built_in = self.memory.word(class, TP_FLAGS)? & HEAPTYPE == 0;
        for index in (0..MAX_SLOTS as u64).take_while(|_| members != 0) {
            let [name, kind, offset] = self.memory.fields(members.checked_add(index * MEMBER_BYTES)?)?;
            if name == 0 || slots.len() == MAX_SLOTS {
                break;
            }
            // Of the interpreter's own members, only a function's closure and a method's object lead to user data.
            if matches!(kind & 0xffff_ffff, T_OBJECT | T_OBJECT_EX)
                && (!is_built_in || matches!(self.memory.c_string(name)?.as_str(), "__closure__" | "__self__"))
            {
                slots.push((name, offset));
            }
        }
        Some(())
    }
}

fn shape(flags: u64, names: &[String]) -> Shape {
    let by_flag = [
        (LIST_SUBCLASS, Shape::List),
        (TUPLE_SUBCLASS, Shape::Tuple),
        (DICT_SUBCLASS, Shape::Dict),
        (UNICODE_SUBCLASS, Shape::Text),
        (TYPE_SUBCLASS, Shape::Type),
    ];
    let by_name = |name: &String| match name.as_str() {
        "collections.deque" => Some(Shape::Deque),
        "set" | "frozenset" => Some(Shape::Set),
        "cell" if flags & HEAPTYPE == 0 => Some(Shape::Cell),
        "module" => Some(Shape::Module),
        _ => None,
    };
    let flagged = by_flag.into_iter().find(|(flag, _)| flags & flag != 0).map(|(_, shape)| shape);
    flagged.or_else(|| names.iter().find_map(by_name)).unwrap_or(Shape::Other)
}
