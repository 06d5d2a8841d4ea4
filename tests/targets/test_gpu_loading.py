"""On a GPU, Triton compiles and loads every kernel before the call runs.

Here CPU tensors take a GPU's way through Triton, and `ptx_run` stands in for the driver.
"""

import contextlib
import os

import pytest
import torch
from triton.runtime import jit
from triton.runtime.errors import OutOfResources

import ptx_run
import tritongrad
from ptx_run import hook
from support.targets import TRITON
from tritongrad import FallbackWarning
from tritongrad.runtime import launch


@pytest.fixture
def events(monkeypatch):
    """For each use of Triton's own dispatch, whether it only compiled. And the launches."""
    monkeypatch.setattr(launch, "_runs_binaries", lambda device: True)
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    monkeypatch.setattr(launch.Launcher, "interpret", launch.Launcher.dispatch)
    with ptx_run.executing() as launches, pytest.MonkeyPatch.context() as patch:
        dispatches, run = [], jit.JITFunction.run

        def recording(*args, warmup, **kwargs):
            dispatches.append(warmup)
            return run(*args, warmup=warmup, **kwargs)

        patch.setattr(jit.JITFunction, "run", recording)
        yield dispatches, launches


def test_no_kernel_is_compiled_at_its_launch(events):
    dispatches, launches = events
    x = torch.randn(8, requires_grad=True)
    y = TRITON.compile(torch.sin)(x)
    assert dispatches == [True, True] and len(launches) == 1
    y.sum().backward()
    assert dispatches == [True, True] and len(launches) == 2
    torch.testing.assert_close(x.grad, x.cos())


def test_a_kernel_that_takes_a_seed_is_compiled_for_64_bits(events):
    """With a random op that is left to torch, the seed is a Python int."""
    x = torch.rand(8, requires_grad=True)
    TRITON.compile(lambda x: x * torch.rand_like(x) * torch.poisson(x.detach()))(x).sum().backward()
    assert events[0] == [True, True] and len(events[1]) == 2


def test_a_backward_kernel_that_does_not_load_makes_the_call_eager(events, monkeypatch):
    def load(binary, grid):
        if binary.name.startswith("backward"):
            raise OutOfResources(99, 1, "shared memory")

    monkeypatch.setattr(hook._Binary, "__getitem__", load)
    x, environment = torch.randn(8, requires_grad=True), dict(os.environ)
    with pytest.warns(FallbackWarning, match="out of resource"):
        tritongrad.compile(torch.sin, target="triton")(x).sum().backward()
    assert torch.equal(x.grad, x.cos()) and not events[1]
    assert os.environ == environment
