"""Calls every allocating and freeing entry point, and says which rows that must give.

Sizes and modules are the documented ones: `aclrtMalloc` rounds to 32 and adds 32, the runtime only rounds.
"""

import ctypes

from job import call, load, pause, take, words

DEVICE, HCCL, GE, MIB2 = 3, 3, 45, 2 << 20
ON_DEVICE = DEVICE | 1 << 10 | 1 << 14
rows = []


def expect(kind, api, address, size, requested=None, module=None, space="device"):
    rows.append([kind, api, address, size, requested, module, space, DEVICE if space == "device" else None])


def pair(allocate, arguments, free, size, module, space="device"):
    address = take(allocate, 1000, *arguments)
    expect("alloc", allocate, address, size, 1000, module, space)
    assert call(free, address, 0) == 0
    expect("free", free, address, size, None, module, space)


def physical(names, properties, module):
    reserve, create, map_, unmap, release, unreserve = names
    address = take(reserve, 8 * MIB2, 0, 0, 0)
    expect("reserve", reserve, address, 8 * MIB2, 8 * MIB2, space=None)
    handle = take(create, MIB2, properties, 0)
    expect("alloc", create, handle, MIB2, MIB2, module)
    assert call(map_, address, MIB2, 0, handle, 0) == 0
    expect("map", map_, address, MIB2, MIB2, module)
    assert call(unmap, address) == 0
    expect("unmap", unmap, address, MIB2, None, module)
    assert call(release, handle) == 0
    expect("free", release, handle, MIB2, None, module)
    assert call(unreserve, address) == 0
    expect("unreserve", unreserve, address, 8 * MIB2, space=None)


load()
pause()
call("aclrtSetDevice", DEVICE)
pair("aclrtMalloc", [0], "aclrtFree", 1056, "APP")
pair("aclrtMallocAlign32", [0], "aclrtFreeWithDevSync", 1024, "APP")
pair("aclrtMallocCached", [0], "aclrtFree", 1056, "APP")
pair("aclrtMallocWithCfg", [0, 0], "aclrtFree", 1024, "APP")
pair("aclrtMallocForTaskScheduler", [0, 0], "aclrtFree", 1024, "APP")
pair("aclrtMallocHost", [], "aclrtFreeHost", 1000, "APP", "host")
pair("aclrtMallocHostWithCfg", [0], "aclrtFreeHostWithDevSync", 1000, "APP", "host")
pair("aclrtMemAllocManaged", [1], "rtMemFreeManaged", 1000, "APP")
pair("aclrtMemPoolMallocAsync", [1, 0], "aclrtMemPoolFreeAsync", 1000, None)
pair("acldvppMalloc", [], "acldvppFree", 1000, "DVPP")
pair("acldvppMallocWithCfg", [0, 0], "acldvppFree", 1000, "DVPP")
pair("rtMalloc", [2, HCCL], "rtFree", 1024, "HCCL")
pair("rtMallocCached", [2, GE], "rtsFree", 1024, "GE")
pair("rtsMalloc", [0, 0, 0], "rtFreeWithDevSync", 1024, "APP")
pair("rtMemAlloc", [0, 0, 0], "rtFree", 1024, "APP")
pair("rtMallocHost", [GE], "rtFreeHost", 1000, "GE", "host")
pair("rtMallocHost", [GE], "rtFreeHostWithDevSync", 1000, "GE", "host")
pair("rtsMallocHost", [0], "rtsFreeHost", 1000, "APP", "host")
pair("rtDvppMalloc", [6], "rtDvppFree", 1000, "DVPP")
pair("rtDvppMallocWithFlag", [0, 6], "rtDvppFree", 1000, "DVPP")
pair("rtMemAllocManaged", [1, GE], "rtMemFreeManaged", 1000, "GE")
pair("rtMemPoolMallocAsync", [1, 0], "rtMemPoolFreeAsync", 1000, None)
pair("halMemAlloc", [ON_DEVICE | 7 << 56], "halMemFree", 1000, "RUNTIME")
pair("halMemAllocInner", [ON_DEVICE | 99 << 56], "halMemFreeInner", 1000, "99")
pair("halMemAlloc", [2 << 10 | HCCL << 56], "halMemFree", 1000, "HCCL", "host")

acl_properties = words(0, 0, 4, DEVICE, 1, 0, 0, 0)
verbs = ["ReserveMemAddress", "MallocPhysical", "MapMem", "UnmapMem", "FreePhysical", "ReleaseMemAddress"]
acl = ["aclrt" + verb for verb in verbs]
physical(acl, acl_properties, "APP")
physical(["aclrtReserveMemAddressNoUCMemory", acl[1], "aclrtMemMapNoAccess", *acl[3:]], acl_properties, "APP")
physical(["rt" + verb for verb in verbs], words(1, DEVICE, GE, 1, 0, 0, 0, 0), "GE")
verbs = ["AddressReserve", "Create", "Map", "Unmap", "Release", "AddressFree"]
physical(["halMem" + verb for verb in verbs], words(1, DEVICE, HCCL, 1, 0, 0, 0, 0), "HCCL")

handle = take("rtsMemMallocPhysical", MIB2, 0, 0)
expect("alloc", "rtsMemMallocPhysical", handle, MIB2, MIB2, "APP")
assert call("rtsMemFreePhysical", ctypes.byref(ctypes.c_uint64(handle))) == 0
expect("free", "rtsMemFreePhysical", handle, MIB2, None, "APP")
pause(rows)
