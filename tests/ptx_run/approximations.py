"""Runs the approximate instructions as far off as a GPU may, where the executor would round them.

for errors in approximations.WORST_CASES:
    with ptx_run.executing(), approximations.off_by(errors):
        ...
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

from ptx_run import launch
from ptx_run.errors import Unsupported

# The PTX manual's bounds for float32, in ulps from the correctly rounded result.
MAX_ULPS = {"ex2.approx": 2, "rcp.approx": 1, "rsqrt.approx": 2}
WORST_CASES = [
    {name: sign * ulps for (name, ulps), sign in zip(MAX_ULPS.items(), signs, strict=True)}
    for signs in itertools.product((-1, 1), repeat=len(MAX_ULPS))
]

_APPROXIMATE = re.compile(r"\b(\w+\.(?:approx|full))(?:\.ftz)?\.f32\s+(%\w+),[^;]*;")


def _with_errors(ptx: str, errors: Mapping[str, int]) -> str:
    """Zeros, infinities and NaN stay, as the manual gives those exactly."""

    def replace(match: re.Match[str]) -> str:
        name, result = match.groups()
        if name not in errors:
            raise Unsupported(f"no error is given for {name}")
        return f"""{match[0]}
        {{
            .reg .pred finite, nonzero;
            testp.finite.f32 finite, {result};
            setp.ne.f32 nonzero, {result}, 0f00000000;
            and.pred finite, finite, nonzero;
            @finite add.s32 {result}, {result}, {errors[name]};
        }}"""

    return _APPROXIMATE.sub(replace, ptx)


@contextlib.contextmanager
def off_by(errors: Mapping[str, int]) -> Iterator[None]:
    """Inside, each result of these instructions is so many ulps further from zero."""
    run = launch.run

    def with_errors(ptx: str, *args: Any) -> Any:
        return run(_with_errors(ptx, errors), *args)

    with mock.patch.object(launch, "run", with_errors):
        yield
