"""Runs short loops parallel in time, as only long ones do by themselves."""

import contextlib
from unittest import mock

from tritongrad.passes.lower.machine.cpu import Cpu
from tritongrad.passes.lower.machine.gpu import Gpu
from tritongrad.passes.lower.scheduling.time_plans import REASON


@contextlib.contextmanager
def forced(chunks):
    """Every loop that can is planned in about so many chunks. None changes nothing."""
    with contextlib.ExitStack() as stack:
        for machine in (Cpu, Gpu) if chunks else ():
            stack.enter_context(mock.patch.object(machine, "time_chunks", lambda *args: chunks))
        yield


def directions(report):
    """Those in which some loop runs parallel in time."""
    return {x.direction for x in report.schedules if x.reason == REASON}
