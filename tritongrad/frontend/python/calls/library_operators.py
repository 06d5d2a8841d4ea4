"""Sees inside a `torch.library` operator whose kernel is plain, differentiable Python.

    lib.impl("scan", my_scan, "CompositeImplicitAutograd")
    torch.ops.mine.scan(xs)             is captured as my_scan(xs), so its loops stay loops

That holds where the dispatcher would call the function before anything else. An operator that has
a backward of its own, as one from `custom_op` does, stays an extern.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritongrad import source
from tritongrad.compat.torch import torch_library, torch_modes
from tritongrad.compat.torch.torch_library import KernelCall
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.python.calls import known_calls
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar, class_of
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.snapshot import read_tree
from tritongrad.frontend.trace.tracer import Tracer, active

_FIRST_STAND_IN = 2**40 + 12345  # no program is likely to pass this number, or those after it


def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    tracer, name = active(), torch_library.name_of(op)
    inside = tracer.staging.open_operators  # a kernel may call its operator again, to redispatch
    if name in inside or not (kernel := _kernel_call(tracer, op, args, kwargs)):
        return known_calls.call(op, *args, **kwargs)
    inside.add(name)
    try:
        return tracer.callee(kernel.function)(*kernel.args, **kernel.kwargs)
    finally:
        inside.remove(name)


def _kernel_call(tracer: Tracer, op: Any, args: Any, kwargs: Any) -> KernelCall | None:
    """The call that `op` makes, if it goes straight to a function of the user's or a library's."""
    if torch_modes.is_any_autocast_enabled() and torch_library.has_autocast_rule(op):
        return None
    read_tree((args, kwargs))
    numbers: dict[float, Any] = {}  # the dispatcher cannot convert a symbolic one

    def stand_in(x: Any) -> Any:
        if not isinstance(x, SymbolicScalar | torch.SymInt) or class_of(x) is bool:
            return x
        numbers[number := _FIRST_STAND_IN + len(numbers)] = x
        return float(number) if class_of(x) is float else number

    given = pytree.tree_map(stand_in, tracer.fakes((args, kwargs)))
    found = torch_library.first_python_call(op, *given)
    if not found or source.is_library(kinds.module_of(found.function)):
        return None
    passed = found.args, found.kwargs
    if not _tensors(given) <= _tensors(passed) or torch_library.has_key_set(found):
        return None  # it is the kernel of some operator that this one calls, or it redispatches
    passed = pytree.tree_map_only((int, float), lambda x: numbers.get(x, x), passed)
    return KernelCall(found.function, *pytree.tree_map_only(Tensor, tracer.original, passed))


def _tensors(tree: Any) -> set[int]:
    return {id(x) for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)}
