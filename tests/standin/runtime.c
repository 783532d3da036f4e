/* libruntime.so: knows each thread's device, builds the driver's flags and retries with smaller pages. */
#include <ctype.h>
#include <pthread.h>
#include <stdatomic.h>

#include "internal.h"

static pthread_once_t once = PTHREAD_ONCE_INIT;
static uint32_t logical_ids[MAX_DEVICES];
static uint32_t visible;
static atomic_bool lazy_buffer_due;
static _Thread_local int32_t current = -1;

/* As in CANN, the list must ascend and ends at the first stray character or invalid id. */
static void start(void)
{
    uint32_t installed = standin_device_count();
    char *list = getenv("ASCEND_RT_VISIBLE_DEVICES");
    lazy_buffer_due = setting("STANDIN_LAZY_BUFFER", 0);
    if (!list) {
        for (; visible < installed; visible++)
            logical_ids[visible] = visible;
        return;
    }
    while (isdigit((unsigned char)*list)) {
        unsigned long id = strtoul(list, &list, 10);
        if (id >= installed || (visible && id <= logical_ids[visible - 1]))
            break;
        logical_ids[visible++] = id;
        if (*list++ != ',')
            break;
    }
}

static int to_logical(int32_t user, uint32_t *logical)
{
    pthread_once(&once, start);
    if (user < 0 || (uint32_t)user >= visible)
        return RT_BAD_DEVICE;
    *logical = logical_ids[user];
    return RT_OK;
}

static int current_logical(uint32_t *logical) { return current < 0 ? RT_NO_CONTEXT : to_logical(current, logical); }

static int from_driver(int code)
{
    return code == HAL_OK ? RT_OK : code == HAL_OUT_OF_MEMORY ? RT_OUT_OF_MEMORY : RT_BAD_ARGUMENT;
}

static const aclrtMallocAttribute *attribute(const aclrtMallocConfig *cfg, uint32_t kind)
{
    for (size_t i = 0; cfg && i < cfg->count; i++)
        if (cfg->attrs[i].kind == kind)
            return &cfg->attrs[i];
    return NULL;
}

static uint16_t configured_module(const aclrtMallocConfig *cfg)
{
    const aclrtMallocAttribute *found = attribute(cfg, MALLOC_ATTR_MODULE);
    return found ? found->value.module : MODULE_APP;
}

static int configured_device(const aclrtMallocConfig *cfg, uint32_t *logical)
{
    const aclrtMallocAttribute *found = attribute(cfg, MALLOC_ATTR_DEVICE);
    return found ? to_logical(found->value.device, logical) : current_logical(logical);
}

int rtSetDevice(int32_t device)
{
    uint32_t logical;
    int code = to_logical(device, &logical);
    if (code == RT_OK)
        current = device;
    return code;
}

int rtsSetDevice(int32_t device) { return rtSetDevice(device); }

int rtGetDevice(int32_t *device)
{
    if (current < 0)
        return RT_NO_CONTEXT;
    *device = current;
    return RT_OK;
}

int rtGetDeviceCount(int32_t *count)
{
    pthread_once(&once, start);
    *count = visible;
    return RT_OK;
}

int rtMemGetInfoEx(int type, size_t *free_bytes, size_t *total_bytes)
{
    uint32_t device;
    int code = current_logical(&device);
    if (code == RT_OK)
        standin_memory_info(device, free_bytes, total_bytes);
    return code;
}

static uint64_t device_flag(uint32_t device, unsigned kind, uint16_t module)
{
    return HAL_DEVICE(device) | HAL_KIND(kind) | HAL_HBM | HAL_MODULE(module);
}

static int device_alloc(void **out, uint64_t size, int policy, uint32_t device, uint16_t module)
{
    if (!out || !size || policy > POLICY_GIANT_ONLY_P2P)
        return RT_BAD_ARGUMENT;
    uint64_t flag = device_flag(device, HAL_KIND_DEVICE, module);
    size = padded(size, 0);
    if (policy >= POLICY_HUGE_FIRST_P2P && policy != POLICY_GIANT_ONLY)
        flag |= HAL_P2P;
    switch (policy) {
    case POLICY_HUGE_FIRST:
    case POLICY_HUGE_FIRST_P2P:
        if (size > 1 << 20 && halMemAlloc(out, size, flag | HAL_HUGE_PAGE) == HAL_OK)
            return RT_OK;
        break;
    case POLICY_HUGE_ONLY:
    case POLICY_HUGE_ONLY_P2P:
        flag |= HAL_HUGE_PAGE;
        break;
    case POLICY_GIANT_ONLY:
    case POLICY_GIANT_ONLY_P2P:
        flag |= HAL_GIANT_PAGE;
        break;
    }
    return from_driver(halMemAlloc(out, size, flag));
}

static int policy_of(uint32_t type)
{
    uint32_t bits = type / RT_MEMORY_POLICY(0) & 0xff;
    return bits ? __builtin_ctz(bits) : POLICY_HUGE_FIRST;
}

int rtMalloc(void **out, uint64_t size, uint32_t type, uint16_t module)
{
    uint32_t device;
    int code = current_logical(&device);
    if (code != RT_OK)
        return code;
    if (lazy_buffer_due && atomic_exchange(&lazy_buffer_due, false)) {
        static void *own_buffer;
        halMemAlloc(&own_buffer, 4096, device_flag(device, HAL_KIND_DEVICE, MODULE_RUNTIME));
    }
    return device_alloc(out, size, policy_of(type), device, module);
}

int rtMallocCached(void **out, uint64_t size, uint32_t type, uint16_t module)
{
    uint32_t device;
    int code = current_logical(&device);
    return code ? code : device_alloc(out, size, policy_of(type), device, module);
}

int rtMemAlloc(void **out, uint64_t size, int policy, int advise, const aclrtMallocConfig *cfg)
{
    uint32_t device;
    int code = configured_device(cfg, &device);
    return code ? code : device_alloc(out, size, policy & 0xff, device, configured_module(cfg));
}

int rtsMalloc(void **out, uint64_t size, int policy, int advise, const aclrtMallocConfig *cfg)
{
    return rtMemAlloc(out, size, policy, advise, cfg);
}

/* An unknown pointer is left for the driver to refuse. */
static int device_free(void *ptr)
{
    switch (standin_block_kind(ptr)) {
    case BLOCK_HOST:
        return RT_BAD_ARGUMENT;
    case BLOCK_POOL:
        return from_driver(standin_pool_free(ptr));
    default:
        return from_driver(halMemFree(ptr));
    }
}

int rtFree(void *ptr) { return device_free(ptr); }
int rtsFree(void *ptr) { return device_free(ptr); }
int rtFreeWithDevSync(void *ptr) { return rtFree(ptr); }

static int host_alloc(void **out, uint64_t size, unsigned kind, uint16_t module)
{
    if (!out || !size)
        return RT_BAD_ARGUMENT;
    return from_driver(halMemAlloc(out, size, HAL_KIND(kind) | HAL_ALIGN_LOG2(9) | HAL_MODULE(module)));
}

int rtMallocHost(void **out, uint64_t size, uint16_t module) { return host_alloc(out, size, HAL_KIND_HOST, module); }

int rtsMallocHost(void **out, uint64_t size, const aclrtMallocConfig *cfg)
{
    const aclrtMallocAttribute *va = attribute(cfg, MALLOC_ATTR_VA_FLAG);
    return host_alloc(out, size, va && va->value.va_flag ? HAL_KIND_HOST_UVA : HAL_KIND_HOST, configured_module(cfg));
}

int rtFreeHost(void *ptr)
{
    enum block_kind kind = standin_block_kind(ptr);
    return kind == BLOCK_DEVICE || kind == BLOCK_POOL ? RT_BAD_ARGUMENT : from_driver(halMemFree(ptr));
}

int rtsFreeHost(void *ptr) { return rtFreeHost(ptr); }
int rtFreeHostWithDevSync(void *ptr) { return rtFreeHost(ptr); }

static int special_alloc(void **out, uint64_t size, unsigned kind, uint16_t module)
{
    uint32_t device;
    int code = current_logical(&device);
    return code ? code : from_driver(halMemAlloc(out, size, device_flag(device, kind, module)));
}

int rtDvppMalloc(void **out, uint64_t size, uint16_t module) { return special_alloc(out, size, HAL_KIND_DVPP, module); }

int rtDvppMallocWithFlag(void **out, uint64_t size, uint32_t flag, uint16_t module)
{
    return special_alloc(out, size, HAL_KIND_DVPP, module);
}

int rtMemAllocManaged(void **out, uint64_t size, uint32_t flag, uint16_t module)
{
    return special_alloc(out, size, HAL_KIND_SVM, module);
}

int rtDvppFree(void *ptr) { return device_free(ptr); }
int rtMemFreeManaged(void *ptr) { return device_free(ptr); }

/* CANN rewrites the caller's devid in place, so a probe reads a different number at entry and at return. */
int rtMallocPhysical(void **handle, size_t size, drv_mem_prop *prop, uint64_t flags)
{
    if (!prop)
        return RT_BAD_ARGUMENT;
    int code = prop->side == DRV_SIDE_DEVICE ? to_logical(prop->devid, &prop->devid) : RT_OK;
    return code ? code : from_driver(halMemCreate(handle, size, prop, flags));
}

int rtsMemMallocPhysical(void **handle, size_t size, int policy, const aclrtMallocConfig *cfg)
{
    drv_mem_prop prop = {.side = DRV_SIDE_DEVICE, .module_id = configured_module(cfg), .pg_type = DRV_PAGE_HUGE};
    policy &= 0xff;
    if (policy == POLICY_NORMAL_ONLY || policy == POLICY_NORMAL_ONLY_P2P)
        prop.pg_type = DRV_PAGE_NORMAL;
    if (policy >= POLICY_GIANT_ONLY)
        prop.pg_type = DRV_PAGE_GIANT;
    int code = configured_device(cfg, &prop.devid);
    return code ? code : from_driver(halMemCreate(handle, size, &prop, 0));
}

int rtFreePhysical(void *handle) { return from_driver(halMemRelease(handle)); }
int rtsMemFreePhysical(void **handle) { return handle ? from_driver(halMemRelease(*handle)) : RT_BAD_ARGUMENT; }

int rtReserveMemAddress(void **out, size_t size, size_t alignment, void *wanted, uint64_t flags)
{
    return from_driver(halMemAddressReserve(out, size, alignment, wanted, flags));
}

int rtReleaseMemAddress(void *va) { return from_driver(halMemAddressFree(va)); }

int rtMapMem(void *va, size_t size, size_t offset, void *handle, uint64_t flags)
{
    return from_driver(halMemMap(va, size, offset, handle, flags));
}

int rtUnmapMem(void *va) { return from_driver(halMemUnmap(va)); }
int rtMemRetainAllocationHandle(void *va, void **handle) { return from_driver(halMemRetainAllocationHandle(handle, va)); }

int rtMemExportToShareableHandle(void *handle, int type, uint64_t flags, uint64_t *token)
{
    return from_driver(halMemExportToShareableHandle(handle, type, flags, token));
}

int rtMemImportFromShareableHandle(uint64_t token, int32_t device, void **handle)
{
    uint32_t logical;
    int code = to_logical(device, &logical);
    return code ? code : from_driver(halMemImportFromShareableHandle(token, logical, handle));
}

int rtMemImportFromShareableHandleV2(const void *token, int type, uint64_t flags, int32_t device, void **handle)
{
    uint32_t logical;
    int code = to_logical(device, &logical);
    return code ? code : from_driver(halMemImportFromShareableHandleV2(type, token, logical, handle));
}

/* Streams run nothing here, so stream order is call order, and any pool handle names the device's one pool. */
int rtMemPoolMallocAsync(void **out, uint64_t size, void *pool, void *stream)
{
    uint32_t device;
    int code = current_logical(&device);
    return code ? code : from_driver(standin_pool_alloc(out, size, device));
}

int rtMemPoolFreeAsync(void *ptr, void *stream) { return from_driver(standin_pool_free(ptr)); }
