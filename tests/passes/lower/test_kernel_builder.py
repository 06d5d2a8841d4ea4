"""From tensor IR text to kernel IR."""

from types import MappingProxyType

from support.low_irs import CPU, GPU, kernel_statements, lets, lowered, only_kernel
from tritongrad.ir import kernel
from tritongrad.ir.ops import Stage, Trait, legal_at, names_with
from tritongrad.passes.lower.host.host_program import HostBuilder
from tritongrad.passes.lower.kernels.context import KernelContext
from tritongrad.passes.lower.kernels.element_rules import RULES


def test_every_op_that_a_kernel_can_read_has_a_rule():
    emitted_in_order = names_with(Trait.CONTROL_FLOW, Trait.EFFECT) | {"scatter", "partial"}
    left_to_the_host = {"extern", "parts", "join"}
    assert RULES.keys() == legal_at(Stage.LOWERED) - emitted_in_order - left_to_the_host


def test_what_a_loop_does_not_change_is_computed_once_before_it():
    found = only_kernel("""func @f(%w: f32[64], %h0: f32[64]) {
      %last = scan %t in 9 carries(%h = %h0) {
        %a = exp %w : f32[64]
        %b = exp %w : f32[64]
        %c = mul %a, %h : f32[64]
        %next = add %c, %b : f32[64]
        yield carries(%next)
      } : f32[64]
      return %last
    }""")
    (loop,) = kernel_statements(found, kernel.Repeat)
    assert [s.op for s in loop.body] == ["mul", "add"] and len(lets(found, "exp")) == 1


def test_nothing_that_is_computed_leaves_its_branch():
    found = only_kernel("""func @f(%p: bool, %x: i64[4]) {
      %y = cond %p {
        %a = quot %x, %x : i64[4]
        yield %a
      } {
        yield %x
      } : i64[4]
      return %y
    }""")
    (branch,) = kernel_statements(found, kernel.Branch)
    assert [s.op for s in branch.bodies[0]] == ["quot"]


def test_views_only_change_the_address():
    found = only_kernel("""func @f(%x: f32[8, 16]) {
      %a = transpose %x <order = [1, 0]> : f32[16, 8]
      %b = slice %a <axis = 0, start = 4, step = 2> : f32[4, 8]
      %c = flip %b <axis = 1> : f32[4, 8]
      %y = exp %c : f32[4, 8]
      return %y
    }""")
    (load,) = kernel_statements(found, kernel.Load)
    assert sorted(stride for _, stride in load.address.terms) == [-16, 2]
    assert (load.address.offset, load.address.masks) == (7 * 16 + 4, ())


def flipping(size):
    return f"""func @f(%h0: f32[{size}]) {{
      %last = scan %t in 9 carries(%h = %h0) {{
        %next = flip %h <axis = 0> : f32[{size}]
        yield carries(%next)
      }} : f32[{size}]
      return %last
    }}"""


def test_a_read_across_state_is_a_masked_sum_or_a_spill_or_on_a_cpu_a_take():
    def how(size, machine):
        found = only_kernel(flipping(size), machine)
        return len(lets(found, "reduce")), len(found.scratch), len(lets(found, "take"))

    assert [how(16, GPU), how(256, GPU), how(256, CPU)] == [(1, 0, 0), (0, 1, 0), (0, 0, 1)]


def test_the_builder_returns_what_it_learns_and_changes_nothing_of_its_callers(monkeypatch):
    def read_only(host, machine):
        layouts, parts = MappingProxyType(host.layouts), MappingProxyType(host.parts)
        return KernelContext(machine, layouts, frozenset(host.integers), parts)

    monkeypatch.setattr(HostBuilder, "kernel_context", read_only)
    first, second = lowered("""func @f(%x: f32[4000000]) {
      %y = reduce %x <kind = "sum", axes = [0]> : f32
      return %y
    }""").kernels
    assert list(first.parts.values()) == [first.grid] and not second.parts
