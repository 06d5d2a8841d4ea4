"""The printer's own formulas, and the reductions that keep NaN, as a GPU computes them."""

import math

import pytest
import torch

import ptx_run
from ptx_run import approximations
from support import accuracy, kernel_audit, machine_code, workloads
from support.targets import TRITON


@pytest.fixture(scope="module")
def compiled():
    return TRITON.compile(accuracy.formulas)


def test_the_bounds_hold_with_each_approximate_instruction_at_its_worst(compiled):
    x, found = accuracy.inputs(60_000), []
    for errors in approximations.WORST_CASES:
        with kernel_audit.executing(schedules=ptx_run.SCHEDULES[:1]), approximations.off_by(errors):
            found.append(accuracy.check_bounds(compiled, x))
    effects = {(x["sigmoid"], x["pow -1.5"]) for x in found}
    assert len(effects) == len(found)  # each error had its own


def test_the_bounds_hold_in_the_interpreter(compiled):
    accuracy.check_bounds(compiled, accuracy.inputs(6000))


def test_a_sigmoid_that_rounds_its_exponent_is_outside_the_bounds():
    def rounding(x):
        return accuracy.formulas(x) | {"sigmoid": 1 / (1 + torch.exp2(x * -math.log2(math.e)))}

    with pytest.raises(AssertionError, match="sigmoid"):
        accuracy.check_bounds(rounding, accuracy.inputs(6000))


@pytest.mark.parametrize("way", [kernel_audit.executing, kernel_audit.interpreting])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str
)
def test_special_values_are_exact(compiled, dtype, way):
    with way():
        accuracy.check_special_values(compiled, dtype=dtype)


def test_they_do_not_branch():
    def through_all(xs):
        h = xs[0]
        for x in xs:
            h = (h + x).tanh().sigmoid().log1p() ** -1.5 / 4
        return h

    (loop,) = machine_code.loops(machine_code.of_call(through_all, torch.empty(50, 128)))
    assert loop.opcodes["BRA"] == 1


def test_they_compile_for_amd(compiled):
    (binary,) = workloads.plan_of(compiled, [torch.ones(64)]).compile("gfx942")
    assert "v_exp_f32" in binary.asm["amdgcn"] and "approx" not in binary.asm["ttir"]


@pytest.mark.parametrize("way", [kernel_audit.executing, kernel_audit.interpreting])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_an_extreme_is_one_reduction_and_keeps_nan(dtype, way):
    def extremes(x):
        return x.amax(1), x.amin(1)

    x = torch.randn(5, 300, dtype=dtype)
    x[0, 0] = x[1, 299] = math.nan
    x[2], x[3, 7] = -math.inf, math.inf
    compiled = TRITON.compile(extremes)
    with way():
        torch.testing.assert_close(compiled(x), extremes(x), rtol=0, atol=0, equal_nan=True)
    source = "".join(TRITON.explain(extremes, x).kernels.values())
    assert source.count("tl.reduce(") == 2 and "tl.sum(" not in source
