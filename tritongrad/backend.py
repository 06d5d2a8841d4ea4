"""`torch.compile(model, backend="tritongrad")`.

Dynamo's graph is run through the same capture as any function, with torch's control-flow operators
replaced by ours. So the gradient is always ours, and so is the eager fallback.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tritongrad.compat.torch.torch_autograd import SET_GRAD_ENABLED
from tritongrad.compat.torch.torch_dynamo import math_function
from tritongrad.compat.torch.torch_operators import HigherOrderOperator
from tritongrad.control_flow import cond, recompute, scan, while_loop
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.frontend.python.calls import number_rules
from tritongrad.frontend.trace.sizes import same_size
from tritongrad.frontend.trace.tracer import current
from tritongrad.ir import Location
from tritongrad.options import Options, unknown

Fn = Callable[..., Any]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Fn:
    """`mode` and `options` are those of `tritongrad.compile`."""
    known = [field.name for field in dataclasses.fields(Options)]
    for name in (options or {}).keys() - known:
        raise unknown("option of the tritongrad backend", name, known)
    chosen = Options(**{"mode": mode, **(options or {})})
    # Dynamo passes a Python float that has varied as a tensor, which the graph reads with .item().
    placeholders = module.graph.find_nodes(op="placeholder")
    is_number = [
        bool(x.users) and all(user.target == "item" for user in x.users) for x in placeholders
    ]
    # It passes symbolic sizes as ints too. Reading those from the tensors keeps them symbolic.
    examples = [x.meta.get("example_value") for x in placeholders]
    shapes = {i: x.shape for i, x in enumerate(examples) if isinstance(x, Tensor)}
    axes = [(i, axis, size) for i, shape in shapes.items() for axis, size in enumerate(shape)]
    origins = [next((at for *at, size in axes if same_size(size, x)), None) for x in examples]
    compiled = CompiledFunction(_SizedGraph(module, origins), chosen)
    for i, shape in shapes.items():
        compiled.shapes.expect(f"args[{i}]", [n if isinstance(n, int) else None for n in shape])
    for i, x in enumerate(examples):
        if is_number[i] or isinstance(x, torch.SymInt | torch.SymFloat):
            compiled.shapes.numbers.expect(f"args[{i}]")

    def run(*args: Any) -> Any:
        kinds = zip(args, is_number, origins, strict=True)
        return compiled(*(None if at else x.item() if number else x for x, number, at in kinds))

    return run


class _Graph:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.__name__ = module, "graph"

    def __call__(self, *args: Any) -> Any:
        return _Interpreter(self.module).run(*args)


class _SizedGraph(_Graph):
    def __init__(self, module: fx.GraphModule, origins: Sequence[Sequence[int] | None]) -> None:
        """An argument with an origin is the size of that (argument, axis)."""
        super().__init__(module)
        self.origins = origins

    def __call__(self, *args: Any) -> Any:
        pairs = zip(args, self.origins, strict=True)
        return super().__call__(*(args[at[0]].shape[at[1]] if at else x for x, at in pairs))


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False  # the user's exceptions propagate unchanged

    def run_node(self, n: fx.Node) -> Any:
        tracer = current()
        if tracer is None:
            return super().run_node(n)
        outer = tracer.pinned_location
        if frames := re.findall(r'File "(.*)", line (\d+)', n.meta.get("stack_trace") or ""):
            tracer.pinned_location = Location(frames[-1][0], int(frames[-1][1]))
        result = super().run_node(n)
        tracer.pinned_location = outer
        if isinstance(result, Tensor):
            tracer.name(result, n.name)
        return result

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        return _Graph(found) if isinstance(found, fx.GraphModule) else found

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target == "item" and not isinstance(args[0], Tensor):
            return args[0]
        return super().call_method(target, args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, HigherOrderOperator):
            if target.name() in _OPERATORS:
                return _OPERATORS[target.name()](*args, **kwargs)
            args = tuple(x.module if isinstance(x, _Graph) else x for x in args)
        number = number_rules.call(math_function(target) or target, args, kwargs)
        return super().call_function(target, args, kwargs) if number is NotImplemented else number


def _while_loop(
    cond_fn: Fn, body_fn: Fn, carries: Sequence[Any], closed_over: Sequence[Any]
) -> Any:
    return while_loop(
        lambda *state: cond_fn(*state, *closed_over),
        lambda *state: body_fn(*state, *closed_over),
        tuple(carries),
    )


def _scan(
    body: Fn, init: Sequence[Any], xs: Sequence[Any], closed_over: Sequence[Any] = ()
) -> list[Any]:
    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = list(body(*carry, *x, *closed_over))
        return results[: len(init)], results[len(init) :]

    carry, ys = scan(step, list(init), list(xs))
    return [*carry, *ys]


def _associative_scan(
    combine: Fn, xs: Sequence[Tensor], closed_over: Sequence[Any]
) -> list[Tensor]:
    def step(*args: Any) -> list[Any]:
        return list(combine(*args)) * 2

    rest = _scan(step, [x[0] for x in xs], [x[1:] for x in xs], closed_over)[len(xs) :]
    return [torch.cat([x[:1], tail]) for x, tail in zip(xs, rest, strict=True)]


def _switch(index: Any, branches: Sequence[Fn], operands: Sequence[Any]) -> Any:
    if len(branches) == 1:
        return branches[0](*operands)
    return cond(
        index <= 0, branches[0], lambda *args: _switch(index - 1, branches[1:], args), operands
    )


def _checkpoint(body: Fn, *args: Any, **options: Any) -> Any:
    return recompute(body)(*args)


class _TracedFunction(torch.autograd.Function):
    """A user's `autograd.Function`, from the two graphs that Dynamo made of it."""

    @staticmethod
    def forward(ctx: Any, forward: Fn, backward: Fn, constant: Sequence[int], *args: Any) -> Any:
        outputs, saved = forward(*args)
        ctx.rule, ctx.others = backward, [None if isinstance(x, Tensor) else x for x in saved]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in saved))
        ctx.mark_non_differentiable(*(outputs[i] for i in constant))
        return tuple(outputs) if isinstance(outputs, list | tuple) else outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        saved = [
            other if x is None else x
            for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)
        ]
        return None, None, None, *ctx.rule(*gradients, *saved)


def _autograd_function(
    forward: Fn, backward: _Graph, *args: Any, non_differentiable_idx: Sequence[int], **_: Any
) -> Any:
    # Dynamo switches gradients off in the backward graph, which would cut a second derivative.
    for node in backward.module.graph.find_nodes(op="call_function", target=SET_GRAD_ENABLED):
        backward.module.graph.erase_node(node)
    return _TracedFunction.apply(forward, backward, non_differentiable_idx, *args)


_OPERATORS: dict[str, Fn] = {
    "cond": cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda body, xs, closed_over: tuple(_scan(body, [], xs, closed_over)),
    "associative_scan": _associative_scan,
    "switch": _switch,
    "tag_activation_checkpoint": _checkpoint,
    "autograd_function_apply": _autograd_function,
}
