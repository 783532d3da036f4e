//! Structure layouts by version. They are the same on x86-64 and aarch64, and within a minor version.

use memscope_common::{PythonFrame, PythonLayout};

const NONE: u8 = PythonLayout::NONE;

/// All that differs between CPython versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    /// What the kernel side needs.
    pub layout: PythonLayout,
    /// From 3.11: where in a code object its instructions begin.
    pub code_instructions: u8,
    /// From 3.11: `_co_firsttraceable`.
    pub code_first_traceable: u8,
}

const V7: PythonLayout = PythonLayout {
    minor: 7,
    thread_id: 176,
    thread_frame: 24,
    cframe_frame: NONE,
    frame_bytes: 112,
    frame_previous: 24,
    frame_code: 32,
    frame_instruction: 104,
    // There is no marker. This byte, the top of the reference count, is always 0.
    frame_marker: 7,
    shim_marker: NONE,
    code_first_line: 36,
    code_file: 96,
    code_name: 104,
    code_lines: 112,
    ascii_data: 48,
    unicode_data: 72,
};
const V8: PythonLayout =
    PythonLayout { minor: 8, code_first_line: 40, code_file: 104, code_name: 112, code_lines: 120, ..V7 };
const V9: PythonLayout = PythonLayout { minor: 9, ..V8 };
const V10: PythonLayout = PythonLayout { minor: 10, frame_instruction: 96, ..V9 };
const V11: PythonLayout = PythonLayout {
    minor: 11,
    thread_id: 152,
    thread_frame: 56,
    cframe_frame: 8,
    frame_bytes: 72,
    frame_previous: 48,
    frame_instruction: 56,
    // `is_entry`
    frame_marker: 68,
    code_first_line: 72,
    code_file: 112,
    code_name: 120,
    code_lines: 136,
    ..V10
};
const V12: PythonLayout = PythonLayout {
    minor: 12,
    thread_id: 136,
    cframe_frame: 0,
    frame_previous: 8,
    frame_code: 0,
    // `owner`
    frame_marker: 70,
    shim_marker: 3,
    code_first_line: 68,
    ascii_data: 40,
    unicode_data: 56,
    ..V11
};
const V13: PythonLayout = PythonLayout { minor: 13, thread_id: 152, thread_frame: 72, cframe_frame: NONE, ..V12 };
const V14: PythonLayout = PythonLayout { minor: 14, frame_bytes: 80, frame_marker: 74, ..V13 };

const fn version(layout: PythonLayout, code_instructions: u8, code_first_traceable: u8) -> Version {
    Version { layout, code_instructions, code_first_traceable }
}

/// Every supported version, oldest first.
pub static VERSIONS: [Version; 8] = [
    version(V7, NONE, NONE),
    version(V8, NONE, NONE),
    version(V9, NONE, NONE),
    version(V10, NONE, NONE),
    version(V11, 184, 168),
    version(V12, 192, 176),
    version(V13, 200, 184),
    version(V14, 208, 192),
];

impl Version {
    /// The table for 3.`minor`.
    pub fn of(minor: u32) -> Option<&'static Self> {
        VERSIONS.iter().find(|version| u32::from(version.layout.minor) == minor)
    }

    /// Whether the interpreter made `frame` for itself, so that tracebacks leave it out.
    pub fn is_shim(&self, frame: &PythonFrame) -> bool {
        frame.marker >= self.layout.shim_marker.into()
    }

    /// Whether `frame` is the outermost of those that one call of the C interpreter loop is running.
    pub fn is_entry(&self, frame: &PythonFrame) -> bool {
        match self.layout.minor {
            ..=10 => true,
            11 => frame.marker != 0,
            _ => self.is_shim(frame),
        }
    }
}
