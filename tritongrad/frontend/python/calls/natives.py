"""Passes placeholders safely to code that is not rewritten, such as C functions and libraries.

Such code reads a list's storage directly, and would take a `ListSegment` for one item. So a list
with segments is passed only to functions that have an override for it. Any other call unrolls the
loops that filled the list.

C code also checks an object's real class, so it can tell a symbolic scalar or size from a number.
It gets one only if it is known to use nothing but the number's special methods. Otherwise the
number is made a constant.
"""

from __future__ import annotations

import functools
import itertools
import types
from typing import Any

from torch import Tensor

from tritongrad import source
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.events.recipes import Deferred
from tritongrad.frontend.events.shown_values import Shown
from tritongrad.frontend.events.texts import Text
from tritongrad.frontend.python.calls import builtins, number_rules
from tritongrad.frontend.python.histories import list_functions
from tritongrad.frontend.python.values import leaks, lists, unrolling
from tritongrad.frontend.scalars import sizes_as_ints
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.syntax import conversion
from tritongrad.frontend.trace.tracer import active
from tritongrad.frontend.trace.unrolled_loops import Reason, UnrolledLoop
from tritongrad.ir import Location
from tritongrad.source import is_rewritten

# The native code of these modules only stores an object, or calls its special methods.
_DUCK_TYPED_MODULES = {
    *("builtins", "operator", "math", "functools", "collections", "abc", "heapq", "bisect"),
    *("itertools", "types", "contextvars", "torch"),
}
_TAKE_A_FUNCTION_FIRST = map, filter, functools.reduce, itertools.starmap
_LOOPS = *_TAKE_A_FUNCTION_FIRST, itertools.accumulate, sum
_TAKE_A_KEY_FUNCTION = sorted, min, max, list.sort
_ONLY_STORE_OR_ITERATE = iter, len, sum, zip, enumerate, functools.partial, types.SimpleNamespace


def unbind(function: Any) -> tuple[Any, tuple[Any, ...]]:
    """Split a bound method of a list or a tensor into its function and its object."""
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
    return module.lstrip("_").partition(".")[0] not in _DUCK_TYPED_MODULES


def _may_take(function: Any, x: Deferred) -> bool:
    """Whether `function` would treat `x` as it does the object that this stands for."""
    if type(x) is Text and (function is isinstance or function is type):
        return True
    if type(x) is Shown and not (
        isinstance(function, type) and issubclass(function, BaseException)
    ):
        return False
    cls = getattr(function, "__objclass__", None) or getattr(function, "__self__", function)
    if isinstance(cls, type) and issubclass(cls, (BaseException, tuple, list, dict)):
        return getattr(function, "__name__", "") != "add_note"  # which wants a real string
    return any(function is x for x in _ONLY_STORE_OR_ITERATE)


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` or its override, and list for `explain` any loop that Python runs in it."""
    tracer = active()
    calls = tracer.torch_calls
    try:
        result = _call(function, *args, **kwargs)
    except TypeError:  # it may be about a choice inside a list, where eager has a real object
        leaks.prevent_choices(pytree.tree_leaves((args, kwargs)))
        raise
    if tracer.global_state and not isinstance(function, type):
        tracer.global_state.note_call(getattr(function, "__name__", None))
    if any(function is x for x in _LOOPS) and (rows := max(map(_rows, args), default=0)) > 1:
        if location := source.caller():
            reason = Reason(f"Python's `{function.__name__}` runs it", unrolling.AS_A_STATEMENT)
            unrolling.note(location, UnrolledLoop(reason, rows))
    elif tracer.torch_calls > calls and _has_no_source(function):
        code = function.__code__
        what = f"`{code.co_name}` has no source, so its loops and those of its callees are unrolled"
        tracer.downgrades.others[Location(code.co_filename, code.co_firstlineno), what] = None
    return result


def _rows(x: Any) -> int:
    return active().sizes.example(x.shape[0]) if isinstance(x, Tensor) and x.ndim else 0


def _has_no_source(function: Any) -> bool:
    """Whether `function` is the user's, and was not rewritten because it is in no file."""
    if type(function) is not types.FunctionType or is_rewritten(function.__code__):
        return False
    return not source.is_library(kinds.module_of(function)) and not conversion.has_file(function)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    tracer = active()
    if (number := number_rules.call(function, args, kwargs)) is not NotImplemented:
        return number
    unbound, bound = unbind(function)
    override = builtins.override_of(function)
    if any(function is x for x in _TAKE_A_FUNCTION_FIRST) and args and args[0] is not None:
        args = tracer.callee(args[0]), *args[1:]
    if any(unbound is x for x in _TAKE_A_KEY_FUNCTION) and kwargs.get("key"):
        kwargs["key"] = tracer.callee(kwargs["key"])
    if override is function and _checks_classes(function):
        for x in pytree.tree_leaves((args, kwargs)):
            x.concretize() if isinstance(x, SymbolicScalar) else sizes_as_ints.constant(x)
    if tracer.events.has_placeholders:
        for x in pytree.tree_leaves((args, kwargs)):
            if kinds.is_a(x, Deferred) and not _may_take(unbound, x):
                x.concretize()
    if not tracer.staging.has_segments:
        return override(*args, **kwargs)
    given = [*bound, *args, *kwargs.values()]
    found = [x for x in pytree.tree_leaves(given, lists.has_segments) if lists.has_segments(x)]
    if not found or function in (dict, isinstance) or hasattr(function, "_fields"):
        return override(*args, **kwargs)
    if unbound in list_functions.STORING:
        return list_functions.STORING[unbound](*bound, *args)
    if unbound in list_functions.FUNCTIONS and found[0] is given[0]:
        return list_functions.FUNCTIONS[unbound](*bound, *args, **kwargs)
    if function is len:
        return override(*args)
    name = getattr(function, "__name__", type(function).__name__)
    return lists.refuse([entry for entries in found for entry in entries], f"calling `{name}` on")
