"""`recurrent`: a scan for cells, with padding, early stopping and a cell's own gradient."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.control_flow import combinator, cond, recompute, scan
from tritongrad.errors import InputError
from tritongrad.frontend.regions.structure_checks import describe, outline, scan_length
from tritongrad.options import rejects_unknown_options

Fn = Callable[..., Any]


@combinator
@rejects_unknown_options
def recurrent(
    cell: Fn,
    theta: Any,
    state0: Any,
    inputs: Any,
    *,
    cell_grad: Fn | None = None,
    padding: Tensor | None = None,
    stop: Fn | None = None,
) -> tuple[Any, Any]:
    """Run `state, extras = cell(theta, state, x)` along the leading axis of `inputs`.

    Returns (every step's state, stacked; the last state). Only the states are saved, and backward
    runs the cell again.

    Args:
        cell_grad: `cell_grad(theta, state, x, extras, d_next)` returns `(d_theta, d_state, d_x)` in
            place of that. None, for any part, means zeros.
        padding: a [time, batch] mask, true where padded. A padded row keeps its state, and a step
            that is all padding is skipped.
        stop: `stop(t, theta, state)` is asked before step `t`. Once it holds, the state stays.
    """
    length = scan_length(inputs, None)
    padded = None if padding is None else _checked_padding(padding, length, state0)

    def next_state(state: Any, x: Any) -> Any:
        if cell_grad is None:
            return recompute(lambda state, x: _run_cell(cell, theta, state, x)[0])(state, x)
        leaves, spec = pytree.tree_flatten((theta, state, x))
        rule = cell_grad if torch.is_grad_enabled() else None
        results = _CellWithGradient.apply(cell, rule, spec, *leaves)
        return pytree.tree_unflatten(results, pytree.tree_structure(state))

    def masked(state: Any, x: Any, rows: Tensor | None) -> Any:
        new = next_state(state, x)
        return new if rows is None else pytree.tree_map(functools.partial(_keep, rows), state, new)

    def step(carry: Any, item: Any) -> tuple[Any, Any]:
        (state, t, stopped), (x, rows, skipped) = carry, item
        if stop is not None:
            stopped = cond(stopped, lambda: True, lambda: _as_bool(stop(t, theta, state)))
            stopped = torch.as_tensor(stopped)
            skipped = stopped if skipped is None else stopped | skipped
        if skipped is None:
            state = masked(state, x, rows)
        else:
            state = cond(
                skipped, lambda state: state, lambda state: masked(state, x, rows), (state,)
            )
        return (state, t + 1, stopped), state

    start = state0, torch.tensor(0), torch.tensor(False)
    items = inputs, padded, None if padded is None else padded.all(1)
    (last, _, _), states = scan(
        step, start, items, checkpoint=None if cell_grad is None else "auto"
    )
    return states, last


def _as_bool(answer: Tensor | bool) -> Tensor | bool:
    return answer.reshape(()).bool() if isinstance(answer, Tensor) else bool(answer)


def _checked_padding(padding: Tensor, length: int, state: Any) -> Tensor:
    for leaf in pytree.tree_leaves(state):
        if leaf is not None and (
            not isinstance(leaf, Tensor)
            or padding.shape != (length, *leaf.shape[:1])
            or not leaf.ndim
        ):
            found = f"there are {length} steps and a state is {describe(leaf)}"
            cause = f"padding is {describe(padding)}, but {found}"
            raise InputError(
                cause, "Make it [time, batch], with batch the first axis of each state."
            )
    return padding.bool()


def _keep(rows: Tensor, old: Tensor | None, new: Tensor) -> Tensor | None:
    return None if old is None else torch.where(rows.reshape(-1, *[1] * (old.ndim - 1)), old, new)


def _run_cell(cell: Fn, theta: Any, state: Any, x: Any) -> tuple[Any, Any]:
    result = cell(theta, state, x)
    if not isinstance(result, tuple | list) or len(result) != 2:
        cause = f"the cell must return (state, extras), but returned {outline(result)}"
        raise InputError(cause, "Return (state, None) if there are no extras.")
    return result[0], result[1]


class _NoClosedOverGradients(TorchFunctionMode):
    """Refuses a cell that closes over a tensor which requires grad.

    The cell's own inputs are detached, so any such tensor must have come from elsewhere.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        reads_values = not re.fullmatch(r"detach|new_.*|.*_like", name)
        if reads_values and any(isinstance(y, Tensor) for y in pytree.tree_leaves(result)):
            for x in pytree.tree_leaves((args, kwargs)):
                if isinstance(x, Tensor) and x.requires_grad:
                    cause = f"the cell closes over a {describe(x)} that requires grad"
                    raise InputError(f"{cause}, which cell_grad cannot reach", "Move it to theta.")
        return result


class _VaryingLike(torch.autograd.Function):
    """Has the value of `saved` and the gradient of `recomputed`. Only higher derivatives use it."""

    @staticmethod
    def forward(ctx: Any, saved: Tensor, recomputed: Tensor) -> Tensor:
        return saved.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def _varying_like(saved: Any, recomputed: Any) -> Any:
    varies = isinstance(recomputed, Tensor) and recomputed.requires_grad
    return _VaryingLike.apply(saved, recomputed) if varies else saved


class _CellWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cell: Fn, cell_grad: Fn | None, spec: Any, *leaves: Any
    ) -> tuple[Any, ...]:
        """`cell_grad` is None where no gradient is recorded."""
        theta, state, x = pytree.tree_map_only(Tensor, Tensor.detach, spec.unflatten(leaves))
        with contextlib.nullcontext() if cell_grad is None else _NoClosedOverGradients():
            new, extras = _run_cell(cell, theta, state, x)
            new = pytree.tree_map_only(Tensor, lambda y: y.clone(), new)
        saved, ctx.spec = pytree.tree_flatten((spec.unflatten(leaves), extras))
        ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in saved))
        ctx.others = [None if isinstance(leaf, Tensor) else leaf for leaf in saved]
        ctx.cell, ctx.cell_grad = cell, cell_grad
        return tuple(pytree.tree_structure(state).flatten_up_to(new))

    @staticmethod
    def backward(ctx: Any, *d_next: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        (theta, state, x), extras = ctx.spec.unflatten(
            [other if x is None else x for x, other in pairs]
        )
        if torch.is_grad_enabled():  # a higher derivative must see how the extras vary
            extras = pytree.tree_map(_varying_like, extras, _run_cell(ctx.cell, theta, state, x)[1])
        found = ctx.cell_grad(
            theta, state, x, extras, pytree.tree_structure(state).unflatten(d_next)
        )
        if not isinstance(found, tuple | list) or len(found) != 3:
            cause = f"cell_grad must return (d_theta, d_state, d_x), but returned {outline(found)}"
            raise InputError(cause, "Return all three. None means zeros.")
        named = zip(("d_theta", "d_state", "d_x"), (theta, state, x), found, strict=True)
        return None, None, None, *(leaf for part in named for leaf in _matched(*part))


def _matched(name: str, value: Any, gradient: Any) -> Sequence[Tensor | None]:
    """The leaves of `gradient`, one for each of `value`. None may stand for a whole subtree."""
    spec = pytree.tree_structure(value)
    if gradient is None:
        return [None] * spec.num_leaves
    if spec.is_leaf():
        if isinstance(value, Tensor) and describe(gradient) == describe(value):
            return [gradient]
    else:
        children, outer = pytree.tree_flatten(value, is_leaf=lambda node: node is not value)
        try:
            parts = outer.flatten_up_to(gradient)
        except ValueError:
            pass
        else:
            return [
                leaf for pair in zip(children, parts, strict=True) for leaf in _matched(name, *pair)
            ]
    cause = f"cell_grad returned {outline(gradient)} in {name}, for {outline(value)}"
    raise InputError(cause, "Match its structure, shapes and dtypes, or return None for zeros.")
