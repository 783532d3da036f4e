"""`memscope-trace -- COMMAND`."""

import json
import os
import pty
import pwd
import signal
import sys
from pathlib import Path

import pytest
from harness import BINARY, WORKLOADS, Process, Trace, Tracer, environment, line_of, must, python, run

ONCE = pytest.mark.once


def test_records_from_the_first_allocation_of_every_short_process(loop, out):
    trace = Tracer(out, "--", "bash", "-c", f"for i in $(seq 30); do {loop} 2 3 1 & done; wait").finish()
    counts = trace.rows("select count(*), count(stack_id) from events where kind = 'alloc' group by process_id")
    assert counts == [(7, 7)] * 30
    assert trace.notices("blind_interval") == []
    lines = {process["devices"][0]["layers"][0]["lines"][0]["line"] for process in trace.report()["processes"]}
    assert lines == {line_of("loop.c", "/* kept */")}


@ONCE
def test_through_pytest(cann, tmp_path, out):
    test = tmp_path / "test_it.py"
    test.write_text("import job\ndef test_leaks():\n    job.load()\n    job.malloc(123)\n")
    command = [Path(sys.executable).with_name("pytest"), "-p", "no:cacheprovider", test]
    trace = Tracer(out, "--", *command, env=environment(cann), cwd=tmp_path).finish()
    assert ["test_leaks", str(test), 4] in trace.python_frames("requested = 123")


@ONCE
@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 42", 42), ("kill -SEGV $$", 128 + 11)])
def test_passes_on_the_exit_status_and_explains_an_empty_trace(script, status, out):
    tracer = Tracer(out, "--", "sh", "-c", f"ulimit -c 0; {script}")
    tracer.finish(status)
    assert "loaded no CANN library" in tracer.out.text()


@ONCE
def test_a_command_that_cannot_run(tmp_path, out):
    missing = run(BINARY, "-o", out, "--", "no-such-command")
    assert (missing.returncode, missing.stderr.count("\n"), out.exists()) == (127, 1, False)
    (tmp_path / "text").write_text("not executable")
    refused = run(BINARY, "-o", out, "--", tmp_path / "text")
    assert refused.returncode == 126
    assert "Permission denied" in refused.stderr


@ONCE
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_passes_on_signals_and_records_what_follows(number, cann, out):
    script = (
        "import job, signal, sys, time; job.load()\n"
        f"signal.signal({int(number)}, lambda *_: (time.sleep(0.3), job.malloc(9), sys.exit(7)))\n"
        "job.pause()"
    )
    tracer = Tracer(out, "--", python("3.11"), "-c", script, env=environment(cann))
    tracer.hear()
    tracer.popen.send_signal(number)
    assert tracer.popen.wait(60) == 7
    assert Trace(out).sizes() == [9]


@ONCE
def test_the_command_has_the_terminal_and_gets_ctrl_c_once(out):
    script = (
        "import os, signal, time; hits = []\n"
        "signal.signal(signal.SIGINT, lambda *_: hits.append(1))\n"
        "print('typed', input('name? '), os.isatty(1), os.tcgetpgrp(0) == os.getpgrp(), flush=True)\n"
        "while not hits: time.sleep(0.01)\n"
        "time.sleep(0.5); raise SystemExit(10 + len(hits))"
    )
    pid, terminal = pty.fork()
    if pid == 0:
        os.execve(BINARY, [BINARY, "-o", out, "--", python("3.11"), "-c", script], environment())
    seen = b""
    for awaited, typed in [(b"name? ", b"li\n"), (b"typed li True True", b"\x03"), (b"events in", b"")]:
        while awaited not in seen:
            seen += os.read(terminal, 4096)
        os.write(terminal, typed)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 11


@ONCE
def test_the_command_finds_its_world_unchanged(out):
    probe = "ulimit -Sn; ulimit -Sl; nice; grep -E '^Sig(Ign|Blk)' /proc/self/status; ls /proc/self/fd; env | sort"
    shell = ["sh", "-c", 'trap "" HUP; ulimit -Sn 999; exec "$@"', "sh"]
    plain = must(*shell, "sh", "-c", probe, env=environment())
    assert must(*shell, BINARY, "-o", out, "--", "sh", "-c", probe, env=environment()).startswith(plain)


@ONCE
def test_the_command_outlives_the_recording(cann, out):
    tracer = Tracer(out, "--duration", "1s", "--", python("3.11"), WORKLOADS / "repl.py", "load", env=environment(cann))
    tracer.hear()
    assert tracer.out.next_with("0 events")
    tracer.go("sys.exit(malloc(1) and 5)")
    assert tracer.finish(5).sizes() == []


@ONCE
def test_through_real_sudo_the_command_and_the_trace_are_the_callers(shared, cann, public_binary, tmp_path):
    user = pwd.getpwnam("nobody")
    home = shared / "home"
    home.mkdir()
    os.chown(home, user.pw_uid, user.pw_gid)
    (tmp_path / "sudoers").write_text(
        'Defaults env_reset, !fqdn, secure_path="/usr/bin:/bin"\nALL ALL=(ALL) NOPASSWD: ALL\n'
    )
    (tmp_path / "sudoers").chmod(0o440)
    script = (
        "import ctypes as c, json, os; acl = c.CDLL('libascendcl.so'); acl.aclrtSetDevice(0)\n"
        "acl.aclrtMalloc(c.byref(c.c_void_p()), c.c_size_t(321), 0)\n"
        "print('@' + json.dumps([os.getresuid(), os.getresgid(), os.getgroups(), "
        "os.environ['MINE'], os.environ['HOME']]))"
    )
    # The rule exists only in this mount namespace.
    with_rule = ["unshare", "--mount", "sh", "-c", f'mount --bind {tmp_path}/sudoers /etc/sudoers && exec "$@"', "sh"]
    as_user = ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--init-groups"]
    env = environment(cann, MINE="kept", HOME=home)
    job = Process(
        *with_rule, *as_user, "sudo", public_binary, "--", "/usr/bin/python3", "-c", script, env=env, cwd=home
    )
    job.wait()
    assert job.said() == [[[user.pw_uid] * 3, [user.pw_gid] * 3, [user.pw_gid], "kept", str(home)]]

    (trace,) = home.glob("memscope-*")
    assert Trace(trace).sizes() == [321]
    for path in [trace, *trace.rglob("*")]:
        status = path.stat()
        assert (status.st_uid, status.st_gid, status.st_mode & 0o077) == (user.pw_uid, user.pw_gid, 0), path
    assert json.loads(must(*as_user, public_binary, "report", trace, "--format", "json"))["events"] == 1


@ONCE
def test_from_a_root_shell_that_sudo_started(tmp_path, out):
    user = pwd.getpwnam("nobody")
    env = environment(SUDO_UID=user.pw_uid, SUDO_GID=user.pw_gid, SUDO_USER="nobody")
    result = run(BINARY, "-o", out, "--", "sh", "-c", 'echo "$(id -u) $HOME $USER"', env=env, cwd="/")
    assert result.stdout.startswith(f"{user.pw_uid} {user.pw_dir} nobody\n")
    assert f"run as uid {user.pw_uid}" in result.stderr
    must(BINARY, "report", out, "-o", tmp_path / "report.txt", env=env)
    status = (tmp_path / "report.txt").stat()
    assert (status.st_uid, status.st_mode & 0o777) == (user.pw_uid, 0o600)


@ONCE
def test_a_signal_that_the_job_sends_its_group_arrives_once(out):
    script = (
        "import os, signal, time; hits = []\n"
        "signal.signal(signal.SIGTERM, lambda *_: hits.append(1))\n"
        "for _ in range(5): os.killpg(0, signal.SIGTERM); time.sleep(0.1)\n"
        "raise SystemExit(len(hits))"
    )
    Tracer(out, "--", python("3.11"), "-c", script).finish(5)
