"""A compiled module: a wrapper that subclasses the original's class, and shares its `__dict__`.

So the two have the same parameters, buffers, hooks and `training`, and one `state_dict`. For
anything outside that dict, such as the class that a parametrization swaps in, the wrapper defers to
the original.
"""

from __future__ import annotations

import abc
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from tritongrad.compat.torch import torch_modes, torch_nn
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.options import Options

_SLOTS = "_tritongrad_call", "_tritongrad_forward", "_tritongrad_replicas"


class CompiledModule:
    __slots__ = ()
    _tritongrad_base: Any  # the class that it was compiled from
    _tritongrad_options: Options
    _tritongrad_call: CompiledFunction
    _tritongrad_forward: CompiledFunction
    _tritongrad_replicas: CompiledFunction

    def __init_subclass__(cls) -> None:
        """The base's own hook must not run: it may register the wrapper's class in its place."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        """`type(compiled)(...)` makes another module, compiled with the same options."""
        _adopt(self, self._tritongrad_base(*args, **kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch_modes.is_fx_tracing():  # the wrapper is the submodule that FX knows
            return self._tritongrad_base.__call__(self, *args, **kwargs)
        return self._tritongrad_call(*args, **kwargs)

    @property
    def __class__(self) -> Any:
        return type(_original(self))

    @__class__.setter
    def __class__(self, cls: Any) -> None:
        _original(self).__class__ = cls

    def __getattr__(self, name: str) -> Any:
        if name not in _SLOTS:
            return getattr(_original(self), name)
        # Code that copies modules by hand has made this one with `__new__` alone.
        original: Any = object.__new__(self._tritongrad_base)
        object.__setattr__(original, "__dict__", self.__dict__)
        _adopt(self, original)
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(original := _original(self), name, value)
        if name == "__dict__":
            object.__setattr__(self, name, original.__dict__)

    def __delattr__(self, name: str) -> None:
        delattr(_original(self), name)

    def _get_name(self) -> str:
        return f"Compiled{self.__class__.__name__}"

    def __prepare_scriptable__(self) -> Any:
        return _original(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return compile_module, (_original(self), self._tritongrad_options)

    def __copy__(self) -> Any:
        return compile_module(copy.copy(_original(self)), self._tritongrad_options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        wrapper = compile_module(copy.deepcopy(_original(self), memo), self._tritongrad_options)
        return memo.get(
            id(self), wrapper
        )  # The memo has a copy already if the module refers to its wrapper.


class _ReplicaCall:
    """`DataParallel` makes new replicas for each call, so they must share their graphs."""

    def __init__(self, replica: torch.nn.Module, shared: CompiledFunction) -> None:
        self.__wrapped__, self.shared = replica, shared

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.shared(self.__wrapped__, *args, **kwargs)


def _call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _replicate(wrapper: CompiledModule) -> Any:
    replica = getattr(_original(wrapper), torch_nn.REPLICATE_METHOD)()
    compiled = compile_module(replica, wrapper._tritongrad_options)
    call = _ReplicaCall(replica, wrapper._tritongrad_replicas)
    object.__setattr__(compiled, "_tritongrad_call", call)
    return compiled


def _apply(wrapper: CompiledModule, fn: Callable[..., Any]) -> Any:
    """`fn` gets the original, since an initialiser often tests `type(module)`."""
    _original(wrapper).apply(fn)
    return wrapper


def _original(wrapper: CompiledModule) -> Any:
    return wrapper._tritongrad_call.__wrapped__


def _adopt(wrapper: CompiledModule, module: torch.nn.Module) -> None:
    object.__setattr__(wrapper, "__dict__", module.__dict__)
    functions: list[Callable[..., Any]] = [module, module.forward, _call]
    for name, fn in zip(_SLOTS, functions, strict=True):
        object.__setattr__(wrapper, name, CompiledFunction(fn, wrapper._tritongrad_options))


@functools.cache
def _compiled_class(base: Any, options: Options) -> type:
    """Libraries read a model's class name, and the signature of its `forward`. Those are kept."""

    def forward(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        return self._tritongrad_forward(*args, **kwargs)

    members = {
        "__slots__": _SLOTS,
        "__module__": base.__module__,
        "_tritongrad_base": base,
        "_tritongrad_options": options,
        "forward": functools.wraps(inspect.getattr_static(base, "forward"))(forward),
        torch_nn.REPLICATE_METHOD: _replicate,
    }
    if base.apply is torch.nn.Module.apply:
        members["apply"] = _apply
    # A metaclass may keep a registry too, so only Python's own part of it runs.
    make: Callable[..., type] = (abc.ABCMeta if isinstance(base, abc.ABCMeta) else type).__new__
    return make(type(base), base.__name__, (CompiledModule, base), members)


def compile_module(module: torch.nn.Module, options: Options) -> Any:
    base: type = type(module)
    wrapper: Any = object.__new__(_compiled_class(base, options))
    _adopt(wrapper, module)
    return wrapper


def compiled_function(fn: Any) -> CompiledFunction:
    """What a call of `fn` goes through, or would if `fn` were compiled with no options."""
    if isinstance(fn, CompiledModule) and isinstance(fn._tritongrad_call, CompiledFunction):
        return fn._tritongrad_call
    if isinstance(fn, CompiledFunction):
        return fn
    original, options = unwrap(fn)
    return CompiledFunction(original, options or Options())


def unwrap(fn: Any) -> tuple[Any, Options | None]:
    """The original and the options of a compiled function or module. Else `(fn, None)`."""
    if isinstance(fn, CompiledModule):
        return _original(fn), fn._tritongrad_options
    return (fn.__wrapped__, fn.options) if isinstance(fn, CompiledFunction) else (fn, None)
