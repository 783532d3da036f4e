// Allocates from stacks that are hard to unwind. The size tells the cases apart.
#include <alloca.h>
#include <signal.h>

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "cann.h"

volatile int sink;

namespace model {

static inline __attribute__((always_inline)) void inlined(size_t size) {
    void *block;
    sink = aclrtMalloc(&block, size, 0);
}

template <typename T>
struct Layer {
    __attribute__((noinline)) void forward(T size) {
        inlined(size);
        sink = 1;
    }
};

}  // namespace model

__attribute__((noipa)) void leaf(size_t size) {
    model::Layer<size_t>().forward(size);
    sink = 2;
}

__attribute__((noipa)) void realigned(size_t size) {
    alignas(64) volatile char aligned[64];
    volatile char *variable = static_cast<char *>(alloca(size));
    aligned[0] = variable[0] = 1;
    leaf(size);
    sink = aligned[0];
}

// Most of its frame is never touched, so those pages cannot be read from a probe.
__attribute__((noipa)) void with_hole(size_t size) {
    volatile char untouched[40000];
    untouched[0] = 1;
    leaf(size);
    sink = untouched[0];
}

__attribute__((noipa)) void recurse(int depth, size_t size) {
    depth ? recurse(depth - 1, size) : leaf(size);
    sink = depth;
}

int main() {
    aclrtSetDevice(0);
    leaf(101);
    realigned(102);
    recurse(40, 103);
    int pair[] = {2, 1};
    qsort(pair, 2, sizeof(int), [](const void *, const void *) { return leaf(104), sink = 0; });
    std::thread([] {
        aclrtSetDevice(0);
        with_hole(105);
        sink = 3;
    }).join();
#if defined(__x86_64__)
    signal(SIGUSR1, [](int) { leaf(106), sink = 4; });
    raise(SIGUSR1);
#endif
    recurse(3000, 200);
    return 0;
}
