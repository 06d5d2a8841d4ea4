"""The last step of capture: decides which run-time checks the whole program needs.

    before                                  after
    %ok = ne %t_plus_1, 0; check %ok        removed, since range analysis shows that it holds
    %i = check_index %j, and %i is unused   gains a `check`, which no later pass removes
    %p = mul %p_before, %t, on Python ints  gains a check for overflow (`integer_overflow.py`)
    1 / t in a `try`, where t will be 0     refused, so Python runs that iteration and the handler

The user's handler around any other check is left out of the compiled program. If that check fails,
the call has had no effect yet, and the driver runs it again eagerly.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from tritongrad.frontend.checks import emit, integer_overflow
from tritongrad.frontend.checks.known_scalars import executions
from tritongrad.frontend.trace.records import HandledCheck
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Location, Loop, Op, Region, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.ranges import Ranges
from tritongrad.ir.check_errors import error_of, message_of
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, names_with
from tritongrad.ir.rewrite import Rewriter

_COMPUTED_ON_DEMAND = names_with(Trait.ELEMENTWISE, Trait.VIEW) | {"gather", "stop_gradient"}


class Handler(NamedTuple):
    """A `try` or `with` of the user's that the compiled program leaves out."""

    location: Location
    error: type[Exception]  # what it may catch
    check: Location | None  # the line of the check that raises it, or None for torch's own kernel


def finalize(
    ops: Sequence[Op], results: Sequence[Value], device: torch.device
) -> tuple[Region, list[Handler], Rewriter]:
    """Prune and add checks in the function that computes `results` by `ops`.

    Returns its final body, the handlers that were left out, and a map from the old values to the
    new.
    """
    tracer, body, everything = active(), Region((), ops, results), list(walk(ops))
    found = {op for op in everything if op.name in ("check", "check_index")}
    if not (found or tracer.checks.python_integers or tracer.checks.handled):
        return body, [], Rewriter()
    failing, live = may_fail(ops), dataflow.live(ops, results)
    raising = failing | {op for op in everything if op.name == "extern"}
    handlers = _handlers(ops, [x for x in tracer.checks.handled if x.op in raising], device)
    passed = {op for op in found - failing if op.name == "check"}
    unread = _unread([op for op in failing if op.name == "check_index"], body, live)
    may_overflow = integer_overflow.may_overflow(body, live)
    rewriter = _CheckRewriter(passed, unread, may_overflow)
    if passed or unread or may_overflow:
        body = rewriter.region(body)
    return body, handlers, rewriter


def may_fail(ops: Sequence[Op]) -> set[Op]:
    """The checks, at any depth in `ops`, that range analysis cannot show to pass."""
    ranges, everything = emit.known_ranges(), list(walk(ops))
    for loop in (op for op in everything if isinstance(op, Loop)):
        ranges.enter(loop)
    checks = (op for op in everything if op.name in ("check", "check_index"))
    return {op for op in checks if not _passes(op, ranges)}


def _passes(check: Op, ranges: Ranges) -> bool:
    """Whether `check` is sure to pass."""
    if check.name == "check":
        return ranges.holds(check.operands[0])
    return ranges.is_within(check.operands[0], check.attrs["size"])


def _handlers(
    ops: Sequence[Op], handled: Sequence[HandledCheck], device: torch.device
) -> list[Handler]:
    """The handlers to leave out. Refuses if one of them has to run.

    That concerns the checks which eager would make on the host. On a GPU all of them are refused,
    because a failed device assertion cannot be recovered from. On a CPU, only one that this call is
    sure to fail is refused.
    """
    on_host = {x.op: x for x in handled if x.sites is not None}
    needed = list(on_host.values())
    if device.type == "cpu" and on_host:
        visits = executions(ops, {op for op, x in on_host.items() if x.sites})
        failed = (
            op for op, ranges, _ in visits if _is_known(op, ranges) and not _passes(op, ranges)
        )
        needed = [on_host[op] for op in itertools.islice(failed, 1)]
    for op, error, handler, sites in needed:
        cause = f"the handler at {handler} may catch this line's {error.__name__}"
        remedy = "Test for it with an `if`, or put the handler around the compiled call."
        emit.refuse(cause, remedy, sites or (), op.location)
    found = (Handler(x.handler, x.error, _line_of(x.op)) for x in handled)
    return list(dict.fromkeys(found))


def _is_known(check: Op, ranges: Ranges) -> bool:
    return ranges.of(check.operands[0]).is_point


def _line_of(op: Op) -> Location | None:
    return None if op.name == "extern" else op.location


def _unread(indices: Iterable[Op], body: Region, live: Collection[Value | Op]) -> set[Op]:
    """The `check_index` ops among `indices` whose result is not read in full.

    A kernel checks only the elements that it reads, and `x[index][0]` reads just the first.
    """
    readers = defaultdict(list)
    for op in (op for op in walk(body.ops) if op in live):
        for x in op.operands:
            readers[x].append(op)
    yielded = (x for op in walk(body.ops) for region in op.regions for x in region.results)
    kept = {*body.results, *yielded}
    return {op for op in indices if op not in live or not _is_read_whole(op.result, readers, kept)}


def _is_read_whole(index: Value, readers: Mapping[Value, list[Op]], kept: set[Value]) -> bool:
    """Whether every element of `index` is used. `kept` are the results of the function
    and regions."""
    pending, seen = [index], {index}
    while pending:
        if (x := pending.pop()) in kept or not index.rank:
            return True
        for op in readers.get(x, ()):
            if op.name not in _COMPUTED_ON_DEMAND:
                return True
            is_cut = op.name == "slice" and x.shape[op.attrs["axis"]] in index.shape
            if not is_cut and op.result not in seen:
                seen.add(op.result)
                pending.append(op.result)
    return False


class _CheckRewriter(Rewriter):
    def __init__(
        self, passed: Collection[Op], unread: Collection[Op], may_overflow: Collection[Op]
    ) -> None:
        super().__init__()
        self.passed, self.unread, self.may_overflow = passed, unread, may_overflow

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.passed:
            return ()
        results = self.copy(op)
        if op in self.unread:
            index = self[op.operands[0]]
            size = build.broadcast(build.size(self.dim(op.attrs["size"])), index.shape, ())
            build.check((index >= 0) & (index < size), error_of(op), message_of(op))
        if op in self.may_overflow:
            integer_overflow.check_overflow(results[0])
        return results
