"""Calls to code that is not rewritten: C functions, libraries, and functions with no source.

Such code reads a list's storage as it is, and would take the `Run` in it for one item. So a list
with runs is passed only to functions that are known to take it. Any other call unrolls the loops
that filled the list.

C code also sees through a number's disguise, since it checks the real class. So it gets a run-time
number or a symbolic size only if it is known to use the number's special methods.
"""

from __future__ import annotations

import functools
import itertools
import types
from typing import Any

from torch import Tensor

from tritongrad import source
from tritongrad.frontend import size_numbers
from tritongrad.frontend import value_kinds as kinds
from tritongrad.frontend.code_names import is_rewritten
from tritongrad.frontend.staging import builtins, lists
from tritongrad.frontend.staging.numbers import Number
from tritongrad.frontend.tracer import active
from tritongrad.ir import Location
from tritongrad.torch_internals import pytree

# Their native code only passes an object on, or asks it through its special methods.
_ASK_THEIR_OPERANDS = {
    *("builtins", "operator", "math", "functools", "collections", "abc", "heapq", "bisect"),
    *("itertools", "types", "contextvars", "torch"),
}
_CALL_THEIR_FIRST = map, filter, functools.reduce, itertools.starmap
_LOOPS = *_CALL_THEIR_FIRST, itertools.accumulate, sum
_CALL_THEIR_KEY = sorted, min, max, list.sort


def unbind(function: Any) -> tuple[Any, tuple[Any, ...]]:
    """A method of a list or a tensor as a function, and the arguments that it was bound to."""
    owner = getattr(function, "__self__", None)
    for cls in (list, Tensor):
        if isinstance(owner, cls):
            return getattr(cls, function.__name__, function), (owner,)
    return function, ()


def _checks_classes(function: Any) -> bool:
    """Whether `function` may be native code that goes by an object's real class."""
    if isinstance(function, types.FunctionType | types.MethodType):
        return False
    if isinstance(function, type) and kinds.can_change(function):  # it is written in Python
        return False
    module = getattr(function, "__module__", None) or type(function).__module__
    return module.lstrip("_").partition(".")[0] not in _ASK_THEIR_OPERANDS


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make the call, and tell `explain` of the loops that Python runs in it."""
    staging = active().staging
    calls = staging.torch_calls
    result = _call(function, *args, **kwargs)
    if any(function is x for x in _LOOPS) and any(map(_has_rows, args)):
        if location := source.caller():
            staging.unrolled.setdefault(location, f"Python's `{function.__name__}` runs it")
    elif staging.torch_calls > calls and _has_no_source(function):
        code = function.__code__
        what = f"`{code.co_name}` has no source, so its loops and those of its callees are unrolled"
        staging.downgrades[Location(code.co_filename, code.co_firstlineno), what] = None
    return result


def _has_rows(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim > 0 and active().sizes.example(x.shape[0]) > 1


def _has_no_source(function: Any) -> bool:
    """Any other function of the user's would have been rewritten."""
    if type(function) is not types.FunctionType or is_rewritten(function.__code__):
        return False
    return not source.is_library(kinds.module_of(function))


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    tracer = active()
    unbound, bound = unbind(function)
    twin = builtins.twin_of(function)
    if any(function is x for x in _CALL_THEIR_FIRST) and args and args[0] is not None:
        args = tracer.callee(args[0]), *args[1:]
    if any(unbound is x for x in _CALL_THEIR_KEY) and kwargs.get("key"):
        kwargs["key"] = tracer.callee(kwargs["key"])
    if twin is function and _checks_classes(function):
        for x in pytree.tree_leaves((args, kwargs)):
            x.needed() if isinstance(x, Number) else size_numbers.constant(x)
    if not tracer.staging.has_runs:
        return twin(*args, **kwargs)
    given = [*bound, *args, *kwargs.values()]
    found = [x for x in pytree.tree_leaves(given, lists.has_runs) if lists.has_runs(x)]
    if not found or function in (dict, isinstance) or hasattr(function, "_fields"):
        return twin(*args, **kwargs)
    if unbound in (list.append, list.extend):
        return function(*args)
    if unbound in lists.FUNCTIONS and found[0] is given[0]:
        return lists.FUNCTIONS[unbound](*bound, *args, **kwargs)
    if function is len:
        return twin(*args)
    return lists.refuse([entry for entries in found for entry in entries])
