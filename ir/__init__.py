"""A pure, typed SSA IR with structured control flow. docs/ir.md describes it and its text."""

from tritongrad.ir.dims import Dim, Shape, Size
from tritongrad.ir.errors import ParseError, VerifyError
from tritongrad.ir.interpreter.tensors import interpret
from tritongrad.ir.nodes import Carry, Function, Location, Loop, Op, Region, Sequenced, Value
from tritongrad.ir.text.parser import parse
from tritongrad.ir.text.printer import to_text
from tritongrad.ir.types import TensorType
from tritongrad.ir.verifier import verify

__all__ = [
    "Carry",
    "Dim",
    "Function",
    "Location",
    "Loop",
    "Op",
    "ParseError",
    "Region",
    "Sequenced",
    "Shape",
    "Size",
    "TensorType",
    "Value",
    "VerifyError",
    "interpret",
    "parse",
    "to_text",
    "verify",
]
