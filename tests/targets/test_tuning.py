"""A benchmark can vary any threshold without patching, and each says where its value came from."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch

import tritongrad
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.options import Options
from tritongrad.tuning import Origin, Tuning

FIELDS = dataclasses.fields(Tuning)


def cell(xs, w):
    h = xs[0].softmax(1)
    for x in xs:
        h = (h @ w + x).tanh()
    return h.exp()


def report(target, tuning=None):
    compiled = CompiledFunction(cell, Options(target, fullgraph=True), tuning)
    return tritongrad.explain(compiled, torch.empty(9, 512, 32), torch.empty(32, 32))


@pytest.mark.parametrize(
    ("target", "changes"),
    [
        ("triton", [{"gpu_min_fused_lanes": 1024}, {"gpu_long_prefetch_depth": 0}]),
        ("cpu", [{"cpu_tile_lanes": 256}, {"cpu_max_dot_rows": 8}, {"max_kernel_ops": 2}]),
    ],
)
def test_a_changed_field_changes_the_code(target, changes):
    usual = report(target).kernels
    assert report(target, Tuning()).kernels == usual
    for change in changes:
        assert report(target, Tuning(**change)).kernels != usual, change


@pytest.mark.parametrize(("specializes", "graphs"), [(True, 3), (False, 2)])
def test_the_frontend_is_tuned_too(specializes, graphs):
    tuning = Tuning(specializes_cell_widths=specializes)
    compiled = CompiledFunction(cell, Options("reference", fullgraph=True), tuning)
    for width in (4, 5, 6):
        args = torch.randn(3, 2, width), torch.randn(width, width)
        torch.testing.assert_close(compiled(*args), cell(*args))
    assert compiled._compiles == graphs


def test_every_field_has_an_origin_and_none_for_a_gpu_claims_a_timing():
    origins = {x.name: x.metadata["origin"] for x in FIELDS}
    assert not [x for x in origins if x.startswith("gpu_") and origins[x] is Origin.CPU_BENCH]


def test_every_field_is_read():
    package = Path(tritongrad.__file__).parent
    files = [x for folder in (package, package / "passes") for x in folder.rglob("*.py")]
    read = set(re.findall(r"tuning\.(\w+)", "".join(x.read_text() for x in files)))
    assert [x.name for x in FIELDS if x.name not in read] == []
