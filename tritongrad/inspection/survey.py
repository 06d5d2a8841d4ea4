"""Finds every graph break and every loop of a call that cannot be captured whole.

What lies beyond a break can depend on real values, so the call is run in Python, on copies. Each
statement is captured on its own just before it first runs, to see whether it is refused. Each loop
is compiled as the real call would compile it, but is then run by Python too.
"""

from __future__ import annotations

import contextlib
import io
import logging
import queue
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from tritongrad import source
from tritongrad.compat.cpython.python_warnings import ignoring_warnings
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.driver.critical_section import compiling
from tritongrad.driver.partial import sites
from tritongrad.driver.partial.following import CallGraph, Follower
from tritongrad.driver.partial.rehearsal import INSPECTED, Rehearsal
from tritongrad.driver.partial.sites import Obstacle
from tritongrad.errors import CaptureError
from tritongrad.frontend.breaks.outlining import Exit, Outline, Variables, caller_named
from tritongrad.frontend.breaks.progress import StaysInPython
from tritongrad.inspection.compilation import Compilation
from tritongrad.inspection.sandbox import Sandbox
from tritongrad.inspection.trial import TrialRunner
from tritongrad.ir import Location

Fn = Callable[..., Any]

_MOST_ATTEMPTS = 4  # for a loop that is reached again and again, and may be short at first


class Survey(Follower):
    """It is the object whose hooks the rewritten code calls."""

    def __init__(self, compiled: CompiledFunction, error: Exception) -> None:
        """`error` has refused the whole call."""
        super().__init__(CallGraph(probes=True), None)
        self._lead_to_breaks: set[Location] = set()  # the lines in the refusals' tracebacks
        self._compiled, self._first = compiled, self._obstacle(error)
        self.graph.note_refusal(self._first.location)
        self.parts: dict[Hashable, tuple[Location | None, Compilation]] = {}
        self.in_python: dict[Location, str] = {}  # the other loops, and why
        self.shared = ""  # the class of an object because of which the call has not been run
        self._breaks: list[Obstacle] = []
        self._ahead: list[Obstacle] = []
        self._attempts: Counter[Hashable] = Counter()
        self._rehearsals: dict[Outline, Rehearsal] = {}
        self._is_capturable = False  # whether the running statement has been captured whole
        self._logging_level = logging.root.manager.disable

    @property
    def breaks(self) -> list[tuple[Location | None, str]]:
        """A refusal that is found only when capture ends has a better line if it is found again."""
        first, found = self._first, self._breaks
        is_at_end = first.location == source.caller()
        known = [] if is_at_end and any(x.cause == first.cause for x in found) else [first]
        causes: dict[Location | None, str] = {}
        for x in (*known, *found, *self._ahead):
            causes.setdefault(x.location, x.cause)
        return [*causes.items()]

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        call = TrialRunner(self._compiled.__wrapped__, args, kwargs)
        sandbox = Sandbox(call.roots)
        for x in sandbox.shared:
            is_silenced = x is sys.stdout or x is sys.stderr
            if isinstance(x, Iterator | queue.Queue | queue.SimpleQueue) and not is_silenced:
                self.shared = type(x).__name__
                return
        fn, args, kwargs = call.parts(sandbox)
        with (
            sandbox.entered(),
            ignoring_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            _logging_above(logging.CRITICAL),
        ):
            self.callee(fn)(*args, **kwargs)
        for outline, rehearsal in self._rehearsals.items():
            if cause := rehearsal.end(self.parts[outline][1].notes.has_dependent_results):
                del self.parts[outline]
                self.in_python[outline.location] = cause

    def loop(self, outline: Outline, closure: Fn) -> Exit | None:
        if outline.follows and not outline.follows.is_header_refused:
            return None
        variables = Variables(closure)
        if kind := sites.python_iterable(outline, variables):
            if kind.__module__.startswith("torch."):
                self.in_python.setdefault(
                    outline.location, f"it runs over Python's `{kind.__name__}`"
                )
            return None
        arguments = outline.arguments(variables)
        function = outline.function(variables, [*arguments], ())
        caller = caller_named(outline.code.co_name)
        if not self._compiles(outline, outline.location, caller, [function], arguments):
            return None
        if self._attempts[outline] > _MOST_ATTEMPTS:
            return outline.run_in_python(variables)
        return self._rehearsals.setdefault(outline, Rehearsal()).visit(outline, variables).run()

    def whole_call(self, function: Fn, otherwise: Fn, /, *args: Any, **kwargs: Any) -> Any:
        location = source.caller()
        compiles = self._compiles((function, location), location, function, args, kwargs)
        return (function if compiles else otherwise)(*args, **kwargs)

    def _compiles(
        self, key: Hashable, location: Location | None, fn: Fn, args: Any, kwargs: Any
    ) -> bool:
        self._attempts[key] += 1
        if key in self.parts or self._attempts[key] > _MOST_ATTEMPTS:
            return key in self.parts
        try:
            with _logging_above(self._logging_level):
                part = Compilation.of_call(self._compiled.for_part(fn), args, kwargs)
        except (Exception, StaysInPython) as error:
            obstacle = self._obstacle(error)
        else:
            if not (self.graph.asks_for_gradients and part.notes.has_dependent_results):
                self.parts[key] = location, part
                self.in_python.pop(location, None)  # type: ignore[arg-type]
                return True
            obstacle = Obstacle(location, INSPECTED)
        is_in_header = isinstance(key, Outline) and key.is_header_refused
        if obstacle.is_refusal and (obstacle.location != location or is_in_header):
            self._breaks.append(obstacle)
        if location and obstacle.cause:
            self.in_python.setdefault(location, obstacle.cause)
        return False

    @contextlib.contextmanager
    def probe(self, outline: Outline, closure: Fn) -> Iterator[None]:
        """Try to capture the statement that the block is about to run."""
        self._attempts[outline] += 1
        statement = outline.body[0]
        lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
        is_refused = any(Location(outline.location.file, x) in self._lead_to_breaks for x in lines)
        if self._is_capturable or is_refused or self._attempts[outline] > 1:
            yield
            return
        obstacle, count = self._refusal(outline, Variables(closure)), len(self._breaks)
        self._is_capturable = obstacle is None
        try:
            yield
        finally:
            self._is_capturable = False
        # What a callee changes is refused only when the statement ends, and so at its line.
        if obstacle and (obstacle.location != outline.location or len(self._breaks) == count):
            self._breaks.insert(count, obstacle)

    @contextlib.contextmanager
    def look_ahead(self, outline: Outline, closure: Fn) -> Iterator[None]:
        """Try to capture that statement together with those after it."""
        self._attempts[outline] += 1
        obstacle = self._attempts[outline] == 1 and self._refusal(outline, Variables(closure))
        if obstacle and obstacle.location != outline.location and obstacle.is_certain:
            self._ahead.append(obstacle)
        yield

    def _refusal(self, outline: Outline, variables: Variables) -> Obstacle | None:
        arguments = outline.arguments(variables)
        function = outline.function(variables, [*arguments], ())
        try:
            with compiling(), _logging_above(self._logging_level):
                self._compiled.for_part(caller_named("statement")).preview([function], arguments)
        except Exception as error:
            return self._obstacle(error)
        return None

    def _obstacle(self, error: Exception | StaysInPython) -> Obstacle:
        if (obstacle := Obstacle.of(error)).bug:
            raise error
        steps = traceback.walk_tb(error.__traceback__) if isinstance(error, CaptureError) else ()
        self._lead_to_breaks.update(Location(x.f_code.co_filename, line) for x, line in steps)
        return obstacle


@contextlib.contextmanager
def _logging_above(level: int) -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(level)
    try:
        yield
    finally:
        logging.disable(before)
