"""Keeps a `Mark` in each way that a program can, says where `_PyRuntime` is, and waits."""

import collections
import ctypes
import os
import threading
import types


class Mark:
    pass


class Mixin:
    pass


class Derived(Mixin, Mark):
    pass


class Plain:
    shared = Mark()

    def __init__(self):
        self.first, self.kept = 1, Mark()

    def method(self):
        pass


class Slotted:
    __slots__ = ("unset", "kept")


class Both(dict):
    pass


def closing():
    enclosed = Mark()
    return lambda: enclosed


def work():
    in_thread = Mark()  # noqa: F841
    has_begun.set()
    threading.Event().wait()


def main():
    captured, local = Mark(), Mark()  # noqa: F841
    hooks.append(lambda: captured)
    os.write(1, b"%d\n" % ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime")))
    os.read(0, 1)


derived = Derived()
listed, tupled, in_set = [0, Mark(), Mark()], ("text", Mark()), {Mark(), 1}
in_set.discard(1)
keyed = {"gone": Mark(), "größe": Mark(), 7: Mark()}
del keyed["gone"]
large = {str(number): Mark() if number == 69999 else None for number in range(70000)}
ordered = collections.OrderedDict(key=Mark())
window = collections.deque((Mark() for _ in range(1000)), maxlen=150)
plain, opened, grown, bound = Plain(), Plain(), Plain(), Plain().method
vars(opened)["late"] = Mark()
for number in range(50):
    setattr(grown, "a%d" % number, number)
slotted = Slotted()
slotted.kept = Mark()
both = Both(item=Mark())
both.attribute = Mark()
namespace = types.SimpleNamespace(kept=Mark())
closure = closing()
cycle = [Mark()]
cycle.append(cycle)
has_begun, hooks = threading.Event(), []
threading.Thread(target=work, daemon=True).start()
has_begun.wait()
main()
