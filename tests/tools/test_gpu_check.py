"""The GPU check, without a GPU: its scheduler, its judge, its plan and its reports."""

import copy
import importlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import gpu_page
import pytest
import torch

import programs
from harness import gpu_peers, gpu_plan, gpu_probes, gpu_report, gpu_runs, gpu_values
from harness.gpu_judge import Judge, observe
from harness.gpu_scheduler import Job, Scheduler
from support.samples.variants import VARIANTS

ROOT = Path(__file__).parents[2]
TYPES = [torch.float32, torch.bfloat16]

# The scheduler

PLANTED = """
import json, os, pathlib, signal, subprocess, time

def fine(): return {"pid": os.getpid()}
def wrong(): assert 1 + 1 == 3, "a planted mistake"
def fail(): raise KeyError("a planted error")
def crash(): os.kill(os.getpid(), signal.SIGSEGV)
def skip(): return {"status": "skipped"}
def read(path): return {"seen": [row["status"] for row in json.loads(path.read_text())["results"]]}

def hang(note=None):
    if note:
        note.write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    time.sleep(600)

def stay(seconds=0.2):
    began = time.monotonic()
    time.sleep(seconds)
    return {"pid": os.getpid(), "span": (began, time.monotonic())}

def wait_for(path):
    while not path.exists():
        time.sleep(0.01)

def meet(mine, other):
    mine.touch()
    wait_for(other)

def run_out(note, times):
    note.write_text(text := (note.read_text() if note.exists() else "") + "x")
    if len(text) <= times:
        raise RuntimeError("CUDA out of memory")
"""


def job(name, function, *args, after=None, **options):
    after = after and ("case", after, "")
    return Job(("case", name, ""), f"planted.{function}", args, after=after, **options)


@pytest.fixture
def scheduler(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(PLANTED)
    monkeypatch.syspath_prepend(tmp_path)

    def make(seconds=120, limit=60, **options):
        return Scheduler(tmp_path / "log", time.monotonic() + seconds, limit, **options)

    return make


@pytest.fixture
def run(scheduler):
    def run(*jobs, **options):
        results = [(job.key[1], result) for job, result in scheduler(**options).run(jobs)]
        assert sorted(name for name, _ in results) == sorted(job.key[1] for job in jobs)
        return dict(results)

    return run


def statuses(results):
    return {name: result["status"] for name, result in results.items()}


def overlap(a, b):
    return a["span"][0] < b["span"][1] and b["span"][0] < a["span"][1]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("alone", [False, True])
def test_a_fault_ends_only_its_own_job(run, alone, tmp_path):
    faults = [job(name, name, alone=alone) for name in ("wrong", "fail", "crash")]
    first, second, last = (job(name, "fine", alone=alone) for name in ("first", "second", "last"))
    results = run(first, second, *faults, last)
    assert [*statuses(results).values()] == ["ok", "ok", "wrong", "failed", "crashed", "ok"]
    assert "a planted mistake" in results["wrong"]["detail"]
    assert results["first"]["pid"] == results["second"]["pid"] != results["last"]["pid"]
    assert "Segmentation fault" in (tmp_path / "log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("alone", [False, True])
def test_a_hang_is_killed_with_its_children(run, alone, tmp_path):
    hang = job("hang", "hang", tmp_path / "pid", alone=alone)
    results = run(hang, job("next", "fine", alone=alone), limit=4)
    assert statuses(results) == {"hang": "timed out", "next": "ok"}
    assert not is_running(int((tmp_path / "pid").read_text()))


def test_the_deadline_ends_the_run(run):
    timed = job("timed", "fine", alone=True, after="hang")
    results = run(job("hang", "hang"), job("waiting", "fine"), timed, seconds=1)
    assert {*statuses(results).values()} == {"out of time"}


def test_a_turn_that_the_deadline_cuts_short_is_no_hang(run):
    assert statuses(run(job("a", "stay", 5, alone=True), seconds=0.5)) == {"a": "out of time"}


@pytest.mark.slow
def test_checks_that_overrun_pause_for_the_timing(run, tmp_path):
    """The check can end only once the timed job has run."""
    timed = job("timed", "meet", tmp_path / "a", tmp_path, alone=True)
    results = run(job("check", "wait_for", tmp_path / "a"), timed, seconds=12)
    assert [*statuses(results).items()] == [("timed", "ok"), ("check", "ok")]


def test_jobs_run_side_by_side(run, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    results = run(job("a", "meet", a, b), job("b", "meet", b, a), workers=2, limit=20)
    assert statuses(results) == {"a": "ok", "b": "ok"}


def test_large_jobs_take_turns(run):
    jobs = [job(name, "stay", gigabytes=size) for name, size in {"a": 6, "b": 6, "c": 99}.items()]
    a, b, c = run(*jobs, workers=3, gigabytes=10).values()
    assert not overlap(a, b) and not overlap(b, c)


def test_running_out_of_memory_is_tried_again(run, tmp_path):
    once, always = (job(str(n), "run_out", tmp_path / str(n), n) for n in (1, 99))
    assert statuses(run(once, always, gigabytes=9)) == {"1": "ok", "99": "out of memory"}


def test_timing_comes_last_and_alone_in_the_process_that_compiled(run):
    timed = [job(f"time {x}", "stay", alone=True, after=x) for x in "ab"]
    results = run(*timed, job("a", "stay"), job("b", "stay"), job("c", "stay", 0.5), workers=3)
    assert [*results][3:] == ["time a", "time b"]
    for name in "ab":
        ours = results[f"time {name}"]
        assert ours["pid"] == results[name]["pid"]
        assert not any(overlap(ours, other) for other in results.values() if other is not ours)


def test_nothing_is_timed_after_its_compiling_failed(run):
    timed = [job(f"time {x}", "fine", alone=True, after=x) for x in ("wrong", "skip")]
    found = statuses(run(job("wrong", "wrong"), job("skip", "skip"), *timed))
    assert (found["time wrong"], found["time skip"]) == ("not run", "skipped")


def test_each_result_is_written_as_it_comes(scheduler, tmp_path):
    path = tmp_path / "data.json"
    gpu_runs.record(scheduler(), [job("a", "wrong"), job("b", "read", path)], {}, path)
    data = json.loads(path.read_text())
    assert data["results"][1]["seen"] == ["wrong", "not run"]
    assert [row["name"] for row in gpu_report.failures(data)] == ["a"]


# The judge


def running_sum(xs):
    total = torch.zeros_like(xs[0])
    for x in xs:
        total = total + x
    return total


def chaos(xs):
    y = torch.sigmoid(xs[0])
    for x in xs:
        y = 3.99 * y * (1 - y) + 0 * x
    return y


def judged(fn, ours, args):
    return Judge(fn, args, args[0].dtype).verdict([*observe(ours, args).values()])["status"]


@pytest.mark.parametrize("dtype", TYPES)
def test_the_judge_passes_other_rounding_but_not_a_lost_state(dtype):
    def forgetful(speed, source, pulse):
        u = torch.zeros_like(speed)
        for amplitude in pulse:
            around = u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1)
            u = 2 * u + speed * (around - 4 * u) + amplitude * source
        return u

    def wider(*args):
        return programs.wave(*(x.double() for x in args)).to(dtype)

    fn, args = gpu_values.problem("cpu", "wave", "tiny", dtype)
    assert judged(fn, wider, args) == "ok"
    with pytest.raises(AssertionError, match="output 0 is off"):
        judged(fn, forgetful, args)


def test_the_judge_allows_a_long_loop_as_much_error_as_eager_has():
    args = [torch.randn(600, 256).bfloat16()]
    backwards = running_sum(args[0].flip(0)).float()
    assert (backwards - running_sum(*args)).norm() > 0.03 * backwards.norm()
    assert judged(running_sum, lambda xs: running_sum(xs.flip(0)), args) == "ok"
    with pytest.raises(AssertionError, match="is off"):
        judged(running_sum, lambda xs: running_sum(xs[:500]), args)


FAULTS = {
    "gradient": lambda y: y + 0.2 * (y - y.detach()),
    "no gradient": lambda y: y.detach(),
    "one element": lambda y: y + (torch.arange(len(y)) == 7),
    "nan": lambda y: y.masked_fill(torch.arange(len(y)) == 7, torch.nan),
    "type": lambda y: y.double(),
    "shape": lambda y: y[None],
}


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_judge_finds(fault, dtype):
    args = [torch.randn(10_000, dtype=dtype, requires_grad=True)]
    with pytest.raises(AssertionError):
        judged(torch.sin, lambda x: FAULTS[fault](x.sin()), args)


@pytest.fixture
def check(monkeypatch):
    """Checks `fn` as a program of 200 iterations, with `ours` standing for what was compiled."""

    def check(fn, ours, dtype):
        def arguments(*size):
            return [torch.randn(size, requires_grad=True)]

        monkeypatch.setitem(gpu_values.PROGRAMS, "planted", (fn, arguments, {"gpu": (200, 64)}))
        monkeypatch.setattr(gpu_values, "compile", lambda _: ours)
        return gpu_values.program("cpu", "planted", "gpu", dtype)

    return check


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_shorter_loop_decides_where_rounding_swamps_a_long_one(check, dtype):
    result = check(chaos, lambda xs: chaos(xs.double()).to(xs.dtype), dtype)
    assert result["status"] == "ok" and result["shortened"][0] < 200
    with pytest.raises(AssertionError, match="is off"):
        check(chaos, lambda xs: chaos(xs[1:]), dtype)


def test_agreeing_on_an_overflow_is_no_pass(check):
    def overflow(xs):
        return (xs + 1000).exp()

    assert check(overflow, overflow, "float32")["status"] == "undecided"


def test_a_case_runs_in_bfloat16_where_that_means_something(monkeypatch):
    def in_bfloat16(name, compile):
        monkeypatch.setattr(gpu_values, "compile", compile)
        return gpu_values.case_in_bfloat16("cpu", name)["status"]

    def wrong_in_bfloat16(fn):
        return lambda *args: fn(*args) * (2 if args[0].dtype == torch.bfloat16 else 1)

    for name in ("gradient_of_a_biquad_filter", "branches_use_different_parameters"):
        assert in_bfloat16(name, lambda fn: fn) == "ok"
        with pytest.raises(AssertionError, match="is off"):
            in_bfloat16(name, wrong_in_bfloat16)
    assert in_bfloat16("python_floats_keep_double_precision", wrong_in_bfloat16) == "skipped"


# The code for a GPU, with stand-ins for CUDA. This shows only that its Python holds together.


@pytest.fixture
def cuda(monkeypatch):
    """Streams, graphs and limits do nothing, and eager stands for what is compiled."""
    names = "Stream stream CUDAGraph graph Event synchronize _sleep set_sync_debug_mode"
    cuda = mock.MagicMock()
    for name in [*names.split(), "set_per_process_memory_fraction"]:
        assert hasattr(torch.cuda, name)
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(gpu_probes, "compile", lambda fn: fn)
    return cuda


def test_the_stream_probes_pass_right_results(cuda):
    gpu_probes.side_stream("cpu")
    gpu_probes.no_waiting("cpu")
    assert cuda.set_sync_debug_mode.call_args_list[-2:] == [(("error",),), (("default",),)]


def test_a_graph_that_replays_nothing_fails_its_probe(cuda):
    with pytest.raises(AssertionError, match="is off"):
        gpu_probes.cuda_graph("cpu")


@pytest.mark.slow
def test_loops_that_are_not_replayed_fail_their_probe(monkeypatch):
    monkeypatch.setattr(gpu_probes, "compile", lambda fn, mode: fn)
    with pytest.raises(AssertionError, match="only 0 graphs were replayed"):
        gpu_probes.replayed_loops("cpu")


@pytest.mark.slow
def test_memory_that_does_not_run_out_fails_its_probe(cuda):
    with pytest.raises(AssertionError, match="forward did not run out"):
        gpu_probes.out_of_memory("cpu")
    cuda.set_per_process_memory_fraction.assert_called_with(1.0)


def test_ignoring_autocast_fails_its_probe(monkeypatch):
    monkeypatch.setattr(gpu_probes, "compile", torch.autocast("cpu", enabled=False))
    with pytest.raises(AssertionError, match="dtype"):
        gpu_probes.autocast("cpu")


@pytest.mark.parametrize(
    ("label", "contender"),
    [
        ("lstm", "eager, graphed"),
        ("lstm", "nn.LSTM"),
        pytest.param("block_lstm:bf16", "tritongrad", marks=pytest.mark.slow),
    ],
)
def test_a_contender_is_judged_and_with_no_gpu_has_no_time(cuda, label, contender):
    result = gpu_peers.measure("cpu", label, "tiny", contender)
    assert result["status"] == "ok" and "milliseconds" not in result


# The plan


def test_the_plan_for_a_gpu_leaves_nothing_out():
    jobs = gpu_plan.jobs("cuda", "gpu", [], gpu_report.COMPILERS)
    keys = {job.key for job in jobs}
    assert len(keys) == len(jobs)
    ways = [f"{size}, {dtype}" for size in ("tiny", "gpu") for dtype in ("float32", "bfloat16")]
    names = [*programs.SIZES, *VARIANTS]
    missing = {("program", name, way) for name in names for way in ways} - keys
    assert missing == {
        ("program", name, way)
        for name in ("adaptive_ode", "sinkhorn", "kepler")
        for way in ways[1::2]
    }
    for name in ("zero_trip_loop_passes_state_through", "gradient_of_a_biquad_filter"):
        assert {("case", name, "as written"), ("case", name, "bfloat16")} <= keys
    assert {("time", label, "tritongrad") for label in gpu_report.PUBLISHED} <= keys
    assert all(job.alone and job.after in keys for job in jobs if job.key[0] == "time")
    for module, _, name in (job.function.rpartition(".") for job in jobs):
        assert callable(getattr(importlib.import_module(module), name))


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="called lsmt"):
        gpu_plan.jobs("cpu", "tiny", ["lsmt"], [])


# The reports, from results that are made up


def timed(way, milliseconds, status="ok", name="lstm"):
    row = {"kind": "time", "name": name, "way": way, "status": status}
    return row | {"milliseconds": milliseconds}


MADE_UP = {
    "machine": {"gpu": "Card <b> & co", "versions": {"torch": "2.11.0", "Triton": "3.6.0"}},
    "size": "gpu",
    "date": "2001-02-03",
    "results": [
        {"kind": "program", "name": "lstm", "way": "gpu, float32", "status": "ok"},
        {"kind": "case", "name": "a", "way": "", "status": "wrong", "detail": "<i>x|[y](z)\n# t"},
        *(timed("tritongrad", 2.5), timed("eager", 125), timed("Inductor", 12.5)),
        timed("JAX", 0.777, "undecided"),
        timed("tritongrad", 0.777, "undecided", "<crf>"),
        timed("eager", 50, name="<crf>"),
    ],
}


def test_the_table_has_only_the_times_of_right_results():
    text = gpu_report.markdown(MADE_UP)
    assert "| lstm | 2.5 |  | 125 |  |  | undecided | 12.5 | 50 | 5 |" in text
    assert "| &lt;crf&gt; | undecided |  | 50 |  |  |  |  |  |  |" in text
    assert "| Programs, gpu, float32 | 1 | 0 | 0 | 0 |" in text and "0.777" not in text
    assert "Card &lt;b&gt; &amp; co. torch 2.11.0, Triton 3.6.0" in text
    assert r"&lt;i&gt;x\|\[y\](z) \# t" in text
    assert [row["name"] for row in gpu_report.failures(MADE_UP)] == ["a", "<crf>"]


def test_the_times_are_set_beside_the_goals_and_the_published_ones():
    label = "block_lstm:1024x16x24x32:bf16"
    more = [timed("tritongrad", 2.05, name=label), timed("eager", 999, name=label)]
    text = gpu_report.markdown(MADE_UP | {"results": MADE_UP["results"] + more})
    assert (
        "as eager. Of 1 programs timed beside it, 0 reached that, and the geometric mean is 50."
        in text
    )
    assert "best compiler. Of 1 programs timed beside it, 1 reached that" in text
    assert "published at 4.1 ms on an H100, which is 2 times that" in text
    assert "published" not in gpu_report.markdown(MADE_UP | {"results": more, "size": "cpu"})


def test_the_chart_has_a_bar_for_each_speed_up():
    svg = ElementTree.fromstring(gpu_report.chart(MADE_UP))
    words = [x.text for x in svg.findall("{*}text")]
    assert words[0].startswith("Card <b> & co") and {"lstm", "<crf>", "50", "5"} <= {*words}
    assert [bar.get("width") for bar in svg.findall("{*}rect")[1:]] == ["170", "70"]


@pytest.fixture
def docs(tmp_path):
    (folder := tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs" / "gpu-check.md", folder)
    gpu_page.publish(None, folder)
    return folder


def contents(folder):
    return {path.name: path.read_text() for path in folder.glob("gpu-check.*")}


def test_the_manual_takes_results_from_a_gpu(docs, tmp_path):
    assert "There are no results" in contents(docs)["gpu-check.md"]
    (path := tmp_path / "data.json").write_text(json.dumps(MADE_UP))
    gpu_page.publish(path, docs)
    files = contents(docs)
    assert files["gpu-check.md"].endswith(gpu_report.markdown(MADE_UP))
    assert "There are no results" not in files["gpu-check.md"]
    assert files["gpu-check.svg"] == gpu_report.chart(MADE_UP)
    gpu_page.publish(None, docs)
    assert contents(docs) == files


def test_the_manual_refuses_results_from_no_gpu(docs, tmp_path):
    data, before = copy.deepcopy(MADE_UP), contents(docs)
    data["machine"]["gpu"] = None
    (path := tmp_path / "data.json").write_text(json.dumps(data))
    with pytest.raises(ValueError, match="did not come from a GPU"):
        gpu_page.publish(path, docs)
    assert contents(docs) == before
    assert "12.5" not in gpu_report.markdown(data)


def test_the_manual_shows_what_its_data_file_holds(tmp_path):
    for path in ROOT.glob("docs/gpu-check.*"):
        shutil.copy(path, tmp_path)
    gpu_page.publish(None, tmp_path)
    assert contents(tmp_path) == contents(ROOT / "docs")


# The whole script


@pytest.mark.slow
def test_the_check_runs_with_no_gpu_and_only_torch_and_triton(tmp_path):
    for missing in ("pytest", "matplotlib", "hypothesis"):
        (tmp_path / f"{missing}.py").write_text("raise ImportError('it is not installed')")
    names = ["wave", "while_keeps_its_previous_state", "autocast", "ctrl_c", "cuda_graph"]
    options = ["--device", "cpu", "--skip", "JAX", "Inductor", "--workers", "1"]
    script, out = ROOT / "benchmarks" / "gpu_check.py", tmp_path / "out"
    command = [sys.executable, script, *names, *options, "--output", out]
    subprocess.run(
        command, check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    data = json.loads((out / "gpu-check.json").read_text())
    assert data["machine"]["gpu"] is None
    assert data["machine"]["versions"]["torch"] == torch.__version__
    rows = {(row["name"], row["way"]): row for row in data["results"]}
    assert rows.pop(("cuda_graph", ""))["status"] == "skipped"
    assert all(row["status"] == "ok" and "milliseconds" not in row for row in rows.values())
    for way in ("tiny, float32", "tiny, bfloat16", "tritongrad"):
        assert rows["wave", way]["launches"] > 0
    assert "No GPU" in (out / "gpu-check.md").read_text()
