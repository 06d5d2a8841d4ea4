"""Checks a kernel's scoping and types here, and its masks, bounds and barriers in `hazards`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch

from tritongrad.ir.errors import VerifyError
from tritongrad.ir.kernel import hazards
from tritongrad.ir.kernel.nodes import (
    Address,
    Assert,
    Branch,
    GridBarrier,
    Kernel,
    Let,
    Load,
    Repeat,
    Statement,
    Store,
    Tile,
    Variable,
)
from tritongrad.ir.kernel.ops import INDEX_DTYPES, check_types, require
from tritongrad.ir.kernel.printer import line_of
from tritongrad.ir.nodes import Value


def verify(kernel: Kernel) -> None:
    """Raise VerifyError unless the kernel is well scoped, well typed, masked and synchronised."""
    structure = _Structure(kernel)
    try:
        structure.block(kernel.body)
    except VerifyError as error:
        raise _error(kernel, structure.current, str(error)) from None
    _reject(kernel, hazards.missing_masks(kernel))
    _reject(kernel, hazards.missing_barriers(kernel))


def verify_bounds(kernel: Kernel, lengths: Mapping[Value, int]) -> None:
    """Raise VerifyError if an access is seen to leave its buffer.

    Only the host knows how many elements each buffer spans. It passes those that are constant.
    """
    _reject(kernel, hazards.stray_accesses(kernel, lengths))


def _reject(kernel: Kernel, found: Iterable[hazards.Hazard]) -> None:
    for statement, cause in found:
        raise _error(kernel, statement, cause)


def _error(kernel: Kernel, statement: Statement, cause: str) -> VerifyError:
    where = f" at {statement.location}" if statement.location else ""
    return VerifyError(f"kernel {kernel.name}{where}: {cause}\n    {line_of(kernel, statement)}")


class _Structure:
    """Checks that each variable is defined once, before its uses, and that types agree."""

    current: Statement  # the one being checked

    def __init__(self, kernel: Kernel) -> None:
        self.buffers, self.stop_flag = set(kernel.buffers), kernel.stop_flag
        self.cooperation = kernel.cooperation
        # The variables in scope, in the order of their definitions, and the shape of each.
        self.shapes: dict[Variable, list[int]] = {variable: [] for variable in kernel.scalars}
        self.defined = set(self.shapes)

    def define(self, tile: Tile) -> None:
        require(tile.variable not in self.defined, "a variable is defined twice")
        require(len({*tile.axes}) == len(tile.axes), "a tile has the same axis twice")
        self.defined.add(tile.variable)
        self.shapes[tile.variable] = [axis.block for axis in tile.axes]

    def use(self, tile: Tile) -> None:
        shape = self.shapes.get(tile.variable)
        require(shape is not None, "a variable is used where it is not defined")
        if shape != [axis.block for axis in tile.axes]:
            raise VerifyError(f"a variable of shape {shape} is used with axes of other sizes")
        require(len({*tile.axes}) == len(tile.axes), "a tile has the same axis twice")

    def use_scalar(self, tile: Tile, dtypes: Sequence[torch.dtype], what: str) -> None:
        self.use(tile)
        if tile.axes or tile.dtype not in dtypes:
            raise VerifyError(f"{what} must be a scalar of {' or '.join(map(str, dtypes))}")

    def assign(self, target: Tile, source: Tile) -> None:
        self.use(source)
        _check_alike(target, source)

    def leave_scope(self, outer_count: int) -> None:
        while len(self.shapes) > outer_count:
            self.shapes.popitem()

    def block(self, body: Sequence[Statement]) -> None:
        for s in body:
            self.current = s
            match s:
                case Let():
                    self.let(s)
                case Load():
                    is_bytes = (s.address.buffer.dtype, s.result.dtype) == (torch.bool, torch.uint8)
                    self.address(s.address, torch.bool if is_bytes else s.result.dtype)
                    is_alike = {*s.result.axes} == {*s.address.axes}
                    require(is_alike, "the result must have the axes of the address")
                    self.define(s.result)
                case Store():
                    self.use(s.value)
                    self.address(s.address, s.value.dtype)
                case Assert():
                    self.use(s.condition)
                    require(s.condition.dtype == torch.bool, "the condition must be bool")
                case GridBarrier():
                    require(self.cooperation, "only a cooperative kernel may have a grid barrier")
                    self.use_scalar(s.number, [torch.int64], "the barrier's number")
                case Repeat():
                    self.repeat(s)
                case Branch():
                    self.branch(s)

    def let(self, let: Let) -> None:
        for x in let.operands:
            self.use(x)
        check_types(let)
        if flag := let.attrs.get("flag"):
            is_passed = flag is self.stop_flag and flag in self.buffers
            require(is_passed, "the flag must be the kernel's stop flag, and one of its parameters")
        self.define(let.result)

    def address(self, address: Address, dtype: torch.dtype) -> None:
        require(address.buffer in self.buffers, "the buffer is not a parameter of the kernel")
        if dtype != address.buffer.dtype:
            raise VerifyError(f"the buffer holds {address.buffer.dtype}, not {dtype}")
        for tile, _ in address.terms:
            self.use(tile)
            require(tile.dtype in INDEX_DTYPES, "indices must be i32 or i64")
        for mask in address.masks:
            self.use(mask)
            require(mask.dtype == torch.bool, "masks must be bool")

    def repeat(self, loop: Repeat) -> None:
        outer_count = len(self.shapes)
        require(bool(loop.index) == bool(loop.length), "a counted loop needs an index and a length")
        for state in loop.state:
            self.assign(state.current, state.init)
        if loop.index and loop.length:
            self.use_scalar(loop.length, INDEX_DTYPES, "the trip count")
            self.define(loop.index)
            self.use_scalar(loop.index, INDEX_DTYPES, "the index")
        else:
            require(loop.state, "a loop with no trip count needs a condition")
            self.use_scalar(loop.state[0].init, [torch.bool], "the condition")
        for state in loop.state:
            self.define(state.current)
        self.block(loop.body)
        self.current = loop
        for state in loop.state:
            self.assign(state.current, state.next)
        self.leave_scope(outer_count)
        for state in loop.state:
            _check_alike(state.final, state.current)
            self.define(state.final)

    def branch(self, branch: Branch) -> None:
        outer_count = len(self.shapes)
        self.use_scalar(branch.condition, [torch.bool], "the condition")
        require(len(branch.bodies) == len(branch.yields) == 2, "a branch has two bodies")
        for body, yields in zip(branch.bodies, branch.yields, strict=True):
            self.block(body)
            self.current = branch
            require(len(yields) == len(branch.results), "each body must yield every result")
            for result, value in zip(branch.results, yields, strict=True):
                self.assign(result, value)
            self.leave_scope(outer_count)
        for result in branch.results:
            self.define(result)


def _check_alike(target: Tile, source: Tile) -> None:
    is_alike = target.dtype == source.dtype and {*target.axes} == {*source.axes}
    require(is_alike, "a loop's state or a branch's result changes its dtype or its axes")
