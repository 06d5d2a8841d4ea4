"""Lets a kernel in a CUDA graph run on other arguments than those that it was captured with.

A graph keeps its launches' arguments. So the kernel reads from a table, `shifts`, how far each has
moved since then:

    kernel @step(%xs, %h, t)                    kernel @step(%xs, %h, %shifts, t0)
      x = load %xs[t * 64 + i]      becomes       t = add t0, (load %shifts[0])
                                                  far = load %shifts[1]
                                                  x = load %xs[far * 4 + t * 64 + i]

With a table of zeros it is the kernel that it was. An address moves in units of `SHIFT_BYTES`, so
Triton still knows that it is aligned.
"""

from __future__ import annotations

import dataclasses

import torch

from tritongrad.ir import Size, Value, host, kernel
from tritongrad.ir.kernel import Address, Kernel, Tile, Variable


def relocatable(source: Kernel, replay: host.Replay, index: Value) -> Kernel:
    """`source`, shifted for the loop with this `index`. Its statements are changed in place."""
    prelude: list[kernel.Statement] = []
    numbers = [Size.of(x) for x in (index, *replay.sizes)]

    def shift(row: int, name: str) -> Tile:
        tile = Tile(Variable(torch.int64, f"{name}_shift"))
        prelude.append(kernel.Load(tile, Address(replay.shifts, (), row, ()), None))
        return tile

    scalars = {}
    for variable, size in source.scalars.items():
        passed = variable
        if size in numbers:
            passed = Variable(variable.dtype, f"captured_{variable.name}")
            terms = [Tile(passed), shift(numbers.index(size), variable.name)]
            prelude.append(kernel.Let(Tile(variable), "add", terms, {}, None))
        scalars[passed] = size
    moved = {
        x: (shift(row, x.label), host.SHIFT_BYTES // x.dtype.itemsize)
        for row, x in enumerate(replay.moved, len(numbers))
        if x in source.buffers
    }
    if not prelude:
        return source
    for s in kernel.walk(source.body):
        if isinstance(s, kernel.Load | kernel.Store) and s.address.buffer in moved:
            s.address = s.address._replace(terms=(moved[s.address.buffer], *s.address.terms))
    buffers, body = [*source.buffers, replay.shifts], [*prelude, *source.body]
    result = dataclasses.replace(source, buffers=buffers, scalars=scalars, body=body)
    kernel.verify(result)
    return result
