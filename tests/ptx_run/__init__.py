"""Execute compiled Triton kernels without a GPU, by running their PTX on the CPU. See README.md."""

from ptx_run.compiler import SHARED_LIMIT
from ptx_run.counts import Counts
from ptx_run.errors import (
    Divergence,
    FailedAssertion,
    Fault,
    Hang,
    Misaligned,
    OrderDependence,
    OutOfBounds,
    OutOfResources,
    Unsupported,
)
from ptx_run.hook import Executed, executing
from ptx_run.launch import SCHEDULES, Schedule, run

__all__ = [
    "SCHEDULES",
    "SHARED_LIMIT",
    "Counts",
    "Divergence",
    "Executed",
    "FailedAssertion",
    "Fault",
    "Hang",
    "Misaligned",
    "OrderDependence",
    "OutOfBounds",
    "OutOfResources",
    "Schedule",
    "Unsupported",
    "executing",
    "run",
]
