"""Says where each value lives if it is stored, and adds the copies that memory calls for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from tritongrad.ir import Carry, Function, Loop, Op, Region, Value, build, extern
from tritongrad.ir.arrays import find_arrays
from tritongrad.ir.host import Layout
from tritongrad.ir.ops import CONTROL_FLOW, ELEMENTWISE, VIEWS
from tritongrad.passes.lower import layouts
from tritongrad.passes.lower.architecture import Architecture
from tritongrad.passes.lower.axes import INLINED
from tritongrad.passes.lower.host_integers import HostNumbers
from tritongrad.passes.lower.schedule import schedule
from tritongrad.passes.lower.state import Tiling


class Bufferizer:
    def __init__(
        self,
        function: Function,
        architecture: Architecture,
        known: dict[Value, Layout],
        numbers: HostNumbers,
    ) -> None:
        """It adds to the `known` layouts. The host works out the `numbers` itself."""
        self.architecture, self.layouts, self.numbers = architecture, known, numbers
        self.arrays = find_arrays(function.ops)
        checks = (op for op in function.ops if op.name == "check")
        self.host_checks = {op for op in checks if numbers.can_compute(op.operands[0])}
        self.tilings: dict[Op, Tiling | str] = {}
        self.in_memory: dict[Op, list[Value]] = {}  # the operands of ops that the host runs

    def block(
        self, region: Region, results: Sequence[Value], writes: Sequence[tuple[Value, Layout]]
    ) -> tuple[list[Op], list[Value], list[Value]]:
        """The ops to fuse, and the values among them that hold `results` and do the `writes`."""
        reads = (x for op in region.ops for x in (op.reads if op.regions else op.operands))
        uses = Counter([*region.results, *reads])
        fresh = (op.results[0] for op in region.ops if op.name in ("scatter", "dot", *ELEMENTWISE))
        disposable = {x for x in fresh if uses[x] == 1}  # their one reader may overwrite them
        for result in results:
            self.stack_into(result, region, uses)
        with build.block() as ops:
            for op in region.ops:
                with build.at(op.location):
                    self.bufferize(op, disposable)
            held = [self.stored(x, dense=True) for x in results]
            return ops, held, [self.write(value, layout) for value, layout in writes]

    def stack_into(self, result: Value, region: Region, uses: Mapping[Value, int]) -> None:
        """Have a scan write its output as it is returned: batch first, say, or last trip first."""
        x, layout = result, layouts.dense(result)
        while x in region.defined and (view := x.made_by("transpose", "flip")):
            x, layout = view.operands[0], layouts.unview(view, layout)
            if uses[x] > 1:
                return
        loop = x.op if x in region.defined and x is not result else None
        is_stack = isinstance(loop, Loop) and not loop.count and any(x is y for y, _ in loop.ys)
        if is_stack and layout.strides[-1] == 1 and not x.dtype.is_complex:  # rows stay whole
            self.layouts[x], self.layouts[result] = layout, layouts.dense(result)

    def runs_on(self, op: Op) -> str:
        if op in self.in_memory or op in self.tilings:
            return "host" if op in self.in_memory else "own"
        reads_array = op.name == "gather" and op.operands[0] in self.arrays
        return "here" if reads_array or op.name in ("scatter", "fence") else "fused"

    def is_call(self, op: Op) -> bool:
        return op.name == "extern" or (op.name == "dot" and self.architecture.is_library_dot(op))

    def copy(self, value: Value, destination: Layout | None = None) -> Value:
        with build.at(value.op.location if value.op else None):
            if value.dtype.is_complex:
                return self.copy_complex(value, destination)
            copy = build.one("copy", [value], value.type)
        copy.name = value.name
        self.layouts[copy] = destination or layouts.dense(copy)
        return copy

    def write(self, value: Value, destination: Layout) -> Value:
        if not value.made_by("partial"):
            return self.copy(value, destination)
        self.layouts[value] = destination  # nothing else reads it
        return value

    def copy_complex(self, value: Value, destination: Layout | None) -> Value:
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
        """A stepped loop's initial state. An array gets a buffer of its own, to write to."""
        is_array = self.arrays.get(carry.current) is carry
        return self.copy(carry.init) if is_array else self.stored(carry.init, dense=True)

    def number_for_host(self, op: Op) -> Value | None:
        """The last operand of a branch or a random extern, if the host need not wait to have it."""
        is_needed = op.name == "cond" or "seed" in op.attrs
        avoids_wait = is_needed and self.architecture.is_asynchronous
        return (
            op.operands[-1] if avoids_wait and self.numbers.can_compute(op.operands[-1]) else None
        )

    def bufferize(self, op: Op, disposable: Collection[Value]) -> None:
        """Say where the op's results will be if they are stored, and copy what it needs copied."""
        if op.name == "parts":  # the kernel that computes them says how many there are
            return
        if op in self.host_checks or (op.results and op.results[0] in self.numbers.sizes):
            reads = self.numbers.recipe((op.results or op.operands)[0]).needs
            self.in_memory[stand_in := Op("host", reads, [], {"op": op}, (), op.location)] = []
            build.insert(stand_in)
            return
        if op.name in INLINED:
            source = self.layouts.get(op.operands[0]) if op.name in VIEWS else None
            if source and (view := layouts.view(op, source)):
                self.layouts.setdefault(op.result, view)
            return
        for result in op.results:
            self.layouts.setdefault(result, layouts.dense(result))
        if op.name in CONTROL_FLOW:
            self.tilings[op] = schedule(op, self.architecture)
            if isinstance(op, Loop) and op.count and isinstance(self.tilings[op], str):
                del self.layouts[op.count]  # the host counts the trips itself
        if op.name == "scatter":  # it writes to its table, or else to a copy
            table = op.operands[0]
            table = table if table in disposable or op.result in self.arrays else self.copy(table)
            op = Op(op.name, [table, *op.operands[1:]], op.results, op.attrs, (), op.location)
        elif self.is_call(op) or isinstance(self.tilings.get(op), str):
            carries = op.carries if isinstance(op, Loop) else ()
            operands = [self.start(carry) for carry in carries]
            tensors, sizes = op.operands[len(carries) :], op.sizes
            if number := self.number_for_host(op):
                tensors, sizes = tensors[:-1], [*sizes, *self.numbers.recipe(number).needs]
            operands += map(self.stored, tensors)
            # Fusion sees what the host needs through a stand-in that reads just that.
            captures = [x for region in op.regions for x in region.captures]
            stand_in = Op("host", [*operands, *captures, *sizes], [], {"op": op}, (), op.location)
            self.in_memory[stand_in], op = operands, stand_in
        build.insert(op)
