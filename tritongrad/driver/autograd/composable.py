"""An IR function under `torch.func` transforms and forward-mode autograd.

Transforms nest, and an inner one hides which inputs an outer one differentiates by. So nothing is
decided in advance, and only the inputs are saved. Each derivative is compiled when it is asked for,
as another `Composable` that starts from those inputs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.driver.arguments import measured
from tritongrad.driver.autograd import batches
from tritongrad.driver.autograd.wiring import Wirings
from tritongrad.driver.critical_section import compiled_once
from tritongrad.driver.executable import Executable
from tritongrad.driver.program_store import Compiler
from tritongrad.ir import Function, dims
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.derivatives import gradient_edges
from tritongrad.ir.types import is_differentiable
from tritongrad.passes.autodiff.connectivity.connections import Connections


class Composable:
    def __init__(
        self, function: Function, compiler: Compiler, is_user_function: bool = False
    ) -> None:
        """`is_user_function` is false for a derivative. If it is true, an input that this run's
        results do not depend on gets None for a gradient, as it would eagerly.
        """
        self.compiler, self.captured = compiler, function
        self.function = prepared = compiler.passes.prepare(function)
        wrt = [
            i
            for i, x in enumerate(function.params)
            if is_user_function and is_differentiable(x.dtype)
        ]
        connections = Connections(function, wrt)
        if connections.function is not function:
            prepared = compiler.passes.prepare(function, connections.function)
        self.executable = Executable(prepared, compiler)
        self.wirings = Wirings(connections, wrt, compiler.device) if is_user_function else None
        edges = functools.partial(gradient_edges, forward_mode=True)
        reached = dataflow.sources(function.ops, function.results, edges)
        self.is_reached = [x in reached for x in function.params]
        self.reverse_mode = compiled_once(self._reverse_mode)
        self.forward_mode = compiled_once(self._forward_mode)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if batches.any_batched(inputs):
            return batches.one_by_one(self, inputs)
        pairs = zip(inputs, self.is_reached, strict=True)
        edges = (x.detach() if x.requires_grad and not reached else x for x, reached in pairs)
        return [*_ComposableFunction.apply(self, *edges)[1:]]

    def no_results(self) -> list[Tensor]:
        """The results of a `vmap` over a batch with no entries."""
        results, device = self.function.results, self.compiler.device
        shapes = ([dims.evaluate(size, lambda _: 0) for size in y.shape] for y in results)
        pairs = zip(results, shapes, strict=True)
        return [torch.zeros(0, *shape, dtype=y.dtype, device=device) for y, shape in pairs]

    def _reverse_mode(
        self, wrt: tuple[int, ...], given: tuple[bool, ...]
    ) -> tuple[Composable, list[int], list[int], list[tuple[int, int]]]:
        """The vector-Jacobian product by the parameters at `wrt`, where `given` says which results
        have a cotangent.

        Returns a function from (inputs, sizes, cotangents) to gradients, the results whose
        cotangents it takes, the inputs whose gradients it returns, and the (cotangent, axis) of
        each size.
        """
        linearized = self.compiler.passes.differentiate(self.function, wrt)
        backward, reached = self.compiler.passes.backward(linearized, given)
        vjp = Composable(linearized.backward_from_inputs(backward), self.compiler)
        seeded = [i for i in linearized.active if given[i]]
        return vjp, seeded, [wrt[i] for i in reached], linearized.data_dependent_axes(backward)

    def _forward_mode(self, wrt: tuple[int, ...]) -> tuple[Composable, list[int]]:
        """A function from (inputs, tangents at `wrt`) to tangents, and which results have one."""
        function, active = self.compiler.passes.forward_mode(self.captured, wrt)
        return Composable(function, self.compiler), active


class _ComposableFunction(torch.autograd.Function):
    @staticmethod
    def forward(owner: Composable, *inputs: Tensor) -> tuple[Any, ...]:
        """The wiring of this run, if it is known, and then the results."""
        args = owner.executable.parameters.conformed(inputs)  # a hook may have changed them
        count, wirings = len(owner.function.results), owner.wirings
        results = owner.executable(args, owned=count)
        wiring = wirings and (wirings.static or wirings.select(args, results[count:]))
        return wiring, *results[:count]

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        ctx.owner, ctx.wiring = inputs[0], output[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.shapes = [y.shape for y in output[1:]]

    @staticmethod
    def backward(ctx: Any, _: None, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, given = ctx.saved_tensors, tuple(g is not None for g in cotangents)
        wrt = tuple(i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed)
        vjp, seeded, reached, axes = ctx.owner.reverse_mode(wrt, given)
        seeds: list[Any] = [cotangents[i] for i in seeded]
        found = vjp([*inputs, *measured(seeds, axes), *seeds]) if reached else ()
        gradients = dict(zip(reached, found, strict=True))
        if ctx.wiring:
            gradients = ctx.wiring.only_reached(gradients, [j for j, g in enumerate(given) if g])
        return None, *map(gradients.get, range(len(inputs)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        owner, inputs = ctx.owner, ctx.saved_tensors
        wrt = tuple(
            i
            for i, t in enumerate(tangents)
            if t is not None and (t.is_floating_point() or t.is_complex())
        )
        jvp, active = owner.forward_mode(wrt)
        found = dict(
            zip(active, jvp([*inputs, *(tangents[i] for i in wrt)]) if active else (), strict=True)
        )
        for i, y in enumerate(owner.function.results):
            if i not in found and y.dtype.is_floating_point:
                found[i] = torch.zeros(ctx.shapes[i], dtype=y.dtype, device=owner.compiler.device)
        return None, *map(found.get, range(len(owner.function.results)))

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], owner: Composable, *inputs: Tensor) -> Any:
        """One call for each entry of the batch, which is enough for Jacobians."""
        calls = [
            owner(
                [
                    x if axis is None else x.select(axis, i)
                    for x, axis in zip(inputs, axes[1:], strict=True)
                ]
            )
            for i in range(info.batch_size)
        ]
        outputs = [*map(torch.stack, zip(*calls, strict=True))] if calls else owner.no_results()
        return (None, *outputs), (None, *[0] * len(outputs))
