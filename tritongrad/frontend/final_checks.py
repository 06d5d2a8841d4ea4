"""The last step of capture: with the whole program in view, settle which checks it needs.

    %ok = ne %t_plus_1, 0; check %ok       the check goes, since it cannot fail
    %i = check_index %j  (never read)      gains a `check`, which no pass removes
    %p = mul %p_before, %t  (Python's)     gains a check for overflow, see `integers`
    try: 1 / t  (fails when t is 0)        the loop is unrolled, so that the handler runs

A handler around any other check stays out of the program. If that check fails, the call has had no
effect yet, and is made again eagerly.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from tritongrad.frontend import checks, integers
from tritongrad.frontend.checks import Handled
from tritongrad.frontend.foresight import foresee
from tritongrad.frontend.tracer import active
from tritongrad.ir import Location, Loop, Op, Region, Value, build, flow
from tritongrad.ir.checks import error_of, message_of
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import ELEMENTWISE, VIEWS
from tritongrad.ir.ranges import Ranges
from tritongrad.ir.rewrite import Rewriter

_COMPUTED_ON_DEMAND = ELEMENTWISE | VIEWS | {"gather", "stop_gradient"}


class Handler(NamedTuple):
    """A `try` or `with` that the compiled program leaves out."""

    location: Location
    error: type[Exception]  # that it may catch
    check: Location | None  # the line of the check that raises it, or None for torch's own kernel


def settle(
    ops: Sequence[Op], results: Sequence[Value], device: torch.device
) -> tuple[Region, list[Handler], Rewriter]:
    """The body of the function that returns `results`, the handlers that may be needed, and the
    body's names for the values of `ops`."""
    staging, body, everything = active().staging, Region((), ops, results), list(walk(ops))
    found = {op for op in everything if op.name in ("check", "check_index")}
    if not (found or staging.integers or staging.handled):
        return body, [], Rewriter()
    ranges, live = checks.known_ranges(), flow.live(ops, results)
    for loop in (op for op in everything if isinstance(op, Loop)):
        ranges.enter(loop)
    failing = {op for op in found if not _passes(op, ranges)}
    raising = failing | {op for op in everything if op.name == "extern"}
    handlers = _handlers(ops, [x for x in staging.handled if x.op in raising], device)
    passed = {op for op in found - failing if op.name == "check"}
    unread = _unread([op for op in failing if op.name == "check_index"], body, live)
    doubtful = integers.doubtful(body, live)
    settler = _Settler(passed, unread, doubtful)
    if passed or unread or doubtful:
        body = settler.region(body)
    return body, handlers, settler


def _passes(check: Op, ranges: Ranges) -> bool:
    if check.name == "check":
        return ranges.holds(check.operands[0])
    return ranges.is_within(check.operands[0], check.attrs["size"])


def _handlers(ops: Sequence[Op], handled: Sequence[Handled], device: torch.device) -> list[Handler]:
    on_host = {x.op: x for x in handled if x.sites is not None}
    needed = list(on_host.values())  # a GPU's assertion would end the process
    if device.type == "cpu" and on_host:
        visits = foresee(ops, {op for op, x in on_host.items() if x.sites})
        failed = (
            op for op, ranges, _ in visits if _is_known(op, ranges) and not _passes(op, ranges)
        )
        needed = [on_host[op] for op in itertools.islice(failed, 1)]
    for op, error, handler, sites in needed:
        cause = f"the handler at {handler} may catch this line's {error.__name__}"
        remedy = "Test for it with an `if`, or put the handler around the compiled call."
        checks.refuse(cause, remedy, sites or (), op.location)
    found = (Handler(x.handler, x.error, _line_of(x.op)) for x in handled)
    return list(dict.fromkeys(found))


def _is_known(check: Op, ranges: Ranges) -> bool:
    return ranges.of(check.operands[0]).is_point


def _line_of(op: Op) -> Location | None:
    return None if op.name == "extern" else op.location


def _unread(indices: Iterable[Op], body: Region, live: Collection[Value | Op]) -> set[Op]:
    """A kernel checks only the indices that it reads, which in `x[index][0]` is the first."""
    readers = defaultdict(list)
    for op in (op for op in walk(body.ops) if op in live):
        for x in op.operands:
            readers[x].append(op)
    yielded = (x for op in walk(body.ops) for region in op.regions for x in region.results)
    kept = {*body.results, *yielded}
    return {op for op in indices if op not in live or not _is_read_whole(op.result, readers, kept)}


def _is_read_whole(index: Value, readers: Mapping[Value, list[Op]], kept: set[Value]) -> bool:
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


class _Settler(Rewriter):
    def __init__(
        self, passed: Collection[Op], unread: Collection[Op], doubtful: Collection[Op]
    ) -> None:
        super().__init__()
        self.passed, self.unread, self.doubtful = passed, unread, doubtful

    def visit(self, op: Op) -> Sequence[Value]:
        if op in self.passed:
            return ()
        results = self.copy(op)
        if op in self.unread:
            index = self[op.operands[0]]
            size = build.broadcast(build.size(self.dim(op.attrs["size"])), index.shape, ())
            build.check((index >= 0) & (index < size), error_of(op), message_of(op))
        if op in self.doubtful:
            integers.check_overflow(results[0])
        return results
