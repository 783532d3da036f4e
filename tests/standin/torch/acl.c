/* The AscendCL calls, apart from memory, for which torch_npu needs a better answer than "return 0". */
#include <stdatomic.h>
#include <string.h>

#include "../cann.h"

/* Streams and events do nothing, but torch_npu keys tables by them. */
static int new_handle(void **out)
{
    static atomic_uintptr_t last = 0x1000;
    *out = (void *)(last += 16);
    return ACL_OK;
}

CANN_API int aclrtCreateStream(void **stream) { return new_handle(stream); }
CANN_API int aclrtCreateStreamWithConfig(void **stream, uint32_t priority, uint32_t flag) { return new_handle(stream); }
CANN_API int aclrtCreateEventWithFlag(void **event, uint32_t flag) { return new_handle(event); }
CANN_API int aclrtCreateEventExWithFlag(void **event, uint32_t flag) { return new_handle(event); }

CANN_API int aclrtQueryEventStatus(void *event, int *status)
{
    *status = 1; /* complete */
    return ACL_OK;
}

CANN_API int aclmdlRICaptureGetInfo(void *stream, int *status, void **graph)
{
    *status = 0; /* not capturing */
    return ACL_OK;
}

/* A context is its device's number plus one, so that none is null. */
CANN_API int aclrtGetCurrentContext(void **context)
{
    int32_t device;
    int code = rtGetDevice(&device);
    if (code == RT_OK)
        *context = (void *)(intptr_t)(device + 1);
    return code;
}

CANN_API int aclrtSetCurrentContext(void *context) { return rtSetDevice((intptr_t)context - 1); }

CANN_API const char *aclrtGetSocName(void) { return "Ascend910B3"; }

/* The version's text is the first field of the caller's structure. */
CANN_API int aclsysGetCANNVersion(int package, char *version)
{
    strcpy(version, "8.5.0");
    return ACL_OK;
}

static int copy(void *to, size_t capacity, const void *from, size_t count)
{
    if (count > capacity)
        return ACL_BAD_ARGUMENT;
    memmove(to, from, count);
    return ACL_OK;
}

CANN_API int aclrtMemcpy(void *to, size_t capacity, const void *from, size_t count, int kind)
{
    return copy(to, capacity, from, count);
}

CANN_API int aclrtMemcpyAsync(void *to, size_t capacity, const void *from, size_t count, int kind, void *stream)
{
    return copy(to, capacity, from, count);
}
