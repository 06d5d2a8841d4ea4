"""The state of one capture: which IR value each fake tensor stands for, region by region."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor

from tritongrad import source
from tritongrad.errors import CaptureError, InputError
from tritongrad.frontend.containers import Container
from tritongrad.frontend.decisions import Decisions, Reconsider
from tritongrad.frontend.decisions import Site as Site
from tritongrad.frontend.global_state import GlobalState
from tritongrad.frontend.input_shapes import InputShapes
from tritongrad.frontend.memory import Alias, Scope, Storage, unrecorded_write
from tritongrad.frontend.phis.record import Phis
from tritongrad.frontend.python_state import Snapshot
from tritongrad.frontend.saved_values import SavedValues
from tritongrad.frontend.sizes import Sizes
from tritongrad.ir import Location, Op, Shape, TensorType, Value, build, dims
from tritongrad.ir.types import DTYPE_NAMES, INDEX, is_differentiable
from tritongrad.torch_internals import (
    FakeTensor,
    FakeTensorMode,
    custom_function_of,
    plain_calls,
    pytree,
)

if TYPE_CHECKING:
    from tritongrad.frontend.backward_reads import Recorder

Watched: TypeAlias = tuple[Container, frozenset[Site], Location | None]

_thread = threading.local()


def current() -> Tracer | None:
    """The capture that this thread is running, if any."""
    return getattr(_thread, "tracer", None)


def active() -> Tracer:
    tracer = current()
    assert tracer, "only capture runs this"
    return tracer


def type_of(tensor: Tensor) -> TensorType:
    if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided or tensor.is_nested:
        kind = tensor.dtype if tensor.dtype not in DTYPE_NAMES else "sparse or nested"
        raise CaptureError(f"{kind} tensors are not supported", "Keep them outside the function.")
    if not torch.backends.cuda.is_built() and tensor.is_cuda:
        # Autograd would abort the process as soon as such a tensor needed a gradient.
        raise InputError(
            "CUDA tensors, even fake ones, need a build of torch with CUDA, and this is not one",
            "Install one, which needs no GPU, or use CPU tensors and target='triton:sm_90'.",
        )
    return TensorType(tensor.dtype, tuple(map(active().sizes.dim, tensor.shape)))


class Input(NamedTuple):
    real: Tensor
    fake: Tensor
    param: Value


@dataclass
class Staging:
    """How Python's control flow has fared so far."""

    unrolled: dict[Location, str] = field(default_factory=dict)  # and why
    downgrades: dict[tuple[Location | None, str], None] = field(default_factory=dict)  # the others
    speculated: dict[Site, Any] = field(default_factory=dict)  # staged by choice; their lengths
    blamed: dict[Exception, frozenset[Site]] = field(default_factory=dict)  # unrolling them helps
    lengths: dict[Value | None, Any] = field(default_factory=dict)  # by index, where known
    pieces: dict[int, Any] = field(default_factory=dict)  # a split tensor's steps, by tuple's id
    copies: dict[int, Watched] = field(default_factory=dict)  # by id; see staging/copies.py
    managers: list[Any] = field(default_factory=list)  # of the open `with`s; see handlers.py
    integers: dict[Value, frozenset[Site]] = field(default_factory=dict)  # Python's, so unbounded
    handled: list[Any] = field(default_factory=list)  # checks inside a `try`; see checks.py
    native_loops: dict[Any, int] = field(default_factory=dict)  # see staging/native_loops.py
    given: Snapshot | None = None  # what the call can reach
    caller: FrameType | None = None  # the user's frame that made the call
    orders: dict[int, Any] = field(default_factory=dict)  # see `forms.require_order`
    assumed: list[tuple[Value, bool]] = field(default_factory=list)  # by the enclosing branches
    trace: Any = None  # of the innermost loop around this point; see nests.py
    depth: int = 0  # of staged statements around this point
    torch_calls: int = 0
    scalars: dict[Value, Value] = field(default_factory=dict)  # the number behind a 0-d operand
    has_numpy_floats: bool = False  # whether a run-time number may be an `np.float64` eagerly
    has_runs: bool = False  # whether any list holds a `Run`


class Tracer:
    def __init__(
        self,
        checkpoint: str | int = "auto",
        tracks_all: bool = False,
        shapes: InputShapes | None = None,
        global_state: GlobalState | None = None,
        decisions: Decisions | None = None,
    ) -> None:
        """With `tracks_all`, any input may be differentiated, whatever its `requires_grad` says."""
        self.checkpoint, self.tracks_all = checkpoint, tracks_all
        self.shapes, self.decisions = shapes or InputShapes(), decisions or Decisions()
        self.global_state = global_state  # None where none of the user's code runs
        self.sizes = Sizes(self.shapes, lambda: self.scope)
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self.sizes.env)
        self.next_decisions: Decisions | None = None  # kept in case the user's code swallows it
        self.staging, self.phis = Staging(), Phis()
        self.callee: Callable[[Any], Any] = lambda fn: fn  # what to run for a user's function
        self.root = self.scope = Scope()
        self.inputs: dict[int, Input] = {}  # by the id of the real tensor
        self.literals: set[int] = set()  # those of `inputs` that `torch.tensor` made
        self.seed: Value | None = None
        self.is_recording = True
        self.refusal: CaptureError | None = None  # kept in case the user's code swallows it
        self.fault: BaseException | None = None  # likewise; see caught_errors.py
        self.pinned_location: Location | None = None
        self.applying: tuple[type, bool] | None = None  # an autograd.Function, and grad mode
        self.custom_functions: set[type] = set()
        self.saved = SavedValues()
        self.backward_reads: Recorder | None = None
        self.new_leaves: list[Tensor] = []  # what the function called requires_grad_() on
        self._aliases: dict[int, tuple[Tensor, Alias]] = {}
        self._without_history: set[Value] = set()
        self.random_sites = 0
        self._frames: dict[FrameType, None] = {}
        self._last_location: Location | None = None

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        outer, _thread.tracer = current(), self
        try:
            with self.fake_mode:
                yield
        finally:
            _thread.tracer = outer

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Torch calls inside the block run on fake tensors and leave no IR."""
        was, self.is_recording = self.is_recording, False
        try:
            with plain_calls():
                yield
        finally:
            self.is_recording = was

    @contextlib.contextmanager
    def at_user_line(self) -> Iterator[None]:
        """Attribute ops to the user's current line, and remember any refusal."""
        frame = next(source.user_frames(), None)
        location = self.pinned_location or (frame and source.location_of(frame))
        if location != self._last_location:
            self.name_variables()
            self._last_location = location
        if frame:
            self._frames[frame] = None
        try:
            with build.at(location):
                yield
        except CaptureError as error:
            self.refusal = self.refusal or error
            raise

    def downgrade(self, what: str) -> None:
        """Note for `explain` that the user's line is compiled rightly, but not at its best."""
        self.staging.downgrades[self.pinned_location or source.caller(), what] = None

    def must_peel(self, site: Site, done: int) -> bool:
        """Whether an earlier attempt found that trip number `done` differs from the later ones."""
        if site in self.decisions.unrolled or done >= self.decisions.peeled_trips(site):
            return False
        trips, cause = self.decisions.peeled[site]
        first = "iteration runs" if trips == 1 else f"{trips} iterations run"
        self.downgrade(f"the first {first} before the loop, as {cause}")
        return True

    def reconsider(self, decisions: Decisions) -> NoReturn:
        """Capture again from the start, with these."""
        self.next_decisions = decisions
        raise Reconsider

    def name_variables(self) -> None:
        """Name values after the user's variables. A frame keeps its locals after it returns."""
        for frame in self._frames:
            if frame.f_locals is not frame.f_globals:
                for name, local in frame.f_locals.items():
                    if isinstance(local, FakeTensor):
                        self.name(local, name)
        self._frames.clear()

    def name(self, tensor: Tensor, name: str) -> None:
        if id(tensor) in self._aliases and name.isidentifier() and name != "_":
            alias = self._aliases[id(tensor)][1]
            value = alias.view if alias.view and alias.is_view else alias.storage.value
            value.name = value.name or name

    @contextlib.contextmanager
    def region(
        self, ops: list[Op], index: Value | None = None, scope: Scope | None = None
    ) -> Iterator[Scope]:
        """Trace into `ops`. Writes to outer tensors are noted in the scope, then undone.

        Given a `scope`, this goes on where that one ended.
        """
        outer = self.scope
        self.scope = scope = scope or Scope(outer, index)
        scope.is_open = True
        for storage, value in scope.after.items():
            storage.value = value
        for storage, error in scope.obscured.items():
            storage.unknown_since = error
        try:
            with build.block(ops):
                yield scope
            self.name_variables()
        finally:
            self.scope, scope.is_open = outer, False
            outer.touched |= scope.touched
            for storage, value in scope.before.items():
                scope.after[storage], storage.value = storage.value, value
            for storage in scope.obscured:
                if storage.scope.is_open:
                    storage.unknown_since = None

    def fake(self, tensor: Tensor) -> Tensor:
        """The fake twin of `tensor`. A real tensor seen for the first time becomes an input."""
        if id(tensor) in self._aliases:
            return tensor
        if id(tensor) not in self.inputs:
            with self.paused(), torch.enable_grad():
                if type(tensor) not in (Tensor, torch.nn.Parameter, FakeTensor):
                    cause = f"the tensor subclass {type(tensor).__name__} is not supported"
                    raise CaptureError(cause, "Pass a plain tensor.")
                type_of(tensor)  # refuses what has no strides
                options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
                fake = torch.empty_strided(*self.shapes.layout(tensor), **options)
                param = Value(type_of(fake))
                if tensor.requires_grad:
                    fake = fake.requires_grad_() if tensor.is_leaf else _with_history(fake)
                elif self.tracks_all and is_differentiable(tensor.dtype):
                    fake = _with_history(fake)
                storage = Storage(param, self.root, fake.stride(), is_input=True)
                storage.is_read_only = tensor.requires_grad and tensor.is_leaf
            self.inputs[id(tensor)] = Input(tensor, fake, param)
            self._aliases[id(fake)] = fake, Alias(storage, self.root)
        return self.inputs[id(tensor)].fake

    def fakes(self, tree: Any) -> Any:
        return pytree.tree_map_only(Tensor, self.fake, tree)

    def twin(self, tensor: Tensor) -> Tensor:
        """Like `fake`, but a tensor that no op has used stays as it is."""
        return self.inputs[id(tensor)].fake if id(tensor) in self.inputs else tensor

    def original(self, tensor: Tensor) -> Tensor:
        """The tensor that the program knows: the real one, if this is an input's twin."""
        return next((x.real for x in self.inputs.values() if x.fake is tensor), tensor)

    def wrap(
        self, value: Value, device: torch.device, strides: Sequence[int] | None = None
    ) -> Tensor:
        """A new fake tensor for a value that no torch op made, such as a carry."""
        with self.paused():
            tensor = torch.empty(self.sizes.shape(value.shape), dtype=value.dtype, device=device)
            if strides:
                tensor = tensor.new_empty_strided(tensor.shape, strides)
            # Whether it needs a gradient is known only from the whole IR, so assume that it does.
            if torch.is_grad_enabled() and is_differentiable(value.dtype):
                tensor = _with_history(tensor)
            self.bind(tensor, value)
        return tensor

    def bind(self, tensor: Tensor, value: Value) -> None:
        if not torch.is_grad_enabled():
            self._without_history.add(value)
        storage = Storage(value, self.scope, tensor.stride())
        self._aliases[id(tensor)] = tensor, Alias(storage, self.scope)

    def bind_view(self, tensor: Tensor, base: Tensor, value: Value) -> None:
        storage = self.alias(base).storage
        self._aliases[id(tensor)] = tensor, Alias(storage, self.scope, storage.value, value)

    def bind_detached(self, tensor: Tensor, base: Tensor) -> None:
        alias = self.alias(base)
        source = alias.storage
        source.histories = source.histories or [source]
        storage = Storage(
            build.stop_gradient(source.value),
            self.scope,
            source.strides,
            histories=source.histories,
        )
        source.histories.append(storage)
        self._aliases[id(tensor)] = tensor, Alias(storage, self.scope, alias.base, alias.view)

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._aliases.values()]

    def is_traced(self, tensor: Tensor) -> bool:
        return id(tensor) in self._aliases

    def is_whole(self, tensor: Tensor) -> bool:
        """Whether `tensor` is traced, and is no view."""
        return self.is_traced(tensor) and not self._aliases[id(tensor)][1].is_view

    def serial(self, tensor: Tensor) -> int:
        """Tensors are numbered as they are made. Inputs, which are older, have negative numbers."""
        fake = self.fake(tensor)
        return self._aliases[id(fake)][1].serial * (1 if self.original(fake) is fake else -1)

    def indices_around(self, tensor: Tensor) -> list[Value]:
        """The indices of the loops that `tensor` was made in."""
        return self._aliases[id(self.fake(tensor))][1].scope.indices

    def is_made_here(self, tensor: Tensor) -> bool:
        """Whether the innermost region that is being traced has made `tensor`."""
        return self._aliases[id(tensor)][1].scope is self.scope

    def is_visible(self, tensor: Tensor) -> bool:
        return id(tensor) in self._aliases and self._aliases[id(tensor)][1].scope.is_open

    def storage(self, tensor: Tensor) -> Storage:
        """Unlike `alias`, this does not count as a use."""
        return self._aliases[id(self.fake(tensor))][1].storage

    def alias(self, tensor: Tensor) -> Alias:
        alias = self._aliases[id(self.fake(tensor))][1]
        if not alias.scope.is_open:
            raise CaptureError(
                "a tensor made inside a loop body or a branch is used outside it",
                "Return it from the body, as a carry or an output.",
            )
        if alias.storage.unknown_since:
            raise alias.storage.unknown_since
        self.scope.touched.add(alias.storage)
        return alias

    def read(self, tensor: Tensor) -> Value:
        alias = self.alias(tensor)
        with plain_calls():  # torch has changed how `apply` works before, and may again
            maker = None if alias.is_view else custom_function_of(self.fake(tensor))
        if maker and maker is not _Link and maker not in self.custom_functions:
            cause = (
                f"the backward of {maker.__name__} cannot be captured with this version of torch"
            )
            raise CaptureError(cause, "Apply it outside the function.")
        if torch.is_grad_enabled() or alias.storage.value in self._without_history:
            return alias.read()
        return build.stop_gradient(alias.read(), reverse_only=True)

    def write(self, tensor: Tensor, value: Value) -> None:
        alias = self.alias(tensor)
        if not torch.is_grad_enabled():
            value = unrecorded_write(alias.read(), value, reverse_only=True)
        value = alias.updated(value)
        alias.storage.has_new_history |= torch.is_grad_enabled()
        for storage in alias.storage.histories or [alias.storage]:
            if storage.scope.is_open or storage is alias.storage:
                new = value if storage is alias.storage else unrecorded_write(storage.value, value)
                is_local = storage.scope is self.scope
                self.assign(storage, self.saved.overwrite(storage, new, tensor, alias, is_local))

    def assign(self, storage: Storage, value: Value) -> None:
        if storage.scope is not self.scope:
            self.scope.before.setdefault(storage, storage.value)
            self.phis.has_outer_writes = True
        storage.value, storage.is_written = value, True
        self.obscure(storage.maybe_same)

    def obscure(self, storages: Iterable[Storage]) -> None:
        """A write may or may not have reached these, so they cannot be read any more.

        It cannot have reached those of a region that has ended, such as the branch beside this one.
        """
        for storage in (x for x in storages if x.scope.is_open):
            error = CaptureError(
                "this in-place write may or may not reach another tensor: a loop or a branch "
                "can return the tensor it was given",
                "Clone the result of the loop or branch, or write out of place.",
            )
            if storage.is_input:
                raise error
            if not storage.unknown_since:
                storage.unknown_since = self.scope.obscured[storage] = error

    def random_bits(self, shape: Shape = ()) -> Value:
        """Fresh random i64s: a pure function of the call's seed, the site and the loop indices."""
        self.seed = self.seed or Value(INDEX, "seed")
        key = build.apply("hash", self.seed, self.random_sites)
        self.random_sites += 1
        for index in self.scope.indices:
            key = build.apply("hash", key, index)
        if not shape:  # scalar arithmetic, which the host can do too
            return build.apply("hash", key, 0)
        counter = build.reshape(build.iota((dims.product(shape),)), shape)
        return build.apply("hash", build.broadcast(key, shape, ()), counter)


def _with_history(tensor: Tensor) -> Tensor:
    """`tensor`, made to require grad without being a leaf, so that it may be written in place."""
    link = torch.empty((), dtype=tensor.dtype, device=tensor.device, requires_grad=True)
    linked: Tensor = _Link.apply(tensor, link)
    return linked


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, link: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor
