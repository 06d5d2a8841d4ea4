"""Gives each value the layout that it will have if it is stored, and adds the copies that calls,
host loops and writes in place need.

    t = transpose(x)                    t is a view of x's buffer, with other strides
    f = flip(t)            becomes      c = copy(f)          torch has no negative strides
    y = extern(f)                       host(c)              a placeholder for the extern

Fusion then decides which of the other values are stored at all.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from tritongrad.ir import Carry, Function, Loop, Op, Region, Value, build, extern
from tritongrad.ir.analysis.in_place import find_in_place_buffers
from tritongrad.ir.host import Layout
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.passes.lower.analysis import layouts
from tritongrad.passes.lower.analysis.axes import INLINED
from tritongrad.passes.lower.analysis.host_integers import HostNumbers
from tritongrad.passes.lower.fuse.fusion import Placement
from tritongrad.passes.lower.host import joins
from tritongrad.passes.lower.machine.model import Machine
from tritongrad.passes.lower.scheduling.search import choice_of


class Bufferizer:
    def __init__(
        self, function: Function, machine: Machine, known: dict[Value, Layout], numbers: HostNumbers
    ) -> None:
        """`known` has the layouts of the parameters, and those of other values are added to it."""
        self.machine, self.layouts, self.numbers = machine, known, numbers
        self.in_place = find_in_place_buffers(function.ops)
        checks = (op for op in function.ops if op.name == "check")
        self.host_checks = {op for op in checks if numbers.can_compute(op.operands[0])}
        self.loop_kernels: set[Op] = set()  # the loops and branches that are one kernel each
        self.overwriting: set[Value] = set()  # stacks whose buffer an earlier loop has allocated
        self.in_memory: dict[Op, list[Value]] = {}  # the operands of each placeholder's op

    def block(
        self, region: Region, results: Sequence[Value], writes: Sequence[tuple[Value, Layout]]
    ) -> tuple[list[Op], list[Value], list[Value]]:
        """Returns the ops to fuse, and the values that they must store: those that hold `results`
        densely, and those that are stored at the layouts of `writes`."""
        reads = (x for op in region.ops for x in (op.reads if op.regions else op.operands))
        uses = Counter([*region.results, *reads])
        fresh = (op.result for op in region.ops if _has_own_buffer(op))
        disposable = {x for x in fresh if uses[x] == 1}  # their one reader may overwrite them
        for result in results:
            self.stack_into(result, region, uses)
        for op in (op for op in region.ops if op.name == "join" and joins.is_in_place(op, uses)):
            whole = self.layouts.setdefault(op.result, layouts.dense(op.result))
            self.layouts.update(zip(op.operands, joins.operand_layouts(op, whole), strict=True))
            self.overwriting.add(op.operands[1])
        with build.block() as ops:
            for op in region.ops:
                with build.at(op.location):
                    self.bufferize(op, disposable)
            held = [self.stored(x, dense=True) for x in results]
            return ops, held, [self.write(value, layout) for value, layout in writes]

    def stack_into(self, result: Value, region: Region, uses: Mapping[Value, int]) -> None:
        """Have a scan write its output in the order in which it is returned, such as batch first
        or reversed. That saves a copy."""
        x, layout = result, layouts.dense(result)
        while x in region.defined and (view := x.made_by("transpose", "flip")):
            x, layout = view.operands[0], layouts.unview(view, layout)
            if uses[x] > 1:
                return
        loop = x.op if x in region.defined and x is not result else None
        is_stack = isinstance(loop, Loop) and not loop.count and any(x is y for y, _ in loop.ys)
        is_stack |= bool(loop and loop.name == "join" and joins.is_in_place(loop, uses))
        if is_stack and layout.strides[-1] == 1 and not x.dtype.is_complex:  # rows stay whole
            self.layouts[x], self.layouts[result] = layout, layouts.dense(result)

    def placement(self, op: Op) -> Placement:
        if op in self.in_memory:
            return Placement.HOST
        if op in self.loop_kernels:
            return Placement.LOOP_KERNEL
        # A buffer that is updated in place must be read before its next update.
        reads_in_place = op.name == "gather" and op.operands[0] in self.in_place
        is_pinned = reads_in_place or op.name in ("scatter", "fence")
        return Placement.PINNED if is_pinned else Placement.FUSIBLE

    def is_call(self, op: Op) -> bool:
        return op.name == "extern" or (op.name == "dot" and self.machine.is_library_dot(op))

    def copy(self, value: Value, destination: Layout | None = None) -> Value:
        with build.at(value.op.location if value.op else None):
            if value.dtype.is_complex:
                return self.copy_complex(value, destination)
            copy = build.one("copy", [value], value.type)
        copy.name = value.name
        self.layouts[copy] = destination or layouts.dense(copy)
        return copy

    def write(self, value: Value, destination: Layout) -> Value:
        """A value that is stored at `destination`, and equals `value`."""
        if not value.made_by("partial"):
            return self.copy(value, destination)
        self.layouts[value] = destination  # nothing else reads it
        return value

    def copy_complex(self, value: Value, destination: Layout | None) -> Value:
        """Kernels hold no complex numbers, so torch makes this copy."""
        args = [value]
        if destination:
            args.insert(0, target := Value(value.type))
            self.layouts[target] = destination
        with build.block() as ops:
            (copy,) = extern.emit(
                "aten.copy_.default" if destination else "aten.clone.default",
                args,
                {},
                [value.type],
            )
        self.bufferize(ops[0], ())
        return copy

    def stored(self, value: Value, *, dense: bool = False) -> Value:
        """`value` or a copy of it, in memory."""
        layout = self.layouts.get(value)
        return value if layout and (not dense or layouts.is_dense(layout)) else self.copy(value)

    def start(self, carry: Carry) -> Value:
        """A host loop's initial state. A carry that is updated in place gets its own buffer."""
        is_in_place = self.in_place.get(carry.current) is carry
        return self.copy(carry.init) if is_in_place else self.stored(carry.init, dense=True)

    def number_for_host(self, op: Op) -> Value | None:
        """A branch's condition or an extern's seed, if the host can compute it, to avoid a wait."""
        is_needed = op.name == "cond" or extern.is_random(op)
        avoids_wait = is_needed and self.machine.is_asynchronous
        return (
            op.operands[-1] if avoids_wait and self.numbers.can_compute(op.operands[-1]) else None
        )

    def bufferize(self, op: Op, disposable: Collection[Value]) -> None:
        """Emit `op`, or its placeholder, after the copies it needs. Give its results layouts."""
        if op.name == "parts":  # the kernel that computes them says how many there are
            return
        if op.name == "join":
            for part in () if op.operands[1] in self.overwriting else joins.as_concat(op):
                self.bufferize(part, ())
            return
        if op in self.host_checks or (op.results and op.results[0] in self.numbers.sizes):
            reads = self.numbers.recipe((op.results or op.operands)[0]).needs
            self.in_memory[placeholder := Op("host", reads, [], {"op": op}, (), op.location)] = []
            build.insert(placeholder)
            return
        if op.name in INLINED:
            source = self.layouts.get(op.operands[0]) if has_trait(op, Trait.VIEW) else None
            if source and (view := layouts.view(op, source)):
                self.layouts.setdefault(op.result, view)
            return
        for result in op.results:
            self.layouts.setdefault(result, layouts.dense(result))
        if op.regions and choice_of(op).plan.tiles:
            self.loop_kernels.add(op)
        elif isinstance(op, Loop) and op.count:
            del self.layouts[op.count]  # the host counts the iterations itself
        if op.name == "scatter":  # it writes to its table, or else to a copy
            table = op.operands[0]
            table = table if table in disposable or op.result in self.in_place else self.copy(table)
            op = op.replace(operands=[table, *op.operands[1:]])
        elif self.is_call(op) or (op.regions and op not in self.loop_kernels):
            carries = op.carries if isinstance(op, Loop) else ()
            operands = [self.start(carry) for carry in carries]
            tensors, sizes = op.operands[len(carries) :], op.sizes
            if number := self.number_for_host(op):
                tensors, sizes = tensors[:-1], [*sizes, *self.numbers.recipe(number).needs]
            operands += map(self.stored, tensors)
            # Fusion sees a placeholder that reads exactly what the host will need.
            captures = [x for region in op.regions for x in region.captures]
            placeholder = Op(
                "host", [*operands, *captures, *sizes], [], {"op": op}, (), op.location
            )
            self.in_memory[placeholder], op = operands, placeholder
        build.insert(op)


def _has_own_buffer(op: Op) -> bool:
    """Whether the op's result, if it is stored, shares its memory with no other value."""
    return op.name in ("scatter", "dot") or has_trait(op, Trait.ELEMENTWISE)
