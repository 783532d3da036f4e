"""Native stacks against gdb, and Python stacks against `traceback`."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from harness import (
    IS_LEGACY,
    WORKLOADS,
    Process,
    Tracer,
    compile_job,
    environment,
    line_of,
    must,
    python,
    torch_python,
)

ONCE = pytest.mark.once
VERSIONS = [f"3.{minor}" for minor in range(7, 15)]
PYTHON_LIMIT = 248 if IS_LEGACY else 720


def gdb_stacks(place, *command, env):
    script = ["-batch", "-nx", "-iex", "set debuginfod enabled off", "-x", WORKLOADS / "gdb_stacks.py"]
    output = must("gdb", *script, "--args", *command, env={**env, "BREAK": place})
    return [json.loads(line[1:]) for line in output.splitlines() if line.startswith("@[[")]


def places(frames):
    """The objects and return addresses of the frames above the probed function."""
    found = [[Path(frame["object"]).name, frame["offset"]] for frame in frames if frame["lang"] == "native"]
    return unique(found)[1:]


def unique(items):
    return [item for index, item in enumerate(items) if items[index - 1 : index] != [item]]


def test_native_stacks_agree_with_gdb(cann, tmp_path, out):
    job = compile_job("native.cc", tmp_path / "native", cann, "-fomit-frame-pointer")
    trace = Tracer(out, "--", job).finish()
    *expected, _ = gdb_stacks("*aclrtMalloc", job, env=environment())
    assert len(expected) >= 5
    for size, theirs in enumerate(expected, 101):
        ours = trace.frames(f"requested = {size}")
        assert (ours[0]["function"], ours[0]["cut"]) == ("aclrtMalloc", None)
        assert places(ours) == unique([frame[:2] for frame in theirs])[1:]
        in_source = [frame for frame in ours if (frame["file"] or "").endswith("native.cc")]
        theirs = [frame for frame in theirs if (frame[3] or "").endswith("native.cc")]
        assert [frame["line"] for frame in in_source] == [frame[4] for frame in theirs]
    assert [(frame["function"], frame["inlined"]) for frame in trace.frames("requested = 101")[1:5]] == [
        ("inlined", True),
        ("model::Layer<unsigned long>::forward", False),
        ("leaf", False),
        ("main", False),
    ]
    deep = trace.frames("requested = 200")
    assert (deep[3]["function"], deep[-1]["function"], deep[0]["cut"]) == ("leaf", "recurse", "native")
    assert trace.report()["cut_stacks"] == 1


@ONCE
def test_torch_stacks_agree_with_gdb(torch_cann, out):
    command = [torch_python(), "-c", "import torch, torch_npu; torch.empty(10, device='npu')"]
    env = environment(torch_cann())
    trace = Tracer(out, "--", *command, env=env).finish()
    (theirs,) = gdb_stacks("aclrtMallocAlign32", *command, env=env)
    theirs = unique([frame[:2] for frame in theirs])[1:]
    assert len(theirs) > 20
    assert places(trace.frames("layer = 'driver'")) == theirs
    # The pool's event comes from the same call of its `malloc`.
    shared = len(theirs) - 3
    assert places(trace.frames("layer = 'pool'"))[-shared:] == theirs[-shared:]


def check_python_stacks(interpreter, env, attach):
    job = Process(interpreter, WORKLOADS / "stacks.py", env=env)
    job.hear()
    tracer = attach(job)
    seen = job.ask()
    trace = tracer.stop()
    assert len(seen) == 93
    for name, (size, expected) in seen.items():
        ours, frames = trace.python_frames(f"requested = {size}"), trace.frames(f"requested = {size}")
        if len(expected) > PYTHON_LIMIT:
            assert frames[0]["cut"] in ("python", "both"), name
            assert len(ours) > PYTHON_LIMIT - 5
            expected = expected[: len(ours)]
        elif "deep" not in name:
            assert frames[0]["cut"] is None, name
        assert ours == expected, name
    return trace, seen


def assert_call_order(frames):
    """`sorted` is C, called by one Python function and calling another; and the script runs inside `main`."""
    names = [frame["function"] for frame in frames]
    index = names.index
    assert index("aclrtMalloc") < index("here") < index("<lambda>")
    assert any(frame["lang"] == "native" for frame in frames[index("<lambda>") : index("__call__")])
    assert index("__call__") < index("main") < index("<module>") < index("PyEval_EvalCode")
    # The frame that runs each group of Python frames comes straight after it.
    after = [b for a, b in zip(frames, frames[1:], strict=False) if (a["lang"], b["lang"]) == ("python", "native")]
    holders = [next(f for f in frames[frame["depth"] :] if not f["inlined"])["function"] for frame in after]
    assert all(holder is None or holder.startswith("_PyEval_EvalFrameDefault") for holder in holders), holders


@pytest.mark.parametrize(
    "version", [v if v in ("3.7", "3.11", "3.14") else pytest.param(v, marks=ONCE) for v in VERSIONS]
)
def test_python_stacks_agree_with_traceback(version, cann, attach):
    trace, seen = check_python_stacks(python(version), environment(cann), attach)
    assert_call_order(trace.frames(f"requested = {seen['through C'][0]}"))
    assert trace.column("select python from processes") == [version]


@ONCE
@pytest.mark.parametrize("version", VERSIONS)
def test_a_stripped_shared_libpython_in_a_program_of_another_name(version, cann, tmp_path, attach):
    prefix = python(version).parents[1]
    (library,) = prefix.glob(f"lib/libpython{version}*.so.1.0")
    must("strip", "-o", tmp_path / library.name, library)
    entry = "Py_BytesMain" if version != "3.7" else "_Py_UnixMain"
    source = f"int {entry}(int, char **); int main(int count, char **words) {{ return {entry}(count, words); }}"
    link = [tmp_path / library.name, f"-Wl,-rpath,{tmp_path}"]
    must("gcc", "-xc", "-", "-xnone", *link, "-o", tmp_path / "server", input=source)
    trace, seen = check_python_stacks(tmp_path / "server", environment(cann, PYTHONHOME=prefix), attach)
    assert_call_order(trace.frames(f"requested = {seen['through C'][0]}"))
    assert str(tmp_path / library.name) in trace.column("select distinct object from stacks")


@ONCE
def test_the_systems_stripped_python(cann, attach):
    trace, seen = check_python_stacks("/usr/bin/python3", environment(cann), attach)
    assert_call_order(trace.frames(f"requested = {seen['through C'][0]}"))


@ONCE
@pytest.mark.parametrize("kind", ["free-threaded", "future"])
def test_an_unknown_python_gets_native_stacks_and_one_notice(kind, cann, tmp_path, attach):
    interpreter, variables = python("3.14t"), {}
    if kind == "future":
        # Only the version that it exports is changed.
        interpreter, variables = tmp_path / "python", {"PYTHONHOME": python("3.14").parents[1]}
        shutil.copy(python("3.14"), interpreter)
        offset = re.search(
            r"File Offset: (0x\w+)",
            must("objdump", "-DF", "--disassemble=Py_Version", interpreter).split("<Py_Version>")[1],
        )
        with interpreter.open("r+b") as file:
            file.seek(int(offset[1], 16) + 2)
            assert file.read(1) == bytes([14])
            file.seek(-1, os.SEEK_CUR)
            file.write(bytes([99]))
    job = Process(interpreter, WORKLOADS / "repl.py", "load", env=environment(cann, **variables))
    job.hear()
    tracer = attach(job)
    job.ask("[malloc(1), malloc(2)]")
    trace = tracer.stop()
    assert trace.python_frames("requested = 1") == []
    assert "PyEval_EvalCode" in [frame["function"] for frame in trace.frames("requested = 1")]
    assert len(trace.notices("python_unsupported")) == tracer.err.text().count("native frames only") == 1
    assert ("free-threaded" if kind == "free-threaded" else "3.99") in tracer.err.text()


@pytest.mark.parametrize("version", ["3.9", pytest.param("3.12", marks=ONCE)])
def test_a_job_killed_at_its_first_allocation_has_names(version, cann, tmp_path, out):
    script = tmp_path / "brief.py"
    script.write_text(
        "import job, os\njob.load()\ndef last_words():\n    os.kill(os.getpid(), job.malloc(5) and 9)\nlast_words()\n"
    )
    trace = Tracer(out, "--", python(version), script, env=environment(cann)).finish(128 + 9)
    assert trace.python_frames("true")[-2:] == [["last_words", str(script), 4], ["<module>", str(script), 5]]
    assert "PyEval_EvalCode" in [frame["function"] for frame in trace.frames("true")]


@ONCE
def test_frame_limits_keep_the_innermost_and_mark_the_cut(repl, tmp_path):
    job = repl()
    choices = ["c,python", "c:3,python:2", "python", "c"]
    tracers = [Tracer(tmp_path / str(n), "--pid", job.pid, "--call-stack", choice) for n, choice in enumerate(choices)]
    job.ask("malloc(1)")
    whole, short, python_only, native_only = (tracer.stop() for tracer in tracers)
    native = [frame["offset"] for frame in whole.frames("true") if frame["lang"] == "native" and not frame["inlined"]]
    assert short.python_frames("true") == whole.python_frames("true")[:2]
    assert [f["offset"] for f in short.frames("true") if f["lang"] == "native" and not f["inlined"]] == native[:3]
    assert short.frames("true")[0]["cut"] == "both"
    assert len(python_only.frames("true")) == len(whole.python_frames("true")) > 2
    assert [frame["offset"] for frame in native_only.frames("true") if not frame["inlined"]] == native


@ONCE
def test_equal_stacks_have_one_id_in_every_process(loop, out):
    trace = Tracer(out, "--", "sh", "-c", f"{loop} 0 0 2; {loop} 0 0 2").finish()
    assert trace.rows("select count(distinct pid), count(distinct stack_id) from events where kind = 'alloc'") == [
        (2, 1)
    ]
    assert trace.one("select count(*) from stacks where depth = 0") == 1


@ONCE
@pytest.mark.parametrize("way", ["build id", "debug link", "debug link with checksum", "wrong file"])
def test_separate_debug_files(way, cann, tmp_path, out):
    flags = ["-Wl,--build-id=none"] if way != "build id" and way != "debug link" else []
    job, debug = compile_job("loop.c", tmp_path / "job", cann, *flags), tmp_path / ".debug" / "job.debug"
    debug.parent.mkdir()
    must("objcopy", "--only-keep-debug", "--compress-debug-sections", job, debug)
    must("strip", job)
    command = [job, 0, 0, 1, "wait"]
    if way == "build id":
        build_id = re.search(r"Build ID: (\w+)", must("readelf", "-n", job))[1]
        # It is found in the job's own root, which the tracer does not share.
        directory = f"/usr/lib/debug/.build-id/{build_id[:2]}"
        install = (
            f"mount -t tmpfs none /usr/lib/debug && mkdir -p {directory} && cp {debug} {directory}/{build_id[2:]}.debug"
        )
        assert Path("/usr/lib/debug").is_dir(), "install libc6-dbg"
        command = ["unshare", "--mount", "sh", "-c", install + ' && exec "$@"', "sh", *command]
    else:
        must("objcopy", f"--add-gnu-debuglink={debug}", job)
    if way == "wrong file":
        debug.write_bytes(debug.read_bytes() + b"changed")
    process = Process(*command)
    process.hear()
    tracer = Tracer(out, "--pid", process.pid)
    process.ask()
    caller = tracer.stop().frames("true")[1]
    expected = (None, None) if way == "wrong file" else ("main", line_of("loop.c", "/* kept */"))
    assert (caller["function"], caller["line"]) == expected


def test_python_frames_on_a_glibc_that_signals_exits_through_its_join_state(repl, attach):
    """From 2.43 it gives the kernel another field of the thread's descriptor."""
    job = repl()
    tracer = attach(job)
    set_tid_address, join_state = {"x86_64": (218, 0x628), "aarch64": (96, 0x428)}[os.uname().machine]
    for size, offset in [(1, join_state), (2, 8)]:
        address = f"ctypes.c_uint64(__import__('threading').get_ident() + {offset})"
        job.ask(f"[ctypes.CDLL(None).syscall({set_tid_address}, {address}), malloc({size})]")
    trace = tracer.stop()
    assert trace.python_frames("requested = 1")[2][0] == "malloc"
    # An unknown C library costs the Python frames, and says so.
    assert (trace.python_frames("requested = 2"), trace.frames("requested = 2")[0]["cut"]) == ([], "python")


def test_names_on_a_page_that_a_probe_cannot_read(repl, attach):
    job = repl()
    tracer = attach(job)
    # So long a name has pages of its own, and the first holds the object's header.
    job.ask("[code := compile('malloc(5)', 'leaky.py' + ' ' * (1 << 20), 'eval'), c := ctypes.CDLL(None)] and None")
    assert job.ask("c.mprotect(ctypes.c_uint64(id(code.co_filename) & ~4095), 4096, 0)") == 0
    job.ask("eval(code)")
    assert tracer.stop().python_frames("true")[3][1].startswith("leaky.py ")
