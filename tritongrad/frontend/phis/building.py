"""Makes the phis of a loop or a branch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tritongrad.frontend.phis import history, identity, layout, narrow
from tritongrad.frontend.phis.attributes import PhiTensor
from tritongrad.frontend.phis.record import Loops, Narrow, Phi, Source
from tritongrad.frontend.tracer import Tracer
from tritongrad.ir import Value, build
from tritongrad.ir.rewrite import Rewriter


def passed_on(tracer: Tracer, x: Tensor) -> Source:
    """A tensor that goes to a phi. That is no operation, so it keeps its history in any mode."""
    with tracer.paused(), torch.enable_grad():
        return Source(tracer.read(x), tracer.fake(x))


def answers(tracer: Tracer, source: Source) -> dict[str, Value]:
    """The run-time answers of `source`, to the questions that the program is known to ask."""
    found: dict[str, Value | None] = {}
    if identity.QUESTION in tracer.decisions.tracked and source.tensor is not None:
        found[identity.QUESTION] = identity.tag(tracer, source.tensor)
    if history.QUESTION in tracer.decisions.tracked:
        found[history.QUESTION] = history.flag(tracer, source.value)
    if narrow.QUESTION in tracer.decisions.tracked:
        found[narrow.QUESTION] = narrow.flag(tracer, source.value)
    return {question: value for question, value in found.items() if value}


def add(tracer: Tracer, value: Value, sources: Sequence[Source], loops: Loops) -> Phi:
    """Note that `value` is one of `sources`."""
    phis = tracer.phis
    phi = phis.by_value[value] = Phi([x for x in sources if x.value not in phis.unread], loops)
    if found := narrow.joined((phis.narrow.get(x.value) for x in sources), phi):
        phis.narrow[value] = found
    return phi


def fake(tracer: Tracer, value: Value, device: torch.device, has_history: bool = False) -> Tensor:
    """The fake tensor for the phi of `value`."""
    phi = tracer.phis.by_value[value]
    tensors = [x.tensor for x in phi.sources if x.tensor is not None]
    with tracer.paused():
        is_alike = tensors and layout.agree(tracer, tensors)
        strides = layout.strides_of(tracer, tensors[0]) if is_alike else None
        has_history |= torch.is_grad_enabled() or any(x.requires_grad for x in tensors)
        with torch.set_grad_enabled(has_history):
            phi.tensor = tracer.wrap(value, device, strides)
    phi.tensor.__class__ = PhiTensor
    tracer.phis.by_storage[tracer.storage(phi.tensor)] = phi
    return phi.tensor


def inherit(tracer: Tracer, value: Value, other: Value, loops: Loops) -> Phi:
    """The rows that a loop scans or stacks have the history of their tensor, and it theirs."""
    phi = tracer.phis.by_value[value] = Phi([Source(other)], loops)
    return phi


def scanned(tracer: Tracer, loop: build.LoopBuilder, x: Tensor, loops: Loops) -> Value:
    """Each iteration's row of `x`."""
    item = loop.scan(whole := tracer.read(x))
    inherit(tracer, item, whole, loops).answers = answers(tracer, Source(whole))
    return item


class Carry:
    """The two phis of one carry: at the start of an iteration, and after the loop."""

    def __init__(
        self,
        tracer: Tracer,
        loop: build.LoopBuilder,
        start: Source,
        loops: Loops,
        later: Narrow | None = None,
    ) -> None:
        """`later` is what an earlier trace showed of the iterations after the first."""
        self.tracer, self.loop, self.start, self.loops = tracer, loop, start, loops
        self.current = loop.carry(start.value)
        self.phi = add(tracer, self.current, [start], loops)
        self.phi.is_open = True
        self.phi.answers = {key: loop.carry(x) for key, x in answers(tracer, start).items()}
        if found := narrow.joined([tracer.phis.narrow.get(self.current), later], self.phi):
            tracer.phis.narrow[self.current] = found

    def advance(self, next: Source) -> None:
        """Say, at the end of the body, what the next iteration starts with."""
        self.next, self.final = next, self.loop.advance(self.current, next.value)
        self.phi.sources += [next] * (next.value not in self.tracer.phis.unread)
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

    def narrower(self) -> Narrow | None:
        """What the body was traced without knowing, if the next value may be narrow."""
        known = self.tracer.phis.narrow.get(self.current, Narrow())
        new = self.tracer.phis.narrow.get(self.next.value, Narrow())
        is_news = not (new.classes <= known.classes and new.missing <= known.missing)
        return narrow.joined([known, new]) if is_news else None

    def result(self, after: Rewriter, loop_runs: bool) -> Value:
        """Its value after the loop, which has been emitted."""
        sources = [self.next] if loop_runs else [self.next, self.start]
        phi = add(self.tracer, value := after[self.final], sources, self.loops)
        phi.answers = {key: after[x] for key, x in self.answers.items()}
        return value
