"""The attributes that each op may have, and their values. `ops` checks how they fit its types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tritongrad.ir.checks import ERRORS
from tritongrad.ir.dims import Size
from tritongrad.ir.errors import VerifyError
from tritongrad.ir.nodes import Op
from tritongrad.ir.ops import Slot


class _Values(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]
    is_required: bool = True

    def optional(self) -> _Values:
        return self._replace(is_required=False)


def _of_type(description: str, *types: type) -> _Values:
    return _Values(description, lambda x: type(x) in types)


def _list_of(description: str, item: _Values) -> _Values:
    return _Values(description, lambda xs: type(xs) is tuple and all(map(item.accepts, xs)))


def _one_of(*words: str) -> _Values:
    return _Values(" or ".join(f'"{word}"' for word in words), words.__contains__)


_BOOL, _STRING = _of_type("true or false", bool), _of_type("a string", str)
_INTEGER, _DIMENSION = _of_type("an integer", int), _of_type("a dimension", int, Size)
_POSITIVE = _Values("a positive integer", lambda x: type(x) is int and x > 0)
_AXES = _list_of("a list of axes", _INTEGER)
_SLOT = _of_type("an operand, such as $0", Slot)
_SLOTS = _list_of("a list of operands", _SLOT)
_KEYWORD = _Values("", lambda x: type(x) is tuple and len(x) == 2 and type(x[0]) is str)
_POLICY = _Values('"sqrt" or a number of slots', lambda x: x == "sqrt" or _POSITIVE.accepts(x))
_ERROR, _MARK = _one_of(*ERRORS), _BOOL.optional()

_ATTRIBUTES: dict[str, dict[str, _Values]] = {
    "constant": {"value": _of_type("a number", bool, int, float)},
    "size": {"dim": _DIMENSION},
    "check": {"error": _ERROR, "message": _STRING},
    "check_index": {"size": _DIMENSION, "error": _ERROR.optional(), "message": _STRING.optional()},
    "broadcast": {"axes": _AXES},
    "transpose": {"order": _AXES},
    "slice": {"axis": _INTEGER, "start": _DIMENSION, "step": _POSITIVE},
    "flip": {"axis": _INTEGER},
    "concat": {"axis": _INTEGER},
    "reduce": {"kind": _STRING, "axes": _AXES},
    "partial": {"kind": _STRING, "axes": _AXES},
    "gather": {"sparse": _INTEGER.optional(), "overlaps": _MARK},
    "scatter": {"mode": _one_of("add", "set")},
    "fence": {"against": _one_of("fusion", "sinking", "zeros")},
    "extern": {
        "target": _STRING,
        "args": _of_type("a list", tuple),
        "kwargs": _list_of("a list of [name, value] pairs", _KEYWORD).optional(),
        "seed": _SLOT.optional(),
    },
    "scan": {"trips": _DIMENSION},
    "stop_gradient": {"reverse_only": _MARK},
    "recompute": {"policy": _POLICY.optional(), "bounded": _MARK},
    "gradients": {
        **dict.fromkeys(("ys", "seeds", "wrt", "stops"), _SLOTS),
        "group": _POSITIVE,
        "weights_first": _BOOL,
        "masks_zeros": _MARK,
    },
    "custom_gradient": {
        "function": _STRING.optional(),
        "refuse": _STRING.optional(),
        "ignored": _list_of("a list of positions", _INTEGER).optional(),
        "reverse_only": _MARK,
    },
}


def check(op: Op) -> None:
    """Raise VerifyError if an attribute of `op` is unknown or missing, or has an unknown value."""
    known = _ATTRIBUTES.get(op.name, {})
    for name, value in op.attrs.items():
        if name not in known:
            takes = ", ".join(known) or "none"
            raise VerifyError(f"there is no attribute `{name}`. This op takes {takes}.")
        if not known[name].accepts(value):
            raise VerifyError(f"`{name}` must be {known[name].description}")
        if op.name in ("extern", "gradients") and not _are_operands(value, len(op.operands)):
            raise VerifyError(f"`{name}` names an operand that the op does not have")
    for name, values in known.items():
        if values.is_required and name not in op.attrs:
            raise VerifyError(f"the attribute `{name}` is missing")


def _are_operands(value: Any, count: int) -> bool:
    if type(value) is tuple:
        return all(_are_operands(item, count) for item in value)
    return type(value) is not Slot or 0 <= value.position < count
