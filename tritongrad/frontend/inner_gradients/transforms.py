"""Captures `torch.func.grad`, `grad_and_value`, `vjp` and `jvp`, each as a `gradients` op.

    Python                          IR
    g = torch.func.grad(f)(x)       %own = identity %x
                                    %y = ...f(%own)...
                                    %g = gradients %y, %one, %own

The function gets a value of its own for each argument, as it gets a wrapper eagerly. So nothing
else can depend on that value, whatever the history of `x`. The errors are those that torch raises.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_transforms
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.errors import CaptureError
from tritongrad.frontend.regions import gradient_requests
from tritongrad.frontend.state.snapshot import read_tree
from tritongrad.frontend.trace.tracer import Tracer, active
from tritongrad.ir import Value, build
from tritongrad.ir.analysis.derivatives import Request, TangentRequest
from tritongrad.ir.types import is_differentiable


class _Call:
    """One call of a transformed function, by the arguments at `positions`."""

    def __init__(
        self,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        positions: Sequence[int],
        has_aux: bool,
    ) -> None:
        tracer = self.tracer = active()
        self.primals, self.primals_spec = _tensors(tuple(args[i] for i in positions), "input")
        with tracer.at_user_line():
            self.wrt = [build.identity(tracer.read(x)) for x in self.primals]
        with torch.enable_grad():
            own = [*map(self.like, self.wrt, self.primals)]
            given = dict(zip(positions, self.primals_spec.unflatten(own), strict=True))
            with _as_leaves(tracer, own):
                output = tracer.callee(func)(*map(given.get, range(len(args)), args), **kwargs)
        if has_aux and not (isinstance(output, tuple) and len(output) == 2):
            raise RuntimeError(
                "output of function f should be a tuple: (output, aux) if has_aux is True"
            )
        output, aux = output if has_aux else (output, None)
        read_tree(aux)
        self.outputs, self.outputs_spec = _tensors(output, "output", is_any_dtype=True)
        with tracer.at_user_line():
            self.ys = [tracer.alias(y).read() for y in self.outputs]
            self.output, self.aux = pytree.tree_map_only(Tensor, self.handed_out, (output, aux))

    def like(self, value: Value, x: Tensor) -> Tensor:
        """A tensor for `value`, laid out as `x` is."""
        with self.tracer.paused():
            strides = torch.empty_like(self.tracer.fake(x)).stride()
        return self.tracer.wrap(value, x.device, strides)

    def handed_out(self, x: Tensor) -> Tensor:
        """A result as the caller gets it. Under `no_grad`, only the transform has recorded it."""
        with self.tracer.paused():
            is_cut = x.requires_grad and not torch.is_grad_enabled()
        return self.like(self.tracer.read(x), x) if is_cut and self.tracer.is_traced(x) else x

    def pull_back(
        self, cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None
    ) -> Any:
        seeds = _matching(cotangents, self.outputs, self.outputs_spec, "cotangents")
        mode = torch.is_grad_enabled() if create_graph is None else create_graph
        with torch.set_grad_enabled(mode), self.tracer.at_user_line():
            request = Request(self.ys, [*map(self.tracer.read, seeds)], self.wrt, self.wrt)
            found = gradient_requests.answer(self.tracer, request, [x.device for x in self.primals])
            return self.primals_spec.unflatten([*map(_or_zeros, found, self.primals)])

    def push_forward(self, tangents: Any, strict: bool) -> Any:
        tracer, seeds = (
            self.tracer,
            _matching(tangents, self.primals, self.primals_spec, "tangents"),
        )
        with tracer.at_user_line():
            request = TangentRequest(self.ys, [*map(tracer.read, seeds)], self.wrt, self.wrt)
            if strict and any(
                request._replace(ys=[y]).reached().isdisjoint(self.wrt) for y in self.ys
            ):
                raise RuntimeError("jvp(f, primals, tangents, strict=True): an output is constant")
            values = map(gradient_requests.as_recorded, request.emit())
            return self.outputs_spec.unflatten([*map(self.like, values, self.outputs)])


@contextlib.contextmanager
def _as_leaves(tracer: Tracer, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Inside the transformed function, its arguments are known to require grad."""
    tracer.new_leaves += tensors
    try:
        yield
    finally:
        tracer.new_leaves[:] = [x for x in tracer.new_leaves if all(x is not y for y in tensors)]


def _tensors(tree: Any, what: str, is_any_dtype: bool = False) -> tuple[list[Tensor], Any]:
    read_tree(tree)
    leaves, spec = pytree.tree_flatten(tree)
    for x in leaves:
        if not isinstance(x, Tensor) or not (is_any_dtype or is_differentiable(x.dtype)):
            cause = f"torch.func has an {what} here that is not a floating-point tensor"
            raise CaptureError(cause, "Pass or return such a value separately.")
    return leaves, spec


def _matching(tree: Any, likes: Sequence[Tensor], spec: Any, what: str) -> list[Tensor]:
    tensors, found = _tensors(tree, "input", is_any_dtype=True)
    if found != spec or any(x.shape != y.shape for x, y in zip(tensors, likes, strict=True)):
        raise RuntimeError(f"Expected the {what} to have the structure and shapes of their primals")
    return [x.to(like.dtype) for x, like in zip(tensors, likes, strict=True)]


def _or_zeros(gradient: Tensor | None, x: Tensor) -> Tensor:
    return torch.zeros_like(x) if gradient is None else gradient


def grad_and_value(
    func: Any, argnums: Any, has_aux: bool, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Any]:
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    positions = [n % len(args) for n in numbers if -len(args) <= n < len(args)]
    if not numbers or len(set(positions)) < len(numbers):
        raise RuntimeError(f"Got argnums={argnums}, but {len(args)} positional inputs")
    call = _Call(func, args, kwargs, positions, has_aux)
    if not isinstance(call.output, Tensor) or call.output.ndim:
        raise RuntimeError("grad_and_value(f)(*args): Expected f(*args) to return a scalar Tensor")
    gradients = call.pull_back(torch.ones_like(call.output))
    value = (call.output, call.aux) if has_aux else call.output
    return gradients if isinstance(argnums, tuple) else gradients[0], value


def grad(
    func: Any, argnums: Any, has_aux: bool, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    gradients, value = grad_and_value(func, argnums, has_aux, args, kwargs)
    return (gradients, value[1]) if has_aux else gradients


def vjp(func: Any, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    call = _Call(func, primals, {}, range(len(primals)), has_aux)
    return (call.output, _PullBack(call), call.aux)[: 2 + has_aux]


class _PullBack:
    """The function that `vjp` returns."""

    def __init__(self, call: _Call) -> None:
        self._call = call.pull_back

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> Any:
        cause = "the function returns or stores the function that torch.func.vjp made"
        raise CaptureError(cause, "Call it inside the compiled function, and return its result.")


def jvp(
    func: Any, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    if not isinstance(primals, tuple):
        raise RuntimeError("jvp(f, primals, tangents): Expected primals to be a tuple.")
    record = active().autograd
    record.forward_levels += 1
    try:
        call = _Call(func, primals, {}, range(len(primals)), has_aux)
    finally:
        record.forward_levels -= 1
    return (call.output, call.push_forward(tangents, strict), call.aux)[: 2 + has_aux]


def _rule(replacement: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> Any:
    return replacement(*args, **kwargs)


# For known_calls.py, by the function of torch's that each replaces.
RULES: dict[Any, Callable[..., Any]] = {
    torch_transforms.GRAD: functools.partial(_rule, grad),
    torch_transforms.GRAD_AND_VALUE: functools.partial(_rule, grad_and_value),
    torch.func.vjp: functools.partial(_rule, vjp),
    torch.func.jvp: functools.partial(_rule, jvp),
}
