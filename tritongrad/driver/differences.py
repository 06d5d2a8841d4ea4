"""How far one value of a compiled run is from the eager one, and whether rounding explains that."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritongrad.frontend.state.contents import same_value

# Relative to a tensor's largest entry. They leave room for sums of many terms, in any order.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
ABSENT = object()


class Row(NamedTuple):
    name: str
    error: float | None  # relative to eager's largest entry. None if they differ in kind.
    tolerance: float
    agrees: bool
    note: str = ""


def judge(name: str, actual: Any, expected: Any, least_tolerance: float) -> Row:
    """Compare two values. `least_tolerance` is that of the call's coarsest dtype."""
    if type(actual) is float and type(expected) is float:
        actual, expected = (torch.tensor(x, dtype=torch.float64) for x in (actual, expected))
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        if not same_value(actual, expected):
            return Row(name, None, 0.0, False, _contrast(*map(_describe, (actual, expected))))
        return Row(name, 0.0, 0.0, True, "None in both" if expected is None else "")
    for ours, eager in zip(_kind(actual), _kind(expected), strict=True):
        if ours != eager:
            return Row(name, None, 0.0, False, _contrast(ours, eager))
    tolerance = 0.0
    if expected.is_floating_point() or expected.is_complex():
        tolerance = max(TOLERANCES.get(expected.dtype.to_real(), 0.0), least_tolerance)
    gap, scale = distance(actual, expected), largest(expected)
    error = gap / scale if scale else math.inf if gap else 0.0
    note = ""
    if not (_numbers(actual).isfinite().all() and _numbers(expected).isfinite().all()):
        note = f"NaN or infinity in {'different places' if gap == math.inf else 'both'}"
    elif not scale and expected.numel():
        note = "zeros eagerly" if gap else "zeros in both"
    return Row(name, error, tolerance, error <= tolerance, note)


def distance(a: Tensor, b: Tensor) -> float:
    """The largest difference. A NaN is equal to a NaN, and infinitely far from all else."""
    x = _numbers(a)
    y = _numbers(b).to(x.device)
    gaps = (x - y).abs().nan_to_num(math.inf, math.inf)
    gaps = gaps.masked_fill((x == y) | (x.isnan() & y.isnan()), 0)
    gap = float(gaps.max()) if gaps.numel() else 0.0
    is_exact = not (a.is_floating_point() or a.is_complex())  # float64 rounds the largest integers
    return max(gap, float(not a.to_dense().equal(b.to_dense()))) if is_exact else gap


def largest(x: Tensor) -> float:
    """The largest magnitude among the finite entries of `x`."""
    return float(_numbers(x).abs().nan_to_num(0, 0).max()) if x.numel() else 0.0


def _numbers(x: Tensor) -> Tensor:
    device = x.device if x.is_cuda else "cpu"  # not every other device has float64
    return x.detach().to_dense().to(device, torch.complex128 if x.is_complex() else torch.float64)


def _kind(x: Tensor) -> list[str]:
    tracked = "requires grad" if x.requires_grad else "does not require grad"
    return [f"shape {list(x.shape)}", str(x.dtype), str(x.device), str(x.layout), tracked]


def _describe(x: Any) -> str:
    if isinstance(x, Tensor):
        return "a tensor" if _numbers(x).any() else "zeros"
    return "absent" if x is ABSENT else "an array" if isinstance(x, np.ndarray) else f"{x!r:.30}"


def _contrast(ours: str, eager: str) -> str:
    return f"{ours} compiled, but {eager} eagerly"
