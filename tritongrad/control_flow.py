"""The combinators. Each is plain Python when run eagerly, and a region of the IR when compiled."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor

from tritongrad.errors import CaptureError, OptionError
from tritongrad.frontend import agreement, branches, loops
from tritongrad.frontend.capture import capture
from tritongrad.frontend.tracer import Tracer, active, current
from tritongrad.options import Options, check_checkpoint, rejects_unknown_options
from tritongrad.runtime.compiled import CompiledFunction, take_snapshot
from tritongrad.runtime.executable import compiling
from tritongrad.tensor_array import TensorArray
from tritongrad.torch_internals import outside_dynamo, pytree, under_transform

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
    """The body to trace, and the policy that is left for a pass to apply."""
    policy = policy or tracer.checkpoint
    return recompute(body) if policy == "state" else body, None if policy in (
        "auto",
        "state",
    ) else policy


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
    agreement.check_predicate(pred, "cond")
    if (tracer := current()) and isinstance(pred, Tensor):
        with tracer.at_user_line():
            return branches.cond(tracer, pred, true_fn, false_fn, operands)
    return true_fn(*operands) if pred else false_fn(*operands)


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

    The gradient needs no bound on the trips. `max_iterations` stops the loop without an error.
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
        state, trips = _as_compiled(state), 0
        while max_iterations is None or trips < max_iterations:
            agreement.check_predicate(pred := cond_fn(*state), "while_loop")
            if not pred:
                break
            state, trips = (
                _as_compiled(loops.next_carries(body_fn(*state), state)),
                trips + 1,
            )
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
    length = agreement.scan_length(xs, length)
    if tracer := current():
        with tracer.at_user_line():
            body, policy = _with_policy(tracer, step, checkpoint)
            return loops.scan(tracer, body, init, xs, length, reverse, policy)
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


def recompute(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, but saving only its inputs for the backward pass, which runs it again."""

    @functools.wraps(fn, updated=())
    def recomputed(*args: P.args, **kwargs: P.kwargs) -> Any:
        if tracer := current():
            with tracer.at_user_line():
                return branches.recompute(tracer, fn, args, kwargs)
        if under_transform():  # torch's checkpoint refuses those
            return fn(*args, **kwargs)
        call = functools.partial(fn, **kwargs)
        return torch.utils.checkpoint.checkpoint(call, *args, use_reentrant=False)

    return recomputed


class _Traced(BaseException):
    """Ends a capture that has shown all that was wanted of it."""


def _empty_outputs(step: Callable[..., Any], carry: Any, xs: Any) -> Any:
    """Only a step can tell their types. It is traced if it can be, so that it has no effect."""

    def types(step: Callable[..., Any]) -> Any:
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
    except CaptureError:
        makers = types(step)
    return pytree.tree_map_only(functools.partial, lambda make: make(), makers)


def _empty_stack(y: Tensor) -> Callable[[], Tensor]:
    return functools.partial(torch.empty, 0, *y.shape, dtype=y.dtype, device=y.device)


def _stack(*items: Any) -> Any:
    return torch.stack(items) if isinstance(items[0], Tensor) else items[0]


def _as_compiled(tree: Any, xs: Any = None) -> Any:
    """Make eager state what compiled state is: numbers are tensors, and each leaf is a value of its
    own, which `gradients` can tell from the tensor that it started as."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, agreement.NUMBER):
            return torch.tensor(leaf, dtype=agreement.number_dtype(leaf, (tree, xs)))
        return (
            leaf.view_as(leaf)
            if isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled()
            else leaf
        )

    # Flattening an array would copy it.
    return pytree.tree_map(convert, tree, is_leaf=lambda node: isinstance(node, TensorArray))
