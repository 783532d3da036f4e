"""Trains with real torch_npu, and writes down PyTorch's own count of what its pool did."""

from __future__ import annotations

import gc
from traceback import extract_stack

import protocol
import torch
import torch_npu  # noqa: F401

COUNTERS = {
    "pool_allocs": "allocation.all.allocated",
    "pool_frees": "allocation.all.freed",
    "pool_bytes_allocated": "allocated_bytes.all.allocated",
    "pool_bytes_freed": "allocated_bytes.all.freed",
    "driver_bytes_allocated": "reserved_bytes.all.allocated",
    "driver_bytes_freed": "reserved_bytes.all.freed",
    "pool_failures": "num_ooms",
}


def train() -> None:
    model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)).npu()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(64, 256, device="npu")).sum().backward()
        optimizer.step()


def marked_tensor(size: int) -> None:
    stack, tensor = extract_stack(), torch.empty(size, dtype=torch.uint8, device="npu")
    protocol.event("alloc", stack, api="torch_npu", address=tensor.data_ptr(), device=0)


def too_much(size: int) -> None:
    try:
        (stack := extract_stack()), torch.empty(size, dtype=torch.uint8, device="npu")
    except torch.OutOfMemoryError:
        protocol.event("alloc_failed", stack, api="torch_npu", device=0)


def main() -> None:
    torch.npu.set_device(0)
    # An attach finds these by its census.
    early = torch.nn.Linear(1024, 512).npu()
    protocol.wait_for_tracer()
    train()
    del early
    marked_tensor(3 << 20)
    too_much(1 << 40)
    gc.collect()
    torch.npu.synchronize()
    torch.npu.empty_cache()
    stats = torch.npu.memory_stats()
    # Nothing is left to free, so the totals must match as they are.
    assert stats["allocated_bytes.all.current"] == stats["reserved_bytes.all.current"] == 0
    protocol.finish(memory_stats={name: stats[key] for name, key in COUNTERS.items()})


main()
