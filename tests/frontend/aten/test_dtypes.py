"""Every dtype, and the values at which floating point and torch's conventions bite."""

import pytest
import torch
import torch.nn.functional as F

import tritongrad
from support.samples.catalogue import CATALOGUE, ELEMENTWISE, sample
from support.targets import leaf, rand

INF, NAN = float("inf"), float("nan")
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("name", CATALOGUE)
def test_float32(target, name):
    fn, *kinds = CATALOGUE[name]
    target.agree(fn, [sample(kind, torch.float32) for kind in kinds])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "name",
    [
        *("tanh", "gelu", "mul", "div", "scalars", "where", "cast", "sum_dim", "amax", "max_dim"),
        *("softmax", "layer_norm", "linear", "cat", "embedding", "index_add", "cross_entropy"),
    ],
)
def test_half_precision(target, name, dtype):
    fn, *kinds = CATALOGUE[name]
    target.agree(fn, [sample(kind, dtype) for kind in kinds])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_half_precision_loop(target, dtype):
    def fn(h, xs, w):
        return tritongrad.scan(lambda h, x: (torch.tanh(h @ w / 4 + x), h), h, xs)

    target.agree(
        fn, (rand(3, 16, dtype=dtype), rand(3, 3, 16, dtype=dtype), rand(16, 16, dtype=dtype))
    )


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_narrow_types_accumulate_wide(target, dtype):
    def fn(x, scale, levels):
        return x.mean(), (x / 64).sum(), x / 64 * scale, (x > 0).sum(), levels.sum()

    x = (40 + 8 * torch.rand(3000)).to(dtype).requires_grad_()
    target.agree(fn, (x, leaf([1.5], dtype), torch.full((300,), 100, dtype=torch.int8)))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic(target, dtype):
    def fn(a, b):
        rounding = a // b, a % b, torch.div(a, b, rounding_mode="trunc"), a.fmod(b), a / b
        bits = a & b, a | b, a ^ b, ~a, a << 2, a >> b.abs(), a < b, a.sign(), a.abs()
        rest = a * b * 9 - a, -a, a**2, a.clamp(1, 5), torch.maximum(a, b), a.float().to(a.dtype)
        return *rounding, *bits, *rest, a.sum(), a.prod(), a.amax(), a.argmin(), a.flip(0)

    a, b = torch.tensor([7, -7, 7, -7, -6, 0, -1]), torch.tensor([2, 2, -2, -2, 3, -5, 9])
    target.agree(fn, (a.to(dtype), b.to(dtype)))


def test_integer_matmul(target):
    a, b = torch.randint(-9, 9, (3, 20)), torch.randint(-9, 9, (20, 5))
    assert torch.equal(target.compile(torch.mm)(a, b), (a[..., None] * b).sum(1))


def test_booleans(target):
    def fn(a, b):
        logic = a & b, a | b, a ^ b, ~a, a + b, a * b, a == b, a > b, torch.logical_and(a, b * 2.0)
        return *logic, a.any(), a.all(), a.sum(), a.amax(), a[b.long()], torch.where(a, b, a), a * 2

    target.agree(fn, (torch.tensor([True, True, False, False]), torch.tensor([True, False] * 2)))


def test_promotion(target):
    def fn(half, double, whole):
        return half * double[0], half + whole, whole * 0.5, half * double, whole > 0.5, half > 0.1

    target.agree(fn, (leaf([0.1, 3], torch.float16), rand(2), torch.tensor([0, 1])), tol=4e-3)


def test_python_floats_keep_double_precision(target):
    def fn(x, rate):
        return x * 0.1, x * rate + 1 / 3, (x * 1e-60) * 1e60, torch.full_like(x, rate), x > 0.1

    target.agree(fn, (leaf([0.1, 2.0]), 0.7), (rand(2), 1 + 2**-30), tol=1e-13)


def test_the_sign_of_zero(target):
    target.agree(lambda x: (1 / -x, 1 / (x * -0.0), 1 / (x + 0.0)), (torch.tensor([0.0, -0.0]),))


def test_nan_wins_in_max_and_min(target):
    def fn(x, y):
        pointwise = torch.maximum(x, y), torch.minimum(y, x), x.clamp(-1, 1), x.relu()
        return *pointwise, x.amax(1), x.amin(1), x.argmax(1), x.argmin(1), *x.max(1), x.logsumexp(1)

    x = torch.tensor([[NAN, 1, 5], [1, INF, NAN], [4, -3, 4], [-INF] * 3, [INF] * 3])
    target.agree(fn, (x, x.flip(0, 1)))


@pytest.mark.parametrize(
    "name",
    [
        *("abs", "relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "logsigmoid"),
        *("leaky_relu", "hardtanh", "relu6", "hardswish", "hardshrink", "softshrink", "sigmoid"),
        *("tanh", "sign", "floor", "round"),
    ],
)
def test_kinks_and_overflows(target, name):
    points = [0.0, 0.5, -0.5, 1.0, -1.0, 2.5, 3.0, -3.0, 6.0, 25.0, 800.0, -800.0]
    target.agree(ELEMENTWISE[name][0], (leaf(points),))


def test_hardsigmoid(target):
    """In float32 only: torch's float64 gradient has a float32 sixth in it."""
    target.agree(F.hardsigmoid, (leaf([-4.0, -3.0, 0.5, 3.0, 4.0], torch.float32),))
    target.gradcheck(F.hardsigmoid, rand(4))


def test_ties_and_zeros(target):
    def fn(x):
        ties = x.amax(1), x.max(1).values, x.min(), torch.maximum(x, x[:1]), x.clamp(0, 2)
        return *ties, x.prod(1), x.norm(dim=1), x.std(1), x.pow(x + 1)

    target.agree(fn, (leaf([[2.0, 2.0, 0.0], [0.0, 0.0, 0.0], [1.0, 0.0, 0.0]]),))


def test_the_second_derivative_of_a_product_with_zeros(target):
    target.agree(lambda x: x.prod(1), (leaf([[2.0, 3.0, 0.0], [0.0, 0.0, 5.0]]),), order=2)


def test_saturated_probabilities(target):
    target.agree(
        F.binary_cross_entropy,
        (leaf([0.0, 1.0, 0.0, 1.0]), torch.tensor([0.0, 1, 1, 0]).double()),
        tol=1e-6,
    )


def test_empty_tensors(target):
    def fn(x, w):
        return x.sum(0), (x @ w).exp(), x.T @ x, torch.cat([x, w]), x.softmax(0), x.prod()

    target.agree(fn, (rand(0, 3), rand(3, 3)))


def test_autocast(target):
    def fn(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            return tritongrad.cond(x.sum() > 0, lambda: x @ w, lambda: (x @ w).sin()) @ w

    target.agree(fn, (rand(2, 3, dtype=torch.float32), rand(3, 3, dtype=torch.float32)), tol=3e-2)
