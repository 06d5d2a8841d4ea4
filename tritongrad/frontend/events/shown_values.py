"""Values that a compiled program cannot compute with, but that a message can show.

print(h.tolist(), round(loss.item(), 3))        the host makes both, from `h` and the loss
h.tolist()[0]                                   refused
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from tritongrad import source
from tritongrad.compat.cpython import python_bytecode
from tritongrad.errors import CaptureError
from tritongrad.frontend.events import recipes, recording
from tritongrad.frontend.trace.tracer import active

_BINARY = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"
OPERATORS = (*_BINARY, *(f"r{x}" for x in _BINARY), "lt", "le", "gt", "ge", "neg", "pos", "invert")
_OTHERS = (
    *("bool", "len", "iter", "contains", "getitem", "setitem", "hash", "int", "float", "index"),
    *("eq", "ne", "abs", "round", "array", "format", "reduce_ex"),
)


class Shown(recipes.Deferred):
    """The placeholder. Any use but in a message is refused, at the line that made it."""

    __slots__ = ("_refusal",)

    def __init__(self, recipe: recipes.Recipe, refusal: CaptureError) -> None:
        super().__init__(recipe)
        self._refusal = refusal

    def concretize(self, *_: Any, **__: Any) -> NoReturn:
        with active().at_user_line():
            raise self._refusal

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name == "_fields":  # capture itself probes for these
            raise AttributeError(name)
        self.concretize()


for _name in (*OPERATORS, *_OTHERS):
    setattr(Shown, f"__{_name}__", Shown.concretize)


def is_possible() -> bool:
    """Whether the result of the program's present call goes straight into a larger expression."""
    frame = source.acting_frame()
    is_seen = recording.is_possible() and source.is_rewritten(frame.f_code)
    return is_seen and not python_bytecode.next_operation(frame).startswith(("STORE", "RETURN"))


def later(refusal: CaptureError, function: Callable[..., Any], /, *args: Any) -> Shown:
    """The placeholder for `function(*args)`. `refusal` is for any other use of it."""
    active().events.has_placeholders = True
    return Shown(recipes.of_call(function, *args), refusal)
