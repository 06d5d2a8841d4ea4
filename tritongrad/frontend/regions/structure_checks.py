"""Checks that the two sides of a branch or a loop agree, with messages that say how they differ.

The sides are the results of two branches, or a loop's carries before and after an iteration.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.errors import CaptureError, InputError
from tritongrad.frontend.state.contents import PLAIN, same_value

NUMBER = bool | int | float


class Sides(NamedTuple):
    """How an error message refers to the two things that are compared."""

    what: str
    first: str
    second: str


BRANCHES = Sides("result", "in the true branch", "in the false branch")
CARRIES = Sides("carry", "before the loop", "after an iteration")


def describe(leaf: Any) -> str:
    """A short description of one value for a message, such as `float32[2, 3]`."""
    if not isinstance(leaf, Tensor):
        return repr(leaf) if isinstance(leaf, PLAIN) else f"a {type(leaf).__name__}"
    return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"


def outline(tree: Any) -> str:
    """Like `describe`, for a tree of values: `(float32[2, 3], None)`."""

    class Shown(str):
        __repr__ = str.__str__

    return repr(pytree.tree_map(lambda leaf: Shown(describe(leaf)), tree))


def matching_leaves(sides: Sides, first: Any, second: Any) -> list[Any]:
    """The leaves of `second`, in the order of those of `first`."""
    spec = pytree.tree_structure(first)
    try:
        leaves = spec.flatten_up_to(second)
        if all(pytree.tree_structure(leaf).is_leaf() for leaf in leaves):
            return leaves
    except ValueError:
        pass
    raise CaptureError(
        f"the {sides.what} has the structure {outline(first)} {sides.first}, "
        f"but {outline(second)} {sides.second}",
        "Return the same tuples, lists and dict keys from both.",
    )


def check_leaves(sides: Sides, tree: Any, firsts: list[Any], seconds: list[Any]) -> None:
    """Raise unless the leaves match in shape, dtype and device. They are named by `tree`."""
    paths = [pytree.keystr(path) for path, _ in pytree.tree_flatten_with_path(tree)[0]]
    for path, a, b in zip(paths, firsts, seconds, strict=True):
        left, right = describe(a), describe(b)
        if not isinstance(a, Tensor) or not isinstance(b, Tensor):
            if a is b or (isinstance(a, PLAIN) and same_value(a, b)):
                continue
            remedy = "Use tensors, in tuples, lists, dicts or a class registered as a pytree."
        elif a.shape != b.shape:
            remedy = "Give both one shape: broadcast with .expand(), or pad to the larger."
        elif a.dtype != b.dtype:
            remedy = "Give both one dtype with .to()."
        elif a.device != b.device and a.ndim:
            left, right, remedy = f"on {a.device}", f"on {b.device}", "Move one with .to()."
        else:
            continue
        cause = f"{sides.what}{path} is {left} {sides.first}, but {right} {sides.second}"
        raise CaptureError(cause, remedy)


def check_predicate(pred: Any, owner: str) -> None:
    if isinstance(pred, Tensor) and pred.numel() != 1:
        raise InputError(
            f"the predicate of {owner} must have one element, but has shape {list(pred.shape)}",
            "Reduce it with .any() or .all(), or choose per element with torch.where.",
        )
    if not isinstance(pred, Tensor | NUMBER) and not isinstance(pred, PLAIN):
        raise InputError(
            f"the predicate of {owner} must be a tensor or a bool, but is {describe(pred)}",
            "Pass one value, such as `x.sum() > 0`.",
        )


def scan_length(xs: Any, length: int | None) -> int:
    """The number of iterations of a scan, on which `length` and all of `xs` must agree."""
    lengths = {} if length is None else {"length": length}
    for path, x in pytree.tree_flatten_with_path(xs)[0]:
        name = f"xs{pytree.keystr(path)}"
        if x is not None and (not isinstance(x, Tensor) or not x.ndim):
            cause = (
                f"{name} must be a tensor with a leading axis to scan over, but is {describe(x)}"
            )
            raise InputError(cause, "Close over what is the same on every step.")
        if x is not None:
            lengths[name] = x.shape[0]
    if not lengths:
        raise InputError("scan has neither xs nor a length", "Pass length=, or tensors as xs.")
    first = next(iter(lengths.values()))
    if any(size != first for size in lengths.values()) or first < 0:
        found = ", ".join(f"{name} gives {size}" for name, size in lengths.items())
        raise InputError(
            f"scan needs one number of steps, but {found}", "Slice or pad them to one length."
        )
    return first


def number_dtype(number: bool | int | float, context: Any) -> torch.dtype:
    """The dtype of a Python number that has to become a tensor, beside those in `context`."""
    if not isinstance(number, float):
        return torch.bool if isinstance(number, bool) else torch.int64
    tensors = [x for x in pytree.tree_leaves(context) if isinstance(x, Tensor)]
    return (
        torch.float64
        if any(x.dtype == torch.float64 for x in tensors)
        else torch.get_default_dtype()
    )
