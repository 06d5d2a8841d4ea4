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
from tritongrad.ir.kernel import Address, Axis, Let, Load, Store, Tile, Variable
from tritongrad.ir.ops import FLOAT_FUNCTIONS

_NEAR = 128  # elements


@dataclass(eq=False)
class Nest:
    """Steps over the same axes, or one dot. Its assignments come after all of its reads."""

    axes: tuple[Axis, ...]
    vector_axis: Axis | None
    steps: list[Step] = field(default_factory=list)
    prefetches: list[Address] = field(default_factory=list)

    @property
    def is_dot(self) -> bool:
        return steps.is_op(self.steps[0], "dot")

    @property
    def cost(self) -> int:
        """Roughly, the instructions for each vector."""
        return sum(16 if steps.is_op(step, *FLOAT_FUNCTIONS) else 1 for step in self.steps)

    def with_inlined(self, definitions: Definitions) -> list[Step]:
        """Its steps, and those that it recomputes."""
        read = definitions.sources([x for step in self.steps for x in steps.reads(step)])
        inlined = (definitions.renamed(x) for x in read if x.variable in definitions.inlined)
        return [*self.steps, *inlined]


def written(body: Sequence[Any]) -> Iterator[Variable]:
    """The variables that a scheduled body sets."""
    for s in body:
        if isinstance(s, Nest):
            yield from (x.result.variable for x in s.steps if isinstance(x, Let | Load | Assign))
        if isinstance(s, kernel.Repeat) and s.index:
            yield s.index.variable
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

    def operands(self, step: Step) -> list[Tile]:
        """What it reads from arrays or registers."""
        sources = self.definitions.sources(steps.reads(step))
        return [x for x in sources if x.variable not in self.definitions.inlined]

    def _is_inlined(self, step: Step) -> bool:
        return isinstance(step, Let | Load) and step.result.variable in self.definitions.inlined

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
        kept = {step.value.variable for step, _ in found if isinstance(step, Assign)}
        uses: dict[Variable, list[tuple[Step, Tile, int]]] = defaultdict(list)
        for step, depth in found:
            for x in self.operands(step):
                uses[x.variable].append((step, x, depth))
        for step, depth in found:
            if isinstance(step, Load) and (axis := self.layouts.vector_axis(step)):
                variable, lanes = step.result.variable, lanes_along(axis, self.lanes)
                is_plain = self.definitions.stride(step.address.terms, axis, lanes) == 1
                is_direct = all(
                    self._can_multiply(x, user)
                    if steps.is_op(user, "dot")
                    else is_plain and loops == depth and self._can_read(step, x, user)
                    for user, x, loops in uses[variable]
                )
                if is_direct and step.address.buffer not in written:
                    self.definitions.inlined |= {variable} - kept

    def _can_read(self, load: Load, x: Tile, user: Step) -> bool:
        """Masks make a load too slow to repeat for each row that it is broadcast to."""
        is_repeated = load.address.masks and len(x.axes) < len(steps.space(user))
        return not is_repeated and not self.layouts.is_across(x, user)

    def _can_multiply(self, x: Tile, dot: Step) -> bool:
        """Whether a dot can read `x` in its tensor. Far strides would crowd a few cache sets."""
        strides = self.definitions.in_tensor(x)
        is_packed = self.layouts.vector_axis(dot) in x.axes
        return strides is not None and (is_packed or abs(strides[steps.depth(dot)]) <= _NEAR)

    def lanes_of(self, nest: Nest) -> int:
        """As many as fit a register of the widest type that the nest holds in vectors."""
        axis, definitions = nest.vector_axis, self.definitions
        if axis is None:
            return 1
        if nest.is_dot:
            is_wide = steps.reads(nest.steps[0])[0].dtype.itemsize == 8
            return lanes_along(axis, self.lanes // 2 if is_wide else self.lanes)
        tiles = {step.result for step in nest.steps if isinstance(step, Let | Load | Assign)}
        pending, lanes = list(nest.steps), lanes_along(axis, self.lanes)
        while pending:
            step = pending.pop()
            read = {x for x in steps.reads(step) if axis in x.axes} - tiles
            if isinstance(step, Load | Store):  # these are computed for the first lane only
                terms = (x for x, _ in step.address.terms)
                read -= {x for x in terms if definitions.slope(x, axis, lanes) is not None}
            elif definitions.compares_positions(step, axis, lanes):
                read.clear()
            tiles |= read
            pending += [definitions.renamed(x) for x in read if x.variable in definitions.inlined]
        is_wide = any(x.dtype.itemsize == 8 for x in tiles)
        return lanes_along(axis, self.lanes // 2 if is_wide else self.lanes)

    def _block(self, body: Sequence[Any]) -> list[Any]:
        scheduled: list[Any] = []
        section = _Section(self)
        for s in body:
            if isinstance(s, Step):
                if not self._is_inlined(s):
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
    """The steps between two loops, branches or barriers. Each goes as early as it can: that makes
    few nests, and puts the heavy arithmetic beside the loads that wait for memory."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.nests: list[Nest] = []
        self.writers: dict[Variable, tuple[Step, Nest]] = {}
        self.readers: dict[Variable, list[tuple[Tile, Nest]]] = defaultdict(list)

    def add(self, step: Step) -> None:
        operands = self.schedule.operands(step)
        made = {x: self.writers[x.variable] for x in operands if x.variable in self.writers}
        # The nests that it must not precede, and whether it must even follow them.
        bounds = [(nest, not _hands_on(writer, x)) for x, (writer, nest) in made.items()]
        if isinstance(step, Assign):
            bounds += [(nest, x != step.result) for x, nest in self.readers[step.result.variable]]
        nest = self._nest_for(step, bounds)
        nest.steps.append(step)
        for x in operands:
            self.readers[x.variable].append((x, nest))
            if x not in made or made[x][1] is not nest:
                self.schedule.arrays.add(x.variable)
        if isinstance(step, Let | Load):
            self.writers[step.result.variable] = step, nest

    def _nest_for(self, step: Step, bounds: Sequence[tuple[Nest, bool]]) -> Nest:
        axes, axis = steps.space(step), self.schedule.layouts.vector_axis(step)
        first = max((self.nests.index(nest) + after for nest, after in bounds), default=0)
        for nest in self.nests[first:] if not steps.is_op(step, "dot") else ():
            if nest.vector_axis is axis and {*nest.axes} == {*axes} and not nest.is_dot:
                return nest
        position = max((self.nests.index(nest) + 1 for nest, _ in bounds), default=0)
        while position < len(self.nests) and {*self.nests[position].axes} < {*axes}:
            position += 1  # its later steps may broadcast what that computes
        self.nests.insert(position, nest := Nest(axes, axis))
        return nest


def _hands_on(writer: Step, x: Tile) -> bool:
    """Whether a step in the same nest could read `x` from a register."""
    is_total = steps.is_op(writer, "reduce", "dot")
    return isinstance(writer, Let | Load) and x == writer.result and not is_total
