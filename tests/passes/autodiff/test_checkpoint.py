"""Checkpoint policies give the plain loop's gradient, in the memory and the steps they promise."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tritongrad
from support import oracle
from support.samples import programs
from support.steps import counted_sine, counting_steps
from support.targets import leaf, rand
from tritongrad import cond, scan, while_loop

POLICIES = ["state", "sqrt", 1, 3]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_scan(target, policy, reverse):
    def fn(h, xs, tokens, w, policy=policy):
        def step(state, inputs):
            (n, h), (x, token) = state, inputs
            h = cond(n % 3 == 0, lambda: h * x, lambda: torch.tanh(h @ w + w[token]))
            return (n + 1, h), (h * x, n)

        return scan(step, (0, h), (xs, tokens), reverse=reverse, checkpoint=policy)

    calls = [(rand(2, 3), rand(n, 3), torch.arange(n) % 3, rand(3, 3)) for n in (11, 1, 0)]
    target.agree(fn, *calls)


@pytest.mark.parametrize("policy", [*POLICIES, 6])
def test_a_while(target, policy):
    def fn(h, xs, w, n):
        return while_loop(
            lambda i, h: i < n,
            lambda i, h: (i + 1, (h * w + xs[i]).sin()),
            (0, h),
            checkpoint=policy,
        )

    target.agree(
        fn, *[(rand(40, 20), rand(14, 20), rand(20), torch.tensor(n)) for n in (14, 0, 1, 6)]
    )


@pytest.mark.slow_kernels
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("program", [programs.newton, programs.substeps])
def test_second_derivatives_under_a_whole_functions_policy(target, program, policy):
    compile = lambda fn: target.compile(fn, checkpoint=policy)  # noqa: E731
    oracle.agree(compile, program, programs.arguments(program, 4, 1, 2), order=2)


@pytest.mark.parametrize("policy", POLICIES)
def test_dropout_replays_exactly(target, policy):
    def fn(x, n):
        return while_loop(lambda i, h: i < n, lambda i, h: (i + 1, F.dropout(h, 0.1)), (0, x))[1]

    x = leaf([1.0] * 200)
    y = target.compile(fn, checkpoint=policy)(x, torch.tensor(7))
    assert 70 < y.count_nonzero() < 120
    oracle.assert_same(torch.autograd.grad(y.sum(), x)[0], y, "gradient")


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_torchs_checkpoint_is_recompute(target, use_reentrant):
    def block(x, w):
        return ((x @ w).tanh() @ w).sin()

    def fn(x, w):
        return checkpoint(block, x, w, use_reentrant=use_reentrant)

    target.agree(fn, (rand(2, 3), rand(3, 3)), plain=block)
    assert tritongrad.explain(fn, rand(2, 3), rand(3, 3)).saved_bytes == 0


def sines(x, steps):
    return scan(lambda h, _: (counted_sine(h), None), x, None, length=steps)[0]


@pytest.mark.parametrize(("policy", "states"), [("state", 100), ("sqrt", 10), (5, 5)])
def test_how_many_states_are_saved(policy, states):
    saved = tritongrad.explain(
        tritongrad.compile(sines, checkpoint=policy), rand(1000), 100
    ).saved_bytes
    assert saved // 8000 == states


@pytest.mark.parametrize(("steps", "slots"), [(10, 3), (11, 3), (30, 2), (57, 5), (7, 1), (4, 9)])
def test_slots_take_the_least_steps_possible(steps, slots):
    """Griewank and Walther's bound on the steps that only advance, less the first sweep."""
    sweeps = next(r for r in range(steps) if math.comb(slots + r, slots) >= steps)
    advances = sweeps * steps - math.comb(slots + sweeps, slots + 1)
    x = rand(2)
    y = tritongrad.compile(sines, target="reference", checkpoint=slots)(x, steps)
    with counting_steps() as count:
        y.sum().backward()
    assert advances - steps < count() <= advances


def test_slots_with_a_matmul_on_a_matrix_of_state(target):
    def fn(h, w):
        return scan(lambda h, _: ((h @ w / 4).tanh(), None), h, None, length=5, checkpoint=3)[0]

    target.agree(fn, (rand(16, 16, dtype=torch.float32), rand(16, 16, dtype=torch.float32)))


def test_slots_leave_out_a_carry_that_nothing_reads(target):
    def fn(a, b):
        return scan(lambda s, _: ((s[0] * 2, s[1].sqrt()), None), (a, b), None, length=3)[0][0]

    oracle.agree(lambda fn: target.compile(fn, checkpoint=2), fn, (leaf(1.0), leaf(0.0)))


def test_forward_mode_ignores_the_policy(target):
    def step(h, _):
        with torch.no_grad():  # which stops a gradient, and not a tangent
            twin = h * 1
        return h + twin, None

    compiled = target.compile(lambda x: scan(step, x, None, length=3, checkpoint=2)[0])
    assert torch.func.jvp(compiled, (torch.ones(()),), (torch.ones(()),))[1] == 8
