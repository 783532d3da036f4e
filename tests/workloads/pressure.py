"""Jobs that run out of memory on a device of 1 GiB, each for its own reason, and jobs that fragment their pool."""

import functools
import os
import random

import job
import torch
from scenario import MIB, npu


def fail(size):
    try:
        npu(size)  # the request
    except torch.OutOfMemoryError:
        stats = torch.npu.memory_stats()
        blocks = [block for segment in torch.npu.memory_snapshot() for block in segment["blocks"]]
        return {
            "requested": size,
            "allocated": stats["allocated_bytes.all.current"],
            "reserved": stats["reserved_bytes.all.current"],
            "largest_free": max((block["size"] for block in blocks if block["state"] == "inactive"), default=0),
        }
    raise AssertionError("there was memory enough")


def exhaustion():
    kept = [npu(100 * MIB) for _ in range(9)]  # the hoard
    yield fail(300 * MIB), kept


def fragmentation():
    segments = [npu(200 * MIB) for _ in range(4)]
    del segments
    kept = [[npu(12 * MIB), npu(188 * MIB)] for _ in range(4)]
    kept = [small for small, _ in kept]
    yield fail(300 * MIB), kept


def outside_pool():
    kept = npu(100 * MIB)
    job.load()
    job.take("rtMalloc", 800 * MIB, 2, 3)
    yield fail(300 * MIB), kept


def fraction_cap():
    kept = npu(100 * MIB)
    torch.npu.set_per_process_memory_fraction(0.25)
    yield fail(300 * MIB), kept


def retried():
    npu(700 * MIB)
    kept = npu(800 * MIB)
    yield {"retries": torch.npu.memory_stats()["num_alloc_retries"]}, kept


def pool_cache():
    npu(700 * MIB)
    job.load()
    address = job.ctypes.c_void_p()
    for size in (0, 600 * MIB, 600 * MIB):
        assert job.function("aclrtMalloc")(job.ctypes.byref(address), size, 0) != 0  # the direct request
    yield {}, None


def pinned_cache():
    npu(700 * MIB)
    kept = npu(12 * MIB)
    job.load()
    assert job.function("aclrtMalloc")(job.ctypes.byref(job.ctypes.c_void_p()), 600 * MIB, 0) != 0
    yield {}, kept


def scatter():
    """Says what `empty_cache()` returns, after a mark that the report can stop at."""
    chance = random.Random(3)
    kept = [npu(chance.choice([4096, 1 << 19, 3 * MIB, 30 * MIB])) for _ in range(80)]
    kept = [tensor for tensor in kept if chance.random() < 0.15]
    torch.npu.mem_get_info()
    before = torch.npu.memory_reserved()
    torch.npu.empty_cache()
    yield {"reserved": before, "returned": before - torch.npu.memory_reserved()}, kept


def pin():
    npu(400 * MIB)
    kept = npu(2 * MIB)  # the pin
    yield {"address": kept.data_ptr()}, kept


def run(function, is_expandable):
    if is_expandable:
        os.environ["PYTORCH_NPU_ALLOC_CONF"] = "expandable_segments:True"
    running = function()
    yield next(running)[0]


PLAIN = (exhaustion, fragmentation, outside_pool, fraction_cap, retried, pool_cache, pinned_cache, scatter, pin)
SCENARIOS = {function.__name__: functools.partial(run, function, False) for function in PLAIN} | {
    f"{function.__name__}-expandable": functools.partial(run, function, True)
    for function in (exhaustion, outside_pool, fraction_cap, retried, scatter)
}
