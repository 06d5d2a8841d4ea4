"""What a failed `check` or `check_index` raises, on every target.

A kernel can report only a string. So the class of the error goes in front of its message, as in
"ValueError: math domain error at model.py:7", and `fail` turns that back into an exception.
"""

from __future__ import annotations

from typing import NoReturn

from tritongrad.ir.errors import (
    NumberLimitError,
    OutOfRangeError,
    UnsetItemError,
    UnsetVariableError,
)
from tritongrad.ir.nodes import Op

ERRORS: dict[str, type[Exception]] = {
    error.__name__: error
    for error in (
        *(AssertionError, IndexError, NotImplementedError, OverflowError, RuntimeError),
        *(AttributeError, TypeError, ValueError, ZeroDivisionError),
        *(NumberLimitError, OutOfRangeError, UnsetItemError, UnsetVariableError),
    )
}


def error_of(op: Op) -> type[Exception]:
    return ERRORS[op.attrs.get("error", "IndexError")]


def message_of(op: Op) -> str:
    size = op.attrs.get("size")
    bound = f" for size {size}" if isinstance(size, int) else ""
    return str(op.attrs.get("message", f"index out of range{bound}"))


def report(op: Op) -> str:
    """The string that `fail` takes. The commonest class, IndexError, is left out of it."""
    error, message = error_of(op), message_of(op)
    is_bare = error is IndexError and message.partition(": ")[0] not in ERRORS
    where = f" at {op.location}" if op.location else ""
    return f"{message}{where}" if is_bare else f"{error.__name__}: {message}{where}"


def failure(report: str) -> Exception:
    """The exception that a `report` describes."""
    name, _, message = report.partition(": ")
    return ERRORS[name](message) if name in ERRORS else IndexError(report)


def fail(report: str) -> NoReturn:
    raise failure(report)
