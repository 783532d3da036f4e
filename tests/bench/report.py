"""The time and memory of `report` on 10 and 100 million events, beside DuckDB finding only the live blocks.

The events are a real transformer's training step, repeated. Run it with `cargo xtask bench`.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))
from harness import BINARY, WORKLOADS, Tracer, build_torch_standin, environment, must, torch_python

ROUNDS = 3
QUERY = """import duckdb, sys
events = f"'{sys.argv[1]}/events/*.parquet'"
duckdb.sql(f'''select stack_id, sum(size) from {events} e anti join (from {events} where kind = 'free') using (block_id)
               where e.kind = 'alloc' group by all''').fetchall()"""


def measure(*command):
    """Seconds, and the most resident megabytes."""
    started = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.monotonic() - started, usage.ru_maxrss * 1024 / 1e6


def main(directory):
    env = environment(build_torch_standin(directory / "cann"))
    job = [torch_python(), WORKLOADS / "scenario.py", "leaks", "healthy_transformer"]
    Tracer(directory / "real", "--", *job, env=env).finish()
    for millions in (10, 100):
        trace = directory / str(millions)
        subprocess.run(
            [Path(BINARY).parent / "examples/repeat", directory / "real", trace, str(millions * 10**6)], check=True
        )
        commands = {"report": [BINARY, "report", trace], "DuckDB": [sys.executable, "-c", QUERY, trace]}
        rounds = [{name: measure(*command) for name, command in commands.items()} for _ in range(ROUNDS)]
        for name in commands:
            times, memory = zip(*(results[name] for results in rounds), strict=True)
            spread = f"{min(times):.1f} to {max(times):.1f}"
            print(f"{millions:3} M events, {name}: {statistics.median(times):.1f} s ({spread}), {max(memory):.0f} MB")
        assert "No leak" in must(BINARY, "report", trace, "--analysis", "leaks")


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch))
