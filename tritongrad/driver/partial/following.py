"""Decides what a function that runs in Python calls in the place of each callee.

    a function that may reach a loop    its version from frontend/breaks/break_syntax.py
    a module or another object          the same, for its `__call__`
    a recurrent layer, a combinator     a call that is compiled as a whole
    a custom function's `apply`         that of a subclass, whose forward and backward are followed
    anything else                       itself

Only running a function shows whether it reaches a loop. So now and then a call *explores*, and
follows everything. The other calls follow only the functions that have led to a compiled loop.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint

from tritongrad import source
from tritongrad.compat.cpython.python_frames import frame_at, locals_of
from tritongrad.compat.torch.torch_nn import DECORATOR_MODULES, MODULE_HOOKS
from tritongrad.frontend.breaks import break_syntax
from tritongrad.frontend.state.value_kinds import module_of
from tritongrad.frontend.trace import long_backwards
from tritongrad.ir import Location

Fn = Callable[..., Any]

# The libraries that call the user's code. Their calls are followed, but their loops are Python's.
_CALL_THE_USER = (
    *("torch.nn.modules.", "torch.nn.parallel.", "tritongrad.control_flow", "tritongrad.eager"),
    *("tritongrad.recurrence", "tritongrad.options"),
)
_WRAP_THE_USER = *DECORATOR_MODULES, "torch.autograd.function", "contextlib"
_LAYERS = torch.nn.LSTM.forward, torch.nn.GRU.forward, torch.nn.RNN.forward
_COMBINATORS = "scan", "while_loop", "recurrent"
_APPLY = vars(torch.autograd.Function)["apply"]
_FUNCTION_CLASS = type(torch.autograd.Function)


@dataclass(slots=True)
class _Followed:
    code: types.CodeType  # kept, so that its id is not reused
    rewritten: break_syntax.Rewritten | None
    leads_to_loop: bool = False


class CallGraph:
    """What the calls of one compiled function have shown about the functions that they reach."""

    def __init__(self, probes: bool) -> None:
        self.probes = probes
        self.functions: dict[int, _Followed] = {}  # by the id of their code, original or rewritten
        self.asks_for_gradients = False

    def add(self, function: types.FunctionType) -> _Followed:
        module, rewritten = module_of(function), None
        is_wrapper = hasattr(function, "__wrapped__")
        if source.is_library(module):
            if module.startswith(_CALL_THE_USER) or (is_wrapper and module in _WRAP_THE_USER):
                rewritten = break_syntax.rewritten(function, calls_only=True, probes=False)
        elif not source.is_installed(module) or _uses_torch(
            module.partition(".")[0], len(sys.modules)
        ):
            rewritten = break_syntax.rewritten(function, calls_only=False, probes=self.probes)
        elif is_wrapper:
            rewritten = break_syntax.rewritten(function, calls_only=True, probes=False)
        followed = self.functions[id(function.__code__)] = _Followed(function.__code__, rewritten)
        if rewritten:
            self.functions[id(rewritten.code)] = followed
            self.asks_for_gradients |= rewritten.asks_for_gradients
        return followed

    def note_refusal(self, location: Location | None) -> None:
        """The refused line may be in a function that is called only after a loop has run."""
        line = source.quote(location) if location else ""
        self.asks_for_gradients |= bool(re.search(r"\b(grad|retain_grad|register_hook)\(", line))

    def note_loop(self) -> None:
        """A compiled loop has run, so every function that is running leads to one."""
        frame: types.FrameType | None = frame_at(1)
        while frame:
            if followed := self.functions.get(id(frame.f_code)):
                followed.leads_to_loop = True
            frame = frame.f_back


@functools.lru_cache(maxsize=256)
def _uses_torch(package: str, modules_loaded: int) -> bool:
    """Whether any module of `package` has imported torch. If none has, it has no loop of ours."""
    modules = (x for name, x in [*sys.modules.items()] if name.partition(".")[0] == package)
    values = (x for module in modules for x in [*getattr(module, "__dict__", {}).values()])
    return any(
        x is torch or x is torch.nn or x is torch.Tensor or x is torch.nn.Module for x in values
    )


class Follower:
    """The hook `callee`. A subclass adds those for loops."""

    def __init__(self, graph: CallGraph, explorer: Follower | None) -> None:
        """`explorer` takes the functions that are new. It is None if this one explores."""
        self.graph, self._functions, self._explorer = graph, graph.functions, explorer
        self._cell = types.CellType(self)
        self._subclass = functools.lru_cache(maxsize=64)(self._make_subclass)

    def whole_call(self, function: Fn, otherwise: Fn, /, *args: Any, **kwargs: Any) -> Any:
        """Compile a call of `function`, which is one loop, or else call `otherwise`."""
        raise NotImplementedError

    def callee(self, f: Any) -> Any:
        kind = type(f)
        if kind is types.BuiltinFunctionType:
            if type(f.__self__) is _FUNCTION_CLASS:
                return self._apply(f)
            return _own_locals if f is locals else f
        if kind is types.FunctionType:
            return self._function(f)
        if kind is types.MethodType:
            if type(f.__self__) is _FUNCTION_CLASS and (applied := self._apply(f)) is not f:
                return applied
            new = self.callee(f.__func__)
            return f if new is f.__func__ else types.MethodType(new, f.__self__)
        if kind is functools.partial:
            new = self.callee(f.func)
            return f if new is f.func else functools.partial(new, *f.args, **f.keywords)
        if isinstance(call := _special(kind, "__call__"), types.FunctionType):
            is_skipped = call is torch.nn.Module.__call__ and self._is_plain_module(f)
            return (
                f
                if is_skipped or (new := self._function(call)) is call
                else types.MethodType(new, f)
            )
        if call is _CONSTRUCT and isinstance(init := _special(f, "__init__"), types.FunctionType):
            return (
                f
                if (new := self._function(init)) is init
                else functools.partial(_construct, f, new)
            )
        return functools.partial(self._with_callback, f) if f is map else f

    def _function(self, function: types.FunctionType) -> Any:
        if function in _LAYERS or _is_combinator(function):
            return functools.partial(self.whole_call, function, self._rewritten(function))
        if function is torch.utils.checkpoint.checkpoint:
            return functools.partial(self._with_callback, function)
        return self._rewritten(function)

    def _rewritten(self, function: types.FunctionType) -> Any:
        hooks = self
        if not (followed := self._functions.get(id(function.__code__))):
            followed, hooks = self.graph.add(function), self._explorer or self
        elif self._explorer and not followed.leads_to_loop:
            return function
        return followed.rewritten.bound(function, hooks._cell) if followed.rewritten else function

    def _is_plain_module(self, module: Any) -> bool:
        """Whether `module` is known to reach no loop. All modules have the same `__call__`."""
        members = vars(module)
        if not self._explorer or "forward" in members or any(map(members.get, MODULE_HOOKS)):
            return False
        forward = type(module).forward
        return forward not in _LAYERS and self._is_known_to_be_plain(forward)

    def _is_known_to_be_plain(self, function: Any) -> bool:
        followed = self._functions.get(id(getattr(function, "__code__", None)))
        return bool(self._explorer and followed and not followed.leads_to_loop)

    def _with_callback(self, function: Fn, /, *args: Any, **kwargs: Any) -> Any:
        """Call a library's `function`, which calls its first argument."""
        return function(*map(self.callee, args[:1]), *args[1:], **kwargs)

    def _apply(self, method: Any) -> Any:
        cls = method.__self__
        is_registered = _special(cls, "__init_subclass__") is not _special(
            object, "__init_subclass__"
        )
        if (
            is_registered
            or method != _APPLY.__get__(None, cls)
            or source.is_library(cls.__module__)
        ):
            return method
        if self._is_known_to_be_plain(cls.forward) and self._is_known_to_be_plain(cls.backward):
            return method
        return _APPLY.__get__(None, self._subclass(cls))

    def _make_subclass(self, cls: Any) -> Any:
        """Native code calls a custom function's methods, so there is no call to rewrite."""

        def followed(name: str) -> Any:
            @functools.wraps(getattr(cls, name))
            def method(*args: Any, **kwargs: Any) -> Any:
                with long_backwards.limited() if name == "backward" else contextlib.nullcontext():
                    return self.callee(getattr(cls, name))(*args, **kwargs)

            return staticmethod(method)

        names = (
            x
            for x in ("forward", "backward")
            if getattr(cls, x) is not getattr(torch.autograd.Function, x)
        )
        return type(cls)(cls.__name__, (cls,), {name: followed(name) for name in names})


def _special(cls: type, name: str) -> Any:
    """The method `name` of `cls`, found as Python finds a special method."""
    for base in cls.__mro__:
        if name in (members := vars(base)):
            return members[name]
    return None


_CONSTRUCT = _special(type, "__call__")


def _is_combinator(function: types.FunctionType) -> bool:
    return function.__name__ in _COMBINATORS and function.__code__.co_qualname.startswith(
        "combinator."
    )


def _construct(cls: Any, init: Fn, /, *args: Any, **kwargs: Any) -> Any:
    """What calling `cls` does, with `init` for its `__init__`."""
    instance = (
        object.__new__(cls) if cls.__new__ is object.__new__ else cls.__new__(cls, *args, **kwargs)
    )
    if type(instance) is cls:
        init(instance, *args, **kwargs)
    elif cls in type(instance).__mro__:
        type(instance).__init__(instance, *args, **kwargs)
    return instance


def _own_locals() -> dict[str, Any]:
    """`locals()`, without the variables that rewriting has added."""
    variables = locals_of(frame_at(1))
    for name in [x for x in variables if x.startswith("@")]:
        del variables[name]
    return variables
