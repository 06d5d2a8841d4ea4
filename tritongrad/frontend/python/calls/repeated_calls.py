"""Rules for calls that the guard makes again, to see that their results are the same.

os.path.exists(path)        the guard calls it again, and recompiles if the answer differs
logger.isEnabledFor(level)  likewise, so a logger that is switched on later logs
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from tritongrad import source
from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.python.calls import default_rules
from tritongrad.frontend.python.objects import attributes, opaque_calls, side_effects
from tritongrad.frontend.python.objects.attributes import called
from tritongrad.frontend.state import library_state, watches
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.contents import EMPTY
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read, recording_snapshots
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.trace.tracer import active


def unknown(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a native function that is not known to be pure. One that takes tensors is an operator."""
    leaves = pytree.tree_leaves((args, kwargs))
    if not source.is_library(side_effects.home_of(function)):
        caller = next(source.user_frames(), frame_at(0)).f_globals.get("__name__")
        if source.is_installed(caller) or any(is_a(x, torch.Tensor) for x in leaves):
            return default_rules.opaque(function, *args, **kwargs)
        if _can_repeat(args, kwargs):
            return repeated(function, *args, **kwargs)
        if all(kinds.is_value(x) or is_a(x, kinds.BUFFERS) for x in leaves):
            opaque_calls.reads((args, kwargs))
            again = functools.partial(_on_copies, function, copy.deepcopy((args, kwargs)))
            result = default_rules.opaque(function, *args, **kwargs)
            read(Reads.call, again, (), result, f"{function.__name__}()")
            return result
    side_effects.refuse_if_impure(function)
    return default_rules.opaque(function, *args, **kwargs)


def _on_copies(function: Any, arguments: Any) -> Any:
    args, kwargs = copy.deepcopy(arguments)
    return function(*args, **kwargs)


def _can_repeat(args: Any, kwargs: Any) -> bool:
    """Whether a guard could get hold of these arguments on a later call."""
    reads = recording_snapshots()[0].reads
    return all(reads.operand(x) is not EMPTY for x in (*args, *kwargs.values()))


def _report_call(function: Any, args: Any, kwargs: Any, result: Any) -> None:
    read(Reads.pin, function)
    name = getattr(function, "__name__", type(function).__name__)
    getter = _with_keywords(function, *kwargs) if kwargs else function
    read(Reads.call, getter, (*args, *kwargs.values()), result, f"{name}()")


@functools.lru_cache(maxsize=256)
def _with_keywords(function: Any, *names: str) -> Callable[..., Any]:
    """`function`, taking its last arguments by position."""
    count = len(names)
    return lambda *args: function(*args[:-count], **dict(zip(names, args[-count:], strict=True)))


def repeated(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that the guard calls again, to see that its result is the same."""
    if not _can_repeat(args, kwargs):
        cause = f"the guards cannot repeat this call of `{function.__name__}`"
        side_effects.refuse(cause, "Call it outside the function.")
    _report_call(function, args, kwargs, result := function(*args, **kwargs))
    return result


def query(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Like `repeated`, unless the object that is asked was made during this call."""
    return (repeated if _can_repeat(args, kwargs) else default_rules.opaque)(
        function, *args, **kwargs
    )


def setting(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a function that returns one of torch's global settings."""
    result = default_rules.opaque(function, *args, **kwargs)
    if kinds.is_value((result, *args)) and not kwargs:
        read(Reads.setting, function, args, f"{function.__name__}()")
    return result


def memoized(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For an `lru_cache`. The guard asks it again, unless it would have to keep a traced value."""
    if recording_snapshots()[0].label_of(function) is None:
        return default_rules.opaque(function, *args, **kwargs)
    if _can_repeat(args, kwargs) and not any(
        is_a(x, torch.Tensor) for x in pytree.tree_leaves(args)
    ):
        tracer, cache = active(), watches.memoized("", function)
        calls, draws = tracer.torch_calls, tracer.random_sites
        result = function(*args, **kwargs)
        if not cache.changes()[1] or (
            calls == tracer.torch_calls and not library_state.is_traced(result)
        ):
            _report_call(function, args, kwargs, result)
            return result
        cache.restore(cache.before)
        read(Reads.setting, _misses, (function,), f"the cache of {function.__name__}")
        if draws != tracer.random_sites:
            cause = f"`{function.__name__}` would keep a random draw, which compiled code cannot"
            side_effects.refuse(cause, "Call it once before the compiled function.")
    return called(attributes.get(function, "__wrapped__"))(*args, **kwargs)


def _misses(function: Any) -> bool:
    """Whether eager code has filled the cache, and so may have changed what is in it."""
    return bool(function.cache_info().misses)
