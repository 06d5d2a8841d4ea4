"""Run-time numbers among the arguments of a torch call.

Torch would read a number on the host, so it is given a tensor of no dimensions in its place. Where
that would act otherwise than the number, the number's value is needed.
"""

from __future__ import annotations

import contextlib
import types
from typing import Any

import torch
from torch import Tensor

from tritongrad import torch_internals
from tritongrad.errors import CaptureError
from tritongrad.frontend import checks, preconditions
from tritongrad.frontend.phis import narrow
from tritongrad.frontend.staging import numbers
from tritongrad.frontend.staging.numbers import Number
from tritongrad.frontend.tracer import active
from tritongrad.ir import build
from tritongrad.ir.ops import kind
from tritongrad.torch_internals import pytree

# Their last argument is a number that torch would read on the host.
_FILLS = torch.full, torch.full_like, Tensor.new_full
_INFER_THEIR_DTYPE = torch.tensor, torch.as_tensor, torch.asarray
_LITERALS = *_INFER_THEIR_DTYPE, torch.scalar_tensor, Tensor.new_tensor
_OPERATORS = "add", "sub", "mul", "div"  # they take numbers, and are too common to call twice
# For these a number is an axis, but a tensor is an operand.
_EXTREMES = torch.max, torch.min, Tensor.max, Tensor.min
_DIVISIONS = {"div", "truediv", "itruediv"}
# By name, the functions that check a number's value. Some let one overflow to a half's infinity.
_POWERS = {"pow", "ipow"}
_SATURATING = {"setitem", "where", "tensor", "as_tensor", "new_tensor"}
_CHECKED = {
    *("fill", "masked_fill", "index_fill", "scatter", "full", "full_like", "new_full"),
    *("clamp", "clamp_min", "clamp_max", "clip", *_POWERS, *_SATURATING),
}


def call(func: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(func, "__name__", "").strip("_")
    if name in _DIVISIONS and len(args) == 2:
        _check_mean(*args)
    result = _call(func, args, kwargs)
    if name in _CHECKED:
        _check_values(name, args, kwargs, args[0] if result is None else result)
    return result


def _check_mean(total: Any, count: Any) -> None:
    """A total that no tensor has been added to is still Python's 0, and Python's 0 / 0 raises."""
    tracer = active()
    if isinstance(count, Number | torch.SymInt) and (x := narrow.of(tracer, total)) and x.classes:
        value, count = build.stop_gradient(tracer.read(total)), Number.held(count)
        is_counted = build.broadcast(build.apply("ne", count.value, 0), value.shape, ())
        is_defined = is_counted | build.apply("ne", value, 0)
        checks.require(is_defined, ZeroDivisionError, "division by zero", count.sites)


def _check_values(name: str, args: Any, kwargs: Any, result: Any) -> None:
    """Raise what torch would, on the host, for the numbers that it has been given as values."""
    dtype = getattr(result, "dtype", None)
    values = [*args[1:]] if name.startswith(("clamp", "clip")) else [*args[-1:]]
    values += (kwargs.get(key) for key in ("value", "fill_value", "min", "max", "exponent"))
    if "fill_value" in kwargs:  # the last argument is the size
        values = [kwargs["fill_value"]]
    is_half = dtype == torch.float16 and name not in (*_POWERS, *_SATURATING)
    if not dtype or not (is_half or kind(dtype) == "i"):
        return
    # A size is not worth a check against 32 bits or more.
    classes = (Number, torch.SymInt) if name in _POWERS or dtype.itemsize < 4 else Number
    for x in pytree.tree_leaves(values):
        if not isinstance(x, classes):
            continue
        number = Number.held(x)
        if name in _POWERS:
            message = "Integers to negative integer powers are not allowed."
            checks.require(number.value >= 0, RuntimeError, message, number.sites)
        else:
            preconditions.require_fit(number.value, dtype, number.sites)


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    leaves = pytree.tree_leaves((args, kwargs))
    found = [x for x in leaves if isinstance(x, Number)]
    if not found:
        return func(*args, **kwargs)
    if func in _EXTREMES:
        found[0].needed()
    if func in _FILLS or func in _LITERALS:
        return _filled(func, args, kwargs, found)
    like = _rehearsed(func, args, kwargs)
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    args, kwargs = pytree.tree_map_only(
        Number, lambda x: numbers.beside(x, tensors), (args, kwargs)
    )
    try:
        result = func(*args, **kwargs)
    except (CaptureError, TypeError) as error:  # it may take only a number there
        active().staging.blamed.setdefault(error, frozenset().union(*(x.sites for x in found)))
        raise
    if isinstance(like, torch.dtype) or (isinstance(like, Tensor) and like.dtype != result.dtype):
        found[0].needed()
    return result


def _filled(func: Any, args: Any, kwargs: Any, found: list[Number]) -> Tensor:
    """Python's own numbers in the place of those `found` give the result's type."""
    infers = func in _INFER_THEIR_DTYPE and kwargs.get("dtype") is None
    class_of = Number.eager_class if infers else numbers.widest
    weak = pytree.tree_map_only(Number, lambda x: class_of(x)(), (args, kwargs))
    like: Tensor = func(*weak[0], **weak[1])
    if func in _FILLS:
        items = [kwargs["fill_value"] if "fill_value" in kwargs else args[-1]]
    else:
        items = pytree.tree_leaves(args[-1] if args else None)
    if sum(isinstance(x, Number) for x in items) < len(found):  # one is a size, say
        found[0].needed()
    filled = torch.stack([Number.held(x).tensor(like.dtype) for x in items]).to(like.device)
    return filled.expand(like.numel()).reshape(like.shape).clone()


def _rehearsed(func: Any, args: Any, kwargs: Any) -> Any:
    """What a native function gives for Python's own numbers, if that is known.

    It raises eager's TypeError for a number where torch takes only a tensor.
    """
    is_native = isinstance(func, types.BuiltinFunctionType | types.MethodDescriptorType)
    is_operator = is_native and func.__name__ in _OPERATORS and args and isinstance(args[0], Tensor)
    if not is_native or is_operator or func.__name__.endswith("_") or "out" in kwargs:
        return None
    tracer = active()
    args, kwargs = pytree.tree_map_only(Number, lambda x: numbers.widest(x)(1), (args, kwargs))
    kernels = torch_internals.symbolic_kernels(tracer.sizes.has_symbols)
    with tracer.paused(), kernels, contextlib.suppress(RuntimeError, IndexError, ValueError):
        return func(*args, **kwargs)
    return None  # 1 is not among the values that it takes
