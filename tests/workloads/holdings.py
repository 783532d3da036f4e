"""A job that has been running for a while. It evaluates each line that it is given, and says the result."""

import collections
import ctypes
import os
import random
import sys
import threading
import time

import torch
import torch_npu
from job import pause
from torch import nn

history, cache, kept = [], {}, []


def tensor(size=1000, device="npu"):
    return torch.empty(size, dtype=torch.uint8, device=device)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Linear(32, 64, bias=False)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0) for _ in range(3))
        self.head = nn.Linear(64, 32)
        self.register_buffer("positions", torch.empty(16, 64))

    def forward(self, x):
        x = self.embedding(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Trainer:
    def __init__(self, is_sharded):
        self.model = Transformer().npu()
        if is_sharded:
            shard(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.losses = []

    def step(self):
        self.optimizer.zero_grad()
        loss = self.model(torch.empty(8, 4, 32, device="npu")).sum()
        loss.backward()
        self.optimizer.step()
        return loss

    def leak(self, steps):
        for _ in range(steps):
            self.losses.append(self.step())
            history.append(tensor(3 << 20))
            cache[len(cache)] = {"keys": tensor(), "on the host": tensor(device="cpu")}


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("npu:fake", rank=0, world_size=4, store=FakeStore())
    mesh = init_device_mesh("npu", (4,))
    for module in [*model.layers, model]:
        fully_shard(module, mesh=mesh)


def scatter(count=600):
    """Leaves holes, wholly free and wholly used segments, a second device, and two private pools."""
    chance = random.Random(1)
    tensors = [tensor(chance.choice([100, 70_000, 900_000, 3 << 20]) + chance.randrange(999)) for _ in range(count)]
    kept.extend([*tensors[: count // 2 : 3], tensor((64 << 20) - 512), tensor(device="npu:1")])
    if "expandable" not in os.environ.get("PYTORCH_NPU_ALLOC_CONF", ""):
        for is_kept in (True, False):
            pool = torch.npu.MemPool()
            with torch.npu.use_mem_pool(pool):
                kept.append((pool, tensor(5 << 20)) if is_kept else (pool, tensor().numel()))
    del tensors
    if "expandable" in os.environ.get("PYTORCH_NPU_ALLOC_CONF", ""):
        torch.npu.empty_cache()


def segments():
    keys = ["device", "address", "total_size", "is_expandable", "segment_pool_id", "blocks"]
    return [{key: segment[key] for key in keys} for segment in torch.npu.memory_snapshot()]


def place(value):
    value = getattr(value, "_local_tensor", value)
    return [value.untyped_storage().data_ptr(), value.nbytes]


def owned(trainer):
    rows = [["buffer", name, *place(buffer)] for name, buffer in trainer.model.named_buffers()]
    for name, parameter in trainer.model.named_parameters():
        rows += [["weight", name, *place(parameter)], ["gradient", name, *place(parameter.grad)]]
        state = trainer.optimizer.state[parameter]
        rows += [["optimizer_state", f"{name}.{key}", *place(value)] for key, value in state.items() if value.is_npu]
    return rows


def totals():
    return [torch.npu.memory_allocated(0), torch.npu.memory_reserved(0)]


class Churn(threading.Thread):
    """Allocates and frees as fast as it can. Now and then it trains, and gives its free segments back."""

    def __init__(self, trainer):
        super().__init__(daemon=True)
        self.trainer, self.may_run, self.turn = trainer, threading.Event(), threading.Lock()
        self.window, self.count = collections.deque(maxlen=500), 0
        self.start()

    def run(self):
        chance = random.Random(2)
        while self.may_run.wait():
            with self.turn:
                while self.may_run.is_set():
                    self.window.append(tensor(chance.choice([100, 5000, 300_000, 2 << 20]) + chance.randrange(999)))
                    self.count += 1
                    if self.count % 10_000 == 0:
                        self.trainer.step()
                        torch.npu.empty_cache()

    def rest_after(self, allocations):
        enough = self.count + allocations
        while self.count < enough:
            time.sleep(0.01)
        self.may_run.clear()
        with self.turn:
            torch.npu.synchronize()
            return totals()


def miscount(change):
    """Falsifies the first device's total of allocated bytes, as a layout that the tracer misread would."""
    library = ctypes.CDLL(os.path.join(torch_npu.__path__[0], "lib", "libtorch_npu.so"))
    allocator = ctypes.c_uint64.in_dll(library, "_ZN7c10_npu19NPUCachingAllocator9allocatorE").value
    devices = ctypes.c_uint64.from_address(allocator + 0x50).value
    words = (ctypes.c_int64 * 80).from_address(ctypes.c_uint64.from_address(devices).value)
    words[list(words).index(totals()[0])] += change


def fork():
    child = os.fork()
    if child == 0:
        threading.Event().wait()
    return child


def main():
    trainer = Trainer("sharded" in sys.argv)
    trainer.leak(5)
    mask, churn = tensor(), Churn(trainer)
    names = {"trainer": trainer, "churn": churn, "mask": lambda: mask}
    line = pause()
    while line:
        result = eval(line, globals(), names)
        torch.npu.synchronize()
        line = pause(result)


main()
