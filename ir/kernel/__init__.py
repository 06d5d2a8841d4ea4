"""The kernel IR: what one program of a grid computes, on tiles. docs/low-irs.md describes it."""

from tritongrad.ir.kernel.nodes import (
    Address,
    Assert,
    Axis,
    Barrier,
    Branch,
    Kernel,
    Let,
    Load,
    Repeat,
    State,
    Statement,
    Store,
    Tile,
    Variable,
    blocks,
    joint_axes,
    reads,
    walk,
)
from tritongrad.ir.kernel.printer import to_text
from tritongrad.ir.kernel.verifier import verify, verify_bounds

__all__ = [
    "Address",
    "Assert",
    "Axis",
    "Barrier",
    "Branch",
    "Kernel",
    "Let",
    "Load",
    "Repeat",
    "State",
    "Statement",
    "Store",
    "Tile",
    "Variable",
    "blocks",
    "joint_axes",
    "reads",
    "to_text",
    "verify",
    "verify_bounds",
    "walk",
]
