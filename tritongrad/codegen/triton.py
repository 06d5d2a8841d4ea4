"""Prints a kernel as a Triton module."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import torch

from tritongrad import triton_faults
from tritongrad.codegen import triton_ops
from tritongrad.codegen.triton_ops import HELPERS, type_name
from tritongrad.codegen.writer import Writer
from tritongrad.ir import kernel
from tritongrad.ir.kernel import Address, Axis, Kernel, Statement, Tile, Variable, joint_axes
from tritongrad.ir.nodes import Scalar

_IMPORTS = "import triton\nimport triton.language as tl\n"


def print_kernel(source: Kernel) -> str:
    body = "\n".join(_Printer(source).lines) + "\n"
    code = "\n".join(line for line in body.splitlines() if not line.lstrip().startswith("#"))
    imports = _IMPORTS + "from triton.language.extra import libdevice\n" * ("libdevice." in code)
    helpers = [
        f"@triton.jit\n{text}" for name, text in HELPERS.items() if re.search(rf"\b{name}\b", code)
    ]
    return "\n\n".join([imports, *helpers, body])


def _shape(axes: Sequence[Axis]) -> list[int]:
    return [axis.block for axis in axes]


def _transposed_carries(loop: kernel.Repeat) -> list[Tile]:
    """Its square carries, if it transposes a tile of such a shape that no load or dot anchors."""
    carries = [x.current for x in loop.state]
    square = [x for x in carries if len({*_shape(x.axes)}) < len(x.axes)]
    shapes, made = [sorted(_shape(x.axes)) for x in square], {x.variable for x in square}
    for s in kernel.walk(loop.body) if square else ():
        if isinstance(s, kernel.Branch):
            made.update(x.variable for x in s.results)
        elif isinstance(s, kernel.Repeat):
            made.update(tile.variable for x in s.state for tile in (x.current, x.final))
        elif isinstance(s, kernel.Let) and s.op != "dot":
            for x in (x for x in s.operands if x.variable in made):
                made.add(s.result.variable)
                order = tuple(axis for axis in s.result.axes if axis in x.axes)
                if sorted(_shape(order)) in shapes and order != x.axes:
                    return square
    return []


class _Printer(Writer):
    def __init__(self, source: Kernel) -> None:
        # Triton's interpreter rewrites assignments to call `interpreter_semantic`.
        super().__init__(
            ["tl", "triton", "libdevice", "interpreter_semantic", source.name, *HELPERS]
        )
        self.constants: dict[Variable, Scalar] = {}
        self.pointers = {x: self.identifier(x, f"{x.label}_ptr") for x in source.buffers}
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
            return triton_ops.full(self.constants[tile.variable], tile.dtype, [])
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
            return triton_ops.full(self.constants[tile.variable], tile.dtype, _shape(axes))
        text = self.aligned(tile, axes)
        return text if len(tile.axes) == len(axes) else f"tl.broadcast_to({text}, {_shape(axes)})"

    def block(self, body: Sequence[Statement]) -> None:
        for statement in body:
            if isinstance(statement, kernel.Let) and statement.op == "constant":
                self.constants[statement.result.variable] = statement.attrs["value"]
            else:
                self.cite(statement.location)
                self.statement(statement)

    def statement(self, s: Statement) -> None:
        match s:
            case kernel.Let():
                expression = self.expression(s)
                self.line(
                    f"{self.name(s.result.variable, s.attrs.get('kind', s.op))} = {expression}"
                )
            case kernel.Load():
                other = f", other={'0.0' if s.result.dtype.is_floating_point else '0'}"
                pointer, mask = self.access(s.address, s.result.axes)
                name = self.name(s.result.variable, "loaded")
                self.line(f"{name} = tl.load({pointer}{mask and mask + other})")
            case kernel.Store():
                axes = tuple(dict.fromkeys([*s.address.axes, *s.value.axes]))
                pointer, mask = self.access(s.address, axes)
                if s.adds:
                    value = self.exact(s.value, axes)
                    self.line(f'tl.atomic_add({pointer}, {value}{mask}, sem="relaxed")')
                else:
                    self.line(f"tl.store({pointer}, {self.aligned(s.value, axes)}{mask})")
            case kernel.Assert():
                self.line(
                    f"tl.device_assert({self.exact(s.condition, s.condition.axes)}, {s.message!r})"
                )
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
        """All at once: one target may be another's value."""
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
            trip, length = (
                self.identifier((loop.index, "trip"), "trip"),
                self.operand(loop.length, ()),
            )
            steps = f"tl.range({length}, num_stages={loop.stages})"
            header = f"for {trip} in {steps if loop.stages > 1 else f'range({length})'}:"
        else:
            header = f"while {self.name(loop.state[0].current.variable)}:"
        with self.indented(header):
            if loop.index:
                position = f"{length} - 1 - {trip}" if loop.reverse else trip
                index, dtype = self.name(loop.index.variable), type_name(loop.index.dtype)
                self.line(f"{index} = tl.cast({position}, {dtype})")
            self.block(loop.body)
            self.assign(currents, [state.next for state in carried])
        for state in loop.state:
            self.namer.alias(state.final.variable, self.name(state.current.variable))

    def operand(self, tile: Tile, axes: Sequence[Axis]) -> str:
        """Like `aligned`, but a constant may be a bare number."""
        value = self.constants.get(tile.variable)
        return (value is not None and triton_ops.literal(value, tile.dtype)) or self.aligned(
            tile, axes
        )

    def expression(self, let: kernel.Let) -> str:
        axes, attrs, dtype = let.result.axes, let.attrs, let.result.dtype
        as_is = [self.exact(x, x.axes) for x in let.operands]
        match let.op:
            case "program_id":
                return "tl.program_id(0)"
            case "arange":
                return f"tl.arange(0, {axes[0].block})"
            case "expand":
                return self.exact(let.operands[0], axes)
            case "cast":
                return f"{as_is[0]}.to({type_name(dtype)})"
            case "reduce":
                x = as_is[0]
                if dtype.is_floating_point:
                    x = triton_faults.reduced_load(x, rank=len(axes) + 1)
                    x = triton_faults.reduced_product(x, rank=len(axes) + 1)
                return _reduction(attrs["kind"], x, attrs["position"], dtype)
            case "may_go_on":
                return f"may_go_on({self.pointers[attrs['flag']]}, {as_is[0]})"
            case "dot":
                option = {
                    torch.float32: f', input_precision="{attrs["precision"]}"',
                    torch.float64: ", out_dtype=tl.float64",
                }
                return f"tl.dot({as_is[0]}, {as_is[1]}{option.get(let.operands[0].dtype, '')})"
        typed = let.operands[let.op == "select" :]
        takes_numbers = let.op in triton_ops.INFIX or let.op == "select"
        spell = (
            self.operand
            if takes_numbers and any(x.variable not in self.constants for x in typed)
            else self.aligned
        )
        operands = [spell(x, axes) for x in let.operands]
        is_division = let.op in ("quot", "rem") and not dtype.is_floating_point
        if is_division and let.operands[0].axes and not attrs.get("is_position"):
            operands[0] = triton_faults.signed_dividend(self.aligned(let.operands[0], axes))
        return triton_ops.template(let.op, typed[0].dtype).format(*operands)


def _reduction(kind: str, x: str, position: int, dtype: torch.dtype) -> str:
    if kind == "prod":
        return f"tl.reduce({x}, {position}, multiply)"
    function = f"a{kind}" if kind != "sum" and dtype.is_floating_point else f"tl.{kind}"
    return f"{function}({x}, {position})" + (
        f".to({type_name(dtype)})" if dtype.itemsize < 4 else ""
    )
