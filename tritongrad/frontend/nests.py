"""Keeps the time to capture a nest of loops linear in its depth.

A loop's body is traced until a trace shows nothing new, which usually takes two traces. If every
loop of a nest did that each time it was reached, the innermost body would be traced 2^depth times:

    before                          after
    outer: learns                   outer: learns
        inner: learns                   inner: learns, and a stub stands for it
        inner: kept                 outer: kept
    outer: kept                         inner: starts from what it learned, and is kept
        inner: learns
        inner: kept

So a loop that learns something inside another is not traced again at once. It is emitted with a
*stub* for its body, which gives results of the right types. That *spoils* the enclosing trace,
which is thrown away. No stub reaches the program, nor does an error that one may have caused.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tritongrad import blame, source
from tritongrad.frontend.memory import Storage
from tritongrad.frontend.tracer import Tracer

R = TypeVar("R")


class TraceAgain(Exception):
    """A trace has shown something new about the loop's state."""


class _Spoiled(Exception):
    """A trace has shown nothing new, but holds a stub."""


@dataclass(eq=False)
class Lessons:
    """What one loop of a nest showed when an earlier trace of the enclosing loop reached it."""

    written: list[Storage] = field(default_factory=list)  # memory from outside the loop
    state: Any = None  # of a Python loop: see staging/recall.py
    inner: dict[Any, Lessons] = field(default_factory=dict)  # by how each loop is reached


@dataclass(eq=False)
class Trace:
    lessons: Lessons
    allows_stubs: bool
    is_spoiled: bool = False
    visits: Counter[Any] = field(default_factory=Counter)

    def visit(self) -> Lessons:
        """Those of the inner loop that is being reached."""
        stack = tuple((frame.f_code, frame.f_lasti) for frame in source.user_frames())
        self.visits[stack] += 1
        return self.lessons.inner.setdefault((stack, self.visits[stack]), Lessons())


class Traces:
    """The traces of one loop, from when it is reached until it is emitted."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.outer = tracer, tracer.staging.trace
        self.lessons = self.outer.visit() if self.outer else Lessons()
        self.lessons.written = [x for x in self.lessons.written if x.scope.is_open]
        self._unconfirmed = set(self.lessons.written)
        self.may_stub = bool(self.outer and self.outer.allows_stubs)
        self.needs_stub = False  # whether the next attempt is to emit one, and trace nothing

    def run(self, attempt: Callable[[], R], start_over: Callable[[], None] = lambda: None) -> R:
        """`attempt` traces the body and emits the loop. `start_over` forgets what it learned."""
        staging, refusal = self.tracer.staging, self.tracer.refusal
        trusts_stubs, allows_stubs, has_seen_stubs = True, True, False
        while True:
            trace = staging.trace = Trace(self.lessons, trusts_stubs and allows_stubs)
            notes = dict(staging.unrolled), dict(staging.downgrades)
            questions = len(self.tracer.phis.to_ask_again)
            try:
                result = attempt()
            except TraceAgain:
                allows_stubs, self.needs_stub = True, self.may_stub
            except _Spoiled:
                allows_stubs = False
            except Exception as error:
                if blame.is_ours(error) or not (has_seen_stubs or trace.is_spoiled):
                    raise
                trusts_stubs = has_seen_stubs = self.needs_stub = False
                self.tracer.refusal = refusal
                start_over()
            else:
                if self.outer:
                    self.outer.is_spoiled |= trace.is_spoiled or self.needs_stub
                return result
            finally:
                staging.trace = self.outer
            if trace.is_spoiled:
                has_seen_stubs = trusts_stubs
                staging.unrolled, staging.downgrades = notes
                del self.tracer.phis.to_ask_again[questions:]

    def expect_writes(self, storages: Iterable[Storage]) -> None:
        """The next trace will probably write to this outer memory."""
        new = [x for x in storages if x not in self.lessons.written]
        self.lessons.written += new
        self._unconfirmed.update(new)

    def note_writes(self, storages: Sequence[Storage]) -> bool:
        """Note the outer memory that a trace has written. Returns whether that was not expected."""
        before = self.lessons.written
        kept = [x for x in before if x in storages or x not in self._unconfirmed]
        self.lessons.written = [*dict.fromkeys([*kept, *storages])]
        self._unconfirmed.clear()
        return self.lessons.written != before

    def require_no_stubs(self) -> None:
        """Unless the enclosing trace is to be thrown away too."""
        if self.is_spoiled and not self.may_stub:
            raise _Spoiled

    @property
    def is_spoiled(self) -> bool:
        return bool(self.tracer.staging.trace.is_spoiled)
