"""What `compile` returns: a callable that picks, or makes, the graph that fits each call."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from tritongrad import blame, source, torch_internals
from tritongrad.errors import CaptureError, FallbackWarning, InputError, RecompileWarning
from tritongrad.frontend import tracer
from tritongrad.frontend.capture import capture
from tritongrad.frontend.paths import Path
from tritongrad.frontend.python_state import Snapshot
from tritongrad.ir.errors import TritongradError
from tritongrad.options import Options
from tritongrad.runtime import failed_calls, observers
from tritongrad.runtime.dump import Dump
from tritongrad.runtime.dynamic import ShapeHistory
from tritongrad.runtime.executable import Compiler, compiling
from tritongrad.runtime.graph import Graph
from tritongrad.runtime.guards import Guard, Settings

_WARN_AFTER_COMPILES = 16
_GRAPHS_KEPT = 64
_GIVE_UP_AFTER_FAILURES = 8


class _Fallback(NamedTuple):
    """Why a call runs eagerly."""

    message: str  # empty if that is no cause for a warning
    is_certain: bool = True  # else the program may be at fault, and then eager will raise


class _Entry(NamedTuple):
    guard: Guard
    graph: Graph | _Fallback


_Selected: TypeAlias = tuple[Graph | _Fallback, Sequence[Tensor]]


def take_snapshot(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Snapshot:
    """Its roots are in the order of `_roots`, and named as in the function's signature."""
    target = fn.forward if isinstance(fn, torch.nn.Module) else fn
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][: len(args)]
    names += [f"args[{i}]" for i in range(len(names), len(args))]
    labels = ["self", "the number of arguments", "the keywords", *names, *kwargs]
    return Snapshot(list(zip(labels, _roots(fn, args, kwargs), strict=True)))


def _roots(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, ...]:
    return fn, len(args), tuple(kwargs), *args, *kwargs.values()


class _NeedsEagerCall(BaseException):
    """Capture has come to a lazy module, whose parameters only an eager call can make."""


class CompiledFunction:
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.__wrapped__, self.options = fn, options
        self._binds = hasattr(type(fn), "__get__") and not inspect.ismethod(fn)
        self._entries: list[_Entry] = []  # the newest first
        self.shapes = ShapeHistory(options.dynamic)
        self._compiles = 0
        self._failures: Counter[str] = Counter()  # by the guard that led to them
        self._warned: set[str] = set()
        self._lazy_modules: weakref.WeakSet[Any] = weakref.WeakSet()  # that have had their chance

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """It is a method only where its original would be: a builtin or a bound method is not."""
        is_method = instance is not None and self._binds
        return types.MethodType(self, instance) if is_method else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle finds a function by its name, which under `@compile` is this object's."""
        name = getattr(self, "__qualname__", "")
        named: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            named = getattr(named, part, None)
        if named is self:
            return name
        is_sibling = isinstance(named, CompiledFunction) and named.__wrapped__ is self.__wrapped__
        return type(self), (named if is_sibling else self.__wrapped__, self.options)

    @torch_internals.unless_exporting
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if outer := tracer.current():  # another compiled function takes this one in
            return outer.callee(self.__wrapped__)(*args, **kwargs)
        if observers.needs_original():
            return self.__wrapped__(*args, **kwargs)
        graph, inputs = self._select(args, kwargs)
        if isinstance(graph, _Fallback):
            return self._run_eagerly(graph, args, kwargs)
        try:
            graph.check_aliasing(inputs)
        except CaptureError as error:
            fallback = self._fall_back(error)
        else:
            try:
                return graph(inputs)
            except Exception as error:
                if not (refusal := failed_calls.refusal(graph.captured, error, self.options)):
                    raise
                fallback = _Fallback(str(refusal), is_certain=False)
        return self._run_eagerly(fallback, args, kwargs)

    def _run_eagerly(self, why: _Fallback, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        message = why.message and f"{why.message}\ntritongrad runs this call eagerly."
        if why.is_certain:
            self._warn(FallbackWarning, message)
        result = self.__wrapped__(*args, **kwargs)
        self._warn(FallbackWarning, message)
        return result

    def _select(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Selected:
        roots, settings = _roots(self.__wrapped__, args, kwargs), Settings.now()
        if not isinstance(found := self._find(roots, settings), str):
            return found
        if self._failures[found] >= _GIVE_UP_AFTER_FAILURES:
            cause = (
                f"capture has failed for {_GIVE_UP_AFTER_FAILURES} calls that differ in `{found}`, "
                "and is not tried for any more of them"
            )
            remedy = "Mend what the first warning names."
            return _Fallback(source.describe(source.caller(), cause, remedy)), ()
        with compiling():  # another thread may have compiled it while this one waited
            found = self._find(roots, settings)
            return self._compile(args, kwargs, found, settings) if isinstance(found, str) else found

    def _find(self, roots: Sequence[Any], settings: Settings) -> _Selected | str:
        """The graph that fits and its inputs, or else what has changed since the newest."""
        changed = ""
        for guard, graph in self._entries:
            inputs = guard(roots, settings)
            if not isinstance(inputs, str):
                return graph, inputs
            changed = changed or inputs
        return changed

    def _compile(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], changed: str, settings: Settings
    ) -> _Selected:
        fn = self.__wrapped__
        state = take_snapshot(fn, args, kwargs)
        # A transform's inputs are all tensors, so it has no place for sizes.
        varying = None if settings.is_transformed else self.shapes.varying(state)
        try:
            state.observe(self._stop_at_lazy_module)
            policy = self.options.checkpoint
            captured = capture(fn, args, kwargs, state, policy, settings.is_transformed, varying)
            assert not captured.measure or not isinstance(captured.measure(captured.inputs), str)
            if any(isinstance(x, torch_internals.FakeTensor) for x in captured.inputs):
                self._remember(_Entry(Guard(state.facts, captured.inputs, settings), _Fallback("")))
                return _Fallback(""), ()  # there are no values to compute
            dump = Dump.from_environment(captured.function.name)
            compiler = Compiler(captured.function, self.options.target, captured.device, dump)
            (graph := Graph(captured, compiler)).load(captured.inputs)
        except _NeedsEagerCall:
            return _Fallback(""), ()
        except Exception as error:
            fallback = self._fall_back(error)
            tensors = [x for x in state.tensors if not is_lazy(x)]
            self._remember(_Entry(Guard(state.facts, tensors, settings), fallback))
            self._failures[changed] += 1
            return fallback, ()
        self.shapes.learn(captured)
        self._remember(_Entry(Guard(state.facts, captured.inputs, settings, captured), graph))
        self._compiles += 1
        if self._compiles == _WARN_AFTER_COMPILES:
            cause = (
                f"{self._compiles} compilations so far, the last as the guard on `{changed}` failed"
            )
            remedy = "Pass numbers that vary as tensors, and pad such sizes to a few lengths."
            self._warn(RecompileWarning, source.describe(source.caller(), cause, remedy))
        return graph, [*captured.inputs, *map(state.value_at, captured.objects)]

    def _stop_at_lazy_module(self, path: Path) -> None:
        module = path.value
        is_lazy = issubclass(type(module), LazyModuleMixin) and module not in self._lazy_modules
        if is_lazy and torch_internals.awaits_first_call(module):
            self._lazy_modules.add(module)
            raise _NeedsEagerCall

    def _fall_back(self, error: Exception) -> _Fallback:
        """Or raise `error`, if running eagerly is no answer to it."""
        if blame.is_ours(error):
            if self.options.fullgraph:
                raise blame.as_internal(error) from error
            return _Fallback(str(blame.as_internal(error)), is_certain=False)
        is_refusal = isinstance(error, CaptureError) and not isinstance(error, InputError)
        is_final = isinstance(error, TritongradError | MemoryError | OSError | Warning)
        if self.options.fullgraph or (is_final and not is_refusal):
            raise error
        if is_refusal:
            return _Fallback(str(error))
        cause = f"this line works eagerly, but capture meets {blame.cause_of(error)}"
        remedy = "Move it out of the compiled function."
        return _Fallback(source.describe(source.location_in(error), cause, remedy), False)

    def _remember(self, entry: _Entry) -> None:
        self._entries = [entry, *self._entries[: _GRAPHS_KEPT - 1]]

    def _warn(self, category: type[Warning], message: str) -> None:
        if message and message not in self._warned:
            self._warned.add(message)
            file, line = source.caller() or (__file__, 0)
            warnings.warn_explicit(message, category, file, line)
