use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};

use super::{Constant, Flow, Instruction};

pub(super) const CALL_BYTES: u64 = 5;

const ARGUMENTS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

pub(super) fn decode(code: &[u8], start: u64) -> Vec<Instruction> {
    Decoder::with_ip(64, code, start, DecoderOptions::NONE)
        .into_iter()
        .take_while(|decoded| !decoded.is_invalid())
        .map(|decoded| Instruction { address: decoded.ip(), flow: flow(&decoded), constant: constant(&decoded) })
        .collect()
}

fn flow(decoded: &iced_x86::Instruction) -> Flow {
    let target = decoded.near_branch_target();
    match decoded.flow_control() {
        FlowControl::Next => Flow::Next,
        FlowControl::Call | FlowControl::IndirectCall => Flow::Call(decoded.is_call_near().then_some(target)),
        FlowControl::ConditionalBranch => Flow::Branch(target),
        FlowControl::UnconditionalBranch => Flow::Jump(target),
        FlowControl::Return => Flow::Return,
        _ => Flow::Unknown,
    }
}

fn constant(decoded: &iced_x86::Instruction) -> Option<Constant> {
    if decoded.mnemonic() != Mnemonic::Mov {
        return None;
    }
    let register = (decoded.op0_kind() == OpKind::Register).then(|| decoded.op0_register().full_register());
    let argument = ARGUMENTS.iter().position(|&argument| Some(argument) == register);
    Some(Constant { value: decoded.try_immediate(1).ok()?, argument: argument.map(|index| index as u8) })
}

pub(super) fn possible_calls(code: &[u8], start: u64, target: u64) -> impl Iterator<Item = u64> {
    memchr::memchr_iter(0xe8, code).filter_map(move |position| {
        let distance = i32::from_le_bytes(*code[position + 1..].first_chunk()?);
        let address = start.wrapping_add(position as u64);
        (address.wrapping_add(CALL_BYTES).wrapping_add_signed(distance.into()) == target).then_some(address)
    })
}

pub(super) fn skippable_prefix(code: &[u8]) -> u64 {
    let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
    let (first, second) = (decoder.decode(), decoder.decode());
    let is_emulated = matches!(second.code(), Code::Push_r64 | Code::Jmp_rel8_64 | Code::Jmp_rel32_64);
    if first.code() == Code::Endbr64 && is_emulated { first.len() as u64 } else { 0 }
}
