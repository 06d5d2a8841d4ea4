"""Eager PyTorch as the oracle for a compiler: same outputs, gradients and side effects."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

Compiler = Callable[[Any], Callable[..., Any]]

TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def agree(
    compile: Compiler,
    fn: Callable[..., Any],
    *calls: Sequence[Any],
    order: int = 1,
    tol: float | None = None,
) -> None:
    """Compile `fn` once, then assert that each call matches eager up to derivative `order`."""
    assert calls, "give at least one tuple of arguments"
    twin = copy.deepcopy(fn) if isinstance(fn, torch.nn.Module) else fn
    compiled = compile(twin)
    for number, args in enumerate(calls):
        expected = _observe(fn, fn, args, order)
        actual = _observe(compiled, twin, args, order)
        assert actual.keys() == expected.keys(), f"{sorted(actual)} != {sorted(expected)}"
        for name, value in expected.items():
            assert_same(actual[name], value, f"call {number}, {name}", tol)


def assert_same(actual: Any, expected: Any, what: str, tol: float | None = None) -> None:
    """Compare shape, dtype and values; the tolerance scales with the largest finite value."""
    if not isinstance(expected, torch.Tensor):
        is_equal = actual is None if expected is None else actual == expected
        assert is_equal, f"{what}: {actual!r} != {expected!r}"
        return
    assert isinstance(actual, torch.Tensor), f"{what}: expected a tensor, got {type(actual)}"
    actual, expected = actual.detach().to_dense(), expected.detach().to_dense()
    rtol = atol = 0.0
    if expected.is_floating_point():
        rtol = TOLERANCE[expected.dtype] if tol is None else tol
        finite = expected[expected.isfinite()].abs()
        atol = rtol * max(float(finite.max()) if finite.numel() else 0.0, 1e-3)
    torch.testing.assert_close(
        actual, expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda m: f"{what}: {m}"
    )


def _observe(
    call: Callable[..., Any], owner: Any, args: Sequence[Any], order: int
) -> dict[str, Any]:
    """Everything a caller can see of one call, by name."""
    args = copy.deepcopy(tuple(args))  # keeps strides and aliasing between arguments
    inputs = {f"argument {i}": x for i, x in enumerate(pytree.tree_leaves(args))}
    if isinstance(owner, torch.nn.Module):
        inputs |= dict(owner.named_parameters()) | dict(owner.named_buffers())
    inputs = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
    wrt = {name: x for name, x in inputs.items() if x.requires_grad}

    level = pytree.tree_leaves(call(*args))
    seen: dict[str, Any] = {f"output {i}": y for i, y in enumerate(level)}
    seen |= {f"{name} afterwards": x.detach().clone() for name, x in inputs.items()}
    for n in range(1, order + 1 if wrt else 0):
        level = _gradients(level, list(wrt.values()), again=n < order)
        if n > 1:  # whether a flat derivative is zeros or None varies among torch's own formulas
            level = [*map(_or_zeros, level, wrt.values())]
        seen |= {f"order-{n} gradient of {name}": g for name, g in zip(wrt, level, strict=True)}
    return seen


def _gradients(ys: list[Any], xs: list[torch.Tensor], again: bool) -> list[Any]:
    """Pull a fixed random cotangent back from `ys`. What it does not reach gets None."""
    live = [(i, y) for i, y in enumerate(ys) if isinstance(y, torch.Tensor) and y.requires_grad]
    if not live:
        return [None] * len(xs)
    cotangents = [
        torch.randn(y.shape, generator=torch.Generator().manual_seed(i), device="cpu").to(y)
        for i, y in live
    ]
    grads = torch.autograd.grad(
        [y for _, y in live], xs, cotangents, create_graph=again, allow_unused=True
    )
    return list(grads)


def _or_zeros(gradient: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(x) if gradient is None else gradient
