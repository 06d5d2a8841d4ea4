"""Values that the guard computes on each call, from Python numbers that change between calls.

    def f(x, step):                     the guard:
        rate = 0.5 * math.cos(step)         v0 = roots[4]; type(v0) is int
        if rate > 0:                        v1 = cos(v0); v2 = mul(0.5, v1)
            return x * rate                 v3 = bool(gt(v2, 0)); v3 is True
                                            the graph's input: a 0-d tensor that holds v2

Each step is an access path. So Python itself does the arithmetic, with its own rounding, classes
and errors, and the graph gets only the results that meet a tensor. To *specialize* a path is to
guard on its value after all.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritongrad.compat.torch import torch_modes
from tritongrad.errors import CaptureError
from tritongrad.frontend.state.contents import same_value
from tritongrad.frontend.state.getters import buffer_contents
from tritongrad.frontend.state.paths import AccessPath, GuardTest
from tritongrad.frontend.state.reads import Reads
from tritongrad.ir import Location

INTEGERS = frozenset({int, np.int8, np.int16, np.int32, np.int64, np.uint8})
FLOATS = frozenset({float, np.float16, np.float32, np.float64})
BOOLS = frozenset({bool, np.bool_})
MAY_VARY = INTEGERS | FLOATS  # a bool has only two values, and usually picks the code to run
NUMBERS = MAY_VARY | BOOLS
_VARIES = object()
_MOST_NESTED_TRIALS = 12  # a recursion need not end in the arms that are not taken


def plain_class(cls: type) -> type:
    """Python's own `bool`, `int` or `float`, for one of the `NUMBERS`."""
    return bool if cls in BOOLS else int if cls in INTEGERS else float


def common_class(classes: set[type]) -> type | None:
    """The class that numbers of these classes can all have. An `int` may be the equal float."""
    if len(classes) > 1 and classes <= {int, float, np.float64}:
        return np.float64 if np.float64 in classes else float
    return next(iter(classes)) if len(classes) == 1 and classes <= NUMBERS else None


class NumberHistory:
    """The numbers that one function has been compiled for, by the name of each."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Any] = {}

    def __copy__(self) -> NumberHistory:
        other = NumberHistory()
        other._seen = dict(self._seen)
        return other

    def expect(self, label: str) -> None:
        """Say beforehand that the number `label` varies."""
        self._seen[label, 0, ()] = _VARIES

    def varies(self, key: Hashable, value: Any) -> bool:
        """Record `value`, and return whether it has ever been anything else."""
        if not same_value(self._seen.setdefault(key, value), value):
            self._seen[key] = _VARIES
        return self._seen[key] is _VARIES


class HostValues:
    """The computed paths of one capture. Like its reads, they outlive an attempt."""

    def __init__(self, reads: Reads, history: NumberHistory | None) -> None:
        """Without a `history`, every number is a constant."""
        self.reads, self.history = reads, history
        self.downgrades: dict[tuple[Location | None, str], None] = {}  # why numbers are constant
        self.tensors: set[int] = set()  # the ids of those that the guard makes anew on each call
        self.tables: set[AccessPath] = set()  # the lists and arrays whose contents vary
        self.arrays: set[AccessPath] = set()  # those of them that the guard computes
        self.computes_arrays = True  # unless the call changes such an array
        self._computed: dict[tuple[Any, ...], AccessPath] = {}
        self._ordinals: dict[AccessPath, int] = {}  # these tell apart paths with the same label
        self._labels = Counter[str]()
        self._trials = 0  # how many are open

    def varies(self, path: AccessPath, value: Any, part: tuple[int, ...] = ()) -> bool:
        """Whether `value`, which is that of `path` or of a `part` of it, has changed since an
        earlier compilation."""
        if self.history is None or path.is_internal:
            return False
        if path.parent in self.tables:
            return True
        if path not in self._ordinals:
            self._ordinals[path] = self._labels[path.label]
            self._labels[path.label] += 1
        return self.history.varies((path.label, self._ordinals[path], part), value)

    def computed(self, function: Callable[..., Any], *operands: Any) -> AccessPath:
        """The path that calls the pure `function` on `operands`, which are paths and constants."""
        key = function, *map(_key, operands)
        if key not in self._computed:
            careful = functools.partial(_without_warnings, function) if self._trials else function
            with torch_modes.without_modes(), torch_modes.without_overrides():
                value = careful(*(x.value if isinstance(x, AccessPath) else x for x in operands))
            function = careful if isinstance(value, np.generic | np.ndarray) else function
            label = next(x.label for x in operands if isinstance(x, AccessPath))
            path = self._computed[key] = AccessPath(function, operands, label, value)
            path.test = (
                GuardTest.TYPE if isinstance(value, Tensor | np.ndarray) else GuardTest.CLASS
            )
            self.reads.paths.append(path)
        return self._computed[key]

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        """Trace code that may not be run, and so must do no more than compute numbers."""
        if self._trials == _MOST_NESTED_TRIALS:
            self.end_any_trial()
        self._trials += 1
        try:
            yield
        finally:
            self._trials -= 1

    def end_any_trial(self) -> None:
        """Call this before a torch call, and before a number is specialized."""
        if self._trials:
            raise CaptureError("this branch does more than compute numbers", "Guard on it.")

    def start_afresh(self) -> None:
        """Let the next attempt decide again which of the numbers that it reads are constant."""
        self.reads.specialized &= {*self._computed.values()}
        self.downgrades.clear()

    def discard(self, path: AccessPath) -> None:
        """Drop a computed `path` that nothing has used."""
        self._computed = {key: x for key, x in self._computed.items() if x is not path}
        self.reads.paths.remove(path)

    def note_constant(self, path: AccessPath, location: Location | None) -> None:
        """Note for `explain` that a number which varies costs a compilation for each value."""
        if path not in self.reads.specialized:
            self.downgrades[location, f"`{path.label}` is constant, as its value is needed"] = None

    def forget_class(self, path: AccessPath) -> None:
        """Drop the guard on the class of a computed `path`, which only leads to others."""
        path.test = GuardTest.NONE if path.test is GuardTest.CLASS else path.test

    def tensor(self, make: Callable[..., Tensor], *operands: Any) -> Tensor:
        """This call's value of an input that the guard makes with `make(*operands)`."""
        path = self.computed(make, *operands)
        self.reads.make_known(path)
        self.tensors.add(id(path.value))
        return path.value  # type: ignore[no-any-return]


def _key(x: Any) -> Any:
    if type(x) is np.ndarray:
        return buffer_contents(x)
    return x if isinstance(x, AccessPath) else (type(x), repr(x))


def _without_warnings(function: Callable[..., Any], *args: Any) -> Any:
    """Eager code may skip this call. So where NumPy would warn, raise, and so fail the guard."""
    with np.errstate(divide="raise", over="raise", invalid="raise"):
        return function(*args)


def with_keywords(function: Callable[..., Any], names: tuple[str, ...], *args: Any) -> Any:
    """Call `function`, with its last arguments as the keywords `names`."""
    split = len(args) - len(names)
    return function(*args[:split], **dict(zip(names, args[split:], strict=True)))


def scalar_tensor(number: Any, dtype: torch.dtype) -> Tensor:
    """A 0-d tensor on the CPU, which a GPU is given by value."""
    if dtype is torch.int64:
        number = np.int64(number).item()  # raises OverflowError, which fails the guard
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")
