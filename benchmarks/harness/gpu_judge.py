"""Tells a wrong result from rounding, by how much rounding moves eager's own result."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from harness.gpu_scheduler import Result
from support.oracle import TOLERANCE


class _Rounding(NamedTuple):
    nudge: float  # the relative change of the inputs that stands for rounding in another way
    ceiling: float  # an allowance above this would let real faults through


# A GPU's approximate functions, such as `exp`, are off by about the nudge of float32.
_ROUNDING = {torch.float32: _Rounding(2e-6, 0.05), torch.bfloat16: _Rounding(2**-8, 0.25)}
_MARGIN = 4  # times eager's own error


def converted(x: Any, dtype: torch.dtype, device: str | None = None) -> Any:
    """A copy of a tensor or a module, with its floating-point numbers in `dtype`."""
    if isinstance(x, nn.Module):
        return copy.deepcopy(x).to(device=device, dtype=dtype)
    if not isinstance(x, Tensor):
        return x
    kind = dtype if x.is_floating_point() else x.dtype
    return x.detach().to(device=device, dtype=kind, copy=True).requires_grad_(x.requires_grad)


def cotangent(y: Tensor, number: int = 0) -> Tensor:
    """Random, and the very same numbers in every type."""
    generator = torch.Generator(y.device).manual_seed(number + 1)
    return torch.randn(y.shape, generator=generator, device=y.device).bfloat16().to(y.dtype)


def observe(fn: Callable[..., Any], args: Sequence[Any], owner: Any = None) -> dict[str, Tensor]:
    """The outputs and then the gradients, by name. `owner` is the module that `fn` runs, if any."""
    inputs = {f"argument {i}": x for i, x in enumerate(args) if isinstance(x, Tensor)}
    if isinstance(owner, nn.Module):
        inputs |= dict(owner.named_parameters())
    wrt = {name: x for name, x in inputs.items() if x.requires_grad}
    outputs = pytree.tree_leaves(fn(*args))
    seen = {f"output {i}": y.detach() for i, y in enumerate(outputs)}
    gradients = [None] * len(wrt)
    if live := [y for y in outputs if y.requires_grad]:
        cotangents = [cotangent(y, i) for i, y in enumerate(live)]
        gradients = torch.autograd.grad(live, [*wrt.values()], cotangents, allow_unused=True)
    for (name, x), gradient in zip(wrt.items(), gradients, strict=True):
        seen[f"the gradient of {name}"] = torch.zeros_like(x) if gradient is None else gradient
    return seen


def _distances(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """Relative, by the norm and by the worst element. A NaN matches only a NaN."""
    actual, expected = (x.detach().to_dense().double() for x in (actual, expected))
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return 0.0, 0.0
    apart = (actual - expected).masked_fill_(same, 0).abs_()
    if not apart.isfinite().all():
        return math.inf, math.inf
    scale = expected.nan_to_num(0, 0, 0).abs_()
    return (
        float(apart.norm() / scale.norm().clamp(min=1e-30)),
        float(apart.max() / scale.max().clamp(min=1e-30)),
    )


class Judge:
    """Holds what eager makes of one call. The costly runs are made only if they are needed."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], dtype: torch.dtype) -> None:
        self.fn, self.args, self.dtype = fn, args, dtype
        self.eager = self._run(args, dtype)

    def _run(self, args: Sequence[Any], dtype: torch.dtype) -> dict[str, Tensor]:
        fn = converted(self.fn, dtype)
        return observe(fn, [converted(x, dtype) for x in args], fn)

    @functools.cached_property
    def _exact(self) -> dict[str, Tensor]:
        return self._run(self.args, torch.float64)

    @functools.cached_property
    def _nudged(self) -> dict[str, Tensor]:
        """Eager's error may be small by luck, so it is drawn a second time."""
        args = [converted(x, torch.float32) for x in self.args]
        for i, x in enumerate(args):
            if isinstance(x, Tensor) and x.is_floating_point():
                x.detach().mul_(1 + _ROUNDING[self.dtype].nudge * cotangent(x, 100 + i))
        return self._run(args, self.dtype)

    def verdict(self, found: Sequence[Tensor]) -> Result:
        """Raises AssertionError if `found`, in the order of `observe`, is wrong. It is "undecided"
        if it differs from eager, but eager is itself too far from float64 to say who is right."""
        assert len(found) == len(self.eager), f"{len(found)} results, not {len(self.eager)}"
        errors = {name: self._error(name, x) for name, x in zip(self.eager, found, strict=True)}
        if unknown := [name for name, error in errors.items() if error is None]:
            return {"status": "undecided", "detail": f"rounding swamps {', '.join(unknown)}"}
        return {"status": "ok", "error": max(errors.values())}

    def _error(self, name: str, actual: Tensor) -> float | None:
        eager = self.eager[name]
        kinds = [(x.dtype, tuple(x.shape)) for x in (actual, eager)]
        assert kinds[0] == kinds[1], f"{name} is {kinds[0]}, and eager's is {kinds[1]}"
        close = TOLERANCE[self.dtype] if eager.is_floating_point() else 0
        apart = _distances(actual, eager)
        if max(apart) <= close:
            return apart[0]
        errors, *own = (
            _distances(x, self._exact[name]) for x in (actual, eager, self._nudged[name])
        )
        allowed = [max(close, _MARGIN * max(pair)) for pair in zip(*own, strict=True)]
        ceiling = _ROUNDING[self.dtype].ceiling
        for i, measure in enumerate(["in norm", "in its worst element"]):
            assert apart[i] <= close or errors[i] <= allowed[i] or allowed[i] > ceiling, (
                f"{name} is off by {errors[i]:.1e} {measure}; rounding explains {allowed[i]:.1e}"
            )
        # Only the norm must be decided. One element may rightly be far off, as when rounding moves
        # a spike across its threshold.
        return min(apart[0], errors[0]) if apart[0] <= close or errors[0] <= ceiling else None
