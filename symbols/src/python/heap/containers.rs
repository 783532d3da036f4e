//! The items of containers and the attributes of instances.

use super::{Heap, Link, Reference, Shape, class::Attributes, layout::fixed::*};

/// The most that is read of one container.
const MAX_ITEMS: usize = 1 << 21;
/// A dictionary that shares its keys has no more.
const MAX_SHARED_KEYS: usize = 255;

/// A key and its value.
type Entry = (u64, u64);

impl Heap<'_> {
    /// What is in a list, tuple, deque, set, dictionary or cell. A dictionary gives its values, and not its keys.
    pub fn items(&mut self, object: u64) -> Vec<Reference> {
        let items = self.read_items(object);
        self.expect(items).unwrap_or_default()
    }

    /// An instance's attributes and slots, a class's own attributes, or a module's globals.
    pub fn attributes(&mut self, object: u64) -> Vec<Reference> {
        let attributes = self.read_attributes(object);
        self.expect(attributes).unwrap_or_default()
    }

    fn read_items(&mut self, object: u64) -> Option<Vec<Reference>> {
        let items = match self.class_of(object)?.shape {
            Shape::Dict => {
                return Some(self.entries(object)?.into_iter().map(|(key, value)| (Link::Value(key), value)).collect());
            }
            Shape::List => match self.length(object, OB_SIZE)? {
                0 => Vec::new(),
                length => self.memory.word(object, OB_ITEM).and_then(|items| self.memory.words(items, length))?,
            },
            Shape::Tuple => {
                let length = self.length(object, OB_SIZE)?;
                self.tuple_items(object, length)?
            }
            Shape::Deque => self.deque_items(object)?,
            Shape::Set => {
                let (last, table) = (self.length(object, SET_MASK)?, self.memory.word(object, SET_TABLE)?);
                // A removed item leaves a marker whose hash is -1.
                let entries = self.memory.words(table, (last + 1) * 2)?;
                entries.chunks_exact(2).filter(|entry| entry[1] != u64::MAX).map(|entry| entry[0]).collect()
            }
            Shape::Cell => vec![self.memory.word(object, OB_REF)?],
            Shape::Text | Shape::Module | Shape::Type | Shape::Other => Vec::new(),
        };
        Some(items.into_iter().filter(|&item| item != 0).map(|item| (Link::Item, item)).collect())
    }

    fn length(&mut self, object: u64, offset: u64) -> Option<usize> {
        // Anything larger is a pointer or a hash, in memory that has been used again.
        let length = self.memory.word(object, offset).filter(|&length| length < 1 << 32)? as usize;
        self.has_met_limit |= length > MAX_ITEMS;
        Some(length.min(MAX_ITEMS))
    }

    pub(super) fn tuple_items(&mut self, tuple: u64, limit: usize) -> Option<Vec<u64>> {
        let length = self.memory.word(tuple, OB_SIZE)?.min(limit as u64);
        self.memory.words(tuple + self.layout.tuple_items, length as usize)
    }

    /// No header describes a deque. It is a chain of blocks, each with 64 items between its two links.
    fn deque_items(&mut self, deque: u64) -> Option<Vec<u64>> {
        const BLOCK_ITEMS: usize = 64;
        let length = self.length(deque, OB_SIZE)?;
        let [_, _, _, mut block, _, mut first] = self.memory.fields(deque)?;
        let mut items = Vec::new();
        while items.len() < length {
            let [_, held @ .., next] = self.memory.fields::<{ BLOCK_ITEMS + 2 }>(block)?;
            items.extend(held.get(first as usize..)?.iter().take(length - items.len()));
            (block, first) = (next, 0);
        }
        Some(items)
    }

    pub(super) fn entries(&mut self, dictionary: u64) -> Option<Vec<Entry>> {
        let keys = self.memory.word(dictionary, MA_KEYS)?;
        match self.memory.word(dictionary, MA_VALUES)? {
            0 => Some(self.key_table(keys)?.into_iter().filter(|&(key, value)| key != 0 && value != 0).collect()),
            values => self.split_entries(keys, values),
        }
    }

    /// The entries of a `PyDictKeysObject`, which follow its index.
    fn key_table(&mut self, keys: u64) -> Option<Vec<Entry>> {
        let [_, sizes] = self.memory.fields(keys)?;
        let (count_offset, index_bytes, has_hashes) = if self.minor() >= 11 {
            let [_, log2_index_bytes, kind, ..] = sizes.to_le_bytes();
            (24, 1u64.checked_shl(log2_index_bytes.into())?, kind == 0)
        } else {
            let width = [0xff, 0xffff, 0xffff_ffff].into_iter().filter(|&most| sizes > most).count();
            (32, sizes.checked_mul(1 << width)?, true)
        };
        let (count, width) = (self.length(keys, count_offset)?, 2 + usize::from(has_hashes));
        let words = self.memory.words((keys + count_offset + 8).checked_add(index_bytes)?, count * width)?;
        Some(words.chunks_exact(width).map(|entry| (entry[width - 2], entry[width - 1])).collect())
    }

    /// Instances of one class share their keys, and each has an array of values.
    fn split_entries(&mut self, keys: u64, values: u64) -> Option<Vec<Entry>> {
        let keys = self.key_table(keys)?;
        let capacity = match self.minor() {
            ..=10 => keys.len(),
            11 | 12 => MAX_SHARED_KEYS,
            _ => (self.memory.word(values, 0)? & 0xff) as usize,
        };
        let values = self.memory.words(values.checked_add(self.layout.values_items)?, keys.len().min(capacity))?;
        Some(keys.into_iter().map(|(key, _)| key).zip(values).filter(|&(_, value)| value != 0).collect())
    }

    fn read_attributes(&mut self, object: u64) -> Option<Vec<Reference>> {
        let class = self.class_of(object)?;
        let (dictionary, values) = match class.attributes {
            Attributes::None => (0, 0),
            Attributes::Dictionary(offset) => (self.memory.word(object, offset)?, 0),
            Attributes::Managed(inline) => self.managed_attributes(object, inline)?,
        };
        let entries = match (dictionary, values) {
            (0, 0) => Vec::new(),
            (0, _) => {
                let keys = self.memory.word(class.address, self.layout.type_keys)?;
                self.split_entries(keys, values)?
            }
            _ => self.entries(dictionary)?,
        };
        let mut attributes: Vec<_> = entries.into_iter().map(|(name, value)| (Link::Named(name), value)).collect();
        for &(name, offset) in &class.slots {
            let value = self.memory.word(object, offset)?;
            attributes.extend((value != 0).then_some((Link::Slot(name), value)));
        }
        Some(attributes)
    }

    /// The instance's dictionary and its array of values, either of which may be 0.
    fn managed_attributes(&mut self, object: u64, inline: Option<u64>) -> Option<(u64, u64)> {
        let dictionary = self.memory.word(object.checked_sub(24)?, 0)?;
        Some(match (self.minor(), inline) {
            (..=11, _) => (dictionary, self.memory.word(object.checked_sub(32)?, 0)?),
            (12, _) if dictionary & 1 == 1 => (0, dictionary.checked_add(1)?),
            (_, Some(offset)) => {
                let [_, _, _, is_valid, ..] = self.memory.word(object, offset)?.to_le_bytes();
                (dictionary, if is_valid == 0 { 0 } else { object + offset })
            }
            _ => (dictionary, 0),
        })
    }
}
