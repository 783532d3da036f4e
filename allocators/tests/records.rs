//! What captured values are taken to mean.

use memscope_allocators::{
    DeviceId, Observation, Role,
    cann::{DeviceMap, namespace_devices},
    torch_npu::{Pool, PoolSite},
};
use memscope_common::{Capture, EventRecord, Header, Registers};

fn observe(site: PoolSite, tags: [u8; 4], size: i64, unreadable: u32) -> Observation {
    let values = [u32::from_le_bytes(tags).into(), 0x1000, size as u64, 512, 2048, 512];
    let (header, capture) =
        (Header { kind: Header::EVENT, host_tid: 1, time: 1 }, Capture { site: 0, unreadable, values });
    let registers = Registers::default();
    let record = EventRecord { header, pid: 1, tid: 1, status: 0, flags: 0, outer: capture, inner: capture, registers };
    Role::TorchNpu(site).observe(&Role::TorchNpu(site), &record)
}

fn pool_size(site: PoolSite, tags: [u8; 4], size: i64) -> Option<u64> {
    match observe(site, tags, size, 0) {
        Observation::Event(event, DeviceId::User(3)) => event.size,
        other => {
            assert_eq!(other, Observation::Implausible);
            None
        }
    }
}

#[test]
fn pool_reports_of_both_layouts_are_accepted_and_nothing_else() {
    let (alloc, free) = (PoolSite::Alloc(Pool::Caching), PoolSite::Free(Pool::Caching));
    assert_eq!(pool_size(alloc, [20, 3, 0, 0], 512), Some(512));
    assert_eq!(pool_size(free, [20, 3, 0, 1], -512), Some(512));
    assert_eq!(pool_size(free, [20, 3, 1, 0], -512), Some(512));
    assert_eq!(pool_size(PoolSite::Alloc(Pool::Workspace), [20, 3, 1, 0], 512), Some(512));
    assert_eq!(pool_size(alloc, [1, 3, 0, 0], 512), None);
    assert_eq!(pool_size(alloc, [20, 3, 0, 1], -512), None);
    assert_eq!(pool_size(free, [20, 3, 0, 2], -512), None);
    assert_eq!(pool_size(free, [20, 3, 0, 1], 512), None);
}

#[test]
fn the_visible_list_ends_at_the_first_stray_character() {
    let on_host = |list, user| DeviceMap::new(list, None).resolve(DeviceId::User(user), None);
    assert_eq!([on_host(None, 1), on_host(Some(""), 1), on_host(Some("4,6"), 1)], [Some(1), Some(1), Some(6)]);
    assert_eq!([on_host(Some("4, 6"), 0), on_host(Some("4, 6"), 1), on_host(Some("4x,6"), 1)], [Some(4), None, None]);
}

#[test]
fn a_namespace_table_that_is_not_understood_is_ignored() {
    assert_eq!(namespace_devices("something else\n0 1\n", |_| true), None);
    assert_eq!(namespace_devices("ns_id 1 root_tgid 9 x\nlogic_devid udevid\n 0 5\n", |pid| pid == 8), None);
}

#[test]
fn an_unreadable_report_is_one_lost_event_and_no_reason_to_distrust_the_site() {
    assert_eq!(observe(PoolSite::Alloc(Pool::Caching), [0; 4], 0, 1), Observation::Lost);
}
