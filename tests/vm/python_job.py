"""Allocates through ctypes from several kinds of Python frame, and writes down what a tracer should have seen."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from traceback import extract_stack

import protocol

DEVICE = 2
acl = ctypes.CDLL("libascendcl.so")


def allocate(size: int) -> int:
    out = ctypes.c_void_p()
    stack, code = extract_stack(), acl.aclrtMallocAlign32(ctypes.byref(out), ctypes.c_size_t(size), 0)
    assert code == 0 and out.value
    protocol.event("alloc", stack, api="aclrtMallocAlign32", address=out.value, size=size, device=DEVICE)
    return out.value


def use_briefly(size: int) -> int:
    address = allocate(size)
    assert acl.aclrtFree(ctypes.c_void_p(address)) == 0
    protocol.event("free", api="aclrtFree", address=address, size=size, device=DEVICE)
    return size


def batches() -> Iterator[int]:
    for step in range(1, 4):
        yield use_briefly(step * 4096)


def recurse(levels: int) -> int:
    return recurse(levels - 1) if levels else use_briefly(1024)


class Cache:
    def __init__(self) -> None:
        self.blocks = [allocate(size << 20) for size in (1, 2)]


def worker() -> None:
    assert acl.aclrtSetDevice(DEVICE) == 0
    use_briefly(2048)


def main() -> None:
    assert acl.aclrtSetDevice(DEVICE) == 0
    protocol.wait_for_tracer()
    Cache()
    sum(batches())
    # Deep enough that the kernel side needs several tail calls to walk it.
    recurse(50)
    # C calls back into Python, so that the two kinds of frame alternate.
    sorted([512, 256], key=use_briefly)
    thread = threading.Thread(target=worker)
    thread.start()
    thread.join()
    protocol.finish()


main()
