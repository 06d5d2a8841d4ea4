"""The tuning sweep, without a GPU: its values, its plan, its jobs and its summary."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness import tune_constants, tune_plan, tune_planning, tune_report, tune_timing
from tritongrad.tuning import Tuning

ROOT = Path(__file__).parents[2]


def test_every_field_for_a_gpu_has_other_values():
    fields = tune_planning.fields()
    assert {x.name for x in dataclasses.fields(Tuning) if x.name.startswith("gpu_")} < fields.keys()
    assert not any(name.startswith("cpu_") for name in fields)
    for about in fields.values():
        assert about["values"] and about["default"] not in about["values"]
        assert {type(x) for x in about["values"]} == {type(about["default"])}


@pytest.mark.parametrize(("labels", "fields"), [(["lsmt"], []), ([], ["cpu_tile_lanes"])])
def test_an_unknown_name_is_refused(labels, fields):
    with pytest.raises(ValueError, match=f"called '?{(labels + fields)[0]}"):
        tune_planning.survey("cpu", labels, fields)


def test_a_digest_changes_only_with_the_code():
    def plan(**change):
        return tune_planning.plan("cpu", "gated_norm", "tiny", change)

    default = plan()
    assert "gpu_min_warp_lanes" in default["reads"] and "gpu_streamed_rows" not in default["reads"]
    assert plan(gpu_streamed_rows=(16,))["digest"] == default["digest"]
    assert plan(gpu_min_warp_lanes=4096, gpu_warp_lanes=4)["digest"] != default["digest"]


# From results that are made up

FIELDS = {name: {"default": 4, "values": [2, 8]} for name in ("good", "mixed", "idle", "unread")}
SWEEP = tune_plan.Sweep("cuda", "gpu", ["lstm", "wave"], ["lstm"], FIELDS, ["GAP_US"])


def row(kind, name, way, status="ok", **found):
    return {"kind": kind, "name": name, "way": way, "status": status, **found}


def planned(name, digest, **change):
    reads = ["good", "mixed", "idle"]
    return row("plan", name, tune_plan.way(change), digest=digest, change=change, reads=reads)


PLANS = [
    *(planned("lstm", "a"), planned("wave", "a")),
    *(planned("lstm", "b", good=2), planned("wave", "b", good=2), planned("lstm", "a", idle=2)),
    *(planned("lstm", "b", mixed=2), planned("wave", "c", mixed=2), planned("wave", "d", mixed=8)),
]
KERNEL = {"name": "forward_scan_0", "launches": 1, "bounds": {"latency": 500, "traffic": 9}}
DATA = {
    "machine": {"gpu": "Card", "versions": {}},
    "size": "gpu",
    "date": "2001-02-03",
    "fields": FIELDS,
    "constants": {"GAP_US": 1.3},
    "results": [
        *PLANS,
        *(row("time", name, "default", milliseconds=2) for name in ("lstm", "wave")),
        *(row("time", name, "good=2", milliseconds=1) for name in ("lstm", "wave")),
        row("time", "wave", "mixed=2", milliseconds=2.5),
        row("time", "wave", "mixed=8", "undecided", milliseconds=0.1),
        row("time", "lstm", "custom kernels", milliseconds=1.6),
        row("estimate", "lstm", "default", estimated=1.25, kernels=[KERNEL]),
        row("profile", "lstm", "default", kernels={"forward_scan_0": [1, 750]}),
        row("constant", "GAP_US", "", value=2.6),
    ],
}


def test_only_fields_that_are_read_are_varied_and_only_new_code_is_timed():
    assert {job.key[2].partition("=")[0] for job in SWEEP.variants(PLANS[:2])} == {*FIELDS} - {
        "unread"
    }
    jobs = SWEEP.timing(PLANS)
    timed = [job for job in jobs if job.key[0] == "time"]
    assert [job.key[1:] for job in timed if "=" in job.key[2]] == [
        *(("lstm", "good=2"), ("wave", "good=2"), ("wave", "mixed=2"), ("wave", "mixed=8"))
    ]
    assert all(job.alone and job.after in {x.key for x in jobs} for job in timed)


def test_the_summary_says_which_values_are_better():
    text = tune_report.markdown(DATA)
    assert "| lstm | 2 |  | 1.25 | 1.60 | 1.6 |  | 1.25 |" in text
    assert "| good=2 | 4 | 2 of 2 | 2.00 | 2.00 lstm | 2.00 lstm | yes |" in text
    assert "| mixed=2 | 4 | 2 of 2 | 1.26 | 2.00 lstm | 0.80 wave |  |" in text
    assert "| mixed=8 | 4 | 0 of 1 |  |  |  |  |" in text
    assert "any program's code: idle, unread." in text
    assert r"| GAP\_US | 1.3 | 2.6 | 2.00 |" in text
    assert r"| lstm | forward\_scan\_0 | latency | 750 | 500 | 1.50 |" in text


@pytest.mark.parametrize(
    ("way", "status", "fails"),
    [("good=8", "wrong", True), ("good=8", "out of time", False), ("default", "out of time", True)],
)
def test_what_fails_the_run(way, status, fails):
    results = [*DATA["results"], row("time", "crf", way, status)]
    assert bool(tune_report.failures(DATA | {"results": results})) == fails


# The jobs, as executed PTX


@pytest.mark.slow
def test_a_variant_that_differs_from_the_default_is_wrong(monkeypatch):
    def compiled_with(work, tuning):
        def off(*args):
            return 1.1 * work.fn(*args)

        chosen = work if tuning == Tuning() else dataclasses.replace(work, fn=off)
        return tune_planning.compiled_with(chosen, tuning)

    monkeypatch.setattr(tune_timing, "compiled_with", compiled_with)
    with pytest.raises(AssertionError, match="is off"):
        tune_timing.time("cpu", "spiking", "tiny", {"gpu_few_warps": 1})


@pytest.mark.slow
def test_each_constant_has_a_trial_that_runs():
    results = [tune_constants.measure("cpu", name) for name in tune_constants.ASSUMED]
    assert sum(x["launches"] for x in results) > 4 and not any("value" in x for x in results)


@pytest.mark.slow
def test_the_sweep_runs_with_no_gpu(tmp_path):
    options = ["--fields", "gpu_few_warps", "--device", "cpu", "--workers", "1", "--no-model"]
    script = ROOT / "benchmarks" / "gpu_tune.py"
    subprocess.run(
        [sys.executable, script, "gated_norm", *options, "--output", tmp_path], check=True
    )
    results = json.loads((tmp_path / "gpu-tune.json").read_text())["results"]
    assert all(x["status"] == "ok" and "milliseconds" not in x for x in results)
    assert any(x["kind"] == "time" and "=" in x["way"] and x["launches"] for x in results)
    assert "No GPU" in (tmp_path / "gpu-tune.md").read_text()
