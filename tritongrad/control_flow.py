"""The combinators. Each is plain Python when run eagerly, and a region of the IR when compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from tritongrad import eager
from tritongrad.compat.torch.torch_dynamo import outside_dynamo
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.errors import OptionError
from tritongrad.frontend.regions import branches, loops, structure_checks
from tritongrad.frontend.trace.tracer import Tracer, current
from tritongrad.options import Options, check_checkpoint, rejects_unknown_options

P = ParamSpec("P")
R = TypeVar("R")


def combinator(fn: Callable[P, R]) -> Callable[P, R]:
    """Under `torch.compile`, be a graph break that compiles the call with tritongrad."""
    compiled: dict[Any, CompiledFunction] = {}

    @outside_dynamo
    def graph_break(*args: Any, **kwargs: Any) -> Any:
        site = tuple(getattr(arg, "__code__", None) for arg in (*args, *kwargs.values()))
        if site not in compiled:
            compiled[site] = CompiledFunction(fn, Options())
        return compiled[site](*args, **kwargs)

    @functools.wraps(fn)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return graph_break(*args, **kwargs)
        return fn(*args, **kwargs)

    return dispatch


def _with_policy(
    tracer: Tracer, body: Callable[..., Any], policy: str | int | None
) -> tuple[Callable[..., Any], str | int | None]:
    """Apply the "state" checkpoint policy to `body`. Any other is returned, for a pass to apply."""
    policy = policy or tracer.checkpoint
    if policy == "state":
        return recompute(body), None
    return body, None if policy == "auto" else policy


@combinator
@rejects_unknown_options
def cond(
    pred: Tensor | bool,
    true_fn: Callable[..., Any],
    false_fn: Callable[..., Any],
    operands: Sequence[Any] = (),
) -> Any:
    """`true_fn(*operands)` if `pred` holds, else `false_fn(*operands)`.

    Only the branch that is taken runs, forward and backward. Both must return the same structure,
    shapes and dtypes.
    """
    operands = operands if isinstance(operands, tuple | list) else (operands,)
    structure_checks.check_predicate(pred, "cond")
    if (tracer := current()) and isinstance(pred, Tensor):
        with tracer.at_user_line():
            return branches.cond(tracer, pred, true_fn, false_fn, operands)
    taken = true_fn if pred else false_fn
    return (tracer.callee(taken) if tracer else taken)(*operands)


@combinator
@rejects_unknown_options
def while_loop(
    cond_fn: Callable[..., Tensor | bool],
    body_fn: Callable[..., Any],
    carries: Any,
    *,
    max_iterations: int | Tensor | None = None,
    checkpoint: str | int | None = None,
) -> Any:
    """`while cond_fn(*carries): carries = body_fn(*carries)`, returning the last carries.

    The gradient needs no bound on the trip count. `max_iterations` stops the loop without an error.
    """
    check_checkpoint("auto" if checkpoint is None else checkpoint)
    if not (
        isinstance(max_iterations, Tensor | None)
        or (type(max_iterations) is int and max_iterations >= 0)
    ):
        cause = f"max_iterations is {max_iterations!r}, but must be an int of at least 0"
        raise OptionError(cause, "Pass None for no limit.")
    is_bare = not isinstance(carries, tuple | list)
    state = (carries,) if is_bare else tuple(carries)
    if tracer := current():
        with tracer.at_user_line():
            body, policy = _with_policy(tracer, body_fn, checkpoint)
            state = loops.while_loop(tracer, cond_fn, body, state, max_iterations, policy)
    else:
        state = eager.while_loop(cond_fn, body_fn, state, max_iterations)
    if is_bare:
        return state[0]
    return type(carries)(*state) if hasattr(carries, "_fields") else type(carries)(state)


@combinator
@rejects_unknown_options
def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
    checkpoint: str | int | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` along the leading axis of `xs`.

    Returns the last carry, and the `y`s stacked. With `reverse` the steps run from the last to the
    first, and each `y` stays at the position of its `x`.
    """
    check_checkpoint("auto" if checkpoint is None else checkpoint)
    length = structure_checks.scan_length(xs, length)
    if tracer := current():
        with tracer.at_user_line():
            body, policy = _with_policy(tracer, step, checkpoint)
            site = getattr(step, "__code__", scan.__code__)
            carry, ys = loops.scan(tracer, body, init, xs, length, reverse, policy, site)
            # The clone makes `ys` one ordinary tensor. Without it, each row would get its gradient
            # separately, as the items of a Python loop's list do.
            return carry, pytree.tree_map_only(Tensor, torch.clone, ys)
    return eager.scan(step, init, xs, length, reverse)


def recompute(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, but saving only its inputs for the backward pass, which runs it again."""

    @functools.wraps(fn, updated=())
    def recomputed(*args: P.args, **kwargs: P.kwargs) -> Any:
        if tracer := current():
            with tracer.at_user_line():
                return branches.recompute(tracer, fn, args, kwargs)
        return eager.recompute(fn, args, kwargs)

    return recomputed
