//! What the analyses need to know of each distinct stack.

use std::ops::Index;

use foldhash::HashMap;
use memscope_ledger::{Frame, Language, Text};

use crate::{Location, Options, Phase, location::is_library_file};

/// How many frames a finding shows.
const SHOWN_FRAMES: usize = 32;

#[derive(Default)]
pub(crate) struct Stack {
    pub id: Option<u64>,
    /// These two are indexes of locations. The second has no autograd node.
    pub location: u32,
    pub line: u32,
    pub is_cut: bool,
    pub python_frames: usize,
    /// Whether a pool's library made the call; unknown without native frames.
    pub is_through_pool: Option<bool>,
    pub rules: Vec<usize>,
    pub phase: Option<Phase>,
    /// Where it is in `--step-function`, and in one of the rules' step functions.
    pub step_lines: [Option<u32>; 2],
    frames: Vec<u32>,
}

/// Index 0 is the stack, and the location, of an event that has none.
pub(crate) struct Stacks {
    all: Vec<Stack>,
    by_id: HashMap<u64, u32>,
    pub locations: Vec<Location>,
    by_location: HashMap<Location, u32>,
    /// By function and file: the rules that it satisfies, and whether it is a library's.
    functions: HashMap<[Option<Text>; 2], (Vec<usize>, bool)>,
}

impl Index<u32> for Stacks {
    type Output = Stack;

    fn index(&self, index: u32) -> &Stack {
        &self.all[index as usize]
    }
}

impl Stacks {
    pub fn new() -> Self {
        let (by_id, by_location, functions) = Default::default();
        let mut stacks = Self { all: vec![Stack::default()], by_id, locations: Vec::new(), by_location, functions };
        stacks.intern(Location::default());
        stacks
    }

    fn intern(&mut self, location: Location) -> u32 {
        *self.by_location.entry(location).or_insert_with_key(|location| {
            self.locations.push(location.clone());
            self.locations.len() as u32 - 1
        })
    }

    pub fn index_of(&self, id: Option<u64>) -> u32 {
        id.and_then(|id| self.by_id.get(&id).copied()).unwrap_or(0)
    }

    pub fn location(&self, index: u32) -> Location {
        self.locations[index as usize].clone()
    }

    /// Its Python frames, or its native ones if it has none; innermost first.
    pub fn frames(&self, stack: u32) -> Vec<Location> {
        self[stack].frames.iter().map(|&frame| self.location(frame)).collect()
    }

    pub fn add(&mut self, frames: &[Frame], options: &Options) {
        let Some(first) = frames.first() else { return };
        let mut rules = Vec::new();
        // The nearest of the user's frames inside the one at hand.
        let mut called: Option<&Frame> = None;
        for frame in frames {
            let (function, file) = (frame.function.as_deref(), frame.file.as_deref());
            let (satisfied, is_library) = self
                .functions
                .entry([frame.function.clone(), frame.file.clone()])
                .or_insert_with(|| (options.rules.satisfied_by(function, file), file.is_some_and(is_library_file)));
            let holds =
                |rule: &&usize| called.is_none_or(|user| options.rules.holds_through(**rule, user.function.as_deref()));
            rules.extend(satisfied.iter().filter(holds));
            called = if frame.lang == Language::Python && !*is_library { Some(frame) } else { called };
        }
        rules.sort_unstable();
        rules.dedup();
        rules.shrink_to_fit();

        let python_frames = frames.iter().filter(|frame| frame.lang == Language::Python).count();
        let shown = frames.iter().filter(|frame| python_frames == 0 || frame.lang == Language::Python);
        let line_in = |names: &[String]| {
            let is_named = |frame: &&Frame| names.iter().any(|name| frame.function.as_deref() == Some(name));
            shown.clone().find(is_named).map(|frame| frame.line.unwrap_or(0))
        };
        let is_in_pool = |frame: &Frame| {
            let name = frame.object.as_deref().and_then(|path| path.rsplit('/').next());
            options.rules.pool_libraries.iter().any(|library| name == Some(library))
        };
        let mut native = frames.iter().take_while(|frame| frame.lang == Language::Native);
        let location = Location::of(frames, &options.user_code);
        let stack = Stack {
            id: Some(first.stack_id),
            line: self.intern(Location { node: None, ..location.clone() }),
            location: self.intern(location),
            is_cut: first.cut.is_some(),
            python_frames,
            is_through_pool: (first.lang == Language::Native).then(|| native.any(is_in_pool)),
            phase: options.rules.phase(&rules),
            rules,
            step_lines: [options.step_function.as_slice(), &options.rules.step_functions].map(line_in),
            frames: shown.take(SHOWN_FRAMES).map(|frame| self.intern(Location::at(frame))).collect(),
        };
        self.by_id.insert(first.stack_id, self.all.len() as u32);
        self.all.push(stack);
    }
}
