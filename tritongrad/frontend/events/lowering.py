"""Replaces `event` ops by results of the function, from which the host can tell what happened.

    before                                  after
    for x in xs:                            for x in xs:
        h = h + x                               h = h + x
        if h.isnan().any():                     failures += h.isnan().sum()
            raise ValueError(...)
    return h                                return h, failures

The count of failures is a plain sum, which the planner knows how to divide among a kernel's
programs.

The program goes on after a failure, with values that nobody will use. So that it does no harm,
each `while` ends once the count is not zero, and the compiler's own checks are counted too, where
they would otherwise fault.

A count is all that a call pays for its checks. Only if it is not zero does the host run the
*detailed* function, which returns the values and the iteration of each check's first failure.

A call event, such as a `print`, returns a flag and its values for every iteration.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tritongrad.errors import CaptureError
from tritongrad.frontend.events import conditions, logs
from tritongrad.frontend.events.logs import Log
from tritongrad.frontend.events.recipes import RAGGED
from tritongrad.frontend.events.recording import Event
from tritongrad.ir import Function, Location, Loop, Op, Region, TensorType, Value, build, dims
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.check_errors import report
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, can_fault, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import PREDICATE

_COUNT = TensorType(torch.float32)  # unlike an integer, it cannot wrap round to zero
_LIGHT = Trait.ELEMENTWISE, Trait.VIEW, Trait.IDENTITY, Trait.GENERATOR


class Source(NamedTuple):
    """A function that still has its `event` ops."""

    function: Function
    events: Sequence[Event]  # by the ops' numbers
    may_fail: Collection[Op]  # those of the compiler's own checks that cannot be shown to pass


class Layout(NamedTuple):
    """Where a lowered function's results say what has happened."""

    failures: int | None  # the position of the count, if anything can fail
    entries: Sequence[logs.Entry]
    location: Location | None  # of the first event


def lowered(
    source: Source, position: int, capacity: int, is_detailed: bool = False
) -> tuple[Function, Layout, Rewriter]:
    """The function without events, with its new results at `position`, and the map of its values.

    The detailed function has no other results. `capacity` is as in `logs.py`.
    """
    old = source.function
    lowering = _Lowering(source, capacity, is_detailed)
    new, found = lowering.function(old), lowering.found
    with build.block(ops := list(new.ops)):
        added = [build.total(found.terms)] if found.terms and not is_detailed else []
    failures, entries = position if added else None, []
    for log in found.logs:
        entries.append(log.entry._replace(start=position + len(added), width=len(log.values)))
        added += log.values
    results = added if is_detailed else [*new.results[:position], *added, *new.results[position:]]
    location = next(op.location for op in walk(old.ops) if op.name == "event")
    return (
        Function(new.params, ops, results, old.name),
        Layout(failures, entries, location),
        lowering,
    )


@dataclass
class _Found:
    """What has been found so far in one region."""

    earlier: list[Value] = field(default_factory=list)  # the terms from before the region
    terms: list[Value] = field(default_factory=list)  # their sum is the count of its failures
    logs: list[Log] = field(default_factory=list)
    always_fails: bool = False

    def is_sound(self) -> Value:
        """Whether nothing has failed yet."""
        return build.equal(build.total([*self.earlier, *self.terms]), 0)


class _Lowering(Rewriter):
    def __init__(self, source: Source, capacity: int, is_detailed: bool) -> None:
        super().__init__()
        self.source, self.capacity, self.is_detailed = source, capacity, is_detailed
        self.found = self.outermost = _Found()
        self.places = {op: i for i, op in enumerate(walk(source.function.ops))}
        self.loops: list[tuple[int, Value]] = []  # around this point: (place, iterations done)
        self.counts_checks = is_detailed  # whether one of the user's may have failed by now
        self.is_in_backward = False

    def visit(self, op: Op) -> Sequence[Value]:
        if self.is_in_backward:
            return self.copy(op)
        if op.name == "event":
            return self.event(op)
        if op in self.source.may_fail and self.counts_checks:
            return self.check(op)
        if op.name == "extern" and (self.found.earlier or self.found.terms):
            return self.extern(op)
        if isinstance(op, Loop):
            return self.loop(op)
        if has_trait(op, Trait.YIELDS):
            return self.branches(op)
        self.is_in_backward = bool(op.regions)  # of a `custom_gradient`
        results, self.is_in_backward = self.copy(op), False
        return results

    def is_error(self, op: Op) -> bool:
        return op.name == "event" and self.source.events[op.attrs["number"]].is_error

    def event(self, op: Op) -> Sequence[Value]:
        event = self.source.events[op.attrs["number"]]
        if event.is_error:
            self.found.terms.append(build.constant(1, _COUNT))
            self.found.always_fails = self.counts_checks = True
        if self.found is self.outermost and not event.is_error and not op.operands:
            self.found.logs.append(Log(logs.Entry(event, [self.places[op]]), ()))  # the host knows
        elif self.is_detailed or not event.is_error:
            self.log(op, event, build.constant(True, PREDICATE), self.values(op.operands))
        inputs = self.source.function.params
        sizes = (size for x in op.operands for size in x.type.symbols if size not in inputs)
        if self.found is not self.outermost and any(sizes):
            raise CaptureError(RAGGED, "Show a reduction of it, such as its sum.", op.location)
        return ()

    def log(self, op: Op, what: Event | str, happens: Value, values: Sequence[Value]) -> None:
        places = (*(place for place, _ in self.loops), self.places[op])
        steps = (step for _, step in self.loops)
        self.found.logs.append(Log(logs.Entry(what, places), [happens, *steps, *values]))

    def check(self, op: Op) -> Sequence[Value]:
        """Count a failure of the compiler's own check, and go on with an index that is in range."""
        holds = operand = self[op.operands[0]]
        if op.name == "check_index":
            size = build.broadcast(build.size(self.dim(op.attrs["size"])), operand.shape, ())
            holds = (operand >= 0) & (operand < size)
        self.found.terms += (terms := _counts(holds, False))
        if self.is_detailed:
            self.log(op, report(op), build.total(terms) > 0, ())
        if op.name == "check":
            return ()
        return build.emit(
            op.name, [build.select(holds, operand, 0)], [operand.type], self.attrs(op)
        )

    def extern(self, op: Op) -> Sequence[Value]:
        """Keep torch's own kernel from a fault that the user's check was there to prevent."""
        is_sound = self.found.is_sound()
        if self.is_detailed:
            types = [self.type(x.type) for x in op.results]
            skipped = build.region(lambda: map(build.zeros, types))
            return build.cond(is_sound, build.region(lambda: self.copy(op)), skipped)
        operands = [
            build.select(build.broadcast(is_sound, x.shape, ()), x, 0)
            if x.dtype == torch.int64 and x.rank
            else x
            for x in self.values(op.operands)
        ]
        types = [self.type(x.type) for x in op.results]
        return build.emit(op.name, operands, types, self.attrs(op), (), op.tag)

    @contextlib.contextmanager
    def inside(self, ops: list[Op], *more: Value) -> Iterator[_Found]:
        """Lower a region into `ops`. `more` counts the failures of a loop's earlier iterations."""
        outer = self.found
        self.found = _Found([*outer.earlier, *outer.terms, *more])
        with build.block(ops):
            yield self.found
        self.found = outer

    def branches(self, op: Op) -> Sequence[Value]:
        """Lower an op that runs one of its regions. Each of them yields zeros for the others."""
        blocks, results, found = [list[Op]() for _ in op.regions], [], []
        for region, ops in zip(op.regions, blocks, strict=True):
            with self.inside(ops) as inner:
                results.append(self.inline(region))
            found.append(inner)
        if op.name == "cond" and self.loops and not self.is_detailed:
            for inner, ops, when in zip(found, blocks, (True, False), strict=True):
                inner.logs = [x for x in inner.logs if not self.hoisted(x, ops, op, when)]
        failing = [i for i, x in enumerate(found) if x.terms]
        is_test = op.name == "cond" and len(failing) == 1 and found[failing[0]].always_fails
        for own, ops, yielded in zip(found, blocks, results, strict=True):
            with build.block(ops):
                for other in found:
                    values = (x for log in other.logs for x in log.values)
                    yielded += (x if other is own else build.zeros(x.type) for x in values)
                if failing and not is_test:
                    yielded.append(build.total(own.terms or [build.zeros(_COUNT)]))
        regions = [Region((), *pair) for pair in zip(blocks, results, strict=True)]
        types, operands = [x.type for x in results[0]], self.values(op.operands)
        made = build.emit(op.name, operands, types, self.attrs(op), regions, op.tag)
        added = iter(made[len(op.results) :])
        for log in (log for x in found for log in x.logs):
            self.found.logs.append(Log(log.entry, [next(added) for _ in log.values]))
        self.found.terms += _counts(operands[0], failing == [0]) if is_test else added
        return made[: len(op.results)]

    def hoisted(self, log: Log, ops: Sequence[Op], cond: Op, when: bool) -> bool:
        """Compute a line's values before the branch that `ops` are an arm of, if that is cheap.

        In a branch, a sum over all rows would tie a kernel's programs together. As a plain output
        of the loop, each program can leave its partial sum.
        """
        needed = dataflow.producers(ops, log.values)
        is_cheap = all(map(self.is_safe, needed))
        if is_cheap:
            (copy := Rewriter()).run(needed)
            flag, *values = copy.values(log.values)
            test = self[cond.operands[0]]
            self.found.logs.append(Log(log.entry, [flag & (test if when else ~test), *values]))
        return is_cheap

    def is_safe(self, op: Op) -> bool:
        """Whether `op` takes no longer than to read its operands, and may run on any values."""
        if op.name == "check_index":
            return op.location not in {x.location for x in self.source.may_fail}
        if op.name == "gather":  # an index with no check is in range only where the program has it
            return all(x.made_by("check_index") for x in op.operands[1:])
        is_light = op.name == "reduce" or has_trait(op, *_LIGHT)
        return is_light and not can_fault(op)

    def loop(self, old: Loop) -> Sequence[Value]:
        outer, inner = self.found, [*walk([old])]
        self.counts_checks |= any(map(self.is_error, inner))
        may_fail = self.counts_checks and any(
            self.is_error(op) or op in self.source.may_fail for op in inner
        )
        if old.count and (outer.earlier or outer.terms):
            new = self.open_stoppable(old)
        else:
            new = self.open_loop(old)
        new.tag = old.tag
        count = [new.carry(build.zeros(_COUNT), "failures")] if may_fail else []
        with self.inside(new.ops, *count) as found:
            step = build.size(new.trips - 1) - new.index if old.reverse else new.index
            self.loops.append((self.places[old], step))
            self.run(old.body.ops)
            self.loops.pop()
            nexts = self.values(carry.next for carry in old.carries)
            if old.count and count:
                nexts[0] &= found.is_sound()
            totals = [new.advance(x, build.total([x, *found.terms])) for x in count]
        inputs = self.values(self.source.function.params)
        can_stack = outer is self.outermost or all(x in inputs for x in dims.symbols(new.trips))
        outer.logs += (logs.over(new, x, None if can_stack else self.capacity) for x in found.logs)
        outer.terms += totals
        finals = [new.advance(self[x.current], y) for x, y in zip(old.carries, nexts, strict=True)]
        stacks = [new.stack(self[y.item]) for y in old.ys]
        new.finish()
        return [new.count, *finals, *stacks] if old.count else [*finals, *stacks]

    def open_stoppable(self, old: Loop) -> build.LoopBuilder:
        """Start a copy of a `while`, which is not entered after a failure."""
        new, inits = build.LoopBuilder(None), self.values(carry.init for carry in old.carries)
        inits[0] &= self.found.is_sound()
        self.bind(old.body.params, [new.index, *map(new.carry, inits)])
        return new


def _counts(condition: Value, wanted: bool) -> list[Value]:
    """Terms whose sum is positive if an element of `condition` is `wanted`, and otherwise zero."""
    found = conditions.witnesses(condition, wanted)
    return [build.reduce("sum", build.cast(x, _COUNT.dtype), range(x.rank)) for x in found]
