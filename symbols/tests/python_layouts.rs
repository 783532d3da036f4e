//! The layout tables against each version's own headers, which `cargo xtask setup` installs.

use std::{fs, path::Path, process::Command};

use memscope_common::{CODE_HEAD_BYTES, PythonLayout};
use memscope_symbols::python::{
    VERSIONS, Version,
    heap::layout::{HeapLayout, fixed::*},
};

/// Pairs of a C expression and the value that the table gives it.
fn claims(Version { layout, code_instructions, code_first_traceable }: &Version) -> Vec<(String, usize)> {
    let since = |minor, new, old| if layout.minor >= minor { new } else { old };
    let frame = since(11, "_PyInterpreterFrame", "PyFrameObject");
    let mut fields = vec![
        ("PyThreadState", "thread_id", layout.thread_id),
        ("PyThreadState", since(13, "current_frame", since(11, "cframe", "frame")), layout.thread_frame),
        (frame, since(11, "previous", "f_back"), layout.frame_previous),
        (frame, since(13, "f_executable", "f_code"), layout.frame_code),
        (frame, since(13, "instr_ptr", since(11, "prev_instr", "f_lasti")), layout.frame_instruction),
        ("PyCodeObject", "co_firstlineno", layout.code_first_line),
        ("PyCodeObject", "co_filename", layout.code_file),
        ("PyCodeObject", "co_name", layout.code_name),
        ("PyCodeObject", since(10, "co_linetable", "co_lnotab"), layout.code_lines),
        ("PyASCIIObject", "length", PythonLayout::LENGTH as u8),
        ("PyASCIIObject", "hash", PythonLayout::STRING_HASH as u8),
        ("PyASCIIObject", "state", PythonLayout::STRING_STATE as u8),
        ("PyVarObject", "ob_size", PythonLayout::LENGTH as u8),
        ("PyBytesObject", "ob_sval", PythonLayout::BYTES_DATA as u8),
    ];
    let mut others = vec![
        ("sizeof(PyASCIIObject)".to_owned(), layout.ascii_data.into()),
        ("sizeof(PyCompactUnicodeObject)".to_owned(), layout.unicode_data.into()),
        (format!("sizeof({frame}) >= {}", layout.frame_bytes), 1),
    ];
    assert!(layout.frame_bytes >= (layout.frame_instruction + 8).max(layout.frame_marker + 1));
    if layout.minor >= 11 {
        fields.push((frame, since(12, "owner", "is_entry"), layout.frame_marker));
        fields.push(("PyCodeObject", "co_code_adaptive", *code_instructions));
        fields.push(("PyCodeObject", "_co_firsttraceable", *code_first_traceable));
        assert!(usize::from(*code_first_traceable) + 4 <= CODE_HEAD_BYTES);
    }
    if layout.cframe_frame != PythonLayout::NONE {
        fields.push(("_PyCFrame", "current_frame", layout.cframe_frame));
    }
    if layout.minor >= 12 {
        others
            .push((since(14, "FRAME_OWNED_BY_INTERPRETER", "FRAME_OWNED_BY_CSTACK").into(), layout.shim_marker.into()));
    }
    let offsets = fields.into_iter().map(|(of, field, offset)| (format!("offsetof({of}, {field})"), offset.into()));
    offsets.chain(others).collect()
}

/// Likewise for what a walk of the heap reads.
fn heap_claims(minor: u8) -> Vec<(String, usize)> {
    let layout = HeapLayout::of(minor);
    let mut fields = vec![
        ("PyObject", "ob_type", OB_TYPE),
        ("PyVarObject", "ob_size", OB_SIZE),
        ("PyCellObject", "ob_ref", OB_REF),
        ("PyListObject", "ob_item", OB_ITEM),
        ("PyTupleObject", "ob_item", layout.tuple_items),
        ("PyDictObject", "ma_used", OB_SIZE),
        ("PyDictObject", "ma_keys", MA_KEYS),
        ("PyDictObject", "ma_values", MA_VALUES),
        ("PySetObject", "fill", OB_SIZE),
        ("PySetObject", "mask", SET_MASK),
        ("PySetObject", "table", SET_TABLE),
        ("PyTypeObject", "tp_name", TP_NAME),
        ("PyTypeObject", "tp_basicsize", TP_BASICSIZE),
        ("PyTypeObject", "tp_flags", TP_FLAGS),
        ("PyTypeObject", "tp_members", TP_MEMBERS),
        ("PyTypeObject", "tp_dictoffset", TP_DICTOFFSET),
        ("PyTypeObject", "tp_mro", TP_MRO),
        ("PyThreadState", "next", THREAD_NEXT),
        ("PyThreadState", "interp", THREAD_INTERP),
        ("PyMemberDef", "type", 8),
        ("PyMemberDef", "offset", 16),
    ];
    let mut others = vec![
        ("sizeof(PyMemberDef)", MEMBER_BYTES),
        ("T_OBJECT", T_OBJECT),
        ("T_OBJECT_EX", T_OBJECT_EX),
        ("Py_TPFLAGS_HEAPTYPE", HEAPTYPE),
        ("Py_TPFLAGS_LIST_SUBCLASS", LIST_SUBCLASS),
        ("Py_TPFLAGS_TUPLE_SUBCLASS", TUPLE_SUBCLASS),
        ("Py_TPFLAGS_UNICODE_SUBCLASS", UNICODE_SUBCLASS),
        ("Py_TPFLAGS_DICT_SUBCLASS", DICT_SUBCLASS),
        ("Py_TPFLAGS_TYPE_SUBCLASS", TYPE_SUBCLASS),
    ];
    let names: &[&str] =
        if minor >= 11 { &["co_localsplusnames"] } else { &["co_varnames", "co_cellvars", "co_freevars"] };
    assert_eq!(names.len(), layout.code_local_names.len());
    fields.extend(names.iter().zip(layout.code_local_names).map(|(name, offset)| ("PyCodeObject", *name, *offset)));
    if minor >= 11 {
        fields.extend([
            ("_PyInterpreterFrame", "localsplus", layout.frame_locals),
            ("PyHeapTypeObject", "ht_cached_keys", layout.type_keys),
            ("PyDictValues", "values", layout.values_items),
            ("PyDictKeysObject", "dk_log2_index_bytes", 9),
            ("PyDictKeysObject", "dk_kind", 10),
            ("PyDictKeysObject", "dk_nentries", 24),
            ("PyDictKeysObject", "dk_indices", 32),
        ]);
        others.extend([("Py_TPFLAGS_MANAGED_DICT", MANAGED_DICT), ("DICT_KEYS_GENERAL", 0)]);
    } else {
        fields.push(("PyFrameObject", "f_localsplus", layout.frame_locals));
    }
    if minor >= 13 {
        fields.extend([("PyDictValues", "capacity", 0), ("PyDictValues", "valid", 3)]);
        others.push(("Py_TPFLAGS_INLINE_VALUES", INLINE_VALUES));
    }
    let offsets = fields.into_iter().map(|(of, field, offset)| (format!("offsetof({of}, {field})"), offset as usize));
    offsets.chain(others.into_iter().map(|(expression, value)| (expression.to_owned(), value as usize))).collect()
}

#[test]
fn every_offset_is_the_headers() {
    let cache = std::env::var_os("MEMSCOPE_CACHE").expect("run this with `cargo xtask test`");
    let scratch = tempfile::tempdir().unwrap();
    assert_eq!(VERSIONS.map(|version| version.layout.minor), [7, 8, 9, 10, 11, 12, 13, 14]);
    for version in &VERSIONS {
        let minor = version.layout.minor;
        let header = match minor {
            ..=10 => "frameobject.h",
            11..=13 => "internal/pycore_frame.h",
            _ => "internal/pycore_interpframe_structs.h",
        };
        let mut source =
            format!("#define Py_BUILD_CORE 1\n#include <Python.h>\n#include <stddef.h>\n#include <{header}>\n");
        source += "#include <structmember.h>\n";
        source += if minor >= 11 { "#include <internal/pycore_dict.h>\n" } else { "" };
        for (expression, value) in claims(version).into_iter().chain(heap_claims(minor)) {
            source += &format!("_Static_assert(({expression}) == {value}, \"{expression}\");\n");
        }
        let path = scratch.path().join("layout.c");
        fs::write(&path, source).unwrap();
        let include = format!("python-3.{minor}/include/python3.{minor}{}", if minor == 7 { "m" } else { "" });
        let output =
            Command::new("cc").arg("-fsyntax-only").arg("-I").arg(Path::new(&cache).join(include)).arg(&path).output();
        let output = output.unwrap();
        assert!(output.status.success(), "3.{minor}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
