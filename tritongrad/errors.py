"""What tritongrad raises and warns. Each message gives the user's line, the cause and a remedy."""

from __future__ import annotations

from tritongrad.ir import Location
from tritongrad.ir.errors import TritongradError
from tritongrad.source import caller, describe


class _LocatedError(TritongradError):
    def __init__(self, cause: str, remedy: str = "", location: Location | None = None) -> None:
        self.cause, self.remedy, self.location = cause, remedy, location or caller()
        super().__init__(describe(self.location, cause, remedy) if remedy else cause)


class CaptureError(_LocatedError, RuntimeError):
    """The program cannot be compiled. Without `fullgraph=True` it warns and runs in Python."""


class InputError(CaptureError, ValueError):
    """The program cannot be compiled, and would fail eagerly too, so this is always raised."""


class InternalError(CaptureError):
    """A bug of tritongrad's. Without `fullgraph=True` it warns, and the call runs eagerly."""


class OptionError(_LocatedError, ValueError, TypeError):
    """An option has an unknown name or value."""


class FallbackWarning(UserWarning):
    """A function could not be compiled whole, and runs in Python."""


class UnrollWarning(UserWarning):
    """A long loop is compiled one iteration at a time. Its results are right."""


class RecompileWarning(UserWarning):
    """A function is compiled again and again."""
