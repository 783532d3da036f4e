"""Makes children in several ways. Each process allocates its own size, and says its pid and that size."""

import os
import subprocess
import sys
import time

import job

job.load()
# With probes for each process, a new child is unseen for a moment.
SETTLE = float(os.environ.get("SETTLE", 0))


def allocate(size):
    time.sleep(SETTLE)
    job.say([os.getpid(), size])
    return job.malloc(size)


def in_child(action):
    pid = os.fork()
    if pid == 0:
        action()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def free_the_parents_block():
    allocate(200)
    job.free(inherited)
    in_child(lambda: allocate(300))


def allocate_and_exec():
    allocate(400)
    os.execv(sys.executable, [sys.executable, __file__, "500"])


if len(sys.argv) > 1:
    allocate(int(sys.argv[1]))
else:
    job.pause()
    inherited = allocate(100)
    in_child(free_the_parents_block)
    in_child(allocate_and_exec)
    subprocess.run(["sh", "-c", f"{sys.executable} {__file__} 600; true"], check=True)
