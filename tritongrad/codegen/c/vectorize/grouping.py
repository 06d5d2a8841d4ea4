"""Fuses instructions over the same axes into groups. Each group becomes one loop nest.

    x = load ...                                for i, j:   x = load ...;  e = exp x;  s += e
    e = exp x                     becomes       for i, j:   y = e / s;  store y
    s = reduce e, along j
    y = div e, s;  store y

Within a nest a value stays in a register. Only `e` and `s` above need arrays.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tritongrad.codegen.c.vectorize.definitions import Definitions
from tritongrad.codegen.c.vectorize.instructions import (
    Assign,
    CBranch,
    CLoop,
    Instruction,
    Instructions,
    Tree,
    is_op,
    iteration_space,
    reads,
    walk,
)
from tritongrad.codegen.c.vectorize.vector_axes import VectorAxes, lanes_along
from tritongrad.ir.kernel import Axis, Barrier, Let, Load, Store, Tile, Variable
from tritongrad.ir.kernel.ops import reduced_axis
from tritongrad.ir.ops import Trait, names_with
from tritongrad.passes.lower.machine.cpu import Cpu

_FLOAT_FUNCTIONS = names_with(Trait.FLOAT_FUNCTION)
_FLOAT_FUNCTION_COST = 16


@dataclass(eq=False)
class FusedGroup:
    """Instructions over the same axes, or one `dot`. Its assignments follow all of its reads."""

    axes: tuple[Axis, ...]
    vector_axis: Axis | None
    instructions: list[Instruction] = field(default_factory=list)

    @property
    def dot(self) -> Let | None:
        first = self.instructions[0]
        return first if isinstance(first, Let) and first.op == "dot" else None

    @property
    def cost(self) -> int:
        """Roughly, the machine instructions for each vector."""
        return sum(
            _FLOAT_FUNCTION_COST if isinstance(s, Let) and s.op in _FLOAT_FUNCTIONS else 1
            for s in self.instructions
        )

    def tiles_read(self, definitions: Definitions) -> list[Tile]:
        return definitions.sources([x for s in self.instructions for x in reads(s)])

    def with_inlined(self, definitions: Definitions) -> list[Instruction]:
        """The group's instructions, and the definitions of the tiles that they recompute."""
        inlined = (x for x in self.tiles_read(definitions) if x.variable in definitions.inlined)
        return [*self.instructions, *map(definitions.renamed, inlined)]


def written(body: Tree[FusedGroup]) -> Iterator[Variable]:
    """The variables that `body` sets."""
    for s in body:
        if isinstance(s, FusedGroup):
            results = (x.result for x in s.instructions if isinstance(x, Let | Load | Assign))
            yield from (result.variable for result in results)
        elif isinstance(s, CLoop):
            if s.source.index:
                yield s.source.index.variable
            yield from written(s.body)
        else:
            for branch in s.bodies:
                yield from written(branch)


class Grouping:
    """A kernel's body as groups, and the analyses that they were formed by."""

    def __init__(self, body: Instructions, cpu: Cpu) -> None:
        self.definitions = definitions = Definitions(body, cpu.tuning)
        self._cpu = cpu
        # The variables that need an array, as something reads them outside their own group.
        self.stored = {x.variable for s, _ in walk(body) if is_op(s, "dot") for x in reads(s)}
        definitions.inlined -= self.stored
        self._store_values_of_state(body)
        self.vector_axes = VectorAxes(body, definitions, cpu)
        self._inline_loads(body)
        self.body = self._group(body)

    def _operands(self, instruction: Instruction) -> list[Tile]:
        """The tiles that are read from arrays or registers, directly or to recompute others."""
        sources = self.definitions.sources(reads(instruction))
        return [x for x in sources if x.variable not in self.definitions.inlined]

    def _store_values_of_state(self, body: Instructions) -> None:
        """A value that is computed from state, and assigned to state, cannot be inlined: it could
        be recomputed after another assignment had changed its operand."""
        assigns = [s for s, _ in walk(body) if isinstance(s, Assign)]
        state = {assign.result.variable for assign in assigns}
        for assign in assigns:
            if any(x.variable in state for x in self.definitions.sources([assign.value])):
                self.definitions.inlined.discard(assign.value.variable)

    def _inline_loads(self, body: Instructions) -> None:
        """Let the users of a load read the tensor itself, where that is as fast as an array.

        A load that was hoisted out of a loop keeps its array, which packs the data for that loop.
        """
        found = list(walk(body))
        overwritten = {s.address.buffer for s, _ in found if isinstance(s, Store)}
        assigned = {s.value.variable for s, _ in found if isinstance(s, Assign)}
        uses: dict[Variable, list[tuple[Instruction, Tile, int]]] = defaultdict(list)
        for s, depth in found:
            for x in self._operands(s):
                uses[x.variable].append((s, x, depth))
        for s, depth in found:
            if not isinstance(s, Load) or not (axis := self.vector_axes.of(s)):
                continue
            variable, lanes = s.result.variable, lanes_along(axis, self._cpu.facts.vector_width)
            is_contiguous = self.definitions.stride(s.address.terms, axis, lanes) == 1
            suits_all = all(
                self._dot_can_read(x, user)
                if isinstance(user, Let) and user.op == "dot"
                else is_contiguous and user_depth == depth and self._can_read(s, x, user)
                for user, x, user_depth in uses[variable]
            )
            if suits_all and s.address.buffer not in overwritten and variable not in assigned:
                self.definitions.inlined.add(variable)

    def _can_read(self, load: Load, x: Tile, user: Instruction) -> bool:
        """Masks make a load too slow to repeat for each row that it is broadcast to."""
        is_repeated = load.address.masks and len(x.axes) < len(iteration_space(user))
        return not is_repeated and not self.vector_axes.is_strided(x, user)

    def _dot_can_read(self, x: Tile, dot: Let) -> bool:
        if (strides := self.definitions.strides_in_tensor(x)) is None:
            return False
        if self.vector_axes.of(dot) in x.axes:  # it is packed from there, if need be
            return True
        return abs(strides[reduced_axis(dot)]) <= self._cpu.tuning.c_max_unpacked_stride

    def _group(self, body: Instructions) -> Tree[FusedGroup]:
        result: Tree[FusedGroup] = []
        section = _Section(self.vector_axes)
        for s in body:
            if isinstance(s, CLoop | CBranch | Barrier):
                result += section.groups
                section = _Section(self.vector_axes)
                if isinstance(s, CLoop):
                    result.append(CLoop(s.source, self._group(s.body)))
                elif isinstance(s, CBranch):
                    result.append(CBranch(s.source, [*map(self._group, s.bodies)]))
            elif not isinstance(s, Let | Load) or s.result.variable not in self.definitions.inlined:
                self.stored.update(section.add(s, self._operands(s)))
        return [*result, *section.groups]


class _Section:
    """The instructions between two loops, branches or barriers.

    Each joins the earliest group that it can. That makes few groups, and puts the heavy arithmetic
    beside the loads that wait for memory.
    """

    def __init__(self, vector_axes: VectorAxes) -> None:
        self.groups: list[FusedGroup] = []
        self._vector_axes = vector_axes
        self._writers: dict[Variable, tuple[Instruction, FusedGroup]] = {}
        self._readers: dict[Variable, list[tuple[Tile, FusedGroup]]] = defaultdict(list)

    def add(self, s: Instruction, operands: Sequence[Tile]) -> list[Variable]:
        """Put `s` in a group. Returns the operands that it has to read from arrays."""
        local = {x: self._writers[x.variable] for x in operands if x.variable in self._writers}
        # The groups that it must not precede, and for each whether it may not even join it.
        bounds = [(group, not _stays_in_register(by, x)) for x, (by, group) in local.items()]
        if isinstance(s, Assign):
            bounds += [(group, x != s.result) for x, group in self._readers[s.result.variable]]
        group = self._group_for(s, bounds)
        group.instructions.append(s)
        for x in operands:
            self._readers[x.variable].append((x, group))
        if isinstance(s, Let | Load):
            self._writers[s.result.variable] = s, group
        return [x.variable for x in operands if x not in local or local[x][1] is not group]

    def _group_for(self, s: Instruction, bounds: Sequence[tuple[FusedGroup, bool]]) -> FusedGroup:
        axes, vector_axis, groups = iteration_space(s), self._vector_axes.of(s), self.groups
        first = max((groups.index(x) + (1 if after else 0) for x, after in bounds), default=0)
        for group in () if is_op(s, "dot") else groups[first:]:
            if group.vector_axis is vector_axis and {*group.axes} == {*axes} and not group.dot:
                return group
        position = max((groups.index(x) + 1 for x, _ in bounds), default=0)
        # Go after the groups over fewer axes: later instructions may broadcast their results.
        while position < len(groups) and {*groups[position].axes} < {*axes}:
            position += 1
        groups.insert(position, group := FusedGroup(axes, vector_axis))
        return group


def _stays_in_register(writer: Instruction, x: Tile) -> bool:
    """Whether an instruction in the same group as `writer` could read `x` from a register."""
    is_total = is_op(writer, "reduce", "dot")
    return isinstance(writer, Let | Load) and x == writer.result and not is_total
