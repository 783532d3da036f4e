/* AscendCL's aclrt* calls: check the arguments, pad the size and jump to the runtime. */
#include "internal.h"

int aclrtSetDevice(int32_t device) { return rtSetDevice(device); }
int aclrtGetDevice(int32_t *device) { return rtGetDevice(device); }
int aclrtGetDeviceCount(uint32_t *count) { return rtGetDeviceCount((int32_t *)count); }

int aclrtGetMemInfo(int attr, size_t *free_bytes, size_t *total_bytes)
{
    return rtMemGetInfoEx(attr, free_bytes, total_bytes);
}

/* The bits above the low byte are bandwidth and access hints. */
static int page_policy(int policy) { return policy & 0xff; }

static bool valid(void **out, size_t size, int policy)
{
    return out && size && page_policy(policy) <= POLICY_GIANT_ONLY_P2P;
}

static uint32_t runtime_type(int policy) { return RT_MEMORY_HBM | RT_MEMORY_POLICY(page_policy(policy)); }
static uint64_t with_guard(size_t size, int policy) { return padded(size, page_policy(policy) < POLICY_GIANT_ONLY ? 32 : 0); }

int aclrtMalloc(void **out, size_t size, int policy)
{
    if (!valid(out, size, policy))
        return ACL_BAD_ARGUMENT;
    return rtMalloc(out, with_guard(size, policy), runtime_type(policy), MODULE_APP);
}

int aclrtMallocAlign32(void **out, size_t size, int policy)
{
    if (!valid(out, size, policy))
        return ACL_BAD_ARGUMENT;
    return rtMalloc(out, padded(size, 0), runtime_type(policy), MODULE_APP);
}

int aclrtMallocCached(void **out, size_t size, int policy)
{
    if (!valid(out, size, policy))
        return ACL_BAD_ARGUMENT;
    return rtMallocCached(out, with_guard(size, policy), runtime_type(policy), MODULE_APP);
}

int aclrtMallocWithCfg(void **out, size_t size, int policy, const aclrtMallocConfig *cfg)
{
    return valid(out, size, policy) ? rtsMalloc(out, size, policy, 0, cfg) : ACL_BAD_ARGUMENT;
}

int aclrtMallocForTaskScheduler(void **out, size_t size, int policy, const aclrtMallocConfig *cfg)
{
    return valid(out, size, policy) ? rtsMalloc(out, size, policy, 0, cfg) : ACL_BAD_ARGUMENT;
}

int aclrtFree(void *ptr) { return ptr ? rtFree(ptr) : ACL_BAD_ARGUMENT; }
int aclrtFreeWithDevSync(void *ptr) { return ptr ? rtFreeWithDevSync(ptr) : ACL_BAD_ARGUMENT; }

int aclrtMallocHost(void **out, size_t size)
{
    return out && size ? rtMallocHost(out, size, MODULE_APP) : ACL_BAD_ARGUMENT;
}

int aclrtMallocHostWithCfg(void **out, uint64_t size, const aclrtMallocConfig *cfg)
{
    return out && size ? rtsMallocHost(out, size, cfg) : ACL_BAD_ARGUMENT;
}

int aclrtFreeHost(void *ptr) { return ptr ? rtFreeHost(ptr) : ACL_BAD_ARGUMENT; }
int aclrtFreeHostWithDevSync(void *ptr) { return ptr ? rtFreeHostWithDevSync(ptr) : ACL_BAD_ARGUMENT; }

int aclrtMemAllocManaged(void **out, uint64_t size, uint32_t flag)
{
    return out && size ? rtMemAllocManaged(out, size, flag, MODULE_APP) : ACL_BAD_ARGUMENT;
}

/* Indexed by aclrtPhysicalMemProp.memAttr. */
static const struct {
    uint8_t page, memory;
} ATTRIBUTES[] = {
    {DRV_PAGE_NORMAL, DRV_MEM_DDR},     {DRV_PAGE_NORMAL, DRV_MEM_HBM},     {DRV_PAGE_HUGE, DRV_MEM_DDR},
    {DRV_PAGE_NORMAL, DRV_MEM_DDR},     {DRV_PAGE_HUGE, DRV_MEM_HBM},       {DRV_PAGE_NORMAL, DRV_MEM_HBM},
    {DRV_PAGE_HUGE, DRV_MEM_P2P_DDR},   {DRV_PAGE_NORMAL, DRV_MEM_P2P_DDR}, {DRV_PAGE_HUGE, DRV_MEM_P2P_HBM},
    {DRV_PAGE_NORMAL, DRV_MEM_P2P_HBM}, {DRV_PAGE_GIANT, DRV_MEM_HBM},      {DRV_PAGE_GIANT, DRV_MEM_P2P_HBM},
    {DRV_PAGE_NORMAL, DRV_MEM_HBM},     {DRV_PAGE_HUGE, DRV_MEM_HBM},       {DRV_PAGE_GIANT, DRV_MEM_HBM},
    {DRV_PAGE_NORMAL, DRV_MEM_P2P_HBM}, {DRV_PAGE_HUGE, DRV_MEM_P2P_HBM},   {DRV_PAGE_GIANT, DRV_MEM_P2P_HBM},
};

int aclrtMallocPhysical(void **handle, size_t size, const aclrtPhysicalMemProp *prop, uint64_t flags)
{
    if (!handle || !size || !prop || prop->memAttr >= sizeof ATTRIBUTES / sizeof *ATTRIBUTES)
        return ACL_BAD_ARGUMENT;
    drv_mem_prop converted = {
        .devid = prop->location.id,
        .module_id = MODULE_APP,
        .pg_type = ATTRIBUTES[prop->memAttr].page,
        .mem_type = ATTRIBUTES[prop->memAttr].memory,
    };
    switch (prop->location.type) {
    case ACL_LOCATION_HOST:
        converted.side = DRV_SIDE_HOST;
        break;
    case ACL_LOCATION_DEVICE:
        converted.side = DRV_SIDE_DEVICE;
        break;
    case ACL_LOCATION_HOST_NUMA:
        converted.side = DRV_SIDE_HOST_NUMA;
        break;
    default:
        return ACL_BAD_ARGUMENT;
    }
    return rtMallocPhysical(handle, size, &converted, flags);
}

int aclrtFreePhysical(void *handle) { return handle ? rtFreePhysical(handle) : ACL_BAD_ARGUMENT; }

int aclrtReserveMemAddress(void **out, size_t size, size_t alignment, void *wanted, uint64_t flags)
{
    return out && size ? rtReserveMemAddress(out, size, alignment, wanted, flags) : ACL_BAD_ARGUMENT;
}

int aclrtReserveMemAddressNoUCMemory(void **out, size_t size, size_t alignment, void *wanted, uint64_t flags)
{
    return out && size ? rtReserveMemAddress(out, size, alignment, wanted, flags) : ACL_BAD_ARGUMENT;
}

int aclrtReleaseMemAddress(void *va) { return va ? rtReleaseMemAddress(va) : ACL_BAD_ARGUMENT; }

int aclrtMapMem(void *va, size_t size, size_t offset, void *handle, uint64_t flags)
{
    return va && size && handle ? rtMapMem(va, size, offset, handle, flags) : ACL_BAD_ARGUMENT;
}

int aclrtMemMapNoAccess(void *va, size_t size, size_t offset, void *handle, uint64_t flags)
{
    return va && size && handle ? rtMapMem(va, size, offset, handle, flags) : ACL_BAD_ARGUMENT;
}

int aclrtUnmapMem(void *va) { return va ? rtUnmapMem(va) : ACL_BAD_ARGUMENT; }

int aclrtMemRetainAllocationHandle(void *va, void **handle)
{
    return va && handle ? rtMemRetainAllocationHandle(va, handle) : ACL_BAD_ARGUMENT;
}

int aclrtMemExportToShareableHandle(void *handle, int type, uint64_t flags, uint64_t *token)
{
    return handle && token ? rtMemExportToShareableHandle(handle, type, flags, token) : ACL_BAD_ARGUMENT;
}

int aclrtMemExportToShareableHandleV2(void *handle, uint64_t flags, int type, void *token)
{
    return handle && token ? rtMemExportToShareableHandle(handle, type, flags, token) : ACL_BAD_ARGUMENT;
}

int aclrtMemImportFromShareableHandle(uint64_t token, int32_t device, void **handle)
{
    return handle ? rtMemImportFromShareableHandle(token, device, handle) : ACL_BAD_ARGUMENT;
}

int aclrtMemImportFromShareableHandleV2(void *token, int type, uint64_t flags, void **handle)
{
    if (!token || !handle)
        return ACL_BAD_ARGUMENT;
    int32_t device;
    int code = rtGetDevice(&device);
    return code ? code : rtMemImportFromShareableHandleV2(token, type, flags, device, handle);
}

int aclrtMemPoolMallocAsync(void **out, size_t size, void *pool, void *stream)
{
    return out && size ? rtMemPoolMallocAsync(out, size, pool, stream) : ACL_BAD_ARGUMENT;
}

int aclrtMemPoolFreeAsync(void *ptr, void *stream) { return ptr ? rtMemPoolFreeAsync(ptr, stream) : ACL_BAD_ARGUMENT; }
