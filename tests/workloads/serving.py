"""A small server with vLLM-Ascend's function names and its way of sleeping, and jobs that mark their own steps."""

import contextlib
import ctypes
import functools
import os

import job
import torch
from scenario import MIB, batch, mlp, npu

REQUESTS, CYCLES = 5, 4


class Worker:
    def __init__(self):
        self.library = os.environ["SLEEPER"]
        self.allocator = torch.npu.memory.NPUPluggableAllocator(self.library, "my_malloc", "my_free")
        self.pools = []
        torch.npu.set_device(0)
        job.load()

    @contextlib.contextmanager
    def memory_pool(self):
        self.pools.append(torch.npu.memory.MemPool(self.allocator._allocator))
        with torch.npu.memory.use_mem_pool(self.pools[-1]):
            yield

    def load_model(self):
        with self.memory_pool():
            self.weights = [npu(32 * MIB) for _ in range(3)]

    def profile_run(self):
        npu(40 * MIB)

    def initialize_kv_cache(self):
        with self.memory_pool():
            self.cache = [npu(128 * MIB) for _ in range(4)]

    def capture_model(self):
        self.graphs = npu(12 * MIB)

    def connect(self):
        job.take("rtMalloc", 200 * MIB, 2, 3)

    def execute_model(self):
        hidden = npu(4 * MIB)
        for _ in range(6):
            hidden = npu(4 * MIB)
        return npu(MIB), hidden


def serve(while_asleep, ends_asleep=False):
    worker = Worker()
    library = ctypes.CDLL(worker.library)
    for start in (
        worker.load_model,
        worker.profile_run,
        worker.initialize_kv_cache,
        worker.capture_model,
        worker.connect,
    ):
        start()
    asleep = []
    for _ in range(CYCLES):
        for _ in range(REQUESTS):
            worker.execute_model()
        library.fall_asleep()
        torch.npu.empty_cache()
        while_asleep()
        free, total = torch.npu.mem_get_info()
        asleep.append(total - free)
        library.wake_up()
    if ends_asleep:
        library.fall_asleep()
    free, total = torch.npu.mem_get_info()
    yield {"used_asleep": asleep, "used": total - free, "total": total}


def leaves_cached():
    return serve(lambda: npu(240 * MIB))


def leaves_leaked():
    kept = []
    return serve(lambda: kept.append(npu(240 * MIB)))  # the leak


def leaves_varying():
    sizes, kept = iter([4, 8, 3, 9]), {}
    return serve(lambda: kept.update(latest=None) or kept.update(latest=npu(next(sizes) * 20 * MIB)))


def marked(mark):
    model = mlp().npu()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def one_round():
        mark()
        for _ in range(2):
            for _ in range(3):
                model(batch()).sum().backward()
            if mark is not without_optimizer:
                optimizer.step()

    for _ in range(7):
        one_round()
        batch()
    yield


def without_optimizer():
    pass


def mstx():
    library = ctypes.CDLL("libms_tools_ext.so")
    for message in (b"step start", b"step started", b"other"):
        library.mstxRangeStartA(message, None)


SCENARIOS = {
    "cached": leaves_cached,
    "leaked": leaves_leaked,
    "varying": leaves_varying,
    "asleep": functools.partial(serve, lambda: None, True),
    "optimizer": functools.partial(marked, lambda: None),
    "backward": functools.partial(marked, without_optimizer),
    "mstx": functools.partial(marked, mstx),
}
