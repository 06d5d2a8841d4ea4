"""Failures that the command reports in a few lines, with no traceback."""

from __future__ import annotations

from collections.abc import Collection

from tritongrad.errors import OptionError
from tritongrad.options import unknown


class CommandError(Exception):
    status = 1


class UsageError(CommandError):
    """The command line itself is at fault."""

    status = 2

    @staticmethod
    def of(error: OptionError) -> UsageError:
        """Without the location, which would be the command's own script."""
        return UsageError(f"{error.cause}\n{str(error).splitlines()[-1]}")


def require_known(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UsageError.of(unknown(what, name, known))
