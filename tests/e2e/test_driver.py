"""The driver layer: one event for each call that the application makes."""

import json

import pytest
from harness import BINARY, WORKLOADS, Process, Tracer, build_standin, environment, must, python

COLUMNS = "kind, api, address, size, requested, module, space, device"
MIB = 1 << 20


@pytest.mark.parametrize(
    "build",
    [[], pytest.param(["--layout", "split"], marks=pytest.mark.once), ["--cflags=-fcf-protection=full"]],
    ids=["classic", "split", "endbr64"],
)
def test_every_entry_point_gives_one_event(build, tmp_path, attach):
    cann = build_standin(tmp_path / "cann", *build)
    job = Process(python("3.11"), WORKLOADS / "every_call.py", env=environment(cann))
    job.hear()
    tracer = attach(job)
    expected = job.ask()
    trace = tracer.stop()
    assert len(expected) == 76
    assert [list(row) for row in trace.rows(f"select {COLUMNS} from events order by seq")] == expected
    assert (
        trace.count("kind = 'alloc' and stack_id is null") == trace.count("kind = 'free' and stack_id is not null") == 0
    )
    lives = (
        "select distinct string_agg(kind, ' ' order by seq) from events where block_id is not null group by block_id"
    )
    assert sorted(trace.column(lives)) == ["alloc free", "alloc map unmap free"]
    assert trace.layer("driver")["live_bytes"] == 0
    assert trace.layer("driver")["peak_bytes"] == 2 * MIB


@pytest.mark.once
@pytest.mark.parametrize(
    ("hidden", "api", "free", "size"),
    [
        ("driver", "aclrtMalloc", "aclrtFree", 1056),
        ("runtime", "aclrtMalloc", "aclrtFree", 1056),
        ("runtime,driver", "aclrtMalloc", "aclrtFree", 1000),
        ("acl", "rtMalloc", "rtFree", 1024),
        ("acl,driver", "rtMalloc", "rtFree", 1000),
    ],
)
def test_any_layers_will_do(hidden, api, free, size, tmp_path, repl, attach):
    job = repl(build_standin(tmp_path / "cann", "--hide", hidden), ASCEND_RT_VISIBLE_DEVICES="4,6")
    tracer = attach(job)
    job.ask(f"call('{api[:-6]}SetDevice', 1)")
    address = job.ask(f"take('{api}', 1000, 0, 33)")
    job.ask(f"call('{free}', {address})")
    assert tracer.stop().rows(f"select {COLUMNS} from events order by seq") == [
        ("alloc", api, address, size, 1000, "APP", "device", 6),
        ("free", free, address, size, None, "APP", "device", 6),
    ]


def test_failures_retries_and_side_effects(repl, attach):
    job = repl(STANDIN_NO_HUGE_PAGES=1, STANDIN_LAZY_BUFFER=1, STANDIN_CAPACITY=64 * MIB)
    tracer = attach(job)
    address = job.ask(f"malloc({4 * MIB})")
    assert job.ask(f"call('aclrtMalloc', words(0, 0), {100 * MIB}, 0)") == 207001
    assert job.ask("call('aclrtMalloc', words(0, 0), 0, 0)") == 100000
    assert job.ask(f"call('aclrtFreeHost', {address})") == 107000
    trace = tracer.stop()
    assert trace.rows("select kind, api, size, requested, module, status from events order by seq") == [
        ("alloc", "halMemAlloc", 4096, 4096, "RUNTIME", None),
        ("alloc", "aclrtMalloc", 4 * MIB + 32, 4 * MIB, "APP", None),
        ("alloc_failed", "aclrtMalloc", 100 * MIB + 32, 100 * MIB, "APP", 207001),
        ("alloc_failed", "aclrtMalloc", 0, 0, "APP", 100000),
        ("call_failed", "aclrtFreeHost", None, None, None, 107000),
    ]
    assert trace.python_frames("status = 207001")[0][0] == "call"
    assert trace.layer("driver")["live_bytes"] == 4 * MIB + 32 + 4096


@pytest.mark.once
def test_a_handle_is_live_until_its_last_reference_goes(repl, attach):
    job = repl()
    tracer = attach(job)
    job.ask("call('aclrtSetDevice', 0)")
    address = job.ask(f"take('aclrtReserveMemAddress', {2 * MIB}, 0, 0, 0)")
    handle = job.ask(f"take('aclrtMallocPhysical', {2 * MIB}, words(0, 0, 4, 0, 1, 0, 0, 0), 0)")
    job.ask(f"call('aclrtMapMem', {address}, {2 * MIB}, 0, {handle}, 0)")
    job.ask("[token := ctypes.c_uint64(), other := ctypes.c_uint64()] and None")
    for step in [
        f"call('aclrtMemRetainAllocationHandle', {address}, ctypes.byref(other))",
        "call('aclrtFreePhysical', other)",
        f"call('aclrtMemExportToShareableHandle', {handle}, 0, 0, ctypes.byref(token))",
        "call('aclrtMemImportFromShareableHandle', token, 0, ctypes.byref(other))",
        "call('aclrtFreePhysical', other)",
        "call('aclrtMemImportFromShareableHandleV2', ctypes.byref(token), 0, 0, ctypes.byref(other))",
        "call('aclrtFreePhysical', other)",
    ]:
        assert job.ask(step) == 0
    trace = tracer.stop()
    assert trace.column("select kind from events order by seq") == ["reserve", "alloc", "map", *["ref", "unref"] * 3]
    assert trace.layer("driver")["live_bytes"] == 2 * MIB


@pytest.mark.once
def test_a_free_from_before_the_attach_has_no_size(repl, attach):
    job = repl()
    address = job.ask("malloc(500)")
    tracer = attach(job)
    job.ask(f"free({address})")
    trace = tracer.stop()
    assert trace.rows("select kind, address, size, block_id from events") == [("free", address, None, None)]
    assert trace.report()["processes"][0]["unmatched_frees"] == 1


def test_threads_that_reuse_addresses_stay_in_order(loop, attach):
    job = Process(loop, 8, 1000, 3, "wait")
    job.hear()
    tracer = attach(job)
    job.ask()
    trace = tracer.stop()
    assert (trace.count("kind = 'alloc'"), trace.count("kind = 'free'")) == (8003, 8000)
    assert trace.one("select max(n) from (select count(distinct tid) n from events group by address)") > 1
    repeats = "from events qualify kind = lag(kind) over (partition by address order by seq)"
    backwards = "from events qualify ts_ns < lag(ts_ns) over (partition by tid order by seq)"
    mismatched = "select block_id from events group by 1 having count(distinct tid) > 1"
    assert trace.rows(repeats) == trace.rows(backwards) == trace.rows(mismatched) == []
    assert trace.column("select seq from events order by seq") == list(range(16003))


@pytest.mark.once
def test_the_api_linked_into_the_program(tmp_path, out):
    standin = WORKLOADS.parent / "standin"
    sources = [standin / name for name in ("acl.c", "runtime.c", "driver.c")]
    must("gcc", "-O2", "-g", f"-I{standin}", WORKLOADS / "loop.c", *sources, "-pthread", "-o", tmp_path / "job")
    trace = Tracer(out, "--", tmp_path / "job", 1, 5, 2).finish()
    assert trace.sizes() == [77, 77, *[1000] * 5]
    assert trace.layer("driver")["lines"][0]["function"] == "main"


@pytest.mark.once
def test_device_numbers_are_the_hosts(tmp_path, repl, attach):
    job = repl(wrapper=["unshare", "--mount"])
    (tmp_path / "uda").mkdir()
    entry = "ns_id {} identify 0 root_tgid {} dev_num 2 namespace 00000000, udev list:\nlogic_devid udevid\n{}\n\n"
    table = entry.format(0, 1, "       0        0\n       1        1\n")
    table += entry.format(1, job.pid, "       0       12\n       1       13\n")
    (tmp_path / "uda" / "namespace_node").write_text(table)
    tracer = attach(job, "--driver-proc", tmp_path)
    job.ask("os.environ.update(ASCEND_RT_VISIBLE_DEVICES='1')")
    job.ask("malloc(64)")
    # This one never reaches the driver, so it names its device by the list that was set after the job started.
    job.ask("take('aclrtMemPoolMallocAsync', 64, 1, 0)")
    assert tracer.stop().column("select device from events") == [13, 13]
    report = json.loads(must(BINARY, "report", tracer.output, "--format", "json"))
    assert [device["device"] for device in report["processes"][0]["devices"]] == [13]
