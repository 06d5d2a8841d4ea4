"""Views and in-place writes, as pure IR.

A `Storage` holds the SSA value of one block of memory. An `Alias` is a tensor: a storage, and the
chain of view ops that leads from its value to the tensor's. A read replays the chain if the storage
has changed. A write runs it backwards to get the storage's new value.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import torch

from tritongrad.errors import CaptureError
from tritongrad.ir import Dim, Op, Value, build, extern
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import is_differentiable

# Even views of complex tensors are left to torch. These write them back.
_COMPLEX_VIEWS = {
    "aten.slice.Tensor": "aten.slice_scatter.default",
    "aten.select.int": "aten.select_scatter.default",
    "aten.diagonal.default": "aten.diagonal_scatter.default",
}


@dataclass(eq=False)
class Scope:
    """The function, or one region of it, while it is being traced."""

    parent: Scope | None = None
    index: Value | None = None  # of a loop
    is_open: bool = True
    touched: set[Storage] = field(default_factory=set)
    # The storages of outer scopes that were written here: their values before, and at the end.
    before: dict[Storage, Value] = field(default_factory=dict)
    after: dict[Storage, Value] = field(default_factory=dict)
    obscured: dict[Storage, CaptureError] = field(default_factory=dict)  # see `unknown_since`

    @property
    def indices(self) -> list[Value]:
        """Of this loop and those around it."""
        found, scope = [], cast(Scope | None, self)
        while scope:
            found += [scope.index] if scope.index else []
            scope = scope.parent
        return found


@dataclass(eq=False)
class Storage:
    value: Value
    scope: Scope
    strides: tuple[int, ...]  # as eager PyTorch would lay it out
    is_input: bool = False
    is_read_only: bool = False  # a leaf that requires grad: autograd forbids recorded writes
    is_written: bool = False
    has_new_history: bool = False  # whether autograd has recorded one of those writes
    # `detach` gives the same memory a second autograd history. Each has a storage; this lists them.
    histories: list[Storage] = field(default_factory=list)
    # Storages that eager PyTorch may or may not have made this very one, depending on the data.
    maybe_same: set[Storage] = field(default_factory=set)
    unknown_since: CaptureError | None = None  # set once one of those has been written

    def note_repeats(self) -> None:
        """These are the rows of a list, and two of its items could be one tensor eagerly.

        So a write to one row obscures the others, as it does all of `maybe_same`.
        """
        self.maybe_same.add(self)

    @property
    def has_repeats(self) -> bool:
        return self in self.maybe_same


@dataclass(eq=False)
class Alias:
    storage: Storage
    scope: Scope
    base: Value | None = None  # the storage's value when `view` was taken of it
    view: Value | None = None
    serial: int = field(default_factory=itertools.count(1).__next__)

    @property
    def is_view(self) -> bool:
        return self.view is not self.base

    @property
    def is_stale(self) -> bool:
        """Whether the storage has been written since the view was taken."""
        return self.is_view and self.base is not self.storage.value

    @property
    def chain(self) -> Sequence[Op]:
        """The ops from `base` to `view`."""
        chain, value = [], self.view
        while value is not self.base:
            assert value and value.op
            chain.append(value.op)
            value = value.op.operands[0]
        return chain[::-1]

    def current_chain(self) -> Sequence[Op]:
        if not self.is_stale:
            return self.chain
        assert self.base
        with build.block() as ops:
            Rewriter({self.base: self.storage.value}).run(self.chain)
        build.insert(*ops)
        return ops

    def read(self) -> Value:
        if self.is_stale:
            return self.current_chain()[-1].result
        return self.view if self.view and self.is_view else self.storage.value

    def updated(self, new: Value) -> Value:
        """The storage's value once `new` has been written to this view of it."""
        for op in reversed(self.current_chain()):
            new = _write_through(op, new)
        return new


def unrecorded_write(old: Value, new: Value, **attrs: bool) -> Value:
    """A write that autograd does not see: the numbers change, and the gradient goes to `old`."""
    if not is_differentiable(old.dtype):
        return new
    identity = build.region(lambda _, gradient: [gradient], [old.type] * 2)
    return build.emit("custom_gradient", [new, old], [old.type], attrs, [identity])[0]


def _write_through(view: Op, new: Value) -> Value:
    old, attrs = view.operands[0], view.attrs
    match view.name:
        case "reshape":
            return build.reshape(new, old.shape)
        case "transpose":
            return build.untranspose(new, attrs["order"])
        case "stop_gradient":
            return unrecorded_write(old, new, **attrs)
        case "gather" if "overlaps" not in attrs:
            return build.scatter("set", old, new, view.operands[1:])
        case "slice":
            return replace_slice(old, new, attrs["axis"], attrs["start"], attrs["step"])
        case "broadcast" if old.type.numel == new.type.numel:
            return build.reshape(new, old.shape)
        case "extern" if attrs["target"] in _COMPLEX_VIEWS:
            args = old, new, *attrs["args"][1:]
            return extern.emit(_COMPLEX_VIEWS[attrs["target"]], args, {}, [old.type])[0]
    raise CaptureError(
        f"cannot write in place through a view made by {attrs.get('target', 'expand or unfold')}",
        "Clone the view before writing to it.",
    )


def replace_slice(old: Value, new: Value, axis: int, start: Dim, step: int) -> Value:
    length = old.shape[axis]
    if step > 1:
        inside = build.constant(True, new.type.with_dtype(torch.bool))
        mask, padded = (build.unslice(x, axis, start, step, length) for x in (inside, new))
        return build.select(mask, padded, old)
    end = start + new.shape[axis]
    head, tail = build.narrow(old, axis, 0, start), build.narrow(old, axis, end, length - end)
    return build.concat([head, new, tail], axis)
