"""Probes of Triton's interpreter and compiler. test_triton_faults.py has the compiler's faults."""

import functools
import os
import threading
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from support import workloads
from support.targets import TRITON
from tritongrad.compat.triton import (
    triton_backend,
    triton_compiler,
    triton_faults,
    triton_interpreter,
    triton_turns,
    triton_worker,
)
from tritongrad.runtime import cache, compiler_process

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def double(X, n):
    tl.store(X + n, tl.load(X + n) * 2)
"""


@triton.jit
def patched_operations(X, Y):
    lanes = tl.arange(0, 4)
    x = tl.load(X + lanes)
    is_positive = tl.broadcast_to((x > 0)[:, None], (4, 2))
    y = libdevice.tanh(x) + tl.sum(is_positive.to(tl.float32), 1)
    tl.store(Y + lanes, y.to(tl.bfloat16))


def test_the_interpreter_runs_one_launch_and_leaves_triton_as_it_was():
    owners = tl, tl.core, tl.tensor, libdevice, triton.JITFunction
    before = [dict(vars(x)) for x in owners]
    x, y = torch.tensor([-1.0, 0.3, 0.7, 2.0]), torch.empty(4, dtype=torch.bfloat16)
    triton_interpreter.interpret(patched_operations, 1, [x, y], {})
    assert torch.equal(y, (x.tanh() + 2 * (x > 0)).bfloat16())
    for owner, old in zip(owners, before, strict=True):
        assert [name for name, x in old.items() if vars(owner)[name] is not x] == []


@triton.jit
def grid_barrier():
    pass


@triton.jit
def rotate(X, Y):
    program = tl.program_id(0)
    tl.store(X + program, program + 1)
    grid_barrier()
    tl.device_assert(program < 3, "too many programs")
    tl.store(Y + program, tl.load(X + (program + 1) % tl.num_programs(0)))


def test_cooperative_programs_take_turns_and_a_failure_ends_them_all():
    (x, y), threads = torch.zeros(2, 5, dtype=torch.int32), threading.active_count()
    options, patch = {"launch_cooperative_grid": True}, triton_turns.run_programs_together
    with mock.patch.object(triton_turns, "run_programs_together", wraps=patch) as patched:
        triton_interpreter.interpret(rotate, 3, [x, y], options)
    assert patched.called and y.tolist() == [2, 3, 1, 0, 0]
    with pytest.raises(Exception, match="too many programs"):
        triton_interpreter.interpret(rotate, 5, [x, y], options)
    assert threading.active_count() <= threads


def test_a_kernel_compiles_for_a_gpu_that_is_not_there():
    args = torch.empty(4), torch.empty(4, dtype=torch.bfloat16)
    binary = triton_compiler.Specialization(patched_operations, args, {}).compile("sm_90")
    assert isinstance(binary, triton_compiler.Compiled) and ".target sm_90" in binary.asm["ptx"]
    registers, stack = binary.registers_and_stack
    assert 0 < registers < 64 and stack == binary.spilled_bytes == 0 and not binary.tensor_cores
    assert triton.__version__ in triton_compiler.build_identity()


def test_a_kernel_can_tell_whether_it_is_compiled_to_ptx():
    source = SOURCE.replace("* 2", f"* (12345 if {triton_backend.COMPILES_TO_PTX} else 2)")
    double = cache.execute(f"from triton.language.extra import libdevice{source}", {})["double"]
    job = triton_compiler.Specialization(double, (x := torch.tensor([1]), 0), {})
    assert "12345" in job.compile("sm_90").asm["ttir"]
    assert "12345" not in job.compile("gfx942", 64).asm["ttir"]
    triton_interpreter.interpret(double, 1, [x, 0], {})
    assert x.item() == 2


def test_the_worker_compiles_without_torch_or_a_gpu(tmp_path):
    assert triton_worker.serve.__code__.co_filename in map(str, compiler_process._COMMAND)
    path = str(tmp_path / "double.py")
    job = compiler_process.Job(SOURCE, path, "double", [("float32", 0, 0)], [0], {}, "sm_80", 32)
    shared_bytes, files = compiler_process.compile(job, dict(os.environ), 600)
    binary = triton_compiler.Compiled.from_files("double", shared_bytes, files)
    assert ".target sm_80" in binary.asm["ptx"] and binary.spilled_bytes == 0


def test_the_helpers_of_the_workarounds_leave_a_value_as_it_is():
    helpers = "".join(f"@triton.jit\n{text}" for text in triton_faults.HELPERS.values())
    through_all = functools.reduce("{1}({0})".format, triton_faults.HELPERS, "tl.load(X + n)")
    source = SOURCE.replace("tl.load(X + n)", through_all) + helpers
    double, x = cache.execute(source, {})["double"], torch.tensor([0.0, 1.5])
    triton_interpreter.interpret(double, 1, [x, 1], {})
    assert x.tolist() == [0, 3]


def test_the_front_ends_loops_can_be_read_from_its_output():
    def running_sum(xs):
        total = xs[0]
        for x in xs:
            total = torch.tanh(total + x)
        return total

    plan = workloads.plan_of(TRITON.compile(running_sum), [torch.ones(9, 4)])
    (binary,) = plan.compile("sm_90")
    (source,) = plan.kernels
    assert triton_faults.wrong_carries(source, binary.asm) is None
    without_loops = {"source": binary.asm["source"].replace("scf.", "")}
    assert "carry [] values" in triton_faults.wrong_carries(source, without_loops)
