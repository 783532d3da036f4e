/* A pluggable allocator whose pages can be released and made again under the same addresses. */
#include <assert.h>

#include "cann.h"

enum { GRANULE = 2 << 20, MAX_RANGES = 64 };

static struct range {
    void *address, *handle;
    size_t size;
} ranges[MAX_RANGES];
static int count;

static void map(struct range *range)
{
    aclrtPhysicalMemProp properties = {.location = {.type = 1}};
    assert(aclrtMallocPhysical(&range->handle, range->size, &properties, 0) == 0);
    assert(aclrtMapMem(range->address, range->size, 0, range->handle, 0) == 0);
}

static void unmap(struct range *range)
{
    assert(aclrtUnmapMem(range->address) == 0);
    assert(aclrtFreePhysical(range->handle) == 0);
}

void *my_malloc(size_t size, int device, void *stream)
{
    assert(count < MAX_RANGES);
    struct range *range = &ranges[count++];
    range->size = (size + GRANULE - 1) / GRANULE * GRANULE;
    assert(aclrtReserveMemAddress(&range->address, range->size, 0, NULL, 0) == 0);
    map(range);
    return range->address;
}

void my_free(void *address, size_t size, int device, void *stream)
{
    struct range *range = ranges;
    while (range->address != address)
        range++;
    unmap(range);
    assert(aclrtReleaseMemAddress(address) == 0);
    *range = ranges[--count];
}

void fall_asleep(void)
{
    for (int i = 0; i < count; i++)
        unmap(&ranges[i]);
}

void wake_up(void)
{
    for (int i = 0; i < count; i++)
        map(&ranges[i]);
}
