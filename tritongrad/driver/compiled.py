"""What `compile` returns: a callable that picks, or makes, the graph that fits each call."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import sys
import types
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from tritongrad import blame, source, targets
from tritongrad.compat.torch import torch_dynamo, torch_nn
from tritongrad.driver import call_to_programs, failed_calls, observers
from tritongrad.driver.autotuning.autotuner import tuned_graph
from tritongrad.driver.compile_history import CompileHistory, CompileRecord
from tritongrad.driver.critical_section import compiling
from tritongrad.driver.dump import Dump
from tritongrad.driver.graph import Graph
from tritongrad.driver.guards import Guard, Settings
from tritongrad.driver.partial.partial_function import PartialFunction
from tritongrad.driver.partial.sites import NO_OBSTACLE, Obstacle
from tritongrad.driver.shape_history import ShapeHistory
from tritongrad.errors import (
    CaptureError,
    FallbackWarning,
    InputError,
    RecompileWarning,
    UnrollWarning,
)
from tritongrad.frontend.breaks.progress import StaysInPython
from tritongrad.frontend.capture import Captured
from tritongrad.frontend.state.paths import AccessPath
from tritongrad.frontend.trace import tracer
from tritongrad.ir import Location
from tritongrad.ir.errors import TritongradError
from tritongrad.options import Options
from tritongrad.passes.lower.machine.model import power_of_two
from tritongrad.tuning import Tuning

_WARN_AFTER_COMPILES = 16
_GRAPHS_KEPT = 64
_GIVE_UP_AFTER_FAILURES = 8


class _Fallback(NamedTuple):
    """Why a call runs eagerly."""

    message: str  # empty if the user need not be warned
    # Whether we are sure that the program itself is sound. If not, the warning waits until the
    # eager call has succeeded, so that a faulty program raises its own error and nothing else.
    is_certain: bool = True
    obstacle: Obstacle | None = None  # if capture or lowering has failed, but the loops may not
    is_repeated: bool = False  # whether it only follows from failures that were reported


class _Entry(NamedTuple):
    guard: Guard
    graph: Graph | _Fallback


_Selected: TypeAlias = tuple[Graph | _Fallback, Sequence[Tensor]]


class _NeedsEagerCall(BaseException):
    """Capture has come to a lazy module, whose parameters only an eager call can make."""


class CompiledFunction:
    def __init__(
        self, fn: Callable[..., Any], options: Options, tuning: Tuning | None = None
    ) -> None:
        """Only benchmarks and tests pass a `tuning`."""
        functools.update_wrapper(self, fn, updated=())
        self.__wrapped__, self.options = fn, options
        self._tuning = tuning or Tuning()
        if not options.parallel_in_time:
            self._tuning = dataclasses.replace(self._tuning, runs_parallel_in_time=False)
        self._binds = hasattr(type(fn), "__get__") and not inspect.ismethod(fn)
        self._entries: list[_Entry] = []  # the newest first
        self.shapes = ShapeHistory(options.dynamic, self._tuning)
        # For a graph with limits on its sizes: how compiling went, by the sizes' powers of two.
        self._by_sizes: weakref.WeakKeyDictionary[Graph, dict[tuple[int, ...], _Fallback | None]]
        self._by_sizes = weakref.WeakKeyDictionary()
        self._compiles = 0
        self._history = CompileHistory()
        self._lost_loops: set[Location] = set()  # those that the user has been warned of
        self._failures: Counter[str] = Counter()  # by the guard that led to them
        self._warned: set[str] = set()
        # those already run eagerly once
        self._lazy_modules: weakref.WeakSet[Any] = weakref.WeakSet()
        # A refused branch that the very first call took. Further graphs would likely be wasted.
        self._usual_break: _Fallback | None = None
        self._partial: PartialFunction | None = None  # from the first graph break on

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """Bind as a method only if the original would: a builtin or a bound method does not."""
        is_method = instance is not None and self._binds
        return types.MethodType(self, instance) if is_method else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle finds a function by its name, which under `@compile` leads to this object."""
        name = getattr(self, "__qualname__", "")
        named: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            named = getattr(named, part, None)
        if named is self:
            return name
        is_sibling = isinstance(named, CompiledFunction) and named.__wrapped__ is self.__wrapped__
        return type(self), (named if is_sibling else self.__wrapped__, self.options)

    @torch_dynamo.unless_exporting
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if outer := tracer.current():  # called during a capture, which inlines it
            return outer.callee(self.__wrapped__)(*args, **kwargs)
        if observers.needs_original():
            return self.__wrapped__(*args, **kwargs)
        is_first = not self._compiles
        graph, inputs = self._select(args, kwargs)
        if isinstance(graph, _Fallback):
            return self._run_eagerly(graph, args, kwargs)
        if graph.has_size_limits and (failure := self._load_for_sizes(graph, inputs)):
            return self._run_eagerly(failure, args, kwargs)
        try:
            graph.check_aliasing(inputs)
        except CaptureError as error:
            fallback = self.fall_back(error)
        else:
            try:
                return graph(inputs)
            except Exception as error:
                if not (
                    reason := failed_calls.reason_to_rerun(graph.captured, error, self.options)
                ):
                    raise
                obstacle = Obstacle.of(reason) if graph.captured.deferred else None
                fallback = _Fallback(str(reason), False, obstacle)
                if obstacle and is_first and isinstance(error, failed_calls.NeedsEagerCall):
                    self._usual_break = fallback
        return self._run_eagerly(fallback, args, kwargs)

    def prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], may_compile: bool
    ) -> tuple[Graph, Sequence[Tensor]] | Obstacle | str:
        """The graph that can run this call and its inputs, or else why Python must run it.

        That is the name of a failed guard if there is no graph, and none may be compiled.
        """
        roots = call_to_programs.roots(self.__wrapped__, args, kwargs)
        found = self._select(args, kwargs) if may_compile else self._find(roots, Settings.now())
        if isinstance(found, str):
            return found
        graph, inputs = found
        if isinstance(graph, Graph) and graph.has_size_limits:
            graph = self._load_for_sizes(graph, inputs) or graph
        if isinstance(graph, _Fallback):
            return graph.obstacle or NO_OBSTACLE
        try:
            graph.check_aliasing(inputs)
        except CaptureError as error:
            return Obstacle(None, error.cause)
        return graph, inputs

    @property
    def has_compiled_loops(self) -> bool:
        """Whether any call that ran in Python has had a loop compiled."""
        return bool(self._partial and self._partial.has_graphs)

    def for_part(self, fn: Callable[..., Any]) -> CompiledFunction:
        """Compile `fn`, which is one of this function's loops, with the same options."""
        return _CompiledPart(fn, self.options, self._tuning)

    def preview(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Captured, targets.Target]:
        """The capture that this call would run, and its target. Later calls are not affected."""
        fn, settings = self.__wrapped__, Settings.now()
        found = self._find(call_to_programs.roots(fn, args, kwargs), settings)
        if not isinstance(found, str) and not settings.is_transformed:
            graph, inputs = found
            if isinstance(graph, Graph):
                captured = dataclasses.replace(graph.captured, inputs=inputs[: graph.input_count])
                return captured, graph.target
        state, shapes = call_to_programs.take_snapshot(fn, args, kwargs), copy.copy(self.shapes)
        captured = call_to_programs.capture_call(fn, args, kwargs, state, self.options, shapes)
        option, mode = self.options.target, self.options.chosen_mode
        return captured, targets.choose(option, captured.device, self._tuning, mode)

    def _run_eagerly(self, why: _Fallback, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if why.obstacle and not why.obstacle.bug:
            return self._run_in_parts(why, args, kwargs)
        message = why.message and f"{why.message}\ntritongrad runs this call eagerly."
        if why.is_certain:
            self._warn(FallbackWarning, message)
        result = self.__wrapped__(*args, **kwargs)
        self._warn(FallbackWarning, message)
        return result

    def _run_in_parts(self, why: _Fallback, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the call in Python, and its loops compiled. Only afterwards can the warning say
        which those are.
        """
        partial = self._partial = self._partial or PartialFunction(self.for_part)
        has_succeeded = False
        try:
            result = partial.callee(self.__wrapped__, why.obstacle)(*args, **kwargs)
            has_succeeded = True
            return result
        finally:
            partial.end_call(has_succeeded)
            is_news = why.message not in self._warned and not (
                why.is_repeated and partial.has_graphs
            )
            if is_news and (why.is_certain or has_succeeded):
                self._warned.add(why.message)
                self._warn(FallbackWarning, f"{why.message}\n{partial.summary()}")
            while partial.warnings:
                self._warn(*partial.warnings.popleft())

    def _select(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Selected:
        """The graph for this call and its inputs. It compiles one if none fits."""
        roots, settings = call_to_programs.roots(self.__wrapped__, args, kwargs), Settings.now()
        if not isinstance(found := self._find(roots, settings), str):
            return found
        if self._usual_break:
            return self._usual_break, ()
        if self._failures[found] >= _GIVE_UP_AFTER_FAILURES:
            cause = (
                f"capture has failed for {_GIVE_UP_AFTER_FAILURES} calls that differ in `{found}`, "
                "and is not tried for any more of them"
            )
            remedy = "Fix the cause that the first warning gives."
            message = source.describe(source.caller(), cause, remedy)
            return _Fallback(message, obstacle=NO_OBSTACLE, is_repeated=True), ()
        with compiling():  # another thread may have compiled it while this one waited
            found = self._find(roots, settings)
            return self._compile(args, kwargs, found, settings) if isinstance(found, str) else found

    def _find(self, roots: Sequence[Any], settings: Settings) -> _Selected | str:
        """The graph that fits and its inputs, or else the name of what fails the newest guard."""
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
        """Take the steps of `call_to_programs`, and remember the graph, or why there is none."""
        fn = self.__wrapped__
        state = call_to_programs.take_snapshot(fn, args, kwargs)
        try:
            state.observe(self._stop_at_lazy_module)
            captured, graph = call_to_programs.compile_call(
                *(fn, args, kwargs, state),
                *(self.options, self._tuning, self.shapes, settings.is_transformed),
                self._build,
            )
        except _NeedsEagerCall:
            return _Fallback(""), ()
        except (Exception, StaysInPython) as error:
            fallback = self.fall_back(error)
            tensors = [x for x in state.tensors if not is_lazy(x)]
            self._remember(_Entry(Guard(state.paths, tensors, settings), fallback))
            self._failures[changed] += 1
            return fallback, ()
        if graph is None:
            self._remember(_Entry(Guard(state.paths, captured.inputs, settings), _Fallback("")))
            return _Fallback(""), ()
        self.shapes.learn(captured)
        self._remember(_Entry(Guard(state.paths, captured.inputs, settings, captured), graph))
        self._compiles += 1
        record = self._history.add(changed, state.paths, settings)
        if self._compiles == _WARN_AFTER_COMPILES:
            cause = f"{self._compiles} compilations so far, the last as {record.cause}"
            remedy = "`explain` says why that is constant. Give it fewer values, as by padding."
            self._warn(RecompileWarning, source.describe(source.caller(), cause, remedy))
        return graph, [*captured.inputs, *map(state.value_at, captured.objects)]

    def _build(self, captured: Captured, target: targets.Target, dump: Dump | None) -> Graph:
        """Warn of unrolled loops first, since it is those that take long to build."""
        for location, loop in captured.unrolled_loops.items():
            if loop.is_lost and location not in self._lost_loops:
                warnings.warn_explicit(loop.warning(location), UnrollWarning, *location)
                self._lost_loops.add(location)
        build = tuned_graph if self.options.chosen_mode.autotunes else call_to_programs.build_graph
        return build(captured, target, dump)

    def compilations(self) -> dict[int, CompileRecord]:
        """Those of the function and of its separately compiled loops, by their order in time."""
        found = dict(self._history.records)
        for site in [*self._partial.sites.values()] if self._partial else ():
            found |= cast(CompiledFunction, site.compiled).compilations()
        return found

    def _load_for_sizes(self, graph: Graph, inputs: Sequence[Tensor]) -> _Fallback | None:
        """Load the programs that these sizes need, so that a failure comes before the call."""
        assert graph.captured.measure
        key = tuple(map(power_of_two, cast(list[int], graph.captured.measure(inputs))))
        outcomes = self._by_sizes.setdefault(graph, {})
        if key not in outcomes:
            try:
                with compiling():
                    call_to_programs.load(graph, inputs)
                outcomes[key] = None
            except Exception as error:
                outcomes[key] = self.fall_back(error)
        return outcomes[key]

    def _stop_at_lazy_module(self, path: AccessPath) -> None:
        module = path.value
        is_lazy = issubclass(type(module), LazyModuleMixin) and module not in self._lazy_modules
        if is_lazy and torch_nn.awaits_first_call(module):
            self._lazy_modules.add(module)
            raise _NeedsEagerCall

    def fall_back(self, error: Any) -> _Fallback:
        """Why the call will run eagerly after `error`. Raises if it must not, or would not help."""
        if blame.is_ours(error):
            if self.options.fullgraph:
                raise blame.as_internal(error) from error
            return _Fallback(str(blame.as_internal(error)), False, Obstacle.of(error))
        can_run_eagerly = isinstance(error, CaptureError) and not isinstance(error, InputError)
        is_final = isinstance(error, TritongradError | MemoryError | OSError | Warning)
        if self.options.fullgraph or (is_final and not can_run_eagerly):
            raise error
        if can_run_eagerly:
            return _Fallback(str(error), obstacle=Obstacle.of(error))
        obstacle, remedy = Obstacle.of(error), "Move it out of the compiled function."
        return _Fallback(
            source.describe(obstacle.location, obstacle.cause, remedy), False, obstacle
        )

    def _remember(self, entry: _Entry) -> None:
        self._entries = [entry, *self._entries[: _GRAPHS_KEPT - 1]]

    def _warn(self, category: type[Warning], message: str) -> None:
        if message and message not in self._warned:
            self._warned.add(message)
            file, line = source.caller() or (__file__, 0)
            warnings.warn_explicit(message, category, file, line)


class _CompiledPart(CompiledFunction):
    """A loop of a call that runs in Python. Where it cannot be compiled, Python runs it too."""

    def fall_back(self, error: Any) -> _Fallback:
        if isinstance(error, MemoryError | FallbackWarning | RecompileWarning | UnrollWarning):
            raise error
        return _Fallback("", obstacle=Obstacle.of(error))
