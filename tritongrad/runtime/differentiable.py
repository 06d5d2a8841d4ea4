"""An IR function as a node of torch's autograd graph."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad import torch_internals
from tritongrad.ir import Function, flow
from tritongrad.ir.derivatives import gradient_edges
from tritongrad.passes.optimize.sparse import sparse_tables
from tritongrad.runtime.executable import Compiler, Executable, compiled_once


class Backward(NamedTuple):
    function: Function
    executable: Executable
    computed: Sequence[int]  # the parameters whose gradients it returns
    zero: Sequence[int]  # those that get zeros, and not None, as they would eagerly


class Differentiable:
    """A function, compiled together with its gradient by the parameters at `wrt`."""

    def __init__(self, function: Function, wrt: Sequence[int], compiler: Compiler) -> None:
        self.compiler, self.wrt = compiler, wrt
        self.sparse = sparse_tables(function)
        # Which results require grad is read from the function as captured, as eager would see it.
        self.function, prepared = function, compiler.passes.prepare(function)
        tracked = flow.dependents(function.ops, [function.params[i] for i in wrt], gradient_edges)
        self.tracked = [result in tracked for result in function.results]
        self.linearized = None
        if any(self.tracked):
            self.linearized = compiler.passes.differentiate(prepared, wrt)
        self.forward = Executable(
            self.linearized.forward if self.linearized else prepared, compiler
        )
        self.backward = compiled_once(self._compile_backward)
        self.higher_order = compiled_once(self._compile_higher_order)

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        if not self.wrt:  # autograd has nothing to follow
            return owned(self.forward(inputs), inputs)
        if self.linearized is None:
            with torch.no_grad():
                return owned(self.forward(inputs), inputs)
        if not torch.is_grad_enabled():  # the function turns gradients on itself
            with torch.enable_grad():
                return self(inputs)
        outputs: Sequence[Tensor] = TritongradFunction.apply(self, *inputs)
        return outputs

    def _compile_backward(self, given: tuple[bool, ...]) -> Backward:
        """A result without a cotangent is left out: zeros for it could make 0 * inf."""
        assert self.linearized
        function, reached = self.compiler.passes.backward(self.linearized, given)
        computed = [self.wrt[i] for i in reached]
        sparse = [position for position, i in enumerate(computed) if i in self.sparse]
        executable = Executable(function, self.compiler, sparse)
        results = itertools.compress(self.function.results, given)
        connected = flow.sources(self.function.ops, results, gradient_edges)
        zero = [i for i in self.wrt if i not in computed and self.function.params[i] in connected]
        return Backward(function, executable, computed, zero)

    def assemble(
        self, backward: Backward, results: list[Tensor], shapes: Sequence[Any]
    ) -> list[Tensor]:
        """The gradients, with those of `sparse=True` tables as sparse tensors."""
        gradients, indices = results[: len(backward.computed)], results[len(backward.computed) :]
        seen = set()
        for position, gradient in enumerate(
            gradients
        ):  # autograd keeps each as a `.grad`, to add to
            if (storage := torch_internals.storage_id(gradient)) in seen:
                gradients[position] = gradient.clone()
            seen.add(storage)
        found = dict(zip(backward.executable.split, indices, strict=True))
        for position, i in enumerate(backward.computed):
            if position in found:
                shape, unused = shapes[i], {0, *self.sparse[i]}
                gradients[position] = _sparse(found[position], gradients[position], shape, unused)
            elif i in self.sparse:
                gradients[position] = gradients[position].to_sparse(1)
        return gradients

    def _compile_higher_order(
        self, given: tuple[bool, ...], wrt: tuple[int, ...]
    ) -> Differentiable:
        assert self.linearized
        function = self.linearized.from_inputs(self.backward(given).function)
        return Differentiable(function, wrt, self.compiler)


def _sparse(indices: Tensor, rows: Tensor, shape: Any, unused: set[int]) -> Tensor:
    """Padding and untaken branches leave rows of zeros at `unused`, which Adam would step."""
    kept = rows.ne(0).any(1) | ~torch.isin(indices, indices.new_tensor([*unused]))
    return torch.sparse_coo_tensor(indices[kept][None], rows[kept], shape, check_invariants=False)


def measured(seeds: Sequence[Tensor], axes: Sequence[tuple[int, int]]) -> list[Tensor]:
    return [torch.full((), seeds[i].shape[axis], device=seeds[i].device) for i, axis in axes]


def owned(results: Sequence[Any], others: Sequence[Tensor | int]) -> list[Tensor]:
    """Results that the caller may write to: dense, and sharing memory with nothing else."""
    seen, outputs = {torch_internals.storage_id(x) for x in others if not isinstance(x, int)}, []
    for x in results:
        if (storage := torch_internals.storage_id(x)) in seen or not x.is_contiguous():
            x = x.clone(memory_format=torch.contiguous_format)
        else:
            seen.add(storage)
        outputs.append(x.detach() if torch_internals.is_view(x) else x)
    return outputs


class TritongradFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: Differentiable, *inputs: Any) -> tuple[Tensor, ...]:
        results = owner.forward(inputs)
        outputs, residuals = (
            owned(results[: len(owner.tracked)], inputs),
            results[len(owner.tracked) :],
        )
        ctx.set_materialize_grads(False)
        if not all(owner.tracked):
            untracked = (x for x, t in zip(outputs, owner.tracked, strict=True) if not t)
            ctx.mark_non_differentiable(*untracked)
        ctx.save_for_backward(*[None if isinstance(x, int) else x for x in residuals])
        ctx.owner, ctx.sizes = owner, [x if isinstance(x, int) else None for x in residuals]
        # Only create_graph=True reads these. Saving them would forbid writes that eager allows.
        ctx.inputs = [*map(_held, inputs)]
        ctx.shapes = [getattr(x, "shape", None) for x in inputs]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        owner: Differentiable = ctx.owner
        assert owner.linearized
        residuals = [
            size if x is None else x for x, size in zip(ctx.saved_tensors, ctx.sizes, strict=True)
        ]
        given = tuple(g is not None for g in cotangents)
        seeds = [plain(g) for i in owner.linearized.active if (g := cotangents[i]) is not None]
        backward = owner.backward(given)
        if torch.is_grad_enabled():
            sizes = measured(seeds, owner.linearized.open_axes(backward.function))
            args = [*_unchanged(ctx.inputs), *sizes, *seeds]
            wrt = tuple(i for i, x in enumerate(args) if getattr(x, "requires_grad", False))
            computed = owner.higher_order(given, wrt)(args)
        else:
            computed = owner.assemble(
                backward, backward.executable([*residuals, *seeds]), ctx.shapes
            )
        if not torch_internals.backward_retains_graph():
            ctx.inputs = None
        gradients = dict(zip(backward.computed, computed, strict=True))
        for i in backward.zero:
            dtype = owner.function.params[i].dtype
            gradients[i] = torch.zeros(ctx.shapes[i], dtype=dtype, device=owner.compiler.device)
            gradients[i] = gradients[i].to_sparse(1) if i in owner.sparse else gradients[i]
        return None, *map(gradients.get, range(len(owner.function.params)))


def plain(gradient: Tensor) -> Tensor:
    """A kernel needs real memory, which sparse and lazily negated or zero tensors lack."""
    if gradient.layout != torch.strided:
        return gradient.to_dense()
    return gradient.clone() if torch_internals.is_lazy(gradient) else gradient


def _held(x: Any) -> tuple[Any, Any, int]:
    """An input, a tensor with its version, and that version.

    It is not `x` itself if that may be written: after `x += f(x)` each would keep the other alive.
    """
    if isinstance(x, int) or (x.requires_grad and x.is_leaf):
        return x, x, torch_internals.version(x)
    data = x.detach()
    return torch_internals.twin(x) if x.requires_grad else data, data, torch_internals.version(x)


def _unchanged(inputs: Sequence[tuple[Any, Any, int]] | None) -> list[Tensor]:
    if inputs is None or any(torch_internals.version(x) != version for _, x, version in inputs):
        raise RuntimeError(
            "create_graph=True runs a compiled function again from its inputs, but they have been "
            "freed by an earlier backward, or modified by an inplace operation"
        )
    return [x for x, _, _ in inputs]
