"""torch.compile(backend="tritongrad"), and our combinators under other backends."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map, scan
from torch.utils.checkpoint import checkpoint

import tritongrad
from support import oracle
from support.targets import leaf, rand
from tritongrad.driver.executable import Executable


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def compile(target):
    options = {"target": target.name, "fullgraph": True}
    return lambda fn: torch.compile(fn, backend="tritongrad", fullgraph=True, options=options)


def test_the_entry_point_needs_no_import():
    program = "import torch; print(torch.compile(torch.sin, backend='tritongrad')(torch.zeros(1)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "tensor([0.])\n"


@pytest.mark.slow_kernels
def test_a_model(compile):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 2)).double()
    oracle.agree(compile, model, *[(rand(batch, 3),) for batch in (5, 6, 7)])


def test_a_float_argument_that_changes(compile):
    oracle.agree(compile, lambda x, rate: x * rate, *[(rand(2), rate) for rate in (0.1, 0.2, 0.3)])


def torch_power(x, n):
    start = torch.tensor(0), torch.ones_like(x)
    return torch.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y * x), start)[1]


def test_torch_while_loop_from_a_constant_carry(compile):
    x = leaf(2.0)
    assert torch.autograd.grad(compile(torch_power)(x, torch.tensor(3)), x)[0] == 12


def test_torch_while_loop_of_no_trips(compile):
    x = leaf(2.0)
    (y,) = compile(lambda x: torch.while_loop(lambda y: y < 0, lambda y: (y * 3,), (x,)))(x)
    assert torch.autograd.grad(y, x)[0] == 1


def test_torch_cond(compile):
    def fn(x, w):
        return torch.cond(x.sum() > 0, lambda x: x.log() * w, lambda x: x.cos(), (x,))

    def plain(x, w):
        return x.log() * w if x.sum() > 0 else x.cos()

    calls = (leaf([1.0, 2.0]), rand(2)), (leaf([0.0, -2.0]), rand(2))
    oracle.agree(lambda _: compile(fn), plain, *calls)


@pytest.mark.parametrize("reverse", [False, True])
def test_torch_scan(compile, reverse):
    def program(scan):
        def fn(h, xs, w):
            return scan(lambda h, x: (torch.tanh(h @ w + x), h * x), h, xs, reverse=reverse)

        return fn

    calls = [(rand(2, 3), rand(steps, 2, 3), rand(3, 3)) for steps in (4, 5, 6)]
    oracle.agree(lambda _: compile(program(scan)), program(tritongrad.scan), *calls)


def test_torch_map(compile):
    compiled = compile(lambda xs, w: map(lambda x, w: (x * w).sin(), xs, w))
    oracle.agree(lambda _: compiled, lambda xs, w: (xs * w).sin(), (rand(3, 2), rand(2)))


def test_checkpoint(compile):
    def fn(x, w):
        return checkpoint(lambda x: (x @ w).sin(), x, use_reentrant=False)

    oracle.agree(compile, fn, (rand(2, 3), rand(3, 3)))


def test_an_autograd_function_keeps_its_backward(compile):
    class Step(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, slope):
            ctx.save_for_backward(x)
            ctx.slope = slope
            return (x > 0).to(x.dtype)

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0].sigmoid() * ctx.slope, None

    oracle.agree(compile, lambda x: Step.apply(x * 2, 3.0) * x, (rand(4),), order=2)


def test_results_alias_as_they_would_eagerly(compile):
    def fn(x):
        y = x * 2
        return y, y[0]

    y, row = compile(fn)(rand(2, 3))
    row.zero_()
    assert y[0].eq(0).all() and y[1].ne(0).all()


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "tritongrad"])
def test_our_combinators_are_a_graph_break_that_we_compile(backend, monkeypatch):
    ran, run = [], Executable.__call__
    monkeypatch.setattr(Executable, "__call__", lambda *a: ran.append(a[0].function) or run(*a))

    def cube(x):
        state = torch.tensor(0), torch.ones_like(x)
        return tritongrad.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * x), state)[1] + 0

    compiled = torch.compile(cube, backend=backend)
    for value in (2.0, 3.0):
        x = leaf(value)
        assert torch.autograd.grad(compiled(x), x)[0] == 3 * value**2
    assert sum(op.name == "while" for function in ran for op in function.ops) == 2


def test_a_compiled_function_under_torch_compile():
    inner = tritongrad.compile(lambda x: x.sin(), fullgraph=True)
    oracle.agree(
        lambda f: torch.compile(f, backend="aot_eager"), lambda x: inner(x * 2) + 1, (rand(3),)
    )


def test_an_unknown_option():
    with pytest.raises(Exception, match="unknown option of the tritongrad backend 'targt'"):
        torch.compile(torch.sin, backend="tritongrad", options={"targt": "triton"})(rand(1))
