"""Makes the phis of a loop or a branch, while frontend/regions emits it.

    h = h0
    for x in xs:            at the start of an iteration, h is a phi of h0 and the body's last h
        h = f(h, x)
    return h                after the loop, a phi of that last h, and of h0 if xs may be empty

If the program is known to ask a question that is answered at run time, each phi gets an extra carry
or result for the answer.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tritongrad.frontend.phis import broadcasts, history, identity, memory_layout
from tritongrad.frontend.phis.tensor_attributes import PhiTensor
from tritongrad.frontend.trace.phi_record import Broadcasted, Phi, PhiLoops, PhiSource
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Value, build
from tritongrad.ir.rewrite import Rewriter


def passed_on(tracer: Tracer, x: Tensor) -> PhiSource:
    """`x` as a source of a phi. That is not a torch op, so `no_grad` does not detach it."""
    with tracer.paused(), torch.enable_grad():
        return PhiSource(tracer.read(x), tracer.fake(x))


def answers(tracer: Tracer, source: PhiSource) -> dict[str, Value]:
    """The run-time answers for `source`, to the questions that the program is known to ask."""
    found: dict[str, Value | None] = {}
    if identity.QUESTION in tracer.decisions.tracked and source.tensor is not None:
        found[identity.QUESTION] = identity.tag(tracer, source.tensor)
    if history.QUESTION in tracer.decisions.tracked:
        found[history.QUESTION] = history.flag(tracer, source.value)
    if broadcasts.QUESTION in tracer.decisions.tracked:
        found[broadcasts.QUESTION] = broadcasts.flag(tracer, source.value)
    return {question: value for question, value in found.items() if value}


def add(tracer: Tracer, value: Value, sources: Sequence[PhiSource], loops: PhiLoops) -> Phi:
    """Record that `value` is a phi of `sources`."""
    phis = tracer.phis
    phi = phis.by_value[value] = Phi([x for x in sources if x.value not in phis.undefined], loops)
    if found := broadcasts.joined((phis.broadcasted.get(x.value) for x in sources), phi):
        phis.broadcasted[value] = found
    return phi


def fake(tracer: Tracer, value: Value, device: torch.device, has_history: bool = False) -> Tensor:
    """Make the fake tensor for the phi `value`. It has its sources' strides, if those agree."""
    phi = tracer.phis.by_value[value]
    tensors = [x.tensor for x in phi.sources if x.tensor is not None]
    with tracer.paused():
        is_alike = tensors and memory_layout.agree(tracer, tensors)
        strides = memory_layout.strides_of(tracer, tensors[0]) if is_alike else None
        has_history |= torch.is_grad_enabled() or any(x.requires_grad for x in tensors)
        with torch.set_grad_enabled(has_history):
            phi.tensor = tracer.wrap(value, device, strides)
    phi.tensor.__class__ = PhiTensor
    tracer.phis.by_storage[tracer.storage(phi.tensor)] = phi
    return phi.tensor


def inherit(tracer: Tracer, value: Value, other: Value, loops: PhiLoops) -> Phi:
    """Record `value` as a phi whose only source is `other`, so that it has the same history.

    This links a row that a loop reads to its whole tensor, and a stacked output to its row.
    """
    phi = tracer.phis.by_value[value] = Phi([PhiSource(other)], loops)
    return phi


def scanned(tracer: Tracer, loop: build.LoopBuilder, x: Tensor, loops: PhiLoops) -> Value:
    """Each iteration's row of `x`, as a value in the loop's body."""
    item = loop.scan(whole := tracer.read(x))
    inherit(tracer, item, whole, loops).answers = answers(tracer, PhiSource(whole))
    return item


class CarryPhis:
    """The two phis of one carry: at the start of an iteration, and after the loop."""

    def __init__(
        self,
        tracer: Tracer,
        loop: build.LoopBuilder,
        start: PhiSource,
        loops: PhiLoops,
        later: Broadcasted | None = None,
    ) -> None:
        """`later` says how an earlier trace found the carry broadcasted on later iterations."""
        self.tracer, self.loop, self.start, self.loops = tracer, loop, start, loops
        self.current = loop.carry(start.value)
        self.phi = add(tracer, self.current, [start], loops)
        self.phi.is_open = True
        self.phi.answers = {key: loop.carry(x) for key, x in answers(tracer, start).items()}
        if found := broadcasts.joined([tracer.phis.broadcasted.get(self.current), later], self.phi):
            tracer.phis.broadcasted[self.current] = found

    def advance(self, next: PhiSource) -> None:
        """At the end of the body, give the value that the next iteration starts with."""
        self.next, self.final = next, self.loop.advance(self.current, next.value)
        if next.value not in self.tracer.phis.undefined:
            self.phi.sources.append(next)
        self.phi.is_open, given = False, answers(self.tracer, next)
        self.answers = {
            key: self.loop.advance(x, given[key])
            for key, x in self.phi.answers.items()
            if key in given
        }
        self.tracer.phis.unanswered |= self.phi.answers.keys() - given

    @property
    def is_changed(self) -> bool:
        return self.next.value is not self.current

    def newly_broadcasted(self) -> Broadcasted | None:
        """How the carry may be broadcasted, if its next value is so in a way that the body was not
        traced for. The body must then be traced again.
        """
        known = self.tracer.phis.broadcasted.get(self.current, Broadcasted())
        new = self.tracer.phis.broadcasted.get(self.next.value, Broadcasted())
        is_news = not (new.classes <= known.classes and new.missing <= known.missing)
        return broadcasts.joined([known, new]) if is_news else None

    def result(self, after: Rewriter, loop_runs: bool) -> Value:
        """The carry's value after the loop. `after` maps the loop's results to their
        final values."""
        sources = [self.next] if loop_runs else [self.next, self.start]
        phi = add(self.tracer, value := after[self.final], sources, self.loops)
        phi.answers = {key: after[x] for key, x in self.answers.items()}
        return value
