"""Replaces the operators that take a mask by those that take its positions.

    x[mask]             x[positions]            positions : i64[%n], where the data decides %n
    x[mask] = rows      x[positions] = rows

frontend/selections says what becomes of that size. Each function returns NotImplemented to leave
the call as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.frontend.selections import making
from tritongrad.frontend.trace.tracer import active, type_of
from tritongrad.ir import build

aten = torch.ops.aten
Indices = Sequence[Tensor | None]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8) and index.ndim > 0


def _positions(mask: Tensor) -> Tensor:
    tracer = active()
    positions = making.positions_of(build.cast(tracer.read(mask), torch.bool))
    return tracer.wrap(positions, mask.device)


def _by_positions(x: Tensor, indices: Indices) -> tuple[Tensor, list[Tensor | None]]:
    """`x`, with the axes of each mask flattened to one, and `indices` with positions for masks."""
    found = list(indices)
    for axis, mask in enumerate(indices):
        if mask is not None and _is_mask(mask):
            if mask.shape != x.shape[axis : axis + mask.ndim]:
                shapes = f"{list(mask.shape)} does not match that of the tensor {list(x.shape)}"
                raise IndexError(f"The shape of the mask {shapes} at index {axis}")
            x, found[axis] = x.flatten(axis, axis + mask.ndim - 1), _positions(mask)
    return x, found


def _index(x: Tensor, indices: Indices) -> Any:
    return aten.index(*_by_positions(x, indices)) if any(map(_is_mask, indices)) else NotImplemented


def _index_put(x: Tensor, indices: Indices, rows: Tensor, accumulate: bool = False) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    if not making.is_selected(type_of(rows).shape):
        given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
        (axis, mask), sizes = given[0], type_of(rows).shape
        after = x.ndim - axis - mask.ndim  # how many axes follow the selected one
        is_repeated = rows.ndim <= after or sizes[-1 - after] == 1
        if len(given) > 1 or not is_repeated or (set(sizes) <= {1} and not accumulate):
            return NotImplemented  # it has a rule, or it needs a count that only torch can check
    table, positions = _by_positions(x, indices)
    with active().paused():
        shape = aten.index(table, positions).shape
    while rows.ndim > len(shape) and type_of(rows).shape[0] == 1:
        rows = rows[0]
    return aten.index_put(table, positions, rows.expand(shape), accumulate).reshape(x.shape)


def _nonzero(x: Tensor) -> Any:
    if not x.ndim:
        return NotImplemented
    positions, columns = _positions(x if x.dtype == torch.bool else x != 0), []
    for size in reversed(x.shape[1:]):
        columns.append(positions % size)
        positions = positions // size
    return torch.stack([positions, *columns[::-1]], 1) if columns else positions[:, None]


def _masked_select(x: Tensor, mask: Tensor) -> Any:
    x, spread = torch.broadcast_tensors(torch.atleast_1d(x), mask)
    return _index(x, [spread]) if mask.dtype == torch.bool else NotImplemented


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    """Only for a `source` that was selected by the same mask, and so is sure to be long enough."""
    if not making.is_selected(type_of(source).shape) or mask.dtype != torch.bool:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    if type_of(source).numel != making.count_of(active().read(mask)):
        return NotImplemented
    return _index_put(x, [mask], source.flatten())


BY_POSITIONS: dict[Any, Callable[..., Any]] = {
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten.nonzero.default: _nonzero,
    aten.masked_select.default: _masked_select,
    aten.masked_scatter.default: _masked_scatter,
}
