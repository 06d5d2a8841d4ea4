"""Gives a CPU's smaller matmuls kernels of their own.

    y = matmul(h, w)       becomes       allocate y;  launch matmul_0(h, w, y)

A BLAS spends much of a thin product's time on packing it. And with no call to torch, a host loop
can stay in C.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from tritongrad.ir import Op, Value, dims, host
from tritongrad.ir.kernel import Kernel
from tritongrad.passes.lower.analysis import layouts
from tritongrad.passes.lower.kernels.context import KernelContext
from tritongrad.passes.lower.kernels.fused_kernel import single_op_kernel
from tritongrad.passes.lower.machine.cpu import Cpu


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
    context = KernelContext(cpu, known, set(dims.symbols(*sizes)))
    return single_op_kernel(name, op, context, cpu.matmul_grid(result.shape))
