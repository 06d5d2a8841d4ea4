"""Sizes that vary become symbolic, so that one compilation serves them all."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import programs
import tritongrad
from support import oracle
from support.samples.python_programs import PROGRAMS
from support.targets import rand
from tritongrad.driver import call_to_programs


@pytest.fixture
def compiles(monkeypatch):
    graphs, make = [], call_to_programs.Graph

    def counted(*args):
        graphs.append(make(*args))
        return graphs[-1]

    monkeypatch.setattr(call_to_programs, "Graph", counted)
    return graphs


SIZES = [(5, 3), (6, 3), (6, 6), (2, 7), (9, 2)]


@pytest.mark.slow_kernels
@pytest.mark.parametrize(
    "name", ["lstm", "norm_gru", "spiking", "selective_scan", "crf", "token_rnn", "gated_norm"]
)
def test_lengths_and_batch_sizes_cost_three_compiles(target, compiles, name):
    fn = getattr(programs, name)
    rest = programs.SIZES[name]["tiny"][2:]
    sizes = [(t + 1, b) for t, b in SIZES]
    target.agree(fn, *[programs.ARGUMENTS[fn](*size, *rest) for size in sizes])
    assert len(compiles) == 3


@pytest.mark.slow
def test_twenty_sizes_launch_the_same_kernels(audit, compiles):
    lstm = tritongrad.compile(programs.lstm, target="triton", fullgraph=True)
    for t, b in zip(range(2, 22), [2, 3, 17, 4] * 5, strict=True):
        before = len(audit.launches)
        lstm(*programs.ARGUMENTS[programs.lstm](t, b, 16)).sum().backward()
        assert len(audit.launches) - before <= 12
    assert len(compiles) == 2 and audit.syncs == 0


@pytest.mark.parametrize(("dynamic", "count"), [(True, 1), (None, 2), (False, 3)])
def test_dynamic_forces_it(compiles, dynamic, count):
    def fn(x):
        return x.softmax(0).sum(1) / x.shape[0]

    options = {"target": "reference", "fullgraph": True, "dynamic": dynamic}
    oracle.agree(
        lambda fn: tritongrad.compile(fn, **options), fn, *[(rand(n, 3),) for n in (4, 5, 6)]
    )
    assert len(compiles) == count


ONLY_OF_LENGTH_SIX = {"columns", "index_that_python_needs"}
# Each has a loop that is unrolled, or a tuple with an item for each row.
NEED_THE_LENGTH = {
    "pieces_kept_in_a_variable",
    *("appended_tensor_is_written_in_place", "two_names_for_one_result"),
    "double_buffering_with_a_third_name",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_python_control_flow_over_a_symbolic_length(compiles, name):
    def compile(fn):
        return tritongrad.compile(fn, target="reference", fullgraph=True, dynamic=True)

    lengths = 6, 6 if name in ONLY_OF_LENGTH_SIX else 12
    oracle.agree(compile, PROGRAMS[name][0], *[(rand(n, 3), rand(3)) for n in lengths])
    assert len(compiles) == (2 if name in NEED_THE_LENGTH else 1)


WITH_SIZES = {
    "arithmetic": lambda x: x / x.shape[0] + x * x.shape[1] ** -0.5 + 1 / len(x) + len(x) % 3,
    "returned": lambda x: (x.shape, x.shape[0] * 2, x[1:], x.T, x[-1]),
    "views_of_one_result": lambda x: ((y := x * 2)[1:], y.T),
    "slices": lambda x: x[1:-1].sum(0) + x[-3:].sum(0) + x[::2].sum(0) + x[: len(x) // 2].sum(0),
    "reshapes": lambda x: x.T.reshape(-1).sin().view(x.shape) + x.flatten()[3],
    "joins": lambda x: F.pad(torch.cat([x, x.flip(0)]), (1, 2)).roll(-1, 0),
    "positions": lambda x: (x * torch.arange(len(x))[:, None]).tril() + torch.eye(*x.shape),
    "statistics": lambda x: (x.var(0), x.mean(), x.max(0), F.layer_norm(x, x.shape[1:])),
    "externs": lambda x: x.cumsum(0) + x.sort(1)[0] + x.lgamma(),
    "matmul": lambda x: (x @ x.T).softmax(-1) @ x,
    "writes": lambda x: x.clone().index_fill_(0, torch.tensor(1), 2.0)[1:].mul_(3),
    "scan": lambda x: tritongrad.scan(lambda h, r: (h.sin() + r, h), x[0], x, reverse=True),
}


@pytest.mark.parametrize("name", WITH_SIZES)
def test_programs_that_compute_with_sizes(target, compiles, name):
    calls = [(rand(rows, columns),) for rows, columns in ((7, 5), (8, 8), (11, 4), (9, 6))]
    oracle.agree(lambda fn: target.compile(fn, dynamic=True), WITH_SIZES[name], *calls)
    assert len(compiles) == 1


# Each with the compilations that three pairs of shapes take.
RELATED_SIZES = {
    "reshape": (lambda x, y: x.flatten().reshape(y.shape) + y, 1),
    "flatten": (lambda x, y: x.flatten() @ y.flatten(), 1),
    "index_add": (lambda x, y: x.index_add(0, torch.arange(len(y)) % 2, y), 1),
    "branch": (lambda x, y: x + 1 if x.sum() > 0 else y * 2, 1),
    "cond": (lambda x, y: tritongrad.cond(x.sum() > 0, x.sin, y.cos), 1),
    "scan": (lambda x, y: tritongrad.scan(lambda h, row: (row.sin(), h), x[0], y), 1),
    "quotient": (lambda x, y: x.view(len(x), -1, 2).sum(2) * y[:, :1], 2),
    "halves": (lambda x, y: x[::2] + x[1::2] * y.mean(), 3),
}


@pytest.mark.parametrize("name", RELATED_SIZES)
def test_sizes_that_agree_only_by_a_guard(compiles, name):
    fn, count = RELATED_SIZES[name]
    options = {"target": "reference", "fullgraph": True, "dynamic": True}
    calls = [(rand(*shape), rand(*shape)) for shape in ((4, 6), (8, 6), (6, 10))]
    oracle.agree(lambda fn: tritongrad.compile(fn, **options), fn, *calls)
    assert len(compiles) == count


@pytest.mark.slow_kernels
def test_second_derivatives(target, compiles):
    def fn(xs, w):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h @ w + x)
        return h

    target.agree(fn, *[(rand(t, t - 1, 2), rand(2, 2)) for t in (3, 4, 5)], order=2)
    assert len(compiles) == 2


def test_python_may_branch_on_a_size(compiles):
    def fn(x):
        return x.sin() if len(x) > 5 else x.squeeze().cos()

    compile = lambda fn: tritongrad.compile(fn, target="reference", fullgraph=True, dynamic=True)  # noqa: E731
    oracle.agree(compile, fn, *[(rand(n, 2),) for n in (7, 3, 8, 4, 1, 0, 6)])
    assert len(compiles) == 4


def test_sizes_that_must_agree_are_checked():
    compiled = tritongrad.compile(lambda x, y: x + y, target="reference", dynamic=True)
    compiled(torch.ones(4), torch.ones(4))
    assert compiled(torch.ones(5), torch.ones(1)).shape == (5,)
    with pytest.raises(RuntimeError, match=r"size|broadcast"):
        compiled(torch.ones(5), torch.ones(4))


def test_slices_and_transposes_of_any_size(target, compiles):
    data = torch.randn(40, 30, dtype=torch.float64)
    calls = [(data[:t, :b].requires_grad_(), rand(b, t).T.detach()) for t, b in SIZES]
    oracle.agree(lambda fn: target.compile(fn, dynamic=True), lambda x, y: (x * y).sum(0), *calls)
    assert len(compiles) == 1


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(9, 4), nn.Conv1d(4, 4, 3, padding=1)
        self.norm, self.gru = nn.BatchNorm1d(4), nn.GRU(4, 4, batch_first=True)
        self.attend = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)

    def forward(self, tokens):
        x = self.norm(self.conv(self.embed(tokens).mT).tanh()).mT
        return self.attend(self.gru(x)[0]).sin()


@pytest.mark.slow_kernels
def test_layers(target, compiles):
    calls = [(torch.randint(9, size),) for size in SIZES]
    target.agree(Layers().double(), *calls)
    assert len(compiles) == 3


def test_the_backend_takes_dynamos_symbolic_sizes(compiles):
    def fn(x):
        return x.view(x.shape[0] * x.shape[1]).cos() * x.shape[0]

    torch.compiler.reset()
    oracle.agree(
        lambda fn: torch.compile(fn, backend="tritongrad"),
        fn,
        *[(rand(*size),) for size in SIZES * 2],
    )
    assert len(compiles) <= 4


def test_a_cells_width_stays_constant_so_that_it_stays_one_kernel():
    lstm = tritongrad.compile(programs.lstm, target="triton", fullgraph=True)
    for width in (16, 32):
        lstm(*programs.ARGUMENTS[programs.lstm](3, 2, width))
    report = tritongrad.explain(lstm, *programs.ARGUMENTS[programs.lstm](4, 2, 32))
    assert not any(launch.in_host_loop for launch in report.launches)


def test_too_many_compiles_name_the_guard():
    fn = tritongrad.compile(lambda x: x.unbind()[-1], target="reference")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in range(2, 22):
            fn(torch.ones(n))
    (warning,) = caught
    assert warning.category is tritongrad.RecompileWarning and "x.shape[0] ==" in str(
        warning.message
    )
