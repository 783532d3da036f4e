"""Times `snapshot` of a torch_npu job that holds a million more Python objects. Run it with `cargo xtask bench`."""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

from harness import BINARY, WORKLOADS, Process, Trace, build_torch_standin, environment, must, torch_python  # noqa: E402

RUNS = 5
# The walk looks into every one of these objects, and shuffling spreads its reads over the heap.
CASES = {
    "a small transformer alone": "None",
    "and 1,000,000 objects": "[o for n in range(333_334) for o in (Record(n), {'key': n}, [n])]",
    "and 100,000 tensors instead": "[tensor(100) for _ in range(100_000)]",
}


def main(scratch):
    cann = build_torch_standin(scratch / "cann")
    job = Process(torch_python(), WORKLOADS / "holdings.py", env=environment(cann))
    job.hear()
    job.ask("exec('class Record:\\n def __init__(self, n): self.n = n', globals())")
    for index, (name, objects) in enumerate(CASES.items()):
        job.ask(f"globals().update(data={objects}) or random.shuffle(data or [])")
        seconds = []
        for run in range(RUNS):
            output, started = scratch / f"trace-{index}-{run}", time.monotonic()
            must(BINARY, "snapshot", "--pid", job.pid, "--output", output)
            seconds.append(time.monotonic() - started)
            trace = Trace(output)
            assert trace.records("from notices") == []
        blocks, labels = trace.count("kind = 'existing' and layer = 'pool'"), trace.count("kind = 'label'")
        median, worst = sorted(seconds)[RUNS // 2], max(seconds)
        print(f"{name}: median {median:.2f} s, worst {worst:.2f} s; {blocks} blocks, {labels} labels")


with tempfile.TemporaryDirectory() as directory:
    try:
        main(Path(directory))
    finally:
        Process.end_all()
