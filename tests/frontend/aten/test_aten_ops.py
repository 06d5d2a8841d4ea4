"""Every op of the catalogue, against eager PyTorch and finite differences."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import tritongrad
from support import kernel_audit
from support.fake_cuda import needs_cuda_build
from support.samples.catalogue import CATALOGUE, sample
from support.targets import Target, leaf, rand

INF, NAN = float("inf"), float("nan")
aten = torch.ops.aten


def arguments(name, dtype):
    fn, *kinds = CATALOGUE[name]
    return fn, [sample(kind, dtype) for kind in kinds]


@pytest.mark.parametrize("name", CATALOGUE)
def test_values_and_gradients(target, name):
    fn, args = arguments(name, torch.float64)
    target.agree(fn, args)


@pytest.mark.slow
@pytest.mark.parametrize("name", CATALOGUE)
def test_values_and_gradients_in_tritons_interpreter(name):
    """That is what runs users' CPU tensors on the Triton target."""
    with kernel_audit.interpreting():
        Target("triton").agree(*arguments(name, torch.float64))


@pytest.mark.parametrize("name", CATALOGUE)
def test_gradients_match_finite_differences(name):
    fn, args = arguments(name, torch.float64)
    Target("reference").gradcheck(fn, *args)


@pytest.mark.parametrize("name", CATALOGUE)
def test_nothing_is_left_to_torch(name):
    fn, args = arguments(name, torch.float32)
    report = tritongrad.explain(fn, *args)
    assert not report.externs
    assert report.launches or report.library_calls


CHOICES = {
    "cummax": lambda x: x.cummax(-1),
    "cummin": lambda x: x.cummin(-1),
    "sort": lambda x: (x.sort(stable=True), x.sort(stable=True, descending=True)),
    "max_pool": lambda x: F.max_pool2d(x[None], 3, 2, 1, return_indices=True),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x[None], 2, return_indices=True),
    "bucketize": lambda x: torch.bucketize(x, x.new_tensor([0, 1, 1, INF])),
    "cumsum": lambda x: x.cumsum(-1),
    "avg_pool": lambda x: F.avg_pool1d(x, 2, padding=1, count_include_pad=False),
}


@pytest.mark.parametrize("name", CHOICES)
def test_ties_infinities_and_nans(target, name):
    x = leaf([[-INF, -INF, 1, 1, 0], [-INF, -INF, 1, 1, INF], [2, 2, NAN, 0, NAN]])
    target.agree(CHOICES[name], (x,))


def test_a_running_product_through_zeros(target):
    target.agree(lambda x: x.cumprod(1), (leaf([[2, 0, 3, 0, 5], [0, 1, 2, 3, 4]]),), order=2)


def test_running_totals_of_integers(target):
    fn = lambda mask: (mask.cumsum(1), mask.int().cumprod(0), mask.sort(stable=True))  # noqa: E731
    target.agree(fn, (torch.rand(2, 5) > 0.3,))


def test_a_long_axis_is_left_to_torch(target):
    target.agree(lambda x: x.cumsum(0), (rand(100),))
    assert tritongrad.explain(lambda x: x.cumsum(0), rand(100)).externs


def test_a_loop_that_sorts_and_accumulates_is_one_kernel(target):
    def fn(h, xs):
        return tritongrad.scan(lambda h, x: ((h * x).cumsum(1).sin(), h.topk(2).values), h, xs)

    args = rand(2, 4), rand(3, 2, 4)
    target.agree(fn, args)
    assert not any(launch.in_host_loop for launch in tritongrad.explain(fn, *args).launches)


def test_attention_with_a_row_that_sees_nothing(target):
    mask = torch.tensor([[True, False, True], [False] * 3, [True] * 3])
    qkv = [rand(1, 2, 3, 4) for _ in range(3)]
    target.agree(F.scaled_dot_product_attention, (*qkv, mask))


@needs_cuda_build
@pytest.mark.parametrize("form", ["flash", "efficient", "cudnn"])
def test_cudas_fused_attention_is_compiled(form):
    with FakeTensorMode():
        q = torch.randn(1, 2, 16, 16, device="cuda", dtype=torch.float16, requires_grad=True)
    op = getattr(aten, f"_scaled_dot_product_{form}_attention")
    options = (0.1, True) if form == "flash" else (None, True, 0.1, True)
    report = tritongrad.explain(lambda q: op(q, q, q, *options)[0], q)
    assert report.launches and not report.externs


def test_writes_through_windows(target):
    def double_first(x, size):
        x = x.clone()
        x.unfold(0, size, 3)[0].mul_(2)
        return x

    target.agree(double_first, (rand(7), 2), (rand(7), 3))
    with pytest.raises(tritongrad.CaptureError, match="unfold"):
        target.compile(double_first)(rand(7), 4)


def test_exponential_draws(target):
    draws = target.compile(lambda x: torch.empty_like(x).exponential_(2))(torch.zeros(4000))
    assert draws.min() > 0 and abs(draws.mean() - 0.5) < 0.03 and abs(draws.std() - 0.5) < 0.04


def test_integer_draws(target):
    draws = target.compile(lambda: torch.randint(-1, 3, (4000,)))()
    assert ((draws + 1).bincount() - 1000).abs().max() < 100


def test_a_draw_under_a_seed_that_is_then_undone_is_refused():
    def fn(x):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return F.dropout(x)

    with pytest.raises(tritongrad.CaptureError, match="the function has seeded"):
        tritongrad.compile(fn, fullgraph=True)(rand(3))


@pytest.mark.parametrize(
    "fn", [torch.linalg.svdvals, torch.linalg.eigvalsh, lambda x: torch.linalg.eigh(x)[0]]
)
def test_an_unused_result_of_an_extern_leaks_no_nan(target, fn):
    target.agree(fn, (torch.eye(3, dtype=torch.float64).requires_grad_(),))


def test_an_identity_too_large_for_a_byte():
    Target("reference").agree(lambda x: torch.eye(300, 257, dtype=x.dtype) @ x, (rand(257),))
