"""The autograd engine, the nodes of its graph, and `autograd.Function`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction as FunctionBase

from tritongrad.compat.torch.torch_transforms import unwrapped_if_dead

__all__ = ["FunctionBase"]

# What `torch.no_grad` and its kin call. A function mode sees it, and so does an FX graph.
SET_GRAD_ENABLED = torch._C._set_grad_enabled
# The attribute in which an `autograd.Function` keeps the class of its nodes.
NODE_CLASS_ATTRIBUTE = "_backward_cls"
# The names of the nodes that compute a gradient from their operator's result, not from its input.
RESULT_SAVING_NODES = {
    "TanhBackward0": "tanh",
    "SigmoidBackward0": "sigmoid",
    "ExpBackward0": "exp",
    "SqrtBackward0": "sqrt",
    "ReluBackward0": "relu",
}

# During backward: whether it was called with `retain_graph=True`.
backward_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph


def backward_pass_id() -> int:
    """A number for the call of backward that this thread is serving, or -1 if there is none."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], Any]) -> None:
    """During backward: have the engine call `callback` once every node has run."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_backward_work(tensor: torch.Tensor) -> bool:
    """Whether backward would do anything on reaching `tensor`, even with no gradient for it."""
    return not tensor.is_leaf or bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_saved_tensor_hooks() -> bool:
    """Whether a tensor that is saved now, on this thread, goes through a pack hook."""
    autograd: Any = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(False) is not None


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Whether `register_hook` or `retain_grad` is waiting for the gradient of `tensor`."""
    return tensor.retains_grad or bool(tensor._backward_hooks)


def is_anomaly_check(func: Any) -> bool:
    """Whether the engine is calling the operator `func` to ask if a gradient has a NaN.

    It does so after each node while anomaly detection is on, which is a setting of the whole
    process.
    """
    return func is torch.ops.aten._is_any_true.default and torch.is_anomaly_enabled()


def is_torchscript_node(name: str) -> bool:
    """Whether the node called `name` is a backward that TorchScript's optimizer has made."""
    return name.endswith("DifferentiableGraphBackward")


def custom_function_of(tensor: torch.Tensor) -> type | None:
    """The `autograd.Function` that made `tensor`, if one did."""
    return getattr(tensor.grad_fn, "_forward_cls", None)


def is_once_differentiable(backward: Any) -> bool:
    """Whether `torch.autograd.function.once_differentiable` is among the function's decorators."""

    def is_its_wrapper(fn: Any) -> bool:
        return inspect.isfunction(fn) and fn.__code__.co_qualname.startswith("once_differentiable")

    return is_its_wrapper(inspect.unwrap(backward, stop=is_its_wrapper))


def native_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the microseconds that it spends on looking for `torch.func`.

    This also makes the nodes of `function`, which must be our own, call its `backward` directly.
    """
    function._backward_cls.apply = function.backward
    apply: Callable[..., Any] = vars(torch._C._FunctionBase)["apply"].__get__(None, function)
    if inspect.isbuiltin(function.apply):
        return apply
    # Older versions of torch unwrap in Python, in the part that we skip. Without this, an input
    # that has outlived its transform would get no gradient.
    return lambda *args: apply(
        *[unwrapped_if_dead(x) if isinstance(x, torch.Tensor) else x for x in args]
    )


def passes_gradient(fn: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """Whether eager `fn` has a nonzero gradient at zero. This works from inside a dispatch mode."""

    def probe() -> bool:
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(fn(x), x)[0])

    with ThreadPoolExecutor(1) as fresh_state:  # modes and dispatch keys belong to a thread
        return fresh_state.submit(probe).result()


def gradients_of_one_node(
    y: torch.Tensor, leaves: Sequence[torch.Tensor], seed: torch.Tensor
) -> list[torch.Tensor | None]:
    """`torch.autograd.grad`, for a `y` that one native operator made from the `leaves`.

    This calls the node directly. Autograd's engine would need a real GPU even for fake CUDA
    tensors, and would run the node on another thread.
    """
    node: Any = y.grad_fn
    edges = [edge for edge, _ in node.next_functions]
    if not callable(node) or not all(hasattr(edge, "variable") for edge in filter(None, edges)):
        raise RuntimeError(f"{node.name()} is not the only node, or is not a native one")
    found = node(*(seed if i == y.output_nr else None for i in range(len(node._input_metadata))))
    totals: dict[int, torch.Tensor] = {}
    for edge, gradient in zip(edges, found if isinstance(found, tuple) else [found], strict=True):
        if edge and gradient is not None:
            leaf = edge.variable
            gradient = gradient.sum_to_size(leaf.shape).to(leaf.dtype)
            totals[id(leaf)] = totals[id(leaf)] + gradient if id(leaf) in totals else gradient
    return [totals.get(id(leaf)) for leaf in leaves]


@contextlib.contextmanager
def own_autograd(pack: Callable[[torch.Tensor], Any]) -> Iterator[None]:
    """On this thread, replace the caller's saved-tensor hooks by `pack`, and ignore tangents."""
    with contextlib.ExitStack() as stack:
        autograd: Any = torch._C._autograd
        if autograd._saved_tensors_hooks_is_enabled():  # else there are none
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x))
        stack.enter_context(torch.autograd.forward_ad._set_fwd_grad_enabled(False))
        yield
