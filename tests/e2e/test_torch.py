"""Real torch and torch_npu, judged by the allocator's own counters."""

import pytest
from harness import WORKLOADS, Process, Tracer, environment, line_of, torch_python

TRAIN = WORKLOADS / "train.py"
ONCE = pytest.mark.once
EXPANDABLE = {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"}


@pytest.fixture
def trainer(torch_cann):
    def start(version="2.10", **variables):
        job = Process(torch_python(version), TRAIN, env=environment(torch_cann(version), **variables))
        return job, job.hear()

    return start


def assert_matches(trace, before, after, condition="true"):
    def total(layer, kind):
        where = f"layer = '{layer}' and kind = '{kind}' and space = 'device' and api != 'torch_npu_workspace'"
        return trace.rows(f"select count(*), coalesce(sum(size), 0) from events where {where} and {condition}")[0]

    change = {key: after[key] - before[key] for key in after}
    assert change["allocation.all.allocated"] > 100
    assert total("pool", "alloc") == (change["allocation.all.allocated"], change["allocated_bytes.all.allocated"])
    assert total("pool", "free") == (change["allocation.all.freed"], change["allocated_bytes.all.freed"])
    assert total("pool", "alloc_failed")[0] == change["num_ooms"]
    assert trace.count("kind = 'gap'") == trace.report()["lost_events"] == 0
    return total("driver", "alloc")[1], total("driver", "free")[1], change


@pytest.mark.parametrize(
    ("version", "is_warm", "variables"),
    [
        pytest.param("2.10", False, {}, id="cold"),
        pytest.param("2.10", True, {}, id="warm", marks=ONCE),
        pytest.param("2.10", False, EXPANDABLE, id="cold-expandable", marks=ONCE),
        pytest.param("2.10", True, EXPANDABLE, id="warm-expandable"),
        pytest.param("2.13", False, {}, id="2.13-cold", marks=ONCE),
        pytest.param("2.13", True, {}, id="2.13-warm", marks=ONCE),
        pytest.param("2.13", False, EXPANDABLE, id="2.13-cold-expandable", marks=ONCE),
        pytest.param("2.13", True, EXPANDABLE, id="2.13-warm-expandable", marks=ONCE),
    ],
)
def test_training_equals_memory_stats(version, is_warm, variables, trainer, attach):
    job, before = trainer(version, **variables)
    if is_warm:
        job.ask("train")
        # What is cached now would be freed later, with a size that the trace cannot know.
        before = job.ask("release")
    tracer = attach(job)
    job.ask("train")
    job.ask("train")
    job.ask("release")
    after = job.ask("train")
    trace = tracer.stop()

    taken, given_back, change = assert_matches(trace, before, after)
    assert (taken, given_back) == (change["reserved_bytes.all.allocated"], change["reserved_bytes.all.freed"])
    assert taken > given_back > 0
    assert trace.count("kind = 'alloc' and stack_id is null") == trace.report()["cut_stacks"] == 0
    assert (trace.count("api = 'aclrtMallocPhysical'") > 0) == bool(variables)
    pool = trace.layer("pool")
    assert pool["live_bytes"] == after["allocated_bytes.all.current"]
    assert pool["peak_bytes"] == after["allocated_bytes.all.peak"]
    assert pool["parts"][0]["untraced_bytes"] == 0
    assert (trace.count("kind = 'existing'") > 0) == is_warm
    top = pool["lines"][0]
    assert (top["file"], top["line"], top["blocks"]) == (str(TRAIN), line_of("train.py", "# leak"), 45)
    assert f"{TRAIN}:{top['line']} in train" in tracer.out.text()


@pytest.mark.parametrize("version", ["2.10", pytest.param("2.13", marks=ONCE)])
@pytest.mark.parametrize("cause", ["exhausted", pytest.param("capped", marks=ONCE)])
def test_a_job_survives_its_out_of_memory_error(version, cause, trainer, attach):
    job, before = trainer(version, STANDIN_CAPACITY=(2 << 30) if cause == "exhausted" else (8 << 30))
    tracer = attach(job)
    job.ask("train")
    if cause == "capped":
        job.ask("cap")
    job.ask("overflow")
    after = job.ask("train")
    job.wait()
    trace = tracer.finish()

    assert after["num_ooms"] == 1
    failed = "layer = 'pool' and kind = 'alloc_failed'"
    (size, device), line = (
        trace.rows(f"select size, device from events where {failed}")[0],
        line_of("train.py", "# too"),
    )
    assert (size, device) == ((3 << 30) + 512, 0)
    assert trace.python_frames(failed)[0] == ["overflow", str(TRAIN), line]
    assert (trace.count("layer = 'driver' and kind = 'alloc_failed'") > 0) == (cause == "exhausted")
    assert trace.count("layer = 'pool' and kind = 'alloc'") == after["allocation.all.allocated"]
    assert trace.report()["processes"][0]["failures"][0]["line"] == line


def test_backward_belongs_to_its_node_and_the_line_that_called_it(trainer, attach):
    job, _ = trainer()
    tracer = attach(job)
    job.ask("train")
    job.ask("pin")
    trace = tracer.stop()

    stacks = "select stack_id from events where kind = 'alloc' and layer = 'pool' and tid != pid"
    assert len(trace.column(stacks)) >= 80
    ours = f"from stacks where stack_id in ({stacks}) and file = '{TRAIN}' and function = 'train'"
    assert trace.rows(f"select distinct line, waiting {ours}") == [(line_of("train.py", "# backward"), True)]
    assert trace.one(f"select count(*) {ours}") == len(set(trace.column(stacks)))
    assert {"AddmmBackward0", "ReluBackward0"} <= set(trace.column(f"select distinct node {ours}"))
    pinned = trace.python_frames("space = 'host'")
    assert ["pin", str(TRAIN), line_of("train.py", "# pinned")] in pinned


@ONCE
def test_the_workspace_pool_reports_each_use(trainer, attach):
    job, before = trainer(TASK_QUEUE_ENABLE=2)
    tracer = attach(job)
    after = job.ask("train")
    trace = tracer.stop()
    assert_matches(trace, before, after)
    kinds = trace.column("select kind from events where api = 'torch_npu_workspace' order by seq")
    assert len(kinds) >= 40
    assert kinds == ["alloc", "free"] * (len(kinds) // 2)
    buffers = "select address from events where layer = 'driver' and kind = 'alloc'"
    assert trace.count(f"api = 'torch_npu_workspace' and address not in ({buffers})") == 0


@ONCE
def test_attaching_before_the_import_misses_nothing(torch_cann, attach):
    script = f"import job, runpy; job.pause(); runpy.run_path('{TRAIN}')"
    job = Process(torch_python(), "-c", script, env=environment(torch_cann()))
    job.hear()
    tracer = attach(job)
    before = job.ask()
    after = job.ask("train")
    trace = tracer.stop()
    assert_matches(trace, before, after)
    assert trace.notices("blind_interval") == []
    assert "no CANN library is loaded" in tracer.err.text()


@ONCE
def test_one_layer_alone(trainer, attach):
    job, _ = trainer()
    tracer = attach(job, "--layers", "driver", "--call-stack", "none")
    after = job.ask("train")
    assert tracer.stop().rows("select layer, sum(size), count(stack_id) from events group by 1") == [
        ("driver", after["reserved_bytes.all.allocated"], 0)
    ]


def test_torchrun_gives_each_rank_its_own_ledger(torch_cann, tmp_path, out):
    script = tmp_path / "rank.py"
    script.write_text(
        "import os, job, torch, torch_npu\n"
        "rank = int(os.environ['LOCAL_RANK'])\n"
        "kept = [torch.empty(1000, device=f'npu:{rank}') for _ in range(10 + rank)]\n"
        "job.say([os.getpid(), 4 + rank, torch.npu.memory_stats(rank)['allocation.all.allocated']])\n"
    )
    torchrun = [torch_python().with_name("torchrun"), "--master-addr=127.0.0.1", "--nproc-per-node=2", script]
    tracer = Tracer(out, "--", *torchrun, env=environment(torch_cann(), ASCEND_RT_VISIBLE_DEVICES="4,5"))
    trace = tracer.finish()
    seen = trace.rows("select pid, device, count(*) from events where layer = 'pool' and kind = 'alloc' group by all")
    assert len(seen) == 2
    assert sorted(map(list, seen)) == sorted(tracer.said())
    assert trace.notices("blind_interval") == []
