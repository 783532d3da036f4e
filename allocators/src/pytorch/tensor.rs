//! From a tensor's Python object to its memory: `THPVariable`, `TensorImpl`, `StorageImpl`.
//!
//! Their fields move between versions of PyTorch. A `TensorImpl` points back to its Python object, and where it does
//! tells where the others are.

use memscope_symbols::python::heap::{Class, Heap};

use crate::torch_npu::DEVICE_TYPE;

/// Bytes in an element, by `ScalarType`. All later types have one.
const ELEMENT_BYTES: [u8; 30] =
    [1, 1, 2, 4, 8, 2, 4, 8, 4, 8, 16, 1, 1, 1, 4, 2, 1, 1, 1, 1, 1, 1, 2, 1, 1, 1, 1, 2, 4, 8];

/// In words from `pyobj_`, past the sizes and strides.
const STORAGE_OFFSET: usize = 12;
const IMPLEMENTATION_WORDS: usize = 23;

/// An aligned allocation gives out an address that is at most this far into its block.
const MAX_ALIGNMENT: u64 = 1 << 30;
const MAX_WRAPPERS: usize = 4;

/// A tensor's memory on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    /// The address of its storage's block.
    pub block: u64,
    /// Where in the storage it starts, in bytes.
    pub offset: u64,
    /// Its own size.
    pub bytes: u64,
}

/// In words.
#[derive(Clone, Copy)]
struct Layout {
    /// In `THPVariable`. Until 2.9 a flag comes before it.
    implementation: u64,
    /// `pyobj_` in `TensorImpl`.
    object: usize,
}

impl Layout {
    /// Where the fields of a reference-counted object begin. Old versions have two words of counts.
    fn first_field(self) -> usize {
        if self.object == 8 { 3 } else { 2 }
    }
}

pub(super) fn is_tensor(class: &Class) -> bool {
    class.derives_from("torch._C.TensorBase") || class.derives_from("torch._C._TensorBase")
}

/// Reads the tensors of one process.
#[derive(Default)]
pub(super) struct Tensors {
    /// Learnt from the first.
    layout: Option<Layout>,
}

impl Tensors {
    /// The `TensorImpl` of an object, if it is a tensor.
    fn implementation(&mut self, heap: &mut Heap<'_>, object: u64) -> Option<(u64, Layout)> {
        heap.class_of(object).filter(|class| is_tensor(class))?;
        let mut check = |layout: Layout| {
            let implementation = heap.memory.word(object, layout.implementation * 8)?;
            // The lowest bit is a flag.
            let back = heap.memory.word(implementation, layout.object as u64 * 8)? & !1;
            (back == object).then_some((implementation, layout))
        };
        let mut layouts =
            (2..=3).flat_map(|implementation| (6..=8).map(move |object| Layout { implementation, object }));
        let found = match self.layout {
            Some(layout) => check(layout),
            None => layouts.find_map(check),
        };
        found.inspect(|&(_, layout)| self.layout = Some(layout))
    }

    /// `None` if it is no tensor, is empty, or is not on an NPU.
    pub(super) fn extent(&mut self, heap: &mut Heap<'_>, mut object: u64) -> Option<Extent> {
        for _ in 0..MAX_WRAPPERS {
            let (implementation, layout) = self.implementation(heap, object)?;
            if let Some(extent) = own_extent(heap, implementation, layout) {
                return Some(extent);
            }
            // A DTensor has no memory of its own.
            heap.class_of(object).filter(|class| class.derives_from("DTensor"))?;
            object = heap.attribute(object, "_local_tensor")?;
        }
        None
    }

    /// The extent of `object.grad`, which has a Python object only if something has asked for it.
    pub(super) fn gradient(&mut self, heap: &mut Heap<'_>, object: u64) -> Option<Extent> {
        let (implementation, layout) = self.implementation(heap, object)?;
        let meta = heap.memory.word(implementation, (layout.first_field() as u64 + 1) * 8)?;
        // It follows an empty `std::string`, which points into itself, or in the old ABI is only a pointer.
        let [_, name, after_old_name, _, _, after_name] = heap.memory.fields(meta)?;
        let gradient = if name == meta + 24 { after_name } else { after_old_name };
        own_extent(heap, gradient, layout).or_else(|| {
            let wrapper = heap.memory.word(gradient, layout.object as u64 * 8)? & !1;
            self.extent(heap, wrapper)
        })
    }
}

fn own_extent(heap: &mut Heap<'_>, implementation: u64, layout: Layout) -> Option<Extent> {
    let fields = heap.memory.fields::<IMPLEMENTATION_WORDS>(implementation)?;
    let &[first_element, elements, scalar_type] = fields.get(layout.object + STORAGE_OFFSET..)?.first_chunk()?;
    let storage = heap.memory.fields::<8>(fields[layout.first_field()])?;
    let &[data, _deleter, context, device, storage_bytes] = storage[layout.first_field()..].first_chunk()?;
    if data == 0 || elements == 0 || device as u8 != DEVICE_TYPE {
        return None;
    }
    let element_bytes = ELEMENT_BYTES.get(usize::from(scalar_type as u16)).map_or(1, |&bytes| u64::from(bytes));
    Some(Extent {
        // The context is what will be freed.
        block: if data.wrapping_sub(context) < MAX_ALIGNMENT { context } else { data },
        offset: first_element.checked_mul(element_bytes)?,
        // A tensor that was expanded has more elements than memory.
        bytes: elements.checked_mul(element_bytes)?.min(storage_bytes),
    })
}
