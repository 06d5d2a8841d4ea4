"""`squeeze()` of a selection, which in eager code drops that axis if it has exactly one entry.

A compiled program keeps the axis. Many calls cannot tell a first axis of size 1 from none:

    rows = on.nonzero().squeeze()
    h[rows] = torch.tanh(h[rows] @ w)       the same either way
    h[rows].sum(0)                          a call in which `rows` has one entry is refused here

From a `squeeze` on, every tensor of that size is taken to be one that may have lost its axis.
"""

from __future__ import annotations

import functools
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.errors import CaptureError
from tritongrad.frontend.events import recording, untaken_branches
from tritongrad.frontend.selections.making import is_selected
from tritongrad.frontend.trace.tracer import Tracer, active
from tritongrad.ir import Dim, Shape, Value, build
from tritongrad.ir.nodes import current_block

SQUEEZES = torch.squeeze, Tensor.squeeze, Tensor.squeeze_

_TENSOR: Any = Tensor
_FACTS = Tensor.numel, Tensor.nelement, _TENSOR.dtype.__get__, _TENSOR.device.__get__
_TAKE_A_0D_INDEX = (
    *("index_select", "index_fill", "index_fill_"),
    *("index_add", "index_add_", "index_copy", "index_copy_"),
)
_REDUCTIONS = "sum", "mean", "max", "min", "any", "all", "norm"
_ON_THE_LAST_AXIS = "linear", "matmul", "layer_norm", "gru_cell", "lstm_cell", "rnn_tanh_cell"
_ALONG_AN_AXIS = "cat", "softmax", "log_softmax", "sum", "mean"
_ELEMENTWISE = "dropout", "detach", "float", "to", "long", "truediv", "rsub", "invert", "and", "or"


def note_squeeze(input: Any, *axes: Any, **by_name: Any) -> None:
    """Note the selections whose axis a `squeeze` would drop."""
    shape, named = _shape(input), pytree.tree_leaves([axes, by_name])
    for axis, size in enumerate(shape):
        if is_selected([size]) and (not named or axis in named or axis - len(shape) in named):
            active().selections.squeezed.add(size)


def note_call(tracer: Tracer, func: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Check the size if the call, which has just been recorded, could tell that an axis is gone."""
    known = tracer.selections
    if not (given := _affected([args, kwargs])):
        return
    made = _affected(result)
    is_first = not any(known.squeezed.intersection(_shape(x)[1:]) for x in (*given, *made))
    if not is_first or any(map(_is_stale, given)) or not _is_same(func, args, kwargs, given, made):
        _require_other_than_one(size for x in given for size in _shape(x))
    elif func is Tensor.__getitem__ and made:
        base = tracer.storage(tracer.fake(args[0]))
        known.single_rows[tracer.storage(made[0])] = base, base.value


def note_results(tracer: Tracer, results: Sequence[Value]) -> None:
    """Python sees the shape of what the function returns or prints."""
    if tracer.selections.squeezed:
        shown = (hole.value for event in tracer.events.found for hole in event.holes)
        sizes = [size for x in (*results, *shown) for size in x.shape]
        with recording.allowed(tracer, True):
            _require_other_than_one(n for n in sizes if tracer.sizes.are_visible([n], tracer.scope))


def _shape(x: Any) -> Shape:
    return tuple(map(active().sizes.dim, x.shape)) if active().is_traced(x) else ()


def _affected(tree: Any) -> list[Tensor]:
    """The tensors in `tree` that have an axis which eager code may have dropped."""
    squeezed = active().selections.squeezed
    return [x for x in pytree.tree_leaves(tree) if squeezed.intersection(_shape(x))]


def _is_stale(x: Tensor) -> bool:
    """A 0-d index gives a view, which shows later writes to the tensor that it is from."""
    base, value = active().selections.single_rows.get(active().storage(x), (None, None))
    return base is not None and base.value is not value


def _is_same(
    func: Any, args: Any, kwargs: Any, given: Sequence[Tensor], made: Sequence[Tensor]
) -> bool:
    """Whether the call gives the same values without the first axis of any of those `given`."""
    name = getattr(func, "__name__", "")
    if func in _FACTS or func in SQUEEZES:
        return True
    if func is Tensor.dim:  # torch's cells add the axis if it is missing, and drop it again
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        return torch.nn.RNNCellBase.__module__ in callers
    if name in ("__getitem__", "__setitem__", *_TAKE_A_0D_INDEX):
        return bool(args) and not _affected(args[0]) and _is_plain_index(name, args)
    if name in _REDUCTIONS and len(args) == 1 and kwargs.get("dim") is None:
        return not made
    if not made:
        return False
    if name in ("view", "reshape", "flatten"):  # to one axis, which both then have
        return given[0].ndim == made[0].ndim == 1
    has_rows = all(x.ndim > 1 for x in given)
    if name in _ALONG_AN_AXIS:
        axis = args[1] if len(args) > 1 else kwargs.get("dim")
        return has_rows and type(axis) is int and axis == -1
    if name in _ON_THE_LAST_AXIS:
        return has_rows
    # A 0-d tensor counts for less in the promotion of types.
    dtypes = {x.dtype for x in pytree.tree_leaves([args, kwargs]) if isinstance(x, Tensor)}
    writes = kwargs.get("inplace") or "out" in kwargs
    return _is_elementwise(name) and (has_rows or len(dtypes) == 1) and not writes


def _is_plain_index(name: str, args: Any) -> bool:
    """Whether the selection's axis stands for the same axis of the table as a 0-d index would."""
    if name in _TAKE_A_0D_INDEX:
        return True
    items = args[1] if type(args[1]) is tuple else [args[1]]
    tensors = [x for x in items if isinstance(x, Tensor) and x.ndim]
    is_leading = not any(x is None or x is ... or type(x) in (slice, list) for x in items[:-1])
    are_rows = all(x.ndim == 1 and x.dtype == torch.int64 for x in tensors)
    return is_leading and are_rows and len(_affected(items)) == len(tensors) > 0


@functools.cache
def _is_elementwise(name: str) -> bool:
    if name in _REDUCTIONS or (name.endswith("_") and not name.endswith("__")):  # as in `add_`
        return False
    name = name.strip("_")
    packet: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = (getattr(packet, x) for x in packet.overloads()) if callable(packet) else ()
    return name in _ELEMENTWISE or any(torch.Tag.pointwise in x.tags for x in overloads)


def _require_other_than_one(sizes: Iterable[Dim]) -> None:
    known, block = active().selections, current_block.get()
    for size in dict.fromkeys(sizes):
        if size in known.squeezed and known.checks.get(size) not in block:
            error = CaptureError(
                "a selection with one entry loses its axis to `squeeze`, and that matters here",
                "Name the axis to drop, as in `nonzero().squeeze(1)`.",
            )
            if not recording.is_possible():
                raise error
            untaken_branches.refuse_if(build.equal(build.size(size), 1), True, error)
            known.checks[size] = block[-1]
