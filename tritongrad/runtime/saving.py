"""What a call keeps for backward, and how that stands up to whatever happens in between."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tritongrad import torch_internals

if TYPE_CHECKING:
    from tritongrad.runtime.differentiable import Backward
    from tritongrad.runtime.nodes import Call

Held = tuple[Any, Any, int]  # an input, a tensor that has its version, and that version

_COPIED_BYTES = 64 << 10  # a larger copy would take a noticeable part of a call's time
_MODIFIED = "modified by an inplace operation"  # torch's words, which users search for


def hold(inputs: Sequence[Any], residuals: list[Any], dropped: Collection[int]) -> list[Held]:
    """Keep the inputs, to run the function again. To save them would forbid harmless writes.

    The history of a `dropped` one is not this call's to keep alive. Nor is a tensor itself kept if
    it may get a history: after `x += f(x)` each would keep the other.

    This also replaces the `residuals` that cannot be saved as they are.
    """
    held: list[Held] = []
    for i, x in enumerate(inputs):
        if type(x) is int:
            held.append((x, x, torch_internals.NO_VERSION))
            continue
        if (version := torch_internals.version(x)) == torch_internals.NO_VERSION:
            _replace_inference_tensors(residuals)
        if not x.requires_grad:
            held.append((data := x.detach(), data, version))
        elif x.is_leaf:
            held.append((x, x, version))
        elif i in dropped:
            held.append((data := x.detach(), data, version))
            _detach(residuals, x)
        else:
            held.append((torch_internals.twin(x), x.detach(), version))
    return held


def _replace_inference_tensors(residuals: list[Any]) -> None:
    """Autograd refuses to save one, and eager may not have needed to."""
    for k, x in enumerate(residuals):
        if isinstance(x, Tensor) and x.is_inference():
            residuals[k] = x.detach().clone()


def _detach(residuals: list[Any], tensor: Tensor) -> None:
    """Those that may hold on to the history of `tensor`."""
    for k, x in enumerate(residuals):
        if x is tensor or (type(x) is not int and torch_internals.is_view(x)):
            residuals[k] = x.detach()


def with_history(x: Tensor) -> Tensor:
    """What `hold` keeps of a tensor that requires grad."""
    return x if x.is_leaf else torch_internals.twin(x)


def are_unchanged(inputs: Sequence[Held]) -> bool:
    return all(torch_internals.version(x) == version for _, x, version in inputs)


def unchanged(inputs: Sequence[Held] | None) -> list[Any]:
    if inputs is None or not are_unchanged(inputs):
        raise RuntimeError(
            "create_graph=True runs a compiled function again from its inputs, but they have been "
            f"freed by an earlier backward, or {_MODIFIED}"
        )
    return [x for x, _, _ in inputs]


def copy_borrowed(residuals: list[Any], borrowed: Sequence[int]) -> None:
    """Those at `borrowed` lie in memory that the caller may write to."""
    for k in borrowed:
        if not isinstance(x := residuals[k], int) and x.nbytes <= _COPIED_BYTES:
            residuals[k] = x.detach().clone()


class Saved:
    """The residuals of one node. Most are in torch's care, so that its hooks and checks apply."""

    __slots__ = ("exact", "spared")

    def __init__(self, ctx: Any, residuals: list[Any], exact: Sequence[int]) -> None:
        """No hook may change the integers at `exact`: backward uses them as sizes and indices."""
        self.exact = [(k, residuals[k]) for k in exact] if exact else ()
        # Once a backward has freed the rest: what other results need, with the versions.
        self.spared: dict[int, tuple[Tensor, int]] | None = None
        if exact:
            residuals = [None if isinstance(x, int) else x for x in residuals]
        ctx.to_save = tuple(residuals)  # all that `save_for_backward` does

    def unpack(self, ctx: Any, backward: Backward, call: Call) -> list[Any]:
        """None stands for one that `backward` does not read."""
        if self.spared is not None and all(k in self.spared for k in backward.reads):
            residuals = self._unpack_spared(self.spared, backward)
        else:
            try:
                residuals = [*ctx.saved_tensors]  # if they are freed or written, torch says so
            except RuntimeError as error:
                owner, inputs = call.owner, call.inputs
                if not (owner.saves_results and _MODIFIED in str(error)):
                    raise
                if inputs is None or not are_unchanged(inputs):
                    raise
                return owner.residuals_again([x for _, x, _ in inputs])
        for k, x in self.exact:
            residuals[k] = x
        return residuals

    @staticmethod
    def _unpack_spared(spared: dict[int, tuple[Tensor, int]], backward: Backward) -> list[Any]:
        residuals: list[Any] = [None] * (len(backward.function.params) - len(backward.seeded))
        for k in backward.reads:
            residuals[k], version = spared[k]
            if torch_internals.version(residuals[k]) != version:
                cause = "one of the variables needed for gradient computation has been"
                raise RuntimeError(f"{cause} {_MODIFIED}")
        return residuals

    def free(self, residuals: Sequence[Any], backward: Backward) -> None:
        """Torch is about to free all that was saved. Eager frees only what it went through."""
        kept = backward.spared or ()
        if self.exact:
            self.exact = [(k, x) for k, x in self.exact if k in kept or not getattr(x, "ndim", 0)]
        if not kept:
            self.spared = {}
        elif self.spared is None:
            tensors = [(k, x) for k in kept if isinstance(x := residuals[k], Tensor)]
            self.spared = {k: (x.detach(), torch_internals.version(x)) for k, x in tensors}
        else:
            self.spared = {k: self.spared[k] for k in kept if k in self.spared}
