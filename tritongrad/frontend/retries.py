"""The one loop that runs capture again. Each attempt knows more than the last, so it ends."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeVar

from tritongrad import blame, source
from tritongrad.errors import CaptureError, InternalError
from tritongrad.frontend.decisions import Decisions, Reconsider, Site, SizeDecision, Symbols
from tritongrad.frontend.input_shapes import InputShapes
from tritongrad.frontend.size_equations import NeedsConstantSizes
from tritongrad.frontend.sizes import StartOver
from tritongrad.frontend.tracer import Tracer

R = TypeVar("R")

_RETRIED_TRIPS = 512  # a longer loop is not unrolled on a mere suspicion


class Varying(NamedTuple):
    """The sizes that a call would like to have symbolic."""

    axes: Mapping[int, Collection[int]]  # by the id of each real tensor
    is_forced: bool = False  # whether the user asked for them
    decision: SizeDecision = SizeDecision()  # of earlier calls

    def shapes(self, symbols: Symbols) -> InputShapes:
        if symbols is Symbols.NONE:
            return InputShapes()
        return InputShapes(self.axes, symbols is Symbols.ALL, self.is_forced)


def until_captured(
    new_tracer: Callable[[InputShapes, Decisions], Tracer],
    attempt: Callable[[Tracer], R],
    varying: Varying,
) -> R:
    decisions = Decisions(varying.decision)
    shapes = varying.shapes(decisions.sizes.symbols)
    # `GlobalState` starts over once, to see which thread changed a setting.
    known, spare_starts = (*decisions.rank, 0), 1
    while True:
        tracer = new_tracer(shapes, decisions)
        if varying.axes and (sizes := decisions.sizes).cause:
            which = "some sizes are" if sizes.symbols is Symbols.POLYNOMIALS else "all sizes are"
            tracer.staging.downgrades[sizes.location, f"{which} constant, as {sizes.cause}"] = None
        try:
            return attempt(tracer)
        except (StartOver, Reconsider):
            decisions = tracer.next_decisions or decisions
        except Exception as error:
            if not (lesser := tracer.next_decisions or _after_failure(tracer, error)):
                raise
            if lesser.sizes is not decisions.sizes:
                shapes = varying.shapes(lesser.sizes.symbols)
            decisions = lesser
        before, known = known, (*decisions.rank, len(shapes.env.replacements))
        spare_starts -= known <= before
        if spare_starts < 0:
            cause = "tritongrad has a bug: capture starts over, but has learned nothing"
            raise InternalError(cause, "Please report it, with this message.")


def _after_failure(tracer: Tracer, error: Exception) -> Decisions | None:
    """What to give up, if that could help."""
    decisions = tracer.decisions
    if isinstance(error, NeedsConstantSizes):
        return decisions.with_fewer_symbols(None, str(error))
    if blame.is_ours(error):
        return None
    if suspects := _suspects(tracer, error) - decisions.unrolled.keys():
        return decisions.unrolling(suspects, blame.cause_of(error))
    if not tracer.shapes.axes:
        return None
    location = error.location if isinstance(error, CaptureError) else source.location_in(error)
    return decisions.with_fewer_symbols(location, blame.cause_of(error))


def _suspects(tracer: Tracer, error: Exception) -> set[Site]:
    """The loops that were staged by choice, and that `error` may be due to."""
    if sites := tracer.staging.blamed.get(error):
        return set(sites)
    staged = tracer.staging.speculated.items()
    return {site for site, trips in staged if type(trips) is not int or trips <= _RETRIED_TRIPS}
