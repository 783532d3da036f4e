//! Where objects keep their references. `tests/python_layouts.rs` checks all that is in a header.

/// Offsets and flags that are the same in every supported version, under their names in CPython.
#[expect(missing_docs, reason = "each has the name of its field")]
pub mod fixed {
    pub const OB_TYPE: u64 = 8;
    pub const OB_SIZE: u64 = 16;
    pub const OB_REF: u64 = 16;
    /// A list points to its items from here, and a tuple has them here until 3.13.
    pub const OB_ITEM: u64 = 24;
    pub const MA_KEYS: u64 = 32;
    pub const MA_VALUES: u64 = 40;
    pub const SET_MASK: u64 = 32;
    pub const SET_TABLE: u64 = 40;
    pub const TP_NAME: u64 = 24;
    pub const TP_BASICSIZE: u64 = 32;
    pub const TP_FLAGS: u64 = 168;
    pub const TP_MEMBERS: u64 = 240;
    pub const TP_DICTOFFSET: u64 = 288;
    pub const TP_MRO: u64 = 344;
    pub const THREAD_NEXT: u64 = 8;
    pub const THREAD_INTERP: u64 = 16;
    pub const MEMBER_BYTES: u64 = 40;
    pub const T_OBJECT: u64 = 6;
    pub const T_OBJECT_EX: u64 = 16;
    /// From 3.13.
    pub const INLINE_VALUES: u64 = 1 << 2;
    /// From 3.11.
    pub const MANAGED_DICT: u64 = 1 << 4;
    pub const HEAPTYPE: u64 = 1 << 9;
    pub const LIST_SUBCLASS: u64 = 1 << 25;
    pub const TUPLE_SUBCLASS: u64 = 1 << 26;
    pub const UNICODE_SUBCLASS: u64 = 1 << 28;
    pub const DICT_SUBCLASS: u64 = 1 << 29;
    pub const TYPE_SUBCLASS: u64 = 1 << 31;
}

/// Offsets that differ between versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeapLayout {
    /// A tuple's `ob_item`.
    pub tuple_items: u64,
    /// `f_localsplus`, or from 3.11 `localsplus`.
    pub frame_locals: u64,
    /// `co_varnames`, `co_cellvars` and `co_freevars`, or from 3.11 `co_localsplusnames`: the names of those slots.
    pub code_local_names: &'static [u64],
    /// From 3.11: `ht_cached_keys`, the names of the attributes of an instance that has no dictionary yet.
    pub type_keys: u64,
    /// From 3.11: `values` in a `PyDictValues`.
    pub values_items: u64,
}

impl HeapLayout {
    /// The table for 3.`minor`.
    pub fn of(minor: u8) -> Self {
        let (frame_locals, code_local_names, type_keys): (_, &[u64], _) = match minor {
            ..=7 => (360, &[64, 80, 72], 0),
            8 | 9 => (360, &[72, 88, 80], 0),
            10 => (352, &[72, 88, 80], 0),
            11 => (72, &[96], 872),
            12 | 13 => (72, &[96], 880),
            _ => (80, &[96], 880),
        };
        let (tuple_items, values_items) = (if minor >= 14 { 32 } else { 24 }, if minor >= 13 { 8 } else { 0 });
        Self { tuple_items, frame_locals, code_local_names, type_keys, values_items }
    }
}
