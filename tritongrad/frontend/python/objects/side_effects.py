"""Refuses calls that read or change the world outside the program, such as `print` and `time.time`.

Compiled code would make such a call only once, during capture. A native function counts as pure
only if it comes from one of the packages that are listed here.
"""

from __future__ import annotations

import collections
import contextvars
import datetime
import io
import os
import queue
import random
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from tritongrad import source
from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.compat.cpython.python_library import PATH_TEXT_FUNCTIONS
from tritongrad.compat.torch import torch_transforms
from tritongrad.errors import CaptureError
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.contents import EMPTY
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read, recording_snapshots
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.trace.tracer import current
from tritongrad.ir import Location

# These libraries read the user's objects, so their calls and reads are rewritten, though their
# control flow is not. Other library code goes through opaque_calls.py, which guards more than is
# necessary.
_REWRITTEN_LIBRARIES = (
    *("torch.nn.modules.", "torch.nn.utils.parametrize.", "torch.optim.", "torch.backends."),
    *torch_transforms.PLAIN_MODULES,
    *("tritongrad.recurrence.", "tritongrad.driver.module."),
    *("collections.", "contextlib.", "functools.", "os.", "threading.", "weakref."),
)
# These branch on run-time values, to check their arguments. So their control flow is rewritten too.
_STAGED_LIBRARIES = "torch.distributions.", "torch.nn.utils.rnn."
_PURE_PACKAGES = {
    *("torch", "numpy", "optree", "triton", "tritongrad"),
    *("builtins", "abc", "types", "typing", "sys", "gc", "weakref", "contextvars", "thread"),
    *("operator", "itertools", "functools", "collections", "heapq", "bisect", "array", "copyreg"),
    *("math", "cmath", "decimal", "statistics", "random", "datetime", "struct", "stat", "ast"),
    *("re", "sre", "string", "codecs", "unicodedata", "json", "pickle", "binascii", "zlib"),
    *("hashlib", "md5", "sha1", "sha2", "sha256", "sha512", "sha3", "blake2", "opcode", "io"),
}
_HARMLESS = {os.fspath, os.getpid, os.getcwd, os.cpu_count, os.uname, *PATH_TEXT_FUNCTIONS}
_EFFECTS = {
    *(print, input, breakpoint, open, sys.exit, sys.setrecursionlimit),
    *(torch.load, torch.save, np.load, np.save, np.loadtxt, np.fromfile),
}
_METHODS = (
    (io.IOBase, {"write", "writelines", "read", "readline", "readlines"}),
    (queue.Queue | queue.SimpleQueue, {"put", "put_nowait", "get", "get_nowait"}),
    (os.PathLike, {"open", "write_text", "write_bytes", "read_text", "read_bytes", "touch"}),
    (type, {"now", "utcnow", "today"}),
)
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
_SEEDED = (*_GENERATORS, np.random.SeedSequence)
# trace/torch_settings.py looks after these.
_GLOBAL_GENERATORS = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
# Native objects that hold one value, and how to get it.
_HOLDERS: tuple[tuple[Any, Callable[[Any], Any]], ...] = (
    (weakref.ref, weakref.ref.__call__),
    (weakref.ProxyTypes, lambda proxy: proxy.__getattribute__.__self__),
    (contextvars.ContextVar, lambda variable: variable.get(EMPTY)),
    (memoryview, lambda view: (view.obj, view.format, view.shape, view.tobytes())),
    (collections.defaultdict, lambda table: table.default_factory),
)


def is_rewritten_library(module: str) -> bool:
    return f"{module}.".startswith((*_REWRITTEN_LIBRARIES, *_STAGED_LIBRARIES))


def keeps_control_flow(module: str) -> bool:
    """Whether the branches and loops of `module` stay Python's, even if its calls are rewritten."""
    return source.is_library(module) and not f"{module}.".startswith(_STAGED_LIBRARIES)


def home_of(function: Any) -> str:
    """The module that a native callable is from."""
    owner: Any = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    if is_a(owner, types.ModuleType):
        return str(owner.__name__)
    if owner is not None and is_a(function, kinds.NATIVE_FUNCTIONS):
        classes = (owner if is_a(owner, type) else type(owner)).__mro__
        name = function.__name__
        definers = (x for x in classes if is_a(vars(x).get(name), kinds.NATIVE_FUNCTIONS))
        return next(definers, classes[0]).__module__
    is_function = hasattr(function, "__code__") or is_a(function, kinds.NATIVE_FUNCTIONS)
    return str((is_function and function.__module__) or type(function).__module__)


def is_pure(function: Any) -> bool:
    """Whether a native callable depends on its arguments alone, and changes nothing but them."""
    package = home_of(function).partition(".")[0].lstrip("_")
    if is_a(function, kinds.NATIVE_FUNCTIONS) and function.__name__.startswith("start_"):
        return package != "thread"
    return package in _PURE_PACKAGES or any(function is other for other in _HARMLESS)


def refuse_if_effect(function: Any, args: Sequence[Any] = (), kwargs: Any = None) -> None:
    """Refuse a call with a known side effect. A method may be bound, or take `args[0]`."""
    is_function = is_a(function, (types.FunctionType, *kinds.NATIVE_FUNCTIONS))
    name = function.__name__ if is_function or is_a(function, type) else ""
    owner: Any = getattr(function, "__self__", None) if is_function else None
    if owner is None and args and "." in getattr(function, "__qualname__", ""):
        owner = args[0]
    if is_a(owner, io.IOBase):
        refuse_if_hidden_state(owner)
    if name in ("now", "utcnow", "today"):
        if is_a(owner, type) and issubclass(owner, datetime.date):
            _refuse(name)
    elif is_function and (
        function in _EFFECTS or any(name in names and is_a(owner, cls) for cls, names in _METHODS)
    ):
        refuse_unless_installed(name)
    is_seeded = (
        issubclass(function, _SEEDED) if is_a(function, type) else function is np.random.default_rng
    )
    if is_seeded and all(x is None for x in (*args, *(kwargs or {}).values())):
        _refuse(function.__name__, "Draw with torch.rand and its kin, or pass the draws in.")


def refuse_if_impure(function: Any) -> None:
    """Refuse a native function that may be impure, when no guard will repeat its call."""
    refuse_if_effect(function)
    if not is_pure(function):
        name = getattr(function, "__name__", type(function).__name__)
        is_random = name in ("urandom", "getrandom")
        varies = is_random or (home_of(function) == "time" and name != "sleep")
        _refuse(name) if varies else refuse_unless_installed(name)


def refuse_unless_installed(name: str) -> None:
    """Refuse the side effect `name`, unless an installed package causes it.

    Such a package may log or set itself up once, but not inside a compiled loop or branch.
    """
    caller = next(source.user_frames(), frame_at(0)).f_globals.get("__name__")
    if not source.is_installed(caller):
        _refuse(name)
    if name not in ("acquire", "release"):  # of a lock, which it leaves as it was
        refuse_in_region(name)


def refuse_in_region(name: str) -> None:
    if (tracer := current()) and tracer.staging.depth:
        _refuse(name)


def _refuse(name: str, remedy: str = "Call it outside the function.") -> NoReturn:
    refuse(f"compiled code would call `{name}` only once, while compiling", remedy)


def refuse(cause: str, remedy: str, location: Location | None = None) -> NoReturn:
    """Raise a `CaptureError`, and record it so that the program's handlers cannot swallow it."""
    error = CaptureError(cause, remedy, location)
    if tracer := current():
        tracer.refusal = tracer.refusal or error
        tracer.staging.note_unavoidable(error)
    raise error


def refuse_if_existing(x: Any, name: str) -> None:
    """Refuse to set a native attribute of `x`, if `x` existed before the call."""
    for snapshot in recording_snapshots():
        if (label := snapshot.label_of(x)) is not None:
            cause = f"the function changes `{label}.{name}`, which compiled code would do only once"
            refuse(cause, "Set it outside the function.")


def has_hidden_state(x: Any) -> bool:
    """Whether using `x` could change it in a way that no snapshot sees, as with an iterator.

    A file that is open for writing, such as a log, does not count.
    """
    if is_a(x, weakref.ProxyTypes):
        return False
    if is_a(x, io.IOBase):
        return not x.closed and x.readable() and not x.writable()
    is_iterator = is_a(getattr(type(x), "__next__", None), types.WrapperDescriptorType)
    return is_iterator or (is_a(x, _GENERATORS) and not any(x is y for y in _GLOBAL_GENERATORS))


def refuse_if_hidden_state(x: Any, is_direct: bool = False) -> None:
    """Refuse to use such an object if it existed before. A library may advance its own counter.

    `is_direct` says that the running line itself advances it.
    """
    for snapshot in recording_snapshots() if has_hidden_state(x) else ():
        path = snapshot.reads.path_of(x)
        is_users = is_direct and not snapshot.reads.is_foreign(source.acting_module())
        if path and (is_users or not path.is_internal or is_a(x, _GENERATORS)):
            cause = f"`{path.label}` is an iterator or a random generator, whose state is hidden"
            if snapshot is recording_snapshots()[0]:
                refuse(cause, "Draw from it outside the function, and pass the result in.")
            cause += ", and this loop or branch advances it"
            refuse(cause, "Index a tensor instead.", snapshot.location)


def native_state(x: Any) -> list[Any] | None:
    """Report and return the values that native code keeps in `x`, or None if it keeps none."""
    for classes, getter in _HOLDERS:
        if is_a(x, classes):
            for snapshot in recording_snapshots():
                if (label := snapshot.label_of(x)) is not None:
                    snapshot.reads.call(getter, (x,), getter(x), label)
            return [getter(x)]
    if not _has_native_state(type(x)):
        return None
    read(Reads.pin, x)
    return []


@kinds.memoize_by_class
def _has_native_state(cls: type) -> bool:
    if issubclass(cls, (type, types.ModuleType, types.SimpleNamespace, torch.Tensor)):
        return False
    return any(
        is_a(vars(x).get("__new__"), types.BuiltinFunctionType) or not kinds.can_change(x)
        for x in cls.__mro__[:-1]
    )
