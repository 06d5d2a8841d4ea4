"""Prints a kernel as a Triton module.

Triton lines operands up by position, and the kernel IR by axis name. So an operand is transposed
and given new axes as needed:

    z(i, j) = add x(j, i), y(j)          becomes          z = tl.trans(x) + y[None, :]
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from tritongrad.codegen.triton import formulas, ops
from tritongrad.codegen.triton.ops import HELPERS, type_name
from tritongrad.codegen.writer import PythonWriter
from tritongrad.compat.triton import triton_faults
from tritongrad.ir import kernel
from tritongrad.ir.kernel import Address, Axis, Kernel, Let, Statement, Tile, Variable, joint_axes
from tritongrad.ir.nodes import Scalar

_IMPORTS = "import triton\nimport triton.language as tl\n"


def print_kernel(source: Kernel) -> str:
    body = _Printer(source).text
    code = "\n".join(line for line in body.splitlines() if not line.lstrip().startswith("#"))
    imports, helpers = _IMPORTS, ops.helpers_for(code)
    if any("libdevice." in text for text in (code, *helpers)):
        imports += "from triton.language.extra import libdevice\n"
    return "\n\n".join([imports, *helpers, body])


def _shape(axes: Sequence[Axis]) -> list[int]:
    return [axis.block for axis in axes]


def _transposed_carries(loop: kernel.Repeat) -> list[Tile]:
    """The loop's square carries, if it transposes a square tile that is computed from one of them.

    Those need `triton_faults.transposed_start`. A load or a dot fixes the layout of its result, so
    a tile that comes from one of these does not count.
    """
    carries = [x.current for x in loop.state]
    square = [x for x in carries if len({*_shape(x.axes)}) < len(x.axes)]
    shapes, derived = [sorted(_shape(x.axes)) for x in square], {x.variable for x in square}
    for s in kernel.walk(loop.body) if square else ():
        if isinstance(s, kernel.Branch):
            derived.update(x.variable for x in s.results)
        elif isinstance(s, kernel.Repeat):
            derived.update(tile.variable for x in s.state for tile in (x.current, x.final))
        elif isinstance(s, Let) and s.op != "dot":
            for x in (x for x in s.operands if x.variable in derived):
                derived.add(s.result.variable)
                order = tuple(axis for axis in s.result.axes if axis in x.axes)
                if sorted(_shape(order)) in shapes and order != x.axes:
                    return square
    return []


class _Printer(PythonWriter):
    def __init__(self, source: Kernel) -> None:
        # Triton's interpreter rewrites assignments to call `interpreter_semantic`.
        super().__init__(
            ["tl", "triton", "libdevice", "interpreter_semantic", source.name, *HELPERS]
        )
        self.constants: dict[Variable, Scalar] = {}
        self.pointers = {x: self.identifier(x, f"{x.label}_ptr") for x in source.buffers}
        self.cooperation = source.cooperation
        # The suffixes keep parameters apart from a launch's keywords, such as `grid`.
        scalars = [self.identifier((x, "arg"), f"{self.name(x)}_arg") for x in source.scalars]
        self.line(f"@triton.jit(do_not_specialize={scalars})" if scalars else "@triton.jit")
        with self.indented(f"def {source.name}({', '.join([*self.pointers.values(), *scalars])}):"):
            for variable, parameter in zip(source.scalars, scalars, strict=True):
                self.line(f"{self.name(variable)} = tl.cast({parameter}, tl.int64)")
            self.block(source.body)

    def name(self, variable: Variable, hint: str = "v") -> str:
        return self.identifier(variable, variable.name or hint)

    def aligned(self, tile: Tile, axes: Sequence[Axis]) -> str:
        """`tile`, ready to broadcast to `axes`."""
        if tile.variable in self.constants:
            return ops.full(self.constants[tile.variable], tile.dtype, [])
        text = self.name(tile.variable)
        order = [tile.axes.index(axis) for axis in axes if axis in tile.axes]
        if order != sorted(order):
            text = f"tl.trans({text})" if len(order) == 2 else f"tl.permute({text}, {tuple(order)})"
        if 0 < len(order) < len(axes):
            text += f"[{', '.join(':' if axis in tile.axes else 'None' for axis in axes)}]"
        return text

    def exact(self, tile: Tile, axes: Sequence[Axis]) -> str:
        """`tile` with every one of `axes`."""
        if tile.variable in self.constants:
            return ops.full(self.constants[tile.variable], tile.dtype, _shape(axes))
        text = self.aligned(tile, axes)
        return text if len(tile.axes) == len(axes) else f"tl.broadcast_to({text}, {_shape(axes)})"

    def as_is(self, tile: Tile) -> str:
        return self.exact(tile, tile.axes)

    def block(self, body: Sequence[Statement]) -> None:
        for s in body:
            if not isinstance(s, Let):
                self.source_comment(s.location)
                self.statement(s)
            elif expression := RULES[s.op](self, s):
                self.source_comment(s.location)
                name = self.name(s.result.variable, s.attrs.get("kind", s.op))
                self.line(f"{name} = {expression}")

    def statement(self, s: Statement) -> None:
        match s:
            case kernel.Load():
                other = f", other={'0.0' if s.result.dtype.is_floating_point else '0'}"
                pointer, mask = self.access(s.address, s.result.axes)
                if s.result.dtype != s.address.buffer.dtype:
                    pointer = f"({pointer}).to(tl.pointer_type({type_name(s.result.dtype)}))"
                name, rest = self.name(s.result.variable, "loaded"), mask and mask + other
                if self.cooperation and s.address.buffer in self.cooperation.exchanged:
                    rest += ', cache_modifier=".cg"'  # not from this multiprocessor's own cache
                self.line(f"{name} = tl.load({pointer}{rest})")
            case kernel.Store():
                axes = s.axes
                pointer, mask = self.access(s.address, axes)
                if s.is_atomic_add:
                    value = self.exact(s.value, axes)
                    self.line(f'tl.atomic_add({pointer}, {value}{mask}, sem="relaxed")')
                else:
                    self.line(f"tl.store({pointer}, {self.aligned(s.value, axes)}{mask})")
            case kernel.Assert():
                self.line(f"tl.device_assert({self.as_is(s.condition)}, {s.message!r})")
            case kernel.GridBarrier():
                assert self.cooperation
                counter = self.pointers[self.cooperation.counter]
                self.line(f"grid_barrier({counter}, {self.as_is(s.number)})")
            case kernel.Barrier():
                self.line("tl.debug_barrier()")
            case kernel.Repeat():
                self.repeat(s)
            case kernel.Branch():
                headers = f"if {self.aligned(s.condition, ())}:", "else:"
                for header, body, values in zip(headers, s.bodies, s.yields, strict=True):
                    with self.indented(header):
                        self.block(body)
                        self.assign(s.results, values)

    def access(self, address: Address, axes: Sequence[Axis]) -> tuple[str, str]:
        """The pointers of a load or a store, and its mask argument after a comma, if any."""
        pointer = self.pointers[address.buffer]
        if address.offset:
            sign = "+" if address.offset > 0 else "-"
            pointer += f" {sign} {triton_faults.wide_integer(abs(address.offset))}"
        for tile, stride in sorted(address.terms, key=lambda term: len(term[0].axes)):
            pointer += f" + {self.aligned(tile, axes)}"
            pointer += f" * {triton_faults.wide_integer(stride)}" if stride != 1 else ""
        if len(joint_axes([tile for tile, _ in address.terms])) < len(axes):
            pointer += f" + tl.zeros({_shape(axes)}, tl.int32)"
        masks = " & ".join(self.aligned(mask, axes) for mask in address.masks)
        return pointer, masks and f", mask={masks}"

    def assign(
        self, targets: Sequence[Tile], values: Sequence[Tile], wrap: Callable[[str], str] = str
    ) -> None:
        """All values are read first, since one target may be another's value."""
        pairs = [
            (self.name(x.variable), wrap(self.exact(y, x.axes)))
            for x, y in zip(targets, values, strict=True)
        ]
        sources = {value.variable for value in values}
        if any(target.variable in sources for target in targets) and len(pairs) > 1:
            self.line(" = ".join(map(", ".join, zip(*pairs, strict=True))))
        else:
            for target, value in pairs:
                self.line(f"{target} = {value}")

    def repeat(self, loop: kernel.Repeat) -> None:
        carried = triton_faults.carry_order(loop.state)
        currents = [state.current for state in carried]
        self.assign(currents, [state.init for state in carried], triton_faults.loop_start)
        transposed = _transposed_carries(loop)
        self.assign(transposed, transposed, triton_faults.transposed_start)
        if loop.index and loop.length:
            counter = self.identifier((loop.index, "counter"), "iteration")
            length = self.operand(loop.length, ())
            hints = {"num_stages": loop.stages, "loop_unroll_factor": loop.unrolled}
            given = "".join(f", {name}={n}" for name, n in hints.items() if n > 1)
            header = f"for {counter} in {'tl.range' if given else 'range'}({length}{given}):"
        else:
            header = f"while {self.name(loop.state[0].current.variable)}:"
        with self.indented(header):
            if loop.index:
                position = f"{length} - 1 - {counter}" if loop.reverse else counter
                index, dtype = self.name(loop.index.variable), type_name(loop.index.dtype)
                self.line(f"{index} = tl.cast({position}, {dtype})")
            self.block(loop.body)
            self.assign(currents, [state.next for state in carried])
        for state in loop.state:
            self.namer.alias(state.final.variable, self.name(state.current.variable))

    def operand(self, tile: Tile, axes: Sequence[Axis]) -> str:
        """Like `aligned`, but a constant may be a bare number."""
        value = self.constants.get(tile.variable)
        bare = None if value is None else ops.literal(value, tile.dtype)
        return bare or self.aligned(tile, axes)

    # The rules of the ops

    def elementwise(self, let: Let) -> str:
        axes = let.result.axes
        typed = let.operands[1:] if let.op == "select" else let.operands
        # Triton gives a bare number the dtype of the tensor beside it.
        has_tensor = any(x.variable not in self.constants for x in typed)
        takes_numbers = has_tensor and (let.op in ops.INFIX or let.op == "select")
        operands = [
            (self.operand if takes_numbers else self.aligned)(x, axes) for x in let.operands
        ]
        is_division = let.op in ("quot", "rem") and not let.result.dtype.is_floating_point
        if is_division and let.operands[0].axes and not let.attrs.get("is_position"):
            operands[0] = triton_faults.signed_dividend(self.aligned(let.operands[0], axes))
        return ops.template(let.op, typed[0].dtype).format(*operands)

    def power(self, let: Let) -> str:
        base, exponent = let.operands
        whole = formulas.HALF_POWERS.get(self.constants.get(exponent.variable, 0))
        if whole and base.dtype == torch.float32:
            return f"half_power32({self.as_is(base)}, {whole})"
        return self.elementwise(let)

    def constant(self, let: Let) -> None:
        """A constant gets no line of its own: each use prints its value."""
        self.constants[let.result.variable] = let.attrs["value"]

    def cast(self, let: Let) -> str:
        return f"{self.as_is(let.operands[0])}.to({type_name(let.result.dtype)})"

    def reduce(self, let: Let) -> str:
        x, dtype = self.as_is(let.operands[0]), let.result.dtype
        kind, position = let.attrs["kind"], let.attrs["position"]
        if dtype.is_floating_point:
            x = triton_faults.reduced_load(x, rank=len(let.operands[0].axes))
            x = triton_faults.reduced_product(x, rank=len(let.operands[0].axes))
        if kind == "prod":
            return f"tl.reduce({x}, {position}, multiply)"
        if kind != "sum" and dtype.is_floating_point:  # `tl.max` and `tl.min` drop NaN
            return f"tl.reduce({x}, {position}, {kind}imum)"
        total = f"tl.{kind}({x}, {position})"
        return f"{total}.to({type_name(dtype)})" if dtype.itemsize < 4 else total

    def dot(self, let: Let) -> str:
        a, b = let.operands
        options = {
            torch.float32: f', input_precision="{let.attrs["precision"]}"',
            torch.float64: ", out_dtype=tl.float64",
        }
        return f"tl.dot({self.as_is(a)}, {self.as_is(b)}{options.get(a.dtype, '')})"

    def reshape(self, let: Let) -> str:
        return f"tl.reshape({self.as_is(let.operands[0])}, {_shape(let.result.axes)})"

    def take(self, let: Let) -> str:
        """Only from a flat tile: with more axes, Triton's compiler crashes on some layouts."""
        source, index = let.operands
        assert len(source.axes) == len(index.axes) == 1
        return f"tl.gather({self.as_is(source)}, {self.as_is(index)}, 0)"

    def may_go_on(self, let: Let) -> str:
        return f"may_go_on({self.pointers[let.attrs['flag']]}, {self.as_is(let.operands[0])})"


# The expression for each op of the kernel IR. Only a CPU's kernels have `copy`.
RULES: dict[str, Callable[[_Printer, Let], str | None]] = {
    **dict.fromkeys(ops.TEMPLATES, _Printer.elementwise),
    "pow": _Printer.power,
    "cast": _Printer.cast,
    "constant": _Printer.constant,
    "program_id": lambda printer, let: "tl.program_id(0)",
    "arange": lambda printer, let: f"tl.arange(0, {let.result.axes[0].block})",
    "expand": lambda printer, let: printer.exact(let.operands[0], let.result.axes),
    "reshape": _Printer.reshape,
    "take": _Printer.take,
    "reduce": _Printer.reduce,
    "dot": _Printer.dot,
    "may_go_on": _Printer.may_go_on,
}
