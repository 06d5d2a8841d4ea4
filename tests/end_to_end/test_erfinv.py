"""`erfinv`, which is the manual's example of how to add an op."""

import math
import re
from pathlib import Path

import pytest
import torch

import tritongrad
from support.targets import Target


def quantiles(h, us):
    """Each step draws from a normal distribution by its inverse CDF."""
    for u in us:
        h = torch.distributions.Normal(h * 0.5, 1.0, validate_args=False).icdf(u)
    return h


def arguments():
    h, us = torch.randn(5, dtype=torch.float64), torch.rand(3, 5, dtype=torch.float64)
    return h.requires_grad_(), (us * 0.98 + 0.01).requires_grad_()


def test_a_loop_with_it_is_one_kernel_each_way():
    report = tritongrad.explain(tritongrad.compile(quantiles, target="triton"), *arguments())
    assert report.externs == [] and len(report.launches) == 2


def test_it_agrees_with_eager_to_second_order(target):
    target.agree(quantiles, arguments(), order=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_ptx_is_accurate_up_to_the_poles(dtype, audit):
    gaps = torch.logspace(math.log10(torch.finfo(dtype).eps / 2), 0, 60, dtype=torch.float64)
    x = torch.cat([gaps, 1 - gaps, torch.tensor([1.5, math.inf, math.nan])]).to(dtype)
    x = torch.cat([x, -x])
    found, expected = Target("triton").compile(torch.erfinv)(x), x.double().erfinv().to(dtype)
    rtol = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, expected, rtol=rtol, atol=0, equal_nan=True)
    assert audit.launches


def test_the_recipe_shows_lines_that_are_in_the_source():
    root = Path(__file__).parents[2]
    page = (root / "docs" / "extending.md").read_text()
    diffs = re.findall(r"```diff\n--- (\S+)\n(.*?)```", page, re.DOTALL)
    assert len(diffs) == 4
    for path, diff in diffs:
        assert {*re.findall(r"(?m)^\+(.*)", diff)} <= {*(root / path).read_text().splitlines()}, (
            path
        )
