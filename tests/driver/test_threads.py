"""Threads that call and compile at once, beside eager code, and processes that fork."""

import contextlib
import gc
import multiprocessing
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tritongrad
from support.targets import Target, rand
from tritongrad import CaptureError, locks, while_loop
from tritongrad.driver import compiled, critical_section, program_store
from tritongrad.runtime import launch

CPU = Target("cpu")
THREADS = 4
everywhere = pytest.mark.parametrize("name", ["reference", "cpu", "triton"])


def together(work):
    """`work(i)` on each thread, with the interpreter switching between them as often as it can."""
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda i: (barrier.wait(), work(i))[1], range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


@pytest.fixture
def during_capture(monkeypatch):
    """Has another thread run a function in the middle of each capture. Gives what that returns."""

    def arrange(work):
        results, name_variables = [], compiled.tracer.Tracer.name_variables

        def interrupt(tracer):
            results.append(pool.submit(work).result())
            name_variables(tracer)

        monkeypatch.setattr(compiled.tracer.Tracer, "name_variables", interrupt)
        return results

    with ThreadPoolExecutor(1) as pool:
        yield arrange


def settle(x, w, trips):
    return while_loop(lambda n, h: n < trips, lambda n, h: (n + 1, (h * w).sin()), (0, x))[1]


def with_gradient(fn, x, *args):
    return (y := fn(x, *args)), *torch.autograd.grad(y.square().sum(), x)


@everywhere
def test_threads_share_one_compilation(name, monkeypatch):
    made, make = [], program_store.compile_program
    monkeypatch.setattr(program_store, "compile_program", lambda *a: made.append(a) or make(*a))
    fn = Target(name).compile(settle)
    calls = [(rand(3), rand(3), torch.tensor(trips)) for trips in (0, 3, 66, 9)]
    results = together(lambda i: with_gradient(fn, *calls[i]))
    torch.testing.assert_close(results, [with_gradient(settle, *call) for call in calls])
    assert len(made) == 2  # forward and backward


def test_threads_compile_for_different_targets():
    targets, x, w = ["triton", "cpu", "triton", "reference"], rand(5), rand(5)
    trips = torch.tensor(4)
    results = together(lambda i: with_gradient(Target(targets[i]).compile(settle), x, w * i, trips))
    torch.testing.assert_close(results, [with_gradient(settle, x, w * i, trips) for i in range(4)])


def test_threads_never_share_a_pooled_buffer():
    def fn(x):
        return (x - x.mean(0)).softmax(1) * x

    fast, xs = CPU.compile(fn), [rand(200, 200) for _ in range(THREADS)]
    results = together(lambda i: [with_gradient(fast, xs[i]) for _ in range(20)])
    torch.testing.assert_close(results, [[with_gradient(fn, x)] * 20 for x in xs])


@everywhere
def test_threads_run_one_graph_backward(name):
    x, args = rand(3), (rand(3), torch.tensor(5))
    y, seeds = Target(name).compile(settle)(x, *args), torch.randn(THREADS, 3).double()
    results = together(lambda i: torch.autograd.grad(y, x, seeds[i], retain_graph=True))
    torch.testing.assert_close(
        results, [torch.autograd.grad(settle(x, *args), x, s) for s in seeds]
    )


def test_eager_code_beside_a_capture_is_unchanged(during_capture):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: g * 2)

    def eager():
        y = checkpoint(layer, Double.apply(x), use_reentrant=False)
        state = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, sys.getrecursionlimit()
        return *torch.autograd.grad(y.sum(), x), *state

    layer, x = nn.Linear(3, 3).double(), rand(3)
    expected, results = eager(), during_capture(eager)
    torch.testing.assert_close(CPU.compile(layer)(x), layer(x))
    torch.testing.assert_close(results, [expected] * max(len(results), 1))


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_another_threads_draws_are_neither_refused_nor_undone(during_capture, draw):
    draws = during_capture(draw)
    assert CPU.compile(lambda x: F.dropout(x.sin()))(rand(3)).shape == (3,)
    draws.append(draw())
    assert len(set(draws)) == len(draws) > 1


@pytest.mark.parametrize(
    "own",
    [
        lambda: random.sample([1, 2], 1)[0],
        lambda: int(np.random.permutation(3)[0]),
        lambda: torch.manual_seed(5) and 1,
    ],
)
def test_the_functions_own_draws_are_still_refused(during_capture, own):
    during_capture(lambda: torch.rand(()))
    with pytest.raises(CaptureError, match="random generator"):
        CPU.compile(lambda x: x * own())(rand(3))


def test_a_random_extern_does_not_borrow_the_shared_generator():
    """Backward draws the same numbers again, whatever other threads draw meanwhile."""
    fn = CPU.compile(tritongrad.recompute(lambda x: x * torch.poisson(torch.full_like(x, 50))))

    def work(i):
        if i % 2:
            return [torch.rand(9_999) for _ in range(300)]
        for x in torch.ones(30, 9_999).requires_grad_():
            y = fn(x)
            assert torch.equal(y, torch.autograd.grad(y.sum(), x)[0])
        return []

    draws = [x.double().sum().item() for found in together(work) for x in found]
    assert len(set(draws)) == len(draws)


def in_forked_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(240)
    child.kill()
    return child.exitcode


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_parallel_kernels():
    fn, x = CPU.compile(lambda x: x.sin().sum(1)), torch.randn(999, 999)
    torch.set_num_threads(2)
    try:
        expected = fn(x)
        assert in_forked_child(lambda: torch.testing.assert_close(fn(x), expected)) == 0
        assert torch.equal(fn(x), expected)
    finally:
        torch.set_num_threads(1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_beside_a_compilation_can_compile():
    def compile_slowly():
        with critical_section.compiling():
            started.set()
            threading.Event().wait(0.3)

    started = threading.Event()
    threading.Thread(target=compile_slowly).start()
    started.wait()
    assert in_forked_child(lambda: CPU.agree(torch.sin, [torch.randn(3)])) == 0


def test_a_kernel_in_tritons_interpreter_does_not_hold_up_a_compilation():
    with locks.triton_language, ThreadPoolExecutor(1) as pool:
        pool.submit(CPU.agree, torch.sin, [rand(3)]).result(timeout=120)


def test_compiling_leaves_the_collector_and_the_environment_as_they_were(monkeypatch):
    def work(i):
        for _ in range(50):
            failing = contextlib.suppress(ZeroDivisionError)
            with failing, critical_section.compiling(), launch._triton_settings():
                assert gc.get_threshold() != thresholds and os.environ["DISABLE_MMA_V3"] == "1"
                _ = 1 / (i % 2)

    monkeypatch.setenv("DISABLE_MMA_V3", "0")
    thresholds, environment = gc.get_threshold(), dict(os.environ)
    together(work)
    assert gc.get_threshold() == thresholds and os.environ == environment
