"""The one loop that starts capture over.

When an attempt fails in a way that may be our choice and not the program's fault, the next one
gives something up: it unrolls a loop, makes some sizes or numbers constant, or leaves out a branch.
Each attempt has strictly more such decisions than the one before, so the loop ends.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from tritongrad import blame, source
from tritongrad.compat.torch import torch_symbols
from tritongrad.errors import CaptureError, InternalError
from tritongrad.frontend.state.host_values import NumberHistory
from tritongrad.frontend.trace.decisions import (
    Decisions,
    LoopSite,
    Reconsider,
    SizeDecision,
    StartOver,
    Symbols,
)
from tritongrad.frontend.trace.input_shapes import InputShapes
from tritongrad.frontend.trace.size_equations import NeedsConstantSizes
from tritongrad.frontend.trace.sizes import is_about_a_size
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.frontend.trace.unrolled_loops import Reason

R = TypeVar("R")

_MOST_UNROLLED_ON_RETRY = 512  # a longer loop is unrolled only if it is known to be at fault


class Varying(NamedTuple):
    """The sizes and numbers that should be symbolic, if capture allows it."""

    axes: Mapping[int, Collection[int]]  # by the id of each real tensor
    keep_symbolic: bool = False  # whether the user asked for them
    decision: SizeDecision = SizeDecision()  # of earlier calls
    numbers: NumberHistory | None = None

    def shapes(self, symbols: Symbols) -> InputShapes:
        if symbols is Symbols.NONE:
            return InputShapes()
        return InputShapes(self.axes, symbols is Symbols.ALL, self.keep_symbolic)


def until_captured(
    new_tracer: Callable[[InputShapes, Decisions], Tracer],
    attempt: Callable[[Tracer], R],
    varying: Varying,
) -> R:
    """Call `attempt` with a new tracer until it succeeds, or there is nothing left to give up."""
    decisions = Decisions(varying.decision)
    shapes = varying.shapes(decisions.sizes.symbols)
    # `GlobalState` starts over once, to see which thread changed a setting.
    known, spare_starts = (*decisions.rank, 0), 1
    while True:
        tracer = new_tracer(shapes, decisions)
        if varying.axes and (sizes := decisions.sizes).cause:
            which = "some sizes are" if sizes.symbols is Symbols.POLYNOMIALS else "all sizes are"
            tracer.downgrades.others[sizes.location, f"{which} constant, as {sizes.cause}"] = None
        try:
            return attempt(tracer)
        except (StartOver, Reconsider):
            decisions = tracer.next_decisions or decisions
        except Exception as error:
            lesser = tracer.next_decisions or _after_failure(tracer, error)
            lesser = lesser or _with_constant_numbers(tracer, error, varying)
            if not (lesser := lesser or _deferring(tracer, error, varying.decision)):
                raise
            if lesser.sizes is not decisions.sizes:
                shapes = varying.shapes(lesser.sizes.symbols)
            decisions = lesser
        before, known = known, (*decisions.rank, len(torch_symbols.replaced_symbols(shapes.env)))
        spare_starts -= known <= before
        if spare_starts < 0:
            cause = "tritongrad has a bug: capture starts over, but has learned nothing"
            raise InternalError(cause, "Please report it, with this message.")


def _after_failure(tracer: Tracer, error: Exception) -> Decisions | None:
    """The decisions for the next attempt, or None if no further one could avoid `error`."""
    decisions = tracer.decisions
    if isinstance(error, NeedsConstantSizes):
        return decisions.with_fewer_symbols(None, str(error))
    if blame.is_ours(error) or error is tracer.staging.unavoidable:
        return None
    may_assume = tracer.selections.could_assume and not decisions.assumes_sizes
    if may_assume and is_about_a_size(error):
        return replace(decisions, assumes_sizes=True)
    if suspects := _suspects(tracer, error) - decisions.unrolled.keys():
        return decisions.unrolling(suspects, Reason.of(error))
    if not tracer.shapes.axes:
        return None
    location = error.location if isinstance(error, CaptureError) else source.location_in(error)
    return decisions.with_fewer_symbols(location, blame.cause_of(error))


def _deferring(tracer: Tracer, error: Exception, sizes: SizeDecision) -> Decisions | None:
    """If a branch's arm raised `error`, leave that arm out, and take back all that was given up."""
    deferred = tracer.decisions.deferred
    if not isinstance(error, CaptureError) or error not in tracer.checks.refused_in_arms:
        return None
    if error.location in deferred:
        return None
    tracer.host.start_afresh()
    return replace(tracer.decisions.afresh(sizes), deferred=deferred | {error.location})


def _with_constant_numbers(tracer: Tracer, error: Exception, varying: Varying) -> Decisions | None:
    """Take back all that was given up, since the numbers that vary may be the only obstacle."""
    host, read = tracer.host, tracer.scalars.placeholders.items()
    has_any = host.tables or tracer.scalars.has_tensor_bounds
    if tracer.decisions.has_constant_numbers or blame.is_ours(error):
        return None
    if not has_any and all(x is path.value for path, x in read):
        return None
    location = error.location if isinstance(error, CaptureError) else source.location_in(error)
    host.downgrades[location, f"all numbers are constant, as {blame.cause_of(error)}"] = None
    return replace(tracer.decisions.afresh(varying.decision), has_constant_numbers=True)


def _suspects(tracer: Tracer, error: Exception) -> set[LoopSite]:
    """The speculatively staged loops that may have caused `error`."""
    if sites := tracer.staging.blamed.get(error):
        return set(sites)
    staged = tracer.staging.speculated.items()
    return {
        site
        for site, trip_count in staged
        if type(trip_count) is not int or trip_count <= _MOST_UNROLLED_ON_RETRY
    }
