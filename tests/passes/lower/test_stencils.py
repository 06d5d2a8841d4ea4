"""A GPU's kernel for a stencil reads each roll once, in many small programs."""

import pytest
import torch

import tritongrad
from support import machine_code, oracle
from support.targets import TRITON, rand


def laplacian(u):
    return u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u


def differences(u):
    return u[2:] - 2 * u[1:-1] + u[:-2]


def launch_of(fn, *shape, **options):
    report = tritongrad.explain(TRITON.compile(fn, **options), torch.empty(shape))
    [launch] = report.launches
    return launch


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_roll_is_one_load(dynamic):
    assert launch_of(laplacian, 300, 200, dynamic=dynamic).source.count("tl.load") == 5


@pytest.mark.parametrize(
    ("fn", "shape", "programs"),
    [
        (laplacian, (512, 512), 512),
        (differences, (2**18 + 2,), 512),
        (laplacian, (4096, 4096), 8192),  # it keeps memory busy with the usual large programs
        (torch.sin, (512, 512), 128),
    ],
)
def test_a_small_field_gets_several_programs_for_each_multiprocessor(fn, shape, programs):
    assert launch_of(fn, *shape).grid == (programs,)


ROLLS = {
    "both_axes": lambda u: laplacian(u.sin()),
    "corner": lambda u: u.roll((2, -3), (0, 1)) * u,
    "flat": lambda u: u.roll(41) * u,
    "far": lambda u: u.roll(16, 1) * u.flip(0).roll(-7, 0),
    "summed": lambda u: (u.roll(3, 1) * u).sum(1) + u.roll(1, 0).amax(1),
    "part_of_it": lambda u: torch.cat([u[:, 30:33], u[:, 2:9]], 1).exp(),
    "padded": lambda u: torch.nn.functional.pad(u.roll(1, 1), (2, 1)).T.cos(),
}


@pytest.mark.parametrize(
    "name", [x if x == "both_axes" else pytest.param(x, marks=pytest.mark.slow) for x in ROLLS]
)
def test_rolls_agree_with_eager(name, audit):
    TRITON.agree(ROLLS[name], (rand(19, 37),))


@pytest.mark.slow
def test_rolls_of_symbolic_sizes(audit):
    calls = [(rand(19, 37),), (rand(4, 70),)]
    oracle.agree(lambda fn: TRITON.compile(fn, dynamic=True), ROLLS["corner"], *calls)


@pytest.mark.slow
def test_a_step_of_the_wave_is_short():
    timeline = machine_code.of_benchmark("wave:reduce-overhead")
    assert max(x.instructions for x in timeline.kernels) <= 250
    assert timeline.device_microseconds <= 5000
