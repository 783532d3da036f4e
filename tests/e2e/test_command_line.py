"""Errors, output, `report`, `doctor` and installing."""

import json
import os
import pty
import re
import shutil
import signal
import time

import pandas
import pyarrow.parquet
import pytest
from harness import BINARY, IS_LEGACY, TESTS, Process, Tracer, environment, line_of, must, run

ONCE = pytest.mark.once
AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


def assert_one_line(result, cause, next_step):
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(f"error: .*{cause}.*; .*{next_step}.*\n", result.stderr), result.stderr


@ONCE
def test_each_refusal_is_one_line_with_the_cause_and_the_next_step(repl, confine, public_binary, tmp_path, out):
    job, sleeper, gone = repl(), Process("sleep", "600"), Process("true")
    own = Process(*AS_NOBODY, "sleep", "600")
    gone.wait()
    record = [public_binary, "-o", out, "--pid"]
    assert_one_line(run(*record, gone.pid), f"no process has pid {gone.pid}", "pgrep")
    assert_one_line(run(*AS_NOBODY, *record, job.pid), "no permission", "sudo")
    assert_one_line(run(*AS_NOBODY, *record, own.pid), "no permission", "sudo")
    no_capabilities = ["setpriv", "--bounding-set=-bpf,-sys_admin,-perfmon"]
    assert_one_line(run(*no_capabilities, *record, job.pid), "no permission", "(--privileged|sudo)")
    assert_one_line(run(confine, *record, job.pid, env=environment(REFUSE="bpf")), "has no BPF", "CONFIG_BPF_SYSCALL")
    assert_one_line(run(*record, sleeper.pid), "no CANN library", "npu-smi")
    assert_one_line(run(*record, job.pid, "--library", tmp_path / "none"), "has no library", "give a")
    assert not out.exists()

    out.mkdir()
    (out / "precious").write_text("kept")
    assert_one_line(run(*record, job.pid), "is not empty", "--output")
    assert_one_line(run(BINARY, "--pid", job.pid, "-o", out / "precious"), "Not a directory", "--output")
    assert_one_line(run(BINARY, "-o", out, "--", "touch", out / "ran"), "is not empty", "--output")
    read_only = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o ro none {out} && exec "$@"', "sh"]
    assert_one_line(run(*read_only, *record, job.pid), "Read-only file system", "--output")
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [("precious", "kept")]
    assert_one_line(run(BINARY, "report", out), "is not a trace", "--output")
    assert_one_line(run(BINARY, "report", tmp_path / "none"), "No such file", "check the path")


@ONCE
@pytest.mark.parametrize(
    "arguments",
    [[], ["--pid", "0"], ["--pid", "x"], ["--pid", "1", "--", "true"], ["-d", "soon", "--", "true"], ["report"]],
)
def test_wrong_usage_is_status_2(arguments):
    assert run(BINARY, *arguments).returncode == 2


@ONCE
@pytest.mark.parametrize("link", ["trace", "parent"])
def test_another_users_symlink_is_not_followed(link, loop, tmp_path):
    victim = tmp_path / "victim"
    victim.mkdir()
    (tmp_path / link).symlink_to(victim)
    output = tmp_path / ("trace" if link == "trace" else "parent/trace")
    os.lchown(tmp_path / link, 65534, 65534)
    assert_one_line(run(BINARY, "-o", output, "--", loop, 0, 0, 1), "belongs to another user", "real path")
    assert list(victim.iterdir()) == []
    os.lchown(tmp_path / link, 0, 0)
    assert Tracer(output, "--", loop, 0, 0, 1).finish().sizes() == [77]


def test_the_summary_the_report_and_other_readers_agree(loop, attach):
    job = Process(loop, 1, 10, 4, "wait")
    job.hear()
    started = time.time_ns()
    tracer = attach(job, "--duration", "3s", "--verbose")
    job.ask()
    trace = tracer.finish()
    assert tracer.out.text() == must(BINARY, "report", trace.path)
    assert re.search(rf"512 B +512 B +4  \S+loop.c:{line_of('loop.c', '/* kept */')} in main", tracer.out.text())
    assert re.search(r"driver APP +512 B +1.5 KiB", tracer.out.text())
    assert ("the legacy programs" if IS_LEGACY else "\nbpf: self-test") in tracer.err.text()
    events = pandas.read_parquet(trace.path / "events")
    assert len(events) == 24 and started < events.ts_ns.min() <= events.ts_ns.max() < time.time_ns()
    assert set(events.weight) == {1}
    types = set(trace.column("select distinct data_type from information_schema.columns"))
    assert types == {"BIGINT", "INTEGER", "VARCHAR", "DOUBLE", "BOOLEAN"}


@ONCE
def test_every_column_is_documented(loop, out):
    trace = Tracer(out, "--", loop, 0, 0, 1).finish()
    sections = (TESTS.parent / "docs" / "trace-format.md").read_text().split("\n## ")
    for table, column in trace.rows("select table_name, column_name from information_schema.columns"):
        (section,) = [section for section in sections if section.startswith(f"`{table}`")]
        assert re.search(rf"^\| [^|]*`{column}`", section, re.M), (table, column)


@ONCE
def test_an_idle_job_is_explained(repl, attach):
    tracer = attach(repl(), "--duration", "0.3")
    tracer.finish()
    assert "the job was idle, or its pool was warm" in tracer.out.text()


@ONCE
def test_the_status_line_on_a_terminal(repl, out):
    job = repl()
    pid, terminal = pty.fork()
    if pid == 0:
        os.execve(BINARY, [BINARY, "-o", out, "--pid", str(job.pid)], environment())
    seen = b""
    try:
        for awaited in [b"tracing ", b"\x1b[K1 events, live: pool 0 B, driver 1.0 MiB, 0 lost"]:
            while awaited not in seen:
                seen += os.read(terminal, 4096)
            job.ask("malloc(1 << 20)" if awaited == b"tracing " else "None")
    finally:
        os.kill(pid, signal.SIGINT)
    assert os.waitpid(pid, 0)[1] == 0


@ONCE
def test_a_version_1_trace_reports_the_same_for_ever(tmp_path):
    """The report may gain figures, and must keep these."""

    def assert_contains(now, then):
        if isinstance(then, dict):
            for key, value in then.items():
                assert_contains(now[key], value)
        elif isinstance(then, list):
            for pair in zip(now, then, strict=True):
                assert_contains(*pair)
        else:
            assert now == then

    must(BINARY, "report", TESTS / "traces" / "v1", "--format", "json", "--output", tmp_path / "report.json")
    assert_contains(
        *(json.loads(path.read_text()) for path in (tmp_path / "report.json", TESTS / "traces" / "v1.json"))
    )
    assert_one_line(
        run(BINARY, "report", TESTS / "traces" / "v1", "-o", tmp_path / "report.json"), "exists", "new file"
    )


@ONCE
def test_a_newer_format_is_refused(tmp_path):
    trace = shutil.copytree(TESTS / "traces" / "v1", tmp_path / "trace")
    for path in trace.rglob("*.parquet"):
        assert pyarrow.parquet.read_metadata(path).metadata[b"memscope.format_version"] == b"1"
        table = pyarrow.parquet.read_table(path).replace_schema_metadata({"memscope.format_version": "2"})
        pyarrow.parquet.write_table(table, path)
    assert_one_line(run(BINARY, "report", trace), "format version 2", "upgrade")


def test_doctor(cann, repl, public_binary):
    job, sleeper = repl(), Process("sleep", "600")
    found = must(BINARY, "doctor", "--pid", job.pid)
    assert ("legacy" if IS_LEGACY else "modern") + " programs" in found
    assert "Python 3.11" in found and "FAIL" not in found
    for name in ("libascendcl.so", "libruntime.so", "libascend_hal.so"):
        assert re.search(rf"ok   {cann}/{name}: \d+ CANN entry points", found)
    empty = run(BINARY, "doctor", "--pid", sleeper.pid)
    assert empty.returncode == 1 and "FAIL no CANN library" in empty.stdout
    unprivileged = run(*AS_NOBODY, public_binary, "doctor")
    assert unprivileged.returncode == 1 and "with sudo" in unprivileged.stdout


@ONCE
def test_cargo_install_needs_only_stable_rust(loop, tmp_path, out):
    clone = tmp_path / "clone"
    files = must("git", "-c", "safe.directory=*", "ls-files", "-co", "--exclude-standard", "-z", cwd=TESTS.parent)
    for name in filter(lambda name: (TESTS.parent / name).is_file(), files.split("\0")):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(TESTS.parent / name, clone / name)
    identity = "-c user.name=test -c user.email=test@example.invalid"
    must("sh", "-c", f"git init -q && git add . && git {identity} commit -qm snapshot", cwd=clone)
    traps = tmp_path / "traps"
    traps.mkdir()
    for tool in ("bpf-linker", "clang", "llvm-config"):
        (traps / tool).symlink_to(shutil.which("false"))
    env = environment(PATH=f"{traps}:{os.environ['PATH']}")
    command = [
        "cargo",
        "install",
        "--locked",
        "--debug",
        "--git",
        f"file://{clone}",
        "--root",
        tmp_path,
        "memscope-trace",
    ]
    install = Process(*command, env=env, cwd=tmp_path)
    assert install.popen.wait(1800) == 0, install.err.text()
    shutil.rmtree(clone)
    assert "loop.c" in must(tmp_path / "bin" / "memscope-trace", "-o", out, "--", loop, 1, 1, 1, cwd=tmp_path)
