"""The analyses on real torch_npu, judged by what each job planted and by the allocator's own counters."""

import json
import shutil

import pytest
from harness import (
    BINARY,
    WORKLOADS,
    Process,
    Tracer,
    compile_job,
    environment,
    line_of,
    must,
    python,
    run,
    torch_python,
)

pytestmark = pytest.mark.once
MIB = 1 << 20


class Scenarios:
    """One recording of every scenario of a workload."""

    def __init__(self, module, directory, cann, *options, **variables):
        command = [torch_python(), WORKLOADS / "scenario.py", module]
        env = environment(cann, **variables) | {"PYTHONPATH": f"{WORKLOADS}:{directory}/site-packages"}
        self.source, self.options = f"{module}.py", options
        try:
            # Labels must come from stacks and lifetimes alone.
            self.tracer = Tracer(directory / "trace", "--no-census", *options, "--", *command, env=env)
            self.trace = self.tracer.finish()
        finally:
            Process.end_all()
        self.said = {said["name"]: said for said in self.tracer.said()}
        self.report = self.trace.report("--blocks", *options)
        assert self.report["lost_events"] == 0

    def of(self, name, key, report=None):
        found = (report or self.report)[key]
        return [one for one in found if one["pid"] == self.said[name]["pid"]]

    def only(self, name, key, report=None):
        (one,) = [one for one in self.of(name, key, report) if one.get("space") != "host"]
        return one

    def alone(self, name, *options):
        return ["--pid", self.said[name]["pid"], *self.options, *options]

    def place(self, marker):
        return str(WORKLOADS / self.source), line_of(self.source, f"# {marker}")


def place(finding):
    return finding["file"], finding["line"]


@pytest.fixture(scope="module")
def leaks(tmp_path_factory, torch_cann):
    directory = tmp_path_factory.mktemp("leaks")
    (directory / "site-packages").mkdir()
    (directory / "site-packages/hoarder.py").write_text(
        "kept = []\n\ndef note(x):\n    kept.append(x.detach().clone())\n"
    )
    return Scenarios("leaks", directory, torch_cann())


@pytest.fixture(scope="module")
def owners(tmp_path_factory, torch_cann):
    return Scenarios("owners", tmp_path_factory.mktemp("owners"), torch_cann())


@pytest.fixture(scope="module")
def pressure(tmp_path_factory, torch_cann):
    options = ["--user-code", WORKLOADS / "pressure.py"]
    return Scenarios("pressure", tmp_path_factory.mktemp("pressure"), torch_cann(), *options, STANDIN_CAPACITY=1 << 30)


@pytest.fixture(scope="module")
def serving(tmp_path_factory, torch_cann):
    directory = tmp_path_factory.mktemp("serving")
    sleeper = compile_job("sleeper.c", directory / "sleeper.so", torch_cann(), "-shared", "-fPIC")
    return Scenarios("serving", directory, torch_cann(), "--user-code", WORKLOADS / "serving.py", SLEEPER=sleeper)


def test_each_planted_leak_is_ranked_first(leaks):
    planted = {name: said for name, said in leaks.said.items() if name.startswith("leak_")}
    assert len(planted) == 16
    for name, said in planted.items():
        first, *others = leaks.of(name, "leaks")
        assert place(first) == (place(said) if "file" in said else leaks.place(name)), name
        assert first["certain"] and first["bytes_per_hour"] > 0 and first["age_s"] > 0, name
        assert first["blocks"] == said.get("blocks", first["blocks"]), name
        assert first["bytes_per_step"] == said.get("per_step", first["bytes_per_step"]), name
        assert place(first) in map(place, first["stack"]), name
        assert len(others) == said.get("others", 0), name
    kinds = [
        [leaks.of(name, "leaks")[0][key] for key in ("layer", "space")] for name in ("leak_direct_call", "leak_pinned")
    ]
    assert kinds == [["driver", "device"], ["driver", "host"]]


def test_healthy_jobs_have_no_finding(leaks):
    healthy = [name for name in leaks.said if name.startswith("healthy_")]
    assert len(healthy) == 13
    assert {name: leaks.of(name, "leaks") for name in healthy} == dict.fromkeys(healthy, [])
    assert leaks.report["ooms"] == leaks.of("leak_until_the_device_is_full", "ooms") != []
    verdict = leaks.trace.report(*leaks.alone("healthy_pool_caching"))["verdict"]
    assert verdict[0].startswith("No leak") and verdict[-1].startswith("Cached, not leaked")


def test_time_until_full(leaks):
    report = leaks.trace.report(*leaks.alone("leak_growing_list", "--device-memory", "1G"))
    (leak,), (peak,) = report["leaks"], report["peaks"]
    assert peak["headroom_bytes"] == (1 << 30) - peak["bytes"]
    assert leak["seconds_until_full"] == pytest.approx(peak["headroom_bytes"] / leak["bytes_per_hour"] * 3600)


def test_the_gate_and_the_filters(leaks, pressure):
    def status(scenarios, name, *options):
        return run(BINARY, "report", scenarios.trace.path, *scenarios.alone(name, *options)).returncode

    assert status(leaks, "leak_pinned", "--fail-on", "leaks,oom") == 3
    assert status(leaks, "leak_pinned", "--fail-on", "leaks", "--analysis", "peak") == 3
    assert status(leaks, "leak_pinned", "--fail-on", "leaks", "--device", "cpu") == 3
    assert status(leaks, "leak_pinned", "--fail-on", "leaks", "--device", "0") == 0
    assert status(leaks, "leak_pinned", "--fail-on", "oom") == status(leaks, "leak_pinned") == 0
    assert status(leaks, "healthy_adam", "--fail-on", "leaks,oom") == 0
    assert status(pressure, "exhaustion", "--fail-on", "oom") == 3
    assert status(leaks, "leak_pinned", "--device", "7") == status(leaks, "leak_pinned", "--from", "1h") == 1
    assert run(BINARY, "report", leaks.trace.path, "--pid", "1").returncode == 1
    assert status(leaks, "leak_pinned", "--from", "5", "--to", "1") == 2
    when = pressure.only("exhaustion", "ooms")["time_s"]
    assert status(pressure, "exhaustion", "--fail-on", "oom", "--to", when - 1) == 0
    assert status(pressure, "exhaustion", "--fail-on", "oom", "--from", when + 1e-6) == 0
    assert status(pressure, "exhaustion", "--fail-on", "oom", "--from", when - 1e-6, "--to", when + 1e-6) == 3
    keys = leaks.trace.report("--analysis", "oom,decompose").keys()
    assert {"ooms", "owners", "lost_events"} <= keys and not {"leaks", "peaks", "pinned_segments"} & keys


def test_a_time_range_is_judged_by_itself(leaks):
    steps = (
        f"select ts_ns from events where name = 'optimizer' and pid = {leaks.said['healthy_warm_up']['pid']} order by 1"
    )
    twelfth = (leaks.trace.column(steps)[11] - leaks.trace.one("select min(ts_ns) from recordings")) / 1e9
    assert len(leaks.trace.report(*leaks.alone("healthy_warm_up", "--to", twelfth))["leaks"]) == 1
    later = leaks.trace.report(*leaks.alone("healthy_warm_up", "--from", twelfth))
    assert (later["leaks"], later["steps"][0]["count"]) == ([], 49)


def test_diff_between_steps_and_times(leaks):
    def diff(*options):
        return json.loads(must(BINARY, "diff", leaks.trace.path, "--format", "json", *leaks.alone(name, *options)))

    name = "leak_growing_list"
    (change,) = diff("--between", "10,30")["changes"]
    assert (place(change), change["blocks_change"], change["bytes_change"]) == (leaks.place(name), 20, 20 * 4608)
    started = leaks.trace.one("select min(ts_ns) from recordings")
    kept = f"from events where size = 4608 and pid = {leaks.said[name]['pid']} group by block_id having count(*) = 1"
    times = leaks.trace.column(f"select min(ts_ns) {kept} order by 1")
    (change,) = diff("--between", ",".join(f"{(times[n] - started + 100) / 1e9}s" for n in (20, 15)))["changes"]
    assert (place(change), change["blocks_change"]) == (leaks.place(name), -5)
    for moments, words in [("1,61", "no step 61, only 60"), ("1s,9h", "the trace ends at")]:
        result = run(BINARY, "diff", leaks.trace.path, "--between", moments)
        assert result.returncode == 1 and words in result.stderr


def test_labels_agree_with_the_tensors_own_addresses(owners):
    assert len(owners.said) == 21
    for name, said in owners.said.items():
        blocks = [block for block in owners.of(name, "live_blocks") if block["layer"] == "pool"]
        for owner in ("weight", "gradient", "optimizer_state"):
            ranges = [range(b["address"], b["address"] + b["size"]) for b in blocks if b["owner"] == owner]
            right = sum(size for address, size in said[owner] if any(address in one for one in ranges))
            actual = sum(size for _, size in said[owner])
            assert actual > MIB and min(right / actual, right / sum(map(len, ranges))) >= 0.98, (name, owner)


def test_the_parts_add_up_to_the_allocators_totals(owners):
    for name, said in owners.said.items():
        parts, peak = owners.only(name, "decomposition"), owners.only(name, "peaks")
        assert sum(parts["pool"].values()) == sum(parts["modules"].values()) == said["reserved"], name
        assert parts["pool"]["cached"] == said["reserved"] - said["allocated"], name
        assert peak["bytes"] == sum(peak["owners"].values()) == said["peak"], name
        assert "before_attach" not in peak["owners"], name
        assert peak["phase"] in ("forward", "backward", "optimizer") and 1 <= peak["step"] <= 4, name
        assert owners.only(name, "steps") | {"pid": 0} == {
            "pid": 0,
            "source": "optimizer",
            "function": None,
            "count": 4,
        }
    assert sum(owners.report["owners"].values()) == sum(said["allocated"] for said in owners.said.values())
    assert owners.report["leaks"] == []


def test_users_rules_come_first(leaks, tmp_path):
    rules = tmp_path / "rules.toml"
    rules.write_text('[[rule]]\nfile = "*/hoarder.py"\nowner = "notes"\n')
    assert leaks.trace.report("--rules", rules)["owners"]["notes"] == 60 * 512
    rules.write_text('[[rule]]\nfile = "a"\nowner = "b"\n\n[[rule]]\nfunktion = "f"\n')
    result = run(BINARY, "--rules", rules, "-o", tmp_path / "trace", "--", "true")
    assert result.returncode == 1 and f"{rules}, line 6: unknown field `funktion`" in result.stderr
    assert not (tmp_path / "trace").exists()


@pytest.mark.parametrize(
    "name",
    ["exhaustion", "fragmentation", "outside_pool", "fraction_cap"]
    + ["exhaustion-expandable", "outside_pool-expandable", "fraction_cap-expandable"],
)
def test_each_cause_of_out_of_memory_gets_its_verdict(name, pressure):
    said, oom = pressure.said[name], pressure.only(name, "ooms")
    assert (oom["cause"], oom["requested"]) == (name.split("-")[0], said["requested"])
    assert place(oom) == pressure.place("the request")
    assert oom["allocated_bytes"] == sum(oom["owners"].values()) == said["allocated"]
    assert (oom["allocated_bytes"] + oom["cached_bytes"], oom["largest_free_bytes"]) == (
        said["reserved"],
        said["largest_free"],
    )
    assert oom["outside_pool"]["owners"] == ({"communication": 800 * MIB} if "outside" in name else {})
    if "exhaustion" in name:
        assert place(oom["lines"][0]) == pressure.place("the hoard")
    live = pressure.tracer.err.text()
    assert f"(pid {said['pid']}, device 0). Cause: " in live and oom["advice"] in live


def test_only_failures_that_reach_the_application_count(pressure):
    assert pressure.said["retried"]["retries"] == 1
    assert pressure.of("retried", "ooms") == pressure.of("retried-expandable", "ooms") == []
    direct = [(oom["cause"], oom["requested"], place(oom)) for oom in pressure.of("pool_cache", "ooms")]
    assert direct == [("pool_cache", 600 * MIB, pressure.place("the direct request"))] * 2
    assert pressure.only("pinned_cache", "ooms")["cause"] == "fragmentation"


def test_the_driver_layer_alone_tells_an_error_from_a_retry(torch_cann, out):
    command = [torch_python(), WORKLOADS / "scenario.py", "pressure", "retried", "exhaustion", "exhaustion-expandable"]
    env = environment(torch_cann(), STANDIN_CAPACITY=1 << 30)
    tracer = Tracer(out, "--layers", "driver", "--fail-on", "oom", "--", *command, env=env)
    ooms = tracer.finish(expected=3).report()["ooms"]
    assert [oom["pid"] for oom in ooms] == [said["pid"] for said in tracer.said()[1:]]


@pytest.mark.parametrize("name", ["scatter", "scatter-expandable"])
def test_empty_cache_returns_what_was_predicted(name, pressure):
    said = pressure.said[name]
    mark = pressure.trace.one(f"select max(ts_ns) from events where kind = 'capacity' and pid = {said['pid']}")
    until = (mark - pressure.trace.one("select min(ts_ns) from recordings") + 100) / 1e9
    before = pressure.only(name, "fragmentation", pressure.trace.report("--to", until))
    assert (before["reserved_bytes"], before["reclaimable_bytes"]) == (said["reserved"], said["returned"])
    assert 0 < said["returned"] < said["reserved"] - before["allocated_bytes"]
    assert max(sample["reserved_bytes"] for sample in before["timeline"]) == said["reserved"]


def test_the_block_that_pins_a_segment_is_named(pressure):
    wasted = [segment["size"] - segment["live_bytes"] for segment in pressure.report["pinned_segments"]]
    assert wasted == sorted(wasted, reverse=True)
    first = pressure.only("pin", "pinned_segments")
    assert (first["address"], first["size"], first["live_bytes"]) == (
        pressure.said["pin"]["address"],
        400 * MIB,
        2 * MIB,
    )
    assert place(first) == pressure.place("the pin")


def test_a_server_gets_its_labels(serving):
    parts, peak = serving.only("cached", "decomposition"), serving.only("cached", "peaks")
    assert parts["pool"] == {"weight": 96 * MIB, "kv_cache": 512 * MIB, "graph_pool": 12 * MIB, "cached": 268 * MIB}
    assert (parts["outside_pool"], parts["modules"]["HCCL"]) == ({"communication": 200 * MIB}, 200 * MIB)
    assert parts["bytes"] == serving.said["cached"]["used"]
    assert (peak["phase"], peak["capacity_bytes"]) == ("serve", serving.said["cached"]["total"])
    after = peak["after_profile"]
    assert after["profile_peak_bytes"] == (96 + 40) * MIB
    assert after["owners"].keys() == {"kv_cache", "graph_pool", "communication", "activation"}


def test_unmapped_tensors_are_not_in_use(serving):
    parts = serving.only("asleep", "decomposition")
    assert (parts["bytes"], parts["asleep"]) == (
        serving.said["asleep"]["used"],
        {"weight": 96 * MIB, "kv_cache": 512 * MIB},
    )
    assert parts["pool"].keys() == {"graph_pool", "cached"}
    assert serving.of("asleep", "sleep_cycles")[-1]["woke_s"] is None


def test_what_survives_a_sleep_is_cached_or_leaked(serving):
    for name, verdicts in [("cached", ["cached"] * 4), ("leaked", ["in_use"] + ["leaked"] * 3)]:
        cycles = serving.of(name, "sleep_cycles")
        assert [cycle["verdict"] for cycle in cycles] == verdicts
        assert [cycle["survived_bytes"] for cycle in cycles] == serving.said[name]["used_asleep"]
    assert place(cycles[-1]["grew_at"]) == place(serving.only("leaked", "leaks")) == serving.place("the leak")
    assert serving.of("cached", "leaks") == serving.of("varying", "leaks") == []
    assert "leaked" not in [cycle["verdict"] for cycle in serving.of("varying", "sleep_cycles")]
    assert serving.only("leaked", "peaks")["bytes"] == (96 + 512 + 12 + 4 * 240) * MIB


def test_each_sign_of_steps(serving):
    def steps(name, *options):
        found = serving.only(name, "steps", serving.trace.report(*options))
        return found["function"] or found["source"], found["count"]

    assert steps("cached") == ("execute_model", 20)
    assert [steps(name) for name in ("optimizer", "backward", "mstx")] == [
        ("optimizer", 14),
        ("backward", 42),
        ("mstx", 7),
    ]
    assert steps("mstx", "--step-function", "one_round") == ("one_round", 7)
    assert steps("mstx", "--step-function", "misspelt") == ("mstx", 7)
    assert "`misspelt`" in serving.trace.report("--step-function", "misspelt")["caveats"][-1]


def test_recording_prints_what_report_prints(serving):
    printed = "".join(line for line in serving.tracer.out.seen if not line.startswith(("@", "Warning")))
    assert printed == must(BINARY, "report", serving.trace.path, *serving.options)


LEAKING = "import job; job.load(); kept = [(job.free(job.malloc(64)), job.malloc(1 << 20)) for _ in range({})]"


def test_diff_of_two_runs_goes_by_line(cann, tmp_path):
    for count in (10, 25):
        Tracer(tmp_path / str(count), "--", python("3.11"), "-c", LEAKING.format(count), env=environment(cann)).finish()
    (change,) = json.loads(must(BINARY, "diff", tmp_path / "10", tmp_path / "25", "--format", "json"))["changes"]
    assert (change["function"], change["blocks_change"], change["layer"]) == ("call", 15, "driver")
    assert "No line's live memory changed" in must(
        BINARY, "diff", tmp_path / "10", shutil.copytree(tmp_path / "10", tmp_path / "again")
    )


def test_a_leak_that_the_interpreter_frees_as_it_exits_is_found(cann, out):
    script = "import atexit;" + LEAKING.format(30) + "; atexit.register(lambda: [job.free(block) for _, block in kept])"
    trace = Tracer(out, "--fail-on", "leaks", "--", python("3.11"), "-c", script, env=environment(cann)).finish(
        expected=3
    )
    assert trace.count("kind = 'free'") == 60
    assert [leak["blocks"] for leak in trace.report()["leaks"]] == [30]


@pytest.mark.parametrize("kept", ["[b'x' * (4 << 20), time.sleep(0.05)]", "[len(b'x' * (4 << 20)), time.sleep(0.05)]"])
def test_growth_of_ordinary_host_memory(kept, repl, attach):
    job = repl()
    job.ask("globals().update(time=__import__('time'))")
    tracer = attach(job)
    job.ask(f"len(globals().setdefault('kept', [(free(malloc(64)), {kept}) for _ in range(60)]))")
    resident = job.ask("int(open('/proc/self/statm').read().split()[1]) * os.sysconf('SC_PAGE_SIZE')")
    trace = tracer.stop()
    report = trace.report()
    assert report["leaks"] == [] and trace.one("select max(cgroup_bytes) from totals") >= resident / 2
    if kept.startswith("[len"):
        assert report["host_growth"] == []
    else:
        (growth,) = report["host_growth"]
        assert growth["pid"] == job.pid and growth["rss_bytes"] == pytest.approx(resident, rel=0.15)
        assert "Ordinary host memory grows" in tracer.out.text()
