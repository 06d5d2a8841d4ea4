"""An IR function, split into a forward and the backwards that autograd may ask for.

There is a backward for each set of results that have a cotangent. `nodes.py` runs them.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.driver.autograd.composable import Composable
from tritongrad.driver.autograd.wiring import Wirings
from tritongrad.driver.critical_section import compiled_once
from tritongrad.driver.executable import Executable
from tritongrad.driver.program_store import Compiler
from tritongrad.ir import Function
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.derivatives import (
    first_order_edges,
    read_by_custom_gradients,
    sent_edges,
)
from tritongrad.ir.types import dtype_kind
from tritongrad.passes.autodiff import nan_masking
from tritongrad.passes.autodiff.aliased_residuals import (
    aliased_residuals,
    exposes_no_more,
    survives_the_same_writes,
)
from tritongrad.passes.autodiff.connectivity.connections import Connections
from tritongrad.passes.autodiff.connectivity.reachable_inputs import members
from tritongrad.passes.autodiff.connectivity.result_dependences import result_dependences
from tritongrad.passes.autodiff.partition import Linearized
from tritongrad.passes.optimize.dead_code import eliminate_dead_code
from tritongrad.passes.optimize.sparse_gradients import sparse_tables


class Backward(NamedTuple):
    function: Function  # (residuals, cotangents) -> gradients
    executable: Executable
    seeded: Sequence[int]  # which of the given cotangents it takes
    computed: Sequence[int]  # the parameters whose gradients it returns
    zero: Sequence[int]  # the parameters that get zeros rather than None, as in eager
    reads: Sequence[int]  # the residuals that it needs, other than sizes
    # The residuals to keep afterwards, for results that share no work with it. None: no such
    # result.
    kept: Collection[int] | None


class Differentiable:
    def __init__(
        self,
        function: Function,
        wrt: Sequence[int],
        compiler: Compiler,
        volatile: Collection[int] = (),
        zero_means_unused: bool = False,
    ) -> None:
        """Runs the passes up to forward's optimised IR. Nothing is lowered yet.

        Args:
            wrt: the positions of the parameters to differentiate by.
            volatile: the parameters whose memory the caller may write to before backward.
            zero_means_unused: see `transpose`.
        """
        self._masks_zeros = zero_means_unused
        self.function, self.compiler, self.wrt = function, compiler, wrt
        self.sparse = sparse_tables(function)
        # What requires grad is read from the function as captured, as eager would see it.
        connections = Connections(function, wrt)
        prepared = compiler.passes.prepare(function, connections.function)
        masks = connections.on_any_run().masks
        self.reached = [*members(functools.reduce(operator.or_, masks, 0))]
        # Forward returns the function's results, then those that `connections` adds, and then the
        # residuals.
        self.result_count = len(masks)
        self.tracked = [*map(bool, masks), *[False] * (len(prepared.results) - self.result_count)]
        self.linearized = None
        if self.reached:
            is_safe = functools.partial(exposes_no_more, len(function.results))
            if compiler.target.is_asynchronous or compiler.target.tuning.cpu_saves_results:
                is_safe = functools.partial(survives_the_same_writes, function, wrt, volatile)
            self.linearized = compiler.passes.differentiate(prepared, self.reached, is_safe)
        forward = self.linearized.forward if self.linearized else prepared
        self.forward = Executable(
            forward, compiler, read=range(self.result_count, len(self.tracked))
        )
        residuals = self.forward.function.results[len(self.tracked) :]
        exposed = aliased_residuals(function, wrt, self.forward.function, len(self.tracked))
        # `saving.py` treats these residuals specially.
        self.integer_residuals = [k for k, x in enumerate(residuals) if dtype_kind(x.dtype) == "i"]
        self.volatile_residuals = [k for k, i in exposed.inputs if i in volatile]
        self.read_by_custom_backward = read_by_custom_gradients(function).difference(self.reached)
        self.result_residuals = exposed.results
        self.copies_results = False  # until the caller has shown that it writes to them
        self.result_dependences = result_dependences(function, self.tracked)
        self.wirings = Wirings(connections, wrt, compiler.device)
        # The arguments of `_transposed` that each backward was made with.
        self._origins: dict[Function, tuple[Sequence[bool], Sequence[int]]] = {}
        self.backward_of = compiled_once(self._compile_backward)
        self.higher_order = compiled_once(self._compile_higher_order)
        self.transformable = compiled_once(self._compile_transformable)

    def residuals_again(self, inputs: Sequence[Any]) -> list[Any]:
        """Run forward again. The caller has written to a result that is also a residual.

        It will probably do so after every call, so from now on such residuals are copied.
        """
        self.copies_results = True
        with torch.no_grad():
            return self.forward(self.forward.parameters.conformed(inputs))[len(self.tracked) :]

    def usual_backward(self) -> Backward | None:
        """The one in which every result that requires grad has a cotangent, if there is any."""
        results = self.wirings.widest.tracked
        return self.backward_of(results, None) if results else None

    def _compile_backward(
        self, with_cotangent: Sequence[int], wanted: Sequence[int] | None
    ) -> Backward:
        """The backward from the results at `with_cotangent` to the `wanted` parameters, or to all.

        A result without a cotangent is left out, since zeros in its place could give 0 * inf.
        """
        assert self.linearized
        given = [j in with_cotangent for j in range(len(self.tracked))]
        results = [*itertools.compress(self.function.results, given)]
        sent = dataflow.sources(self.function.ops, results, sent_edges)
        wanted = [i for i in wanted or self.reached if self.function.params[i] in sent]
        function, gradients = self._transposed(self.linearized, given, wanted)
        self._origins[function] = given, wanted
        sparse = [position for position, i in enumerate(gradients) if i in self.sparse]
        count = len(self.linearized.residuals)
        cotangents = range(count, len(function.params))
        executable = Executable(function, self.compiler, sparse, cotangents=cotangents)
        seeded = [n for n, j in enumerate(with_cotangent) if j in self.linearized.active]
        flat = dataflow.sources(self.function.ops, results, first_order_edges)
        zero = [i for i in wanted if i not in gradients and self.function.params[i] in flat]
        parameters = executable.parameters
        reads = [k for k in parameters.used if k < count and k not in parameters.sizes]
        kept = self.linearized.residuals_to_keep(given)
        return Backward(function, executable, seeded, gradients, zero, reads, kept)

    def _transposed(
        self, linearized: Linearized, given: Sequence[bool], wanted: Sequence[int]
    ) -> tuple[Function, list[int]]:
        """A backward function, and those of the `wanted` parameters whose gradients it returns."""
        function, reached = self.compiler.passes.backward(linearized, given, self._masks_zeros)
        gradients = {self.reached[i]: x for i, x in zip(reached, function.results, strict=True)}
        if gradients.keys() - wanted:
            gradients = {i: x for i, x in gradients.items() if i in wanted}
            function = Function(function.params, function.ops, [*gradients.values()], function.name)
            function = eliminate_dead_code(function)
        return function, [*gradients]

    def assemble(
        self, backward: Backward, args: list[Any], shape: Callable[[int], Sequence[int]]
    ) -> list[Tensor]:
        """Run `backward`. The gradients of `sparse=True` tables come as sparse tensors."""
        executable, count = backward.executable, len(backward.computed)
        results = executable(executable.parameters.conformed(args))
        gradients, seen = results[:count], set()
        if count > 1:  # autograd may keep each as a `.grad` and add to it, so none may share memory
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

    def _from_inputs(self, backward: Function) -> Function:
        """`backward` as a function of the inputs and the cotangents, to be differentiated again."""
        assert self.linearized
        if unshifted := self.linearized.unshifted:
            function, _ = self._transposed(unshifted, *self._origins[backward])
            return unshifted.backward_from_inputs(function)
        return self.linearized.backward_from_inputs(backward)

    def _compile_higher_order(self, backward: Function, wrt: tuple[int, ...]) -> Differentiable:
        function, zero_means_unused = self._from_inputs(backward), nan_masking.is_used_in(backward)
        return Differentiable(function, wrt, self.compiler, zero_means_unused=zero_means_unused)

    def _compile_transformable(self, backward: Function) -> Composable:
        return Composable(self._from_inputs(backward), self.compiler)


def _sparse(indices: Tensor, rows: Tensor, shape: Any, unused: set[int]) -> Tensor:
    """A sparse gradient. Padding and untaken branches leave rows of zeros at the indices `unused`.
    Those are dropped, or `SparseAdam` would update them.
    """
    kept = rows.ne(0).any(1) | ~torch.isin(indices, indices.new_tensor([*unused]))
    return torch.sparse_coo_tensor(indices[kept][None], rows[kept], shape, check_invariants=False)
