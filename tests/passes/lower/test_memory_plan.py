"""Where each buffer comes from, and when it is freed."""

import pytest
import torch

import tritongrad
from support.low_irs import CPU, LAYERS, WAVE, halving, host_statements, lowered
from tritongrad.codegen.host import print_host
from tritongrad.ir import host


def lines(program):
    """Its text, with neither types nor grids."""
    body = host.to_text(program).splitlines()[1:-1]
    return [x.partition(" grid")[0].replace(": f32[64, 64]", "").strip() for x in body]


def test_a_buffer_is_freed_after_its_last_use_or_goes_to_the_next_allocation():
    assert lines(lowered(LAYERS)) == [
        "%a = call dot(%x, %w)",
        "%b = allocate",
        "launch @f_map_0(%a, %b)",
        "free %a",
        "%c = call dot(%b, %w)",
        "%d = reuse %b",
        "free %b",
        "launch @f_map_1(%c, %d)",
        "free %c",
        "return %d",
    ]


def test_a_cpus_own_matmuls_reuse_buffers_too():
    program = lowered(LAYERS, CPU)
    assert [len(host_statements(program, x)) for x in (host.Allocate, host.Reuse)] == [2, 2]


def test_the_argument_of_an_extern_is_not_reused_since_the_result_may_be_a_view_of_it():
    program = lowered("""func @f(%x: f32[64, 64]) {
      %a = sin %x : f32[64, 64]
      %b = extern %a <target = "aten.alias.default", args = [$0], kwargs = []> : f32[64, 64]
      %c = cos %b : f32[64, 64]
      return %c
    }""")
    assert not host_statements(program, host.Reuse)


def test_a_ring_has_a_slot_for_each_iteration_that_a_state_lives():
    (ring,) = host_statements(lowered(WAVE), host.AllocateRing)
    assert ring.slots == 3  # the next state, the current one, and the one before


def test_a_loop_that_only_launches_kernels_is_native_on_a_cpu():
    (loop,) = host_statements(lowered(WAVE, CPU), host.NativeLoop)
    assert [type(s) for s in loop.body] == [host.ArenaSlot, host.Launch, host.Bind]


@pytest.mark.parametrize(
    "size, machine, expected",
    [
        (8, {}, [host.TapedLaunch, host.TrimTapes]),
        (10**6, {}, [host.While, host.GrowTapes, host.TrimTapes]),
        (
            10**6,
            {"machine": CPU},
            [host.RecallCapacity, host.While, host.GrowTapes, host.TrimTapes, host.RecordCapacity],
        ),
    ],
    ids=["kernel", "python", "native"],
)
def test_the_growth_of_a_tape_is_explicit(size, machine, expected):
    kinds = host.TapedLaunch | host.While | host.GrowTapes | host.TrimTapes
    kinds |= host.RecallCapacity | host.RecordCapacity
    program = lowered(halving(size), **machine)
    assert [type(s) for s in host_statements(program, kinds)] == expected


def test_the_printer_frees_just_what_the_plan_says():
    program = lowered(halving(10**6))
    assert print_host(program).count(" del ") == len(host_statements(program, host.Free))


def test_a_table_that_was_scattered_to_is_freed_before_the_next_one_is_made():
    def fn(x, rows):
        for _ in "abcd":
            x = x.index_add(0, rows, x[:2].exp()).cumsum(1)
        return x

    args = torch.randn(100, 100), torch.tensor([3, 7])
    report = tritongrad.explain(tritongrad.compile(fn, target="triton", fullgraph=True), *args)
    live, peak = set(), 0
    for s in report._compilation.programs["forward"].lowered.body:
        live.update(x for x in host.tensors_defined(s) if x.shape == (100, 100))
        live.difference_update(s.buffers if isinstance(s, host.Free) else ())
        peak = max(peak, len(live))
    assert peak <= 3
