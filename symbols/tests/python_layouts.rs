//! The layout tables against each version's own headers, which `cargo xtask setup` installs.

use std::{fs, path::Path, process::Command};

use memscope_common::{CODE_HEAD_BYTES, PythonLayout};
use memscope_symbols::python::{VERSIONS, Version};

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
        for (expression, value) in claims(version) {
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
