//! Every CANN function that takes or gives back memory. Arguments count from 0.
//!
//! From CANN 8.3 each `aclrtX` jumps to an `aclrtXImpl`, which nothing else calls and so needs no row.

use memscope_common::Operand;

use super::placement::{
    ACL_PROPERTIES, APP_DEVICE, APP_HOST, DEVICE, DRIVER_FLAGS, DRIVER_PROPERTIES, HOST, RUNTIME_PROPERTIES,
    WHOLE_DEVICE, device_unless_configured, device_with_module, host_with_module,
};
use crate::api::{
    Action::{self, *},
    Api, Details,
    Level::{self, Api as Acl, Driver, Runtime},
};

/// A function whose argument 0 is its subject, and whose argument 1 is the size.
const fn sized(level: Level, symbol: &'static str, action: Action, details: Details) -> Api {
    Api { symbol, level, action, subject: Operand::argument(0), size: Operand::argument(1), details }
}

/// A function that is told no size.
const fn bare(level: Level, symbol: &'static str, action: Action, subject: u8, details: Details) -> Api {
    Api { symbol, level, action, subject: Operand::argument(subject), size: Operand::UNUSED, details }
}

const NONE: Details = Details::NONE;
const MAPPED_HANDLE: Details = Details { operands: [Operand::argument(3), Operand::UNUSED], ..NONE };

/// The table.
pub static APIS: &[Api] = &[
    sized(Acl, "aclrtMalloc", Alloc, APP_DEVICE),
    sized(Acl, "aclrtMallocAlign32", Alloc, APP_DEVICE),
    sized(Acl, "aclrtMallocCached", Alloc, APP_DEVICE),
    sized(Acl, "aclrtMallocWithCfg", Alloc, device_unless_configured(3)),
    sized(Acl, "aclrtMallocForTaskScheduler", Alloc, device_unless_configured(3)),
    sized(Acl, "aclrtMallocHost", Alloc, APP_HOST),
    sized(Acl, "aclrtMallocHostWithCfg", Alloc, HOST),
    sized(Acl, "aclrtMemAllocManaged", Alloc, DEVICE),
    sized(Acl, "aclrtMemPoolMallocAsync", Alloc, DEVICE),
    sized(Acl, "acldvppMalloc", Alloc, DEVICE),
    sized(Acl, "acldvppMallocWithCfg", Alloc, device_unless_configured(3)),
    bare(Acl, "aclrtFree", Free, 0, NONE),
    bare(Acl, "aclrtFreeWithDevSync", Free, 0, NONE),
    bare(Acl, "aclrtFreeHost", Free, 0, HOST),
    bare(Acl, "aclrtFreeHostWithDevSync", Free, 0, HOST),
    bare(Acl, "aclrtMemPoolFreeAsync", Free, 0, NONE),
    bare(Acl, "acldvppFree", Free, 0, NONE),
    sized(Acl, "aclrtMallocPhysical", AllocHandle, ACL_PROPERTIES),
    bare(Acl, "aclrtMemRetainAllocationHandle", RefHandle, 1, NONE),
    bare(Acl, "aclrtMemImportFromShareableHandle", RefHandle, 2, NONE),
    bare(Acl, "aclrtMemImportFromShareableHandleV2", RefHandle, 3, NONE),
    bare(Acl, "aclrtFreePhysical", FreeHandle, 0, NONE),
    sized(Acl, "aclrtReserveMemAddress", Reserve, NONE),
    sized(Acl, "aclrtReserveMemAddressNoUCMemory", Reserve, NONE),
    bare(Acl, "aclrtReleaseMemAddress", Unreserve, 0, NONE),
    sized(Acl, "aclrtMapMem", Map, MAPPED_HANDLE),
    sized(Acl, "aclrtMemMapNoAccess", Map, MAPPED_HANDLE),
    bare(Acl, "aclrtUnmapMem", Unmap, 0, NONE),
    Api { size: Operand::argument(2), ..bare(Acl, "aclrtGetMemInfo", Measure, 1, WHOLE_DEVICE) },
    bare(Acl, "aclrtSetDevice", SetDevice, 0, NONE),
    bare(Acl, "aclrtCreateContext", SetDevice, 1, NONE),
    bare(Acl, "aclrtSetCurrentContext", SetContext, 0, NONE),
    //
    sized(Runtime, "rtMalloc", Alloc, device_with_module(3)),
    sized(Runtime, "rtMallocCached", Alloc, device_with_module(3)),
    sized(Runtime, "rtsMalloc", Alloc, device_unless_configured(4)),
    sized(Runtime, "rtMemAlloc", Alloc, device_unless_configured(4)),
    sized(Runtime, "rtMallocHost", Alloc, host_with_module(2)),
    sized(Runtime, "rtsMallocHost", Alloc, HOST),
    sized(Runtime, "rtDvppMalloc", Alloc, device_with_module(2)),
    sized(Runtime, "rtDvppMallocWithFlag", Alloc, device_with_module(3)),
    sized(Runtime, "rtMemAllocManaged", Alloc, device_with_module(3)),
    sized(Runtime, "rtMemPoolMallocAsync", Alloc, DEVICE),
    bare(Runtime, "rtFree", Free, 0, NONE),
    bare(Runtime, "rtsFree", Free, 0, NONE),
    bare(Runtime, "rtFreeWithDevSync", Free, 0, NONE),
    bare(Runtime, "rtFreeHost", Free, 0, HOST),
    bare(Runtime, "rtsFreeHost", Free, 0, HOST),
    bare(Runtime, "rtFreeHostWithDevSync", Free, 0, HOST),
    bare(Runtime, "rtDvppFree", Free, 0, NONE),
    bare(Runtime, "rtMemFreeManaged", Free, 0, NONE),
    bare(Runtime, "rtMemPoolFreeAsync", Free, 0, NONE),
    sized(Runtime, "rtMallocPhysical", AllocHandle, RUNTIME_PROPERTIES),
    sized(Runtime, "rtsMemMallocPhysical", AllocHandle, device_unless_configured(3)),
    bare(Runtime, "rtFreePhysical", FreeHandle, 0, NONE),
    Api { subject: Operand::field(0, 0), ..bare(Runtime, "rtsMemFreePhysical", FreeHandle, 0, NONE) },
    sized(Runtime, "rtReserveMemAddress", Reserve, NONE),
    bare(Runtime, "rtReleaseMemAddress", Unreserve, 0, NONE),
    sized(Runtime, "rtMapMem", Map, MAPPED_HANDLE),
    bare(Runtime, "rtUnmapMem", Unmap, 0, NONE),
    bare(Runtime, "rtSetDevice", SetDevice, 0, NONE),
    //
    sized(Driver, "halMemAlloc", Alloc, DRIVER_FLAGS),
    sized(Driver, "halMemAllocInner", Alloc, DRIVER_FLAGS),
    bare(Driver, "halMemFree", Free, 0, NONE),
    bare(Driver, "halMemFreeInner", Free, 0, NONE),
    sized(Driver, "halMemCreate", AllocHandle, DRIVER_PROPERTIES),
    bare(Driver, "halMemImportFromShareableHandle", RefHandle, 2, NONE),
    bare(Driver, "halMemRelease", FreeHandle, 0, NONE),
    sized(Driver, "halMemAddressReserve", Reserve, NONE),
    bare(Driver, "halMemAddressFree", Unreserve, 0, NONE),
    sized(Driver, "halMemMap", Map, MAPPED_HANDLE),
    bare(Driver, "halMemUnmap", Unmap, 0, NONE),
];
