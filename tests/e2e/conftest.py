import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from harness import (
    BINARY,
    WORKLOADS,
    Process,
    Tracer,
    build_standin,
    build_torch_standin,
    compile_job,
    environment,
    must,
    python,
)


def pytest_configure():
    assert os.geteuid() == 0, "these tests load BPF programs: run them with `cargo xtask e2e`"
    # `nohup` and `&` ignore these, and every job would inherit that.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def end_processes():
    yield
    Process.end_all()


@pytest.fixture(scope="session")
def shared():
    """A directory that every user can read, unlike pytest's own."""
    directory = Path(tempfile.mkdtemp(prefix="memscope-e2e-"))
    directory.chmod(0o755)
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="session")
def cann(shared):
    return build_standin(shared / "cann")


@pytest.fixture(scope="session")
def torch_cann(shared):
    def for_version(version="2.10"):
        directory = shared / f"cann-torch-{version}"
        return directory if directory.exists() else build_torch_standin(directory, version)

    return for_version


@pytest.fixture(scope="session")
def loop(shared, cann):
    return compile_job("loop.c", shared / "loop", cann)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "trace"


@pytest.fixture
def repl(cann):
    """Starts a Python job that runs each line that it is given."""

    def start(libraries=cann, version="3.11", wrapper=(), load=True, **variables):
        script = [WORKLOADS / "repl.py", *(["load"] if load else [])]
        job = Process(*wrapper, python(version), *script, env=environment(libraries, **variables))
        job.inner_pid = job.hear()
        return job

    return start


@pytest.fixture
def attach(out):
    return lambda job, *arguments, **options: Tracer(out, "--pid", job.pid, *arguments, **options)


@pytest.fixture(scope="session")
def confine(shared):
    must("gcc", WORKLOADS / "confine.c", "-o", shared / "confine")
    return shared / "confine"


@pytest.fixture(scope="session")
def public_binary(shared):
    """A copy that any user can run, wherever the checkout is."""
    return Path(shutil.copy(BINARY, shared))
