"""The state of one attempt at capture: which IR value each fake tensor stands for.

The user's code computes on fake tensors, which have a shape and a dtype but no data. For each ATen
call, frontend/aten reads the operands' values here, emits IR, and binds the result:

    y = x.tanh()        read(x) is %x; emit %y = tanh %x; bind(y, %y)
    y += 1              read(y) is %y; emit %z = add %y, 1; write(y, %z)
    return y            read(y) is now %z

A real tensor that the code touches becomes a parameter of the function. `aliasing.py` handles
views, and `records.py` holds what the higher layers keep here.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from tritongrad import source
from tritongrad.compat.cpython.python_frames import locals_of
from tritongrad.compat.torch.torch_autograd import custom_function_of
from tritongrad.compat.torch.torch_fakes import FakeTensor, FakeTensorMode
from tritongrad.compat.torch.torch_modes import without_overrides
from tritongrad.compat.torch.torch_patches import no_imaginary_gpus
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.errors import CaptureError, InputError
from tritongrad.frontend.state.host_values import HostValues
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.trace.aliasing import Alias, Scope, Storage, unrecorded_write
from tritongrad.frontend.trace.decisions import Decisions, LoopSite, Reconsider
from tritongrad.frontend.trace.draw_record import DrawRecord
from tritongrad.frontend.trace.input_shapes import InputShapes
from tritongrad.frontend.trace.phi_record import Phis
from tritongrad.frontend.trace.records import (
    AutogradRecord,
    CallContext,
    CheckRecord,
    Downgrades,
    EventRecord,
    ScalarRecord,
    SelectionRecord,
    Staging,
)
from tritongrad.frontend.trace.saved_values import SavedValues
from tritongrad.frontend.trace.sizes import Sizes
from tritongrad.frontend.trace.torch_settings import GlobalState
from tritongrad.ir import Location, Op, Shape, TensorType, Value, build, dims
from tritongrad.ir.types import DTYPE_NAMES, INDEX, is_differentiable
from tritongrad.tuning import Tuning

_thread = threading.local()


def current() -> Tracer | None:
    """The capture that this thread is running, if any."""
    return getattr(_thread, "tracer", None)


def active() -> Tracer:
    """Like `current`, for code that runs only during capture."""
    tracer = current()
    assert tracer, "only capture runs this"
    return tracer


def type_of(tensor: Tensor) -> TensorType:
    """The IR type of a tensor. Raises if the IR cannot hold it."""
    if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided or tensor.is_nested:
        kind = tensor.dtype if tensor.dtype not in DTYPE_NAMES else "sparse or nested"
        raise CaptureError(
            f"{kind} tensors are not supported", "Use them outside the compiled function."
        )
    if not torch.backends.cuda.is_built() and tensor.is_cuda:
        # Autograd would abort the process as soon as such a tensor needed a gradient.
        raise InputError(
            "CUDA tensors, even fake ones, need a build of torch with CUDA, and this is not one",
            "Install one, which needs no GPU, or use CPU tensors and target='triton:sm_90'.",
        )
    return TensorType(tensor.dtype, tuple(map(active().sizes.dim, tensor.shape)))


class TracedInput(NamedTuple):
    """A tensor that existed before the call, its fake, and the function's parameter for it."""

    real: Tensor
    fake: Tensor
    param: Value


class Tracer:
    def __init__(
        self,
        checkpoint: str | int = "auto",
        tracks_all: bool = False,
        shapes: InputShapes | None = None,
        global_state: GlobalState | None = None,
        decisions: Decisions | None = None,
        call: CallContext | None = None,
        tuning: Tuning | None = None,
        host: HostValues | None = None,
    ) -> None:
        """`checkpoint` is the policy for loops. `tracks_all` treats every input as differentiable,
        whatever its `requires_grad` says, as a `torch.func` transform needs."""
        # What this attempt starts from
        self.checkpoint, self.tracks_all = checkpoint, tracks_all
        self.shapes, self.decisions = shapes or InputShapes(), decisions or Decisions()
        self.call, self.tuning = call or CallContext(), tuning or Tuning()
        self.host = host or HostValues(Reads([], None), None)  # what the guard computes
        self.global_state = global_state  # None when no user code is traced

        # Tensors and sizes
        self.root = self.scope = Scope()  # the whole function, and the region being traced
        self.sizes = Sizes(self.shapes, lambda: self.scope)
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=self.sizes.env)
        self.is_recording = True
        self.inputs: dict[int, TracedInput] = {}  # by the id of the real tensor
        self.literals: set[int] = set()  # the keys of the `inputs` that `torch.tensor` made
        self.new_leaves: list[Tensor] = []  # the tensors that `requires_grad_()` was called on
        self._aliases: dict[int, tuple[Tensor, Alias]] = {}  # by the id of the fake tensor
        self.without_history: set[Value] = set()  # the values that were made under `no_grad`

        # Random numbers
        self.seed: Value | None = None  # a parameter of the function, once anything is drawn
        self.draws = DrawRecord()  # from Python's and NumPy's generators
        self.random_sites = 0  # how many draws have been traced

        # The user's code
        self.hooks: ModuleType | None = None  # python/hooks.py, which rewritten code calls
        self.callee: Callable[[Any], Any] = lambda fn: fn  # gives what to call for a function
        self.torch_calls = 0  # how many it has made so far
        self.parameter_uses: list[int] = []  # the id of each `Parameter` that those were given
        self.pinned_location: Location | None = None  # overrides the line that it is running
        self._frames: dict[FrameType, None] = {}  # whose variables have yet to name values
        self._last_location: Location | None = None

        # Why this attempt must end. These are kept in case the user's code catches the exception.
        self.refusal: CaptureError | None = None
        self.fatal_error: BaseException | None = None  # see caught_errors.py
        self.next_decisions: Decisions | None = None  # see `reconsider`

        # `torch.autograd.Function`
        self.custom_functions: set[type] = set()  # the classes whose backward has been captured
        self.backward_reads: Any = None  # a `Recorder` of backward_reads.py

        # What the layers above remember
        self.staging, self.downgrades = Staging(), Downgrades()
        self.checks, self.scalars = CheckRecord(), ScalarRecord()
        self.phis, self.saved = Phis(), SavedValues()
        self.events, self.autograd = EventRecord(), AutogradRecord()
        self.selections = SelectionRecord()

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the thread's current tracer, and make new tensors fake."""
        outer, _thread.tracer = current(), self
        try:
            with no_imaginary_gpus(), self.fake_mode:
                yield
        finally:
            _thread.tracer = outer

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Torch calls inside the block still run on fake tensors, but emit no IR."""
        was, self.is_recording = self.is_recording, False
        try:
            with without_overrides():
                yield
        finally:
            self.is_recording = was

    @contextlib.contextmanager
    def at_user_line(self) -> Iterator[None]:
        """Attribute the ops emitted in the block to the user's current line.

        A refusal is also remembered, in case the user's code catches it.
        """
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
        """Note for `explain` that the user's line compiles correctly, but not at its best."""
        self.downgrades.others[self.pinned_location or source.caller(), what] = None

    def must_peel(self, site: LoopSite, done: int) -> bool:
        """Whether the next iteration of the loop at `site`, after `done` of them, must be traced
        before the loop, because an earlier attempt found that it differs from the later ones.
        """
        if site in self.decisions.unrolled or done >= self.decisions.peeled_iterations(site):
            return False
        count, cause = self.decisions.peeled[site]
        first = "iteration runs" if count == 1 else f"{count} iterations run"
        self.downgrade(f"the first {first} before the loop, as {cause}")
        return True

    def reconsider(self, decisions: Decisions) -> NoReturn:
        """End this attempt, and capture again from the start with `decisions`."""
        self.next_decisions = decisions
        raise Reconsider

    def name_variables(self) -> None:
        """Name IR values after the user's variables that hold them, for readable dumps.

        The frames may have returned by now, but they keep their locals.
        """
        for frame in self._frames:
            if (variables := locals_of(frame)) is not frame.f_globals:
                for name, local in variables.items():
                    if issubclass(type(local), FakeTensor):  # a proxy must not be asked
                        self.name(local, name)
        self._frames.clear()

    def name(self, tensor: Tensor, name: str) -> None:
        """Name the value of `tensor`, unless it has a name already."""
        if id(tensor) in self._aliases and name.isidentifier() and name != "_":
            alias = self._aliases[id(tensor)][1]
            value = alias.view if alias.view and alias.is_view else alias.storage.value
            value.name = value.name or name

    @contextlib.contextmanager
    def region(
        self, ops: list[Op], index: Value | None = None, scope: Scope | None = None
    ) -> Iterator[Scope]:
        """Trace the body of a loop or branch into `ops`. `index` is the loop's index, if any.

        Writes to tensors from outside are recorded in the scope, and undone when the block ends.
        Pass an earlier `scope` to resume it, with its writes in effect again.
        """
        outer = self.scope
        self.scope = scope = scope or Scope(outer, index)
        scope.is_open, scope.ops = True, ops
        for storage, value in scope.after.items():
            storage.value = value
        for storage, error in scope.invalidated.items():
            storage.invalidation = error
        try:
            with build.block(ops):
                yield scope
            self.name_variables()
        finally:
            self.scope, scope.is_open = outer, False
            outer.touched |= scope.touched
            for storage, value in scope.before.items():
                scope.after[storage], storage.value = storage.value, value
            for storage in scope.invalidated:
                if storage.scope.is_open:
                    storage.invalidation = None

    def fake(self, tensor: Tensor) -> Tensor:
        """The fake for `tensor`. A real tensor that is seen for the first time becomes an input."""
        if id(tensor) in self._aliases:
            return tensor
        if type(tensor) is torch.nn.Parameter:
            self.parameter_uses.append(id(tensor))
        if id(tensor) not in self.inputs:
            with self.paused(), torch.enable_grad():
                if type(tensor) not in (Tensor, torch.nn.Parameter, FakeTensor):
                    cause = f"the tensor subclass {type(tensor).__name__} is not supported"
                    raise CaptureError(cause, "Pass a plain tensor.")
                type_of(tensor)  # refuses sparse and nested tensors, which have no strides
                options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
                fake = torch.empty_strided(*self.shapes.layout(tensor), **options)
                param = Value(type_of(fake))
                if tensor.requires_grad:
                    fake = fake.requires_grad_() if tensor.is_leaf else _with_history(fake)
                elif self.tracks_all and is_differentiable(tensor.dtype):
                    fake = _with_history(fake)
                storage = Storage(param, self.root, fake.stride(), is_input=True)
                storage.is_read_only = tensor.requires_grad and tensor.is_leaf
            self.inputs[id(tensor)] = TracedInput(tensor, fake, param)
            self._aliases[id(fake)] = fake, Alias(storage, self.root)
        return self.inputs[id(tensor)].fake

    def fakes(self, tree: Any) -> Any:
        return pytree.tree_map_only(Tensor, self.fake, tree)

    def fake_if_input(self, tensor: Tensor) -> Tensor:
        """Like `fake`, but never adds an input: a tensor that no op has used stays as it is."""
        return self.inputs[id(tensor)].fake if id(tensor) in self.inputs else tensor

    def original(self, tensor: Tensor) -> Tensor:
        """The real tensor, if `tensor` is the fake of an input. Otherwise `tensor` itself."""
        return next((x.real for x in self.inputs.values() if x.fake is tensor), tensor)

    def wrap(
        self, value: Value, device: torch.device, strides: Sequence[int] | None = None
    ) -> Tensor:
        """A new fake tensor for a value that no torch op made, such as a loop's carry."""
        with self.paused():
            tensor = torch.empty(self.sizes.shape(value.shape), dtype=value.dtype, device=device)
            if strides:
                tensor = tensor.new_empty_strided(tensor.shape, strides)
            # Only the whole IR shows whether it needs a gradient, so assume that it does.
            if torch.is_grad_enabled() and is_differentiable(value.dtype):
                tensor = _with_history(tensor)
            self.bind(tensor, value)
        return tensor

    def bind(self, tensor: Tensor, value: Value) -> None:
        """Let `tensor` stand for `value`, in memory of its own."""
        if not torch.is_grad_enabled():
            self.without_history.add(value)
        storage = Storage(value, self.scope, tensor.stride())
        self._aliases[id(tensor)] = tensor, Alias(storage, self.scope)

    def bind_view(self, tensor: Tensor, base: Tensor, value: Value) -> None:
        """Let `tensor` stand for `value`, which view ops have computed from `base`."""
        storage = self.alias(base).storage
        self._aliases[id(tensor)] = tensor, Alias(storage, self.scope, storage.value, value)

    def bind_detached(self, tensor: Tensor, base: Tensor) -> None:
        """Let `tensor` be `base.detach()`: the same memory, with no gradient."""
        alias = self.alias(base)
        source = alias.storage
        source.detached_aliases = source.detached_aliases or [source]
        storage = Storage(
            build.stop_gradient(source.value),
            self.scope,
            source.strides,
            detached_aliases=source.detached_aliases,
        )
        source.detached_aliases.append(storage)
        self._aliases[id(tensor)] = tensor, Alias(storage, self.scope, alias.base, alias.view)

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._aliases.values()]

    def is_traced(self, tensor: Tensor) -> bool:
        return id(tensor) in self._aliases

    def is_base(self, tensor: Tensor) -> bool:
        """Whether `tensor` is traced, and is not a view."""
        return self.is_traced(tensor) and not self._aliases[id(tensor)][1].is_view

    def serial(self, tensor: Tensor) -> int:
        """A number that grows with each new tensor. Inputs, being older, have negative numbers."""
        fake = self.fake(tensor)
        return self._aliases[id(fake)][1].serial * (1 if self.original(fake) is fake else -1)

    def scope_of(self, tensor: Tensor) -> Scope:
        """The region that made `tensor`."""
        return self._aliases[id(self.fake(tensor))][1].scope

    def indices_around(self, tensor: Tensor) -> list[Value]:
        """The indices of the loops that `tensor` was made in."""
        return self.scope_of(tensor).indices

    def is_made_here(self, tensor: Tensor) -> bool:
        """Whether the innermost region that is being traced has made `tensor`."""
        return self._aliases[id(tensor)][1].scope is self.scope

    def is_visible(self, tensor: Tensor) -> bool:
        """Whether `tensor` is traced, and the region that made it has not ended."""
        return id(tensor) in self._aliases and self._aliases[id(tensor)][1].scope.is_open

    def storage(self, tensor: Tensor) -> Storage:
        """The storage of `tensor`. Unlike `alias`, this does not count as a use."""
        return self._aliases[id(self.fake(tensor))][1].storage

    def alias(self, tensor: Tensor) -> Alias:
        """The alias of `tensor`, for a use in this region. Refuses if it is unreadable."""
        alias = self._aliases[id(self.fake(tensor))][1]
        if not alias.scope.is_open:
            raise CaptureError(
                "a tensor made inside a loop body or a branch is used outside it",
                "Return it from the body, as a carry or an output.",
            )
        if alias.storage.invalidation:
            raise alias.storage.invalidation
        self.scope.touched.add(alias.storage)
        return alias

    def read(self, tensor: Tensor) -> Value:
        """The present value of `tensor`. Under `no_grad`, no gradient flows back through it."""
        alias = self.alias(tensor)
        with without_overrides():  # in case a new torch bypasses our interception of `apply`
            maker = None if alias.is_view else custom_function_of(self.fake(tensor))
        if maker and maker is not _Link and maker not in self.custom_functions:
            cause = (
                f"the backward of {maker.__name__} cannot be captured with this version of torch"
            )
            raise CaptureError(cause, "Apply it outside the compiled function.")
        if torch.is_grad_enabled() or alias.storage.value in self.without_history:
            return alias.read()
        return build.stop_gradient(alias.read(), reverse_only=True)

    def write(self, tensor: Tensor, value: Value) -> None:
        """Write `value` to `tensor` in place. Its views and detached aliases change too."""
        alias = self.alias(tensor)
        if not torch.is_grad_enabled():
            value = unrecorded_write(alias.read(), value, reverse_only=True)
        value = alias.updated(value)
        alias.storage.has_new_history |= torch.is_grad_enabled()
        for storage in alias.storage.detached_aliases or [alias.storage]:
            if storage.scope.is_open or storage is alias.storage:
                new = value if storage is alias.storage else unrecorded_write(storage.value, value)
                is_local = storage.scope is self.scope
                self.assign(storage, self.saved.overwrite(storage, new, tensor, alias, is_local))

    def assign(self, storage: Storage, value: Value) -> None:
        """Set the value of a whole storage, and invalidate the storages that may alias it."""
        if storage.scope is not self.scope:
            self.scope.before.setdefault(storage, storage.value)
            self.phis.has_outer_writes = True
        storage.value, storage.is_written = value, True
        self.invalidate(storage.may_alias)

    def invalidate(self, storages: Iterable[Storage]) -> None:
        """Make `storages` unreadable, since a write may or may not have reached them.

        A later read raises `CaptureError`. An input raises now, as the caller can read it. Storages
        of a region that has ended, such as the other arm of this branch, cannot have been reached.
        """
        for storage in (x for x in storages if x.scope.is_open):
            if storage.refuse_write:
                storage.refuse_write()
            error = CaptureError(
                "this in-place write may or may not reach another tensor: the result of a loop or "
                "branch can be the very tensor that went into it, depending on the data",
                "Clone the result of the loop or branch, or write out of place.",
            )
            if storage.is_input:
                raise error
            if not storage.invalidation:
                storage.invalidation = self.scope.invalidated[storage] = error

    def random_bits(self, shape: Shape = ()) -> Value:
        """New random int64s: a hash of the call's seed, the number of this draw in the program, the
        indices of the enclosing loops and the element's position.
        """
        # A kernel is compiled in advance for the width of its integers' examples.
        self.seed = self.seed or Value(INDEX, "seed", example=2**62)
        key = build.apply("hash", self.seed, self.random_sites)
        self.random_sites += 1
        for index in self.scope.indices:
            key = build.apply("hash", key, index)
        if not shape:  # scalar arithmetic, which the host can do too
            return build.apply("hash", key, 0)
        counter = build.reshape(build.iota((dims.product(shape),)), shape)
        return build.apply("hash", build.broadcast(key, shape, ()), counter)


def _with_history(tensor: Tensor) -> Tensor:
    """Make `tensor` require grad without being a leaf, so that it may be written in place."""
    link = torch.empty((), dtype=tensor.dtype, device=tensor.device, requires_grad=True)
    linked: Tensor = _Link.apply(tensor, link)
    return linked


def has_made_up_history(tensor: Tensor) -> bool:
    """Whether the `grad_fn` of `tensor` is from `_with_history`, and not the one of eager mode."""
    return custom_function_of(tensor) is _Link


class _Link(torch.autograd.Function):
    """Gives a tensor a `grad_fn`. Its backward never runs."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, link: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor
