"""What a captured call hands back: results of the IR, and how Python values are made of them."""

from __future__ import annotations

import types
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongrad.errors import CaptureError
from tritongrad.frontend import replay, templates
from tritongrad.frontend.containers import PLAIN
from tritongrad.frontend.memory import Storage
from tritongrad.frontend.python_state import Snapshot
from tritongrad.frontend.staging import lists
from tritongrad.frontend.staging.numbers import Number
from tritongrad.frontend.tracer import Tracer
from tritongrad.ir import Value, build
from tritongrad.torch_internals import pytree


class View(NamedTuple):
    """How a returned tensor lies in memory that it shares with an input or another result."""

    base_strides: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_detached: bool


class Returned(NamedTuple):
    """A tensor that the call returns: an input or a result of the IR, or a view of one."""

    is_input: bool
    position: int
    view: View | tuple[int, ...] | None  # a tuple permutes the axes
    device: torch.device


class Unwrapped(NamedTuple):
    """A Python value that the call returns, and the tensors that it is made from."""

    parts: Sequence[Returned]
    make: Callable[..., Any]


class Existing(NamedTuple):
    """An object that was there before the call. The guard fetches it, after the tensors."""

    position: int


class Outputs:
    def __init__(self, tracer: Tracer, result: Any, state: Snapshot) -> None:
        self.tracer = tracer
        self.objects: list[int] = []
        leaves, self.structure = self.flatten(result, state)
        leaves = [tracer.fake(x) if isinstance(x, Tensor) else x for x in leaves]
        self.values: list[Value] = []
        self.inputs = {
            tracer.alias(x.fake).storage: i for i, x in enumerate(tracer.inputs.values())
        }
        leaves = [*map(self.unwrapped, leaves)]
        tensors = {id(x): x for x in leaves if isinstance(x, Tensor)}
        self.sharers = Counter(tracer.alias(x).storage for x in tensors.values())
        self.bases: dict[Storage, int] = {}
        returned = {key: self.returned(x) for key, x in tensors.items()}
        self.leaves = [returned.get(id(x), x) for x in leaves]
        self.written = [i for storage, i in self.inputs.items() if storage.is_written]
        self.values += [storage.value for storage in self.inputs if storage.is_written]

    def flatten(self, result: Any, state: Snapshot) -> tuple[list[Any], Any]:
        """Most results are trees of tensors, which are quicker to rebuild than a template."""

        def is_computed(x: Any) -> bool:
            return isinstance(x, Tensor | Number) or lists.has_runs(x)

        def existed(x: Any) -> bool:
            return not isinstance(x, Tensor | tuple | type) and state.position_of(x) is not None

        def is_leaf(x: Any) -> bool:
            return is_computed(x) or existed(x)

        writes = replay.take_writes(state)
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
        if isinstance(leaf, Number):
            return Unwrapped([self.laid_out(leaf.tensor())], Tensor.item)
        if not lists.has_runs(leaf):
            return leaf
        run = lists.dense(leaf)
        return Unwrapped(
            [*map(self.laid_out, run.rows)], partial(lists.unpack, type(leaf), run.form)
        )

    def add(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def returned(self, tensor: Tensor) -> Returned:
        alias = self.tracer.alias(tensor)
        storage, steps = alias.storage, {op.name for op in alias.chain}
        if not storage.is_input and any(tensor is leaf for leaf in self.tracer.new_leaves):
            cause = "the function returns a tensor that it made require grad"
            raise CaptureError(cause, "Return it detached, or make it outside and pass it in.")
        is_shared = storage.is_input or self.sharers[storage] > 1
        is_known = all(
            map(
                self.tracer.sizes.is_known,
                (*tensor.shape, *storage.strides, tensor.storage_offset()),
            )
        )
        if not is_shared or not is_known or steps & {"gather", "extern"}:
            return self.laid_out(tensor)
        if not storage.is_input and storage not in self.bases:
            self.bases[storage] = self.add(storage.value)
        offset = int(tensor.storage_offset())
        view = View(
            storage.strides, tensor.shape, tensor.stride(), offset, "stop_gradient" in steps
        )
        position = (self.inputs if storage.is_input else self.bases)[storage]
        return Returned(storage.is_input, position, view if steps else None, tensor.device)

    def laid_out(self, tensor: Tensor) -> Returned:
        """A result of its own, computed in the order that it has in memory when run eagerly."""
        value, order = self.tracer.alias(tensor).read(), range(tensor.ndim)
        is_known = all(map(self.tracer.sizes.is_known, (*tensor.shape, *tensor.stride())))
        if not is_known or tensor.is_contiguous() or 0 in tensor.stride():
            return Returned(False, self.add(value), None, tensor.device)
        by_stride = sorted(order, key=lambda axis: -tensor.stride()[axis])
        position = self.add(build.transpose(value, by_stride))
        return Returned(False, position, tuple(map(by_stride.index, order)), tensor.device)
