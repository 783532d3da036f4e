"""Compare the traces that a guest recorded with what its jobs say they did.

Usage: judge.py RESULTS ARCH KERNEL CASE...
"""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

Row = dict[str, Any]


class Wrong(Exception):
    """The trace and the job disagree."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Wrong(problem)


def require_equal(what: str, traced: object, expected: object) -> None:
    require(traced == expected, f"{what}:\n    traced   {traced}\n    expected {expected}")


def table(trace: Path, name: str, order: str) -> list[Row]:
    result = duckdb.execute(f"FROM read_parquet(?) ORDER BY {order}", [f"{trace}/{name}/**/*.parquet"])
    columns = [column[0] for column in result.description]
    return [dict(zip(columns, row, strict=True)) for row in result.fetchall()]


@dataclass
class Case:
    job: str
    expected: list[Row]
    facts: Row
    events: list[Row]
    stacks: dict[int, list[Row]]

    @classmethod
    def load(cls, directory: Path) -> Case:
        for program in ["job", "tracer"]:
            require_equal(f"the {program}'s exit status", (directory / f"{program}.status").read_text().strip(), "0")
        job = directory.name.partition(".")[0]
        *expected, facts = map(json.loads, (directory / "record.jsonl").read_text().splitlines())
        require(expected, "the job recorded no event")
        stacks = defaultdict(list)
        for frame in table(directory / "trace", "stacks", "stack_id, depth"):
            stacks[frame["stack_id"]].append(frame)
        return cls(job, expected, facts, table(directory / "trace", "events", "seq"), stacks)


def check_order(events: list[Row]) -> None:
    """Time runs forwards in each thread, and each free ends the block that was live at its address."""
    latest: dict[int, int] = {}
    live: dict[tuple[str, int], Row] = {}
    for event in events:
        require(event["kind"] != "gap", f"events were lost: {event}")
        require(event["ts_ns"] >= latest.get(event["tid"], 0), f"time runs backwards at {event}")
        latest[event["tid"]] = event["ts_ns"]
        key = event["layer"], event["address"]
        if event["kind"] in ("alloc", "existing"):
            require(key not in live, f"an address is allocated twice: {event}")
            live[key] = event
        elif event["kind"] == "free":
            require(key in live, f"a free has no allocation: {event}")
            require_equal("the block of a free", event["block_id"], live.pop(key)["block_id"])


def check_stack(case: Case, event: Row, expected: Row) -> None:
    frames = case.stacks.get(event["stack_id"])
    require(frames, f"an allocation has no stack: {event}")
    require_equal("the depths of a stack", [frame["depth"] for frame in frames], list(range(len(frames))))
    names = [frame["function"] or "" for frame in frames]
    if event["layer"] == "driver":
        require_equal("the innermost frame", names[0], expected["api"])

    if "native" in expected:
        # What lies beyond the job's own chain is glibc's start-up code.
        callers = frames[1 : 1 + len(expected["native"])]
        traced = [[frame["function"], Path(frame["file"] or "").name, frame["line"]] for frame in callers]
        require_equal("the native stack", traced, [[name, "job.c", line] for name, line in expected["native"]])

    python = [frame for frame in frames if frame["lang"] == "python"]
    traced = [[frame["function"], frame["file"], frame["line"]] for frame in python]
    require_equal("the Python stack", traced, expected.get("python", []))
    if python:
        inner, outer = frames[: python[0]["depth"]], names[python[-1]["depth"] :]
        # libffi's frames have no names: its one exported function ends in a tail call.
        column, bridge = ("object", "/libffi.so") if case.job == "python" else ("function", "empty_memory_format::")
        require(any(bridge in (frame[column] or "") for frame in inner), f"no {bridge} below Python: {names}")
        if event["tid"] == event["pid"]:
            require("Py_RunMain" in outer, f"Py_RunMain is not outside the Python frames: {names}")


def check_event(case: Case, event: Row, expected: Row) -> None:
    columns = {name: value for name, value in expected.items() if name not in ("native", "python")}
    require_equal("an event", {name: event[name] for name in columns}, columns)
    if event["kind"] != "free":
        check_stack(case, event, expected)


def check_every_event(case: Case) -> None:
    """The trace holds the job's events, in each thread's order, and no others."""
    events = [event for event in case.events if event["kind"] in ("alloc", "free", "alloc_failed")]
    for tid in sorted({event["tid"] for event in events + case.expected}):
        traced = [event for event in events if event["tid"] == tid]
        expected = [event for event in case.expected if event["tid"] == tid]
        for pair in zip(traced, expected, strict=False):
            check_event(case, *pair)
        require_equal(f"the number of events in thread {tid}", len(traced), len(expected))


def check_torch(case: Case) -> None:
    """The totals equal PyTorch's own, and the job's marked requests have the right stacks."""

    def select(layer: str, kind: str) -> list[Row]:
        kinds = [kind, "existing"] if kind == "alloc" else [kind]
        rows = [event for event in case.events if event["layer"] == layer and event["kind"] in kinds]
        return [event for event in rows if event["space"] == "device"]

    traced = {
        "pool_allocs": len(select("pool", "alloc")),
        "pool_frees": len(select("pool", "free")),
        "pool_failures": len(select("pool", "alloc_failed")),
    }
    for layer in ["pool", "driver"]:
        traced[f"{layer}_bytes_allocated"] = sum(event["size"] for event in select(layer, "alloc"))
        traced[f"{layer}_bytes_freed"] = sum(event["size"] for event in select(layer, "free"))
    require(all(case.facts["memory_stats"].values()), f"the job left a counter at zero: {case.facts}")
    require_equal("memory_stats()", traced, case.facts["memory_stats"])
    steps = [event["name"] for event in case.events if event["kind"] == "step"]
    require_equal("the steps", steps, ["backward", "optimizer"] * 3)
    # Each marked request is the job's last of its kind.
    for expected in case.expected:
        check_event(case, select("pool", expected["kind"])[-1], expected)


def judge(directory: Path) -> str:
    case = Case.load(directory)
    if case.job == "c-pac":
        require(
            case.facts["signs_return_addresses"], "the guest does not sign return addresses, so this proves nothing"
        )
    for frames in case.stacks.values():
        require(not any(frame["cut"] for frame in frames), f"a stack is cut: {frames[-1]}")
    check_order(case.events)
    (check_torch if case.job == "torch" else check_every_event)(case)
    return f"{len(case.events)} events, {len(case.stacks)} stacks"


def main() -> None:
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    results, arch, kernel, cases = Path(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:]
    if not (results / "kernel").exists():
        sys.exit("the guest wrote no results; its console output is above")
    booted_arch, release = ((results / name).read_text().strip() for name in ["arch", "kernel"])
    if booted_arch != arch or not release.startswith(f"{kernel}."):
        sys.exit(f"the guest ran Linux {release} on {booted_arch}, not {kernel} on {arch}")

    # Otherwise a silent fall-back would leave the legacy object tested twice and the modern one not at all.
    doctor = (results / "doctor.txt").read_text()
    if "the modern programs" not in doctor:
        sys.exit(f"the tracer does not choose its modern BPF object on Linux {release}:\n{doctor}")

    failures = 0
    for name in cases:
        try:
            print(f"ok     {name}: {judge(results / name)}")
        except (Wrong, OSError, ValueError, duckdb.Error) as problem:
            failures += 1
            print(f"WRONG  {name}: {problem}")
            for log in sorted((results / name).glob("*.log")):
                for line in log.read_text(errors="replace").splitlines()[-5:]:
                    print(f"    {log.name}: {line[:300]}")
    print(f"Linux {release} on {arch}: {len(cases) - failures} of {len(cases)} traces are right")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
