"""A function or another object that a tensor picks. Each use of it is a branch.

    step = torch.tanh if c else torch.sin        step = Choice([c, not c], [torch.tanh, torch.sin])
    y = step(x)                                  y = torch.tanh(x) if c else torch.sin(x)

The hooks *distribute* an operation over the alternatives, so the program never sees a `Choice`.
Where code that is not rewritten would see one, it is refused.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tritongrad.frontend.checks import emit
from tritongrad.frontend.python.values import instances
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.trace.tracer import active, current


class Choice(instances.Holder):
    """The placeholder for one of several objects. Exactly one of the flags is true."""

    __slots__ = ("alternatives", "flags")
    HELD = ("alternatives",)

    def __init__(self, flags: Sequence[Any], alternatives: Sequence[Any]) -> None:
        self.flags, self.alternatives = tuple(flags), tuple(alternatives)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return distribute(call_program, self, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A template rebuilds it, for a result of the call or for the `ctx` of a backward."""
        return picked, (self.flags, instances.note_part(self, "alternatives"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # capture itself probes for such names
            raise AttributeError(name)
        self.refuse()

    def refuse(self, *_: Any) -> NoReturn:
        names = " or ".join(dict.fromkeys(map(describe, self.alternatives)))
        emit.refuse(
            f"a tensor decides whether this is {names}, but Python needs to know here",
            "Such an object can be called, compared and asked for attributes. Otherwise move this "
            "line into the branch that picks it.",
            {site for x in self.flags if type(x) is SymbolicScalar for site in x.sites},
        )

    __bool__ = __hash__ = __eq__ = __lt__ = __gt__ = __le__ = __ge__ = __index__ = refuse
    __str__ = __format__ = __enter__ = __exit__ = __iter__ = __len__ = refuse
    __getitem__ = __setitem__ = __delitem__ = __contains__ = __next__ = __float__ = refuse

    def __repr__(self) -> str:
        return self.refuse() if current() else "<an object that a tensor picks>"


def picked(flags: Sequence[Any], alternatives: Sequence[Any]) -> Any:
    """The alternative whose flag is true. While the flags are not known, that is a `Choice`."""
    is_known = all(type(flag) is bool for flag in flags)
    return alternatives[flags.index(True)] if is_known else Choice(flags, alternatives)


def can_pick(x: Any) -> bool:
    """Whether `x` can be an alternative. Tensors, numbers and containers become results instead."""
    if is_a(x, (str, enum.Enum)) or instances.is_permanent(x):
        return is_a(x, enum.Enum) or not is_a(x, int | float)
    return not (kinds.is_data(x) or kinds.collection_class(x) or type(x) is types.CellType)


def describe(x: Any) -> str:
    if is_a(x, (str, enum.Enum)):
        return repr(x) if type(x) is str else f"{type(x).__name__}.{getattr(x, 'name', x)}"
    is_named = callable(x) and not instances.is_plain(x) and hasattr(x, "__name__")
    return f"`{x.__name__}`" if is_named else f"a `{type(x).__name__}`"


def among(*values: Any) -> bool:
    return any(type(x) is Choice for x in values)


def distribute(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`operation(*args, **kwargs)`, in one arm for each alternative of the first `Choice` given."""
    choice = next(x for x in (*args, *kwargs.values()) if type(x) is Choice)

    def arm(i: int) -> Any:
        read(Reads.contents, kwargs)  # so that the branch notices changes to what it is given
        one = instances.note_part(choice, "alternatives")[i]
        given = (one if x is choice else x for x in args)
        return operation(*given, **{k: one if x is choice else x for k, x in kwargs.items()})

    def from_on(i: int) -> Any:
        if i == len(choice.flags) - 1:
            return arm(i)
        return hooks().choose(choice.flags[i], lambda: arm(i), lambda: from_on(i + 1))

    return from_on(0)


def call_program(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's `function`. blame.py knows this frame, and blames the program for errors."""
    return active().callee(function)(*args, **kwargs)


def hooks() -> Any:
    """The functions that rewritten code calls, which are in a higher layer."""
    return active().hooks
