"""What a job in the guest tells the judge: JSON lines, in the file that its first argument names.

A line with a `kind` is an event that the trace must hold. Its keys are columns of `events`, apart from `native`
([function, line] pairs) and `python` ([function, file, line] triples), which are stacks, innermost frame first.
Any other line states facts about the whole run.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from traceback import StackSummary

_lines: list[dict[str, object]] = []


def wait_for_tracer() -> None:
    print("ready", flush=True)
    sys.stdin.read()


def event(kind: str, stack: StackSummary | None = None, **columns: object) -> None:
    line = {"pid": os.getpid(), "tid": threading.get_native_id(), "kind": kind, **columns}
    if stack:
        line["python"] = [[frame.name, frame.filename, frame.lineno] for frame in reversed(stack)]
    _lines.append(line)


def finish(**facts: object) -> None:
    with open(sys.argv[1], "w") as record:
        record.writelines(json.dumps(line) + "\n" for line in [*_lines, facts])
