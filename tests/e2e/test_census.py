"""A late attach to real torch_npu, judged by `memory_snapshot()`, `memory_stats()` and `data_ptr()`."""

import os
import signal

import pytest
from harness import BINARY, WORKLOADS, Process, Trace, Tracer, environment, must, run, torch_python, wait_until

pytestmark = pytest.mark.once

EXPANDABLE = {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"}
VARIANTS = {
    "2.10": ("2.10", [], {}),
    "2.10-expandable-fsdp2": ("2.10", ["sharded"], EXPANDABLE),
    "2.13-fsdp2": ("2.13", ["sharded"], {}),
    "2.13-expandable": ("2.13", [], EXPANDABLE),
}
# The host's numbers for the job's devices.
DEVICES = [4, 6]
EVERY_VARIANT = pytest.mark.parametrize("job", VARIANTS, indirect=True)
ONE_VARIANT = pytest.mark.parametrize("job", list(VARIANTS)[:1], indirect=True)
NO_WALK = ["--walk-limit", "1ms"]
ENDED = "from events where kind in ('free', 'unmap')"
LIVE = f"from events anti join ({ENDED}) using (block_id) where kind in ('existing', 'alloc')"


@pytest.fixture(scope="module")
def jobs(torch_cann):
    """One job of each variant serves all tests, which must leave it idle."""
    running = {}

    def get(variant):
        if variant not in running:
            version, arguments, variables = VARIANTS[variant]
            env = environment(torch_cann(version), ASCEND_RT_VISIBLE_DEVICES="4,6", **variables)
            job = running[variant] = Process(torch_python(version), WORKLOADS / "holdings.py", *arguments, env=env)
            Process.started.remove(job)
            job.hear()
            job.ask("scatter()")
        return running[variant]

    yield get
    Process.started.extend(running.values())
    Process.end_all()


@pytest.fixture
def job(request, jobs):
    return jobs(request.param)


def snapshot(job, out, *arguments):
    must(BINARY, "snapshot", "--pid", job.pid, "--output", out, *arguments)
    return Trace(out)


def codes(trace):
    return set(trace.column("select code from notices"))


def holders(trace):
    """What was last said of each live block."""
    latest = "from events where kind = 'label' qualify seq = max(seq) over (partition by block_id)"
    return dict(trace.rows(f"select address, holder from ({latest}) where block_id in (select block_id {LIVE})"))


def runs(pieces):
    """Joins the pages that touch, as `memory_snapshot()` does."""
    joined = []
    for device, address, size, name in sorted(pieces):
        if joined and name == joined[-1][3] == "expandable" and joined[-1][1] + joined[-1][2] == address:
            joined[-1][2] += size
        else:
            joined.append([device, address, size, name])
    return joined


@EVERY_VARIANT
def test_a_snapshot_of_an_idle_job_has_every_block_segment_name_and_holder(job, out):
    segments, owned, totals = job.ask("segments()"), job.ask("owned(trainer)"), job.ask("totals()")
    trace = snapshot(job, out)

    blocks = [
        (DEVICES[segment["device"]], block["address"], block["size"], block["requested_size"])
        for segment in segments
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    ]
    existing = "from events where kind = 'existing' and api = 'torch_npu' and space = 'device'"
    assert len(blocks) > 200
    assert sorted(trace.rows(f"select device, address, size, requested {existing} and layer = 'pool'")) == sorted(
        blocks
    )
    pool_totals = f"select distinct pool_allocated, pool_reserved {existing} and layer = 'pool' and device = 4"
    assert trace.rows(pool_totals) == [tuple(totals)]

    def name(segment):
        return "expandable" if segment["is_expandable"] else "private" if any(segment["segment_pool_id"]) else None

    pieces = trace.rows(f"select device, address, size, name {existing} and layer = 'driver' and module = 'APP'")
    assert runs(pieces) == sorted([DEVICES[s["device"]], s["address"], s["total_size"], name(s)] for s in segments)
    pages = {size for _, _, size, name in pieces if name == "expandable"}
    is_whole = [[block["state"] for block in segment["blocks"]] == ["active_allocated"] for segment in segments]
    has_hard_cases = any(is_whole) and [name(segment) for segment in segments].count("private") == 2
    assert pages == {2 << 20, 20 << 20} or has_hard_cases
    order = trace.rows("select kind, layer from events order by seq")
    assert order == sorted(order, key=[("existing", "driver"), ("existing", "pool"), ("label", None)].index)

    labels = trace.rows("select owner, name, address, size from events where kind = 'label' and owner is not null")
    assert len(owned) == 1 + 39 * 4
    assert sorted(map(list, labels)) == sorted(owned)
    assert trace.count("kind = 'label' and (block_id is null or device is null)") == 0

    found = holders(trace)
    for tensors, holder in {
        "history": "holdings.py: global history (list, {} tensors)",
        "trainer.losses": "Trainer.losses (list, {} tensors)",
        "[entry['keys'] for entry in cache.values()]": "holdings.py: global cache (dict, {} tensors)",
        "[mask()]": "holdings.py: local mask in main (tensor)",
    }.items():
        addresses = job.ask(f"[t.data_ptr() for t in {tensors}]")
        assert {found.get(address) for address in addresses} == {holder.format(len(addresses))}
    assert codes(trace) == set()
    assert set(trace.column("select split_part(options, ' ', 1) from recordings")) == {"snapshot"}


@ONE_VARIANT
def test_a_view_of_a_flat_buffer_has_its_own_name_and_size(job, out):
    views = "[nn.Parameter(view) for view in torch.empty(30, dtype=torch.bfloat16, device='npu').split([10, 20])]"
    job.ask(f"kept.append(nn.ModuleDict({{'flat': nn.ParameterList({views})}}))")
    address = job.ask("kept[-1].flat[0].data_ptr()")
    trace = snapshot(job, out)
    rows = trace.rows(f"select name, size, owner from events where kind = 'label' and address = {address} order by 1")
    assert rows == [("flat.0", 20, "weight"), ("flat.1", 40, "weight")]


def attach_while_busy(job, out, *options):
    job.ask("churn.may_run.set()")
    tracer = Tracer(out, "--pid", job.pid, "--call-stack", "none", *options)
    allocated, reserved = job.ask("churn.rest_after(12_000)")
    trace = tracer.stop()

    assert "census_failed" not in codes(trace), tracer.err.text()
    assert trace.count("kind = 'free' and layer = 'pool'") > 10_000
    assert trace.count("kind = 'gap' or (kind = 'free' and layer = 'pool' and block_id is null)") == 0
    assert trace.one(f"select sum(size) {LIVE} and device = 4 and layer = 'pool'") == allocated
    assert trace.one(f"select sum(size) {LIVE} and device = 4 and layer = 'driver'") == reserved
    assert trace.one("select max(seq) from events where kind = 'existing'") == trace.count("kind = 'existing'") - 1
    return trace


@EVERY_VARIANT
def test_the_ledger_of_a_busy_job_equals_the_allocators_total(job, tmp_path):
    attach_while_busy(job, tmp_path / "first", *NO_WALK)
    trace = attach_while_busy(job, tmp_path / "second")
    weights = {(name, address) for owner, name, address, _ in job.ask("owned(trainer)") if owner == "weight"}
    assert weights <= set(trace.rows("select name, address from events where owner = 'weight'"))


@pytest.mark.full
@EVERY_VARIANT
def test_a_hundred_attaches_to_a_busy_job_of_each_version_are_all_exact(job, tmp_path):
    for attempt in range(50):
        attach_while_busy(job, tmp_path / str(attempt), *NO_WALK)


@ONE_VARIANT
def test_objects_that_change_give_a_partial_answer_that_is_not_wrong(job, out):
    steady = [row for row in job.ask("owned(trainer)") if row[0] != "gradient"]
    job.ask("churn.may_run.set()")
    trace = snapshot(job, out)
    job.ask("churn.rest_after(0)")
    (notice,) = trace.notices("names_partial")
    assert "changed" in notice["message"]
    steady_blocks = ", ".join(str(address) for _, _, address, _ in steady)
    labels = f"select owner, name, address, size from events where kind = 'label' and address in ({steady_blocks})"
    assert sorted(map(list, trace.rows(labels))) == sorted(steady)


@ONE_VARIANT
def test_a_walk_that_runs_out_of_time_says_so(job, out):
    trace = snapshot(job, out, *NO_WALK)
    (notice,) = trace.notices("names_partial")
    assert "--walk-limit" in notice["message"]
    assert trace.count("kind = 'existing'") > 200


@ONE_VARIANT
def test_a_recording_labels_what_is_new_and_repeats_nothing(job, attach, out):
    tracer = attach(job)
    wait_until(lambda: Trace(out).count("kind = 'label'"))
    job.ask("globals().update(late=collections.deque(tensor() for _ in range(1234)))")
    trace = tracer.stop()
    addresses = job.ask("[late.pop().data_ptr() for _ in range(1234)]")
    found = holders(trace)
    assert {found[address] for address in addresses} == {"holdings.py: global late (deque, 1,234 tensors)"}
    assert trace.one("select count(*) from events where owner = 'weight' and name = 'head.bias'") == 1


@ONE_VARIANT
def test_a_forked_worker_does_not_count_its_parents_blocks(job, out):
    child = job.ask("fork()")
    trace = snapshot(job, out)
    os.kill(child, signal.SIGKILL)
    assert trace.column("select distinct pid from events") == [job.pid]


@ONE_VARIANT
def test_the_census_follows_the_layers_and_can_be_turned_off(job, tmp_path):
    for name, options, expected in [
        ("off", ["--no-census"], set()),
        ("pool", ["--layers", "pool"], {("existing", "pool"), ("label", None)}),
        ("driver", ["--layers", "driver"], {("existing", "driver")}),
    ]:
        trace = Tracer(tmp_path / name, "--pid", job.pid, "--duration", "10ms", *options).finish()
        assert set(trace.rows("select kind, layer from events")) == expected


@ONE_VARIANT
def test_a_census_that_does_not_add_up_writes_no_rows(job, out):
    job.ask("miscount(512)")
    result = run(BINARY, "snapshot", "--pid", job.pid, "--output", out)
    job.ask("miscount(-512)")
    trace = Trace(out)
    (notice,) = trace.notices("census_failed")
    assert f"the allocator counts {job.ask('totals()')[0] + 512}" in notice["message"]
    assert (trace.count("true"), result.returncode) == (0, 1)


def test_a_job_that_exits_by_itself_has_labels(torch_cann, out):
    script = "import job, torch, torch_npu; model = torch.nn.Linear(8, 8).npu(); job.pause()"
    tracer = Tracer(out, "--call-stack", "none", "--", torch_python(), "-c", script, env=environment(torch_cann()))
    tracer.hear()
    wait_until(lambda: Trace(out).count("kind = 'label'"))
    trace = tracer.finish()
    assert trace.rows("select name, size from events where kind = 'label' order by 1") == [
        ("bias", 32),
        ("weight", 256),
    ]
    assert trace.count("kind = 'existing'") == 0


def test_a_snapshot_of_a_process_without_a_pool_explains_itself(repl, out):
    result = run(BINARY, "snapshot", "--pid", repl().pid, "--output", out)
    assert result.returncode == 1
    assert "torch_npu" in result.stderr
    assert codes(Trace(out)) == {"no_events"}
