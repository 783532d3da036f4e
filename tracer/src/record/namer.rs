//! From raw stacks to rows: names, lines, and Python frames merged into the native ones.

use std::{hash::Hasher as _, sync::Arc};

use foldhash::HashMap;
use memscope_allocators::autograd;
use memscope_ledger::{Cut, Frame, Language, Named as _, Text};
use memscope_symbols::{Names, NativeFrame, find_debug_file, python::Code};
use twox_hash::XxHash3_64;

use super::raw_stack::RawStack;
use crate::target::Library;

/// How many addresses' names are remembered before all are forgotten.
const MAX_ADDRESSES: usize = 1 << 18;

struct Object {
    library: Arc<Library>,
    /// Loaded when a stack first passes through it.
    names: Option<(Names, Option<Text>)>,
}

pub struct Namer {
    python_limit: usize,
    objects: HashMap<u32, Object>,
    addresses: HashMap<NativeFrame, Vec<Frame>>,
    /// By fingerprint: the current generation, and the one before.
    code: [HashMap<u64, Code>; 2],
}

impl Namer {
    pub fn new(python_limit: u32) -> Self {
        let (objects, addresses, code) = Default::default();
        Self { python_limit: python_limit as usize, objects, addresses, code }
    }

    pub fn add_library(&mut self, library: Arc<Library>) {
        self.objects.insert(library.id, Object { library, names: None });
    }

    pub fn add_code(&mut self, fingerprint: u64, code: Code) {
        self.code[0].insert(fingerprint, code);
    }

    pub fn forget_old_code(&mut self) {
        self.code[1] = std::mem::take(&mut self.code[0]);
    }

    fn native(&mut self, frame: NativeFrame) -> &[Frame] {
        if self.addresses.len() >= MAX_ADDRESSES {
            self.addresses.clear();
        }
        self.addresses.entry(frame).or_insert_with(|| {
            let Some(Object { library, names }) = self.objects.get_mut(&frame.file) else {
                return vec![Frame::default()];
            };
            let (names, build_id) = names.get_or_insert_with(|| {
                let debug = find_debug_file(&library.elf, &library.path, |path| library.root.open(path));
                (Names::load(library.elf.clone(), debug), library.elf.build_id().map(Text::from))
            });
            let mut sources = names.at(frame.instruction());
            // A frame at a function's first byte stands for the call as a whole, not for what is inlined there.
            let function = library.frame_table().and_then(|table| table.function_at(frame.address));
            if !frame.is_return_address && function.is_some_and(|function| function.start == frame.address) {
                sources.drain(..sources.len() - 1);
            }
            let outermost = sources.len() - 1;
            let rows = sources.into_iter().enumerate().map(|(index, source)| Frame {
                function: source.function.map(Text::from),
                file: source.file.map(Text::from),
                line: source.line,
                object: Some(library.path.to_string_lossy().into()),
                build_id: build_id.clone(),
                offset: Some(frame.address),
                inlined: index < outermost,
                ..Frame::default()
            });
            rows.collect()
        })
    }

    /// The Python frames, in one group for each call of the interpreter loop, and whether some were left out.
    fn python(&self, stack: &RawStack) -> (Vec<Vec<Frame>>, bool) {
        let Some(version) = stack.version else { return (Vec::new(), stack.python_is_cut) };
        let (mut groups, mut group, mut count) = (Vec::new(), Vec::new(), 0);
        for frame in &stack.python {
            let code = self.code.iter().find_map(|generation| generation.get(&frame.code));
            if !version.is_shim(frame) && code.is_none_or(|code| code.has_started(frame)) {
                count += 1;
                if count > self.python_limit {
                    break;
                }
                group.push(Frame {
                    lang: Language::Python,
                    function: code.and_then(|code| code.name.as_deref()).map(Text::from),
                    file: code.and_then(|code| code.file.as_deref()).map(Text::from),
                    line: code.and_then(|code| code.line(frame)),
                    ..Frame::default()
                });
            }
            if version.is_entry(frame) {
                groups.push(std::mem::take(&mut group));
            }
        }
        groups.push(group);
        (groups, stack.python_is_cut || count > self.python_limit)
    }

    fn is_eval_loop(&self, frame: &NativeFrame) -> bool {
        let interpreter = self.objects.get(&frame.file).and_then(|object| object.library.interpreter.as_ref());
        interpreter.is_some_and(|interpreter| interpreter.is_eval_loop(frame.instruction()))
    }

    /// Appends one thread's frames, innermost first, and says whether Python frames were left out.
    fn merge(&mut self, stack: &RawStack, rows: &mut Vec<Frame>) -> bool {
        let (groups, python_is_cut) = self.python(stack);
        let mut groups = groups.into_iter();
        for frame in &stack.native {
            if self.is_eval_loop(frame) {
                rows.extend(groups.next().into_iter().flatten());
            }
            rows.extend_from_slice(self.native(*frame));
        }
        // Python frames reach further than a native stack that was cut.
        rows.extend(groups.flatten());
        python_is_cut
    }

    /// The rows of `stack`, continued by those of the thread that is `waiting` for it. Never empty.
    pub fn name(&mut self, stack: &RawStack, waiting: Option<&RawStack>) -> Vec<Frame> {
        let mut rows = Vec::new();
        let mut python_is_cut = self.merge(stack, &mut rows);
        let own = rows.len();
        let node = rows.iter().find_map(|row| autograd::node_of(row.function.as_deref()?)).map(Text::from);
        python_is_cut |= waiting.is_some_and(|waiting| self.merge(waiting, &mut rows));
        if rows.is_empty() {
            rows.push(Frame { lang: Language::Python, ..Frame::default() });
        }
        let cut = Cut::of(stack.native_is_cut || waiting.is_some_and(|waiting| waiting.native_is_cut), python_is_cut);
        let stack_id = content_hash(&rows, cut);
        for (depth, row) in rows.iter_mut().enumerate() {
            (row.stack_id, row.depth, row.waiting) = (stack_id, depth as u32, depth >= own && waiting.is_some());
            (row.node, row.cut) = (node.clone(), cut);
        }
        rows
    }
}

/// Leaves out load addresses, library paths and all that depends on debug files, which differ between hosts.
fn content_hash(rows: &[Frame], cut: Option<Cut>) -> u64 {
    let mut hasher = XxHash3_64::new();
    let mut add = |text: Option<&str>, number: Option<u64>| {
        hasher.write(text.unwrap_or_default().as_bytes());
        hasher.write(&[0xff]);
        hasher.write(&number.unwrap_or(0).to_le_bytes());
    };
    for row in rows.iter().filter(|row| !row.inlined) {
        if row.lang == Language::Python {
            add(row.function.as_deref(), None);
            add(row.file.as_deref(), row.line.map(u64::from));
        } else {
            add(row.build_id.as_deref().or_else(|| row.object.as_deref()?.rsplit('/').next()), row.offset);
        }
    }
    add(cut.map(Cut::name), None);
    hasher.finish()
}
