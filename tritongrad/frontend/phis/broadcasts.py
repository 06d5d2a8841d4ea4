"""Handles a phi that is a Python number on one path, and a tensor on another.

The IR gives a phi one type, so the number is broadcast to the tensor's shape. Elementwise
arithmetic cannot tell the difference, since it would have broadcast the number too. But its result
may be smaller in eager mode than in the IR, until it meets a tensor of the full shape. Such a
tensor is marked `Broadcasted`, and any other op on it would give a different answer:

    alive = 1.0
    for x in xs:                       # x is [4, 3], and price is [3]
        cost += (alive * price).sum()  # 3 terms on the first iteration, and then 12
        alive = alive * x.sigmoid()

In that case the first iteration is peeled, after which `alive` is always a tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tritongrad import source
from tritongrad.compat.cpython.python_frames import locals_of
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.phis import questions
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.phi_record import Broadcasted, Phi
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Value, build
from tritongrad.ir.types import PREDICATE

QUESTION = "is a number"
# Elementwise functions that have no ATen operator of the same name with the `pointwise` tag.
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_ELEMENTWISE = {
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")),
    *("__invert__", "floor_divide", "detach", "to", "type_as", "float", "double", "half"),
    *("bfloat16", "long", "int", "bool", "contiguous", "softplus", "gelu", "elu", "leaky_relu"),
}
_BROADCAST_LAST_ARGUMENT = Tensor.__setitem__, Tensor.copy_
_REMEDY = "Initialize the variable with a tensor of its full shape, such as torch.zeros_like(...)."


def of(tracer: Tracer, x: Any) -> Broadcasted | None:
    """How `x` may be smaller in eager mode, or None if it is not broadcasted."""
    if not tracer.phis.broadcasted or not isinstance(x, Tensor) or not tracer.is_base(x):
        return None
    return tracer.phis.broadcasted.get(tracer.storage(x).value)


def joined(
    broadcasted_operands: Iterable[Broadcasted | None], phi: Phi | None = None
) -> Broadcasted | None:
    """The union of several descriptions, for a value that may be any of them, or their `phi`."""
    found = [x for x in broadcasted_operands if x]
    if not found:
        return None
    classes, missing, phis = (frozenset().union(*parts) for parts in zip(*found, strict=True))
    return Broadcasted(classes, missing, phis | {phi} if phi else phis)


def call(tracer: Tracer, func: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
    """Return `run()`, which is `func(*args, **kwargs)`.

    If an argument is broadcasted, mark the result of an elementwise function too. Peel or refuse if
    any other function could tell the difference.
    """
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    broadcasted_operands = [of(tracer, x) for x in tensors]
    if not (together := joined(broadcasted_operands)):
        return run()
    if func in _BROADCAST_LAST_ARGUMENT and not any(broadcasted_operands[:-1]):
        return run()
    result = run()
    if _is_elementwise(func) and isinstance(result, Tensor):
        if (
            broadcasted_operands[0]
            and broadcasted_operands[0].classes
            and result is tensors[0]
            and _is_write(func)
        ):
            _refuse_second_names(tracer, result, together)
        if broadcasted := _of_result(result, tensors, broadcasted_operands, together):
            tracer.phis.broadcasted[tracer.storage(result).value] = broadcasted
        return result
    has_axes = any(
        x.ndim and broadcasted for x, broadcasted in zip(tensors, broadcasted_operands, strict=True)
    )
    is_seen = has_axes and _shows_shape(result)
    if is_seen and (together.missing or _takes_numbers(tracer, func, args, kwargs)):
        _peel_or_refuse(tracer, together)
    return result


def _shows_shape(result: Any) -> bool:
    """Whether `result`, of a call that is not elementwise, may depend on its operand's shape."""
    if isinstance(result, torch.Size | torch.SymInt) or type(result) is int:
        return questions.is_asked_by_user(through_torch=True)
    return result is None or isinstance(result, Tensor | tuple | list)


@functools.cache
def _is_elementwise(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    packet = getattr(torch.ops.aten, name.strip("_") or "_", None)
    overloads = [getattr(packet, x) for x in getattr(packet, "overloads", list)()]
    is_extreme = name in ("min", "max")  # which also reduce
    is_tagged = any(torch.Tag.pointwise in x.tags for x in overloads) and not is_extreme
    return is_tagged or name in _ELEMENTWISE


def _is_write(func: Any) -> bool:
    name = func.__name__
    return bool(name.startswith("__i") or (name.endswith("_") and not name.endswith("__")))


def _of_result(
    result: Tensor,
    tensors: Sequence[Tensor],
    broadcasted_operands: Sequence[Broadcasted | None],
    together: Broadcasted,
) -> Broadcasted | None:
    """How the result of an elementwise op is broadcasted: along the axes that all operands lack."""
    if all(broadcasted and broadcasted.classes for broadcasted in broadcasted_operands):
        return together  # arithmetic on numbers gives a number

    def lacks(x: Tensor, broadcasted: Broadcasted | None, axis: int) -> bool:
        if axis < -x.ndim or (broadcasted and (broadcasted.classes or axis in broadcasted.missing)):
            return True
        return _is_one(x.shape[axis]) and not _is_one(result.shape[axis])

    pairs = list(zip(tensors, broadcasted_operands, strict=True))
    missing = {axis for axis in range(-result.ndim, 0) if all(lacks(*x, axis) for x in pairs)}
    return Broadcasted(frozenset(), frozenset(missing), together.phis) if missing else None


def _is_one(size: Any) -> bool:
    return type(size) is int and size == 1


def _takes_numbers(tracer: Tracer, func: Any, args: Any, kwargs: Any) -> bool:
    """Whether `func` would accept Python numbers for its broadcasted arguments.

    If not, eager raises on the paths where they are numbers, and the IR is right on all the others.
    """
    if of(tracer, args[0] if args else None) and not hasattr(torch, func.__name__):
        return False
    with tracer.paused(), torch.no_grad():
        args, kwargs = pytree.tree_map(
            lambda x: 1 if of(tracer, x) or isinstance(x, SymbolicScalar) else x, (args, kwargs)
        )
        try:
            func(*args, **kwargs)
        except (TypeError, AttributeError):
            return False
        # It accepts numbers, though not the 1 that was tried.
        except (IndexError, RuntimeError, ValueError):
            pass
    return True


def _refuse_second_names(tracer: Tracer, x: Tensor, broadcasted: Broadcasted) -> None:
    """`total += x` changes a tensor under all its names, but rebinds only one name of a number."""
    frame = next(source.user_frames(), None)
    if frame and sum(value is x for value in locals_of(frame).values()) > 1:
        _peel_or_refuse(tracer, broadcasted)


def tested(tracer: Tracer, x: Any, test: Callable[[Any], Any]) -> SymbolicScalar | None:
    """The result of a class test, such as `isinstance`, on `x`, if it is known only at run time.

    Returns None if it does not matter whether `x` is a number. Otherwise a loop is peeled until its
    carry is always a tensor, and the result of a branch gets a flag.
    """
    broadcasted = of(tracer, x)
    results = {test(cls()) for cls in broadcasted.classes} if broadcasted else set()
    if not broadcasted or results <= {test(x)}:
        return None
    if results not in ({True}, {False}) or all(phi.loops.to_peel for phi in broadcasted.phis):
        _peel_or_refuse(tracer, broadcasted)
    questions.track(tracer, QUESTION)
    fail = functools.partial(_peel_or_refuse, tracer, broadcasted)
    questions.rely_on_answers(tracer, QUESTION, fail)
    with tracer.at_user_line():
        is_number = flag(tracer, tracer.storage(x).value) or fail()
        answer = is_number if True in results else build.apply("not", is_number)
    return SymbolicScalar(answer, questions.to_unroll(broadcasted.phis))


def flag(tracer: Tracer, value: Value) -> Value | None:
    """A run-time bool that says whether `value` is a number in eager mode, or None if unknown."""
    phis = tracer.phis
    if value in phis.numbers or not phis.broadcasted.get(value, Broadcasted()).classes:
        return build.constant(value in phis.numbers, PREDICATE)
    return phis.by_value[value].answers.get(QUESTION) if value in phis.by_value else None


def note_shape(tracer: Tracer, x: Tensor) -> None:
    """`x` is returned from the function, so the caller would see any axes that it lacks."""
    if (broadcasted := of(tracer, x)) and broadcasted.missing:
        _peel_or_refuse(tracer, broadcasted)


def _peel_or_refuse(tracer: Tracer, broadcasted: Broadcasted) -> NoReturn:
    what = "the type of a variable here (Python number or tensor)"
    questions.peel_or_refuse(tracer, broadcasted.phis, what, _REMEDY)
