"""Any candidate plan of a loop may be the one that runs, so each must give eager's results."""

import itertools

import pytest

import tritongrad
from support import kernel_audit, oracle, time_chunks, workloads
from support.samples import cooperative_cells
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.options import Options
from tritongrad.passes.lower.scheduling import search
from tritongrad.passes.lower.scheduling.plan import Defect, Rejection
from tritongrad.tuning import Tuning

# Small, but with more than one program wherever there can be, and with a last one that is not full.
SIZES = {
    **dict.fromkeys(("lstm", "norm_gru"), (3, 19, 16)),
    "spiking": (4, 3, 150),
    "selective_scan": (5, 2, 150, 16),
    "crf": (4, 19, 7),
    "token_rnn": (4, 19, 16, 40),
    "adaptive_ode": (150, 0.05),
    "sinkhorn": (7, 0.3),
    "wave": (4, 7),
}
TUNING = Tuning(
    # Narrow cells get a program per row, and a layout by thread, as wide ones do.
    gpu_min_row_weight_bytes=0,
    gpu_min_thread_matrix_lanes=0,
    # A state that is larger than its inputs runs in chunks, however small it is.
    large_state_elements=0,
    gpu_chunked_bytes=0,
    cpu_chunked_bytes=0,
    chunk_steps=2,
    # A narrow state is computed from the row before, as a wide one is.
    min_spared_read_bytes=0,
)


class Forcing:
    """Has each loop start at the `rank`-th of its candidates, or at its last if it has fewer."""

    def __init__(self, monkeypatch):
        self.rank, self.last_rank, self.offered, self.taken = 0, 0, set(), set()
        real = search.candidates

        def candidates(loop):
            plans = list(real(loop))
            later = plans[min(self.rank, len(plans) - 1) :]
            self.last_rank = max(self.last_rank, len(plans) - 1)
            self.offered.update(plans)
            self.taken.add(later[0])
            return iter(later)

        monkeypatch.setattr(search, "candidates", candidates)


def must_not_reject(choice, defect, reason):
    pytest.fail(f"{choice.plan} was not run, as {reason}")


def compiler(target):
    return lambda fn: CompiledFunction(fn, Options(target=target, fullgraph=True), TUNING)


@pytest.mark.slow_kernels
@pytest.mark.parametrize("target", ["cpu", "triton"])
@pytest.mark.parametrize("name", SIZES)
def test_every_plan_matches_eager(name, target, monkeypatch):
    forcing = Forcing(monkeypatch)
    monkeypatch.setattr(search.Choice, "reject", must_not_reject)
    for forcing.rank in itertools.count():
        with kernel_audit.executing() as launches:
            oracle.agree(compiler(target), *workloads.make(name, SIZES[name]))
        assert bool(launches) == (target == "triton")
        if forcing.rank == forcing.last_rank:
            break
    assert forcing.taken == forcing.offered
    assert {plan.kind for plan in forcing.taken} > {"stepped"}


@pytest.mark.slow
def test_the_plan_that_only_a_long_loop_is_offered_matches_eager(monkeypatch):
    """test_parallel_in_time.py forces the later plans of the loops that it makes."""
    forcing = Forcing(monkeypatch)
    monkeypatch.setattr(search.Choice, "reject", must_not_reject)
    with time_chunks.forced(3), kernel_audit.executing():
        oracle.agree(compiler("triton"), *workloads.make("spiking", (7, 3, 150)))
    assert any("parallel in time" in plan.details for plan in forcing.taken)


@pytest.mark.slow
def test_the_plan_that_only_a_mode_offers_matches_eager(monkeypatch):
    forcing = Forcing(monkeypatch)
    monkeypatch.setattr(search.Choice, "reject", must_not_reject)
    with kernel_audit.executing():
        oracle.agree(cooperative_cells.compile, *workloads.make("token_rnn", SIZES["token_rnn"]))
    assert {plan.kind for plan in forcing.taken} == {"cooperative"}


@pytest.mark.slow_kernels
@pytest.mark.parametrize("target", ["cpu", "triton"])
@pytest.mark.parametrize(("name", "size"), [("gated_norm", (70, 600)), ("wave", (3, 100))])
def test_straight_line_kernels_in_small_tiles_match_eager(name, size, target, monkeypatch):
    def check(self, program):
        return [Rejection(x.name, Defect.SLOW, "planted") for x in program.lowered.kernels]

    fn, args = workloads.make(name, size)
    usual = tritongrad.explain(compiler(target)(fn), *args)
    monkeypatch.setattr(type(usual._compilation.target), "check", check)
    report = tritongrad.explain(compiler(target)(fn), *args)
    assert sum(x.kind == "fused" for x in report.rejected) == len(report.launches)
    assert report.kernels != usual.kernels
    with kernel_audit.executing():
        oracle.agree(compiler(target), fn, args)


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.NAMES)
def test_the_small_sizes_have_every_sort_of_plan_that_the_gpu_size_has(name, monkeypatch):
    def sorts(plans):
        return {(x.kind, x.rewrites, x.tiles and x.tiles._replace(blocks=())) for x in plans}

    forcing = Forcing(monkeypatch)
    workloads.plan(name)
    large, forcing.offered = forcing.offered, set()
    if name in SIZES:
        fn, args = workloads.make(name, SIZES[name])
        tritongrad.explain(compiler("triton")(fn), *args)
    assert sorts(large) <= sorts(forcing.offered)
