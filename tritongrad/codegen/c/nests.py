"""Groups steps into loop nests. Within a nest, values stay in registers."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tritongrad.codegen.c import steps
from tritongrad.codegen.c.definitions import Definitions
from tritongrad.codegen.c.layout import Layouts, lanes_along
from tritongrad.codegen.c.steps import Assign, Step
from tritongrad.ir import kernel
from tritongrad.ir.kernel import Axis, Let, Load, Store, Tile, Variable


@dataclass(eq=False)
class Nest:
    """Steps over the same axes, or one dot. Its assignments come after all of its reads."""

    axes: tuple[Axis, ...]
    vector_axis: Axis | None
    steps: list[Step] = field(default_factory=list)
    held: set[Tile] = field(default_factory=set)  # what its later steps can read from registers

    @property
    def is_dot(self) -> bool:
        return steps.is_op(self.steps[0], "dot")


def written(body: Sequence[Any]) -> Iterator[Variable]:
    """The variables that a scheduled body sets."""
    for s in body:
        if isinstance(s, Nest):
            yield from (x.result.variable for x in s.steps if isinstance(x, Let | Load | Assign))
        for block in kernel.blocks(s):
            yield from written(block)


class Schedule:
    """A kernel's body as nests, loops and branches."""

    def __init__(self, source: kernel.Kernel, lanes: int) -> None:
        body = steps.with_assignments(source.body)
        self.lanes, self.definitions = lanes, Definitions(body)
        dots = [step for step, _ in steps.walk(body) if steps.is_op(step, "dot")]
        self.arrays = {x.variable for dot in dots for x in steps.reads(dot)}  # the stored tiles
        self._stop_inlining(body)
        self.layouts = Layouts(body, self.definitions, lanes)
        self._inline_loads(body)
        self.body = self._block(body)

    def _stop_inlining(self, body: Sequence[Any]) -> None:
        """A dot needs arrays. And state that is set from state must read it first."""
        assigns = [step for step, _ in steps.walk(body) if isinstance(step, Assign)]
        state = {assign.result.variable for assign in assigns}
        self.definitions.inlined -= self.arrays
        for assign in assigns:
            if any(x.variable in state for x in self.definitions.sources([assign.value])):
                self.definitions.inlined.discard(assign.value.variable)

    def _inline_loads(self, body: Sequence[Any]) -> None:
        """Read a tensor where it is used. A load hoisted out of a loop packs it instead."""
        found = list(steps.walk(body))
        written = {step.address.buffer for step, _ in found if isinstance(step, Store)}
        kept = self.arrays | {step.value.variable for step, _ in found if isinstance(step, Assign)}
        deepest: dict[Variable, int] = defaultdict(int)
        for step, depth in found:
            for x in self.definitions.sources(steps.reads(step)):
                deepest[x.variable] = max(deepest[x.variable], depth)
        for step, depth in found:
            if isinstance(step, Load) and (axis := self.layouts.vector_axis(step)):
                stride = self.definitions.stride(
                    step.address.terms, axis, lanes_along(axis, self.lanes)
                )
                is_plain = stride == 1 and step.address.buffer not in written
                if is_plain and deepest[step.result.variable] == depth:
                    self.definitions.inlined |= {step.result.variable} - kept

    def lanes_of(self, nest: Nest) -> int:
        """As many as fit a register of the widest type that the nest holds in vectors."""
        axis, definitions = nest.vector_axis, self.definitions
        if axis is None:
            return 1
        tiles = {step.result for step in nest.steps if isinstance(step, Let | Load | Assign)}
        pending, lanes = list(nest.steps), lanes_along(axis, self.lanes)
        while pending:
            step = pending.pop()
            read = {x for x in steps.reads(step) if axis in x.axes} - tiles
            if isinstance(step, Load | Store):  # these are computed for the first lane only
                terms = (x for x, _ in step.address.terms)
                read -= {x for x in terms if definitions.slope(x, axis, lanes) is not None}
            tiles |= read
            pending += [definitions.renamed(x) for x in read if x.variable in definitions.inlined]
        is_wide = any(x.dtype.itemsize == 8 for x in tiles)
        return lanes_along(axis, self.lanes // 2 if is_wide else self.lanes)

    def _block(self, body: Sequence[Any]) -> list[Any]:
        scheduled: list[Any] = []
        section = _Section(self)
        for s in body:
            if isinstance(s, Step):
                if not (
                    isinstance(s, Let | Load) and s.result.variable in self.definitions.inlined
                ):
                    section.add(s)
                continue
            scheduled += section.nests
            section = _Section(self)
            if isinstance(s, kernel.Repeat):
                scheduled.append(dataclasses.replace(s, body=self._block(s.body)))
            elif isinstance(s, kernel.Branch):
                scheduled.append(dataclasses.replace(s, bodies=[*map(self._block, s.bodies)]))
        return scheduled + section.nests


class _Section:
    """The steps between two loops, branches or barriers. Each goes as early as it can."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.nests: list[Nest] = []
        self.writer: dict[Variable, Nest] = {}
        self.readers: dict[Variable, list[tuple[Nest, Tile]]] = defaultdict(list)

    def add(self, step: Step) -> None:
        schedule, inlined = self.schedule, self.schedule.definitions.inlined
        sources = schedule.definitions.sources(steps.reads(step))
        operands = [x for x in sources if x.variable not in inlined]
        # The nests that it must not precede, and whether it must even follow them.
        bounds = [(n, x not in n.held) for x in operands if (n := self.writer.get(x.variable))]
        if isinstance(step, Assign):
            bounds += [(n, x != step.result) for n, x in self.readers[step.result.variable]]
        nest = self._nest_for(step, bounds)
        nest.steps.append(step)
        for x in operands:
            self.readers[x.variable].append((nest, x))
            if x not in nest.held:
                schedule.arrays.add(x.variable)
        if isinstance(step, Let | Load):
            self.writer[step.result.variable] = nest
            if not steps.is_op(step, "reduce", "dot"):
                nest.held.add(step.result)

    def _nest_for(self, step: Step, bounds: Sequence[tuple[Nest, bool]]) -> Nest:
        axes, axis = steps.space(step), self.schedule.layouts.vector_axis(step)
        first = max((self.nests.index(nest) + after for nest, after in bounds), default=0)
        for nest in self.nests[first:] if not steps.is_op(step, "dot") else ():
            if nest.vector_axis is axis and {*nest.axes} == {*axes} and not nest.is_dot:
                return nest
        position = max((self.nests.index(nest) + 1 for nest, _ in bounds), default=0)
        self.nests.insert(position, nest := Nest(axes, axis))
        return nest
