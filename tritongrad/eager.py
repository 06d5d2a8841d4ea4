"""The combinators as plain Python, for when nothing is being compiled."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.utils.checkpoint
from torch import Tensor

from tritongrad import blame
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.compat.torch.torch_transforms import under_transform
from tritongrad.driver.call_to_programs import take_snapshot
from tritongrad.driver.critical_section import compiling
from tritongrad.errors import CaptureError
from tritongrad.frontend.capture import capture
from tritongrad.frontend.regions import loops, structure_checks
from tritongrad.frontend.trace.tracer import active
from tritongrad.tensor_array import TensorArray

Fn = Callable[..., Any]
Tree = TypeVar("Tree")


def while_loop(
    cond_fn: Fn, body_fn: Fn, state: tuple[Any, ...], max_iterations: int | Tensor | None
) -> tuple[Any, ...]:
    iterations = 0
    state = _as_compiled(state)
    while max_iterations is None or iterations < max_iterations:
        structure_checks.check_predicate(pred := cond_fn(*state), "while_loop")
        if not pred:
            break
        state = _as_compiled(loops.next_carries(body_fn(*state), state))
        iterations += 1
    return state


def scan(step: Fn, init: Any, xs: Any, length: int, reverse: bool) -> tuple[Any, Any]:
    carry, ys = _as_compiled(init, xs), []
    for t in reversed(range(length)) if reverse else range(length):
        x = pytree.tree_map_only(Tensor, operator.itemgetter(t), xs)
        carry, y = loops.step_result(step(carry, x))
        carry = _as_compiled(carry, xs)
        # A later step may write to this one's output in place.
        ys.append(pytree.tree_map_only(Tensor, Tensor.clone, _as_compiled(y)))
    if not length:
        return carry, _empty_outputs(step, carry, xs)
    return carry, pytree.tree_map(_stack, *(ys[::-1] if reverse else ys))


def recompute(fn: Fn, args: Any, kwargs: Any) -> Any:
    if under_transform():  # torch's checkpoint refuses those
        return fn(*args, **kwargs)
    call = functools.partial(fn, **kwargs)
    return torch.utils.checkpoint.checkpoint(call, *args, use_reentrant=False)


class _Traced(BaseException):
    """Ends a capture that has shown all that was wanted of it."""


def _empty_outputs(step: Fn, carry: Any, xs: Any) -> Any:
    """The stacked outputs of a scan of length 0.

    Only a call of `step` can tell their types. That call is traced if possible, so that it has no
    effect.
    """

    def types(step: Fn) -> Any:
        x = pytree.tree_map_only(Tensor, lambda x: x.new_zeros(x.shape[1:]), xs)
        _, y = loops.step_result(step(pytree.tree_map_only(Tensor, Tensor.clone, carry), x))
        return pytree.tree_map_only(Tensor, _empty_stack, _as_compiled(y))

    def trace() -> None:
        raise _Traced(types(active().callee(step)))

    try:
        with compiling():
            capture(trace, (), {}, take_snapshot(trace, (), {}), "auto")
    except _Traced as traced:
        (makers,) = traced.args
    except CaptureError as error:
        if blame.is_ours(error):
            raise
        makers = types(step)
    return pytree.tree_map_only(functools.partial, lambda make: make(), makers)


def _empty_stack(y: Tensor) -> Callable[[], Tensor]:
    return functools.partial(torch.empty, 0, *y.shape, dtype=y.dtype, device=y.device)


def _stack(*items: Any) -> Any:
    return torch.stack(items) if isinstance(items[0], Tensor) else items[0]


def _as_compiled(tree: Tree, xs: Any = None) -> Tree:
    """Give eager state the form that compiled state has.

    Numbers become tensors. Each tensor that requires grad becomes a new view, so that `gradients`
    can tell the carry from the tensor that it started as.
    """

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, structure_checks.NUMBER):
            return torch.tensor(leaf, dtype=structure_checks.number_dtype(leaf, (tree, xs)))
        is_tracked = isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled()
        return leaf.view_as(leaf) if is_tracked else leaf

    # Flattening an array would copy it.
    return cast(Tree, pytree.tree_map(convert, tree, is_leaf=lambda x: isinstance(x, TensorArray)))
