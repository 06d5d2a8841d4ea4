"""A phi that is a Python number on one path, and a tensor on another.

The number is broadcast to the tensor's type. Arithmetic cannot tell, as it would have broadcast it
too. But until a result meets a tensor of the full shape, it is *narrow*: run eagerly, it lacks some
axes. Anything else that is done to it would see that.

    alive = 1.0
    for x in xs:                       # x is [4, 3], and price is [3]
        cost += (alive * price).sum()  # 3 terms on the first iteration, and then 12
        alive = alive * x.sigmoid()
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tritongrad import source
from tritongrad.frontend.phis import questions
from tritongrad.frontend.phis.record import Narrow, Phi
from tritongrad.frontend.staging.numbers import Number
from tritongrad.frontend.tracer import Tracer
from tritongrad.ir import Value, build
from tritongrad.ir.types import PREDICATE
from tritongrad.torch_internals import pytree

QUESTION = "is a number"
# Elementwise functions that no ATen operator of the same name marks as such.
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_ELEMENTWISE = {
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")),
    *("__invert__", "floor_divide", "detach", "to", "type_as", "float", "double", "half"),
    *("bfloat16", "long", "int", "bool", "contiguous", "softplus", "gelu", "elu", "leaky_relu"),
}
_BROADCAST_THEIR_LAST = Tensor.__setitem__, Tensor.copy_
_REMEDY = "Start it as a tensor of its full shape, such as torch.zeros_like(...)."


def of(tracer: Tracer, x: Any) -> Narrow | None:
    if not tracer.phis.narrow or not isinstance(x, Tensor) or not tracer.is_whole(x):
        return None
    return tracer.phis.narrow.get(tracer.storage(x).value)


def joined(narrows: Iterable[Narrow | None], phi: Phi | None = None) -> Narrow | None:
    found = [x for x in narrows if x]
    if not found:
        return None
    classes, missing, phis = (frozenset().union(*parts) for parts in zip(*found, strict=True))
    return Narrow(classes, missing, phis | {phi} if phi else phis)


def call(tracer: Tracer, func: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
    """`run()` is `func(*args, **kwargs)`. This follows narrow tensors through it."""
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    narrows = [of(tracer, x) for x in tensors]
    if not (together := joined(narrows)):
        return run()
    if func in _BROADCAST_THEIR_LAST and not any(narrows[:-1]):
        return run()
    result = run()
    if _is_elementwise(func) and isinstance(result, Tensor):
        if narrows[0] and narrows[0].classes and result is tensors[0] and _is_write(func):
            _refuse_second_names(tracer, result, together)
        if narrow := _of_result(result, tensors, narrows, together):
            tracer.phis.narrow[tracer.storage(result).value] = narrow
        return result
    has_axes = any(x.ndim and narrow for x, narrow in zip(tensors, narrows, strict=True))
    is_seen = has_axes and _shows_shape(result)
    if is_seen and (together.missing or _takes_numbers(tracer, func, args, kwargs)):
        _unsettled(tracer, together)
    return result


def _shows_shape(result: Any) -> bool:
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
    result: Tensor, tensors: Sequence[Tensor], narrows: Sequence[Narrow | None], together: Narrow
) -> Narrow | None:
    if all(narrow and narrow.classes for narrow in narrows):
        return together  # arithmetic on numbers gives a number

    def lacks(x: Tensor, narrow: Narrow | None, axis: int) -> bool:
        if axis < -x.ndim or (narrow and (narrow.classes or axis in narrow.missing)):
            return True
        return _is_one(x.shape[axis]) and not _is_one(result.shape[axis])

    pairs = list(zip(tensors, narrows, strict=True))
    missing = {axis for axis in range(-result.ndim, 0) if all(lacks(*x, axis) for x in pairs)}
    return Narrow(frozenset(), frozenset(missing), together.phis) if missing else None


def _is_one(size: Any) -> bool:
    return type(size) is int and size == 1


def _takes_numbers(tracer: Tracer, func: Any, args: Any, kwargs: Any) -> bool:
    """If not, the program is in error wherever these are numbers, and right everywhere else."""
    if of(tracer, args[0] if args else None) and not hasattr(torch, func.__name__):
        return False
    with tracer.paused(), torch.no_grad():
        args, kwargs = pytree.tree_map(
            lambda x: 1 if of(tracer, x) or isinstance(x, Number) else x, (args, kwargs)
        )
        try:
            func(*args, **kwargs)
        except (TypeError, AttributeError):
            return False
        except (IndexError, RuntimeError, ValueError):  # it takes numbers, but not that one
            pass
    return True


def _refuse_second_names(tracer: Tracer, x: Tensor, narrow: Narrow) -> None:
    """`total += x` gives a number's other names no new value, as it does a tensor's."""
    frame = next(source.user_frames(), None)
    if frame and sum(value is x for value in frame.f_locals.values()) > 1:
        _unsettled(tracer, narrow)


def tested(tracer: Tracer, x: Any, test: Callable[[Any], Any]) -> Number | None:
    """The program applies `test`, such as `type`, to `x`. This is the result, if the run decides.

    Peeling settles whether a loop's carry is a number. After a branch, a flag says.
    """
    narrow = of(tracer, x)
    results = {test(cls()) for cls in narrow.classes} if narrow else set()
    if not narrow or results <= {test(x)}:
        return None
    if results not in ({True}, {False}) or all(phi.loops.to_peel for phi in narrow.phis):
        _unsettled(tracer, narrow)
    questions.track(tracer, QUESTION)
    fail = functools.partial(_unsettled, tracer, narrow)
    questions.rely_on_answers(tracer, QUESTION, fail)
    with tracer.at_user_line():
        is_number = flag(tracer, tracer.storage(x).value) or fail()
        answer = is_number if True in results else build.apply("not", is_number)
    return Number(answer, questions.to_unroll(narrow.phis))


def flag(tracer: Tracer, value: Value) -> Value | None:
    """Whether `value` is a number when the program runs eagerly, if that can be told."""
    phis = tracer.phis
    if value in phis.numbers or not phis.narrow.get(value, Narrow()).classes:
        return build.constant(value in phis.numbers, PREDICATE)
    return phis.by_value[value].answers.get(QUESTION) if value in phis.by_value else None


def note_shape(tracer: Tracer, x: Tensor) -> None:
    """`x` leaves the function with the shape that it has."""
    if (narrow := of(tracer, x)) and narrow.missing:
        _unsettled(tracer, narrow)


def _unsettled(tracer: Tracer, narrow: Narrow) -> NoReturn:
    what = "whether a variable here is still a Python number"
    questions.unsettled(tracer, narrow.phis, what, _REMEDY)
