//! Instructions have one size, and the few that matter here are told apart by a mask.

use super::{Constant, Flow, Instruction};

fn words(code: &[u8], start: u64) -> impl Iterator<Item = (u64, u32)> {
    let words = code.as_chunks().0.iter().enumerate();
    words.map(move |(index, bytes)| (start.wrapping_add(index as u64 * 4), u32::from_le_bytes(*bytes)))
}

pub(super) fn decode(code: &[u8], start: u64) -> Vec<Instruction> {
    let decode = |(address, word)| Instruction { address, flow: flow(address, word), constant: constant(word) };
    words(code, start).map(decode).collect()
}

fn flow(address: u64, word: u32) -> Flow {
    let target = |lowest_bit: u32, bits: u32| {
        let instructions = (word << (32 - lowest_bit - bits)) as i32 >> (32 - bits);
        address.wrapping_add_signed(i64::from(instructions) * 4)
    };
    match word {
        _ if word & 0xfc00_0000 == 0x9400_0000 => Flow::Call(Some(target(0, 26))), // bl
        _ if word & 0xfc00_0000 == 0x1400_0000 => Flow::Jump(target(0, 26)),       // b
        _ if word & 0xff00_0000 == 0x5400_0000 => Flow::Branch(target(5, 19)),     // b.cond
        _ if word & 0x7e00_0000 == 0x3400_0000 => Flow::Branch(target(5, 19)),     // cbz, cbnz
        _ if word & 0x7e00_0000 == 0x3600_0000 => Flow::Branch(target(5, 14)),     // tbz, tbnz
        _ if word & 0xfeff_0000 == 0xd63f_0000 => Flow::Call(None),                // blr, blraa
        _ if word & 0xffff_0000 == 0xd65f_0000 => Flow::Return,                    // ret, retaa
        _ if word & 0xfeff_0000 == 0xd61f_0000 => Flow::Unknown,                   // br, braa
        _ if word & 0xffe0_0000 == 0xd420_0000 => Flow::Unknown,                   // brk
        _ => Flow::Next,
    }
}

/// `movz` without a shift.
fn constant(word: u32) -> Option<Constant> {
    let register = (word & 31) as u8;
    let constant = Constant { value: (word >> 5 & 0xffff).into(), argument: (register < 8).then_some(register) };
    (word & 0x7fe0_0000 == 0x5280_0000).then_some(constant)
}

pub(super) fn calls(code: &[u8], start: u64, target: u64) -> impl Iterator<Item = u64> {
    let is_call = move |&(address, word): &(u64, u32)| flow(address, word) == Flow::Call(Some(target));
    words(code, start).filter(is_call).map(|(address, _)| address)
}
