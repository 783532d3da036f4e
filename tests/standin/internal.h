/* What the layers ask of each other beyond the public API. A tracer sees none of these calls. */
#ifndef STANDIN_INTERNAL_H
#define STANDIN_INTERNAL_H

#include <stdbool.h>
#include <stdlib.h>

#include "cann.h"

enum { MAX_DEVICES = 1024 };

enum block_kind { BLOCK_UNKNOWN, BLOCK_DEVICE, BLOCK_HOST, BLOCK_POOL };

CANN_API uint32_t standin_device_count(void);
CANN_API void standin_memory_info(uint32_t device, size_t *free_bytes, size_t *total_bytes);
CANN_API enum block_kind standin_block_kind(void *ptr);

/* Stream-ordered pools are the one kind of memory that does not come from halMemAlloc or halMemCreate. */
CANN_API int standin_pool_alloc(void **out, uint64_t size, uint32_t device);
CANN_API int standin_pool_free(void *ptr);

static inline uint64_t setting(const char *name, uint64_t fallback)
{
    const char *text = getenv(name);
    return text && *text ? strtoull(text, NULL, 0) : fallback;
}

/* Saturates, so that an absurd size stays absurd instead of wrapping to a small one. */
static inline uint64_t padded(uint64_t size, uint64_t extra)
{
    return size > UINT64_MAX - 31 - extra ? size : (size + 31) / 32 * 32 + extra;
}

#endif
