"""Runs each function of a module in a process of its own, forked after one import of torch, and says what it returns.

Usage: scenario.py MODULE [NAME...]
"""

import importlib
import os
import sys
import traceback

import torch
import torch_npu  # noqa: F401
from job import say

MIB = 1 << 20


def npu(size):
    """A tensor whose block has `size` bytes: the pool adds 32 to each request."""
    return torch.empty(size - 32, dtype=torch.uint8, device="npu")


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 256))


def transformer():
    layer = torch.nn.TransformerEncoderLayer(256, 4, 512, dropout=0.0, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def batch(rows=8):
    return torch.empty(rows, 16, 256, device="npu")


def main():
    module = importlib.import_module(sys.argv[1])
    # The first optimizer imports much more.
    torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).zero_grad()
    for name in sys.argv[2:] or module.SCENARIOS:
        pid = os.fork()
        if pid == 0:
            try:
                # A generator's locals stay alive, as in a job that is still running.
                running = module.SCENARIOS[name]()
                say({"name": name, "pid": os.getpid(), **(next(running) or {})})
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if os.waitpid(pid, 0)[1] != 0:
            sys.exit(f"{name} failed")


if __name__ == "__main__":
    main()
