"""Whatever goes wrong, the target is unharmed and what was recorded opens."""

import random
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
from harness import BINARY, WORKLOADS, Process, Trace, Tracer, compile_job, environment, must, python, run, wait_until

ONCE = pytest.mark.once


def code_of(pid, cann):
    """The stand-in's instructions as they are in a process, breakpoints and all."""
    found = {}
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for fields in map(str.split, Path(f"/proc/{pid}/maps").read_text().splitlines()):
            if "x" in fields[1] and fields[-1].startswith(str(cann)):
                start, end = (int(part, 16) for part in fields[0].split("-"))
                memory.seek(start)
                found[fields[-1]] = memory.read(end - start)
    assert len(found) == 3
    return found


def test_the_target_is_killed(repl, attach):
    job = repl()
    tracer = attach(job)
    job.go("[[malloc(n) for n in range(1, 501)], os.kill(os.getpid(), 9)]")
    trace = tracer.finish()
    assert trace.sizes("stack_id is not null") == list(range(1, 501))
    assert trace.report()["finished"] and trace.layer("driver")["parts"][0]["blocks"] == 500


def test_the_tracer_is_killed(cann, repl, attach):
    job, bystander = repl(), repl()
    untouched, others = code_of(job.pid, cann), code_of(bystander.pid, cann)
    tracer = attach(job)
    assert code_of(job.pid, cann) != untouched and code_of(bystander.pid, cann) == others
    done, started = [], time.time()
    while time.time() < started + 7:
        # Each has a new stack.
        job.ask(f"eval('\\n' * {len(done)} + 'malloc({len(done) + 1})')")
        done.append(time.time())
        time.sleep(0.02)
    killed = time.time()
    trace = tracer.stop(signal.SIGKILL, -signal.SIGKILL)

    wait_until(lambda: code_of(job.pid, cann) == untouched)
    job.ask("free(malloc(1))")
    sizes = trace.sizes()
    assert sizes == list(range(1, len(sizes) + 1))
    assert len(sizes) >= sum(moment < killed - 5 for moment in done) > 0
    assert trace.count("stack_id is null or stack_id not in (select stack_id from stacks)") == 0
    assert "did not end cleanly" in must(BINARY, "report", trace.path)


def test_a_stalled_tracer_blocks_nothing_and_counts_what_it_loses(loop, attach):
    job = Process(loop, 2, 10_000, 5, "wait")
    job.hear()
    tracer = attach(job, "--buffer-size", "1M")
    tracer.popen.send_signal(signal.SIGSTOP)
    job.ask()
    tracer.popen.send_signal(signal.SIGCONT)
    wait_until(lambda: Trace(tracer.output).count("kind = 'gap'"))
    trace = tracer.stop()

    report = trace.report()
    assert report["lost_events"] == trace.one("select sum(lost) from events") > 0
    assert trace.count("kind in ('alloc', 'free')") + report["lost_events"] == 40_005
    # Stacks gave way first.
    assert report["lost_stacks"] == trace.count("kind = 'alloc' and stack_id is null") > 0
    lines = [line for line in trace.layer("driver")["lines"] if line["bytes"]]
    assert lines and all(line["uncertain_bytes"] == line["bytes"] for line in lines)
    assert "may be freed]" in tracer.out.text()


@ONCE
def test_a_full_disk(loop, tmp_path, out):
    job = Process(loop, 1, 5000, 0, "wait")
    job.hear()
    disk = tmp_path / "disk"
    disk.mkdir()
    script = f'mount -t tmpfs -o size=200k none {disk} && "$@"; status=$?; cp -r {disk}/trace {out}; exit $status'
    tracer = Tracer(disk / "trace", "--pid", job.pid, wrapper=["unshare", "--mount", "sh", "-c", script, "sh"])
    job.ask()
    time.sleep(3)
    while tracer.popen.poll() is None:
        job.ask()
    tracer.wait(1)
    assert re.search(r"^error: cannot write to .*No space left on device.*free some space", tracer.err.text(), re.M)
    job.ask()
    assert Trace(out).report()["events"] == Trace(out).count("true") > 0
    assert not list(out.rglob(".*"))


@ONCE
def test_control_characters_never_reach_the_terminal(cann, tmp_path, attach):
    evil = "\x1b]0;owned\x07\x1b[2J\r\n\x9b\u202e"
    libraries = shutil.copytree(cann, tmp_path / evil.replace(";", "") / "cann")
    job = Process(python("3.11"), WORKLOADS / "repl.py", "load", evil, env=environment(libraries))
    job.hear()
    tracer = attach(job, "--verbose")
    allocate = "function('aclrtMalloc')(words(0, 0), ctypes.c_size_t(5), 0)"
    job.ask(f"[call('aclrtSetDevice', 0), eval(compile({allocate!r}, {evil!r}, 'eval').replace(co_name={evil!r}))]")
    trace = tracer.stop()
    assert trace.python_frames("true")[0] == [evil, evil, 1]
    assert trace.layer("driver")["lines"][0]["function"] == evil
    outputs = [must(BINARY, "report", trace.path, "--format", form) for form in ("text", "json")]
    for text in [tracer.out.text(), tracer.err.text(), must(BINARY, "doctor", "--pid", job.pid), *outputs]:
        assert "owned" in text and not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", text)


def scramble(path, sections, seed):
    data, chance = bytearray(path.read_bytes()), random.Random(seed)
    for section in sections:
        offset, size = re.search(rf"{section} +\w+ +\w+ (\w+) (\w+)", must("readelf", "-SW", path)).groups()
        for _ in range(int(size, 16) // 8):
            data[int(offset, 16) + chance.randrange(int(size, 16))] = chance.randrange(256)
    path.write_bytes(data)


@ONCE
def test_corrupt_programs_cost_no_event(cann, tmp_path, out):
    original = compile_job("loop.c", tmp_path / "original", cann)
    jobs = [Path(shutil.copy(original, tmp_path / f"job{seed}")) for seed in range(22)]
    for seed, job in enumerate(jobs[2:]):
        unwinding, naming = [".eh_frame", ".eh_frame_hdr"], [".debug_info", ".debug_line", ".symtab", ".strtab"]
        scramble(job, unwinding if seed % 2 else naming, seed)
    jobs[0].write_bytes(original.read_bytes()[:-300])
    must("objcopy", "-R", ".eh_frame_hdr", "-R", ".eh_frame", jobs[1])
    tracer = Tracer(out, "--", "sh", "-c", "; ".join(f"{job} 0 0 1" for job in jobs))
    trace = tracer.finish()
    assert trace.sizes("stack_id is not null") == [77] * len(jobs)
    for job in jobs[:2]:
        frames = trace.frames(
            f"process_id = (select process_id from processes where command like '{job} %' or command = '{job.name}')"
        )
        assert (frames[0]["function"], frames[0]["cut"]) == ("aclrtMalloc", "native")
    assert "panicked" not in tracer.err.text()


@ONCE
def test_a_truncated_library_is_named_and_the_others_serve(cann, tmp_path, repl, attach):
    libraries = shutil.copytree(cann, tmp_path / "cann")
    damaged = libraries / "libascendcl.so"
    damaged.write_bytes(damaged.read_bytes()[:-500])
    job = repl(libraries)
    tracer = attach(job)
    job.ask("malloc(1000)")
    assert tracer.stop().rows("select api, size from events") == [("rtMalloc", 1056)]
    assert f"{damaged} is not traced: it is cut short or corrupt" in tracer.err.text()


def test_corrupt_python_objects_give_a_marked_frame(cann, tmp_path, attach):
    script = tmp_path / "vandal.py"
    script.write_text(
        "import ctypes, job\n"
        "job.load()\n"
        "def victim(size):\n"
        "    job.malloc(size)\n"
        "def damaged(size, address, value):\n"
        "    word = ctypes.c_uint64.from_address(address)\n"
        "    saved, word.value = word.value, value\n"
        "    victim(size)\n"
        "    word.value = saved\n"
        "job.pause()\n"
        "code = victim.__code__\n"
        "fields = {ctypes.c_uint64.from_address(id(code) + at).value: id(code) + at for at in range(160, 0, -8)}\n"
        "damaged(1, fields[id(code.co_name)], 8)\n"
        "damaged(2, fields[id(code.co_linetable)], 8)\n"
        "damaged(3, id(code.co_linetable) + 16, 1 << 62)\n"
        "damaged(4, id(code.co_filename) + 16, 1 << 62)\n"
        "victim(5)\n"
        "job.pause()\n"
    )
    job = Process(python("3.11"), script, env=environment(cann))
    job.hear()
    tracer = attach(job)
    job.ask()
    trace = tracer.stop()
    frames = {size: trace.python_frames(f"requested = {size}")[3:] for size in range(1, 6)}
    assert frames[1][0] == [None, str(script), 4]
    assert frames[2][0] == ["victim", str(script), None]
    assert [frames[size][1][0] for size in range(1, 5)] == ["damaged"] * 4
    assert frames[5][0] == ["victim", str(script), 4]


@ONCE
def test_damaged_traces_give_an_error_or_say_what_is_missing(loop, tmp_path, out):
    Tracer(out, "--", loop, 2, 200, 3).finish()
    chance = random.Random(7)
    files = sorted(path for path in out.rglob("*.parquet") if not path.name.endswith("00000000.parquet"))
    refused = 0
    for _ in range(300):
        path = chance.choice(files)
        whole = path.read_bytes()
        data = bytearray(whole[: chance.randrange(len(whole))] if chance.random() < 0.1 else whole)
        for _ in range(chance.randrange(1, 4) if data else 0):
            data[chance.randrange(len(data))] = chance.randrange(256)
        path.write_bytes(data)
        result = run("prlimit", f"--as={4 << 30}", BINARY, "report", out)
        path.write_bytes(whole)
        assert result.returncode in (0, 1), result.stderr
        if result.returncode:
            refused += 1
            assert result.stderr.count("\n") == 1 and path.name in result.stderr, result.stderr
    assert refused > 50


@ONCE
def test_a_missing_last_file_counts_as_lost(loop, out):
    written = Tracer(out, "--", loop, 1, 5, 1).finish().count("true")
    max((out / "events").iterdir()).unlink()
    assert Trace(out).report()["lost_events"] == written - Trace(out).count("true") > 0


def test_an_argument_that_cannot_be_read_is_a_counted_loss(tmp_path, repl, attach):
    job = repl()
    tracer = attach(job)
    job.ask("call('aclrtSetDevice', 0)")
    handle = job.ask(f"take('rtsMemMallocPhysical', {2 << 20}, 0, 0)")
    # A file's page that has not been touched is there for the job, and not for a probe.
    (tmp_path / "page").write_bytes(handle.to_bytes(8, "little"))
    job.ask(f"[page := __import__('mmap').mmap(os.open('{tmp_path}/page', os.O_RDWR), 8)] and None")
    assert job.ask("call('rtsMemFreePhysical', ctypes.addressof(ctypes.c_char.from_buffer(page)))") == 0
    job.ask("malloc(1)")
    trace = tracer.stop()
    assert trace.sizes() == [2 << 20, 1]
    assert trace.report()["lost_events"] == 1


@ONCE
def test_a_tracer_that_missed_the_news_of_a_child_catches_up(loop, out):
    # Each mapping is an item of news, and these are more than the buffers hold.
    flood = "import mmap; [mmap.mmap(-1, 1, prot=5).close() for _ in range(60000)]"
    script = f"echo @null; read _; {python('3.11')} -c '{flood}'; {loop} 0 0 1 wait; true"
    tracer = Tracer(out, "--", "taskset", "-c", "0", "sh", "-c", script)
    tracer.hear()
    tracer.popen.send_signal(signal.SIGSTOP)
    tracer.ask()
    tracer.ask()
    tracer.popen.send_signal(signal.SIGCONT)
    wait_until(lambda: Trace(out).sizes())
    tracer.ask()
    trace = tracer.finish()
    assert [trace.frames(f"seq = {seq}")[1]["function"] for seq in (0, 1)] == ["main", "main"]
    assert "fell behind" in tracer.out.text()
