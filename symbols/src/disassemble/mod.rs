//! As much disassembly as finding a call in a stripped library needs.

mod aarch64;
mod x86_64;

use std::{collections::VecDeque, ops::Range};

use crate::{Architecture, ElfError, ElfFile};

/// A longer "function" is a corrupt table.
const MAX_FUNCTION_BYTES: u64 = 4 << 20;

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// To the next one.
    Next,
    /// To a function, if it is known which, and then to the next one.
    Call(Option<u64>),
    /// To the address, or to the next one.
    Branch(u64),
    /// To the address.
    Jump(u64),
    /// To the caller.
    Return,
    /// Nowhere that can be told from the code.
    Unknown,
}

/// A constant that an instruction moves into a register or memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Constant {
    /// The value.
    pub value: u64,
    /// The C argument, from 0, whose register receives it.
    pub argument: Option<u8>,
}

/// One decoded instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// Where it is.
    pub address: u64,
    /// Where control goes.
    pub flow: Flow,
    /// The constant that it moves.
    pub constant: Option<Constant>,
}

/// A direct call.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// Where the call instruction is.
    pub address: u64,
    /// What it calls.
    pub target: u64,
    /// The instructions since the call before it.
    pub setup: &'a [Instruction],
}

/// A function, decoded from its first byte on, so each address in it is an instruction boundary.
pub struct Function {
    instructions: Vec<Instruction>,
}

impl Function {
    /// Decodes the function that occupies `range`.
    pub fn decode(file: &ElfFile, range: Range<u64>) -> Result<Self, ElfError> {
        if range.end.saturating_sub(range.start) > MAX_FUNCTION_BYTES {
            return Err(ElfError::Corrupt("table of functions"));
        }
        Ok(Self::from_bytes(file.architecture(), &file.read(range.clone())?, range.start))
    }

    /// Decodes `code`, which is at `start`, up to the first byte that is no instruction.
    pub fn from_bytes(architecture: Architecture, code: &[u8], start: u64) -> Self {
        let instructions = match architecture {
            Architecture::X86_64 => x86_64::decode(code, start),
            Architecture::Aarch64 => aarch64::decode(code, start),
        };
        Self { instructions }
    }

    /// In address order.
    pub fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    /// Its direct calls, in address order.
    pub fn calls(&self) -> impl Iterator<Item = Call<'_>> {
        self.instructions.split_inclusive(|instruction| matches!(instruction.flow, Flow::Call(_))).filter_map(|run| {
            let (last, setup) = run.split_last()?;
            let Flow::Call(Some(target)) = last.flow else { return None };
            Some(Call { address: last.address, target, setup })
        })
    }

    fn position(&self, address: u64) -> Option<usize> {
        self.instructions.binary_search_by_key(&address, |instruction| instruction.address).ok()
    }

    /// The fewest instructions that lead from the one at `from` to one that `is_goal`.
    pub fn distance(&self, from: u64, is_goal: impl Fn(&Instruction) -> bool) -> Option<usize> {
        let mut seen = vec![false; self.instructions.len()];
        let mut queue = VecDeque::from([(self.position(from)?, 0)]);
        while let Some((position, distance)) = queue.pop_front() {
            let instruction = &self.instructions[position];
            if distance > 0 && is_goal(instruction) {
                return Some(distance);
            }
            let successors = match instruction.flow {
                Flow::Next | Flow::Call(_) => [Some(position + 1), None],
                Flow::Branch(target) => [Some(position + 1), self.position(target)],
                Flow::Jump(target) => [self.position(target), None],
                Flow::Return | Flow::Unknown => [None, None],
            };
            for next in successors.into_iter().flatten() {
                if seen.get_mut(next).is_some_and(|seen| !std::mem::replace(seen, true)) {
                    queue.push_back((next, distance + 1));
                }
            }
        }
        None
    }
}

/// Every place in `.text` whose bytes read as a direct call of `target`. On x86-64 one may be the middle of
/// another instruction, so check each with [`Function::calls`].
pub fn possible_calls(file: &ElfFile, target: u64) -> Result<Vec<u64>, ElfError> {
    const STEP: u64 = 1 << 20;
    const MAX_FOUND: usize = 4096;
    let text = file.section_range(".text").ok_or(ElfError::Corrupt(".text"))?;
    let mut found = Vec::new();
    for start in text.clone().step_by(STEP as usize) {
        match file.architecture() {
            Architecture::X86_64 => {
                let overlap = x86_64::CALL_BYTES - 1;
                let code = file.read(start..start.saturating_add(STEP + overlap).min(text.end))?;
                found.extend(x86_64::possible_calls(&code, start, target));
            }
            Architecture::Aarch64 => {
                let code = file.read(start..start.saturating_add(STEP).min(text.end))?;
                found.extend(aarch64::calls(&code, start, target));
            }
        }
        if found.len() > MAX_FOUND {
            break;
        }
    }
    Ok(found)
}

/// Where to probe the function at `entry`: past a leading `endbr64`, which the kernel has to single-step, if it can
/// emulate the instruction after. The stack and the arguments are the same at both.
pub fn entry_probe_address(file: &ElfFile, entry: u64) -> u64 {
    match (file.architecture(), file.read(entry..entry.saturating_add(16))) {
        (Architecture::X86_64, Ok(code)) => entry + x86_64::skippable_prefix(&code),
        _ => entry,
    }
}
