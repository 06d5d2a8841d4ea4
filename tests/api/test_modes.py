"""`mode=` reaches the planner, by every way in."""

import pickle

import pytest
import torch

import tritongrad
from tritongrad import targets
from tritongrad.command import main
from tritongrad.mode import Mode


@pytest.fixture
def planned_for(monkeypatch):
    """The mode of each machine that a target has been made for."""
    modes, choose = [], targets.choose

    def recording(*args):
        target = choose(*args)
        modes.append(target.machine.mode)
        return target

    monkeypatch.setattr(targets, "choose", recording)
    return modes


def by_compile(mode):
    tritongrad.compile(torch.sin, target="triton", mode=mode)(torch.ones(1))


def by_pickle(mode):
    compiled = tritongrad.compile(torch.nn.Tanh(), target="triton", mode=mode)
    pickle.loads(pickle.dumps(compiled))(torch.ones(1))


def by_explain(mode):
    tritongrad.explain(tritongrad.compile(torch.sin, mode=mode), torch.ones(1))


def by_compare(mode):
    tritongrad.compare(tritongrad.compile(torch.sin, target="triton", mode=mode), torch.ones(1))


def by_command(mode):
    main(["explain", "torch:sin", "f32[1]", "--mode", mode])


def by_backend(mode):
    torch.compiler.reset()
    torch.compile(lambda x: x.sin(), backend="tritongrad", mode=mode)(torch.ones(1))


@pytest.mark.parametrize(
    "way",
    [
        *(by_compile, by_pickle, by_explain, by_compare, by_command),
        pytest.param(by_backend, marks=pytest.mark.slow),
    ],
)
def test_the_planner_gets_the_mode(way, planned_for):
    way("reduce-overhead")
    assert set(planned_for) == {Mode.REDUCE_OVERHEAD}


def test_nothing_that_could_hang_a_gpu_is_a_default(planned_for):
    by_compile(None)
    [mode] = planned_for
    assert not (mode.allows_cuda_graphs or mode.allows_grid_barriers or mode.autotunes)


def test_an_unknown_mode():
    with pytest.raises(tritongrad.OptionError, match="Did you mean 'reduce-overhead'"):
        tritongrad.compile(mode="reduce_overhead")
