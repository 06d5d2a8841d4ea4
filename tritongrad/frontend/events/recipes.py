"""Recipes, by which the host makes a Python object from values that the program computes.

    ("step", t, [h])        a template of the tuple, with holes for %t and %h

A recipe is a copy. It shows the object as it is now, whatever the program does to it afterwards.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_modes
from tritongrad.frontend.checks import emit
from tritongrad.frontend.events import grad_labels
from tritongrad.frontend.phis import broadcasts
from tritongrad.frontend.scalars import sizes_as_ints
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state import templates
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.snapshot import read_parts, will_change
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.trace.sizes import SYMBOLIC
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Value, build

RAGGED = "this line shows a tensor whose size the data decides, in a loop or a branch"
_CHAIN = "__cause__", "__context__", "__suppress_context__"


@dataclass(eq=False)
class Hole:
    """A tensor or a Python number that the program computes."""

    value: Value
    device: torch.device | None = None  # None for a number
    label: grad_labels.Label | None = None
    number: SymbolicScalar | None = None

    def filled(self, x: Tensor) -> Any:
        if self.device is None:
            cls = self.number is not None and self.number.numpy_class
            return cls(x.item()) if cls else x.item()
        x = x.to(self.device, copy=True)
        return self.label.attached(x) if self.label else x


class Slot:
    """Stands for what an earlier event of the same call has returned."""


class Existing(NamedTuple):
    """An object from before the call, which the guard fetches on each call."""

    position: int  # of its path in the snapshot


Known: TypeAlias = Mapping[Hole | Slot | Existing, Any]


class Recipe(NamedTuple):
    """Makes the result of `function(*args, **kwargs)`."""

    template: templates.Template  # of those three
    leaves: Sequence[Any]  # each is a `Hole`, a `Slot`, an `Existing`, a `Recipe` or the function
    is_lazy: bool = False  # whether another recipe gets a function that makes it, in its place

    def holes(self) -> Iterator[Hole]:
        return self.parts_of(Hole)

    def parts_of(self, cls: type) -> Iterator[Any]:
        for leaf in self.leaves:
            if type(leaf) is Recipe:
                yield from leaf.parts_of(cls)
            elif type(leaf) is cls:
                yield leaf

    def parts(self, known: Known) -> Any:
        """The function, its arguments and its keywords. `known` fills the holes and slots."""
        return self.template.unflatten([_made(leaf, known) for leaf in self.leaves])

    def make(self, known: Known) -> Any:
        function, args, kwargs = self.parts(known)
        return function(*args, **kwargs)


def _made(leaf: Any, known: Known) -> Any:
    if type(leaf) is Recipe:
        return functools.partial(leaf.make, known) if leaf.is_lazy else leaf.make(known)
    return known[leaf] if type(leaf) in (Hole, Slot, Existing) else leaf


class Deferred:
    """The base of placeholders for objects that the host will make."""

    __slots__ = ("_source",)

    def __init__(self, source: Recipe | Slot | Hole) -> None:
        self._source = source

    def concretize(self) -> NoReturn:
        """Python needs the actual object."""
        raise NotImplementedError


def source_of(x: Deferred) -> Any:
    return object.__getattribute__(x, "_source")


def of_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Recipe:
    """The recipe for a call that the host will make."""
    call = function, args, kwargs
    for _ in _reachable(call):  # it reports the reads
        pass
    with active().at_user_line():
        leaves, template = templates.flatten(call, lambda x: x is function or _is_leaf(x))
        return Recipe(template, [x if x is function else _leaf(x) for x in leaves])


def is_late(x: Any, counts_sizes: bool) -> bool:
    """Whether `x` is, or holds, something whose value is not known until the program runs."""
    classes = Tensor, SymbolicScalar, Deferred, *(SYMBOLIC if counts_sizes else ())
    return any(is_a(part, classes) for part in _reachable(x))


def _reachable(root: Any) -> Iterator[Any]:
    """`root`, and the objects in it that a recipe would copy or refer to."""
    pending, seen = [root], {}
    while pending:
        if id(x := pending.pop()) in seen:
            continue
        seen[id(x)] = x
        yield x
        if type(x) is torch.Size:
            pending += x
        elif is_a(x, BaseException):
            pending += (*x.args, *vars(x).values())
        elif is_a(x, kinds.BUFFERS):
            will_change(x)
        elif not kinds.is_data(x) and not _is_leaf(x) and not is_a(x, type):
            pending += read_parts(x)
            pending += () if callable(x) else (kinds.namespace_of(x) or {}).values()


def _is_leaf(x: Any) -> bool:
    if is_a(x, (Tensor, SymbolicScalar, Deferred, BaseException, *SYMBOLIC)):
        return True
    if type(x) is torch.Size:
        return any(is_a(n, SYMBOLIC) for n in x)
    if any(x is other for other, *_ in active().events.handed_over):
        return existed(x)
    is_copied = kinds.collection_class(x) or hasattr(type(x), "__dataclass_fields__")
    return not (is_copied or kinds.is_data(x) or is_a(x, (type, *kinds.BUFFERS))) and existed(x)


def existed(x: Any) -> bool:
    """Whether `x` was there before the call."""
    snapshot = active().call.snapshot
    return snapshot is not None and snapshot.label_of(x) is not None


def _leaf(x: Any) -> Any:
    if is_a(x, Deferred):
        return source_of(x)
    if is_a(x, Tensor):
        return _tensor(x)
    if is_a(x, (SymbolicScalar, *SYMBOLIC)):
        number = SymbolicScalar.lift(sizes_as_ints.plain(x))
        return Hole(number.value, number=number)
    if type(x) is torch.Size:
        return of_call(torch.Size, [*x])
    if is_a(x, BaseException):
        return of_error(x)
    return _existing(x)


def _existing(x: Any) -> Existing:
    """The host will see `x` as it was before the call, since the call's writes come last."""
    snapshot = active().call.snapshot
    assert snapshot
    for watched in snapshot.watched_objects:
        if watched.instance is x and watched.changes()[1]:
            cause = f"this line shows `{watched.label}`, which the function has changed"
            emit.refuse(cause, "Show the attributes that matter, one by one.", ())
    return Existing(snapshot.position_of(x) or 0)


def _tensor(x: Tensor) -> Hole | Recipe:
    tracer = active()
    with torch_modes.without_overrides():
        fake = tracer.fake(x)
        if tracer.scope is not tracer.root and not all(map(tracer.sizes.is_known, fake.shape)):
            emit.refuse(RAGGED, "Show a reduction of it, such as its sum.", ())
        is_tensor = broadcasts.tested(tracer, fake, lambda y: isinstance(y, Tensor))
    if is_tensor is None:
        return _hole(fake)
    cls = next(iter(getattr(broadcasts.of(tracer, fake), "classes", [float])))
    return of_call(_tensor_or_number, Deferred(_hole(fake)), is_tensor, cls)


def _tensor_or_number(x: Tensor, is_tensor: bool, cls: type) -> Any:
    """A variable such as `total = 0` is a number until it meets a tensor."""
    return x if is_tensor else cls(x.flatten()[0].item())


def _hole(fake: Tensor) -> Hole:
    tracer = active()
    with torch_modes.without_overrides():
        broadcasts.note_shape(tracer, fake)
        value = tracer.alias(fake).read()
        return Hole(build.stop_gradient(value), fake.device, grad_labels.of(tracer, fake, value))


def of_error(error: BaseException) -> Recipe:
    """The recipe for a copy of `error`. Its constructor has run already, and does not again."""
    slots = (name for cls in type(error).__mro__ for name in vars(cls).get("__slots__", ()))
    fields = {name: getattr(error, name) for name in slots if hasattr(error, name)} | vars(error)
    fields |= {name: getattr(error, name) for name in _CHAIN}
    args = error.__reduce__()[1] if isinstance(error, OSError) else error.args  # with its file
    return of_call(_error, type(error), args, fields)


def _error(
    cls: type[BaseException], args: tuple[Any, ...], fields: dict[str, Any]
) -> BaseException:
    native: Any = next(x for x in cls.__mro__ if x.__module__ == "builtins")
    error: BaseException = native.__new__(cls, *args)
    native.__init__(error, *args)
    for name, value in fields.items():
        object.__setattr__(error, name, value)
    return error
