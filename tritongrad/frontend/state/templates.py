"""Rebuilds, on every compiled call, the Python objects that the original function would create.

A function may return any object with tensors inside, such as a model's cache of keys and values.
Pickle already knows how to take objects apart, shared references and cycles included. A template is
a pickle with holes, for the tensors and for the objects that existed before the call:

    leaves, template = flatten(Cache(keys=k, length=3), is_tensor)    # leaves is [k]
    template.unflatten([new_k])                                       # Cache(keys=new_k, length=3)
"""

from __future__ import annotations

import io
import pickle
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tritongrad.errors import CaptureError
from tritongrad.frontend.state.contents import EMPTY, PLAIN, cell_contents, refill_cell

_KEPT_AS_THEY_ARE = (*PLAIN, type, types.ModuleType, types.CodeType)
_PICKLED_BY_VALUE = type(None), bool, int, float, str


class Template(NamedTuple):
    text: bytes  # the pickle
    constants: Sequence[Any]  # objects that every rebuilt value shares, such as classes

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        reader: Any = _TemplateUnpickler(io.BytesIO(self.text))
        reader.holes = [*leaves, *reversed(self.constants)]
        return reader.load()


def flatten(value: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Template]:
    """Split `value` into the parts for which `is_leaf` holds, and a template of the rest."""
    writer = _TemplatePickler(text := io.BytesIO(), is_leaf)
    try:
        writer.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise CaptureError(
            f"the function returns or stores a {writer.last.__name__}, which cannot be rebuilt",
            "Put tensors in tuples, lists or dicts, or in objects that pickle can copy.",
        ) from error
    return writer.leaves, Template(text.getvalue(), writer.constants)


class _TemplatePickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, is_leaf: Callable[[Any], bool]) -> None:
        super().__init__(file)
        self.is_leaf = is_leaf
        self.last = object  # the class of the latest value, for an error message
        self.leaves: list[Any] = []
        self.constants: list[Any] = []
        self.holes: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        """The hole for `value`, if any. Leaves count up from 0, and constants down from -1."""
        self.last = type(value)
        if id(value) not in self.holes and type(value) not in _PICKLED_BY_VALUE:
            if self.is_leaf(value):
                self.holes[id(value)] = len(self.leaves)
                self.leaves.append(value)
            elif isinstance(value, _KEPT_AS_THEY_ARE):
                self.keep(value)
        return self.holes.get(id(value))

    def keep(self, value: Any) -> None:
        self.constants.append(value)
        self.holes[id(value)] = -len(self.constants)

    def reducer_override(self, value: Any) -> Any:
        """Handle closures, their cells and weak references, which pickle cannot.

        Pickle saves a function by its name, but a local one, such as a hook that a layer installs,
        cannot be looked up by name.
        """
        if isinstance(value, types.CellType):
            contents = cell_contents(value)
            return (
                types.CellType,
                (),
                None if contents is EMPTY else {0: contents},
                None,
                None,
                refill_cell,
            )
        if type(value) is weakref.ref and value() is not None:
            return weakref.ref, (value(), value.__callback__)
        if not isinstance(value, types.FunctionType) or "<" not in value.__qualname__:
            return NotImplemented
        self.keep(value.__globals__)
        parts = value.__code__, value.__globals__, None, value.__defaults__, value.__closure__
        return types.FunctionType, parts, (vars(value), {"__kwdefaults__": value.__kwdefaults__})


class _TemplateUnpickler(pickle.Unpickler):
    holes: Sequence[Any]

    def persistent_load(self, position: int) -> Any:
        return self.holes[position]
