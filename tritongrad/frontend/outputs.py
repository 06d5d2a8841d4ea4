"""Turns the result of a captured call into results of the IR, and a recipe to rebuild it.

    return {"y": y, "first": y[0], "n": len(x)}

Here the IR returns `y` alone. The recipe's leaves are `Returned` (that result), `Returned` with a
`View` of it, and, if the length of `x` is symbolic, `Measured`.
"""

from __future__ import annotations

import itertools
import types
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.errors import CaptureError
from tritongrad.frontend.inner_gradients import effects
from tritongrad.frontend.phis import broadcasts, tensor_attributes
from tritongrad.frontend.python.values import abstract_values, lists, optionals
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state import replay, templates
from tritongrad.frontend.state.contents import PLAIN
from tritongrad.frontend.state.snapshot import Snapshot
from tritongrad.frontend.trace.aliasing import Storage
from tritongrad.frontend.trace.sizes import SYMBOLIC
from tritongrad.frontend.trace.tracer import Tracer
from tritongrad.ir import Value, build


class Measured(NamedTuple):
    """A symbolic number, which the host computes from the inputs' shapes."""

    position: int


class View(NamedTuple):
    """How a returned tensor lies in memory that it shares with an input or another result."""

    shape: tuple[int | Measured, ...]
    strides: tuple[int | Measured, ...]
    offset: int | Measured
    is_detached: bool
    is_unrecorded: bool = False  # made under no_grad, although torch says that it requires grad


class Returned(NamedTuple):
    """A tensor that the call returns: an input or a result of the IR, or a view of one."""

    is_input: bool
    position: int
    view: View | tuple[int, ...] | None  # a tuple permutes the axes
    device: torch.device
    base_strides: tuple[int | Measured, ...] = ()  # the strides that this result's views assume


class Unwrapped(NamedTuple):
    """A returned Python value that `make` builds from other leaves, such as a loop's list."""

    parts: Sequence[Any]
    make: Callable[..., Any]


class Existing(NamedTuple):
    """A returned object that existed before the call, or a number that the guard computes."""

    position: int


class Outputs:
    """`values` are the IR's results. `structure` rebuilds the Python result from `leaves`."""

    def __init__(self, tracer: Tracer, result: Any, state: Snapshot) -> None:
        self.tracer = tracer
        self.objects: list[int] = []
        self.state = state
        self.sizes: list[Any] = []  # for each `Measured`
        leaves, self.structure = self.flatten(result, state)
        leaves = [tracer.fake(x) if isinstance(x, Tensor) else x for x in leaves]
        self.values: list[Value] = []
        self.inputs = {
            tracer.alias(x.fake).storage: i for i, x in enumerate(tracer.inputs.values())
        }
        leaves = [*map(self.unwrapped, leaves)]
        tensors = {id(x): x for x in leaves if isinstance(x, Tensor)}
        self.tensors = [*tensors.values()]
        self.tensors_by_storage = Counter(map(self.memory_of, tensors.values()))
        self.bases: dict[Storage, int] = {}
        returned = {key: self.with_attributes(x) for key, x in tensors.items()}
        for key, x in tensors.items():
            if effects.is_returned_leaf(tracer, x, tensors.values()):
                returned[key] = Unwrapped([returned[key]], effects.as_leaf)
            if isinstance(x, torch.nn.Parameter) and not tracer.storage(x).is_input:
                make = partial(torch.nn.Parameter, requires_grad=x.requires_grad)
                returned[key] = Unwrapped([returned[key]], make)
        self.leaves = [returned.get(id(x), x) for x in leaves]
        self.written = [i for storage, i in self.inputs.items() if storage.is_written]
        self.unrecorded = [i for x, i in self.inputs.items() if not x.has_new_history]
        for storage in (x for x in self.inputs if x.is_written):
            is_tracked = storage.has_new_history or tracer.tracks_all
            self.add(storage.value if is_tracked else build.stop_gradient(storage.value))

    def flatten(self, result: Any, state: Snapshot) -> tuple[list[Any], Any]:
        """Split `result` into leaves and a structure.

        The structure is a pytree spec where that suffices, since a template is slower to rebuild.
        """

        def is_computed(x: Any) -> bool:
            is_held = isinstance(
                x, (Tensor, SymbolicScalar, abstract_values.OrNone, torch.Size, *SYMBOLIC)
            )
            return is_held or lists.has_segments(x)

        def existed(x: Any) -> bool:
            return not isinstance(x, Tensor | tuple | type) and state.position_of(x) is not None

        def is_leaf(x: Any) -> bool:
            return is_computed(x) or existed(x)

        writes = replay.take_writes(state, self.tracer.scalars.counters)
        leaves, structure = pytree.tree_flatten(result, is_leaf)
        if not writes and all(is_computed(x) or isinstance(x, PLAIN) for x in leaves):
            return leaves, structure
        leaves, template = templates.flatten(replay.after(writes, result), is_leaf)
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, types.CellType):
                cause = "the function returns or stores a closure over variables from outside it"
                raise CaptureError(cause, "Make the closure outside the function.")
            if existed(leaf) and (position := state.position_of(leaf)) is not None:
                leaves[i] = Existing(len(self.objects))
                self.objects.append(position)
        return leaves, template

    def unwrapped(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Size):
            return Unwrapped([*map(self.unwrapped, leaf)], lambda *sizes: torch.Size(sizes))
        if isinstance(leaf, SYMBOLIC) and self.tracer.sizes.is_known(leaf):
            self.sizes.append(leaf)
            return Measured(len(self.sizes) - 1)
        if isinstance(leaf, SymbolicScalar) and leaf.path:
            self.objects.append(self.state.paths.index(leaf.path))
            return Existing(len(self.objects) - 1)
        if isinstance(leaf, (SymbolicScalar, *SYMBOLIC)):
            leaf = SymbolicScalar.lift(leaf)
            number = Unwrapped([self.laid_out(leaf.tensor())], Tensor.item)
            return Unwrapped([number], leaf.numpy_class) if leaf.numpy_class else number
        if isinstance(leaf, abstract_values.OrNone):
            abstract = optionals.returned(leaf)
            parts = [*map(self.laid_out, abstract_values.flatten(leaf, abstract))]
            return Unwrapped(parts, partial(optionals.chosen, abstract))
        if not lists.has_segments(leaf):
            return leaf
        # A list that starts with an argument, as `states = [h]` does, holds that very tensor.
        first = [*itertools.takewhile(bool, map(self.as_input, leaf))]
        segment = lists.dense([*leaf][len(first) :], not self.tracer.staging.has_other_gaps)
        tensor_attributes.refuse_of_items(self.tracer, None, segment.sites)
        effects.refuse_listed_leaves(self.tracer, segment.sites)
        parts = [*map(self.laid_out, segment.rows)]
        for part in parts:  # the caller may use only some of the items
            if (rows := self.values[part.position]).dtype.is_floating_point:
                self.values[part.position] = build.fence(rows, "zeros")
        make = partial(_listed, type(leaf), segment.abstract, len(first))
        if segment.is_set is None:
            return Unwrapped([*first, *parts], make)
        parts = [self.laid_out(segment.is_set), *first, *parts]  # type: ignore[list-item]
        return Unwrapped(parts, partial(_with_gaps, make))

    def as_input(self, x: Any) -> Returned | None:
        if not isinstance(x, Tensor):
            return None
        fake, inputs = self.tracer.fake(x), enumerate(self.tracer.inputs.values())
        return next((Returned(True, i, None, x.device) for i, y in inputs if y.fake is fake), None)

    def add(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def with_attributes(self, tensor: Tensor) -> Returned | Unwrapped:
        """The leaf for `tensor`, with any attributes that the function has set on it."""
        tracer, returned = self.tracer, self.returned(tensor)
        if not (names := sorted(tensor_attributes.names(tracer, tensor))):
            return returned
        values = [tensor_attributes.attribute(tracer, tensor, name) for name in names]
        if not all(isinstance(x, (*PLAIN, Tensor, SymbolicScalar, *SYMBOLIC)) for x in values):
            cause = "the function returns a tensor with an attribute that is no number or tensor"
            raise CaptureError(cause, "Return that beside the tensor.")
        parts = [self.laid_out(x) if isinstance(x, Tensor) else self.unwrapped(x) for x in values]
        return Unwrapped([returned, *parts], partial(_set_attributes, names))

    def memory_of(self, tensor: Tensor) -> Storage:
        """The storage of `tensor`, or the one it was detached from if it has no new history."""
        storage = self.tracer.alias(tensor).storage
        first = storage.detached_aliases[0] if storage.detached_aliases else storage
        is_view = first.scope.is_open and not first.invalidation and not tensor.requires_grad
        return first if is_view and not storage.has_new_history else storage

    def returned(self, tensor: Tensor) -> Returned:
        broadcasts.note_shape(self.tracer, tensor)
        alias = self.tracer.alias(tensor)
        storage, steps = self.memory_of(tensor), {op.name for op in alias.chain}
        if storage is not alias.storage:
            steps.add("stop_gradient")
        is_shared = storage.is_input or self.tensors_by_storage[storage] > 1
        layout = (*tensor.shape, *storage.strides, offset := tensor.storage_offset())
        is_known = all(map(self.tracer.sizes.is_known, layout))
        for index in self.tracer.scalars.indices if is_shared and "gather" in steps else ():
            index.concretize()  # at a constant index, it can be returned as a view
        if not is_shared or not is_known or steps & {"gather", "extern"}:
            return self.laid_out(tensor)
        # The view is made by `as_strided`, which spreads a gradient over elements that coincide.
        if steps and storage.is_input and tensor.requires_grad:
            source = [*self.tracer.inputs.values()][self.inputs[storage]]
            if _may_overlap_itself(source.real):
                return self.laid_out(tensor)
        if not storage.is_input and storage not in self.bases:
            self.bases[storage] = self.add(storage.value)
        parts = storage.strides, tensor.shape, tensor.stride()
        base, shape, strides = (tuple(map(self.unwrapped, part)) for part in parts)
        is_cut, is_tracked = "stop_gradient" in steps, tensor.requires_grad
        view = View(
            shape, strides, self.unwrapped(offset), is_cut and not is_tracked, is_cut and is_tracked
        )
        position = (self.inputs if storage.is_input else self.bases)[storage]
        return Returned(storage.is_input, position, view if steps else None, tensor.device, base)

    def laid_out(self, tensor: Tensor) -> Returned:
        """Add `tensor` as a result of its own, with its axes in eager mode's memory order."""
        value, order = self.tracer.alias(tensor).read(), range(tensor.ndim)
        # Use the example strides. Comparing symbolic ones would add guards, and no value depends on
        # the layout.
        strides = [self.tracer.sizes.example(stride) for stride in tensor.stride()]
        long = [strides[axis] for axis in order if value.shape[axis] != 1]
        if long == sorted(long, reverse=True) or 0 in (*strides, *value.shape):
            return Returned(False, self.add(value), None, tensor.device)
        by_stride = sorted(order, key=lambda axis: -strides[axis])
        position = self.add(build.transpose(value, by_stride))
        return Returned(False, position, tuple(map(by_stride.index, order)), tensor.device)


def _listed(cls: type, abstract: Any, count: int, *parts: Tensor) -> Any:
    """Rebuild a loop's list. The first `count` parts are items, and the others are stacked rows."""
    items = zip(*map(_items, parts[count:]), strict=True)
    return cls(
        [
            *parts[:count],
            *(abstract_values.unflatten(abstract, iter(tensors), None) for tensors in items),
        ]
    )


def _with_gaps(make: Callable[..., Any], is_set: Tensor, *parts: Tensor) -> Any:
    """The list that `make` builds, with None in the slots that were never assigned."""
    items = make(*parts)
    flags = [True] * (len(items) - len(is_set)) + is_set.tolist()
    return type(items)(x if flag else None for x, flag in zip(items, flags, strict=True))


def _items(rows: Tensor) -> Sequence[Tensor]:
    """Split `rows` into tensors that can be written in place, unlike the views from `unbind`."""
    if rows.ndim == 1 or not rows.numel():
        return [item.clone() for item in rows.unbind()]
    # Autograd would not notice a write to an item, so the items must not share memory with a tape.
    return (rows.clone() if rows.requires_grad else rows).flatten(0, 1).unsafe_split(rows.shape[1])


def _set_attributes(names: Sequence[str], tensor: Tensor, *values: Any) -> Tensor:
    vars(tensor).update(zip(names, values, strict=True))
    return tensor


def _may_overlap_itself(x: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
