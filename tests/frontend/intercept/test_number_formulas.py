"""A 0-d tensor, or a number that the program computes, where torch or NumPy wants a number."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tritongrad
from support import oracle
from support.targets import Target, rand

REFERENCE = Target("reference")


def compilations(fn, *calls, **options):
    compiled = REFERENCE.compile(fn)
    oracle.agree(lambda _: compiled, fn, *calls, **options)
    return compiled._compiles


OPERANDS = {
    "alpha": lambda x, r: torch.add(x, x.sin(), alpha=r).sub_(x, alpha=r).add(2, alpha=r),
    "value": lambda x, r: torch.addcmul(x, x, x, value=r).addcdiv_(x, x.exp(), value=r),
    "full": lambda x, r: (x * torch.full((3,), r), torch.full_like(x, r), x.new_full([2], r)),
    "fill": lambda x, r: x * x.clone().fill_(r),
    "clamp": lambda x, r: x.clamp(0, r) + x.clamp(min=-r, max=1) + x.clamp(-r, r),
    "linspace": lambda x, r: x * torch.linspace(0, r, 3) + torch.linspace(r, 2, 1),
    "slopes": lambda x, r: F.leaky_relu(x, r) + F.elu(x * 1, r, inplace=True) + F.softplus(x, r),
    "matmul": lambda x, r: torch.addmv(x, x.outer(x), x, beta=r, alpha=r),
    "computed": lambda x, r: x.add(x, alpha=x.detach().mean() * r),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERANDS)
def test_a_tensor_as_a_number(name):
    calls = [(rand(3, dtype=torch.float32), torch.tensor(r)) for r in (0.5, 0.25, 2.0)]
    assert compilations(OPERANDS[name], *calls, order=2) == 1


def test_integers_stay_integers():
    def fn(x, n):
        return x.add(x, alpha=n), torch.full((2,), n), torch.arange(n, n + 3)

    assert compilations(fn, *((torch.arange(3), torch.tensor(n)) for n in (2, 5))) == 1


def test_one_that_requires_grad_is_rejected_as_in_eager():
    for fn in OPERANDS["alpha"], REFERENCE.compile(OPERANDS["alpha"]):
        with pytest.raises(TypeError):
            fn(rand(3), rand())


@pytest.mark.slow_kernels
def test_in_a_loop(target):
    def fn(xs, rate):
        h = torch.full(xs.shape[1:], rate, dtype=xs.dtype)
        for t, x in enumerate(xs):
            h = F.leaky_relu(h.add(x, alpha=0.9**t), rate).addcmul(x, x, value=-np.log1p(t))
        return h

    args = rand(12, 3), torch.tensor(0.25)
    target.agree(fn, args, (rand(12, 3), torch.tensor(0.5)))
    report = Target("triton:sm_90").explain(fn, *args)
    assert [x.schedule for x in report.schedules] == ["resident"] * 2 and not report.unrolled


SIZES = {
    "size": lambda x, n: x.sum() + torch.zeros(2, n),
    "computed": lambda x, n: x.sum() + torch.ones(2 * n + 1) + torch.arange(int(n) * 2 + 1),
    "view": lambda x, n: x.repeat(n.item()).view(n, -1),
    "list": lambda x, n: [abs, abs, torch.sin, torch.cos][n](x),
    "range": lambda x, n: sum([torch.sin, torch.cos, torch.tanh][i](x) for i in range(n)),
}


@pytest.mark.parametrize("name", SIZES)
def test_a_tensor_as_a_size_is_guarded(name):
    assert compilations(SIZES[name], *((rand(3), torch.tensor(n)) for n in (2, 3, 2))) == 2


def test_a_write_to_such_a_tensor_is_noticed():
    width = torch.tensor(2)
    compiled = REFERENCE.compile(lambda: torch.zeros(width))
    assert len(compiled()) == 2
    width.data.fill_(5)
    assert len(compiled()) == 5


def test_a_size_from_the_data_is_still_refused():
    with pytest.raises(tritongrad.CaptureError):
        REFERENCE.compile(lambda x: torch.zeros(x.argmax()))(torch.arange(3.0))


NUMPY = {
    "functions": lambda v: np.log(v) + np.sqrt(v) * np.exp(-v) + np.arctan2(v, 2) + np.square(v),
    "no errors": lambda v: (1 / np.abs(v), np.float64(2) / v, np.log(v) ** 1.5, np.power(v, -1)),
    "choices": lambda v: (np.clip(v, 0.1, 2), np.maximum(v, 1), np.floor(v), np.isfinite(v)),
    "float32": lambda v: np.float32(v) * 0.1 + 1e-9,
    "integers": lambda v: np.int64(7) // int(v > 1) + np.minimum(int(v > 0), 3),
    "classes": lambda v: (isinstance(np.exp(v), np.floating), type(np.exp(v).item()) is float),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", NUMPY)
def test_numpy_on_an_item(name):
    def fn(x):
        return NUMPY[name](x.item())

    compiled = REFERENCE.compile(fn)
    for value in 0.7, 3.0, 0.0, -1.0, math.inf:
        x = torch.tensor(value, dtype=torch.float64)
        np.testing.assert_allclose(compiled(x), np.array(fn(x), float), rtol=1e-14)
    assert compiled._compiles == 1 and type(compiled(x)) is type(fn(x))
