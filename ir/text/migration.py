"""Upgrades the ops of version 1 text to version 2, as they are parsed.

    recompute <policy = "sqrt"> {...}     becomes     checkpoint <policy = "sqrt"> {...}
    neg %x <note = "mine">                becomes     neg %x
    slice %x <..., step = true>           becomes     slice %x <..., step = 1>

Version 1 had no list of attributes. Its verifier looked only at those that a type rule needed, and
compared them as Python does, so that `true` and `1.0` passed for 1. Whatever it accepted and could
run keeps its meaning. What it rejected is left for today's verifier to reject.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tritongrad.ir.nodes import Value
from tritongrad.ir.ops import DEFINITIONS, OperandRef
from tritongrad.ir.ops.attributes import BOOL, STRING, Attribute

# The attributes that are required now and were not then, and what their absence meant.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "fence": {"against": "fusion"},
    "gradients": {"stops": (), "group": 8, "weights_first": True},
}


class Upgraded(NamedTuple):
    name: str
    operands: Sequence[Value]
    attrs: dict[str, Any]
    dropped: list[str]  # the attributes that had no meaning


def upgrade(name: str, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Upgraded:
    policy = DEFINITIONS["checkpoint"].attributes["policy"]
    if name == "recompute" and policy.type.accepts(_converted(attrs.get("policy"), policy)):
        name = "checkpoint"
    if name in ("iota", "size", "parts"):  # they ignored any operands
        operands = []
    if name == "extern" and "seed" in attrs and operands:  # any value meant the last operand
        attrs = {**attrs, "seed": OperandRef(len(operands) - 1)}

    known, defaults = DEFINITIONS[name].attributes, _DEFAULTS.get(name, {})
    kept = {}
    for key, attribute in ((key, known[key]) for key in attrs if key in known):
        value = _converted(attrs[key], attribute)
        if attribute.type.accepts(value) or (attribute.is_required and key not in defaults):
            kept[key] = value
    dropped = [key for key in attrs if key not in kept]
    kept |= {key: value for key, value in defaults.items() if key not in kept}
    return Upgraded(name, operands, kept, dropped)


def _converted(value: Any, attribute: Attribute) -> Any:
    """`value` in the attribute's type, if version 1 treated it as a value of that type."""
    if attribute.type.accepts(value):
        return value
    if attribute.type is BOOL:
        return bool(value)
    if attribute.type is STRING and not attribute.is_required:  # a name or a message, only printed
        return str(value)
    return _with_integers(value)


def _with_integers(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_with_integers, value))
    is_whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole else value
