"""The reference interpreter: each primitive as the eager torch call that defines it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.ir import checks, dims, extern, tapes
from tritongrad.ir.arrays import find_arrays
from tritongrad.ir.errors import TritongradError
from tritongrad.ir.nodes import Carry, Function, Loop, Op, Region, Value
from tritongrad.ir.ops import ARITHMETIC, kind

# SplitMix64 (Steele, Lea and Flood, 2014), as signed integers: its increment, then the
# (shift, multiplier) of each mixing round.
HASH_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
HASH_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def _hash(key: Tensor, counter: Tensor) -> Tensor:
    state = key + (counter + 1) * HASH_INCREMENT
    for shift, multiplier in HASH_ROUNDS:
        state = (state ^ ((state >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    return state


def hash_integers(key: int, counter: int) -> int:
    """The `hash` op on Python's integers, which do not wrap by themselves."""
    state = (key + (counter + 1) * HASH_INCREMENT) % 2**64
    for shift, multiplier in HASH_ROUNDS:
        state = (state ^ (state >> shift)) * multiplier % 2**64
    return state - 2**64 * (state >= 2**63)


_RENAMED: dict[str, Callable[..., Tensor]] = {
    "max": torch.maximum,
    "min": torch.minimum,
    "rem": torch.fmod,
    "quot": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "hash": _hash,
}
_ARITHMETIC = {name: _RENAMED.get(name) or getattr(torch, name) for name in ARITHMETIC}


def interpret(
    function: Function,
    args: Sequence[Tensor | int],
    device: torch.device | None = None,
    *,
    in_place: bool = True,
) -> list[Tensor]:
    """Run `function`. It runs on its arguments' device unless told another.

    Arguments of a tensor subclass need `in_place=False`: a plain buffer cannot hold their values.
    """
    if device is None:
        device = next((x.device for x in args if isinstance(x, Tensor)), torch.device("cpu"))
    tensors = [x if isinstance(x, Tensor) else torch.tensor(x, device=device) for x in args]
    interpreter = Interpreter(device, find_arrays(function.ops)) if in_place else _Pure(device)
    return interpreter.region(function, tensors)


class Interpreter:
    def __init__(self, device: torch.device, arrays: Mapping[Value, Carry] | None = None) -> None:
        self.device, self.arrays = device, arrays or {}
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

    def op(self, op: Op, operands: list[Tensor]) -> Sequence[Tensor]:
        if isinstance(op, Loop):
            return self.loop(op, operands)
        match op.name:
            case "cond":
                return self.region(op.regions[0 if operands[0] else 1])
            case "recompute":
                return self.region(op.regions[0])
            case "custom_gradient":
                return operands[: len(op.results)]
            case "check":
                return (
                    []
                    if operands[0].is_meta or operands[0].all()
                    else checks.fail(checks.report(op))
                )
            case "extern":
                return extern.run(op, operands, self.device)
            case "linear_call" | "gradients":
                raise TritongradError(
                    f"{op.name} at {op.location} must be expanded by a pass first"
                )
        return [self.primitive(op, *operands)]

    def loop(self, loop: Loop, operands: list[Tensor]) -> list[Tensor]:
        state, xs = operands[: len(loop.carries)], operands[len(loop.carries) :]
        for i, carry in enumerate(loop.carries):
            if self.arrays.get(carry.current) is carry:
                state[i] = state[i].clone(memory_format=torch.contiguous_format)
        length = None if loop.count else self.size(loop.trips)
        stacks: Sequence[Tensor] = [
            torch.empty(length or 0, *self.shape(y.item), dtype=y.item.dtype, device=self.device)
            for y in loop.ys
        ]
        trips = 0
        while state[0] if length is None else trips < length:
            index = length - 1 - trips if length and loop.reverse else trips
            stacks = tapes.grow(stacks, trips, loop.location)
            position = torch.tensor(index, device=self.device)
            results = self.region(loop.body, [position, *state, *(x[index] for x in xs)])
            state, trips = results[: len(state)], trips + 1
            items = zip(stacks, results[len(state) :], strict=True)
            stacks = [self.with_row(stack, index, item) for stack, item in items]
        count = [torch.tensor(trips, device=self.device)] if loop.count else []
        return [*count, *state, *(stack[:trips] for stack in stacks)]

    def with_row(self, stack: Tensor, index: int, item: Tensor) -> Tensor:
        stack[index] = item
        return stack

    def with_rows(self, op: Op, table: Tensor, indices: Sequence[Tensor], rows: Tensor) -> Tensor:
        if op.result not in self.arrays:
            table = table.clone(memory_format=torch.contiguous_format)
        return table.index_put_(tuple(indices), rows, op.attrs["mode"] == "add")

    def full(self, like: Value, number: Any) -> Tensor:
        scalar = torch.tensor(number, dtype=like.dtype, device=self.device)
        return scalar.expand(self.shape(like))

    def primitive(self, op: Op, *xs: Tensor) -> Tensor:
        if op.name in _ARITHMETIC:
            return _ARITHMETIC[op.name](*xs)
        attrs, shape = op.attrs, self.shape(op.result)
        match op.name:
            case "constant":
                return self.full(op.result, attrs["value"])
            case "size":
                return self.full(op.result, self.size(attrs["dim"]))
            case "iota":
                return torch.arange(shape[0], device=self.device)
            case "select":
                return torch.where(xs[0], xs[1], xs[2])
            case "cast":
                return xs[0].to(op.result.dtype)
            case "stop_gradient" | "copy" | "fence":
                return xs[0]
            case "check_index":
                is_outside = (xs[0] < 0) | (xs[0] >= self.size(attrs["size"]))
                if not is_outside.is_meta and is_outside.any():
                    checks.fail(checks.report(op))
                return xs[0]
            case "broadcast":
                sparse = [size if axis in attrs["axes"] else 1 for axis, size in enumerate(shape)]
                return xs[0].reshape(sparse).expand(shape)
            case "transpose":
                return xs[0].permute(attrs["order"])
            case "reshape":
                return xs[0].reshape(shape)
            case "slice":
                axis = attrs["axis"]
                tail = xs[0].movedim(axis, 0)[self.size(attrs["start"]) :: attrs["step"]]
                return tail[: shape[axis]].movedim(0, axis)
            case "flip":
                return xs[0].flip(attrs["axis"])
            case "concat":
                return torch.cat(xs, attrs["axis"])
            case "reduce":
                return _reduce(attrs["kind"], xs[0], attrs["axes"])
            case "parts":
                return self.full(op.result, 1)
            case "partial":
                return _reduce(attrs["kind"], xs[0], attrs["axes"])[None]
            case "dot" if kind(op.result.dtype) == "f":
                return xs[0] @ xs[1]
            case "dot":  # GPUs have no integer matmul
                return _reduce("sum", xs[0][..., None] * xs[1][..., None, :, :], (xs[0].ndim - 1,))
            case "gather":
                return xs[0][tuple(index[None] for index in xs[1:])][0]
            case "scatter":
                return self.with_rows(op, xs[0], [index[None] for index in xs[2:]], xs[1][None])
        raise AssertionError(f"no rule for {op.name}")


class _Pure(Interpreter):
    """Writes to no tensor."""

    def with_row(self, stack: Tensor, index: int, item: Tensor) -> Tensor:
        return stack.select_scatter(item, 0, index)

    def with_rows(self, op: Op, table: Tensor, indices: Sequence[Tensor], rows: Tensor) -> Tensor:
        return table.index_put(tuple(indices), rows, op.attrs["mode"] == "add")


def _reduce(kind: str, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if kind == "sum":
        return x.sum(axes, dtype=x.dtype)
    if kind == "prod":
        for axis in reversed(axes):
            x = x.prod(axis, dtype=x.dtype)
        return x
    return x.amax(axes) if kind == "max" else x.amin(axes)
