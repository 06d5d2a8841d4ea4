"""Finds the Python function that a `torch.library` operator runs.

The dispatcher keeps its kernels in C++, and does not hand them out. So the operator is called on a
thread of its own, with a profile hook that ends the call as it enters its first Python function.
"""

from __future__ import annotations

import gc
import inspect
import sys
import types
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket

from tritongrad.compat.torch.torch_modes import without_overrides

_TORCHS_OWN = "aten", "prims", "prim", "profiler"


class KernelCall(NamedTuple):
    """A call of a Python function, with the arguments as the dispatcher has converted them."""

    function: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class _Entered(BaseException):
    pass


def is_custom_operator(x: Any) -> bool:
    return issubclass(type(x), OpOverload | OpOverloadPacket) and not name_of(x).startswith(
        tuple(f"{namespace}::" for namespace in _TORCHS_OWN)
    )


def name_of(op: Any) -> str:
    return str(op._qualified_op_name if isinstance(op, OpOverloadPacket) else op._schema.name)


def has_autocast_rule(op: Any) -> bool:
    overloads = (
        [getattr(op, x) for x in op.overloads()] if isinstance(op, OpOverloadPacket) else [op]
    )
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return any(has_kernel(x.name(), f"Autocast{key}") for x in overloads for key in ("CPU", "CUDA"))


def has_key_set(call: KernelCall) -> bool:
    """Whether the kernel was registered `with_keyset=True`."""
    return any(isinstance(x, torch.DispatchKeySet) for x in call.args)


def first_python_call(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> KernelCall | None:
    """The first call that `op(*args, **kwargs)` would make to Python. None of that runs."""
    entered: list[tuple[types.FrameType, dict[str, Any]]] = []

    def hook(frame: types.FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_globals.get("__name__") != OpOverload.__module__:
            entered.append((frame, dict(frame.f_locals)))
            raise _Entered  # which also removes the hook

    def probe() -> None:
        was_enabled = gc.isenabled()
        gc.disable()  # a finalizer would be taken for the kernel
        sys.setprofile(hook)
        try:
            op(*args, **kwargs)
        except (_Entered, RuntimeError, TypeError):  # the real call reports wrong arguments
            pass
        finally:
            sys.setprofile(None)
            if was_enabled:
                gc.enable()

    def probe_plainly() -> None:
        with without_overrides():
            probe()

    with ThreadPoolExecutor(1) as fresh_state:  # hooks and modes belong to a thread
        fresh_state.submit(probe_plainly).result()
    return _call_of(*entered[0]) if entered else None


def _call_of(frame: types.FrameType, variables: dict[str, Any]) -> KernelCall | None:
    """A frame that has ended refers to its function."""
    code = frame.f_code
    held = (x for x in gc.get_referents(frame) if type(x) is types.FunctionType)
    if not (function := next((x for x in held if x.__code__ is code), None)):
        return None
    names, rest, keywords = inspect.getargs(code)
    args = [variables[name] for name in names[: code.co_argcount]]
    kwargs = {name: variables[name] for name in names[code.co_argcount :]}
    args += variables[rest] if rest else ()
    return KernelCall(function, args, kwargs | (variables[keywords] if keywords else {}))
