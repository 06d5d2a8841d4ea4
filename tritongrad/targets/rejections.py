"""What the checks of compiled kernels have in common, on a GPU and in C."""

from __future__ import annotations

import os
import warnings

from tritongrad import source
from tritongrad.errors import FallbackWarning
from tritongrad.passes.lower.scheduling.plan import Defect, Rejection
from tritongrad.runtime.verdicts import Verdict


class Replan(Exception):
    """A compiler has failed on a kernel that `Target.check` had let through. The failure is now
    remembered, so lowering the function again gives another plan."""


def are_checks_on() -> bool:
    return os.environ.get("TRITONGRAD_CHECK_KERNELS") != "0"


def reject_failure(kernel: str, verdict: Verdict) -> Rejection:
    """A compiler should not fail on a valid kernel, so the slower plan comes with a warning."""
    remedy = "Please report it. `tritongrad.explain` shows the plan that is taken instead."
    if verdict.is_timeout:
        remedy += " To wait for the compiler however long it takes, set TRITONGRAD_CHECK_KERNELS=0."
    cause = f"the kernel {kernel} is not used, as {verdict.failure}"
    warnings.warn(source.describe(source.caller(), cause, remedy), FallbackWarning, stacklevel=2)
    return Rejection(
        kernel, Defect.TIMEOUT if verdict.is_timeout else Defect.UNUSABLE, verdict.failure
    )
