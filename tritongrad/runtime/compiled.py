"""What `compile` returns: a callable that picks, or makes, the graph that fits each call."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from tritongrad import source, torch_internals
from tritongrad.errors import CaptureError, FallbackWarning, InputError, RecompileWarning
from tritongrad.frontend import tracer
from tritongrad.frontend.capture import Captured, capture
from tritongrad.frontend.input_shapes import InputShapes
from tritongrad.frontend.python_state import Snapshot
from tritongrad.options import Options
from tritongrad.runtime.dump import Dump
from tritongrad.runtime.dynamic import ShapeHistory
from tritongrad.runtime.executable import Compiler, compiling
from tritongrad.runtime.graph import Graph
from tritongrad.runtime.guards import Guard, Settings

_WARN_AFTER_COMPILES = 16
_GRAPHS_KEPT = 64
_GIVE_UP_AFTER_FAILURES = 8


class _Entry(NamedTuple):
    guard: Guard
    graph: Graph | None  # None where capture failed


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


def _lazy_modules(state: Snapshot) -> list[Any]:
    facts = enumerate(state.facts)
    found = (i for i, x in facts if x.test == "type" and issubclass(x.expected, LazyModuleMixin))
    return list(filter(torch_internals.awaits_first_call, map(state.value_at, found)))


class CompiledFunction:
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.__wrapped__, self.options = fn, options
        self._entries: list[_Entry] = []  # the newest first
        self.shapes = ShapeHistory(options.dynamic)
        self._compiles = self._failures = 0
        self._warned: set[str] = set()
        self._lazy_modules: weakref.WeakSet[Any] = weakref.WeakSet()  # that have had their chance

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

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

    @torch_internals.outside_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if outer := tracer.current():  # another compiled function takes this one in
            return outer.callee(self.__wrapped__)(*args, **kwargs)
        try:
            graph, inputs = self._select(args, kwargs)
            if graph:
                graph.check_aliasing(inputs)
        except CaptureError as error:
            if self.options.fullgraph or isinstance(error, InputError):
                raise
            graph = None
            self._warn(FallbackWarning, f"{error}\ntritongrad runs this call eagerly.")
        return graph(inputs) if graph else self.__wrapped__(*args, **kwargs)

    def _select(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Graph | None, Sequence[Tensor]]:
        roots, settings = _roots(self.__wrapped__, args, kwargs), Settings.now()
        if not isinstance(found := self._find(roots, settings), str):
            return found
        if self._failures >= _GIVE_UP_AFTER_FAILURES:
            return None, ()
        with compiling():  # another thread may have compiled it while this one waited
            found = self._find(roots, settings)
            return self._compile(args, kwargs, found, settings) if isinstance(found, str) else found

    def _find(
        self, roots: Sequence[Any], settings: Settings
    ) -> tuple[Graph | None, Sequence[Tensor]] | str:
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
    ) -> tuple[Graph | None, Sequence[Tensor]]:
        fn = self.__wrapped__
        state = take_snapshot(fn, args, kwargs)
        if waiting := [x for x in _lazy_modules(state) if x not in self._lazy_modules]:
            self._lazy_modules.update(waiting)
            return None, ()  # only an eager call can make their parameters

        def attempt(shapes: InputShapes) -> tuple[Captured, Graph]:
            policy = self.options.checkpoint
            captured = capture(fn, args, kwargs, state, policy, settings.is_transformed, shapes)
            assert not captured.measure or not isinstance(captured.measure(captured.inputs), str)
            dump = Dump.from_environment(captured.function.name)
            compiler = Compiler(captured.function, self.options.target, captured.device, dump)
            return captured, Graph(captured, compiler)

        shaped = [fact for fact in state.facts if not is_lazy(fact.expected)]
        try:
            # A transform's inputs are all tensors, so it has no place for sizes.
            facts = () if settings.is_transformed else shaped
            captured, graph = self.shapes.compile(facts, attempt)
        except CaptureError as error:
            if not self.options.fullgraph and not isinstance(error, InputError):
                tensors = [fact.expected for fact in shaped if fact.test == "tensor"]
                self._remember(_Entry(Guard(state.facts, tensors, settings), None))
                self._failures += 1
            raise
        graph.load(captured.inputs)
        self._remember(_Entry(Guard(state.facts, captured.inputs, settings, captured), graph))
        self._compiles += 1
        if self._compiles == _WARN_AFTER_COMPILES:
            cause = (
                f"{self._compiles} compilations so far, the last as the guard on `{changed}` failed"
            )
            remedy = "Pass numbers that vary as tensors, and pad such sizes to a few lengths."
            self._warn(RecompileWarning, source.describe(source.caller(), cause, remedy))
        return graph, [*captured.inputs, *map(state.value_at, captured.objects)]

    def _remember(self, entry: _Entry) -> None:
        self._entries = [entry, *self._entries[: _GRAPHS_KEPT - 1]]

    def _warn(self, category: type[Warning], message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            file, line = source.caller() or (__file__, 0)
            warnings.warn_explicit(message, category, file, line)
