"""Packed sequences, as a padded batch and a mask.

The rows of a packed sequence are those of the padded batch, step by step, without the padding:

    on = arange(T)[:, None] < lengths           [T, B]
    data, batch_sizes = x[on], on.sum(1)[: lengths.max()]

Both are selections (frontend/selections), which stay padded unless the call returns them. So a
sequence that is packed inside the call never moves. One that is passed in is gathered.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_nn
from tritongrad.frontend.aten.guarded_tensors import guarded_value
from tritongrad.frontend.checks import emit
from tritongrad.frontend.events.untaken_branches import assumes
from tritongrad.frontend.selections import making
from tritongrad.frontend.trace.tracer import active, type_of
from tritongrad.ir import build

_UNSORTED = "`lengths` array must be sorted in decreasing order when `enforce_sorted` is True"


class Steps:
    """Which rows of the padded batch each step of a packed sequence has."""

    def __init__(self, data: Tensor, batch_sizes: Tensor) -> None:
        known = _mask_of(batch_sizes)
        if known is None:
            first: Any = batch_sizes[0]  # torch reads it, under a guard
            rows = torch.arange(first, device=data.device)
            self.on = rows < batch_sizes.to(data.device)[:, None]
        else:
            self.on = known.to(data.device)
        self.count, self.places = data.shape[0], None
        if not making.is_selected(type_of(data).shape[:1]):
            sizes = self.on.sum(1, keepdim=True)
            places = sizes.cumsum(0) - sizes + torch.arange(self.on.shape[1], device=data.device)
            self.places = torch.where(self.on, places, 0)

    def padded(self, data: Tensor, fill: float = 0) -> Tensor:
        if self.places is not None:
            return torch.where(self.on[(..., *[None] * (data.ndim - 1))], data[self.places], fill)
        return data.new_full((*self.on.shape, *data.shape[1:]), fill).index_put((self.on,), data)

    def packed(self, padded: Tensor) -> Tensor:
        if self.places is None:
            return padded[self.on]
        places = self.places.flatten()
        own = torch.where(self.on.flatten(), torch.arange(places.shape[0], device=places.device), 0)
        return padded.flatten(0, 1)[places.new_zeros(self.count).index_add(0, places, own)]


def _mask_of(batch_sizes: Tensor) -> Tensor | None:
    """The mask that the call has made `batch_sizes` from, if it has."""
    tracer = active()
    known = tracer.selections.packed
    return known.get(tracer.alias(batch_sizes).read()) if known else None


def _pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    tracer, xs = active(), input.transpose(0, 1) if batch_first else input
    if not lengths.is_cpu or lengths.ndim != 1:
        raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
    if not xs.numel():
        raise RuntimeError("Cannot pack empty tensors.")
    if len(lengths) != xs.shape[1]:
        raise RuntimeError("Expected `len(lengths)` to be equal to batch_size")
    for holds, message in (
        (lengths > 0, "Length of all samples has to be greater than 0"),
        (lengths[:-1] >= lengths[1:], _UNSORTED),
        (lengths <= xs.shape[0], "a length is greater than that of the padded batch"),
    ):
        emit.require(tracer.read(holds), RuntimeError, message, frozenset())
    on = torch.arange(xs.shape[0], device="cpu")[:, None] < lengths
    batch_sizes, longest = on.sum(1), tracer.read(lengths[0])
    is_full = build.equal(longest, build.size(type_of(xs).shape[0]))
    if not assumes(is_full, "the program needs the longest sequence to fill the padded batch"):
        batch_sizes = making.prefix(batch_sizes, 0, build.apply("max", longest, 0))
    tracer.selections.packed[tracer.alias(batch_sizes).read()] = on
    return xs[on.to(xs.device)], batch_sizes


def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: Any
) -> tuple[Tensor, Tensor]:
    tracer, steps = active(), Steps(data, batch_sizes)
    padded = steps.padded(data, padding_value)
    if not tracer.sizes.is_known(total_length):
        padded = making.view_at(padded, 0, build.iota((tracer.sizes.dim(total_length),)))
    elif total_length <= padded.shape[0]:
        padded = padded[:total_length]
    else:
        more = padded.new_full((total_length - padded.shape[0], *padded.shape[1:]), padding_value)
        padded = torch.cat([padded, more])
    return padded.transpose(0, 1) if batch_first else padded, steps.on.sum(0).cpu()


def _first_batch_size(x: Tensor, index: Any) -> Any:
    """`batch_sizes[0]` as a constant, since the layers use it as a size."""
    if type(index) is not int or index or x.dtype != torch.int64 or x.ndim != 1:
        return NotImplemented
    if (on := _mask_of(x)) is not None:  # no sequence is empty
        return torch.tensor(int(on.shape[1]), device="cpu")
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if torch.nn.RNNBase.__module__ not in callers:
        return NotImplemented
    size = guarded_value(active().read(x.select(0, 0)))
    return NotImplemented if size is None else torch.tensor(size, device="cpu")


PACKING: dict[Any, Callable[..., Any]] = {
    torch_nn.PACK_PADDED: _pack,
    torch_nn.PAD_PACKED: _pad,
    Tensor.__getitem__: _first_batch_size,
}
