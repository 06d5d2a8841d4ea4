"""Passes symbolic scalars to torch functions.

    x * t           becomes         x * t_as_a_0d_tensor

Torch would read a number on the host, so it is given a 0-d tensor instead. Where a tensor would
behave differently from the number, as in `torch.max(x, dim)`, the scalar is made a constant.
"""

from __future__ import annotations

import contextlib
import types
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_symbols
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.errors import CaptureError
from tritongrad.frontend.aten import preconditions
from tritongrad.frontend.checks import emit
from tritongrad.frontend.phis import broadcasts
from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import build
from tritongrad.ir.types import dtype_kind

# Their last argument is a number that torch would read on the host.
_FILLS = torch.full, torch.full_like, Tensor.new_full
_INFER_THEIR_DTYPE = torch.tensor, torch.as_tensor, torch.asarray
_LITERALS = *_INFER_THEIR_DTYPE, torch.scalar_tensor, Tensor.new_tensor
_OPERATORS = "add", "sub", "mul", "div"  # these accept numbers, and are too common to try twice
# For these a number is an axis, but a tensor is an operand.
_EXTREMES = torch.max, torch.min, Tensor.max, Tensor.min
_DIVISIONS = {"div", "truediv", "itruediv"}
# The names of the functions that check a number's range. The saturating ones let it overflow to a
# half-precision infinity.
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
    if name in ("clamp", "clip"):
        args, kwargs = _with_like_bounds(args, kwargs)
    result = _call(func, args, kwargs)
    if name in _CHECKED:
        _check_values(name, args, kwargs, args[0] if result is None else result)
    return result


def _with_like_bounds(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A clamp's bounds are two tensors or two numbers. Beside a number, a 0-d tensor is one too."""
    keys = [key for key in ("min", "max") if key in kwargs]
    bounds = [*args[1:], *(kwargs[key] for key in keys)]
    tensors = [x for x in bounds if isinstance(x, Tensor) and not x.ndim and not x.requires_grad]
    numbers = [x for x in bounds if symbolic_scalars.class_of(x)]
    is_known = not tensors and not any(isinstance(x, SymbolicScalar) for x in numbers)
    if not numbers or len(numbers) + len(tensors) != 2 or is_known:
        return args, kwargs
    bounds = [SymbolicScalar.lift(SymbolicScalar.of(x)) for x in bounds]
    count = len(bounds) - len(keys)
    return (*args[:1], *bounds[:count]), kwargs | dict(zip(keys, bounds[count:], strict=True))


def _check_mean(total: Any, count: Any) -> None:
    """Raise as `total / count` would eagerly when both are still Python's 0."""
    tracer = active()
    if (
        isinstance(count, SymbolicScalar | torch.SymInt)
        and (x := broadcasts.of(tracer, total))
        and x.classes
    ):
        value, count = build.stop_gradient(tracer.read(total)), SymbolicScalar.lift(count)
        is_counted = build.broadcast(build.apply("ne", count.value, 0), value.shape, ())
        is_defined = is_counted | build.apply("ne", value, 0)
        emit.require(is_defined, ZeroDivisionError, "division by zero", count.sites)


def _check_values(name: str, args: Any, kwargs: Any, result: Any) -> None:
    """Emit the range checks that torch makes on the host for a number that is used as a value."""
    dtype = getattr(result, "dtype", None)
    values = [*args[1:]] if name.startswith(("clamp", "clip")) else [*args[-1:]]
    values += (kwargs.get(key) for key in ("value", "fill_value", "min", "max", "exponent"))
    if "fill_value" in kwargs:  # the last argument is the size
        values = [kwargs["fill_value"]]
    is_half = dtype == torch.float16 and name not in (*_POWERS, *_SATURATING)
    if not dtype or not (is_half or dtype_kind(dtype) == "i"):
        return
    # A size is not worth a check against 32 bits or more.
    classes = (
        (SymbolicScalar, torch.SymInt) if name in _POWERS or dtype.itemsize < 4 else SymbolicScalar
    )
    for x in pytree.tree_leaves(values):
        if not isinstance(x, classes):
            continue
        number = SymbolicScalar.lift(x)
        if name in _POWERS:
            message = "Integers to negative integer powers are not allowed."
            emit.require(number.value >= 0, RuntimeError, message, number.sites)
        else:
            preconditions.require_fit(number.value, dtype, number.sites)


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    leaves = pytree.tree_leaves((args, kwargs))
    found = [x for x in leaves if isinstance(x, SymbolicScalar)]
    if not found:
        return func(*args, **kwargs)
    if func in _EXTREMES:
        found[0].concretize()
    if func in _FILLS or func in _LITERALS:
        return _filled(func, args, kwargs, found)
    like = _result_for_numbers(func, args, kwargs)
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    args, kwargs = pytree.tree_map_only(
        SymbolicScalar, lambda x: symbolic_scalars.as_operand(x, tensors), (args, kwargs)
    )
    try:
        result = func(*args, **kwargs)
    except (CaptureError, TypeError) as error:  # it may take only a number there
        active().staging.blamed.setdefault(error, frozenset().union(*(x.sites for x in found)))
        raise
    if isinstance(like, torch.dtype) or (isinstance(like, Tensor) and like.dtype != result.dtype):
        found[0].concretize()
    return result


def _filled(func: Any, args: Any, kwargs: Any, found: list[SymbolicScalar]) -> Tensor:
    """A tensor of the symbolic scalars in `found`, with the dtype that numbers would give."""
    infers = func in _INFER_THEIR_DTYPE and kwargs.get("dtype") is None
    class_of = SymbolicScalar.eager_class if infers else symbolic_scalars.widest_class
    weak = pytree.tree_map_only(SymbolicScalar, lambda x: class_of(x)(), (args, kwargs))
    like: Tensor = func(*weak[0], **weak[1])
    if func in _FILLS:
        items = [kwargs["fill_value"] if "fill_value" in kwargs else args[-1]]
    else:
        items = pytree.tree_leaves(args[-1] if args else None)
    if sum(isinstance(x, SymbolicScalar) for x in items) < len(found):  # one is a size, say
        found[0].concretize()
    filled = torch.stack([SymbolicScalar.lift(x).tensor(like.dtype) for x in items]).to(like.device)
    return filled.expand(like.numel()).reshape(like.shape).clone()


def _result_for_numbers(func: Any, args: Any, kwargs: Any) -> Any:
    """What a native function returns if it is given Python numbers, or None if that is unknown.

    Where torch takes only a tensor, this raises the TypeError that eager mode would.
    """
    is_native = isinstance(func, types.BuiltinFunctionType | types.MethodDescriptorType)
    is_operator = is_native and func.__name__ in _OPERATORS and args and isinstance(args[0], Tensor)
    if not is_native or is_operator or func.__name__.endswith("_") or "out" in kwargs:
        return None
    tracer = active()
    args, kwargs = pytree.tree_map_only(
        SymbolicScalar, lambda x: symbolic_scalars.widest_class(x)(1), (args, kwargs)
    )
    kernels = torch_symbols.symbolic_kernels(tracer.sizes.has_symbols)
    with tracer.paused(), kernels, contextlib.suppress(RuntimeError, IndexError, ValueError):
        return func(*args, **kwargs)
    return None  # 1 is not among the values that it takes
