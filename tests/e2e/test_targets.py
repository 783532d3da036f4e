"""Children, late libraries, containers and bystanders."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from harness import (
    BINARY,
    IS_LEGACY,
    WORKLOADS,
    Process,
    Trace,
    Tracer,
    build_standin,
    environment,
    must,
    python,
    run,
    wait_until,
)

ONCE = pytest.mark.once
FAMILY = [python("3.11"), WORKLOADS / "family.py"]


def check_family(trace, said):
    assert len(said) == 6
    assert [
        list(row) for row in trace.rows("select pid, requested from events where kind = 'alloc' order by seq")
    ] == said
    # Each has a ledger of its own: the child's free is not the parent's, and `exec` starts afresh.
    live = [process["devices"][0]["layers"][0]["parts"][0]["blocks"] for process in trace.report()["processes"]]
    assert live == [1] * 6
    assert trace.rows("select size, block_id from events where kind = 'free'") == [(None, None)]
    for _, size in said:
        assert "allocate" in [frame[0] for frame in trace.python_frames(f"requested = {size}")]
    assert trace.one("select count(*) from processes where command like '%family.py 500'") == 1


def test_a_commands_children_are_followed_without_a_gap(cann, out):
    tracer = Tracer(out, "--", *FAMILY, env=environment(cann))
    tracer.hear()
    trace = tracer.finish()
    check_family(trace, tracer.said()[1:])
    assert trace.notices("blind_interval") == []


def test_a_running_jobs_children_are_followed_and_the_gap_is_recorded(cann, attach):
    job = Process(*FAMILY, env=environment(cann, SETTLE=2 if IS_LEGACY else 0.5))
    job.hear()
    tracer = attach(job)
    job.wait()
    trace = tracer.finish()
    check_family(trace, job.said()[1:])
    blind = trace.notices("blind_interval")
    assert job.said()[2][0] in [notice["pid"] for notice in blind]
    assert all(notice["end_ts_ns"] > notice["ts_ns"] for notice in blind)
    assert "was not seen for" in tracer.out.text()
    assert len(trace.notices("probe_scope")) == IS_LEGACY


@ONCE
def test_no_follow(cann, out):
    tracer = Tracer(out, "--no-follow", "--", *FAMILY, env=environment(cann))
    assert tracer.finish().sizes() == [100]


@pytest.mark.parametrize("follow", [True, pytest.param(False, marks=ONCE)])
def test_a_launchers_existing_children(follow, loop, attach):
    launcher = Process("bash", "-c", f"exec 3<&0; for i in 1 2 3; do sh -c '{loop} 0 0 1 wait; true' <&3 & done; wait")
    [launcher.hear() for _ in range(3)]
    tracer = attach(launcher, *([] if follow else ["--no-follow"]))
    [launcher.ask() for _ in range(6)]
    trace = tracer.stop(expected=0 if follow else 1)
    assert len(trace.sizes()) == (6 if follow else 0)
    assert ("may do the work, so leave out --no-follow" in tracer.err.text()) != follow


def test_several_pids_two_tracers_and_a_bystander(repl, tmp_path):
    first, second, bystander = repl(), repl(), repl()
    both = Tracer(tmp_path / "both", "--pid", f"{first.pid},{second.pid}")
    wide = Tracer(tmp_path / "wide", "--pid", first.pid, "--probe-scope", "library")
    for size, job in enumerate([first, second, bystander], 1):
        job.ask(f"free(malloc({size}))")
    query = "select pid, kind, requested from events order by seq"
    assert wide.stop(signal.SIGTERM).rows(query) == [(first.pid, "alloc", 1), (first.pid, "free", None)]
    first.ask("malloc(4)")
    assert both.stop().rows(query) == [
        (first.pid, "alloc", 1),
        (first.pid, "free", None),
        (second.pid, "alloc", 2),
        (second.pid, "free", None),
        (first.pid, "alloc", 4),
    ]


@ONCE
def test_a_threads_id_means_its_process(repl, out):
    job = repl()
    job.ask("__import__('_thread').start_new_thread(__import__('signal').pause, ())")
    (tid,) = {int(path.name) for path in Path(f"/proc/{job.pid}/task").iterdir()} - {job.pid}
    tracer = Tracer(out, "--pid", tid)
    job.ask("malloc(1)")
    assert tracer.stop().column("select pid from events") == [job.pid]


def test_a_reused_pid_is_a_new_process_inside_a_pid_namespace(loop, tmp_path, out):
    # The tracer is inside the namespace too, and `ns_last_pid` chooses the next pid there.
    reuse = "echo 499 > /proc/sys/kernel/ns_last_pid"
    (tmp_path / "inner.sh").write_text(
        f"{reuse}; {loop} 1 0 1\n{reuse}; {loop} 1 0 2\n"
        f"echo > {tmp_path}/ready; read _ < {tmp_path}/done; {reuse}; {loop} 0 0 3; true\n"
    )
    os.mkfifo(tmp_path / "ready")
    os.mkfifo(tmp_path / "done")
    stranger = f"read _ < {tmp_path}/ready; {reuse}; {loop} 0 0 50; echo > {tmp_path}/done"
    script = f"{BINARY} -o {out} -- sh {tmp_path}/inner.sh & {stranger}; wait $!"
    must("unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script, env=environment())
    query = "select pid, tid, count(*), count(stack_id) from events where kind = 'alloc' group by 1, 2, process_id"
    assert sorted(Trace(out).rows(query)) == [(500, 500, n, n) for n in (1, 2, 3)]


@ONCE
def test_a_tracer_in_a_pid_namespace_numbers_a_deeper_target_its_own_way(loop, tmp_path, out):
    script = (
        f"mkfifo {tmp_path}/in; unshare --pid --fork {loop} 1 1 1 wait < {tmp_path}/in &\n"
        f"exec 3> {tmp_path}/in; read _; pid=$(tr -d ' ' < /proc/$!/task/$!/children); echo @$pid\n"
        f"{BINARY} -o {out} --pid $pid 3>&- & read _; echo >&3; read _; exec 3>&-; wait"
    )
    job = Process("unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script)
    job.hear()
    pid = job.ask()
    assert job.err.next_with("tracing ")
    job.ask()
    job.wait()
    main, worker = Trace(out).rows("select pid, tid from events where kind = 'alloc' order by seq")
    assert main == (pid, pid) and worker[0] == pid < worker[1] < 100


@ONCE
def test_a_foreign_proc_is_refused(out):
    result = run("unshare", "--pid", "--fork", BINARY, "-o", out, "--", "true")
    assert result.returncode == 1 and "--mount-proc" in result.stderr


@pytest.fixture
def cgroup(tmp_path):
    """A cgroup named as Docker names them, in a hierarchy of the test's own that controls nothing."""
    root, name = tmp_path / "cgroup", "3f9a" * 16
    root.mkdir()
    mount = f"mount -t cgroup2 none {root}"
    must("unshare", "--mount", "sh", "-c", f"{mount} && mkdir -p {root}/docker-{name}.scope")
    yield name, f"{mount} && echo 0 > {root}/docker-{name}.scope/cgroup.procs"
    Process.end_all()
    wait_until(
        lambda: run("unshare", "--mount", "sh", "-c", f"{mount} && rmdir {root}/docker-{name}.scope").returncode == 0
    )


def test_a_container_on_overlayfs_under_seccomp(cann, confine, cgroup, tmp_path, repl, out):
    container_id, join = cgroup
    for name in ("layers", "root"):
        (tmp_path / name).mkdir()
    root, layers = tmp_path / "root", tmp_path / "layers"
    setup = (
        f"{join} && mount -t tmpfs none {layers} && cd {layers} && mkdir -p lower/opt/cann upper work && "
        f"cp {cann}/*.so lower/opt/cann && "
        f"mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none {root} && "
        f"for d in /usr /bin /lib /lib64 /dev {python('3.11').parents[1]} {WORKLOADS}; do "
        f"[ ! -e $d ] || (mkdir -p {root}$d && mount --rbind $d {root}$d); done && "
        f'exec {confine} chroot {root} "$@"'
    )
    job = repl("/opt/cann", wrapper=["unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", setup, "sh"])
    pid = int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text())
    assert job.inner_pid == 1 and "Seccomp:\t2" in Path(f"/proc/{pid}/status").read_text()
    tracer = Tracer(out, "--pid", pid)
    job.ask("free(malloc(8))")
    job.wait()
    trace = tracer.finish()
    assert trace.rows("select pid, kind from events order by seq") == [(pid, "alloc"), (pid, "free"), (pid, "exit")]
    assert trace.rows("select container_id, command like '%repl.py load' from processes") == [(container_id, True)]
    assert trace.frames("true")[0]["object"] == "/opt/cann/libascendcl.so"
    assert trace.python_frames("true")[2][0] == "malloc"


@pytest.mark.parametrize("is_named", [False, pytest.param(True, marks=ONCE)])
def test_a_library_loaded_later_from_an_unforeseen_place(is_named, cann, tmp_path, repl, attach):
    job = repl(None, load=False)
    tracer = attach(job, *(["--library", cann] if is_named else []))
    if is_named:
        job.ask(f"[load('{cann}'), malloc(1)]")
    else:
        job.ask(f"load('{cann}')")
        wait_until(lambda: len(Trace(tracer.output).notices("blind_interval")) == 3)
        job.ask("malloc(1)")
    source = "int aclrtMalloc(void **, long, int);\nint my_kernel(void) { void *p; return aclrtMalloc(&p, 2, 0) + 1; }"
    must("gcc", "-g", "-shared", "-fPIC", "-xc", "-", f"-L{cann}", "-lascendcl", "-o", tmp_path / "op.so", input=source)
    job.ask(f"ctypes.CDLL('{tmp_path}/op.so').my_kernel()")
    trace = tracer.stop()
    assert trace.sizes() == [1, 2]
    assert len(trace.notices("blind_interval")) == (0 if is_named else 3)
    caller = trace.frames("requested = 2")[1]
    assert (caller["function"], caller["line"]) == ("my_kernel", 2)


@ONCE
def test_deleted_and_replaced_files(cann, tmp_path, attach):
    libraries, interpreter = shutil.copytree(cann, tmp_path / "cann"), tmp_path / "python"
    shutil.copy(python("3.12"), interpreter)
    job = Process(
        interpreter, WORKLOADS / "repl.py", "load", env=environment(libraries, PYTHONHOME=python("3.12").parents[1])
    )
    job.hear()
    shutil.rmtree(libraries)
    build_standin(libraries, "--cflags=-O0")
    (libraries / "libruntime.so").unlink()
    interpreter.unlink()
    shutil.copy(python("3.9"), interpreter)
    tracer = attach(job)
    job.ask("malloc(1000)")
    trace = tracer.stop()
    assert trace.rows("select api, size from events") == [("aclrtMalloc", 1056)]
    assert trace.python_frames("true")[2][0] == "malloc"
    assert trace.frames("true")[0]["cut"] is None


@ONCE
def test_a_link_stub_is_named(cann, tmp_path, repl, attach):
    stubs = shutil.copytree(cann, tmp_path / "devlib" / "linux" / "x86_64")
    job = repl(stubs)
    tracer = attach(job)
    job.ask("malloc(1)")
    trace = tracer.stop(expected=1)
    assert trace.sizes() == []
    assert f"{stubs}/libascendcl.so is a link stub" in tracer.err.text()
    assert "link stub" in run(BINARY, "doctor", "--pid", job.pid).stdout


def test_exec_from_a_thread_that_is_not_the_first(loop, repl, attach):
    job = repl()
    tracer = attach(job)
    job.ask("malloc(1)")
    start = f"__import__('_thread').start_new_thread(os.execv, ('{loop}', ['loop', '0', '0', '1', 'wait']))"
    job.ask(f"[{start}, __import__('signal').pause()]")
    wait_until(lambda: job.ask() or 77 in Trace(tracer.output).sizes())
    assert tracer.stop().rows("select distinct pid, requested from events where kind = 'alloc' order by 2") == [
        (job.pid, 1),
        (job.pid, 77),
    ]


@ONCE
def test_a_child_forked_while_the_tracer_was_behind_gets_python_frames(cann, out):
    script = "import job, os\njob.load()\nif os.fork():\n    os.wait()\nelse:\n    job.pause()\n    job.malloc(3)"
    # The variable hides which Python it is until it is mapped.
    shell = 'echo @null; read _; exec "$HIDDEN" -c "$SCRIPT"'
    tracer = Tracer(out, "--", "sh", "-c", shell, env=environment(cann, HIDDEN=python("3.8"), SCRIPT=script))
    tracer.hear()
    tracer.popen.send_signal(signal.SIGSTOP)
    tracer.ask()
    tracer.popen.send_signal(signal.SIGCONT)
    time.sleep(2)
    assert tracer.finish().python_frames("true")[2][0] == "malloc"


@ONCE
def test_copies_with_one_inode_number_on_two_file_systems(cann, loop, tmp_path, out):
    setup = "".join(f"mkdir {n} && mount -t tmpfs none {n} && cp -p {cann}/*.so {n} && " for n in "ab")
    jobs = f"LD_LIBRARY_PATH=a {loop} 0 0 1; LD_LIBRARY_PATH=b {loop} 0 0 2"
    wrapper = ["unshare", "--mount", "sh", "-c", setup + 'exec "$@"', "sh"]
    tracer = Tracer(out, "--library", "a", "--library", "b", "--", "sh", "-c", jobs, wrapper=wrapper, cwd=tmp_path)
    assert tracer.finish().sizes() == [77] * 3


@ONCE
def test_a_cpp_shim_that_throws_is_not_probed(cann, tmp_path, out):
    shim = """
        extern "C" int rtMalloc(void **, long, int, short);
        extern "C" int aclrtMalloc(void **out, long size, int) { if (rtMalloc(out, size, 0, 33)) throw 1; return 0; }
    """
    program = """
        extern "C" int aclrtMalloc(void **, long, int), rtSetDevice(int);
        int main() {
            void *block;
            rtSetDevice(0);
            try { return aclrtMalloc(&block, 1L << 40, 0) + 1; } catch (int) { return 0; }
        }
    """
    link = [f"-L{cann}", "-lruntime", f"-Wl,-rpath,{cann}"]
    must("g++", "-shared", "-fPIC", "-xc++", "-", *link, "-o", tmp_path / "shim.so", input=shim)
    must("g++", "-xc++", "-", "-xnone", tmp_path / "shim.so", *link, "-o", tmp_path / "job", input=program)
    tracer = Tracer(out, "--library", tmp_path / "shim.so", "--", tmp_path / "job")
    assert tracer.finish().rows("select api from events where kind = 'alloc_failed'") == [("rtMalloc",)]
    assert "may throw" in tracer.err.text()
