"""An IR function, compiled together with its gradient."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tritongrad import torch_internals
from tritongrad.ir import Function, flow
from tritongrad.ir.derivatives import first_order_edges, read_by_custom_gradients, sent_edges
from tritongrad.ir.ops import kind
from tritongrad.passes.autodiff import masking
from tritongrad.passes.autodiff.connections import Connections
from tritongrad.passes.autodiff.exposure import exposure
from tritongrad.passes.autodiff.feeding import feeding
from tritongrad.passes.autodiff.reach import members
from tritongrad.passes.optimize.dead_code import eliminate_dead_code
from tritongrad.passes.optimize.sparse import sparse_tables
from tritongrad.runtime import nodes
from tritongrad.runtime.composable import Composable
from tritongrad.runtime.executable import Compiler, Executable, compiled_once
from tritongrad.runtime.wiring import Wirings

if TYPE_CHECKING:
    from tritongrad.runtime.revisions import Watch


class Backward(NamedTuple):
    function: Function  # (residuals, cotangents) -> gradients
    executable: Executable
    seeded: Sequence[int]  # which of the cotangents that have arrived it takes
    computed: Sequence[int]  # the parameters whose gradients it returns
    zero: Sequence[int]  # those that get zeros, and not None, as they would eagerly
    reads: Sequence[int]  # the residuals that it needs, other than sizes
    spared: Collection[int] | None  # the residuals of the results that it has nothing to do with


class Differentiable:
    def __init__(
        self,
        function: Function,
        wrt: Sequence[int],
        compiler: Compiler,
        volatile: Collection[int] = (),
        masks_zeros: bool = False,
    ) -> None:
        """The gradient is by the parameters at `wrt`. Those at `volatile` may be written later.

        For `masks_zeros`, see `transpose`.
        """
        self._masks_zeros = masks_zeros
        self.function, self.compiler, self.wrt = function, compiler, wrt
        self.sparse = sparse_tables(function)
        # What requires grad is read from the function as captured, as eager would see it.
        connections = Connections(function, wrt)
        prepared = compiler.passes.prepare(function, connections.function)
        masks = connections.on_any_run().masks
        self.reached = [*members(functools.reduce(operator.or_, masks, 0))]
        self.count = len(masks)  # of its own results, which those of `connections` follow
        self.tracked = [*map(bool, masks), *[False] * (len(prepared.results) - self.count)]
        self.linearized = None
        if self.reached:
            self.linearized = compiler.passes.differentiate(prepared, self.reached)
        forward = self.linearized.forward if self.linearized else prepared
        self.forward = Executable(forward, compiler, read=range(self.count, len(self.tracked)))
        residuals = self.forward.function.results[len(self.tracked) :]
        exposed = exposure(function, wrt, self.forward.function, len(self.tracked))
        # These are for `saving.py`.
        self.exact = [k for k, x in enumerate(residuals) if kind(x.dtype) == "i"]
        self.borrowed = [k for k, i in exposed.inputs if i in volatile]
        self.second_order = read_by_custom_gradients(function).difference(self.reached)
        self.saves_results = bool(exposed.results)
        self.feeding = feeding(function, self.tracked)
        self._wirings = Wirings(connections, wrt, compiler.device)
        self.backward_of = compiled_once(self._compile_backward)
        self.higher_order = compiled_once(self._compile_higher_order)
        self.transformable = compiled_once(self._compile_transformable)

    def __call__(self, inputs: Sequence[Any], watch: Watch | None = None) -> list[Tensor]:
        if not self.wrt:  # autograd has nothing to follow
            return self.forward(inputs, self.count)
        was_enabled = torch.is_grad_enabled()
        try:
            torch_internals.SET_GRAD_ENABLED(False)  # a `with` would take ten times as long
            results = self.forward(inputs, self.count)
            if not self.linearized:
                return results[: self.count]
            wiring = self._wirings.settled
            if not wiring:
                wiring = self._wirings.select(inputs, results[self.count : len(self.tracked)])
            torch_internals.SET_GRAD_ENABLED(True)  # the function may turn gradients on itself
            return nodes.record(self, wiring, inputs, results, watch)
        finally:
            torch_internals.SET_GRAD_ENABLED(was_enabled)

    def residuals_again(self, inputs: Sequence[Any]) -> list[Any]:
        """For when the caller has written to a result that is a residual too."""
        with torch.no_grad():
            return self.forward(self.forward.parameters.conformed(inputs))[len(self.tracked) :]

    def backward(self) -> Backward:
        """The usual one, in which every result has a cotangent."""
        return self.backward_of(tuple(itertools.compress(range(self.count), self.tracked)), None)

    def _compile_backward(self, arrived: Sequence[int], wanted: Sequence[int] | None) -> Backward:
        """From the results at `arrived` to the parameters that are `wanted`, or else to all.

        A result without a cotangent is left out: zeros for it could make 0 * inf.
        """
        assert self.linearized
        given = [j in arrived for j in range(len(self.tracked))]
        function, reached = self.compiler.passes.backward(self.linearized, given, self._masks_zeros)
        gradients = {self.reached[i]: x for i, x in zip(reached, function.results, strict=True)}
        results = [*itertools.compress(self.function.results, given)]
        sent = flow.sources(self.function.ops, results, sent_edges)
        wanted = [i for i in wanted or self.reached if self.function.params[i] in sent]
        if gradients.keys() - wanted:
            gradients = {i: x for i, x in gradients.items() if i in wanted}
            function = Function(function.params, function.ops, [*gradients.values()], function.name)
            function = eliminate_dead_code(function)
        sparse = [position for position, i in enumerate(gradients) if i in self.sparse]
        executable = Executable(function, self.compiler, sparse)
        seeded = [n for n, j in enumerate(arrived) if j in self.linearized.active]
        flat = flow.sources(self.function.ops, results, first_order_edges)
        zero = [i for i in wanted if i not in gradients and self.function.params[i] in flat]
        parameters, count = executable.parameters, len(self.linearized.residuals)
        reads = [k for k in parameters.used if k < count and k not in parameters.sizes]
        spared = self.linearized.spared(given)
        return Backward(function, executable, seeded, [*gradients], zero, reads, spared)

    def assemble(
        self, backward: Backward, args: list[Any], shape: Callable[[int], Sequence[int]]
    ) -> list[Tensor]:
        """Run `backward`. The gradients of `sparse=True` tables come as sparse tensors."""
        executable, count = backward.executable, len(backward.computed)
        results = executable(executable.parameters.conformed(args))
        gradients, seen = results[:count], set()
        if count > 1:  # autograd keeps each as a `.grad`, to add to
            for position, gradient in enumerate(gradients):
                if (storage := gradient.untyped_storage()) in seen:
                    gradients[position] = gradient.clone()
                seen.add(storage)
        if not self.sparse:
            return gradients
        found = dict(zip(executable.split, results[count:], strict=True))
        for position, i in enumerate(backward.computed):
            if position in found:
                rows, unused = gradients[position], {0, *self.sparse[i]}
                gradients[position] = _sparse(found[position], rows, shape(i), unused)
            elif i in self.sparse:
                gradients[position] = gradients[position].to_sparse(1)
        return gradients

    def _compile_higher_order(self, backward: Function, wrt: tuple[int, ...]) -> Differentiable:
        assert self.linearized
        function, masks_zeros = self.linearized.from_inputs(backward), masking.is_used_in(backward)
        return Differentiable(function, wrt, self.compiler, masks_zeros=masks_zeros)

    def _compile_transformable(self, backward: Function) -> Composable:
        assert self.linearized
        return Composable(self.linearized.from_inputs(backward), self.compiler)


def _sparse(indices: Tensor, rows: Tensor, shape: Any, unused: set[int]) -> Tensor:
    """Padding and untaken branches leave rows of zeros at `unused`, which Adam would step."""
    kept = rows.ne(0).any(1) | ~torch.isin(indices, indices.new_tensor([*unused]))
    return torch.sparse_coo_tensor(indices[kept][None], rows[kept], shape, check_invariants=False)
