//! What old and new kernels demand of the checked-in objects. No 4.19 kernel is at hand to say so itself.

use std::collections::BTreeSet;

use super::*;

const EXIT: u8 = 0x95;
const JUMP: u8 = 0x05;
const TAIL_CALL: i32 = 12;
const PROBE_READ: i32 = 4;

fn objects(kind: &str) -> impl Iterator<Item = aya_obj::Object> {
    ["x86_64", "aarch64"].into_iter().map(move |architecture| {
        let bytes = std::fs::read(format!("{}/bpf/{architecture}-{kind}.o", env!("CARGO_MANIFEST_DIR"))).unwrap();
        aya_obj::Object::parse(&bytes).unwrap()
    })
}

fn programs(kind: &str) -> Vec<(String, Vec<bpf_insn>)> {
    let of = |object: aya_obj::Object| -> Vec<_> {
        object.programs.keys().map(|name| (name.clone(), instructions(&object, name).unwrap().to_vec())).collect()
    };
    let programs: Vec<_> = objects(kind).flat_map(of).collect();
    assert!(programs.len() >= 14);
    programs
}

fn helpers(code: &[bpf_insn]) -> Vec<i32> {
    code.iter().filter(|instruction| instruction.code == CALL).map(|instruction| instruction.imm).collect()
}

/// Removes instructions that nothing leads to until none is left, which works only if there is no cycle.
fn has_loop(code: &[bpf_insn]) -> bool {
    let successors = |at: usize| {
        let target = at.wrapping_add_signed(1 + isize::from(code[at].off));
        match code[at].code {
            EXIT => vec![],
            JUMP => vec![target],
            other if other & 7 == 5 && other != CALL => vec![at + 1, target],
            _ => vec![at + 1],
        }
    };
    let mut ways_in = vec![0; code.len()];
    (0..code.len()).flat_map(successors).for_each(|next| ways_in[next] += 1);
    let (mut ready, mut removed) = (vec![0], 0);
    while let Some(at) = ready.pop() {
        removed += 1;
        for next in successors(at) {
            ways_in[next] -= 1;
            ready.extend((ways_in[next] == 0).then_some(next));
        }
    }
    removed != code.len()
}

#[test]
fn legacy_programs_fit_linux_4_19() {
    // Map lookup, update and delete, probe_read, ktime_get_ns, get_smp_processor_id, tail_call,
    // get_current_pid_tgid, perf_event_output, get_current_task: all from 4.8 or before.
    let allowed = BTreeSet::from([1, 2, 3, 4, 5, 8, 12, 14, 25, 35]);
    for (name, code) in programs("legacy") {
        assert!(code.len() <= 4096, "{name} has {} instructions", code.len());
        assert!(!has_loop(&code), "{name} has a loop");
        assert!(BTreeSet::from_iter(helpers(&code)).is_subset(&allowed), "{name} calls {:?}", helpers(&code));
    }
    assert!(programs("modern").iter().any(|(_, code)| has_loop(code)), "the check must be able to fail");
}

#[test]
fn legacy_maps_exist_in_linux_4_19() {
    // Hash, array, program array, perf event array, LRU hash.
    for object in objects("legacy") {
        for (name, map) in &object.maps {
            assert!([1, 2, 3, 4, 9].contains(&map.map_type()), "{name}");
            assert_eq!(map.section_kind(), aya_obj::EbpfSectionKind::Maps, "{name} is global data");
        }
    }
}

#[test]
fn no_object_needs_btf_subprograms_or_newer_instructions() {
    for kind in ["modern", "legacy"] {
        assert!(objects(kind).all(|object| object.btf.is_none()));
        for (name, code) in programs(kind) {
            for instruction in code {
                let (class, mode) = (instruction.code & 7, instruction.code & 0xe0);
                assert!(class != 6, "{name} has a 32-bit jump");
                assert!(instruction.code != CALL || instruction.src_reg() == 0, "{name} calls a subprogram");
                assert!((class, mode) != (3, 0xc0) || instruction.imm == 0, "{name} has an atomic other than add");
            }
        }
    }
}

#[test]
fn every_probe_that_a_target_hits_has_a_tail_call() {
    for (name, code) in [programs("modern"), programs("legacy")].concat() {
        let is_exempt = name == "peek" || name.starts_with("task_");
        assert!(is_exempt || helpers(&code).contains(&TAIL_CALL), "{name} could be given a per-CPU stack");
    }
}

#[test]
fn patching_sets_the_site_and_switches_only_user_reads() {
    for (name, mut code) in programs("legacy") {
        let count =
            |code: &[bpf_insn], operation, value| code.iter().filter(|i| (i.code, i.imm) == (operation, value)).count();
        let (reads, marks) = (count(&code, CALL, PROBE_READ), count(&code, MOVE_IMMEDIATE, USER_READ_MARK));
        patch(&mut code, 3977, Variant::Legacy(UserReads::UserOnly));
        assert_eq!(count(&code, MOVE_IMMEDIATE, 3977), usize::from(name == "enter_numbered"));
        assert_eq!((count(&code, CALL, PROBE_READ_USER), count(&code, CALL, PROBE_READ)), (marks, reads - marks));
        assert_eq!(marks == 0, name.starts_with("task_"), "{name}");
    }
}
