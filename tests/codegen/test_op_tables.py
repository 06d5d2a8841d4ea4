"""Each printer has one table of rules, which must cover the kernel IR's ops."""

import pytest
import torch

from tritongrad.codegen.c import ops as c_ops
from tritongrad.codegen.c import values
from tritongrad.codegen.c.module import INCLUDE
from tritongrad.codegen.triton import kernel as triton_kernel
from tritongrad.codegen.triton import ops as triton_ops
from tritongrad.errors import TritongradError
from tritongrad.ir.kernel.ops import RULES
from tritongrad.ir.ops import ARITHMETIC, Trait, names_with
from tritongrad.runtime import toolchain

# What kernels compute in. Half types are cast to float32 first, and complex ones never get there.
DTYPES = {"f": [torch.float32, torch.float64], "i": [torch.int64], "b": [torch.bool], "c": []}
USES = [(op, dtype) for op in ARITHMETIC.values() for kind in op.dtypes for dtype in DTYPES[kind]]


def test_triton_has_a_rule_for_every_op_of_a_gpus_kernels():
    assert triton_kernel.RULES.keys() == RULES.keys() - {"copy"}


def test_c_has_a_rule_for_every_op_of_a_cpus_kernels():
    whole_nests, gpu_only = {"reduce", "dot"}, {"round_to_tf32", "may_go_on", "reshape"}
    assert values.RULES.keys() == RULES.keys() - whole_nests - gpu_only


def test_triton_has_a_template_for_every_dtype_of_an_op():
    slots = {
        (op.name, dtype): triton_ops.template(op.name, dtype).count("{}") for op, dtype in USES
    }
    assert slots == {(op.name, dtype): op.operands for op, dtype in USES}


def c_functions(uses):
    """A translation unit that applies each op once."""
    library, functions = c_ops.VectorLibrary(), []
    for i, (name, arity, dtype) in enumerate(uses):
        result = torch.bool if name in names_with(Trait.COMPARISON) else dtype
        call = library.apply(name, dtype, 4, *["x"] * arity)
        types = [c_ops.vector_type(x, 4) for x in (result, dtype)]
        functions.append(f"static inline {types[0]} use_{i}({types[1]} x) {{ return {call}; }}\n")
    return '#include "types.h"\n' + library.includes() + "".join(functions)


def test_the_c_headers_have_every_dtype_of_an_op():
    build = toolchain.find().build
    build(c_functions((op.name, op.operands, dtype) for op, dtype in USES), INCLUDE)
    with pytest.raises(TritongradError, match=r"missing_f32x4|incompatible"):
        build(c_functions([("missing", 1, torch.float32)]), INCLUDE)
