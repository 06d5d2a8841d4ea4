"""Recipes, by which the host makes a Python object from values that the program computes.

    ("step", t, [h])        a template of the tuple, with holes for %t and %h

A recipe is a copy. It shows the object as it is now, whatever the program does to it afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read, read_parts, will_change
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.trace.decisions import LoopSite
from tritongrad.frontend.trace.sizes import SYMBOLIC
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Value, build

_CHAIN = "__cause__", "__context__", "__suppress_context__"


@dataclass(eq=False)
class Hole:
    """A tensor or a Python number that the program computes."""

    value: Value
    device: torch.device | None = None  # None for a number
    label: grad_labels.Label | None = None
    sites: frozenset[LoopSite] = frozenset()  # the loops whose unrolling would make it known
    number: SymbolicScalar | None = None  # if it is on the host, or one of NumPy's

    def filled(self, x: Tensor) -> Any:
        if self.device is None:
            cls = self.number is not None and self.number.numpy_class
            return cls(x.item()) if cls else x.item()
        x = x.to(self.device, copy=True)
        return self.label.attached(x) if self.label else x


class Slot:
    """Stands for what an earlier event of the same call has returned."""


class Recipe(NamedTuple):
    """Makes the result of `function(*args, **kwargs)`."""

    template: templates.Template  # of those three
    leaves: Sequence[Any]  # each is a `Hole`, a `Slot`, a `Recipe`, or an object to use as it is

    def holes(self) -> Iterator[Hole]:
        for leaf in self.leaves:
            if type(leaf) is Recipe:
                yield from leaf.holes()
            elif type(leaf) is Hole:
                yield leaf

    def parts(self, known: Mapping[Hole | Slot, Any]) -> Any:
        """The function, its arguments and its keywords. `known` fills the holes and slots."""
        return self.template.unflatten([_made(leaf, known) for leaf in self.leaves])

    def make(self, known: Mapping[Hole | Slot, Any]) -> Any:
        function, args, kwargs = self.parts(known)
        return function(*args, **kwargs)


def _made(leaf: Any, known: Mapping[Hole | Slot, Any]) -> Any:
    if type(leaf) is Recipe:
        return leaf.make(known)
    return known[leaf] if type(leaf) in (Hole, Slot) else leaf


class Deferred:
    """The base of placeholders for objects that the host will make."""

    __slots__ = ("_source",)

    def __init__(self, source: Recipe | Slot) -> None:
        self._source = source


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
        is_special = number.path or number.numpy_class
        return Hole(number.value, sites=number.sites, number=number if is_special else None)
    if type(x) is torch.Size:
        return of_call(torch.Size, [*x])
    if is_a(x, BaseException):
        return of_error(x)
    return shared(x)


def shared(x: Any) -> Any:
    """Guard that `x` is the same object on later calls, so that the host can use it."""
    snapshot = active().call.snapshot
    for watched in snapshot.watched_objects if snapshot else ():
        if watched.instance is x and watched.changes()[1]:
            cause = f"this line shows `{watched.label}`, which the function has changed"
            emit.refuse(cause, "Show the attributes that matter, one by one.", ())
    read(Reads.pin, x)
    return x


def _tensor(x: Tensor) -> Hole:
    tracer = active()
    with torch_modes.without_overrides():
        fake = tracer.fake(x)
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
