"""The last step of capture, for a function that has events."""

from __future__ import annotations

from typing import NamedTuple

from tritongrad.frontend.checks import pruning
from tritongrad.frontend.events import grad_labels, logs, lowering
from tritongrad.frontend.events.recipes import Existing
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Function, Op
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter


class Events(NamedTuple):
    """What the driver needs, to carry out the events of a call."""

    source: lowering.Source
    layout: lowering.Layout
    objects: dict[Existing, int]  # the position of each among those that the guard fetches


def without_events(
    tracer: Tracer,
    traced: list[Op],
    function: Function,
    position: int,
    objects: list[int],
    renamed: Rewriter,
) -> tuple[Function, Events | None]:
    """Lower any events of `function`, with new results at `position`, and update `renamed`.

    That maps the values of the ops as they were `traced` to those of the function. The objects
    from before the call that the events need are appended to `objects`.
    """
    if not tracer.events.found or not any(op.name == "event" for op in walk(function.ops)):
        return function, None
    with tracer.activate():
        source = lowering.Source(function, tracer.events.found, pruning.may_fail(function.ops))
    labels = [x.label for event in source.events for x in event.holes if x.label]
    grad_labels.settle(tracer, traced, labels)
    function, layout, new = lowering.lowered(source, position, logs.FIRST_CAPACITY)
    renamed.mapping = new.mapping | {old: new[x] for old, x in renamed.mapping.items()}
    shared = {x for event in source.events for x in event.recipe.parts_of(Existing)}
    found = {x: len(objects) + i for i, x in enumerate(sorted(shared))}
    objects += (x.position for x in found)
    return function, Events(source, layout, found)
