"""A string that is formatted from values which are known only at run time.

message = f"step {t}: {loss:.3f}"       a `Text`, with the recipe for that string
print(message + "!")                    the host formats it, and prints it
table[message]                          Python needs the string: refused, or the loop unrolls
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tritongrad import source
from tritongrad.compat.cpython.python_frames import frame_at
from tritongrad.frontend.checks import emit
from tritongrad.frontend.events import recipes
from tritongrad.frontend.scalars import disguise
from tritongrad.frontend.scalars.symbolic_scalars import is_on_host, specialize_and_retry
from tritongrad.frontend.state.value_kinds import is_a
from tritongrad.frontend.trace.tracer import active, current

# The methods of a string that return another.
METHODS = (
    *("capitalize", "center", "expandtabs", "ljust", "lower", "lstrip", "removeprefix"),
    *("removesuffix", "replace", "rjust", "rstrip", "strip", "title", "upper", "zfill"),
)


def later(function: Callable[..., str], /, *args: Any, **kwargs: Any) -> Any:
    """The placeholder for the string that `function(*args, **kwargs)` returns."""
    active().events.has_placeholders = True
    return Text(recipes.of_call(function, *args, **kwargs))


def picked(flags: Sequence[Any], alternatives: Sequence[Any]) -> Any:
    """The placeholder for the first of the strings `alternatives` whose flag is true.

    The others are not formatted, since their values mean nothing.
    """
    lazy = [
        recipes.Deferred(recipes.source_of(x)._replace(is_lazy=True)) if type(x) is Text else x
        for x in alternatives
    ]
    return later(_first, [*flags], lazy)


def _first(flags: Sequence[bool], alternatives: Sequence[Any]) -> Any:
    found = alternatives[flags.index(True)]
    return found() if callable(found) else found


def _operator(function: Callable[..., Any], other_class: type) -> tuple[Any, Any]:
    def forward(text: Text, other: Any) -> Any:
        is_valid = is_a(other, (other_class, Text))
        return later(function, text, other) if is_valid else NotImplemented

    def reflected(text: Text, other: Any) -> Any:
        return later(function, other, text) if is_a(other, other_class) else NotImplemented

    return forward, reflected


class Text(recipes.Deferred):
    """It passes for a `str`, but is none, so native code cannot mistake it for its contents."""

    __slots__ = ("_location",)

    def __init__(self, recipe: recipes.Recipe) -> None:
        super().__init__(recipe)
        self._location = source.caller()

    def concretize(self, *_: Any, **__: Any) -> NoReturn:
        """Python needs the actual string. That is refused, which may unroll a loop."""
        numbers = [x.number for x in recipes.source_of(self).holes() if x.number is not None]
        if on_host := [*filter(is_on_host, numbers)]:
            specialize_and_retry(on_host)
        emit.refuse(
            "Python needs a string here that is known only at run time, because it is formatted "
            "from a tensor or a loop counter",
            "Such a string serves for printing, for logging, and in a warning or an error. "
            "Otherwise return the values, and format them outside.",
            (site for number in numbers for site in number.sites),
            None if active().events.are_allowed else self._location,  # it is being returned
        )

    __bool__ = __len__ = __iter__ = __contains__ = __getitem__ = __hash__ = concretize
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __int__ = __float__ = concretize
    __format__ = __reduce_ex__ = __fspath__ = concretize
    __add__, __radd__ = _operator(operator.add, str)
    __mul__, __rmul__ = _operator(operator.mul, int)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str if disguise.is_program(frame_at(1), include_proxies=False) else Text

    def __getattr__(self, name: str) -> Any:
        if not hasattr(str, name):
            raise AttributeError(f"'str' object has no attribute {name!r}")
        if name not in (*METHODS, "format"):
            self.concretize()
        return lambda *args, **kwargs: later(getattr(str, name), self, *args, **kwargs)

    def __copy__(self, *_: Any) -> Text:
        return self

    __deepcopy__ = __copy__

    def __str__(self) -> str:
        return self.concretize() if current() else repr(self)

    def __repr__(self) -> str:
        if disguise.is_program(frame_at(1), include_proxies=True):
            self.concretize()
        return "<str known at run time>"
