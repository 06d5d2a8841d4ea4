"""A wide recurrent layer on CUDA is left to cuDNN, and keeps all its derivatives."""

import functools

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

import tritongrad
from support import cudnn_stand_in, oracle
from support.fake_cuda import fake_cuda, needs_cuda_build
from support.targets import NEEDS_GPU, rand
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.options import Options
from tritongrad.tuning import Tuning

LAYERS = {
    "lstm": lambda n: nn.LSTM(3, n, num_layers=2, batch_first=True),
    "gru": lambda n: nn.GRU(3, n, bidirectional=True),
    "relu": lambda n: nn.RNN(3, n, nonlinearity="relu", bias=False),
}


def compile(layer, target="reference", **options):
    chosen = Options(target=target, fullgraph=True, **options)
    return CompiledFunction(layer, chosen, Tuning(cudnn_min_weight_bytes=0, cudnn_min_steps=2))


def small(name):
    return LAYERS[name](4).double()


@pytest.fixture
def calls():
    with cudnn_stand_in.installed() as calls:
        yield calls


@needs_cuda_build
@pytest.mark.parametrize(
    ("width", "options", "is_left"),
    [(512, {}, True), (64, {}, False), (512, {"checkpoint": "sqrt"}, False)],
)
def test_explain_says_which_layers_are_left_to_cudnn(width, options, is_left):
    with FakeTensorMode(), torch.device("cuda"), torch.backends.cudnn.flags(enabled=False):
        layer = nn.GRU(8, width)
    compiled = tritongrad.compile(layer, target="reference", **options)
    report = tritongrad.explain(compiled, fake_cuda(9, 3, 8))
    assert ("left to cuDNN" in str(report)) == is_left
    assert sum("cudnn_layer" in x for x in report.externs) == 2 * is_left


@pytest.mark.parametrize(("name", "count"), [("lstm", 2), ("gru", 2), ("relu", 1)])
def test_cudnn_runs_once_each_way_for_a_layer_and_direction(name, count, calls):
    oracle.agree(compile, small(name), (rand(5, 2, 3),))
    assert calls == {"forward": count, "backward": count}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "triton"])
def test_a_first_state_and_symbolic_sizes(target, calls):
    def args(steps, batch):
        return rand(steps, batch, 3), (rand(1, batch, 4), rand(1, batch, 4))

    layer, chosen = nn.LSTM(3, 4).double(), functools.partial(compile, target=target)
    oracle.agree(chosen, layer, args(5, 2), args(6, 7), args(8, 9))
    assert calls == {"forward": 3, "backward": 3}


@pytest.mark.slow
def test_second_derivatives_when_every_size_is_symbolic(calls):
    layer, args = nn.LSTM(3, 4).double(), (rand(5, 2, 3), (rand(1, 2, 4), rand(1, 2, 4)))
    oracle.agree(functools.partial(compile, dynamic=True), layer, args, order=2)
    assert calls["forward"]


def test_a_layer_that_a_loop_calls_for_one_step_at_a_time_is_part_of_that_loop(calls):
    layer = small("relu").requires_grad_(False)

    def decode(xs, h):
        for x in xs:
            _, h = layer(x[None], h)
        return h

    oracle.agree(compile, decode, (rand(5, 2, 3), rand(1, 2, 4)))
    assert not calls


def test_cudnn_is_given_aligned_copies_of_slices(calls):
    """A row of the input and of each state is 24 bytes."""
    layer = nn.LSTM(3, 3, num_layers=2).double()
    args = rand(6, 1, 3), rand(2, 1, 3), rand(2, 1, 3)
    oracle.agree(compile, lambda xs, h, c: layer(xs[1:], (h, c)), args)
    assert calls == {"forward": 2, "backward": 2}


def test_a_frozen_layer_and_a_graph_that_is_kept(calls):
    layer, xs = small("relu").requires_grad_(False), rand(5, 2, 3)
    ours, eager = (f(xs)[0].sum() for f in (compile(layer), layer))
    for _ in range(2):
        found, expected = (torch.autograd.grad(y, xs, retain_graph=True) for y in (ours, eager))
        torch.testing.assert_close(found, expected)
    assert calls == {"forward": 1, "backward": 2}


def test_switching_cudnn_off_holds_for_a_layer_that_is_compiled_already(calls):
    compiled, xs = compile(small("relu")), rand(5, 2, 3)
    for is_enabled, count in [(True, 1), (False, 1), (True, 2)]:
        with torch.backends.cudnn.flags(enabled=is_enabled):
            compiled(xs)
        assert calls["forward"] == count


def test_backward_runs_forward_again_if_the_reserve_was_too_large():
    with cudnn_stand_in.installed(reserve_bytes=2**20 + 2**12) as calls:
        oracle.agree(compile, small("relu"), (rand(5, 2, 3),))
    assert calls == {"forward": 2, "backward": 1}


@pytest.mark.parametrize("name", [pytest.param("gru", marks=pytest.mark.slow), "relu"])
def test_second_derivatives(name, calls):
    oracle.agree(compile, small(name), (rand(3, 2, 3),), order=2)
    assert calls["forward"]


def test_forward_mode_uses_the_loop(calls):
    layer, (xs, tangent) = small("gru"), rand(2, 5, 2, 3).detach()
    found, expected = (torch.func.jvp(f, (xs,), (tangent,)) for f in (compile(layer), layer))
    torch.testing.assert_close(found, expected)
    assert not calls


def test_forward_mode_over_a_backward_that_cudnn_would_run(calls):
    layer, xs, (seed, tangent) = small("relu"), rand(5, 2, 3), rand(2, 5, 2, 4).detach()

    def derivative(f):
        ys = f(xs)[0]
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(seed, tangent)
            return torch.autograd.forward_ad.unpack_dual(torch.autograd.grad(ys, xs, dual)[0])

    torch.testing.assert_close(*map(tuple, map(derivative, (compile(layer), layer))))
    assert calls["forward"]


@NEEDS_GPU
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("order", [1, 2])
def test_a_wide_layer_on_cuda(name, order):
    """Eager has second derivatives only without cuDNN."""
    layer, xs = LAYERS[name](400).double().cuda(), rand(9, 5, 3).detach().cuda().requires_grad_()
    compiled = tritongrad.compile(layer, fullgraph=True)
    assert "left to cuDNN" in str(tritongrad.explain(compiled, xs))

    def derivatives(f):
        level, inputs = tree_leaves(f(xs)), [xs, *layer.parameters()]
        for _ in range(order):
            loss = sum(y.sin().sum() for y in level)
            level = torch.autograd.grad(loss, inputs, create_graph=order > 1)
        return level

    found = derivatives(compiled)
    with torch.backends.cudnn.flags(enabled=False):
        torch.testing.assert_close(found, derivatives(layer))
