/* Allocates through each layer of the stand-in and writes down what a tracer should have seen.
 *
 * Usage: job RECORD. It prints "ready" and starts when its input closes. The record is the one that
 * protocol.py describes, with the call chain kept by hand so that it owes nothing to an unwinder.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "cann.h"

#define NOT_INLINED __attribute__((noipa))

enum { DEVICE = 1, THREADS = 2, ROUNDS = 50 };

static FILE *record;

static _Thread_local struct {
    const char *function;
    int line;
} chain[32];
static _Thread_local int depth;

/* The work after the call also keeps it from becoming a tail call. Keep each use on one line. */
#define CALL(statement)                   \
    do {                                  \
        chain[depth].function = __func__; \
        chain[depth++].line = __LINE__;   \
        statement;                        \
        depth--;                          \
    } while (0)

struct block {
    void *address;
    size_t size;
    const char *space;
};

static void note(const char *kind, const char *api, struct block block, size_t requested, const char *module)
{
    flockfile(record);
    fprintf(record, "{\"pid\": %d, \"tid\": %d, \"kind\": \"%s\", \"api\": \"%s\"", getpid(), gettid(), kind, api);
    fprintf(record, ", \"space\": \"%s\"", block.space);
    if (*block.space == 'd')
        fprintf(record, ", \"device\": %d", DEVICE);
    if (block.address)
        fprintf(record, ", \"address\": %zu, \"size\": %zu", (size_t)block.address, block.size);
    if (requested) {
        fprintf(record, ", \"requested\": %zu, \"module\": \"%s\", \"native\": [", requested, module);
        for (int i = depth; i-- > 0;)
            fprintf(record, "[\"%s\", %d]%s", chain[i].function, chain[i].line, i ? ", " : "]");
    }
    fputs("}\n", record);
    funlockfile(record);
}

#define ALLOC(block, module, api, request, ...) \
    CALL(assert(api(&block.address, request, ##__VA_ARGS__) == 0); note("alloc", #api, block, request, module))
#define FREE(block, api) CALL(assert(api(block.address) == 0); note("free", #api, block, 0, NULL))

static inline __attribute__((always_inline)) struct block inlined(size_t size)
{
    struct block block = {.size = (size + 31) / 32 * 32 + 32, .space = "device"};
    ALLOC(block, "APP", aclrtMalloc, size, POLICY_HUGE_FIRST);
    return block;
}

/* A frame of variable size unwinds from the frame pointer, not the stack pointer. */
static NOT_INLINED void variable_frame(size_t size)
{
    volatile char scratch[size % 256 + 1];
    struct block block;
    scratch[0] = 0;
    CALL(block = inlined(size + scratch[0]));
    FREE(block, aclrtFree);
}

static NOT_INLINED void recurse(int levels)
{
    if (levels)
        CALL(recurse(levels - 1));
    else
        CALL(variable_frame(1000));
}

static NOT_INLINED void each_layer(void)
{
    struct block kept = {.size = 3 << 20, .space = "device"};
    ALLOC(kept, "APP", aclrtMallocAlign32, 3 << 20, POLICY_HUGE_FIRST);

    struct block pinned = {.size = 4096, .space = "host"};
    ALLOC(pinned, "APP", aclrtMallocHost, 4096);
    FREE(pinned, aclrtFreeHost);

    struct block graph = {.size = 2016, .space = "device"};
    ALLOC(graph, "GE", rtMalloc, 2000, RT_MEMORY_HBM, MODULE_GE);
    FREE(graph, rtFree);

    struct block link = {.size = 8192, .space = "device"};
    ALLOC(link, "HCCL", halMemAlloc, 8192, HAL_DEVICE(DEVICE) | HAL_KIND(HAL_KIND_DEVICE) | HAL_MODULE(MODULE_HCCL));
    FREE(link, halMemFree);

    struct block physical = {.size = 2 << 20, .space = "device"};
    aclrtPhysicalMemProp prop = {.memAttr = ACL_HBM_MEM_HUGE, .location = {DEVICE, ACL_LOCATION_DEVICE}};
    ALLOC(physical, "APP", aclrtMallocPhysical, 2 << 20, &prop, 0);
    FREE(physical, aclrtFreePhysical);
}

/* The driver fails twice, with huge and with normal pages, for this one failure. */
static NOT_INLINED void too_much(size_t size)
{
    struct block none = {.space = "device"};
    CALL(assert(aclrtMalloc(&none.address, size, 0)); note("alloc_failed", "aclrtMalloc", none, size, "APP"));
}

/* The threads take turns at the same few addresses, so an event out of order pairs the wrong blocks. */
static void *churn(void *unused)
{
    assert(aclrtSetDevice(DEVICE) == 0);
    for (int round = 0; round < ROUNDS; round++)
        CALL(variable_frame(600 + round));
    return NULL;
}

/* Whether return addresses really carry a signature here. Any one signature may be zero by chance. */
static int signs_return_addresses(void)
{
#ifdef __ARM_FEATURE_PAC_DEFAULT
    for (uintptr_t salt = 0; salt < 16; salt++) {
        register uintptr_t pointer __asm__("x17") = (uintptr_t)churn;
        register uintptr_t modifier __asm__("x16") = salt;
        __asm__("pacia1716" : "+r"(pointer) : "r"(modifier));
        if (pointer != (uintptr_t)churn)
            return 1;
    }
#endif
    return 0;
}

int main(int argc, char **argv)
{
    assert(argc == 2 && (record = fopen(argv[1], "w")));
    assert(aclrtSetDevice(DEVICE) == 0);
    puts("ready");
    fflush(stdout);
    while (getchar() != EOF) {
    }

    CALL(recurse(5));
    CALL(each_layer());
    CALL(too_much((size_t)1 << 40));
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        assert(pthread_create(&threads[i], NULL, churn, NULL) == 0);
    for (int i = 0; i < THREADS; i++)
        assert(pthread_join(threads[i], NULL) == 0);

    fprintf(record, "{\"signs_return_addresses\": %d}\n", signs_return_addresses());
    return fclose(record);
}
