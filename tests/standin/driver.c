/* libascend_hal.so: hands out untouched anonymous memory and keeps each device within its capacity. */
#define _GNU_SOURCE
#include <pthread.h>
#include <search.h>
#include <sys/mman.h>
#include <unistd.h>

#include "internal.h"

#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)
#define MIB (UINT64_C(1) << 20)

enum { HOST = -1, SMALLEST_CLASS = 9, LARGEST_CLASS = 44 };

/* The key of every table: a lookup finds the entry that overlaps it. */
struct range {
    uintptr_t start;
    uint64_t size;
};

struct block {
    struct range range;
    enum block_kind kind;
    int device;
    struct block *next_free;
};

struct handle {
    struct range range; /* its own address, so that a stale or made-up handle is refused */
    uint64_t size;
    int charged_to;
    unsigned references;
    unsigned mappings;
};

struct mapping {
    struct range range;
    struct handle *handle;
};

static pthread_once_t once = PTHREAD_ONCE_INIT;
static uint64_t capacity;
static uint32_t devices;
static bool no_huge_pages;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static uint64_t used[MAX_DEVICES];
static void *blocks, *handles, *reservations, *mappings;
static struct block *free_blocks[LARGEST_CLASS + 1];
static uintptr_t next_address = 0x100000000000; /* where a 910B's addresses start */

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void start(void)
{
    uint64_t count = setting("STANDIN_DEVICES", 8);
    devices = count < MAX_DEVICES ? count : MAX_DEVICES;
    capacity = setting("STANDIN_CAPACITY", 8192 * MIB);
    no_huge_pages = setting("STANDIN_NO_HUGE_PAGES", 0);
    pthread_atfork(lock, unlock, unlock);
}

static void enter(void)
{
    pthread_once(&once, start);
    lock();
}

static int leave(int code)
{
    unlock();
    return code;
}

static int compare(const void *left, const void *right)
{
    const struct range *a = left, *b = right;
    if (a->start < b->start)
        return b->start - a->start < a->size ? 0 : -1;
    return a->start - b->start < b->size ? 0 : 1;
}

static void *overlapping(void **table, const void *address, uint64_t size)
{
    struct range key = {(uintptr_t)address, size};
    void **node = tfind(&key, table, compare);
    return node ? *node : NULL;
}

static void *starting_at(void **table, const void *address)
{
    struct range *found = overlapping(table, address, 1);
    return found && found->start == (uintptr_t)address ? found : NULL;
}

/* Running out of the test machine's own heap must not pass for a device's out-of-memory. */
static void *must(void *pointer)
{
    if (!pointer)
        abort();
    return pointer;
}

static bool fits(int device, uint64_t size) { return device == HOST || size <= capacity - used[device]; }

static void charge(int device, int64_t bytes)
{
    if (device != HOST)
        used[device] += bytes;
}

static void *address_space(uint64_t size, int protection)
{
    void *address = mmap((void *)next_address, size, protection, ANONYMOUS, -1, 0);
    if (address == MAP_FAILED)
        return NULL;
    next_address += (size + 2 * MIB - 1) / (2 * MIB) * (2 * MIB);
    return address;
}

static int size_class(uint64_t size)
{
    return size <= 1 << SMALLEST_CLASS ? SMALLEST_CLASS : 64 - __builtin_clzll(size - 1);
}

/* Free lists are last in, first out: the next block of a similar size gets the address just freed. */
static struct block *take_block(int class)
{
    if (!free_blocks[class]) {
        uint64_t stride = UINT64_C(1) << class;
        uint64_t span = stride < 2 * MIB ? 2 * MIB : stride;
        void *base = address_space(span, PROT_READ | PROT_WRITE);
        if (!base)
            return NULL;
        struct block *fresh = must(calloc(span / stride, sizeof *fresh));
        for (uint64_t i = span / stride; i-- > 0;) {
            fresh[i].range.start = (uintptr_t)base + i * stride;
            fresh[i].next_free = free_blocks[class];
            free_blocks[class] = &fresh[i];
        }
    }
    struct block *block = free_blocks[class];
    free_blocks[class] = block->next_free;
    return block;
}

static int allocate(void **out, uint64_t size, enum block_kind kind, int device, bool huge)
{
    enter();
    if (!out || !size || device >= (int)devices)
        return leave(HAL_BAD_VALUE);
    if ((huge && no_huge_pages) || size_class(size) > LARGEST_CLASS || !fits(device, size))
        return leave(HAL_OUT_OF_MEMORY);
    struct block *block = take_block(size_class(size));
    if (!block)
        return leave(HAL_OUT_OF_MEMORY);
    block->range.size = size;
    block->kind = kind;
    block->device = device;
    must(tsearch(block, &blocks, compare));
    charge(device, size);
    *out = (void *)block->range.start;
    return leave(HAL_OK);
}

static int release(void *ptr, bool pool)
{
    enter();
    struct block *block = starting_at(&blocks, ptr);
    if (!block || (block->kind == BLOCK_POOL) != pool)
        return leave(HAL_BAD_VALUE);
    tdelete(block, &blocks, compare);
    charge(block->device, -block->range.size);
    if (block->range.size > MIB)
        madvise(ptr, block->range.size, MADV_DONTNEED);
    int class = size_class(block->range.size);
    block->next_free = free_blocks[class];
    free_blocks[class] = block;
    return leave(HAL_OK);
}

int halMemAllocInner(void **out, uint64_t size, uint64_t flag)
{
    unsigned kind = flag >> 10 & 0xf;
    bool huge = flag & (HAL_HUGE_PAGE | HAL_GIANT_PAGE);
    if (kind == HAL_KIND_HOST || kind == HAL_KIND_HOST_UVA)
        return allocate(out, size, BLOCK_HOST, HOST, huge);
    return allocate(out, size, BLOCK_DEVICE, HAL_DEVICE(flag), huge);
}

int halMemFreeInner(void *ptr) { return release(ptr, false); }
int halMemAlloc(void **out, uint64_t size, uint64_t flag) { return halMemAllocInner(out, size, flag); }
int halMemFree(void *ptr) { return halMemFreeInner(ptr); }

static struct handle *new_handle(uint64_t size, int charged_to)
{
    struct handle *handle = must(malloc(sizeof *handle));
    *handle = (struct handle){{(uintptr_t)handle, 1}, size, charged_to, .references = 1};
    must(tsearch(handle, &handles, compare));
    charge(charged_to, size);
    return handle;
}

static struct handle *held_handle(void *address)
{
    struct handle *handle = starting_at(&handles, address);
    return handle && handle->references ? handle : NULL;
}

/* Physical memory lives until its last reference and its last mapping are both gone. */
static void collect(struct handle *handle)
{
    if (handle->references || handle->mappings)
        return;
    charge(handle->charged_to, -handle->size);
    tdelete(handle, &handles, compare);
    free(handle);
}

int halMemCreate(void **handle, size_t size, const drv_mem_prop *prop, uint64_t flag)
{
    enter();
    if (!handle || !size || !prop || prop->side > DRV_SIDE_HOST_NUMA)
        return leave(HAL_BAD_VALUE);
    if (prop->side == DRV_SIDE_DEVICE && prop->devid >= devices)
        return leave(HAL_BAD_VALUE);
    int device = prop->side == DRV_SIDE_DEVICE ? (int)prop->devid : HOST;
    if (size_class(size) > LARGEST_CLASS || !fits(device, size))
        return leave(HAL_OUT_OF_MEMORY);
    *handle = new_handle(size, device);
    return leave(HAL_OK);
}

int halMemRelease(void *handle)
{
    enter();
    struct handle *held = held_handle(handle);
    if (!held)
        return leave(HAL_BAD_VALUE);
    held->references--;
    collect(held);
    return leave(HAL_OK);
}

int halMemAddressReserve(void **out, size_t size, size_t alignment, void *wanted, uint64_t flag)
{
    enter();
    if (!out || !size)
        return leave(HAL_BAD_VALUE);
    void *address = address_space(size, PROT_NONE);
    if (!address)
        return leave(HAL_OUT_OF_MEMORY);
    struct range *reservation = must(malloc(sizeof *reservation));
    *reservation = (struct range){(uintptr_t)address, size};
    must(tsearch(reservation, &reservations, compare));
    *out = address;
    return leave(HAL_OK);
}

int halMemAddressFree(void *va)
{
    enter();
    struct range *reservation = starting_at(&reservations, va);
    if (!reservation)
        return leave(HAL_BAD_VALUE);
    if (overlapping(&mappings, va, reservation->size))
        return leave(HAL_BUSY);
    tdelete(reservation, &reservations, compare);
    munmap(va, reservation->size);
    free(reservation);
    return leave(HAL_OK);
}

/* Two mappings of one handle do not share their contents: nothing here computes with them. */
int halMemMap(void *va, size_t size, size_t offset, void *handle, uint64_t flag)
{
    enter();
    struct handle *held = held_handle(handle);
    struct range *reservation = overlapping(&reservations, va, 1);
    if (!held || !reservation || !size || offset > held->size || size > held->size - offset)
        return leave(HAL_BAD_VALUE);
    if (size > reservation->start + reservation->size - (uintptr_t)va)
        return leave(HAL_BAD_VALUE);
    if (overlapping(&mappings, va, size))
        return leave(HAL_BUSY);
    if (mprotect(va, size, PROT_READ | PROT_WRITE))
        return leave(HAL_BAD_VALUE);
    struct mapping *mapping = must(malloc(sizeof *mapping));
    *mapping = (struct mapping){{(uintptr_t)va, size}, held};
    must(tsearch(mapping, &mappings, compare));
    held->mappings++;
    return leave(HAL_OK);
}

int halMemUnmap(void *va)
{
    enter();
    struct mapping *mapping = starting_at(&mappings, va);
    if (!mapping)
        return leave(HAL_BAD_VALUE);
    tdelete(mapping, &mappings, compare);
    mmap(va, mapping->range.size, PROT_NONE, ANONYMOUS | MAP_FIXED, -1, 0);
    mapping->handle->mappings--;
    collect(mapping->handle);
    free(mapping);
    return leave(HAL_OK);
}

int halMemRetainAllocationHandle(void **handle, void *va)
{
    enter();
    struct mapping *mapping = overlapping(&mappings, va, 1);
    if (!handle || !mapping)
        return leave(HAL_BAD_VALUE);
    mapping->handle->references++;
    *handle = mapping->handle;
    return leave(HAL_OK);
}

/* A token carries the size, so that another process can import it with no state in common. */
#define TOKEN_TAG (UINT64_C(0x5e) << 56)
#define TOKEN_SIZE(token) ((token) & ((UINT64_C(1) << 56) - 1))

int halMemExportToShareableHandle(void *handle, int type, uint64_t flags, uint64_t *token)
{
    enter();
    struct handle *held = held_handle(handle);
    if (!held || !token)
        return leave(HAL_BAD_VALUE);
    *token = TOKEN_TAG | held->size;
    return leave(HAL_OK);
}

static int import(uint64_t token, uint32_t device, void **handle)
{
    enter();
    if (!handle || device >= devices || token - TOKEN_SIZE(token) != TOKEN_TAG)
        return leave(HAL_BAD_VALUE);
    *handle = new_handle(TOKEN_SIZE(token), HOST); /* the exporter pays for it */
    return leave(HAL_OK);
}

int halMemImportFromShareableHandle(uint64_t token, uint32_t device, void **handle)
{
    return import(token, device, handle);
}

int halMemImportFromShareableHandleV2(int type, const void *token, uint32_t device, void **handle)
{
    return token ? import(*(const uint64_t *)token, device, handle) : HAL_BAD_VALUE;
}

int standin_pool_alloc(void **out, uint64_t size, uint32_t device)
{
    return allocate(out, size, BLOCK_POOL, device, false);
}

int standin_pool_free(void *ptr) { return release(ptr, true); }

uint32_t standin_device_count(void)
{
    pthread_once(&once, start);
    return devices;
}

void standin_memory_info(uint32_t device, size_t *free_bytes, size_t *total_bytes)
{
    enter();
    *free_bytes = capacity - used[device];
    *total_bytes = capacity;
    unlock();
}

enum block_kind standin_block_kind(void *ptr)
{
    enter();
    struct block *block = starting_at(&blocks, ptr);
    return leave(block ? block->kind : BLOCK_UNKNOWN);
}
