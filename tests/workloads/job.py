"""What the Python workloads share: talking to the test, and calling CANN through ctypes."""

import ctypes
import json
import os
import sys

libraries = []


def say(value):
    os.write(1, ("@" + json.dumps(value) + "\n").encode())


def pause(value=None):
    say(value)
    return sys.stdin.readline()


def load(directory=""):
    for name in ("libascend_hal.so", "libruntime.so", "libascendcl.so"):
        libraries.append(ctypes.CDLL(os.path.join(directory, name)))


def function(name):
    return next(getattr(library, name) for library in libraries if hasattr(library, name))


def call(name, *arguments):
    return function(name)(*[ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments])


def take(name, *arguments):
    """Calls a function whose first argument is an out-pointer, and gives what it wrote."""
    out = ctypes.c_uint64()
    status = call(name, ctypes.byref(out), *arguments)
    assert status == 0, (name, status)
    return out.value


def words(*values):
    return (ctypes.c_uint32 * len(values))(*values)


def malloc(size):
    call("aclrtSetDevice", 0)
    return take("aclrtMalloc", size, 0)


def free(address):
    assert call("aclrtFree", address) == 0
