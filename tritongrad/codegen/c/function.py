"""The C function that a kernel is being printed as: its lines, and where its tiles are stored."""

from __future__ import annotations

import torch

from tritongrad.codegen.c import ops
from tritongrad.codegen.c.vectorize.loop_nests import Pack, Transpose, VectorKernel
from tritongrad.codegen.writer import CWriter
from tritongrad.ir import Value, dims
from tritongrad.ir.kernel import Tile

_CACHE_LINE = 64  # bytes, as many as in the widest vector
_MAX_STACK_BYTES = 1024  # a larger tile goes on the heap, since threads have small stacks


class KernelFunction(CWriter):
    def __init__(self, nests: VectorKernel, library: ops.VectorLibrary) -> None:
        super().__init__()
        self.nests, self.library = nests, library
        self._pointers = {buffer: self.fresh(buffer.label) for buffer in nests.source.buffers}
        self._variables = {x: self.fresh(x.name) for x in nests.source.scalars}
        self._copies: dict[Transpose | Pack, str] = {}
        self._heap_bytes = 0
        self._declarations = [
            f"{ops.element(ops.in_memory(buffer.dtype))} *const {name} = (void *)arguments[{i}];"
            for i, (buffer, name) in enumerate(self._pointers.items())
        ]
        for i, name in enumerate(self._variables.values(), len(self._pointers)):
            self._declarations.append(f"const i64 {name} = arguments[{i}];")

    def text(self, name: str) -> str:
        """The function, and the `Kernel` of include/launch.h that describes it."""
        body = "".join(f"    {line}\n" for line in (*self._declarations, *self.lines))
        return (
            f"static void {name}_program(Thread *thread, const i64 *arguments, i32 program) {{\n"
            f"    char *const tiles = thread->tiles;\n{body}}}\n"
            f"const Kernel {name} = {{{name}_program, {self._heap_bytes}, {self.nests.work}}};\n"
        )

    def pointer(self, buffer: Value) -> str:
        return self._pointers[buffer]

    def new_array(self, hint: str, dtype: torch.dtype, count: int) -> str:
        """Declare an array in whole cache lines, since `fold` may write that far.

        A spare line between the arrays on the heap keeps them out of each other's cache sets.
        """
        name, element = self.fresh(hint), ops.element(dtype)
        itemsize = 4 if dtype == torch.bool else dtype.itemsize
        nbytes = dims.cdiv(count * itemsize, _CACHE_LINE) * _CACHE_LINE
        if nbytes <= _MAX_STACK_BYTES:
            self._declarations.append(f"{element} {name}[{nbytes // itemsize}] ALIGNED;")
        else:
            self._declarations.append(f"{element} *{name} = (void *)(tiles + {self._heap_bytes});")
            self._heap_bytes += nbytes + _CACHE_LINE
        return name

    def variable(self, tile: Tile) -> str:
        """The array or the scalar that holds `tile`, which is declared on first use."""
        variable = tile.variable
        if variable in self.nests.definitions.inlined:
            value = self.nests.definitions.constant(tile)
            assert value is not None, "an inlined tile has no array"
            return ops.literal(value, tile.dtype)
        if variable not in self._variables:
            if tile.axes:
                name = self.new_array(variable.name or "tile", tile.dtype, tile.size)
            else:
                name = self.fresh(variable.name or "scalar")
                self._declarations.append(f"{ops.element(tile.dtype)} {name};")
            self._variables[variable] = name
        return self._variables[variable]

    def name_scalar(self, tile: Tile, expression: str) -> None:
        """Note that a scalar needs no variable of its own, as `expression` always gives it."""
        self._variables[tile.variable] = expression

    def array_of(self, copy: Transpose | Pack) -> str:
        """The array that `copy` fills."""
        if copy not in self._copies:
            if isinstance(copy, Pack):
                hint, tile = "panels", copy.source.tile
            else:
                hint, tile = "transposed", copy.source
            self._copies[copy] = self.new_array(hint, tile.dtype, tile.size)
        return self._copies[copy]
