"""Turns a function into a host program: a kernel for each group of ops, and what the host does
between them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Literal, TypeAlias

from tritongrad.ir import Dim, Function, Loop, Op, Region, Size, Value, checks, dims, host
from tritongrad.ir.host import Layout
from tritongrad.ir.kernel import Kernel
from tritongrad.ir.nodes import sizes_of
from tritongrad.ir.types import INDEX
from tritongrad.passes.lower import layouts
from tritongrad.passes.lower.architecture import Architecture
from tritongrad.passes.lower.bufferize import Bufferizer
from tritongrad.passes.lower.elements import Surroundings
from tritongrad.passes.lower.fused_kernel import fused_kernel
from tritongrad.passes.lower.fusion import Step, fuse, put_off
from tritongrad.passes.lower.grids import fuse_splitting
from tritongrad.passes.lower.host_integers import HostNumbers, Recipe, blocks_in, sizes_in
from tritongrad.passes.lower.joint_reads import read_with_counts
from tritongrad.passes.lower.legalize import legalize
from tritongrad.passes.lower.loop_kernel import loop_kernel
from tritongrad.passes.lower.restructure import restructure_loops
from tritongrad.passes.lower.reuse import reuse_buffers
from tritongrad.passes.lower.state import Tiling

# An argument is a Python int, a contiguous tensor, or a tensor with these strides.
ArgumentKind: TypeAlias = Literal["int", "dense"] | tuple[int, ...]


def plan(
    function: Function,
    kinds: Sequence[ArgumentKind],
    architecture: Architecture,
    after: Callable[[str, Function], Function],
    may_not_end: bool = True,
    read: Collection[int] = (),
) -> host.Program:
    """`after` is shown each pass's output. Ctrl-C reaches `while` loops that `may_not_end`.

    The results at `read` are integers that the caller will read, and may come as Python's.
    """
    function = after(f"{function.name}.legalize", legalize(function, architecture))
    function = after(f"{function.name}.restructure", restructure_loops(function, architecture))
    program = _Planner(function, kinds, architecture, may_not_end).program()
    if architecture.is_asynchronous:
        program = read_with_counts(program, read)
    reuse_buffers(program)
    return program


class _Planner:
    def __init__(
        self,
        function: Function,
        kinds: Sequence[ArgumentKind],
        architecture: Architecture,
        may_not_end: bool,
    ) -> None:
        self.function, self.architecture, self.may_not_end = function, architecture, may_not_end
        pairs = list(zip(function.params, kinds, strict=True))
        self.integers = {x for x, kind in pairs if kind == "int"}
        self.layouts = {
            x: layouts.dense(x) if kind == "dense" else Layout(x, x.shape, kind)
            for x, kind in pairs
            if kind != "int"
        }
        self.host_numbers = HostNumbers(function, self.integers)
        self.buffers = Bufferizer(function, architecture, self.layouts, self.host_numbers)
        self.statements: list[host.Statement] = []
        self.schedules: list[host.Scheduled] = []
        self.parts: dict[Value, Sequence[tuple[Dim, int]]] = {}
        self.constants: dict[Value, host.Define] = {}
        self.numbers = itertools.count()

    def program(self) -> host.Program:
        function = self.function
        params = [self.layouts.get(param, param) for param in function.params]
        sizes = set(sizes_of(function.results))
        passed_on = {x: self.layouts.get(x, x) for x in function.params}
        tensors = [x for x in function.results if x not in sizes and x not in passed_on]
        found = dict(zip(tensors, self.block(function, tensors), strict=True)) | passed_on
        self.need(*map(Size.of, sizes))
        results = [x if x in sizes else found[x] for x in function.results]
        body = [*self.constants.values(), *self.statements]
        tilings = (x for x in self.buffers.tilings.values() if isinstance(x, Tiling))
        limits = {function.params.index(x): n for t in tilings for x, n in t.limits.items()}
        return host.Program(function.name, params, body, results, self.schedules, limits)

    def need(self, *sizes: Dim) -> None:
        """Have the host know these sizes."""
        for value in dims.symbols(*sizes):
            if value in self.integers:
                continue
            if value in self.parts:
                count = blocks_in(self.parts[value])
                self.follow(Recipe(sizes_in(count), [host.Define(value, count)]))
            elif value in self.host_numbers.sizes:
                self.follow(self.host_numbers.recipe(value))
            else:
                self.statements.append(host.Read(value, self.known(value)))
            self.integers.add(value)

    def follow(self, recipe: Recipe) -> None:
        self.need(*map(Size.of, recipe.needs))
        for step in recipe.steps:
            if isinstance(step.expression, int):
                self.constants[step.value] = step
            else:
                self.statements.append(step)

    def known(self, value: Value) -> Layout:
        layout = self.layouts[value]
        self.need(*layout.shape, *layout.strides, layout.offset)
        return layout

    def allocate(self, buffer: Value) -> None:
        self.need(*buffer.shape)
        self.statements.append(host.Allocate(buffer))

    def block(
        self, region: Region, results: Sequence[Value], writes: Sequence[tuple[Value, Layout]] = ()
    ) -> list[Layout]:
        """Plan a region. Returns `results` in dense memory, and puts `writes` where they say."""
        ops, held, copies = self.buffers.block(region, results, writes)
        for step in self.steps(region, ops, [*held, *copies]):
            self.emit(step)
        return [self.known(x) for x in held]

    def steps(self, region: Region, ops: Sequence[Op], results: Sequence[Value]) -> list[Step]:
        def can_wait(op: Op) -> bool:
            return self.buffers.runs_on(op) == "fused"

        # Beside a loop a launch is nothing, and the kernels should not depend on its length.
        has_loop = any(isinstance(op, Loop) for op in region.ops)
        slack = 0 if has_loop else self.architecture.slack
        if region is not self.function:
            calls = {
                op for op in ops if op in self.buffers.in_memory and op.attrs["op"].name == "dot"
            }
            ops = put_off(ops, calls, can_wait)
        return fuse_splitting(
            ops,
            lambda trial: fuse(trial, results, self.buffers.runs_on, slack),
            can_wait,
            self.layouts,
            self.architecture,
        )

    def emit(self, step: Step) -> None:
        op = step.ops[0]
        if step.shape is not None:
            self.fused(step)
        elif op in self.buffers.tilings:
            self.whole_loop(op, step)
        else:
            self.on_host(op.attrs["op"], self.buffers.in_memory[op])

    def on_host(self, op: Op, operands: Sequence[Value]) -> None:
        known = list(map(self.known, operands))
        if op.results and op.results[0] in self.host_numbers.sizes:
            self.need(Size.of(op.result))
            return
        if op.name == "check":
            self.follow(self.host_numbers.recipe(op.operands[0]))
            self.statements.append(host.Check(op.operands[0], checks.report(op), op.location))
            return
        if number := self.buffers.number_for_host(op):
            self.follow(self.host_numbers.recipe(number))
        elif "seed" in op.attrs:
            number = Value(INDEX, "key")
            self.statements.append(host.Read(number, known.pop(), "a random seed"))
        if not op.regions:
            self.statements.append(host.Call(op, known, number))
            return
        self.schedules.append(
            host.Scheduled(op.name, op.location, "stepped", str(self.buffers.tilings[op]))
        )
        if isinstance(op, Loop):
            self.stepped(op, known)
        else:
            bodies = [self.nested(branch, op.results, branch.results) for branch in op.regions]
            self.statements.append(host.If(number or known[0], bodies, op.location))

    def kernel_name(self, hint: str) -> str:
        """An identifier in Python and in C, whatever the user's function is called."""
        name = f"{self.function.name}_{hint}_{next(self.numbers)}"
        return re.sub(r"^[^A-Za-z]+|[^A-Za-z0-9_]", "", name)

    def surroundings(self) -> Surroundings:
        return Surroundings(
            self.architecture, self.layouts, self.integers, self.parts, may_not_end=self.may_not_end
        )

    def prepare(self, kernel: Kernel) -> None:
        self.need(*(extent for extent, _ in kernel.grid))
        for buffer in kernel.scratch:
            self.allocate(buffer)

    def fused(self, step: Step) -> None:
        for value in step.stores:
            self.layouts.setdefault(value, layouts.dense(value))  # a stage of a split reduction
        kinds = {"reduce" if op.name == "partial" else op.name for op in step.ops}
        hint = next((name for name in ("scatter", "dot", "reduce") if name in kinds), "map")
        kernel = fused_kernel(self.kernel_name(hint), step, self.surroundings())
        for value in step.stores:
            if scatter := value.made_by("scatter"):
                self.statements.append(host.Bind([value], [self.known(scatter.operands[0])]))
            elif self.layouts[value].buffer is value:
                self.allocate(value)
        if kernel.buffers or step.checks:
            self.prepare(kernel)
            self.statements.append(host.Launch(kernel))

    def whole_loop(self, op: Op, step: Step) -> None:
        tiling = self.buffers.tilings[op]
        assert isinstance(tiling, Tiling)
        count = op.count if isinstance(op, Loop) and op.ys else None
        stacks = [y.whole for y in op.ys] if isinstance(op, Loop) else []
        stored = [x for x in op.results if x in step.stores or x is count or x in stacks]
        capacity = count and Value(INDEX, "capacity")
        if capacity:
            self.integers.add(capacity)
        name = self.kernel_name(op.name)
        kernel = loop_kernel(name, op, tiling, self.surroundings(), stored, step.ops[1:], capacity)
        for value in stored:
            if count and value in stacks:
                self.need(*value.shape[1:])
            else:
                self.allocate(self.layouts[value].buffer)
        self.prepare(kernel)
        if count and capacity:
            self.statements.append(host.TapedLaunch(kernel, count, capacity, stacks, op.location))
            self.integers.add(count)
        else:
            self.statements.append(host.Launch(kernel))
        kind, reason = (
            ("resident", "its rows are independent")
            if tiling.axes
            else ("single", "its state is coupled, and small")
        )
        self.schedules.append(host.Scheduled(op.name, op.location, kind, reason))

    def nested(
        self,
        region: Region,
        targets: Sequence[Value],
        results: Sequence[Value],
        writes: Sequence[tuple[Value, Layout]] = (),
    ) -> list[host.Statement]:
        outer, integers = self.statements, set(self.integers)
        inner: list[host.Statement] = []
        self.statements = inner
        sources = self.block(region, results, writes)
        self.statements, self.integers = outer, integers
        return [*inner, host.Bind(targets, sources)]

    def stepped(self, loop: Loop, operands: Sequence[Layout]) -> None:
        currents = [carry.current for carry in loop.carries]
        step = Size.of(loop.index)
        self.integers.add(loop.index)
        self.layouts.update({current: layouts.dense(current) for current in currents})
        for x, whole in zip(loop.xs, operands[len(currents) :], strict=True):
            self.layouts[x.item] = layouts.row(whole, step)
        self.statements.append(host.Bind(currents, operands[: len(currents)]))
        stacks = [y.whole for y in loop.ys]
        sizes = [*dims.symbols(*(dim for stack in stacks for dim in stack.shape[1:]))]
        parts = {x for x in sizes if x.made_by("parts")}  # known once the body has its kernels
        self.need(*(Size.of(x) for x in sizes if x not in parts), 0 if loop.count else loop.trips)
        self.integers |= parts
        writes = [(y.item, layouts.row(self.layouts[y.whole], step)) for y in loop.ys]
        body = self.nested(loop.body, currents, [carry.next for carry in loop.carries], writes)
        self.integers -= parts
        self.need(*map(Size.of, sizes))
        for stack in () if loop.count else stacks:
            self.allocate(self.layouts[stack].buffer)
        if loop.count:
            self.statements.append(
                host.While(currents[0], loop.index, loop.count, stacks, body, loop.location)
            )
            self.integers.add(loop.count)
        else:
            self.statements.append(
                host.For(loop.index, loop.trips, loop.reverse, body, loop.location)
            )
        finals = [carry.final for carry in loop.carries]
        self.statements.append(host.Bind(finals, [self.layouts[current] for current in currents]))
