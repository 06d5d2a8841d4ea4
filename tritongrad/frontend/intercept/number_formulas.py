"""Formulas for the torch functions that want a Python number, where it is known only at run time.

    torch.add(x, y, alpha=rate)     becomes     x + y * rate
    F.dropout(x, p)                 becomes     x * (rand_like(x) >= p) / (1 - p)

The number may be a symbolic scalar or a 0-d tensor. Torch reads such a tensor with `.item()`, so it
gets no gradient, and one that requires grad is left for torch to reject.

A formula has the parameters of its function, and gets each such number as a symbolic scalar. It
returns NotImplemented to leave the call to torch, which then needs the number's value.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongrad.frontend.checks import emit, index_bounds
from tritongrad.frontend.intercept import scalar_arguments
from tritongrad.frontend.intercept.host_arguments import constants
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, class_of, is_on_host
from tritongrad.ir.types import compute_dtype

Formula = Callable[..., Any]


class _Rule(NamedTuple):
    formula: Formula
    signature: inspect.Signature
    numbers: tuple[str, ...]  # the parameters that take only a number
    is_in_place: bool


_RULES: dict[Any, _Rule] = {}


def _formula(names: str, *numbers: str) -> Callable[[Formula], Formula]:
    """Register a formula for the functions and methods `names`, and their in-place variants."""

    def register(formula: Formula) -> Formula:
        signature = inspect.signature(formula)
        for name in names.split():
            for owner in (torch, Tensor, F):
                for suffix in ("", "_"):
                    if function := getattr(owner, name + suffix, None):
                        is_in_place = (name + suffix).endswith("_")
                        _RULES[function] = _Rule(formula, signature, numbers, is_in_place)
        return formula

    return register


def call(func: Any, args: Any, kwargs: Any) -> Any:
    """The result of the call by its formula, or NotImplemented if it needs none or has none."""
    rule = _RULES.get(func)
    if not rule or not any(map(_is_unknown, (*args, *kwargs.values()))):
        return NotImplemented
    if "out" in kwargs or kwargs.get("requires_grad"):
        return NotImplemented
    try:
        given = rule.signature.bind(*args, **kwargs).arguments
    except TypeError:  # another overload
        return NotImplemented
    unknown = [name for name in rule.numbers if _is_unknown(given.get(name))]
    if not unknown or any(isinstance(x := given[k], Tensor) and x.requires_grad for k in unknown):
        return NotImplemented
    given |= {name: SymbolicScalar.of(given[name]) for name in unknown}
    given |= given.pop("options", {})
    target, is_in_place = next(iter(given.values())), given.pop("inplace", rule.is_in_place)
    if is_in_place and target.is_floating_point():  # backward may need the value that is to go
        given[next(iter(given))] = target.clone()
    result = rule.formula(**given)
    if not is_in_place or result is NotImplemented:
        return result
    return target.copy_(result) if result.shape == target.shape else NotImplemented


def _is_unknown(x: Any) -> bool:
    is_number = isinstance(x, Tensor) and not x.ndim and not x.is_complex()
    return is_number or isinstance(x, SymbolicScalar)


def _torch(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call torch with symbolic scalars as operands."""
    return scalar_arguments.call(function, args, kwargs)


def _on_floats(formula: Formula) -> Formula:
    """For a formula on floating-point tensors of one dtype. Half types compute in float32."""

    @functools.wraps(formula)
    def widened(**given: Any) -> Any:
        first, *others = given.values()
        tensors = [x for x in (first, *others) if isinstance(x, Tensor)]
        dtypes = {x.dtype for x in tensors if x.ndim} or {x.dtype for x in tensors}
        if len(dtypes) != 1 or not isinstance(first, Tensor):
            return NotImplemented
        if not (dtype := dtypes.pop()).is_floating_point:
            return NotImplemented
        wide = compute_dtype(dtype)
        result = formula(**{name: _cast(x, wide) for name, x in given.items()})
        return result if result is NotImplemented else result.to(dtype)

    return widened


def _cast(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, SymbolicScalar):
        return x.tensor(dtype)
    return x.to(dtype) if isinstance(x, Tensor) else x


def _holds(condition: Any, error: type[Exception], message: str) -> bool:
    """Whether to go on as if `condition` held. If only the program can tell, it checks."""
    if isinstance(condition, SymbolicScalar) and not is_on_host(condition):
        emit.require(condition.value, error, message, condition.sites)
        return True
    return bool(condition)


# Scaled sums


def _scaled_sum(input: Any, other: Any, alpha: Any, sign: int) -> Any:
    if isinstance(other, Tensor) and isinstance(input, Tensor):
        dtype = torch.result_type(input, other)
        if dtype.is_floating_point:
            wide = compute_dtype(dtype)
            return torch.add(input.to(wide), other.to(wide) * _cast(alpha, wide), alpha=sign).to(
                dtype
            )
        if class_of(alpha) is int and dtype != torch.bool:
            return torch.add(input, other * _cast(alpha, other.dtype), alpha=sign).to(dtype)
    elif isinstance(input, Tensor) and input.is_floating_point() and class_of(other):
        return _torch(torch.add, input, other * alpha * sign)
    return NotImplemented


@_formula("add", "alpha")
def _add(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return _scaled_sum(input, other, alpha, 1)


@_formula("sub subtract", "alpha")
def _sub(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return _scaled_sum(input, other, alpha, -1)


@_formula("addcmul", "value")
@_on_floats
def _addcmul(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return input + value * tensor1 * tensor2


@_formula("addcdiv", "value")
@_on_floats
def _addcdiv(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return input + value * tensor1 / tensor2


def _scaled_product(product: Any) -> Formula:
    def formula(input: Any, first: Any, second: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
        if not input.is_floating_point() or torch.is_autocast_enabled(input.device.type):
            return NotImplemented
        wide, result = compute_dtype(input.dtype), product(first, second)
        factor = SymbolicScalar.lift(beta).tensor(wide)
        start = torch.where(factor == 0, 0, input.to(wide)).expand(result.shape)  # NaN is ignored
        return (start * factor + result.to(wide) * _cast(alpha, wide)).to(input.dtype)

    return formula


for _name, _product in {"addmm": torch.mm, "addmv": torch.mv, "baddbmm": torch.bmm}.items():
    _formula(_name, "beta", "alpha")(_scaled_product(_product))


# Activations and losses


@_formula("leaky_relu", "negative_slope")
@_on_floats
def _leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Any:
    return torch.where(input > 0, input, input * negative_slope)


@_formula("elu", "alpha")
@_on_floats
def _elu(input: Any, alpha: Any = 1.0, inplace: bool = False) -> Any:
    return torch.where(input > 0, input, torch.where(input > 0, 0, input).expm1() * alpha)


@_formula("softplus", "beta", "threshold")
@_on_floats
def _softplus(input: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    is_linear = input * beta > threshold
    return torch.where(
        is_linear, input, torch.where(is_linear, 0, input * beta).exp().log1p() / beta
    )


@_formula("threshold", "threshold", "value")
@_on_floats
def _threshold(input: Any, threshold: Any, value: Any, inplace: bool = False) -> Any:
    return torch.where(input <= threshold, value, input)


@_formula("hardtanh", "min_val", "max_val")
def _hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Any:
    message = "min_val cannot be greater than max_val"
    if not input.is_floating_point() or not _holds(min_val <= max_val, ValueError, message):
        return NotImplemented
    low, high = (_cast(x, input.dtype) for x in (min_val, max_val))
    return torch.where(input <= low, low, torch.where(input >= high, high, input))


@_formula("softshrink", "lambd")
def _softshrink(input: Any, lambd: Any = 0.5) -> Any:
    if not input.is_floating_point() or not _holds(lambd >= 0, RuntimeError, "lambda must be >= 0"):
        return NotImplemented
    width = _cast(lambd, compute_dtype(input.dtype))
    return torch.where(input.abs() > width, input - input.detach().sign() * width, input * 0)


@_formula("scaled_dot_product_attention", "scale")
def _attention(query: Any, key: Any, value: Any, *, scale: Any = None, **options: Any) -> Any:
    if query.dtype not in (torch.float32, torch.float64):  # the product would be rounded
        return NotImplemented
    scaled, options = query * _cast(scale, query.dtype), constants(options)
    return F.scaled_dot_product_attention(scaled, key, value, scale=1.0, **options)


# Random draws


def _dropout_over(kept_axes: int | None, rank: int | None = None) -> Formula:
    def formula(input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
        message = "dropout probability has to be between 0 and 1"
        is_known = input.is_floating_point() and rank in (None, input.ndim)
        if not is_known or not _holds((p >= 0) & (p <= 1), ValueError, message):
            return NotImplemented
        if not training:
            return input
        wide = compute_dtype(input.dtype)
        shape = [n if axis < (kept_axes or input.ndim) else 1 for axis, n in enumerate(input.shape)]
        is_kept = torch.rand(shape, dtype=wide, device=input.device) >= _cast(p, wide)
        return (input * torch.where(is_kept, 1 / _cast(1 - p, wide), 0)).to(input.dtype)

    return formula


_RULES[F.dropout] = _Rule(_plain := _dropout_over(None), inspect.signature(_plain), ("p",), False)
for _rank in (1, 2, 3):
    _formula(f"dropout{_rank}d", "p")(_dropout_over(2, _rank + 2))


@_formula("normal", "std")
def _drawn_normal(mean: Any, std: Any, size: Any = None, **options: Any) -> Any:
    if size is not None and class_of(mean) and "generator" not in options:
        return _normal(torch.empty(constants(size), **options), mean, std)
    if size is not None or options or not isinstance(mean, Tensor) or not mean.ndim:
        return NotImplemented
    return _normal(mean.clone(), mean.detach(), std)  # `mean` gets a gradient of zeros


@_formula("normal_", "mean", "std")
def _normal(self: Any, mean: Any = 0, std: Any = 1) -> Any:
    if not _holds(std >= 0, RuntimeError, "normal expects std >= 0.0"):
        return NotImplemented
    return _torch(torch.add, _torch(torch.mul, self.normal_(), std), mean)


@_formula("uniform_", "a", "b")
def _uniform(self: Any, a: Any = 0, b: Any = 1) -> Any:
    if not _holds(a <= b, RuntimeError, "uniform_ expects to return a [from, to) range"):
        return NotImplemented
    return _torch(torch.add, _torch(torch.mul, self.uniform_(), b - a), a)


@_formula("bernoulli_", "p")
def _bernoulli(self: Any, p: Any = 0.5) -> Any:
    return self.bernoulli_(SymbolicScalar.lift(p).tensor(torch.float64).to(self.device))


# Tensors that are made from numbers


@_formula("full", "fill_value")
def _full(size: Any, fill_value: Any, **options: Any) -> Any:
    return _torch(torch.full, constants(size), fill_value, **options)


@_formula("full_like", "fill_value")
def _full_like(input: Any, fill_value: Any, **options: Any) -> Any:
    return _torch(torch.full_like, input, fill_value, **options)


@_formula("new_full", "fill_value")
def _new_full(self: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    return _torch(Tensor.new_full, self, constants(size), fill_value, **options)


@_formula("linspace", "start", "end")
def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> Any:
    like = torch.linspace(0, 1, steps := constants(steps), **options)
    if not like.is_floating_point():
        return NotImplemented
    first, last = (SymbolicScalar.lift(x).tensor(compute_dtype(like.dtype)) for x in (start, end))
    step, i = (last - first) / max(steps - 1, 1), torch.arange(steps, device=like.device)
    # Like torch's kernel, this counts from the nearer end, so that both ends are exact.
    halves = first + step * i, last - step * (steps - 1 - i)
    return torch.where(i < max(steps // 2, 1), *halves).to(like.dtype)


@_formula("logspace", "start", "end")
def _logspace(start: Any, end: Any, steps: Any, base: Any = 10.0, **options: Any) -> Any:
    dtype = options.get("dtype") or torch.get_default_dtype()
    powers = _linspace(start, end, steps, **options | {"dtype": torch.float64})
    return powers if powers is NotImplemented else _torch(torch.pow, base, powers).to(dtype)


@_formula("arange", "start", "end")
def _arange(start: Any, end: Any, step: Any = 1, **options: Any) -> Any:
    """The bounds may vary if their distance does not, as in `arange(t, t + 4)`."""
    if not all(class_of(x) is int for x in (start, end, step)):
        return NotImplemented
    distance = end - start
    if isinstance(distance, SymbolicScalar) and not is_on_host(distance):
        bounds = (index_bounds.polynomial(SymbolicScalar.lift(x).value) for x in (end, start))
        if not isinstance(distance := operator.sub(*bounds), int):
            return NotImplemented
    offsets = torch.arange(0, constants(distance), constants(step), **options)
    return _torch(torch.add, offsets, start)
