/* The memory API of a stand-in CANN: AscendCL over the runtime over the driver.
 *
 * Names, argument order, layouts and codes follow the real libraries, so that a tracer cannot tell the
 * difference. build.py reads the prototypes below: keep each in the form `CANN_API int name(...);`.
 */
#ifndef STANDIN_CANN_H
#define STANDIN_CANN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Every entry point must stay a function of its own, entered at its symbol, even from its own library. */
#if defined(__clang__)
#define CANN_API __attribute__((visibility("default"), noinline))
#else
#define CANN_API __attribute__((visibility("default"), noipa))
#endif

enum { MODULE_HCCL = 3, MODULE_DVPP = 6, MODULE_RUNTIME = 7, MODULE_APP = 33, MODULE_GE = 45 };

/* ---- Driver: libascend_hal.so. Devices are numbered as on the host ("logical"). ---- */

enum { HAL_OK = 0, HAL_BAD_VALUE = 3, HAL_OUT_OF_MEMORY = 6, HAL_BUSY = 13 };

enum { HAL_KIND_SVM = 0, HAL_KIND_DEVICE = 1, HAL_KIND_HOST = 2, HAL_KIND_DVPP = 3, HAL_KIND_HOST_UVA = 6 };

/* Parts of halMemAlloc's flag. */
#define HAL_DEVICE(id) ((uint64_t)(id) & 0x3ff)
#define HAL_KIND(kind) ((uint64_t)(kind) << 10)
#define HAL_HBM (UINT64_C(1) << 14)
#define HAL_HUGE_PAGE (UINT64_C(1) << 17)
#define HAL_ALIGN_LOG2(bits) ((uint64_t)(bits) << 20)
#define HAL_P2P (UINT64_C(1) << 25)
#define HAL_GIANT_PAGE (UINT64_C(1) << 31)
#define HAL_MODULE(id) ((uint64_t)(id) << 56)

enum { DRV_SIDE_HOST = 0, DRV_SIDE_DEVICE = 1, DRV_SIDE_HOST_NUMA = 2 };
enum { DRV_PAGE_NORMAL = 0, DRV_PAGE_HUGE = 1, DRV_PAGE_GIANT = 2 };
enum { DRV_MEM_HBM = 0, DRV_MEM_DDR = 1, DRV_MEM_P2P_HBM = 2, DRV_MEM_P2P_DDR = 3 };

typedef struct {
    uint32_t side;
    uint32_t devid;
    uint32_t module_id;
    uint32_t pg_type;
    uint32_t mem_type;
    uint64_t reserve;
} drv_mem_prop;

CANN_API int halMemAlloc(void **out, uint64_t size, uint64_t flag);
CANN_API int halMemAllocInner(void **out, uint64_t size, uint64_t flag);
CANN_API int halMemFree(void *ptr);
CANN_API int halMemFreeInner(void *ptr);
CANN_API int halMemCreate(void **handle, size_t size, const drv_mem_prop *prop, uint64_t flag);
CANN_API int halMemRelease(void *handle);
CANN_API int halMemAddressReserve(void **out, size_t size, size_t alignment, void *wanted, uint64_t flag);
CANN_API int halMemAddressFree(void *va);
CANN_API int halMemMap(void *va, size_t size, size_t offset, void *handle, uint64_t flag);
CANN_API int halMemUnmap(void *va);
CANN_API int halMemRetainAllocationHandle(void **handle, void *va);
CANN_API int halMemExportToShareableHandle(void *handle, int type, uint64_t flags, uint64_t *token);
CANN_API int halMemImportFromShareableHandle(uint64_t token, uint32_t device, void **handle);
CANN_API int halMemImportFromShareableHandleV2(int type, const void *token, uint32_t device, void **handle);

/* ---- Runtime: libruntime.so. Devices are indexes into ASCEND_RT_VISIBLE_DEVICES ("user"). ---- */

enum {
    RT_OK = 0,
    RT_BAD_ARGUMENT = 107000,
    RT_BAD_DEVICE = 107001,
    RT_NO_CONTEXT = 107002,
    RT_OUT_OF_MEMORY = 207001,
};

enum {
    POLICY_HUGE_FIRST,
    POLICY_HUGE_ONLY,
    POLICY_NORMAL_ONLY,
    POLICY_HUGE_FIRST_P2P,
    POLICY_HUGE_ONLY_P2P,
    POLICY_NORMAL_ONLY_P2P,
    POLICY_GIANT_ONLY,
    POLICY_GIANT_ONLY_P2P,
};

/* rtMalloc's type: at most one policy bit. With none, the policy is huge first. */
#define RT_MEMORY_HBM 0x2u
#define RT_MEMORY_POLICY(policy) (0x400u << (policy))

enum { MALLOC_ATTR_MODULE = 1, MALLOC_ATTR_DEVICE = 2, MALLOC_ATTR_VA_FLAG = 3 };

typedef struct {
    uint32_t kind;
    union {
        uint16_t module;
        uint32_t device;
        uint32_t va_flag;
        uint8_t bytes[8];
    } value;
} aclrtMallocAttribute;

typedef struct {
    aclrtMallocAttribute *attrs;
    size_t count;
} aclrtMallocConfig;

CANN_API int rtSetDevice(int32_t device);
CANN_API int rtsSetDevice(int32_t device);
CANN_API int rtGetDevice(int32_t *device);
CANN_API int rtGetDeviceCount(int32_t *count);
CANN_API int rtMemGetInfoEx(int type, size_t *free_bytes, size_t *total_bytes);
CANN_API int rtMalloc(void **out, uint64_t size, uint32_t type, uint16_t module);
CANN_API int rtMallocCached(void **out, uint64_t size, uint32_t type, uint16_t module);
CANN_API int rtsMalloc(void **out, uint64_t size, int policy, int advise, const aclrtMallocConfig *cfg);
CANN_API int rtMemAlloc(void **out, uint64_t size, int policy, int advise, const aclrtMallocConfig *cfg);
CANN_API int rtFree(void *ptr);
CANN_API int rtsFree(void *ptr);
CANN_API int rtFreeWithDevSync(void *ptr);
CANN_API int rtMallocHost(void **out, uint64_t size, uint16_t module);
CANN_API int rtsMallocHost(void **out, uint64_t size, const aclrtMallocConfig *cfg);
CANN_API int rtFreeHost(void *ptr);
CANN_API int rtsFreeHost(void *ptr);
CANN_API int rtFreeHostWithDevSync(void *ptr);
CANN_API int rtDvppMalloc(void **out, uint64_t size, uint16_t module);
CANN_API int rtDvppMallocWithFlag(void **out, uint64_t size, uint32_t flag, uint16_t module);
CANN_API int rtDvppFree(void *ptr);
CANN_API int rtMemAllocManaged(void **out, uint64_t size, uint32_t flag, uint16_t module);
CANN_API int rtMemFreeManaged(void *ptr);
CANN_API int rtMallocPhysical(void **handle, size_t size, drv_mem_prop *prop, uint64_t flags);
CANN_API int rtsMemMallocPhysical(void **handle, size_t size, int policy, const aclrtMallocConfig *cfg);
CANN_API int rtFreePhysical(void *handle);
CANN_API int rtsMemFreePhysical(void **handle);
CANN_API int rtReserveMemAddress(void **out, size_t size, size_t alignment, void *wanted, uint64_t flags);
CANN_API int rtReleaseMemAddress(void *va);
CANN_API int rtMapMem(void *va, size_t size, size_t offset, void *handle, uint64_t flags);
CANN_API int rtUnmapMem(void *va);
CANN_API int rtMemRetainAllocationHandle(void *va, void **handle);
CANN_API int rtMemExportToShareableHandle(void *handle, int type, uint64_t flags, uint64_t *token);
CANN_API int rtMemImportFromShareableHandle(uint64_t token, int32_t device, void **handle);
CANN_API int rtMemImportFromShareableHandleV2(const void *token, int type, uint64_t flags, int32_t device, void **handle);
CANN_API int rtMemPoolMallocAsync(void **out, uint64_t size, void *pool, void *stream);
CANN_API int rtMemPoolFreeAsync(void *ptr, void *stream);

/* ---- AscendCL: libascendcl.so. It passes the runtime's codes on. ---- */

enum { ACL_OK = 0, ACL_BAD_ARGUMENT = 100000 };

enum { ACL_LOCATION_HOST = 0, ACL_LOCATION_DEVICE = 1, ACL_LOCATION_HOST_NUMA = 4 };
enum { ACL_HBM_MEM = 1, ACL_HBM_MEM_HUGE = 4, ACL_HBM_MEM_NORMAL = 5 };

typedef struct {
    uint32_t handleType;
    uint32_t allocationType;
    uint32_t memAttr;
    struct {
        uint32_t id;
        uint32_t type;
    } location;
    uint64_t reserve;
} aclrtPhysicalMemProp;

CANN_API int aclrtSetDevice(int32_t device);
CANN_API int aclrtGetDevice(int32_t *device);
CANN_API int aclrtGetDeviceCount(uint32_t *count);
CANN_API int aclrtGetMemInfo(int attr, size_t *free_bytes, size_t *total_bytes);
CANN_API int aclrtMalloc(void **out, size_t size, int policy);
CANN_API int aclrtMallocAlign32(void **out, size_t size, int policy);
CANN_API int aclrtMallocCached(void **out, size_t size, int policy);
CANN_API int aclrtMallocWithCfg(void **out, size_t size, int policy, const aclrtMallocConfig *cfg);
CANN_API int aclrtMallocForTaskScheduler(void **out, size_t size, int policy, const aclrtMallocConfig *cfg);
CANN_API int aclrtFree(void *ptr);
CANN_API int aclrtFreeWithDevSync(void *ptr);
CANN_API int aclrtMallocHost(void **out, size_t size);
CANN_API int aclrtMallocHostWithCfg(void **out, uint64_t size, const aclrtMallocConfig *cfg);
CANN_API int aclrtFreeHost(void *ptr);
CANN_API int aclrtFreeHostWithDevSync(void *ptr);
CANN_API int aclrtMemAllocManaged(void **out, uint64_t size, uint32_t flag);
CANN_API int aclrtMallocPhysical(void **handle, size_t size, const aclrtPhysicalMemProp *prop, uint64_t flags);
CANN_API int aclrtFreePhysical(void *handle);
CANN_API int aclrtReserveMemAddress(void **out, size_t size, size_t alignment, void *wanted, uint64_t flags);
CANN_API int aclrtReserveMemAddressNoUCMemory(void **out, size_t size, size_t alignment, void *wanted, uint64_t flags);
CANN_API int aclrtReleaseMemAddress(void *va);
CANN_API int aclrtMapMem(void *va, size_t size, size_t offset, void *handle, uint64_t flags);
CANN_API int aclrtMemMapNoAccess(void *va, size_t size, size_t offset, void *handle, uint64_t flags);
CANN_API int aclrtUnmapMem(void *va);
CANN_API int aclrtMemRetainAllocationHandle(void *va, void **handle);
CANN_API int aclrtMemExportToShareableHandle(void *handle, int type, uint64_t flags, uint64_t *token);
CANN_API int aclrtMemExportToShareableHandleV2(void *handle, uint64_t flags, int type, void *token);
CANN_API int aclrtMemImportFromShareableHandle(uint64_t token, int32_t device, void **handle);
CANN_API int aclrtMemImportFromShareableHandleV2(void *token, int type, uint64_t flags, void **handle);
CANN_API int aclrtMemPoolMallocAsync(void **out, size_t size, void *pool, void *stream);
CANN_API int aclrtMemPoolFreeAsync(void *ptr, void *stream);
CANN_API int acldvppMalloc(void **out, size_t size);
CANN_API int acldvppMallocWithCfg(void **out, size_t size, int policy, const aclrtMallocConfig *cfg);
CANN_API int acldvppFree(void *ptr);

#ifdef __cplusplus
}
#endif

#endif
