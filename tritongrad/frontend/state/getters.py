"""Functions that an access path uses to get from one value to the next.

A guard calls them on every call of the compiled function, so none may run the user's code. Each
uses the built-in class's own method, even if a subclass overrides it.
"""

from __future__ import annotations

import types
from typing import Any

import numpy as np

from tritongrad.frontend.state import value_kinds as kinds


def listed(collection: Any) -> tuple[Any, ...]:
    """What iterating over a collection gives: its items, or the keys of a mapping."""
    return tuple(kinds.collection_class(collection).__iter__(collection))


def values_of(mapping: Any) -> tuple[Any, ...]:
    return tuple(kinds.collection_class(mapping).values(mapping))


def buffer_contents(array: Any) -> tuple[Any, ...]:
    """A comparable copy of a NumPy array, a `bytearray` or an `array.array`."""
    if not isinstance(array, np.ndarray):
        return getattr(array, "typecode", None), bytes(array)
    return array.dtype, array.shape, tuple(array.flat) if array.dtype == object else array.tobytes()


def cell_of(function: types.FunctionType, position: int) -> types.CellType:
    """The cell that holds one of a function's closure variables."""
    return (function.__closure__ or ())[position]


def as_tuple(*parts: Any) -> tuple[Any, ...]:
    """Builds a key such as `(layer, "weight")` from the values of other paths."""
    return parts
