"""Driving the real binary and real jobs, and reading traces with DuckDB alone."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import duckdb

TESTS = Path(__file__).resolve().parents[1]
WORKLOADS = TESTS / "workloads"
BINARY = os.environ["MEMSCOPE_TRACE_BIN"]
CACHE = Path(os.environ["MEMSCOPE_CACHE"])
IS_LEGACY = os.environ.get("MEMSCOPE_TRACE_BPF") == "legacy"
PATIENCE = 180


def python(version):
    return CACHE / f"python-{version}" / "bin" / "python"


def torch_python(version="2.10"):
    return CACHE / f"torch-{version}" / "bin" / "python"


def run(*command, **options):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=PATIENCE, **options)


def must(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_standin(directory, *options):
    must(sys.executable, TESTS / "standin" / "build.py", directory, *options)
    return directory


def build_torch_standin(directory, version="2.10"):
    (package,) = {p.resolve() for p in torch_python(version).parents[1].glob("lib/python3*/site-packages/torch_npu")}
    return build_standin(directory, "--torch-npu", package)


def compile_job(source, output, cann, *flags):
    compiler = "g++" if source.endswith(".cc") else "gcc"
    libraries = [f"-L{cann}", f"-Wl,-rpath,{cann}", "-lascendcl", "-pthread"]
    must(compiler, "-O2", "-g", f"-I{TESTS / 'standin'}", WORKLOADS / source, "-o", output, *flags, *libraries)
    return output


def environment(cann=None, **variables):
    found = {"LD_LIBRARY_PATH": str(cann)} if cann else {}
    fixed = {"PYTHONPATH": str(WORKLOADS), "PYTHONDONTWRITEBYTECODE": "1", "LC_ALL": "C.UTF-8"}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SUDO_")}
    return {**inherited, **found, **fixed, **{name: str(value) for name, value in variables.items()}}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def line_of(source, marker):
    """The one line of a workload that carries `marker`."""
    (number,) = [n for n, line in enumerate((WORKLOADS / source).read_text().splitlines(), 1) if marker in line]
    return number


class Lines:
    def __init__(self, stream):
        self.seen = []
        self._queue = queue.Queue()
        self._reader = threading.Thread(target=self._read, args=(stream,), daemon=True)
        self._reader.start()

    def _read(self, stream):
        for line in stream:
            self.seen.append(line)
            self._queue.put(line)
        self._queue.put(None)

    def next_with(self, prefix):
        while (line := self._queue.get(timeout=PATIENCE)) is not None:
            if line.startswith(prefix):
                return line
        return None

    def text(self):
        self._reader.join(5)
        return "".join(self.seen)


class Process:
    """A job or a tracer. Jobs print `@` and some JSON to say something, and read a line to go on."""

    started = []

    def __init__(self, *command, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options.setdefault("env", environment())
        words = [str(word) for word in command]
        self.popen = subprocess.Popen(words, text=True, errors="replace", start_new_session=True, **pipes, **options)
        self.pid = self.popen.pid
        self.out, self.err = Lines(self.popen.stdout), Lines(self.popen.stderr)
        Process.started.append(self)

    def hear(self):
        line = self.out.next_with("@")
        assert line, f"it ended early:\n{self.err.text()}"
        return json.loads(line[1:])

    def go(self, line=""):
        self.popen.stdin.write(line + "\n")
        self.popen.stdin.flush()

    def ask(self, line=""):
        self.go(line)
        return self.hear()

    def said(self):
        return [json.loads(line[1:]) for line in self.out.text().splitlines() if line.startswith("@")]

    def wait(self, expected=0):
        self.popen.stdin.close()
        assert self.popen.wait(PATIENCE) == expected, self.err.text()

    @classmethod
    def end_all(cls):
        for process in cls.started:
            if process.popen.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.popen.wait()
        cls.started.clear()


class Tracer(Process):
    def __init__(self, output, *arguments, wrapper=(), **options):
        super().__init__(*wrapper, BINARY, "--output", output, *arguments, **options)
        self.output = output
        self.first_line = self.err.next_with("tracing ")
        assert self.first_line, self.err.text()

    def finish(self, expected=0):
        self.wait(expected)
        return Trace(self.output)

    def stop(self, number=signal.SIGINT, expected=0):
        self.popen.send_signal(number)
        return self.finish(expected)


class Trace:
    def __init__(self, path):
        self.path = Path(path)
        self.database = duckdb.connect()
        for table in ("events", "stacks", "processes", "totals", "notices", "recordings"):
            self.database.sql(f"create table {table} as from read_parquet('{path}/{table}/**/*.parquet')")

    def rows(self, query):
        return self.database.sql(query).fetchall()

    def column(self, query):
        return [value for (value,) in self.rows(query)]

    def one(self, query):
        (value,) = self.column(query)
        return value

    def records(self, query):
        result = self.database.sql(query)
        return [dict(zip(result.columns, row, strict=True)) for row in result.fetchall()]

    def count(self, condition):
        return self.one(f"select count(*) from events where {condition}")

    def sizes(self, condition="true"):
        return self.column(f"select requested from events where kind = 'alloc' and {condition} order by seq")

    def frames(self, condition):
        """The stack of the one allocation that meets `condition`, innermost first."""
        stack = self.one(f"select stack_id from events where kind like 'alloc%' and {condition}")
        assert stack is not None
        return self.records(f"from stacks where stack_id = {stack} order by depth")

    def python_frames(self, condition):
        frames = self.frames(condition)
        return [[frame["function"], frame["file"], frame["line"]] for frame in frames if frame["lang"] == "python"]

    def notices(self, code):
        return self.records(f"from notices where code = '{code}'")

    def report(self, *options):
        return json.loads(must(BINARY, "report", self.path, "--format", "json", *options))

    def layer(self, name):
        """The report's figures for the one process and device that have this layer."""
        devices = [device for process in self.report()["processes"] for device in process["devices"]]
        (layer,) = [
            layer for d in devices for layer in d["layers"] if layer["layer"] == name and d["space"] == "device"
        ]
        return layer
