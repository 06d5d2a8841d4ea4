"""Stands in for a progress bar during capture. All that is done to the bar becomes an event.

That is right only while the program learns nothing from the bar. If it reads `bar.n`, uses what a
method returns, or reads an object that the bar may change, capture starts over, and treats that
class like any other.
"""

from __future__ import annotations

import functools
import io
import logging
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from tritongrad.compat.cpython.python_bytecode import names_in
from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.events import recipes, recording, shown_values
from tritongrad.frontend.events.recipes import Deferred, Slot
from tritongrad.frontend.python.objects import attributes
from tritongrad.frontend.python.objects.attributes import called
from tritongrad.frontend.python.progress import recognition
from tritongrad.frontend.python.progress.recognition import Wrapper
from tritongrad.frontend.python.values import instances, iterables
from tritongrad.frontend.scalars import disguise
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.contents import cell_contents
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.trace.tracer import active, current
from tritongrad.ir import Value


def wrapper_of(maker: Any) -> Wrapper | None:
    """What is known of the class or the generator `maker`, if it counts as a progress bar."""
    wrapper = recognition.wrapper_of(maker)
    if not wrapper or not recording.takes_calls() or maker in active().decisions.not_bars:
        return None
    return wrapper if instances.is_permanent(maker) or recipes.existed(maker) else None


class Blanks:
    """The items that the host gives a bar in the place of an iterator's."""

    is_done = False

    def __iter__(self) -> Iterator[None]:
        while not self.is_done:
            yield None


@dataclass
class _Made:
    maker: Any
    items: Any
    blanks: Deferred | None
    loops: list[Value] | None  # the indices of those that it was made in, until its one pass


class Bar(Deferred):
    """The placeholder for a bar that the function makes."""

    _made: _Made

    def __init__(self, slot: Slot, made: _Made) -> None:
        object.__setattr__(self, "_source", slot)
        object.__setattr__(self, "_made", made)

    def concretize(self, *_: Any) -> NoReturn:
        recording.give_up_on(self._made.maker)

    __reduce_ex__ = __getitem__ = __contains__ = __next__ = __reversed__ = __format__ = concretize
    __str__ = __call__ = __setitem__ = __delitem__ = concretize

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_fields":  # capture itself probes for these
            raise AttributeError(name)
        if not _is_harmless(self._made.maker, name):
            self.concretize()
        return functools.partial(_call, self._made.maker, self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _hand_over(self._made.maker, value)
        recording.call_later(recipes.of_call(setattr, self, name, value))

    def __enter__(self) -> Bar:
        if not hasattr(self._made.maker, "__enter__"):
            self.concretize()
        recording.call_method_later(self, "__enter__", (), {})
        return self

    def __exit__(self, *raised: Any) -> None:
        if raised[0] is None:
            recording.call_method_later(self, "__exit__", raised, {})

    def __len__(self) -> Any:
        return (
            called(len)(self._made.items)
            if hasattr(self._made.maker, "__len__")
            else self.concretize()
        )

    def __bool__(self) -> bool:
        is_plain = not hasattr(self._made.maker, "__bool__") and not hasattr(
            self._made.maker, "__len__"
        )
        return is_plain or self.concretize()

    def __iter__(self) -> Iterator[Any]:
        """For anything but a `for` statement, such as `list(bar)`."""
        return iter(Wrapped(*unwrapped(self))) if _shows(self._made.maker) else self.concretize()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        is_program = disguise.is_program(frame_at(1), include_proxies=False)
        return self.concretize() if is_program else Bar


for _name in shown_values.OPERATORS:
    setattr(Bar, f"__{_name}__", Bar.concretize)


def _shows(maker: Any) -> bool:
    """Whether `maker` has any output. If not, it is a bar only where that keeps a loop staged."""
    return bool((wrapper := wrapper_of(maker)) and wrapper.shows)


def make(maker: Any, /, *args: Any, **kwargs: Any) -> Bar:
    """`maker(*args, **kwargs)`, for a `maker` that has a `wrapper_of`."""
    wrapper = wrapper_of(maker)
    assert wrapper
    items = args[0] if args else kwargs.get(wrapper.parameter)
    others = [*args[1:], *(x for key, x in kwargs.items() if key != wrapper.parameter)]
    if any(is_a(x, Tensor) for x in pytree.tree_leaves(others)):
        recording.give_up_on(maker)
    _hand_over(maker, others)
    _hand_over_globals(maker, wrapper.functions)
    given, blanks = _for_the_host(maker, wrapper, items)
    if args or wrapper.parameter in kwargs:
        args, kwargs = (
            ((given, *args[1:]), kwargs) if args else ((), kwargs | {wrapper.parameter: given})
        )
    active().events.has_placeholders = True
    recording.call_later(recipes.of_call(maker, *args, **kwargs), slot := Slot())
    return Bar(slot, _Made(maker, items, blanks, active().scope.indices))


def _for_the_host(maker: Any, wrapper: Wrapper, items: Any) -> tuple[Any, Deferred | None]:
    """What the real bar is to wrap in the place of `items`, and the same if that is `Blanks`."""
    if (bounds := iterables.bounds_of(items)) is not None:
        return Deferred(recipes.of_call(range, *bounds)), None
    if items is None or (wrapper.looks_at_items and is_a(items, (Tensor, list, tuple))):
        return items, None
    if wrapper.looks_at_items:
        recording.give_up_on(maker)
    if hasattr(type(items), "__len__") and not is_a(items, (iterables.SymbolicIterable, Bar)):
        return Deferred(recipes.of_call(range, called(len)(items))), None
    recording.call_later(recipes.of_call(Blanks), slot := Slot())
    return Deferred(slot), Deferred(slot)


def method(function: Any) -> Callable[..., Any] | None:
    """What to call for the bound method `function`, if it is one of a bar from before the call."""
    owner = function.__self__
    cls = owner if is_a(owner, type) else type(owner)
    if not wrapper_of(cls) or (owner is not cls and not recipes.existed(owner)):
        return None
    if function.__name__.startswith("__") or not _is_harmless(cls, function.__name__):
        return None
    if owner is not cls:
        recording.hand_over(owner, cls)
    return functools.partial(_call, cls, owner, function.__name__)


def _is_harmless(cls: Any, name: str) -> bool:
    wrapper, member = wrapper_of(cls), attributes.lookup(cls, name) if is_a(cls, type) else None
    return bool(
        wrapper and recognition.leaves_items_alone(getattr(member, "__func__", member), wrapper)
    )


def _call(cls: type, bar: Any, name: str, /, *args: Any, **kwargs: Any) -> None:
    if not recording.discards_result():
        recording.give_up_on(cls)
    member = attributes.lookup(cls, name)
    _hand_over(cls, (args, kwargs))
    _hand_over_globals(cls, [getattr(member, "__func__", member)])
    recording.call_method_later(bar, name, args, kwargs)


def _hand_over(maker: Any, tree: Any) -> None:
    """The real bar gets the objects in `tree`. It must not be able to change the program's."""
    for x in pytree.tree_leaves(tree, _is_shared):
        if _is_shared(x):
            recording.hand_over(x, maker)
        elif not kinds.is_data(x) or (is_a(x, Tensor) and not _shows(maker)):  # it may be kept
            recording.give_up_on(maker)
    for x in pytree.tree_leaves(tree, lambda x: type(x) is list and not x and x is not tree):
        if type(x) is list and not recipes.existed(x):  # the bar may be meant to fill it
            recording.give_up_on(maker)


def _is_shared(x: Any) -> bool:
    return not kinds.is_data(x) and not is_a(x, tuple) and recipes.existed(x)


def _hand_over_globals(maker: Any, functions: Sequence[types.FunctionType]) -> None:
    for function in functions:
        named = [function.__globals__.get(name) for name in names_in(function.__code__)]
        for x in (*named, *map(cell_contents, function.__closure__ or ())):
            is_output = is_a(x, (io.IOBase, logging.Logger, types.ModuleType, type))
            if not kinds.is_value(x) and not is_output and not is_a(x, types.FunctionType):
                recording.hand_over(x, maker)


class Wrapped:
    """What a loop's header gives for `enumerate(bar)` or `zip(bar, ys)`."""

    def __init__(self, items: Any, passes: Sequence[Pass]) -> None:
        self.items, self.passes = items, passes

    def __iter__(self) -> Iterator[Any]:
        for item in called(iter)(self.items):
            advance(self.passes)
            yield item
        finish(self.passes, True)


class Pass:
    """One pass of a loop over a bar."""

    def __init__(self, bar: Any, blanks: Deferred | None) -> None:
        self.iterator, self.blanks = Slot(), blanks
        recording.call_later(recipes.of_call(iter, bar), self.iterator)


def is_bar(x: Any) -> bool:
    if type(x) in (Bar, Wrapped):
        return True
    x = x.x if is_a(x, iterables.Proxy) else x
    wrapper = not kinds.is_data(x) and current() and wrapper_of(type(x))
    return bool(wrapper and wrapper.attribute and recipes.existed(x))


def unwrapped(x: Any) -> tuple[Any, Sequence[Pass]]:
    """Start a pass over each bar that `x` is or has around it. Also returns what is inside."""
    if type(x) is Wrapped:
        return x.items, x.passes
    if not is_bar(x):
        return x, ()
    x = x.x if is_a(x, iterables.Proxy) else x
    if type(x) is Bar:
        if (
            x._made.loops != active().scope.indices
        ):  # a second pass might go on where the first ended
            x.concretize()
        x._made.loops = None
        items, blanks = x._made.items, x._made.blanks
    else:
        wrapper = wrapper_of(type(x))
        assert wrapper and wrapper.attribute
        items, blanks = attributes.get(x, wrapper.attribute), None
        _hand_over_globals(type(x), wrapper.functions)
        recording.hand_over(x, type(x), wrapper.attribute)
    maker, is_staged = x._made.maker if type(x) is Bar else type(x), iterables.as_symbolic(items)
    if items is None or is_bar(items) or (is_staged is None and not _shows(maker)):
        recording.give_up_on(maker)
    return active().hooks.iterated(items), [Pass(x, blanks)]  # type: ignore[union-attr]


def advance(passes: Sequence[Pass]) -> None:
    for each in passes:
        recording.advance_later(each.iterator)


def finish(passes: Sequence[Pass], is_complete: Any) -> None:
    """End the passes. `is_complete` says that the loop ran out of items, and did not break."""
    for each in passes:
        recipe = recipes.of_call(_finish, Deferred(each.iterator), each.blanks, is_complete)
        recording.call_later(recipe)


def _finish(iterator: Iterator[Any], blanks: Blanks | None, is_complete: bool) -> None:
    if blanks:
        blanks.is_done = True
    if is_complete:
        next(iterator, None)
    if isinstance(iterator, types.GeneratorType):
        iterator.close()
