"""The reference interpreter. It runs each op by the `evaluate` of its definition."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tritongrad.ir import dims, extern, tapes
from tritongrad.ir.analysis.in_place import find_in_place_buffers
from tritongrad.ir.errors import TritongradError
from tritongrad.ir.nodes import Carry, Function, Loop, Op, Region, Value
from tritongrad.ir.ops import definition


def interpret(
    function: Function,
    args: Sequence[Tensor | int],
    device: torch.device | None = None,
    *,
    in_place: bool = True,
) -> list[Tensor]:
    """Run `function`, on the device of its arguments unless `device` names another.

    Arguments of a tensor subclass need `in_place=False`, as a plain buffer cannot hold their
    values. A `while` whose stacked outputs reach the tape limit raises `TapeLimitError`.
    """
    if device is None:
        device = next((x.device for x in args if isinstance(x, Tensor)), torch.device("cpu"))
    tensors = [x if isinstance(x, Tensor) else torch.tensor(x, device=device) for x in args]
    if in_place:
        return Interpreter(device, find_in_place_buffers(function.ops)).region(function, tensors)
    return _OutOfPlaceInterpreter(device).region(function, tensors)


class Interpreter:
    """Holds a tensor for each live value. It is the `Evaluator` that an op's definition gets."""

    def __init__(self, device: torch.device, buffers: Mapping[Value, Carry] | None = None) -> None:
        """`buffers` has the carries that a `scatter` may update in place."""
        self.device, self.buffers = device, buffers or {}
        self.values: dict[Value, Tensor] = {}

    def size(self, dim: dims.Dim) -> int:
        return dims.evaluate(dim, lambda value: int(self.values[value]))

    def shape(self, value: Value) -> list[int]:
        return [self.size(dim) for dim in value.shape]

    def region(self, region: Region, args: Sequence[Tensor] = ()) -> list[Tensor]:
        self.values.update(zip(region.params, args, strict=True))
        for op, dead in zip(region.ops, region.deaths, strict=True):
            results = self.op(op, [self.values[x] for x in op.operands])
            self.values.update(zip(op.results, results, strict=True))
            for value in dead:
                del self.values[value]
        results = [self.values[x] for x in region.results]
        for value in region.defined & self.values.keys():
            del self.values[value]
        return results

    def op(self, op: Op, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if (evaluate := definition(op).evaluate) is None:
            raise TritongradError(
                f"{op.name} at {op.location} cannot run until a pass has replaced it"
            )
        results = evaluate(self, op, *operands)
        return [results] if isinstance(results, Tensor) else results

    def primitive(self, op: Op, *operands: Tensor) -> Tensor:
        """Run an op that has one result."""
        (result,) = self.op(op, operands)
        return result

    def extern(self, op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
        return extern.run(op, operands, self.device)

    def loop(self, loop: Loop, operands: Sequence[Tensor]) -> list[Tensor]:
        state, xs = list(operands[: len(loop.carries)]), operands[len(loop.carries) :]
        for i, carry in enumerate(loop.carries):
            if self.buffers.get(carry.current) is carry:
                state[i] = state[i].clone(memory_format=torch.contiguous_format)
        length = None if loop.count else self.size(loop.trips)
        stacks: Sequence[Tensor] = [
            torch.empty(length or 0, *self.shape(y.item), dtype=y.item.dtype, device=self.device)
            for y in loop.ys
        ]
        done = 0
        while state[0] if length is None else done < length:
            index = length - 1 - done if length and loop.reverse else done
            stacks = tapes.grow(stacks, done, loop.location)
            position = torch.tensor(index, device=self.device)
            results = self.region(loop.body, [position, *state, *(x[index] for x in xs)])
            state, done = results[: len(state)], done + 1
            items = zip(stacks, results[len(state) :], strict=True)
            stacks = [self.with_row(stack, index, item) for stack, item in items]
        count = [torch.tensor(done, device=self.device)] if loop.count else []
        return [*count, *state, *(stack[:done] for stack in stacks)]

    def with_row(self, stack: Tensor, index: int, item: Tensor) -> Tensor:
        stack[index] = item
        return stack

    def scatter(self, op: Op, table: Tensor, indices: Sequence[Tensor], rows: Tensor) -> Tensor:
        if op.result not in self.buffers:
            table = table.clone(memory_format=torch.contiguous_format)
        return table.index_put_(tuple(indices), rows, op.attrs["mode"] == "add")


class _OutOfPlaceInterpreter(Interpreter):
    """Never writes to a tensor: each update makes a new one."""

    def with_row(self, stack: Tensor, index: int, item: Tensor) -> Tensor:
        return stack.select_scatter(item, 0, index)

    def scatter(self, op: Op, table: Tensor, indices: Sequence[Tensor], rows: Tensor) -> Tensor:
        return table.index_put(tuple(indices), rows, op.attrs["mode"] == "add")
