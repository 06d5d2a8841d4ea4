"""The root of every error class, and the IR's own errors."""


class TritongradError(Exception):
    """Base class of the errors that tritongrad raises."""


class TapeLimitError(TritongradError, RuntimeError):
    """A `while` loop would save more memory for backward than the limit for one loop."""


class NoDerivativeError(TritongradError, NotImplementedError):
    """A custom function lacks a derivative that is asked for. Torch raises a RuntimeError too."""


class NumberLimitError(OverflowError):
    """A Python number in compiled code has left the range of int64 and float64."""


class OutOfRangeError(IndexError, RuntimeError):
    """An index is out of range, in an operator for which torch raises a RuntimeError."""


class UnsetVariableError(UnboundLocalError, IndexError):
    """A variable is read on a path that has not set it."""


class UnsetItemError(TypeError):
    """An item of a preallocated list is read, and no loop has assigned it."""


class VerifyError(TritongradError):
    """An IR function breaks a typing or scoping rule."""


class ParseError(TritongradError):
    """IR text is malformed."""

    def __init__(self, message: str, line: int, column: int) -> None:
        super().__init__(f"line {line}, column {column}: {message}")
        self.cause, self.line, self.column = message, line, column
