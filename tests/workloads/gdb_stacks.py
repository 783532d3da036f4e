"""Run by gdb: prints the stack at each hit of $BREAK, as objects, offsets, names and lines."""

import json
import os

import gdb


def locate(pc):
    """The file at `pc`, and the distance from where its first segment is loaded."""
    starts = {}
    with open(f"/proc/{gdb.selected_inferior().pid}/maps") as maps:
        for fields in map(str.split, maps):
            start, end = (int(part, 16) for part in fields[0].split("-"))
            starts.setdefault(fields[-1], start)
            if start <= pc < end:
                return os.path.basename(fields[-1]), pc - starts[fields[-1]]


def stack():
    frame = gdb.newest_frame()
    while frame and frame.level() < 200:
        # gdb infers these from debug information; they are not on the stack.
        if frame.type() != gdb.TAILCALL_FRAME:
            place = frame.find_sal()
            yield [*locate(frame.pc()), frame.name(), place.symtab and place.symtab.filename, place.line]
        frame = frame.older()


for setting in ["breakpoint pending on", "backtrace past-main on", "backtrace past-entry on"]:
    gdb.execute("set " + setting)
gdb.execute("handle SIGUSR1 nostop noprint pass")
gdb.execute("break " + os.environ["BREAK"])
gdb.execute("run")
while gdb.selected_inferior().pid:
    print("\n@" + json.dumps(list(stack())), flush=True)
    gdb.execute("continue")
