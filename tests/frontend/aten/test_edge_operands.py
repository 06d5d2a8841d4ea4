"""Ops on the edges of what a tensor holds: no elements, one element, and neighbouring floats."""

import math

import pytest
import torch

import tritongrad
from support.oracle import agree


def compiled(fn):
    return tritongrad.compile(fn, target="reference", fullgraph=True)


def test_an_empty_tensor_has_no_values_for_a_shape_to_depend_on():
    def fn(x, stops):
        stops = stops[stops > x.min()]
        values, counts = torch.cat([stops, torch.tensor([])]).unique(return_counts=True)
        empty = values.tolist(), x[:, :0].tolist(), counts.nonzero()
        return x * (1 + len(stops)) + (counts > 1).any(), empty

    agree(compiled, fn, (torch.randn(2, 3, requires_grad=True), torch.zeros(0)))


def test_a_result_that_is_not_empty_is_not_made_up():
    with pytest.raises(tritongrad.CaptureError, match="bincount"):
        compiled(lambda x: x.bincount(minlength=3).unique())(torch.zeros(0, dtype=torch.int64))


def test_as_strided_gives_the_first_element_of_any_layout():
    def fn(x):
        y = (2 * x).t()[1:]
        y.as_strided((), ()).mul_(3)
        return y, x[1].as_strided((1, 1), (5, 7))

    agree(compiled, fn, (torch.randn(2, 3, requires_grad=True),))


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)]
)
def test_nextafter_is_exact(target, dtype):
    info = torch.finfo(dtype)
    least, scaled = info.tiny * info.eps, 2 * info.tiny / info.eps
    powers = torch.tensor([least, info.tiny, scaled, 1, info.max / 4], dtype=dtype)
    factors = torch.tensor([0.5, 1 - info.eps / 2, 1, 1 + info.eps, 1.7, 2, 3, 4], dtype=dtype)
    special = torch.tensor([0, math.inf, math.nan], dtype=dtype)
    x = torch.cat([powers.outer(factors).flatten(), special])
    x = torch.cat([x, -x])
    got, want = target.compile(lambda x: x[:, None].nextafter(x))(x), x[:, None].nextafter(x)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())
    assert not tritongrad.explain(torch.nextafter, x, x).externs
