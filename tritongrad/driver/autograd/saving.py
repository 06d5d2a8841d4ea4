"""What a call keeps for backward, and how that survives writes, hooks and partial backwards."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, TypeGuard

from torch import Tensor

from tritongrad.compat.torch import torch_autograd, torch_errors, torch_tensors
from tritongrad.driver.arguments import dense_copy
from tritongrad.driver.autograd.differentiable import Backward, Differentiable
from tritongrad.ir import Dim
from tritongrad.passes.autodiff.aliased_residuals import COPIED_BYTES

# An input, an alias that shares its version counter, and its version at the time of the call.
HeldInput = tuple[Any, Any, int]


def hold(inputs: Sequence[Any], residuals: list[Any], dropped: Collection[int]) -> list[HeldInput]:
    """Keep the inputs, in case the function must run again, as for `create_graph=True`.

    They are not saved through autograd, which would then forbid harmless writes to them. A non-leaf
    is kept as an alias, or after `x += f(x)` the tensor and the node would keep each other alive.
    The inputs at `dropped` are kept without their history, as this call has no edge to it.

    This also replaces the `residuals` that cannot be saved as they are.
    """
    held: list[HeldInput] = []
    for i, x in enumerate(inputs):
        if type(x) is int:
            held.append((x, x, torch_tensors.NO_VERSION))
            continue
        if (version := torch_tensors.version(x)) == torch_tensors.NO_VERSION:
            _replace_inference_tensors(residuals)
        if not x.requires_grad:
            held.append((data := x.detach(), data, version))
        elif x.is_leaf:
            held.append((x, x, version))
        elif i in dropped:
            held.append((data := x.detach(), data, version))
            _detach(residuals, x)
        else:
            held.append((torch_tensors.unsafe_alias(x), x.detach(), version))
    return held


def _replace_inference_tensors(residuals: list[Any]) -> None:
    """Clone them. Autograd cannot save an inference tensor, and eager may not have needed to."""
    for k, x in enumerate(residuals):
        if isinstance(x, Tensor) and x.is_inference():
            residuals[k] = x.detach().clone()


def _detach(residuals: list[Any], tensor: Tensor) -> None:
    """Detach the residuals that may keep the history of `tensor` alive: itself, and any view."""
    for k, x in enumerate(residuals):
        if x is tensor or (type(x) is not int and torch_tensors.is_view(x)):
            residuals[k] = x.detach()


def with_history(x: Tensor) -> Tensor:
    """What `hold` keeps of a tensor that requires grad."""
    return x if x.is_leaf else torch_tensors.unsafe_alias(x)


def are_unchanged(inputs: Sequence[HeldInput] | None) -> TypeGuard[Sequence[HeldInput]]:
    return inputs is not None and all(
        torch_tensors.version(x) == version for _, x, version in inputs
    )


def unchanged(inputs: Sequence[HeldInput] | None) -> list[Any]:
    if not are_unchanged(inputs):
        raise RuntimeError(
            "create_graph=True runs a compiled function again from its inputs, but they have been "
            f"freed by an earlier backward, or {torch_errors.MODIFIED_IN_PLACE}"
        )
    return [x for x, _, _ in inputs]


def is_small(nbytes: Dim) -> bool:
    """Whether `copy_volatile` is sure to copy a residual of this size."""
    return isinstance(nbytes, int) and nbytes <= COPIED_BYTES


def copy_volatile(residuals: list[Any], volatile: Sequence[int]) -> None:
    """Copy the small ones among the residuals that lie in memory that the caller may write to."""
    for k in volatile:
        if not isinstance(x := residuals[k], int) and x.nbytes <= COPIED_BYTES:
            residuals[k] = dense_copy(x.detach())


def copy_results(residuals: list[Any], positions: Sequence[int]) -> None:
    for k in positions:
        if not isinstance(x := residuals[k], int):
            residuals[k] = dense_copy(x.detach())


def _modified() -> RuntimeError:
    cause = "one of the variables needed for gradient computation has been"
    return RuntimeError(f"{cause} {torch_errors.MODIFIED_IN_PLACE}")


class SavedResiduals:
    """The residuals of one node. Most are saved through autograd, so its hooks and checks apply."""

    __slots__ = ("integers", "kept", "watched")

    def __init__(self, ctx: Any, residuals: list[Any], owner: Differentiable) -> None:
        integers = owner.integer_residuals  # sizes and indices, so they are kept from hooks
        # Autograd checks no versions under hooks, though a hook may keep a result's own memory.
        # For each such residual: its position, its version counter, its version and its address.
        self.watched: Sequence[tuple[int, Tensor, int, int]] = ()
        if owner.result_residuals and torch_autograd.has_saved_tensor_hooks():
            self.watched = [
                (k, torch_tensors.version_counter(x), torch_tensors.version(x), x.data_ptr())
                for k in owner.result_residuals
                if isinstance(x := residuals[k], Tensor)
            ]
        self.integers = [(k, residuals[k]) for k in integers] if integers else ()
        # After a backward from only some results: what the others need, with the versions.
        self.kept: dict[int, tuple[Tensor, int]] | None = None
        if integers:
            residuals = [None if isinstance(x, int) else x for x in residuals]
        ctx.to_save = tuple(residuals)  # all that `save_for_backward` does

    def unpack(
        self,
        ctx: Any,
        backward: Backward,
        owner: Differentiable,
        inputs: Sequence[HeldInput] | None,
    ) -> list[Any]:
        """The residuals, for `backward`. One that it does not read may be None."""
        try:
            if self.kept is not None and all(k in self.kept for k in backward.reads):
                residuals = self._unpack_kept(self.kept, backward)
            else:
                residuals = [*ctx.saved_tensors]  # if they are freed or written, torch says so
                for k, counter, version, address in self.watched:
                    if torch_tensors.version(counter) != version and (
                        are_unchanged(inputs) or residuals[k].data_ptr() == address
                    ):
                        raise _modified()
        except RuntimeError as error:
            is_written = owner.result_residuals and torch_errors.is_modified_in_place(error)
            if not is_written or not are_unchanged(inputs):
                raise
            return owner.residuals_again([x for _, x, _ in inputs])
        for k, x in self.integers:
            residuals[k] = x
        return residuals

    @staticmethod
    def _unpack_kept(kept: dict[int, tuple[Tensor, int]], backward: Backward) -> list[Any]:
        residuals: list[Any] = [None] * (len(backward.function.params) - len(backward.seeded))
        for k in backward.reads:
            residuals[k], version = kept[k]
            if torch_tensors.version(residuals[k]) != version:
                raise _modified()
        return residuals

    def free(self, residuals: Sequence[Any], backward: Backward) -> None:
        """Call this just before autograd frees all that was saved.

        Eager frees only what backward went through, so the residuals of unrelated results are kept.
        """
        kept = backward.kept or ()
        if self.integers:
            self.integers = [
                (k, x) for k, x in self.integers if k in kept or not getattr(x, "ndim", 0)
            ]
        if not kept:
            self.kept = {}
        elif self.kept is None:
            tensors = [(k, x) for k in kept if isinstance(x := residuals[k], Tensor)]
            self.kept = {k: (x.detach(), torch_tensors.version(x)) for k, x in tensors}
        else:
            self.kept = {k: self.kept[k] for k in kept if k in self.kept}
