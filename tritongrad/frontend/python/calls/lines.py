"""Rules for the calls that only show something: `print`, logging and `warnings.warn`.

Capture does not make such a call. It becomes an event, which the host carries out after each run of
the compiled program. Where that would not be the same, the call is refused.
"""

from __future__ import annotations

import itertools
import logging
import sys
import warnings
from typing import Any

from tritongrad import source
from tritongrad.frontend.events import recipes, recording, stacks
from tritongrad.frontend.python.calls import natives, repeated_calls
from tritongrad.frontend.python.objects import side_effects
from tritongrad.frontend.python.objects.attributes import called
from tritongrad.frontend.python.values import choices
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read
from tritongrad.frontend.trace.tracer import active

LEVELS = {
    **{name.lower(): level for name, level in logging.getLevelNamesMapping().items()},
    **{"exception": logging.ERROR, "log": None},
}
_WHOLE_STACK = 1000


def show(function: Any, /, *args: Any, **kwargs: Any) -> None:
    """`print`."""
    file = kwargs.get("file")
    is_lasting = sys.stdout is active().events.stdout if file is None else recipes.existed(file)
    if not recording.takes_calls() or not is_lasting:
        side_effects.refuse_unless_installed("print")
        natives.call(function, *args, **kwargs)
        return
    if file is not None and file is not sys.stdout and file is not sys.stderr:
        recording.hand_over(file)
    shown = (x if recipes.is_late(x, counts_sizes=True) else called(str)(x) for x in args)
    recording.call_later(recipes.of_call(function, *shown, **kwargs))


def is_on_a_stream(method: Any) -> bool:
    """Whether `method` is `sys.stdout.write` or one of its kin, and can be left to the host."""
    owner = method.__self__
    is_standard = owner is sys.stdout or owner is sys.stderr
    is_known = is_standard and method.__name__ in ("write", "flush") and recipes.existed(owner)
    return is_known and recording.takes_calls()


def on_a_stream(method: Any, /, *args: Any) -> Any:
    recording.call_method_later(method.__self__, method.__name__, args, {})
    return None if recording.discards_result() or not args else len(args[0])


def log(function: Any, /, *args: Any, **kwargs: Any) -> None:
    """A logger's method, such as `info`. The guard asks again whether its level is enabled."""
    is_method = "." in function.__qualname__
    logger, rest = (args[0], args[1:]) if is_method else (logging.root, args)
    level = LEVELS[function.__name__] or rest[0]
    if not is_method:
        read(Reads.constant, logger, "logging.root")
    if not recipes.existed(logger):
        logger = getattr(logger, "logger", logger)  # an adapter that the call has made
    if not repeated_calls.repeated(type(logger).isEnabledFor, logger, level):
        if not is_method:
            function(*rest[: function.__name__ == "log"], "")  # it may give the root a handler
        return
    reads_the_stack = kwargs.get("exc_info") or kwargs.get("stack_info")
    if reads_the_stack or function.__name__ == "exception" or not _can_wait(rest):
        side_effects.refuse_unless_installed(function.__name__)
        natives.call(function, *args, **kwargs)
        return
    recipe = recipes.of_call(function, *args, **kwargs)
    recording.call_later(recipe, depth=max(kwargs.get("stacklevel", 1), 1))


def warn(*args: Any, **kwargs: Any) -> None:
    """`warnings.warn`."""
    if choices.among(*args, *kwargs.values()):
        choices.distribute(warn, *args, **kwargs)
        return
    given = dict(zip(("message", "category", "stacklevel"), args, strict=False)) | kwargs
    depth = _WHOLE_STACK if "skip_file_prefixes" in given else max(given.get("stacklevel", 1), 1)
    if warnings.filters is active().events.filters and _can_wait(args):
        message = given.get("message")
        category = type(message) if isinstance(message, Warning) else given.get("category")
        recipe = recipes.of_call(warnings.warn, *args, **kwargs)
        recording.call_later(recipe, depth=depth, may_raise=category or UserWarning)
        return
    side_effects.refuse_in_region("warn")
    stack = [*itertools.islice(stacks.running(), depth)]
    stacks.call_from(stack, warnings.warn, args, kwargs)


def _can_wait(values: Any) -> bool:
    """Whether a record or a warning can be left to the host.

    A package's fixed notice, outside any loop or branch, is not. It is usually meant to come once,
    and the package remembers that it has in a way that a compiled call does not repeat.
    """
    module = source.acting_frame().f_globals.get("__name__")
    is_package = source.is_library(module) or source.is_installed(module)
    is_notice = is_package and not active().staging.depth and not recipes.is_late(values, False)
    return recording.takes_calls() and not is_notice
