"""Each test plants one fault in a host program that lowering made, and that verifies as it is."""

import dataclasses

import pytest
import torch

from support.low_irs import CPU, LAYERS, WAVE, halving, host_statements, lowered, position_of
from tritongrad.ir import Size, TensorType, Value, host
from tritongrad.ir.errors import VerifyError
from tritongrad.ir.types import INDEX

BRANCH = """func @f(%p: bool, %x: f32[1000000]) {
  %y = cond %p {
    %a = exp %x : f32[1000000]
    %b = flip %a <axis = 0> : f32[1000000]
    yield %b
  } {
    yield %x
  } : f32[1000000]
  return %y
}"""


def rejects(program, cause):
    with pytest.raises(VerifyError, match=cause):
        host.verify(program)


def first(program, kind):
    return host_statements(program, kind)[0]


def where(program, statement):
    return position_of(statement, program.body, host.blocks)


def remove(program, statement):
    body, i = where(program, statement)
    del body[i]


def move(program, statement, *, before):
    remove(program, statement)
    body, i = where(program, before)
    body.insert(i, statement)


# Lifetimes


def test_use_after_free():
    program = lowered(LAYERS)
    move(program, first(program, host.Free), before=first(program, host.Launch))
    rejects(program, r"host program f: %a: .* is used after it is freed\n +launch @f_map_0\(%a")


def test_a_result_that_is_freed():
    program = lowered(LAYERS)
    program.body.append(host.Free([program.results[0].buffer]))
    rejects(program, "used after it is freed")


def test_a_double_free():
    program = lowered(LAYERS)
    program.body.append(first(program, host.Free))
    rejects(program, "used after it is freed")


def test_a_leak():
    program = lowered(LAYERS)
    remove(program, first(program, host.Free))
    rejects(program, "%a: .* is never freed")


def test_a_free_in_a_loop_of_what_the_next_iteration_needs():
    program = lowered(WAVE)
    first(program, host.For).body.append(host.Free([first(program, host.AllocateRing).ring]))
    rejects(program, "freed by another block")


def test_reuse_of_a_buffer_that_is_read_later():
    program = lowered(LAYERS)
    reuse, launch = first(program, host.Reuse), host_statements(program, host.Launch)[-1]
    remove(
        program, next(s for s in host_statements(program, host.Free) if reuse.donor in s.buffers)
    )
    reuse.donor = launch.kernel.buffers[0]
    rejects(program, "used after its memory is reused")


def test_reuse_of_an_argument():
    program = lowered(LAYERS)
    first(program, host.Reuse).donor = program.params[0].buffer
    rejects(program, "may live on under another name")


def test_reuse_of_a_buffer_of_another_type():
    program = lowered(LAYERS)
    first(program, host.Reuse).buffer = Value(TensorType(torch.float32, (65, 64)))
    rejects(program, "different types")


def test_a_ring_that_is_too_short_for_its_carries():
    program = lowered(WAVE)
    first(program, host.AllocateRing).slots -= 1
    rejects(program, "too few slots")


@pytest.mark.parametrize(
    "field, change, cause",
    [
        ("offset", -128, "overlap"),
        ("stride", -10_000, "slots are too small"),
        ("offset", 10**9, "arena is too small"),
    ],
)
def test_misplaced_slots_in_an_arena(field, change, cause):
    program = lowered(halving(1_000_000), CPU)
    slot = host_statements(program, host.ArenaSlot)[1]
    setattr(slot, field, getattr(slot, field) + change)
    rejects(program, cause)


def test_an_allocation_in_a_native_loop():
    program = lowered(WAVE, CPU)
    body, i = where(program, slot := first(program, host.ArenaSlot))
    body[i] = host.Allocate(slot.buffer)
    rejects(program, "a native loop cannot run this")


def test_a_tape_that_is_not_allocated():
    program = lowered(halving(8))
    first(program, host.TapedLaunch).allocations = []
    rejects(program, "used where it is not defined")


# Launches and calls


def test_a_launch_with_a_buffer_that_is_not_allocated():
    program = lowered(LAYERS)
    remove(program, first(program, host.Allocate))
    rejects(program, "%b: .* is used where it is not defined")


def test_a_launch_with_a_size_that_the_host_does_not_know():
    program = lowered(halving(8))
    kernel = first(program, host.TapedLaunch).kernel
    kernel.scalars = dict.fromkeys(kernel.scalars, Size.of(Value(INDEX, "n")))
    rejects(program, "does not know the value of %n")


def test_a_launch_with_a_buffer_that_is_too_small():
    program = lowered(LAYERS)
    first(program, host.Allocate).buffer.type = TensorType(torch.float32, (63, 64))
    rejects(program, "reaches element 4095 of a buffer of 4032")


def test_a_launch_that_writes_to_an_argument():
    program = lowered(LAYERS)
    kernel, argument = first(program, host.Launch).kernel, program.params[0].buffer
    store = kernel.body[-1]
    store.address = store.address._replace(buffer=argument)
    kernel.buffers = [kernel.buffers[0], argument]
    rejects(program, "writes to the caller's %x")


def test_two_kernels_with_one_name():
    program = lowered(LAYERS)
    program.kernels[1].name = program.kernels[0].name
    rejects(program, "same name")


def test_a_call_with_an_argument_of_another_shape():
    program = lowered(LAYERS)
    call = first(program, host.Call)
    call.operands = [call.operands[0]._replace(shape=(32, 64)), call.operands[1]]
    rejects(program, "do not have the op's types")


# Control flow


def test_an_index_that_is_used_after_its_loop():
    program = lowered(WAVE)
    program.results = [*program.results, first(program, host.For).index]
    rejects(program, "does not know the value of %t")


def test_a_carry_of_another_type():
    program = lowered(WAVE)
    end = host.last_binding(first(program, host.For).body)
    end.sources = [end.sources[0]._replace(shape=(5,)), end.sources[1]]
    rejects(program, "bound to a view of another type")


def test_a_result_that_only_one_branch_sets():
    program = lowered(BRANCH)
    branch = first(program, host.If)
    branch.bodies = [
        branch.bodies[0],
        [dataclasses.replace(branch.bodies[1][0], targets=[], sources=[])],
    ]
    rejects(program, "bind different results")
