"""Keeps the time to capture nested loops linear in their depth.

A loop's body is traced until a trace finds no new state, which usually takes two traces. If every
loop did that each time it was reached, the innermost body would be traced 2^depth times:

    before                          after
    outer: finds its state          outer: finds its state, and is discarded
        inner: finds its state          inner: finds its state, and is emitted as a stub
        inner: kept                 outer: kept
    outer: kept                         inner: starts from the state it found, and is kept
        inner: finds its state
        inner: kept

So an inner loop that finds new state is not traced again at once. It is emitted with a *stub* for
its body, which only gives results of the right types. A trace that holds a stub is always
discarded, so no stub reaches the program, and nor does an error that a stub may have caused.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tritongrad import blame, source
from tritongrad.compat.cpython.python_frames import call_site
from tritongrad.frontend.trace.aliasing import Storage
from tritongrad.frontend.trace.tracer import Tracer

R = TypeVar("R")


class TraceAgain(Exception):
    """A trace has found new loop state, so the body must be traced again."""


class _HoldsStub(Exception):
    """A trace has found no new state, but must be repeated because it holds a stub."""


@dataclass(eq=False)
class LearnedState:
    """The state that an inner loop was found to have, in an earlier trace of the enclosing loop."""

    written: list[Storage] = field(default_factory=list)  # memory from outside the loop
    state: Any = None  # for a Python loop, see inner_loop_state.py
    inner: dict[Any, LearnedState] = field(default_factory=dict)  # by call stack


@dataclass(eq=False)
class BodyTrace:
    """One trace of a loop's body."""

    learned: LearnedState
    allows_stubs: bool
    holds_stub: bool = False
    visits: Counter[Any] = field(default_factory=Counter)

    def visit(self) -> LearnedState:
        """What is known of the inner loop that this trace has just reached."""
        stack = tuple(map(call_site, source.user_frames()))
        self.visits[stack] += 1
        return self.learned.inner.setdefault((stack, self.visits[stack]), LearnedState())


class BodyTraces:
    """All the traces of one loop's body, from when the loop is reached until it is emitted."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.outer = tracer, tracer.staging.body_trace
        self.learned = self.outer.visit() if self.outer else LearnedState()
        self.learned.written = [x for x in self.learned.written if x.scope.is_open]
        self._unconfirmed = set(self.learned.written)
        self.may_stub = bool(self.outer and self.outer.allows_stubs)
        self.needs_stub = False  # whether to emit a stub next, in place of a real trace

    def run(self, attempt: Callable[[], R], start_over: Callable[[], None] = lambda: None) -> R:
        """Call `attempt`, which traces the body and emits the loop, until it succeeds.

        If an error may be due to a stub, `start_over` is called to forget the state that was found,
        and the loop is traced again without stubs.
        """
        staging, downgrades = self.tracer.staging, self.tracer.downgrades
        refusal = self.tracer.refusal
        trusts_stubs, allows_stubs, has_seen_stubs = True, True, False
        while True:
            trace = staging.body_trace = BodyTrace(self.learned, trusts_stubs and allows_stubs)
            notes = dict(downgrades.unrolled), dict(downgrades.others)
            questions = len(self.tracer.phis.to_ask_again)
            try:
                result = attempt()
            except TraceAgain:
                allows_stubs, self.needs_stub = True, self.may_stub
            except _HoldsStub:
                allows_stubs = False
            except Exception as error:
                if blame.is_ours(error) or not (has_seen_stubs or trace.holds_stub):
                    raise
                trusts_stubs = has_seen_stubs = self.needs_stub = False
                self.tracer.refusal = refusal
                start_over()
            else:
                if self.outer:
                    self.outer.holds_stub |= trace.holds_stub or self.needs_stub
                return result
            finally:
                staging.body_trace = self.outer
            if trace.holds_stub:
                has_seen_stubs = trusts_stubs
                downgrades.unrolled, downgrades.others = notes
                del self.tracer.phis.to_ask_again[questions:]

    def expect_writes(self, storages: Iterable[Storage]) -> None:
        """Guess that the next trace will write to this outer memory, which saves one trace."""
        new = [x for x in storages if x not in self.learned.written]
        self.learned.written += new
        self._unconfirmed.update(new)

    def note_writes(self, storages: Sequence[Storage]) -> bool:
        """Record the outer memory that a trace wrote, and return whether that was a surprise."""
        before = self.learned.written
        kept = [x for x in before if x in storages or x not in self._unconfirmed]
        self.learned.written = [*dict.fromkeys([*kept, *storages])]
        self._unconfirmed.clear()
        return self.learned.written != before

    def require_no_stubs(self) -> None:
        """Repeat this trace if it holds a stub, unless the enclosing trace will be discarded."""
        if self.holds_stub and not self.may_stub:
            raise _HoldsStub

    @property
    def holds_stub(self) -> bool:
        return bool(self.tracer.staging.body_trace.holds_stub)
