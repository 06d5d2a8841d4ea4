"""Gives a CPU's smaller matmuls kernels of their own.

A BLAS spends much of a thin product's time on packing it. And with no call to torch, a stepped loop
can stay in C.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from tritongrad.ir import Op, Value, dims, host
from tritongrad.ir.kernel import Kernel
from tritongrad.passes.lower import layouts
from tritongrad.passes.lower.axes import AxisClasses
from tritongrad.passes.lower.cpu import Cpu
from tritongrad.passes.lower.elements import Surroundings
from tritongrad.passes.lower.program import Program


def own_matmuls(program: host.Program, cpu: Cpu) -> host.Program:
    names = (f"{program.name}_matmul_{number}" for number in itertools.count())

    def rewrite(body: Sequence[host.Statement]) -> Iterator[host.Statement]:
        for s in body:
            match s:
                case host.Call(op) if op.name == "dot" and cpu.is_small_matmul(op):
                    yield host.Allocate(op.result)
                    yield host.Launch(_kernel(next(names), s, cpu))
                case host.For() | host.While():
                    yield dataclasses.replace(s, body=[*rewrite(s.body)])
                case host.If():
                    yield dataclasses.replace(s, bodies=[[*rewrite(x)] for x in s.bodies])
                case _:
                    yield s

    return dataclasses.replace(program, body=[*rewrite(program.body)])


def _kernel(name: str, call: host.Call, cpu: Cpu) -> Kernel:
    operands = [Value(x.type, x.name) for x in call.op.operands]
    result, stored = Value(call.op.result.type), layouts.dense(call.op.result)
    op = Op("dot", operands, [result], {}, (), call.op.location)
    known = dict(zip([*operands, result], [*call.operands, stored], strict=True))
    sizes = (size for x in call.operands for size in (*x.shape, *x.strides, x.offset))
    surroundings = Surroundings(cpu, known, set(dims.symbols(*sizes)))
    grid = cpu.matmul_grid(result.shape)
    program = Program(surroundings, AxisClasses([op]), {result}, cpu.fused_tile_limit, grid)
    program.tiles.location = op.location
    program.store(result, {axis: axis for axis in range(result.rank)})
    return program.finish(name)
