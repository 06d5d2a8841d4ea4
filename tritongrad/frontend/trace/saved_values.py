"""Handles writes to memory that eager's backward pass would read.

Autograd saves a tensor's memory for backward, whereas the IR saves its value. The two differ if the
memory is written afterwards. Autograd normally raises an error then, but it misses a write through
`.data`, and a tensor that a custom backward finds outside `saved_tensors`. In those cases eager
computes the gradient from the new contents.

One common case is reproduced. If an op has saved only its own result, its gradient is redefined to
use the new contents:

    Python                    IR
    y = tanh(x)               y = tanh(x)
    y.data.clamp_(-a, a)      z = custom_gradient(clamp(y); x) { (z, g) -> g * (1 - z * z) }

Any other such write is refused, if a gradient can flow through the op that saved the memory.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tritongrad import source
from tritongrad.compat.torch.torch_autograd import RESULT_SAVING_NODES
from tritongrad.errors import CaptureError
from tritongrad.frontend.trace.aliasing import Alias, Storage
from tritongrad.ir import Location, Loop, Op, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.analysis.derivatives import Request, gradient_edges
from tritongrad.ir.nodes import defined_in, walk
from tritongrad.ir.ops import Trait, has_trait

Derivative = Callable[[Value, Value], Value]  # (result, cotangent) -> gradient

# The operators that save their own result, by name. Each entry has the IR op that makes the result,
# whose last operand is the input, and the gradient with respect to that input.
_FROM_RESULT: dict[str, tuple[str, Derivative]] = {
    "tanh": ("tanh", lambda y, g: g * (1 - y * y)),
    "sigmoid": ("sigmoid", lambda y, g: g * (1 - y) * y),
    "exp": ("exp", lambda y, g: g * y),
    "sqrt": ("sqrt", lambda y, g: g / (2 * y)),
    "relu": ("select", lambda y, g: build.select(y <= 0, 0, g)),
}
# Repeating one of these with the same arguments changes nothing. So a loop may clamp a weight on
# every iteration, although the one before has saved it.
_IDEMPOTENT = {
    *("clamp_", "clamp_min_", "clamp_max_", "clip_", "abs_", "relu_", "sign_", "round_"),
    *("floor_", "ceil_", "trunc_", "tril_", "triu_", "zero_", "fill_", "fill_diagonal_"),
}


class _Save(NamedTuple):
    """Autograd has saved a storage, or part of one, for the backward of some call."""

    results: Sequence[Value]  # of that call; empty if they are unknown
    part: Tensor | None = None  # the view that was saved, if its position is known
    node: str = ""  # the class name of the saved tensor's `grad_fn`
    is_checked: bool = True  # whether autograd would notice an ordinary write


class _Write(NamedTuple):
    """An in-place write to a storage whose value was `old`."""

    old: Value
    through_data: bool
    call: Hashable  # the method and its arguments if it is idempotent, or else None
    location: Location | None
    serial: int  # that of a value made at the time


class SavedValues:
    def __init__(self) -> None:
        self.through_data: set[Storage] = set()  # the storages that `.data` has made
        self._saves: dict[Value, list[_Save]] = {}  # by the value of the whole storage
        self._writes: list[_Write] = []
        self._call: Hashable = None
        self._results: list[Value] = []
        self._made_by: dict[Value, Hashable] = {}
        # For each result whose gradient was redefined: the derivative, and the op's input.
        self._derivatives: dict[Value, tuple[Derivative, Value]] = {}
        self._redefined: dict[Op | None, _Write] = {}  # by the op that stands for the write

    @contextlib.contextmanager
    def call(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Iterator[list[Value]]:
        """Attribute the saves and writes in the block to the torch call `func(*args, **kwargs)`.

        The block must add the call's results to the list that it is given.
        """
        outer = self._call, self._results
        self._call, self._results = _idempotent(func, args, kwargs), []
        try:
            yield self._results
        finally:
            self._call, self._results = outer

    def note_saved(self, tensor: Tensor, alias: Alias) -> None:
        """Autograd is saving `tensor` for the backward of the current call."""
        save = _Save(self._results, _part(tensor, alias), type(tensor.grad_fn).__name__)
        self._saves.setdefault(alias.storage.value, []).append(save)

    def note_read(self, storage: Storage, results: Sequence[Value], is_checked: bool) -> None:
        """The custom backward of `results` reads `storage`. `is_checked` is as in `_Save`."""
        self._saves.setdefault(storage.value, []).append(_Save(results, is_checked=is_checked))

    def note_same_memory(self, old: Value, new: Value) -> None:
        """A storage's value changes from `old` to `new`, but its contents do not."""
        self._saves.setdefault(new, []).extend(self._saves.get(old, ()))

    def overwrite(
        self, storage: Storage, new: Value, tensor: Tensor, alias: Alias, is_certain: bool
    ) -> Value:
        """Record a write to `tensor`, and return the value for `storage` to hold.

        That is `new`, perhaps with a redefined gradient. `is_certain` says that the write is in the
        region that made the storage, so that it runs whenever the saves have.
        """
        old, call = storage.value, None if alias.is_view else self._call
        write = _Write(
            old, alias.storage in self.through_data, call, source.caller(), Value(old.type).serial
        )
        saves, part = self._saves.get(old, []), _part(tensor, alias)
        if is_certain and saves and all(_are_disjoint(part, save.part) for save in saves):
            self._saves[new] = self._saves.pop(old)
        elif is_certain and write.through_data and (found := self._own_derivative(old)):
            self._redefined[new.op], (derivative, x) = write, found
            region = build.region(lambda y, g: [derivative(y, g)], [new.type] * 2)
            (new,) = build.emit("custom_gradient", [new, x], [new.type], regions=[region])
            del self._saves[old]
            self._derivatives[new], self._saves[new] = found, [_Save([new])]
        self._writes.append(write)
        self._made_by[new] = call
        return new

    def _own_derivative(self, y: Value) -> tuple[Derivative, Value] | None:
        """The derivative and the input of the op that made `y`, if only that op has saved `y`."""
        if len(saves := self._saves.get(y, [])) != 1:
            return None
        operator = RESULT_SAVING_NODES.get(saves[0].node, "")
        if operator not in _FROM_RESULT or y not in saves[0].results:
            return self._derivatives.get(y)
        name, derivative = _FROM_RESULT[operator]
        return (derivative, op.operands[-1]) if (op := y.made_by(name)) else None

    def refuse_overwritten(
        self, ops: Sequence[Op], results: Sequence[Value], leaves: Iterable[Value]
    ) -> None:
        """Refuse any write that would change eager's gradient in a way that the IR does not show.

        This runs at the end of capture, since only the whole program shows which values share
        memory, as a loop's carries do. `leaves` are the parameters that require a gradient.
        """
        saves = [(x, save) for x, group in self._saves.items() for save in group]
        data_writes = [write for write in self._writes if write.through_data]
        if not data_writes and (not self._writes or all(save.is_checked for _, save in saves)):
            return
        active = dataflow.sources(ops, results, gradient_edges)
        active &= dataflow.dependents(ops, leaves, gradient_edges)
        self._refuse_among(ops, saves, self._writes, active)
        # A request has read what it needs by the time of a later write, unless a loop repeats it.
        for op, loop in _requests(ops, None):
            active = Request.of(op).reached()
            earlier = [write for write in self._writes if write.serial < op.results[0].serial]
            self._refuse_among(ops, saves, earlier, active)
            if loop:
                outer = active - defined_in(loop)
                self._refuse_among(ops, [x for x in saves if x[1].results], self._writes, outer)

    def _refuse_among(
        self,
        ops: Sequence[Op],
        saves: Sequence[tuple[Value, _Save]],
        writes: Sequence[_Write],
        active: set[Value],
    ) -> None:
        """Refuse any of `writes` that matters to a gradient which flows through `active`."""
        needed = [(x, s) for x, s in saves if not s.results or not active.isdisjoint(s.results)]
        saved, data_writes = [x for x, _ in needed], [x for x in writes if x.through_data]
        if write := self._first_to_reach(ops, saved, data_writes) or self._used_before(ops, active):
            raise CaptureError(
                "this write through .data changes a tensor that an earlier op saved for backward",
                "Write out of place, or before the tensor is first used.",
                write.location,
            )
        read = [x for x, save in needed if not save.is_checked]
        if write := self._first_to_reach(ops, read, writes):
            raise CaptureError(
                "this in-place write changes a tensor that an earlier custom backward will read",
                "Write out of place, or give the custom function a clone.",
                write.location,
            )

    def _first_to_reach(
        self, ops: Sequence[Op], needed: Sequence[Value], writes: Sequence[_Write]
    ) -> _Write | None:
        """One of `writes` that may change the memory of a `needed` value, if there is any."""
        by_call = defaultdict(list)
        for write in writes if needed else ():
            by_call[write.call].append(write)
        for call, group in by_call.items():
            exposed = (x for x in needed if call is None or self._made_by.get(x) != call)
            same_memory = dataflow.dependents(ops, exposed, _same_memory_edges)
            if found := next((write for write in group if write.old in same_memory), None):
                return found
        return None

    def _used_before(self, ops: Sequence[Op], active: set[Value]) -> _Write | None:
        """A write that redefined a result which a differentiable op had already used.

        That use would still get the old gradient, unlike in eager mode.
        """
        writes = {write.old: write for write in self._redefined.values()}
        edges = (
            edge for op in walk(ops) if op not in self._redefined for edge in gradient_edges(op)
        )
        return next((writes[x] for x, target in edges if x in writes and target in active), None)


def _requests(ops: Sequence[Op], loop: Loop | None) -> Iterator[tuple[Op, Loop | None]]:
    """Each `gradients` op, with the innermost loop around it."""
    for op in ops:
        if op.name == "gradients":
            yield op, loop
        for region in op.regions:
            yield from _requests(region.ops, op if isinstance(op, Loop) else loop)


def _same_memory_edges(op: Op) -> Iterable[tuple[Value, Value]]:
    """The pairs of values that are one tensor in eager mode, passed into or out of a region."""
    return dataflow.data_edges(op) if has_trait(op, Trait.CONTROL_FLOW, Trait.YIELDS) else ()


def _idempotent(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    """A key that identifies this call, if repeating it changes nothing. Otherwise None."""
    name, numbers = getattr(func, "__name__", None), (*args[1:], *kwargs.values())
    if name in _IDEMPOTENT and all(type(x) in (int, float, type(None)) for x in numbers):
        return name, *args[1:], *kwargs.items()
    return None


def _part(tensor: Tensor, alias: Alias) -> Tensor | None:
    """`tensor`, if it is a view whose offset and strides say where it is in its storage.

    They do not for a row that a run-time index selects.
    """
    is_placed = alias.is_view and not any(op.name in ("gather", "extern") for op in alias.chain)
    return tensor if is_placed else None


def _are_disjoint(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether two views of one storage are known to have no element in common."""
    if a is None or b is None:
        return False
    layouts: Any = [(x.shape, x.storage_offset(), x.stride()) for x in (a, b)]
    if any(type(n) is not int for shape, start, steps in layouts for n in (*shape, start, *steps)):
        return False
    ends = (start + int(np.dot(shape, steps)) + 1 for shape, start, steps in layouts)
    memory = np.empty(max(ends), np.int8)
    first, second = (np.ndarray(shape, np.int8, memory, *place) for shape, *place in layouts)
    return not np.shares_memory(first, second)
