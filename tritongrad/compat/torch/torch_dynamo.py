"""Keeps `torch.compile` from tracing tritongrad's own code."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_F = TypeVar("_F", bound=Callable[..., Any])


def outside_dynamo(fn: _F) -> _F:
    """Under `torch.compile`, make `fn` a graph break, and trace nothing that it calls."""
    return cast(_F, torch.compiler.disable(fn))


def unless_exporting(call: _F) -> _F:
    """`outside_dynamo` for the `__call__` of a wrapper.

    A strict `torch.export` allows no graph break, so it traces the wrapper's `__wrapped__` instead.
    """
    opaque, result = outside_dynamo(call), outside_dynamo(call)

    def traced(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # In torch 2.11, Dynamo takes `is_exporting()` to be true under `torch.compile` too.
        if torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True):
            return self.__wrapped__(*args, **kwargs)
        return opaque(self, *args, **kwargs)

    vars(result)["_torchdynamo_inline"] = traced  # Dynamo traces this in place of `result`
    return result


def math_function(target: object) -> object:
    """The function of `math` for which Dynamo has put `target` in its graph, or None."""
    name = getattr(target, "__name__", "")
    is_torchs = name.startswith("_sym_") and getattr(torch, name, None) is target
    return getattr(math, name.removeprefix("_sym_"), None) if is_torchs else None
