"""Builds the host program: a kernel for each group of ops, and what the host does between them.

    y = sin(x)                      allocate y;  launch map_0(x, y)
    z = dot(y, w)        becomes    z = matmul(y, w)
    h = scan ... z ...              allocate h;  launch scan_1(z, h)

Each loop and branch comes with its plan. If the plan's kernel turns out not to fit the machine, the
loop takes its next plan, here if that only has other tiles, and else in the caller's next attempt.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from tritongrad.ir import (
    Dim,
    Function,
    Loop,
    Op,
    Region,
    Size,
    Value,
    check_errors,
    dims,
    extern,
    host,
)
from tritongrad.ir.host import ArgumentKind, Layout
from tritongrad.ir.kernel import Kernel
from tritongrad.ir.nodes import sizes_of
from tritongrad.ir.types import INDEX
from tritongrad.passes.lower.analysis import layouts
from tritongrad.passes.lower.analysis.host_integers import HostNumbers, Recipe, blocks_in, sizes_in
from tritongrad.passes.lower.fuse.fusion import Group, Placement, delay, fuse
from tritongrad.passes.lower.fuse.grids import fuse_splitting
from tritongrad.passes.lower.host.bufferize import Bufferizer
from tritongrad.passes.lower.kernels.context import KernelContext
from tritongrad.passes.lower.kernels.fused_kernel import fused_kernel
from tritongrad.passes.lower.machine.model import Machine, count_programs
from tritongrad.passes.lower.scheduling.plan_to_kernel import build_first_fit
from tritongrad.passes.lower.scheduling.search import Choice, choice_of
from tritongrad.passes.lower.scheduling.straight_line import TileFallbacks


class HostBuilder:
    """One attempt at the host program of a function that `PlanSearch.apply` has made.

    It takes some of the function's ops apart, so the function must be a copy for this attempt.
    """

    def __init__(
        self,
        function: Function,
        kinds: Sequence[ArgumentKind],
        machine: Machine,
        fallbacks: TileFallbacks,
        may_not_end: bool,
    ) -> None:
        self.function, self.machine, self.may_not_end = function, machine, may_not_end
        self.fallbacks = fallbacks
        pairs = list(zip(function.params, kinds, strict=True))
        self.integers = {x for x, kind in pairs if kind == "int"}
        self.layouts = {
            x: layouts.dense(x) if kind == "dense" else Layout(x, x.shape, kind)
            for x, kind in pairs
            if kind != "int"
        }
        self.host_numbers = HostNumbers(function, self.integers)
        self.buffers = Bufferizer(function, machine, self.layouts, self.host_numbers)
        self.statements: list[host.Statement] = []
        self.choices: list[Choice] = []  # in program order
        self.owners: dict[str, Choice] = {}  # of the loop kernels, by name
        self.limits: dict[Value, int] = {}
        # Whether some loop's new plan needs other rewrites. The rest of the attempt then only finds
        # the other such loops, so that the number of attempts does not grow with their number.
        self.is_abandoned = False
        self.parts: dict[Value, Sequence[tuple[Dim, int]]] = {}
        self.constants: dict[Value, host.Define] = {}
        self.kernel_numbers = itertools.count()

    def build(self) -> host.Program | None:
        """None if the function must be rewritten for new plans, and built again."""
        function = self.function
        params = [self.layouts.get(param, param) for param in function.params]
        sizes = set(sizes_of(function.results))
        passed_on = {x: self.layouts.get(x, x) for x in function.params}
        tensors = [x for x in function.results if x not in sizes and x not in passed_on]
        found = dict(zip(tensors, self.block(function, tensors), strict=True)) | passed_on
        self.need_sizes(*map(Size.of, sizes))
        results = [x if x in sizes else found[x] for x in function.results]
        if self.is_abandoned:
            return None
        body = [*self.constants.values(), *self.statements]
        schedules = [choice.scheduled for choice in self.choices if not choice.plan.is_a_part]
        limits = {function.params.index(size): most for size, most in self.limits.items()}
        rejected = [*(x for c in self.choices for x in c.rejected), *self.fallbacks.rejected]
        return host.Program(function.name, params, body, results, schedules, limits, rejected)

    def need_sizes(self, *sizes: Dim) -> None:
        """Emit whatever the host needs in order to have these sizes as Python ints."""
        for value in dims.symbols(*sizes):
            if value in self.integers:
                continue
            if value in self.parts:
                count = blocks_in(self.parts[value])
                self.compute(Recipe(sizes_in(count), [host.Define(value, count)]))
            elif value in self.host_numbers.sizes:
                self.compute(self.host_numbers.recipe(value))
            else:
                self.statements.append(host.Read(value, self.memory_of(value)))
            self.integers.add(value)

    def compute(self, recipe: Recipe) -> None:
        """Emit the host's arithmetic for a number. Constants are defined once, at the top."""
        self.need_sizes(*map(Size.of, recipe.needs))
        for definition in recipe.steps:
            if isinstance(definition.expression, int):
                self.constants[definition.value] = definition
            else:
                self.statements.append(definition)

    def memory_of(self, value: Value) -> Layout:
        """The layout of `value`, once the host has the sizes in it."""
        layout = self.layouts[value]
        self.need_sizes(*layout.shape, *layout.strides, layout.offset)
        return layout

    def allocate(self, buffer: Value) -> None:
        self.need_sizes(*buffer.shape)
        self.statements.append(host.Allocate(buffer))

    def block(
        self, region: Region, results: Sequence[Value], writes: Sequence[tuple[Value, Layout]] = ()
    ) -> list[Layout]:
        """Emit a region. It leaves `results` in dense memory, whose layouts are returned, and
        writes each value of `writes` to the layout beside it."""
        ops, held, copies = self.buffers.block(region, results, writes)
        for group in self.groups(region, ops, [*held, *copies]):
            self.emit(group)
        return [self.memory_of(x) for x in held]

    def groups(self, region: Region, ops: Sequence[Op], results: Sequence[Value]) -> list[Group]:
        def can_wait(op: Op) -> bool:
            return self.buffers.placement(op) is Placement.FUSIBLE

        # Next to a loop one more launch does not matter, and kernels should not depend on the
        # loop's length, as they would if they were merged for being small.
        has_loop = any(isinstance(op, Loop) for op in region.ops)
        tuning = self.machine.tuning
        launch_elements = 0 if has_loop else tuning.launch_elements
        if region is not self.function:  # in a host loop, keep matmuls from dividing a kernel
            calls = {
                op for op in ops if op in self.buffers.in_memory and op.attrs["op"].name == "dot"
            }
            ops = delay(ops, calls, can_wait)
        return fuse_splitting(
            ops,
            lambda trial: fuse(trial, results, self.buffers.placement, tuning, launch_elements),
            can_wait,
            self.layouts,
            self.machine,
        )

    def emit(self, group: Group) -> None:
        op = group.ops[0]
        if group.shape is not None:
            self.launch_group(group)
        elif op in self.buffers.loop_kernels:
            self.launch_loop(op, group)
        else:
            self.on_host(op.attrs["op"], self.buffers.in_memory[op])

    def on_host(self, op: Op, operands: Sequence[Value]) -> None:
        """Emit an op that the host runs: arithmetic, a check, a call, a loop or a branch."""
        in_memory = list(map(self.memory_of, operands))
        if op.results and op.results[0] in self.host_numbers.sizes:
            self.need_sizes(Size.of(op.result))
            return
        if op.name == "check":
            self.compute(self.host_numbers.recipe(op.operands[0]))
            self.statements.append(host.Check(op.operands[0], check_errors.report(op), op.location))
            return
        if number := self.buffers.number_for_host(op):
            self.compute(self.host_numbers.recipe(number))
        elif extern.is_random(op):
            number = Value(INDEX, "key")
            self.statements.append(host.Read(number, in_memory.pop(), "a random seed"))
        if not op.regions:
            self.statements.append(host.Call(op, in_memory, number))
            return
        self.choices.append(choice_of(op))
        if isinstance(op, Loop):
            self.host_loop(op, in_memory)
        else:
            bodies = [self.nested(branch, op.results, branch.results) for branch in op.regions]
            self.statements.append(host.If(number or in_memory[0], bodies, op.location))

    def kernel_name(self, hint: str) -> str:
        """An identifier in Python and in C, whatever the user's function is called."""
        name = f"{self.function.name}_{hint}_{next(self.kernel_numbers)}"
        return re.sub(r"^[^A-Za-z]+|[^A-Za-z0-9_]", "", name)

    def kernel_context(self, machine: Machine) -> KernelContext:
        return KernelContext(
            machine, self.layouts, self.integers, self.parts, may_not_end=self.may_not_end
        )

    def prepare_launch(self, kernel: Kernel) -> None:
        """Emit what a launch needs besides its results: the sizes of its grid, and scratch."""
        self.need_sizes(*(extent for extent, _ in kernel.grid))
        for buffer in kernel.scratch:
            self.allocate(buffer)

    def launch_group(self, group: Group) -> None:
        for value in group.stores:
            self.layouts.setdefault(value, layouts.dense(value))  # a stage of a split reduction
        if self.is_abandoned:
            self.skip(group)
            return
        group.recount_peak()
        kinds = {"reduce" if op.name == "partial" else op.name for op in group.ops}
        hint = next((name for name in ("scatter", "dot", "reduce") if name in kinds), "map")
        name = self.kernel_name(hint)
        machine = self.fallbacks.machine_for(name, group.ops[0].location)
        kernel = fused_kernel(name, group, self.kernel_context(machine))
        self.parts.update(kernel.parts)
        for value in group.stores:
            if scatter := value.made_by("scatter"):
                self.statements.append(host.Bind([value], [self.memory_of(scatter.operands[0])]))
            elif self.layouts[value].buffer is value:
                self.allocate(value)
        if kernel.buffers or group.checks:
            self.prepare_launch(kernel)
            self.statements.append(host.Launch(kernel))

    def launch_loop(self, op: Op, group: Group) -> None:
        count = op.count if isinstance(op, Loop) and op.ys else None
        stacks = [y.whole for y in op.ys] if isinstance(op, Loop) else []
        stored = [x for x in op.results if x in group.stores or x is count or x in stacks]
        capacity = count and Value(INDEX, "capacity")
        if capacity:
            self.integers.add(capacity)
        name, context = self.kernel_name(op.name), self.kernel_context(self.machine)
        if not (built := build_first_fit(name, op, context, stored, group.ops[1:], capacity)):
            self.is_abandoned = True
            self.skip(group)
            return
        kernel = built.kernel
        self.limits |= built.limits
        self.parts.update(kernel.parts)
        for parts, blocks in kernel.parts.items():  # for the grid of the kernel that sums them
            parts.example = count_programs(blocks)
        self.owners[name] = choice_of(op)
        self.choices.append(choice_of(op))
        for value in stored:
            if count and value in stacks:
                self.need_sizes(*value.shape[1:])
            elif value not in self.buffers.overwriting:
                self.allocate(self.layouts[value].buffer)
        self.prepare_launch(kernel)
        if count and capacity:
            self.statements.append(host.TapedLaunch(kernel, count, capacity, stacks, op.location))
            self.integers.add(count)
        else:
            self.statements.append(host.Launch(kernel))

    def skip(self, group: Group) -> None:
        """Go on without the kernel of `group`, as if it had given the sizes of its results."""
        results = [x for op in group.ops for x in op.results]
        self.parts.update({x: [] for x in sizes_of(results) if x.made_by("parts")})
        self.integers.update(op.count for op in group.ops if isinstance(op, Loop) and op.count)

    def nested(
        self,
        region: Region,
        targets: Sequence[Value],
        results: Sequence[Value],
        writes: Sequence[tuple[Value, Layout]] = (),
    ) -> list[host.Statement]:
        """The statements of a body or branch, which end by binding `targets` to `results`."""
        outer, integers = self.statements, set(self.integers)
        inner: list[host.Statement] = []
        self.statements = inner
        sources = self.block(region, results, writes)
        self.statements, self.integers = outer, integers
        return [*inner, host.Bind(targets, sources)]

    def host_loop(self, loop: Loop, operands: Sequence[Layout]) -> None:
        currents = [carry.current for carry in loop.carries]
        iteration = Size.of(loop.index)
        self.integers.add(loop.index)
        self.layouts.update({current: layouts.dense(current) for current in currents})
        for x, whole in zip(loop.xs, operands[len(currents) :], strict=True):
            self.layouts[x.item] = layouts.row(whole, iteration)
        self.statements.append(host.Bind(currents, operands[: len(currents)]))
        stacks = [y.whole for y in loop.ys]
        sizes = [*dims.symbols(*(dim for stack in stacks for dim in stack.shape[1:]))]
        parts = {x for x in sizes if x.made_by("parts")}  # known once the body has its kernels
        self.need_sizes(
            *(Size.of(x) for x in sizes if x not in parts), 0 if loop.count else loop.trips
        )
        self.integers |= parts
        writes = [(y.item, layouts.row(self.layouts[y.whole], iteration)) for y in loop.ys]
        body = self.nested(loop.body, currents, [carry.next for carry in loop.carries], writes)
        self.integers -= parts
        self.need_sizes(*map(Size.of, sizes))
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
