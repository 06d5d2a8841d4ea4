"""Writes that reach what an eager backward pass would read.

Autograd saves memory, and the IR saves values. They differ if the memory is written afterwards,
which autograd catches unless the write goes through `.data`, or a custom backward finds the tensor
elsewhere than in `saved_tensors`. Where an op has saved its own result, its gradient is redefined:

    y = tanh(x)               y = tanh(x)
    y.data.clamp_(-a, a)      z = custom_gradient(clamp(y); x) { (z, g) -> g * (1 - z * z) }

Any other such write is refused, if a gradient can pass through the op that saved the memory.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tritongrad import source
from tritongrad.errors import CaptureError
from tritongrad.frontend.memory import Alias, Storage
from tritongrad.ir import Location, Op, Value, build, flow
from tritongrad.ir.derivatives import gradient_edges
from tritongrad.ir.nodes import walk

Slope = Callable[[Value, Value], Value]  # (result, cotangent) -> gradient

# By autograd's node: the IR's op, whose last operand is the input, and the gradient by that.
_FROM_RESULT: dict[str, tuple[str, Slope]] = {
    "TanhBackward0": ("tanh", lambda y, g: g * (1 - y * y)),
    "SigmoidBackward0": ("sigmoid", lambda y, g: g * (1 - y) * y),
    "ExpBackward0": ("exp", lambda y, g: g * y),
    "SqrtBackward0": ("sqrt", lambda y, g: g / (2 * y)),
    "ReluBackward0": ("select", lambda y, g: build.select(y <= 0, 0, g)),
}
# Calling one of these again, with the same numbers, changes nothing.
_IDEMPOTENT = {
    *("clamp_", "clamp_min_", "clamp_max_", "clip_", "abs_", "relu_", "sign_", "round_"),
    *("floor_", "ceil_", "trunc_", "tril_", "triu_", "zero_", "fill_", "fill_diagonal_"),
}


class _Save(NamedTuple):
    results: Sequence[Value]  # of the call whose backward reads the memory. Empty if unknown.
    part: Tensor | None = None  # of the memory, if it is a view at a known place
    node: str = ""  # autograd's, of the tensor that was saved
    is_checked: bool = True  # whether autograd would notice an ordinary write


class _Write(NamedTuple):
    old: Value
    through_data: bool
    call: Hashable  # None unless it is idempotent
    location: Location | None


class SavedValues:
    def __init__(self) -> None:
        self.through_data: set[Storage] = set()  # those that `.data` has made
        self._saves: dict[Value, list[_Save]] = {}  # by the value of the whole storage
        self._writes: list[_Write] = []
        self._call: Hashable = None
        self._results: list[Value] = []
        self._made_by: dict[Value, Hashable] = {}
        self._slopes: dict[
            Value, tuple[Slope, Value]
        ] = {}  # of redefined results, with their inputs
        self._redefined: dict[Op | None, _Write] = {}  # by the op that stands for the write

    @contextlib.contextmanager
    def call(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Iterator[list[Value]]:
        """The block saves and writes for this call of torch. It adds the results to the list."""
        outer = self._call, self._results
        self._call, self._results = _idempotent(func, args, kwargs), []
        try:
            yield self._results
        finally:
            self._call, self._results = outer

    def note_saved(self, tensor: Tensor, alias: Alias) -> None:
        save = _Save(self._results, _part(tensor, alias), type(tensor.grad_fn).__name__)
        self._saves.setdefault(alias.storage.value, []).append(save)

    def note_read(self, storage: Storage, results: Sequence[Value], is_checked: bool) -> None:
        """The custom backward of `results` reads `storage`."""
        self._saves.setdefault(storage.value, []).append(_Save(results, is_checked=is_checked))

    def overwrite(
        self, storage: Storage, new: Value, tensor: Tensor, alias: Alias, is_certain: bool
    ) -> Value:
        """The value of `storage` after a write to `tensor`: `new`, or `new` with another gradient.

        The write `is_certain` to follow the saves if it is in the region that made the storage.
        """
        old, call = storage.value, None if alias.is_view else self._call
        write = _Write(old, alias.storage in self.through_data, call, source.caller())
        saves, part = self._saves.get(old, []), _part(tensor, alias)
        if is_certain and saves and all(_are_disjoint(part, save.part) for save in saves):
            self._saves[new] = self._saves.pop(old)
        elif is_certain and write.through_data and (found := self._only_slope(old)):
            self._redefined[new.op], (slope, x) = write, found
            region = build.region(lambda y, g: [slope(y, g)], [new.type] * 2)
            (new,) = build.emit("custom_gradient", [new, x], [new.type], regions=[region])
            del self._saves[old]
            self._slopes[new], self._saves[new] = found, [_Save([new])]
        self._writes.append(write)
        self._made_by[new] = call
        return new

    def _only_slope(self, y: Value) -> tuple[Slope, Value] | None:
        """The gradient of the op that made `y`, and its input, if no other op has saved `y`."""
        if len(saves := self._saves.get(y, [])) != 1:
            return None
        if saves[0].node not in _FROM_RESULT or y not in saves[0].results:
            return self._slopes.get(y)
        name, slope = _FROM_RESULT[saves[0].node]
        return (slope, op.operands[-1]) if (op := y.made_by(name)) else None

    def refuse_overwritten(
        self, ops: Sequence[Op], results: Sequence[Value], leaves: Iterable[Value]
    ) -> None:
        """Only the whole program shows which values are one memory, as a loop's carries are.

        `leaves` are the values that require a gradient.
        """
        saves = [(x, save) for x, group in self._saves.items() for save in group]
        unseen = [write for write in self._writes if write.through_data]
        if not unseen and (not self._writes or all(save.is_checked for _, save in saves)):
            return
        asked = (x for op in walk(ops) if op.name == "gradients" for x in op.operands)
        ends = [*results, *asked]
        active = flow.sources(ops, ends, gradient_edges)
        if len(ends) == len(results):  # `gradients` can ask about any value
            active &= flow.dependents(ops, leaves, gradient_edges)
        needed = [(x, s) for x, s in saves if not s.results or not active.isdisjoint(s.results)]
        saved = [x for x, _ in needed]
        if write := self._first_to_reach(ops, saved, unseen) or self._used_before(ops, active):
            raise CaptureError(
                "this write through .data changes a tensor that an earlier op saved for backward",
                "Write out of place, or before the tensor is first used.",
                write.location,
            )
        read = [x for x, save in needed if not save.is_checked]
        if write := self._first_to_reach(ops, read, self._writes):
            raise CaptureError(
                "this in-place write changes a tensor that an earlier custom backward will read",
                "Write out of place, or give the custom function a clone.",
                write.location,
            )

    def _first_to_reach(
        self, ops: Sequence[Op], needed: Sequence[Value], writes: Sequence[_Write]
    ) -> _Write | None:
        by_call = defaultdict(list)
        for write in writes if needed else ():
            by_call[write.call].append(write)
        for call, group in by_call.items():
            exposed = (x for x in needed if call is None or self._made_by.get(x) != call)
            same_memory = flow.dependents(ops, exposed, _hand_overs)
            if found := next((write for write in group if write.old in same_memory), None):
                return found
        return None

    def _used_before(self, ops: Sequence[Op], active: set[Value]) -> _Write | None:
        """A use of a result before it was redefined would still take the gradient that it had."""
        writes = {write.old: write for write in self._redefined.values()}
        edges = (
            edge for op in walk(ops) if op not in self._redefined for edge in gradient_edges(op)
        )
        return next((writes[x] for x, target in edges if x in writes and target in active), None)


def _hand_overs(op: Op) -> Iterable[tuple[Value, Value]]:
    return flow.data_edges(op) if op.name in ("scan", "while", "cond", "recompute") else ()


def _idempotent(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
    name, numbers = getattr(func, "__name__", None), (*args[1:], *kwargs.values())
    if name in _IDEMPOTENT and all(type(x) in (int, float, type(None)) for x in numbers):
        return name, *args[1:], *kwargs.items()
    return None


def _part(tensor: Tensor, alias: Alias) -> Tensor | None:
    """The fake of a row that a run-time index picks does not lie where the row does."""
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
