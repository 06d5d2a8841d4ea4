"""Expresses views and in-place writes in the IR, which is pure.

A `Storage` holds the present SSA value of one block of memory. An `Alias` describes one tensor: its
storage, and the chain of view ops from the storage's value to the tensor's.

    Python                  IR
    head = x[:2]            %head = slice %x [0:2]
    head += 1               %new = add %head, 1
                            %x2 = concat %new, (slice %x [2:])      the storage now holds %x2
    y = head * 2            %head2 = slice %x2 [0:2]
                            %y = mul %head2, 2

A write runs the chain backwards, to get the storage's new value. A read of a view runs the chain
again if the storage has changed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from tritongrad.errors import CaptureError
from tritongrad.ir import Dim, Op, Value, build, extern
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import is_differentiable

# Views of complex tensors are externs. For each, the operator that writes through it.
_COMPLEX_VIEWS = {
    "aten.slice.Tensor": "aten.slice_scatter.default",
    "aten.select.int": "aten.select_scatter.default",
    "aten.diagonal.default": "aten.diagonal_scatter.default",
}


@dataclass(eq=False)
class Scope:
    """The function, or one region of it, while it is being traced."""

    parent: Scope | None = None
    index: Value | None = None  # the loop's index, if this is a loop's body
    is_open: bool = True  # whether it is still being traced
    ops: list[Op] = field(default_factory=list)  # what it has emitted so far
    touched: set[Storage] = field(default_factory=set)  # used here, or in a region inside
    # For each outer storage that is written here: its value at the start, and at the end.
    before: dict[Storage, Value] = field(default_factory=dict)
    after: dict[Storage, Value] = field(default_factory=dict)
    invalidated: dict[Storage, CaptureError] = field(default_factory=dict)  # see `Storage`

    @property
    def indices(self) -> list[Value]:
        """The indices of the enclosing loops, innermost first, including this scope's own."""
        found, scope = [], cast(Scope | None, self)
        while scope:
            found += [scope.index] if scope.index else []
            scope = scope.parent
        return found


@dataclass(eq=False)
class Storage:
    """One block of memory, as eager PyTorch would have it."""

    value: Value  # its present contents
    scope: Scope  # that made it
    strides: tuple[int, ...]  # as eager PyTorch would lay it out
    is_input: bool = False
    is_read_only: bool = False  # a leaf that requires grad: autograd forbids recorded writes
    is_written: bool = False
    has_new_history: bool = False  # whether autograd has recorded one of those writes
    # `detach` gives the same memory a second autograd history, and each history has a `Storage`.
    # They all share this list of them, which is empty until the first `detach`.
    detached_aliases: list[Storage] = field(default_factory=list)
    # The storages that may be the same memory in eager mode, depending on the data. For example, a
    # loop that runs no iteration returns its initial tensor.
    may_alias: set[Storage] = field(default_factory=set)
    # Set once one of those is written. Reading this storage then raises it.
    invalidation: CaptureError | None = None
    refuse_write: Callable[[], Any] | None = None  # if set, such a write calls this at once

    def note_aliased_rows(self) -> None:
        """This storage holds a list's items as rows, and two items may be one tensor in eager mode.

        It then may alias itself, so that a write to one row invalidates the others.
        """
        self.may_alias.add(self)

    @property
    def has_aliased_rows(self) -> bool:
        return self in self.may_alias


@dataclass(eq=False)
class Alias:
    """One tensor: a whole storage, or a view of one."""

    storage: Storage
    scope: Scope
    base: Value | None = None  # the storage's value when `view` was taken of it
    view: Value | None = None  # the view's value at that time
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
        """The chain, emitted again on the storage's present value if that has changed."""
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
    """A write that autograd does not see: the value is `new`, but the gradient goes to `old`."""
    if not is_differentiable(old.dtype):
        return new
    identity = build.region(lambda _, gradient: [gradient], [old.type] * 2)
    return build.emit("custom_gradient", [new, old], [old.type], attrs, [identity])[0]


def before_unrecorded_writes(value: Value) -> Value:
    """The value that gets the gradient of `value`, and that autograd takes for the same tensor."""
    while (op := value.made_by("custom_gradient")) and len(op.operands) == 2:
        if "function" in op.attrs or op.regions[0].results[0] is not op.regions[0].params[1]:
            break
        value = op.operands[1]
    return value


def _write_through(view: Op, new: Value) -> Value:
    """The operand of the op `view`, after `new` has been written to its result."""
    old, attrs = view.operands[0], view.attrs
    match view.name:
        case "identity":
            return new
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
    """`old`, with `new` at the positions `start::step` along `axis`."""
    length = old.shape[axis]
    if step > 1:
        inside = build.constant(True, new.type.with_dtype(torch.bool))
        mask, padded = (build.unslice(x, axis, start, step, length) for x in (inside, new))
        return build.select(mask, padded, old)
    end = start + new.shape[axis]
    head, tail = build.narrow(old, axis, 0, start), build.narrow(old, axis, end, length - end)
    return build.concat([head, new, tail], axis)
