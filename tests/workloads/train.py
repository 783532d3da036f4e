"""Trains with Adam and leaks a tensor at every step. Around each phase it says the allocator's own counters."""

import sys

import torch
import torch_npu  # noqa: F401
from job import pause

KEYS = [
    "allocation.all.allocated",
    "allocation.all.freed",
    "allocated_bytes.all.allocated",
    "allocated_bytes.all.freed",
    "allocated_bytes.all.current",
    "allocated_bytes.all.peak",
    "reserved_bytes.all.allocated",
    "reserved_bytes.all.freed",
    "num_ooms",
]
history, state = [], {}


def counters():
    stats = torch.npu.memory_stats() if torch.npu.is_initialized() else {}
    return {key: stats.get(key, 0) for key in KEYS}


def train():
    if not state:
        layers = [torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 512)]
        state["model"] = torch.nn.Sequential(*layers).npu()
        state["optimizer"] = torch.optim.Adam(state["model"].parameters())
    for _ in range(20):
        loss = state["model"](torch.empty(64, 256, device="npu")).sum()
        loss.backward()  # backward
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        history.append(torch.empty(3 << 20, dtype=torch.uint8, device="npu"))  # leak
    torch.npu.synchronize()


def release():
    del history[-15:]
    torch.npu.empty_cache()


def overflow():
    try:
        torch.empty(3 << 30, dtype=torch.uint8, device="npu")  # too large
    except torch.OutOfMemoryError:
        return
    sys.exit("there was no out-of-memory error")


def cap():
    torch.npu.set_per_process_memory_fraction(0.1)


def pin():
    state["pinned"] = torch.empty(1 << 20, dtype=torch.uint8).pin_memory()  # pinned


phase = pause(counters())
while phase:
    globals()[phase.strip()]()
    phase = pause(counters())
