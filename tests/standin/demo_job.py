"""A training loop with a leak, for `cargo xtask demo`. It prints its pid, then runs until its input closes."""

from __future__ import annotations

import ctypes
import os
import select
import sys

MIB = 1 << 20
acl = ctypes.CDLL("libascendcl.so")


def check(code: int) -> None:
    if code != 0:
        raise RuntimeError(f"AscendCL error {code}")


class Tensor:
    """Device memory that is freed with its last reference."""

    def __init__(self, pointer: ctypes.c_void_p) -> None:
        self.pointer = pointer

    def __del__(self) -> None:
        check(acl.aclrtFree(self.pointer))


def forward(width: int) -> Tensor:
    activations = ctypes.c_void_p()
    check(acl.aclrtMalloc(ctypes.byref(activations), ctypes.c_size_t(width * MIB), 0))
    return Tensor(activations)


def compute_loss(activations: Tensor) -> Tensor:
    loss = ctypes.c_void_p()
    check(acl.aclrtMalloc(ctypes.byref(loss), ctypes.c_size_t(MIB), 0))  # This line's memory leaks.
    return Tensor(loss)


def train() -> None:
    history: list[Tensor] = []
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        activations = forward(16)
        # The classic mistake: keeping the tensor where its value would do.
        history.append(compute_loss(activations))
        del activations


def main() -> None:
    # The job must last however long sudo waits for a password. The stand-in's memory costs nothing.
    os.environ.setdefault("STANDIN_CAPACITY", str(1 << 40))
    check(acl.aclrtSetDevice(0))
    print(os.getpid(), flush=True)
    train()


if __name__ == "__main__":
    main()
