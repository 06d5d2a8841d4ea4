"""Long recurrences that are linear in their state run in chunks, with the serial loop's results."""

import dataclasses
import functools
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tritongrad
from support import kernel_audit, machine_code, oracle, time_chunks
from support.samples.linear_recurrences import RECURRENCES, gated_average
from support.targets import Target
from tritongrad import command
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.ir import Function, interpret, parse
from tritongrad.passes.lower.machine.cpu import Cpu, CpuFacts
from tritongrad.passes.lower.scheduling import search
from tritongrad.passes.lower.scheduling.plan import Defect

COMPILED = pytest.mark.parametrize("target", ["cpu", "triton"])
GPU = Target("triton:sm_90")


@pytest.fixture
def in_chunks():
    with time_chunks.forced(6), kernel_audit.executing():
        yield


def serial_trips(fn, *args):
    """How many iterations forward's last loop makes, by the interpreter."""
    with torch.no_grad():
        report = GPU.explain(fn, *args)
    planned = parse(report.stages[next(x for x in report.stages if x.endswith(".restructure"))])
    *_, last = (op for op in planned.ops if op.name == "scan")
    (trips,) = set(last.sizes)
    return int(interpret(Function(planned.params, planned.ops, [trips]), args)[0])


def scaled(rates, xs, h):
    hs = []
    for rate, x in zip(rates, xs, strict=True):
        h = rate * h + x
        hs.append(h)
    return torch.stack(hs)


AS_PTX = "discounted_returns", "shift_register"


@pytest.mark.parametrize(
    ("name", "target"), [*((x, "cpu") for x in RECURRENCES), *((x, "triton") for x in AS_PTX)]
)
def test_values_and_gradients_are_eagers(name, target, in_chunks):
    fn, arguments, linear_directions = RECURRENCES[name]
    report = Target(target).explain(fn, *arguments(45))
    assert time_chunks.directions(report) == linear_directions
    assert len(report.schedules) == 2 and not report.host_reads
    Target(target).agree(fn, arguments(45))


@pytest.mark.parametrize("name", [x for x in RECURRENCES if "forward" in RECURRENCES[x][2]])
def test_ordinary_data_leaves_only_the_remainder_to_the_serial_loop(name, in_chunks):
    """A wrong transition would be repaired, and so be slow without being seen."""
    fn, arguments, _ = RECURRENCES[name]
    assert serial_trips(fn, *(x.detach() for x in arguments(45))) == 45 % 6


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_rounding_alone_sends_no_long_loop_back_to_its_start(dtype):
    gates, values = torch.randn(2, 4100, 256).to(dtype)
    assert serial_trips(gated_average, gates - 2, values) == 4


@pytest.mark.slow_kernels
@pytest.mark.parametrize(
    ("name", "target"), [("discounted_returns", "triton"), ("state_space", "cpu")]
)
def test_one_symbolic_length_serves_every_other(name, target, in_chunks):
    fn, arguments, _ = RECURRENCES[name]
    compiled = functools.partial(Target(target).compile, dynamic=True)
    report = tritongrad.explain(compiled(fn), *arguments(47))
    assert time_chunks.directions(report) == {"forward", "backward"} and not report.host_reads
    oracle.agree(compiled, fn, *map(arguments, (47, 48, 7, 6, 4)))


@pytest.mark.slow
def test_second_derivatives_are_eagers(in_chunks):
    fn, arguments, _ = RECURRENCES["tanh_cell"]
    Target("triton").agree(fn, arguments(24, torch.float64), order=2)


@pytest.mark.slow
def test_a_long_loop_at_full_width_is_eagers_as_ptx():
    args = [torch.randn(1030, 1, 64, requires_grad=True) for _ in range(2)]
    assert time_chunks.directions(GPU.explain(gated_average, *args)) == {"forward", "backward"}
    with kernel_audit.executing():
        Target("triton").agree(gated_average, args)


def hazards(dtype):
    """(rates, inputs, start) on which the chain goes wrong, in chunks of 8 iterations."""
    large, ones = torch.finfo(dtype).max ** 0.75, torch.ones(48, dtype=dtype)

    def rates(*first):
        return torch.cat([torch.tensor(first, dtype=dtype), ones[len(first) :]])

    yield "the product overflows, and the state is zero", large * ones, 0 * ones, 0
    yield "it overflows, and comes back", rates(large, large, 1 / large), 0 * ones, 1 / large
    small = [1 / large] * 2
    yield "it underflows, and comes back", rates(*small, large, large), 0 * ones, large
    yield "it underflows, and the state is infinite", rates(*small), ones, torch.inf
    yield "an unstable point", 17 * ones, -16 * ones, 1
    yield "a NaN", rates(1, 1, torch.nan), ones, 1
    limits = torch.finfo(dtype)
    yield "rounding keeps a sum finite", ones, limits.max * limits.eps / 8 * ones, limits.max


@COMPILED
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_what_the_chain_gets_wrong_is_done_in_order(dtype, target, in_chunks):
    compiled = Target(target).compile(scaled)
    for what, *columns, start in hazards(dtype):
        args = [torch.stack([x, torch.rand(48).to(dtype)], 1) for x in columns]
        args.append(torch.tensor([start, 1], dtype=dtype))
        assert time_chunks.directions(tritongrad.explain(compiled, *args)) == {"forward"}
        torch.testing.assert_close(
            compiled(*args), scaled(*args), rtol=4e-3, atol=0, equal_nan=True, msg=what
        )


def test_a_state_is_not_thrown_off_an_unstable_point_a_little_at_a_time():
    """Each chunk ends close to the next one's start, but their errors grow by 1e13."""
    rates = torch.full([1024, 1], 1 + 1 / 32) + torch.randint(99, [1024, 1]) / 2**16
    assert serial_trips(scaled, rates, 1 - rates, torch.ones(1)) == 1024
    assert serial_trips(scaled, rates, 0 * rates, torch.ones(1)) == 0  # honest growth


@pytest.mark.parametrize(
    ("advance", "is_shifted"),
    [
        (lambda h, x: 0.9 * h + x, False),
        (lambda h, x: 0.9 * h.detach() + x, False),
        (lambda h, x: checkpoint(torch.add, h, x, use_reentrant=False), False),
        (lambda h, x: x.cumsum(0), False),
        (lambda h, x: (h + x).tanh(), True),
    ],
)
def test_a_state_that_backward_compares_is_taped_if_chunks_may_round_it(advance, is_shifted):
    def peaks(xs, h):
        hs, tops = [], []
        for x in xs:
            tops.append((h * x).amax())
            hs.append(h := advance(h, x))
        return torch.stack(hs), torch.stack(tops)

    args = [torch.empty(shape, requires_grad=True) for shape in [(9, 4), (4,)]]
    assert ("shift_tapes" in Target("triton").explain(peaks, *args).stages) == is_shifted


def test_a_chunks_sum_may_not_overflow(in_chunks):
    def total(xs, start):
        for x in xs:
            start = start + x
        return start

    xs, start = torch.zeros(48, 2), torch.full([2], -3e38)
    assert serial_trips(total, xs, start) == 0
    xs[:2] = 3e38
    assert serial_trips(total, xs, start) == 48


@COMPILED
def test_an_index_out_of_range_still_raises(target):
    def lookup(table, tokens):
        h = table[0]
        for token in tokens:
            h = 0.5 * h + table[token]
        return h

    table, tokens = torch.randn(5, 3), torch.randint(5, [20])
    with time_chunks.forced(3):
        assert time_chunks.directions(Target(target).explain(lookup, table, tokens))
        Target(target).agree(lookup, (table, tokens))
        tokens[9] = 5
        with pytest.raises(IndexError):
            Target(target).compile(lookup)(table, tokens)


@pytest.mark.slow_kernels
@pytest.mark.parametrize(("position", "target"), [(1, "cpu"), (2, "cpu"), (3, "triton")])
def test_a_later_loop_may_lose_its_kernel(position, target, in_chunks, monkeypatch):
    """The stacks of a host loop are copied together."""
    real, parts = search.Choice.__init__, []

    def choose(self, *args):
        real(self, *args)
        parts.extend([self] if self.plan.is_a_part else [])
        while self.plan.tiles and self in parts[position - 1 :: 3]:
            self.reject(Defect.UNUSABLE, "planted")

    monkeypatch.setattr(search.Choice, "__init__", choose)
    fn, arguments, _ = RECURRENCES["discounted_returns"]
    Target(target).agree(fn, arguments(20))
    assert [x.plan.kind for x in parts].count("stepped") == 2


def planned(fn, *shapes, **options):
    args = [torch.empty(shape, requires_grad=True) for shape in shapes]
    return tritongrad.explain(GPU.compile(fn, **options), *args)


def test_only_a_long_loop_that_leaves_the_gpu_idle_is_chunked():
    report = planned(gated_average, (2048, 48), (2048, 48))
    assert time_chunks.directions(report) == {"forward", "backward"}
    assert "parallel in time" in str(report)
    for shape in (512, 48), (2048, 16384):
        assert not time_chunks.directions(planned(gated_average, shape, shape))


def test_a_cpu_needs_idle_threads_or_idle_lanes():
    def chunks(threads, programs, lanes, trips=65536):
        return Cpu(CpuFacts(8, 16, threads)).time_chunks(trips, programs, lanes, 1)

    assert [chunks(threads, 1, 16) for threads in (1, 2, 4, 32)] == [1, 1, 4, 32]
    assert [chunks(8, 4, 1024), chunks(8, 1, 16, trips=512), chunks(1, 1, 1)] == [1, 1, 7]


def test_the_option_turns_it_off(capsys):
    shape = 2048, 48
    assert not time_chunks.directions(planned(gated_average, shape, shape, parallel_in_time=False))
    copy = pickle.loads(pickle.dumps(GPU.compile(gated_average, parallel_in_time=False)))
    assert not time_chunks.directions(tritongrad.explain(copy, *torch.empty(2, *shape)))
    with pytest.raises(tritongrad.OptionError, match="parallel_in_time"):
        tritongrad.compile(gated_average, parallel_in_time="no")
    call = f"{gated_average.__code__.co_filename}:gated_average", *["f32[2048, 48]"] * 2
    for flags in [], ["--no-parallel-in-time"]:
        command.main(["explain", *call, "--target", "triton", *flags])
        assert ("parallel in time" in capsys.readouterr().out) == (not flags)


@pytest.mark.parametrize("is_allowed", [True, False])
def test_the_option_passes_through_torch_compile(is_allowed, monkeypatch):
    asked = []
    monkeypatch.setattr(Cpu, "time_chunks", lambda *args: asked.append(args) or 1)
    torch.compiler.reset()
    options = {"target": "cpu", "fullgraph": True, "parallel_in_time": is_allowed}

    def decay(xs):
        return tritongrad.scan(lambda h, x: (0.5 * h + x, h + 1), xs[0] * 2, xs)[1]

    compile = functools.partial(torch.compile, backend="tritongrad", options=options)
    oracle.agree(compile, decay, [torch.randn(9, 3)])
    assert bool(asked) == is_allowed


def test_a_pickle_from_before_the_option_allows_it():
    released = Path(__file__).parents[1] / "released" / "function.pickle"
    options = pickle.loads(released.read_bytes()).options
    assert "parallel_in_time" not in vars(options)
    compiled = CompiledFunction(gated_average, dataclasses.replace(options, target=GPU.name))
    assert time_chunks.directions(tritongrad.explain(compiled, *torch.empty(2, 2048, 48)))


@pytest.mark.slow
def test_long_gate_fills_the_gpu_with_short_loops():
    timeline = machine_code.of_benchmark("long_gate")
    readers = [x for x in timeline.kernels if x.bytes > 2**22]
    assert len(readers) == 4 and all(x.programs >= 128 for x in readers)
    assert max(x.trips for x in timeline.kernels) <= 512
    assert timeline.device_microseconds <= 200
