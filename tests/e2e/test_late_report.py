"""What reports make of a job that was already running."""

import json

import pytest
from harness import BINARY, WORKLOADS, Process, Trace, Tracer, environment, must, torch_python

pytestmark = pytest.mark.once
MIB = 1 << 20


@pytest.fixture(scope="module")
def job(torch_cann):
    job = Process(torch_python(), WORKLOADS / "holdings.py", env=environment(torch_cann(), STANDIN_CAPACITY=1 << 30))
    Process.started.remove(job)
    job.hear()
    yield job
    job.wait()


def snapshot(job, out):
    return must(BINARY, "snapshot", "--pid", job.pid, "--output", out), Trace(out)


def test_a_snapshot_has_owners_and_layers(job, out):
    printed, trace = snapshot(job, out)
    report, rows = trace.report("--blocks"), job.ask("owned(trainer)")
    blocks = {block["address"]: block for block in report["live_blocks"]}
    assert all(
        (blocks[address]["owner"], blocks[address]["names"]) == (owner, [name]) for owner, name, address, _ in rows
    )
    (parts,) = report["decomposition"]
    assert [sum(report["owners"].values()), parts["bytes"]] == job.ask("totals()")
    layers = {layer["name"]: layer["bytes"] for layer in parts["model_layers"]}
    assert layers.keys() == {"embedding", "layers.0", "layers.1", "layers.2", "head", "positions"}
    assert layers["layers.1"] == sum(size for _, name, _, size in rows if name.startswith("layers.1."))
    assert max(parts["holders"], key=parts["holders"].get) == "holdings.py: global history (list, 5 tensors)"
    assert "  layers.1 (optimizer_state " in printed and "No leak" not in printed
    assert report["peaks"][0]["owners"] == {owner: size for owner, size in report["owners"].items() if size}


def test_two_snapshots_show_what_grew(job, tmp_path):
    snapshot(job, tmp_path / "morning")
    before = job.ask("totals()")[0]
    job.ask("trainer.leak(7)")
    snapshot(job, tmp_path / "noon")
    diff = json.loads(must(BINARY, "diff", tmp_path / "morning", tmp_path / "noon", "--format", "json"))
    assert diff["bytes_change"] == job.ask("totals()")[0] - before
    assert [(change["what"], change["blocks_change"]) for change in diff["changes"]] == [
        ("holdings.py: global history", 7),
        ("holdings.py: global cache", 7),
        ("Trainer.losses", 7),
    ]


def test_a_leak_names_its_holder(job, attach):
    tracer = attach(job)
    job.ask("trainer.leak(20)")
    count = job.ask("len(history)")
    # The three kinds of tensor are made on two lines.
    holders = [leak["holder"] for leak in tracer.stop().report()["leaks"]]
    assert holders == [
        f"holdings.py: global history (list, {count} tensors)",
        f"Trainer.losses (list, {count} tensors)",
    ]
    assert f"Kept alive by {holders[0]}" in tracer.out.text()


@pytest.mark.parametrize("options", [[], ["--no-census"]])
def test_a_buffer_that_was_already_full_is_no_leak(options, job, attach):
    fill = "churn.window.extend(tensor(7000) for _ in range({}))"
    job.ask(fill.format(500))
    tracer = attach(job, *options)
    job.ask(fill.format(300))
    assert tracer.stop().report()["leaks"] == []


def test_the_whole_pool_is_known_at_a_failure_and_to_empty_cache(job, tmp_path):
    fail = "exec('try: tensor(1000 << 20)\\nexcept torch.OutOfMemoryError: pass')"
    job.ask("tensor(100 << 20).numel()")
    (pool,) = snapshot(job, tmp_path / "before")[1].report()["fragmentation"]
    tracer = Tracer(tmp_path / "failure", "--pid", job.pid)
    job.ask(fail)
    allocated, reserved = job.ask("totals()")
    assert pool["reserved_bytes"] - reserved == pool["reclaimable_bytes"] > 100 * MIB
    (oom,) = tracer.stop().report()["ooms"]
    free = [block["size"] for one in job.ask("segments()") for block in one["blocks"] if block["state"] == "inactive"]
    assert (oom["allocated_bytes"], oom["cached_bytes"], oom["largest_free_bytes"]) == (allocated, sum(free), max(free))

    tracer = Tracer(tmp_path / "blind", "--pid", job.pid, "--no-census")
    job.ask(fail)
    (oom,) = tracer.stop().report()["ooms"]
    assert (oom["cause"], oom["allocated_bytes"]) == ("unknown", None)
