"""A few of the fuzzer's programs, and faults that it must find. `make fuzz` runs thousands.

These draw from Python's generator, as what Hypothesis draws changes with the modules in memory.
"""

import contextlib
from random import Random

import fuzz_ptx
import pytest
import triton
from fuzz import (
    differential,
    gated_cells,
    large_state_loops,
    recurrences,
    refusable,
    structure,
    unguarded,
)
from fuzz.programs import write_module

import tritongrad
from tritongrad.frontend.python.control import statements
from tritongrad.frontend.trace.input_shapes import InputShapes
from tritongrad.frontend.trace.unrolled_loops import Reason
from tritongrad.ir import Sequenced, build
from tritongrad.passes.autodiff import derivative_rules, unzip
from tritongrad.passes.lower.kernels.builder import TileBuilder

COUNTS = {"reference": 6, "cpu": 2, "triton": 1}


def check(random, target, folder, **options):
    """One program. Those that eager cannot judge are passed over."""
    for _ in range(5):
        (path := folder / f"program_{random.getrandbits(32)}.py").write_text(write_module(random))
        with contextlib.suppress(differential.Unsuitable):
            return differential.check(path, target, **options)
    pytest.fail("no program was suitable")


@pytest.mark.parametrize("name, seed", [(name, i) for name in COUNTS for i in range(COUNTS[name])])
def test_a_random_program(name, seed, tmp_path):
    check(Random(f"{name} {seed}"), name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", refusable.KINDS, ids=["shared memory", "changing types"])
def test_programs_that_may_be_refused(kind, tmp_path):
    agreed = 0
    for seed in range(30):
        (path := tmp_path / f"program_{seed}.py").write_text(kind.write_module(Random(seed)))
        with contextlib.suppress(differential.Unsuitable):
            differential.check(path, "reference", first_order_only=True)
            agreed += 1
    assert agreed >= 12


def misstate_a_slope(monkeypatch):
    wrong = derivative_rules._partials(lambda t, x, y: t * (1.0001 - y * y))
    monkeypatch.setitem(derivative_rules.DERIVATIVE_RULES, "tanh", wrong)
    return "reference"


def read_tapes_one_trip_early(monkeypatch):
    split = unzip._Unzipper.loop

    def loop(self, old, shifts):
        new = split(self, old, shifts)
        early = build.apply("max", build.iota((new.trips,)) - 1, 0)
        tapes = [Sequenced(build.gather(x.whole, [early]), x.item) for x in new.xs[len(old.xs) :]]
        return new.replace(xs=[*new.xs[: len(old.xs)], *tapes])

    monkeypatch.setattr(unzip._Unzipper, "loop", loop)
    return "reference"


def reduce_over_padded_lanes(monkeypatch):
    """The padding is replaced, or the kernel's verifier would object, but by the wrong number."""
    masked = TileBuilder.masked
    monkeypatch.setattr(TileBuilder, "masked", lambda self, masks, x, _: masked(self, masks, x, 1))
    return "triton"


@pytest.mark.slow
@pytest.mark.parametrize(
    "plant", [misstate_a_slope, read_tapes_one_trip_early, reduce_over_padded_lanes]
)
def test_a_planted_fault_is_found(plant, monkeypatch, tmp_path):
    target = plant(monkeypatch)
    with pytest.raises(differential.Mismatch):
        for seed in range(20):
            check(Random(seed), target, tmp_path, first_order_only=True)


def unroll_and_say_why(monkeypatch):
    obstacle = statements._Obstacle(Reason("planted", ""), is_permanent=True)
    monkeypatch.setattr(statements.Flow, "_speculate", lambda *args: obstacle)
    return "is unrolled: planted"


def unroll_in_silence(monkeypatch):
    unroll_and_say_why(monkeypatch)
    monkeypatch.setattr(statements, "_unrolling", lambda *args: None)
    return "is unrolled: no cause"


def make_sizes_constant(monkeypatch):
    monkeypatch.setattr(InputShapes, "_symbol", lambda self, x, path, value: value)
    return "is the constant"


@pytest.mark.parametrize("plant", [unroll_and_say_why, unroll_in_silence, make_sizes_constant])
def test_a_planted_slow_path_is_found(plant, monkeypatch, tmp_path):
    with pytest.raises(structure.Downgraded, match=plant(monkeypatch)):
        for seed in range(100):
            if "'dynamic': True" in (source := write_module(Random(seed))):
                (path := tmp_path / f"program_{seed}.py").write_text(source)
                with contextlib.suppress(differential.Unsuitable):
                    differential.check(path, "reference", first_order_only=True)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 24))]
)
def test_a_random_loop_as_executed_ptx(seed, tmp_path):
    for n in range(seed, seed + 500, 100):  # those that eager cannot judge are passed over
        if fuzz_ptx.check(fuzz_ptx.write_program(n, tmp_path))["outcome"] == "agree":
            return
    pytest.fail("no program was suitable")


@pytest.mark.slow
def test_a_random_cell_as_a_cooperative_kernel(tmp_path):
    (path := tmp_path / "cell.py").write_text(gated_cells.write_module(Random(0)))
    assert any(x.is_cooperative for x in differential.check_kernels(path, "sm_90"))


@pytest.mark.slow
def test_a_random_recurrence_parallel_in_time(tmp_path):
    (path := tmp_path / "recurrence.py").write_text(recurrences.write_module(Random(0)))
    launches = differential.check_kernels(path, "sm_90")
    assert sum("_scan_" in x.name for x in launches) > 4


@pytest.mark.slow
def test_a_random_loop_with_a_large_state_in_chunks(tmp_path):
    (path := tmp_path / "state.py").write_text(large_state_loops.write_module(Random(5)))
    module = differential.Module(path, "triton")
    report = tritongrad.explain(module.compiled, *module.arguments(0))
    assert sum("much larger than its inputs" in x.reason for x in report.schedules) == 2
    assert differential.check_kernels(path, "sm_90")


# The first seeds at which `make fuzz-ptx FUZZ="--without ..."` stops on Triton 3.6.
FOUND_AT = {"loop_start": 13, "reduced_load": 64, "signed_dividend": 157, "reduced_product": 41}


@pytest.mark.parametrize("name", unguarded.WORKAROUNDS)
def test_a_fault_of_tritons_is_found_without_its_workaround(name, tmp_path):
    path = fuzz_ptx.write_program(FOUND_AT[name], tmp_path)
    assert fuzz_ptx.check(path)["outcome"] == "agree"
    if triton.__version__.startswith("3.6."):  # later ones mend some, or some of their forms
        found = (differential.Mismatch, RuntimeError)
        with unguarded.without(name), pytest.raises(found, match=r"eager gives|PassManager"):
            fuzz_ptx.check(path)
