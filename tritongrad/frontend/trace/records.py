"""What a `Tracer` remembers on behalf of the layers above it, one record for each concern.

These are plain data. A field is typed `Any` where its class belongs to a higher layer, and its
comment names the module that uses it.
"""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeAlias

from tritongrad.frontend.state.paths import AccessPath
from tritongrad.frontend.state.snapshot import Snapshot
from tritongrad.frontend.state.watches import WatchedObject
from tritongrad.frontend.trace.aliasing import Scope, Storage
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.unrolled_loops import UnrolledLoop
from tritongrad.ir import Dim, Location, Op, Size, Value
from tritongrad.ir.analysis.derivatives import Request

# An object that must not change, the loops whose unrolling would let it, and the line that made it.
WatchedCopy: TypeAlias = tuple[WatchedObject, frozenset[LoopSite], Location | None]


class CallContext(NamedTuple):
    """The call that is being captured. The first two are None when no user code is traced."""

    snapshot: Snapshot | None = None  # of the objects that existed before the call
    caller: FrameType | None = None  # the user's frame that made the call
    may_break: bool = False  # whether Python runs the call if it is refused


@dataclass
class Downgrades:
    """The lines that compile correctly but not at their best, for `explain` to list."""

    unrolled: dict[Location, UnrolledLoop] = field(default_factory=dict)
    # An ordered set of (line, description), for everything but unrolling.
    others: dict[tuple[Location | None, str], None] = field(default_factory=dict)
    # The `Unrolling` of each `while` in a function that cannot be staged (unrolling.py).
    unstaged_loops: dict[tuple[FrameType, int], Any] = field(default_factory=dict)
    # By file: the first function whose running code differs from its source there.
    mismatches: dict[str, tuple[Location, str]] = field(default_factory=dict)

    def note_mismatch(self, code: CodeType) -> None:
        """Record that `code` runs as it is, because it differs from the source in its file."""
        location = Location(code.co_filename, code.co_firstlineno)
        what = (
            f"`{code.co_name}` does not match its source, "
            "so its loops and those of its callees are unrolled"
        )
        self.others[location, what] = None
        self.mismatches.setdefault(code.co_filename, (location, what))

    def warn_of_mismatches(self) -> None:
        """Unlike the other downgrades, a mismatch cannot be seen by reading the program."""
        remedy = (
            "If the file has changed since it was imported, restart Python. If it has not, and no "
            "import hook rewrites it, please report this with your version of Python."
        )
        for location, what in self.mismatches.values():
            warnings.warn_explicit(f"{what}. {remedy}", RuntimeWarning, *location)


@dataclass
class Staging:
    """The state of staging, which turns Python's loops and branches into regions of the IR."""

    depth: int = 0  # how many staged statements enclose this point
    # The conditions of the enclosing branches, each with its value in the arm being traced.
    conditions: list[tuple[Value, bool]] = field(default_factory=list)
    # The conditions that checks have established, each for the rest of some `Scope`.
    checked: list[tuple[Any, Value, bool]] = field(default_factory=list)
    body_trace: Any = None  # the `BodyTrace` of the innermost loop (nested_loops.py)
    # The trip count of each loop, by its index, where Python or the host knows it.
    trip_counts: dict[Value | None, Any] = field(default_factory=dict)
    # The loops that were staged although Python could have run them, with their trip counts.
    speculated: dict[LoopSite, Any] = field(default_factory=dict)
    # For each refusal, the loops whose unrolling would avoid it.
    blamed: dict[Exception, frozenset[LoopSite]] = field(default_factory=dict)
    generators: list[Any] = field(default_factory=list)  # weak references (generators.py)
    unavoidable: Exception | None = None  # see `note_unavoidable`
    # By the id of a tuple that `split` or `unbind` returned: how to loop over it (iterables.py).
    split_pieces: dict[int, Any] = field(default_factory=dict)
    # By id: the containers and objects that left a region as copies (copies.py).
    copies: dict[int, WatchedCopy] = field(default_factory=dict)
    # By id: the dicts whose order of keys depends on the path taken (value_trees.py).
    dict_orders: dict[int, Any] = field(default_factory=dict)
    # What the body that was traced last has read of older objects (instances.py).
    last_snapshot: Snapshot | None = None
    # The Python loops that are being traced, outermost first, with their trip counts or None.
    loops: dict[LoopSite, Any] = field(default_factory=dict)
    # The loops that fill a list, and whose trip count is known only at run time but has a bound.
    bounded_loops: frozenset[LoopSite] = frozenset()
    # Lists that were read as if a loop appended to them, each with the scope of that read.
    expected_to_grow: dict[object, tuple[Any, Any]] = field(default_factory=dict)
    # By id: the placeholders of the tensors that loops make longer, and the parts of each `cat`
    # in a loop (growing_tensors.py).
    growing_tensors: dict[int, Any] = field(default_factory=dict)
    extensions: dict[int, Any] = field(default_factory=dict)
    open_operators: set[str] = field(default_factory=set)  # whose kernels are being traced
    has_other_gaps: bool = False  # whether an unset slot of a list may hold anything but None
    has_segments: bool = False  # whether any list holds a `ListSegment`

    def note_unavoidable(self, error: Exception) -> Exception:
        """`error` refuses a call whatever its arguments are. If every run comes to that line, there
        is no use in unrolling the loops before it.
        """
        self.unavoidable = None if self.depth else error
        return error


class HandledCheck(NamedTuple):
    """A run-time check whose error the user's `try` or `with` at `handler` may catch."""

    op: Op
    error: type[Exception]
    handler: Location
    sites: frozenset[LoopSite] | None  # as passed to `emit.require`


@dataclass
class CheckRecord:
    """What frontend/checks needs in order to decide which run-time checks the program keeps."""

    handled: list[HandledCheck] = field(default_factory=list)
    managers: list[Any] = field(default_factory=list)  # of the open `with` blocks (handlers.py)
    # The results of Python's integer arithmetic, which must not wrap, with the loops they are from.
    python_integers: dict[Value, frozenset[LoopSite]] = field(default_factory=dict)
    refused_in_arms: set[Exception] = field(default_factory=set)  # see untaken_branches.py


@dataclass
class EventRecord:
    """The errors and the lines that the host is to raise and print. See frontend/events."""

    are_allowed: bool = False  # in the code that is being traced
    root: FrameType | None = None  # that calls the function
    found: list[Any] = field(default_factory=list)  # each `Event`, also those of discarded traces
    counts: Counter[Any] = field(default_factory=Counter)  # of errors, by region and line
    rows: set[int] = field(default_factory=set)  # the ids of a tensor's items (grad_labels.py)
    # `sys.stdout` and the warnings' filters, as the call found them and as the host will.
    stdout: Any = field(default_factory=lambda: sys.stdout)
    filters: Any = field(default_factory=lambda: warnings.filters)
    # The objects that events may change. See `recording.hand_over`.
    handed_over: list[tuple[Any, Any, str | None]] = field(default_factory=list)
    has_placeholders: bool = False  # whether a `Text` or its like has been made


class GradAccess(NamedTuple):
    """A leaf's `.grad` is set to `grad` in `scope`, or is read as that in the loop `scope`."""

    leaf: Any
    grad: Any
    scope: Scope
    mark: Op  # it is in the finished function only if this trace is
    loops: list[LoopSite]  # those around it that are newer than the leaf, outermost first


class Backward(NamedTuple):
    """A call of `.backward()` on `ys`, which must reach no leaf but those with these values."""

    ys: list[Value]
    leaves: list[Value]
    mark: Op


@dataclass
class AutogradRecord:
    """What frontend/inner_gradients remembers of the program's calls to autograd."""

    leaves: set[Value] = field(default_factory=set)  # made by `requires_grad_()`, except inputs
    # The parameter of each input that is detached in place, by its key in `Tracer.inputs`.
    detached_inputs: dict[int, Value] = field(default_factory=dict)
    # The values that the program has asked for their `requires_grad`, and found without it.
    found_without_grad: set[Value] = field(default_factory=set)
    requests: dict[Op, Request] = field(default_factory=dict)  # by the op that marks its place
    # The tensors that a region has used and then made leaves, each with a mark of the place.
    late_leaves: list[tuple[Any, Value]] = field(default_factory=list)
    assignments: list[GradAccess] = field(default_factory=list)
    reads_in_loops: list[GradAccess] = field(default_factory=list)
    backwards: list[Backward] = field(default_factory=list)
    # By id: the tensors that stand for each item of a `split` in turn, with the loops over those.
    pieces: dict[int, frozenset[LoopSite]] = field(default_factory=dict)
    forward_levels: int = 0  # how many calls of `torch.func.jvp` enclose this point


@dataclass
class SelectionRecord:
    """What frontend/selections knows of the sizes that masks and lengths decide."""

    sizes: dict[Any, Size] = field(default_factory=dict)  # by how each is computed
    could_assume: bool = False  # whether `Decisions.assumes_sizes` would make a difference
    # By the `batch_sizes` of each sequence that the call has packed: its mask, a fake tensor.
    packed: dict[Value, Any] = field(default_factory=dict)
    # For intercept/squeezes.py. `single_rows` has the storage that each is from, and its value.
    squeezed: set[Dim] = field(default_factory=set)
    checks: dict[Dim, Op] = field(default_factory=dict)  # the latest, that the size is not 1
    single_rows: dict[Storage, tuple[Storage, Value]] = field(default_factory=dict)


@dataclass
class ScalarRecord:
    """What the ATen rules need to know about symbolic scalars."""

    # A scalar is passed to torch as a 0-d tensor. This maps that tensor's value to the scalar's.
    by_operand: dict[Value, Value] = field(default_factory=dict)
    has_numpy_floats: bool = False  # whether a symbolic scalar may be an `np.float64` in eager mode
    # What the program gets for each number or tuple that it has read, and each number that the
    # host computes (varying_numbers.py).
    placeholders: dict[AccessPath, Any] = field(default_factory=dict)
    has_tensor_bounds: bool = False  # whether a guard could make some `range` constant
    # The numbers that the call changes, and no guard tests (counters.py).
    counters: set[tuple[WatchedObject, Any]] = field(default_factory=set)
    indices: list[Any] = field(default_factory=list)  # the host's numbers that index a tensor
