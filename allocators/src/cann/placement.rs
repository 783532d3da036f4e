//! How CANN's arguments say where memory is and who owns it.

use memscope_common::Operand;
use memscope_ledger::{Space, Text};

use crate::{
    DeviceId,
    api::{Details, Placement},
};

const APP: u32 = 33;

#[rustfmt::skip]
const MODULES: [(u32, &str); 53] = [
    (0, "UNKNOWN"), (1, "IDEDD"), (2, "IDEDH"), (3, "HCCL"), (4, "FMK"), (5, "HIAIENGINE"), (6, "DVPP"),
    (7, "RUNTIME"), (8, "CCE"), (9, "HLT"), (22, "DEVMM"), (23, "TSDRV"), (24, "LIBMEDIA"), (25, "CCECPU"),
    (26, "ASCENDDK"), (27, "HCCP_SCHE"), (28, "HCCP"), (29, "ROCE"), (30, "TEFUSION"), (31, "PROFILING"), (32, "DP"),
    (APP, "APP"), (35, "TSDUMP"), (36, "AICPU"), (37, "AICPU_SCHE"), (38, "TDT"), (39, "FE"), (40, "MD"), (41, "MB"),
    (42, "ME"), (45, "GE"), (48, "ASCENDCL"), (54, "PROCMGR"), (56, "AIVECTOR"), (57, "TBE"), (58, "FV"),
    (60, "TUNE"), (61, "HSS"), (62, "FFTS"), (63, "OP"), (64, "UDF"), (65, "HICAID"), (66, "TSYNC"), (67, "AUDIO"),
    (68, "TPRT"), (69, "ASCENDCKERNEL"), (70, "ASYS"), (71, "ATRACE"), (72, "RTC"), (73, "SYSMONITOR"), (74, "AML"),
    (75, "MBUFF"), (76, "CUSTOM_SCHE"),
];

fn module_name(id: u32) -> Text {
    MODULES.iter().find(|(known, _)| *known == id).map_or_else(|| id.to_string().into(), |(_, name)| (*name).into())
}

fn on_device(device: DeviceId, module: Option<u32>) -> Placement {
    Placement { space: Some(Space::Device), device, module: module.map(module_name), is_reservation: false }
}

fn on_host(module: Option<u32>) -> Placement {
    Placement { space: Some(Space::Host), ..on_device(DeviceId::Unknown, module) }
}

const fn fixed(read: fn([u64; 2]) -> Placement) -> Details {
    Details { read, ..Details::NONE }
}

const fn from_argument(argument: u8, read: fn([u64; 2]) -> Placement) -> Details {
    Details { operands: [Operand::argument(argument), Operand::UNUSED], read }
}

pub(super) const DEVICE: Details = fixed(|_| on_device(DeviceId::Current, None));
pub(super) const HOST: Details = fixed(|_| on_host(None));
pub(super) const APP_DEVICE: Details = fixed(|_| on_device(DeviceId::Current, Some(APP)));
pub(super) const APP_HOST: Details = fixed(|_| on_host(Some(APP)));

pub(super) const fn device_with_module(argument: u8) -> Details {
    from_argument(argument, |[module, _]| on_device(DeviceId::Current, Some((module as u16).into())))
}

pub(super) const fn host_with_module(argument: u8) -> Details {
    from_argument(argument, |[module, _]| on_host(Some((module as u16).into())))
}

/// A configuration may name another device, in a list that only the driver's flags sum up.
pub(super) const fn device_unless_configured(argument: u8) -> Details {
    from_argument(argument, |[config, _]| {
        on_device(if config == 0 { DeviceId::Current } else { DeviceId::Unknown }, None)
    })
}

/// `aclrtMemAttr`: 1 is all of the HBM, and most others are one kind of page.
pub(super) const WHOLE_DEVICE: Details =
    from_argument(
        0,
        |[attribute, _]| {
            if attribute as u32 == 1 { on_device(DeviceId::Current, None) } else { Placement::UNKNOWN }
        },
    );

/// `halMemAlloc`'s flags: the device in bits 0 to 9, the kind in 10 to 13, the module in 56 to 63.
pub(super) const DRIVER_FLAGS: Details = from_argument(2, |[flags, _]| {
    const HOST_KINDS: [u64; 3] = [2, 4, 6];
    const RESERVED_RANGE: u64 = 5;
    let (kind, module) = (flags >> 10 & 15, Some((flags >> 56) as u32));
    if HOST_KINDS.contains(&kind) {
        return on_host(module);
    }
    Placement { is_reservation: kind == RESERVED_RANGE, ..on_device(DeviceId::Logical(flags as u32 & 0x3ff), module) }
});

/// `aclrtPhysicalMemProp`: the location's id at 12 and its type at 16.
pub(super) const ACL_PROPERTIES: Details = Details {
    operands: [Operand::field(2, 12), Operand::UNUSED],
    read: |[location, _]| match location >> 32 {
        1 => on_device(DeviceId::User(location as u32), Some(APP)),
        _ => on_host(Some(APP)),
    },
};

/// `drv_mem_prop`: the side at 0, the device at 4, the module at 8.
fn driver_properties([location, module]: [u64; 2], device: fn(u32) -> DeviceId) -> Placement {
    match location as u32 {
        1 => on_device(device((location >> 32) as u32), Some(module as u32)),
        _ => on_host(Some(module as u32)),
    }
}

const PROPERTY_FIELDS: [Operand; 2] = [Operand::field(2, 0), Operand::field(2, 8)];

pub(super) const DRIVER_PROPERTIES: Details =
    Details { operands: PROPERTY_FIELDS, read: |values| driver_properties(values, DeviceId::Logical) };

/// The runtime is given the same structure, and turns its device into the driver's number only later.
pub(super) const RUNTIME_PROPERTIES: Details =
    Details { operands: PROPERTY_FIELDS, read: |values| driver_properties(values, DeviceId::User) };
