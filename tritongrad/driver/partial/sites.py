"""One loop that is compiled on its own, and the limits on how often that is tried."""

from __future__ import annotations

import inspect
import re
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tritongrad import blame, source
from tritongrad.compat.torch import torch_autograd
from tritongrad.compat.torch.torch_nn import MODULE_MEMBERS
from tritongrad.driver import failed_calls
from tritongrad.driver.autograd.differentiable import Differentiable
from tritongrad.driver.graph import Graph
from tritongrad.driver.partial.rehearsal import INSPECTED, Rehearsal, Visit
from tritongrad.driver.shape_history import ShapeHistory
from tritongrad.errors import CaptureError, FallbackWarning, RecompileWarning
from tritongrad.frontend.breaks.outlining import Outline, Variables
from tritongrad.frontend.breaks.progress import StaysInPython
from tritongrad.frontend.outputs import Returned, Unwrapped
from tritongrad.frontend.state.contents import EMPTY
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.ir import Location, check_errors
from tritongrad.options import Options

_MOST_UNUSED_GRAPHS = 4  # no more are made while this many have run only once
_MOST_FAILURES = 12
_MOST_MISSES = 16  # after so many in a row, a loop without a graph is not looked at for a while
_MOST_ERRORS = 2  # a loop that has raised so often, and never run to its end, is left to Python
_MOST_REHEARSED = 8  # visits, if one call makes more


class Obstacle(NamedTuple):
    """Why a call or a loop runs in Python."""

    location: Location | None
    cause: str  # empty if it is not worth a mention
    is_refusal: bool = True  # otherwise it could be compiled, but would gain nothing
    bug: str = ""  # the whole message, if tritongrad is at fault
    is_certain: bool = True  # otherwise the error may be the program's own

    @property
    def is_a_loss(self) -> bool:
        """Whether the loop would have gained by being compiled, unlike one over layers."""
        return bool(self.cause) and not self.cause.startswith(("it runs over", "it is a literal"))

    @staticmethod
    def of(error: Exception | StaysInPython) -> Obstacle:
        """It does not keep `error`, whose traceback would keep the call's tensors alive."""
        if isinstance(error, StaysInPython):
            return Obstacle(None, str(error), is_refusal=False)
        if blame.is_ours(error):
            bug = blame.as_internal(error)
            return Obstacle(bug.location, bug.cause, bug=str(bug))
        if isinstance(error, CaptureError):
            return Obstacle(error.location, error.cause)
        cause = f"this line works eagerly, but capture meets {blame.cause_of(error)}"
        return Obstacle(source.location_in(error), cause, is_certain=False)


NO_OBSTACLE = Obstacle(None, "", is_refusal=False)


class Compiled(Protocol):
    """What is needed of a `CompiledFunction`, which itself owns the sites."""

    shapes: ShapeHistory

    def prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], may_compile: bool
    ) -> tuple[Graph, Sequence[Tensor]] | Obstacle | str: ...


Warn = Callable[[tuple[type[Warning], str]], None]
Compile = Callable[[Callable[..., Any]], Compiled]


class Site:
    def __init__(self, compiled: Compiled, location: Location | None, warn: Warn) -> None:
        self.compiled, self.location, self._warn = compiled, location, warn
        self.obstacle: Obstacle | None = None  # the first one
        self.has_graphs, self.misses = False, 0
        self._failures: dict[int, Obstacle] = {}  # by id, as each failed capture makes a new one
        self._has_given_up = False
        self._is_hopeless = False  # whether a graph's first run has come to a refused line
        self._is_ready = False  # whether the rehearsed graph has no refused line to come to
        self._is_reused: weakref.WeakKeyDictionary[Graph, bool] = weakref.WeakKeyDictionary()
        self._unused = self._errors = 0
        self._first_values: dict[str, int] = {}
        self._sizes: set[str] = set()
        self._not_sizes: set[str] = set()
        # Both are by whether the results depend on each other, as only those with a gradient can.
        self._rehearsals: dict[bool, Rehearsal] = {}
        self._verdicts: dict[bool, str] = {}  # why the loop stays in Python, or ""

    @property
    def is_resting(self) -> bool:
        return not self.has_graphs and (self.misses >= _MOST_MISSES or self._errors >= _MOST_ERRORS)

    def wake(self) -> None:
        self.misses, self._errors = 0, min(self._errors, _MOST_ERRORS - 1)

    def run(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_inspected: bool,
        loop: tuple[Outline, Variables] | None = None,
    ) -> Any:
        """The compiled loop's result. If it is EMPTY nothing has happened, and Python must run it.

        `is_inspected` says that the program may ask for the gradient of one of the results.
        Python must also run a `loop` for which the result is a `Visit`, and then end that.
        """
        may_compile = self._unused < _MOST_UNUSED_GRAPHS and len(self._failures) < _MOST_FAILURES
        may_compile &= self.has_graphs or not self._is_hopeless
        found = self.compiled.prepare(args, kwargs, may_compile)
        if isinstance(found, str):
            return self._give_up(found)
        if isinstance(found, Obstacle):
            if may_compile:
                self._failures[id(found)] = found
            return self.miss(found)
        graph, inputs = found
        is_reused = self._is_reused.get(graph)
        is_inspected = is_inspected and has_dependent_results(graph)
        is_new = is_reused is None and not is_inspected
        if loop and is_new and (visit := self._rehearse(graph, *loop)) is not None:
            return visit
        if not is_reused:
            self._is_reused[graph] = is_reused is not None
            graph.leave_errors_to_python()
            self._unused += 1 if is_reused is None else -1
        if cause := INSPECTED if is_inspected else self._verdict(graph):
            return self.miss(Obstacle(self.location, cause))
        try:
            result = graph(inputs)
        except Exception as error:
            reason = failed_calls.reason_to_rerun(graph.captured, error, Options())
            if not reason and not _is_failed_check(error):
                raise
            # It has had no effect. Python now does all that comes before the error, and raises it.
            self._errors += 1
            self._is_hopeless |= is_reused is None and bool(graph.captured.deferred)
            return self.miss(Obstacle.of(reason) if reason else NO_OBSTACLE)
        self.has_graphs, self._errors = True, 0
        return result

    def _rehearse(self, graph: Graph, outline: Outline, variables: Variables) -> Visit | None:
        is_dependent = has_dependent_results(graph)
        if is_dependent in self._verdicts or not _can_rehearse(graph):
            return None
        if not (is_dependent or outline.may_alias or _has_several_results(graph, outline)):
            return None
        rehearsal = self._rehearsals.setdefault(is_dependent, Rehearsal())
        if rehearsal.visits == _MOST_REHEARSED:
            self.end_rehearsals()
            return None
        self._is_ready = not graph.captured.deferred
        return rehearsal.visit(outline, variables)

    def end_rehearsals(self, is_complete: bool = True) -> None:
        """A call that has raised is not complete: it may not have come to the uses that matter."""
        rehearsals, self._rehearsals = self._rehearsals, {}
        for is_dependent, rehearsal in rehearsals.items():
            if cause := rehearsal.end(is_dependent):
                self.miss(Obstacle(self.location, cause))
            if cause or is_complete:
                self._verdicts[is_dependent] = cause
            self.has_graphs |= self._is_ready and not cause

    def _verdict(self, graph: Graph) -> str:
        is_refused = any(self._verdicts.values())
        return self._verdicts.get(has_dependent_results(graph), "") if is_refused else ""

    def miss(self, obstacle: Obstacle) -> Any:
        self.misses += 1
        if not (self.obstacle and self.obstacle.cause):
            self.obstacle = obstacle._replace(location=obstacle.location or self.location)
        if obstacle.bug:
            self._warn((FallbackWarning, f"{obstacle.bug}\ntritongrad runs this loop eagerly."))
        return EMPTY

    def _give_up(self, changed: str) -> Any:
        self.misses += 1
        if self._unused >= _MOST_UNUSED_GRAPHS and not self._has_given_up:
            self._has_given_up = True
            cause = (
                f"this loop needs a new graph whenever `{changed}` changes, so it runs in Python"
            )
            remedy = "Keep that out of the loop, or make it a tensor."
            self._warn((RecompileWarning, source.describe(self.location, cause, remedy)))
        return EMPTY

    def pass_sizes(self, arguments: dict[str, Any], bounds: Collection[str]) -> list[str]:
        """Replace each integer that is a varying size by an empty tensor of that length.

        So `steps = len(xs)` before the loop is symbolic, as it would be in a whole capture. A size
        is one of the `bounds` of a range, or has been some tensor's size on every call.
        """
        dynamic, names = self.compiled.shapes.dynamic, []
        for name, n in arguments.items() if dynamic is not False else ():
            if type(n) is not int or not 0 <= n < 2**62 or name in self._not_sizes:
                continue
            tensors = [x for x in arguments.values() if type(x) is Tensor and not x.is_nested]
            if name not in self._sizes:
                if name not in bounds and not any(n in x.shape for x in tensors):
                    self._not_sizes.add(name)
                elif self._first_values.setdefault(name, n) != n or dynamic:
                    self._sizes.add(name)
                    self.compiled.shapes.expect(name, [None, 0])
            if name in self._sizes:
                arguments[name] = torch.empty(n, 0, device=tensors[0].device if tensors else "cpu")
                names.append(name)
        return names


def _is_failed_check(error: Exception) -> bool:
    """Whether eager code would raise `error` too. The message of a check ends with its line."""
    if type(error) in check_errors.ERRORS.values() and re.search(r":\d+$", str(error)):
        return True
    singular = torch.linalg.LinAlgError  # type: ignore[attr-defined]
    return isinstance(error, (ArithmeticError, IndexError, ValueError, singular))


def has_dependent_results(graph: Graph) -> bool:
    """Whether eager code might compute one of the graph's results from another, with a gradient."""
    compiled = graph.compiled
    count = sum(compiled.tracked) if isinstance(compiled, Differentiable) else 0
    parts = (x.parts for x in graph.captured.leaves if isinstance(x, Unwrapped))
    rows = [x.position for some in parts for x in some if getattr(x, "is_input", True) is False]
    return count > 1 or (count == 1 and any(compiled.tracked[i] for i in rows))  # type: ignore[union-attr]


def _has_several_results(graph: Graph, outline: Outline) -> bool:
    """Whether it computes a list or two tensors, other than the stacks of `outline.joins`."""
    leaves = graph.captured.leaves
    count = sum(isinstance(x, Returned) and not x.is_input for x in leaves) - len(outline.joins)
    return count > 1 or any(isinstance(x, Unwrapped) for x in leaves)


def _can_rehearse(graph: Graph) -> bool:
    """Not if Python's run must match a compiled one, after the same seed or under a checkpoint."""
    captured = graph.captured
    return not (
        captured.is_random or captured.is_transformed or torch_autograd.has_saved_tensor_hooks()
    )


def python_iterable(outline: Outline, variables: Variables) -> type | None:
    """The class of something in the loop's header that only Python can run over, if there is one.

    Capture must not so much as start to iterate over it: it may be a loader that starts processes.
    """
    for x in (_peek(variables, *names) for names in outline.iterables):
        if not is_a(x, (Tensor, np.ndarray, range, list, tuple)) and hasattr(type(x), "__iter__"):
            return type(x)
    for x in (_peek(variables, *names) for names in outline.passed_on):
        if is_a(x, (list, tuple, torch.nn.ParameterList)) and len(x) and is_a(x[0], Tensor):
            return type(x)  # Python hands on those very tensors
    return None


def _peek(variables: Variables, first: str, *attributes: str) -> Any:
    """The value of a dotted name, if that can be had without running the user's code."""
    x = variables.get(first)
    for name in attributes:
        tables = (vars(x).get(t, ()) for t in MODULE_MEMBERS if is_a(x, torch.nn.Module))
        held = [table[name] for table in tables if name in table]
        x = held[0] if held else inspect.getattr_static(x, name, EMPTY)
    return x
