"""The work of compiling grows with the number of ops, and the stack does not.

`benchmarks/compile_time.py` times all of the programs, at full size.
"""

import cProfile
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tritongrad
from support import oracle
from support.samples import long_programs
from support.targets import TRITON, Target, rand
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.options import Options
from tritongrad.passes.lower.machine import resources
from tritongrad.tuning import Tuning

CPU = Target("cpu")


def work(program, ops):
    """The calls that this thread makes, and the lines of C that come of them."""
    with cProfile.Profile() as profile:
        kernels = CPU.explain(program, rand(4, 8), ops).kernels
    return sum(x.callcount for x in profile.getstats()), "".join(kernels.values()).count("\n")


@pytest.mark.parametrize("name", ["views", "growing", "many_loops"])
@pytest.mark.slow
def test_four_times_the_ops_is_about_four_times_the_work(name):
    program = getattr(long_programs, name)
    work(program, 10)  # imports, and rewrites its source
    for short, long in zip(work(program, 36), work(program, 144), strict=True):
        assert long < 5.5 * short


def lines_that_estimate_resources(ops):
    """Lines, since work in a comprehension makes no call."""
    events = []

    def trace(frame, event, _):
        if frame.f_code.co_filename != resources.__file__:
            return None
        events.append(event)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        TRITON.explain(long_programs.growing, torch.randn(4, 8, requires_grad=True), ops)
    finally:
        sys.settrace(before)
    return events.count("line")


def test_registers_are_estimated_in_linear_time_when_many_tiles_are_live():
    assert lines_that_estimate_resources(360) < 5.5 * lines_that_estimate_resources(90)


@pytest.mark.parametrize("name", ["long_body", "integers", "shared_weight"])
def test_a_long_chain_compiles_on_a_small_stack(name):
    before = threading.stack_size(512 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            program, x = getattr(long_programs, name), torch.randn(4, 8)
            report = pool.submit(TRITON.explain, program, x, 500).result()
    finally:
        threading.stack_size(before)
    assert report.schedules[0].schedule != "stepped"


@pytest.mark.parametrize(("name", "ops"), [("views", 210), ("growing", 210), ("long_body", 120)])
def test_what_is_cut_into_several_kernels_is_still_right(name, ops):
    def compile(fn):
        options = Options(target="cpu", fullgraph=True)
        return CompiledFunction(fn, options, Tuning(max_kernel_ops=100))

    program, x = getattr(long_programs, name), rand(4, 8)
    oracle.agree(compile, program, (x, ops))
    report = tritongrad.explain(compile(program), x.detach(), ops)
    assert len(report.launches) > 1 or report.launches[0].in_host_loop
    assert all("too long" in loop.reason for loop in report.schedules)
