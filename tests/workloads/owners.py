"""Training jobs that stop with their gradients alive, and say where each kind of tensor is."""

import functools
import itertools

import torch
from scenario import batch, mlp, transformer

OPTIMIZERS = {"sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9), "adamw": torch.optim.AdamW}


def spans(tensors):
    local = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors)
    return [[tensor.data_ptr(), tensor.nbytes] for tensor in local if tensor.device.type == "npu" and tensor.numel()]


def train(model, optimizer, microbatches):
    for _ in range(4):
        optimizer.zero_grad()
        for _ in range(microbatches):
            model(batch()).sum().backward()
        optimizer.step()
    weights = list(model.parameters())
    stats = torch.npu.memory_stats()
    yield {
        "weight": spans(weights),
        "gradient": spans(weight.grad for weight in weights),
        "optimizer_state": spans(value for state in optimizer.state.values() for value in state.values()),
        "allocated": stats["allocated_bytes.all.current"],
        "reserved": stats["reserved_bytes.all.current"],
        "peak": stats["allocated_bytes.all.peak"],
    }


def plain(build, optimizer, foreach, microbatches):
    model = build().npu()
    return train(model, OPTIMIZERS[optimizer](model.parameters(), foreach=foreach), microbatches)


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.weight = mlp(), torch.nn.Parameter(torch.empty(256, 256, device="npu"))

    def forward(self, inputs):
        return self.inner(inputs) @ self.weight


def fake_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.npu.set_device(0)
    torch.distributed.init_process_group("npu:fake", rank=0, world_size=2, store=FakeStore())


def fsdp2(optimizer, microbatches):
    fake_group()
    model, mesh = transformer(), torch.distributed.device_mesh.init_device_mesh("npu", (2,))
    for part in [*model.layers, model]:
        torch.distributed.fsdp.fully_shard(part, mesh=mesh)
    return train(model, OPTIMIZERS[optimizer](model.parameters()), microbatches)


def fsdp1():
    fake_group()
    model = torch.distributed.fsdp.FullyShardedDataParallel(mlp(), device_id=torch.device("npu", 0))
    return train(model, torch.optim.AdamW(model.parameters()), 1)


SCENARIOS = {
    f"{build.__name__}-{optimizer}-foreach={foreach}-x{count}": functools.partial(
        plain, build, optimizer, foreach, count
    )
    for build, optimizer, foreach, count in itertools.product((mlp, transformer), OPTIMIZERS, (True, False), (1, 3))
} | {
    "fsdp2-sgd": functools.partial(fsdp2, "sgd", 1),
    "fsdp2-adamw": functools.partial(fsdp2, "adamw", 1),
    "fsdp2-adamw-x3": functools.partial(fsdp2, "adamw", 3),
    "fsdp1": fsdp1,
    "made-on-the-device": functools.partial(plain, Scale, "adamw", False, 1),
}
