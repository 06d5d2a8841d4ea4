"""Work that no kernel does. `ir/extern.py` encodes and runs the calls to torch."""

from __future__ import annotations

from tritongrad.ir.nodes import Op
from tritongrad.ir.ops.attributes import (
    OPERAND,
    STRING,
    Attribute,
    AttributeType,
    list_of,
    of_type,
    optional,
)
from tritongrad.ir.ops.schema import OpDef, Trait
from tritongrad.ir.ops.type_checks import types_of

_KEYWORD = AttributeType(
    "a [name, value] pair",
    lambda x: type(x) is tuple and len(x) == 2 and type(x[0]) is str,
    may_name_operands=True,
)

OPS = (
    OpDef(
        "extern",
        "A call to a torch operator. In its arguments `$0` is an operand, and `@float32` is a name "
        "in `torch`",
        operands=None,
        attributes={
            "target": Attribute(STRING, "The operator's name in `torch.ops`"),
            "args": Attribute(of_type("a list", tuple), "Its positional arguments"),
            "kwargs": optional(
                list_of("a list of [name, value] pairs", _KEYWORD), "Its keyword arguments"
            ),
            "seed": optional(OPERAND, "The last operand, which seeds a random operator"),
        },
        type_rule=lambda op: types_of(op.results),
        evaluate=lambda run, op, *operands: run.extern(op, operands),
        traits={Trait.MAY_FAULT},
        # One with no result is a check that torch makes: that a factorization succeeded, say.
        conditional_traits={Trait.EFFECT: lambda op: not op.results},
    ),
    OpDef(
        "host",
        "Shows fusion what an op that the host runs will read. It is never part of a function",
        operands=None,
        attributes={
            "op": Attribute(AttributeType("an op", lambda x: isinstance(x, Op)), "That op")
        },
        type_rule=lambda op: [],
        evaluate=None,
        stages=frozenset(),
    ),
)
