"""A compiled module: the original's twin, of a subclass, with the very same attribute dict.

So the two share parameters, buffers, hooks and `training`, and have one `state_dict`.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from tritongrad.options import Options
from tritongrad.runtime.compiled import CompiledFunction


class CompiledModule:
    __slots__ = ()
    _tritongrad_call: CompiledFunction
    _tritongrad_forward: CompiledFunction

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._tritongrad_call(*args, **kwargs)

    def _get_name(self) -> str:
        return f"Compiled{type(self).__name__}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return compile_module, (self._tritongrad_call.__wrapped__, self._tritongrad_call.options)


@functools.cache
def _compiled_class(base: Any) -> type:
    """Libraries read a model's class name, and the signature of its `forward`. Those are kept."""

    def forward(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        return self._tritongrad_forward(*args, **kwargs)

    members = {
        "__slots__": ("_tritongrad_call", "_tritongrad_forward"),
        "__module__": base.__module__,
        "forward": functools.wraps(base.forward)(forward),
    }
    return type(base.__name__, (CompiledModule, base), members)


def compile_module(module: torch.nn.Module, options: Options) -> Any:
    base: type = type(module)
    twin: Any = object.__new__(_compiled_class(base))
    object.__setattr__(twin, "__dict__", module.__dict__)
    object.__setattr__(twin, "_tritongrad_call", CompiledFunction(module, options))
    object.__setattr__(twin, "_tritongrad_forward", CompiledFunction(module.forward, options))
    return twin


def unwrap(fn: Any) -> tuple[Any, Options | None]:
    """What `fn` was compiled from and with, or else `fn` itself."""
    fn = fn._tritongrad_call if isinstance(fn, CompiledModule) else fn
    return (fn.__wrapped__, fn.options) if isinstance(fn, CompiledFunction) else (fn, None)
