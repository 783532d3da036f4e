"""Allocates from awkward places. For each, it says the size and what `traceback` saw on that very line."""

import asyncio
import ctypes
import itertools
import sys
import threading
import traceback

import job

job.load()
set_device, allocate = job.function("aclrtSetDevice"), job.function("aclrtMalloc")
sizes, seen, kept = itertools.count(1000), {}, []


def next_size(name):
    set_device(0)
    size = next(sizes)
    stack = traceback.extract_stack(sys._getframe(1))
    seen[name] = [size, [[frame.name, frame.filename, frame.lineno] for frame in reversed(stack)]]
    return ctypes.c_size_t(size)


def here(name):
    allocate(ctypes.byref(ctypes.c_void_p()), next_size(name), 0)


def generator():
    yield
    yield here("generator")


async def coroutine():
    await asyncio.sleep(0)
    here("asyncio")


class Model:
    def __init__(self, name):
        if name:
            here(name)

    def __call__(self):
        sorted([1], key=lambda _: here("through C"))


def recurse(depth, name):
    return recurse(depth - 1, name) if depth else here(name)


def run(source, file, name):
    scope = {"here": here}
    exec(compile(source, file, "exec"), scope)
    scope[name]()
    return scope.pop(name)


def main():
    here(
        "several lines",
    )
    [here("comprehension") for _ in range(1)]
    list(generator())
    asyncio.run(coroutine())
    Model("")()
    # From 3.13, a warm call of a class has a hidden frame.
    for name in [""] * 100 + ["warm constructor"]:
        Model(name)
    thread = threading.Thread(target=here, args=["thread"])
    thread.start()
    thread.join()
    run("def 前向传播():\n    here('Chinese')", "/数据/模型/训练.py", "前向传播")
    run("def größe():\n    here('Latin-1 and emoji')", "/data/🚀/job.py", "größe")
    # The end of so long a line table is read from the process, so this one must stay alive.
    kept.append(
        run("def long():\n" + "    x = [1, len('a')]\n" * 4000 + "    here('long function')", "long.py", "long")
    )
    # Each takes the memory that the one before has freed.
    for index in range(10, 30):
        run(f"def made_{index}():\n    here('new name {index}')", "made.py", f"made_{index}")
        run(f"def made():\n    here('new file {index}')", f"/a/long/way/down/some/directories/made_{index}.py", "made")
        run("def made():" + "\n" * index + f"    here('new line {index}')", "made.py", "made")
        run("def made():\n" + "    x = 1\n" * 3 + "\n" * index + f"    here('later line {index}')", "made.py", "made")
    recurse(100, "100 deep")
    recurse(500, "500 deep")
    recurse(900, "900 deep")


job.pause()
main()
job.pause(seen)
