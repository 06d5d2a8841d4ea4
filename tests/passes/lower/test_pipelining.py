"""Loading ahead, unrolling, and branches as selects: their results as PTX, and their counts."""

import functools

import pytest
import torch

from support import kernel_audit, low_irs, machine_code, oracle, workloads
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.ir import kernel
from tritongrad.options import Options
from tritongrad.tuning import Tuning

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
UNROLLING_ALL = Tuning(gpu_min_unrolled_trips=0, gpu_max_unrolled=4)


def compiler(tuning=None, **options):
    options = Options("triton", fullgraph=True, **options)
    return functools.partial(CompiledFunction, options=options, tuning=tuning)


def loops_of(fn, args, tuning=None, **options):
    kernels = workloads.plan_of(compiler(tuning, **options)(fn), args).kernels
    return [s for x in kernels for s in kernel.walk(x.body) if isinstance(s, kernel.Repeat)]


def statements(loop, kind):
    return [s for s in kernel.walk(loop.body) if isinstance(s, kind)]


def gated(xs, keeps, w):
    h, hs = torch.zeros_like(w), []
    for x in xs:
        h = torch.tanh(x.sigmoid() * h + w * x)
        hs.append(h)
    return torch.stack(hs)


def masked(xs, keeps, w):
    h = w
    for x, keep in zip(xs, keeps, strict=True):
        h = torch.where(keep, h, torch.tanh(w * h + x))
    return h


def resetting(xs, keeps, w):
    h = w
    for x, keep in zip(xs, keeps[:, 0], strict=True):
        h = torch.sin(w * h + x) if keep else x
    return h


def looking_back(xs, keeps, w):
    """Only the condition keeps the read in bounds, and its check from failing."""
    h = w
    for t in range(len(xs)):
        if t > 0:
            h = torch.tanh(h + xs[t - 1])
    return h


def checked(xs, keeps, w):
    h = w
    for x in xs:
        h = torch.tanh(w[h.long()] * h + x)  # the index is checked, and depends on the state
    return h


def nested(xs, keeps, w):
    h = w
    for x in xs:
        for _ in range(9):
            h = torch.tanh(h * w + x)
    return h


def arguments(trips, width, dtype=torch.float32):
    xs, w = torch.randn(trips, width).to(dtype), torch.rand(width).to(dtype)
    return xs.requires_grad_(), torch.rand(trips, width) < 0.6, w.requires_grad_()


@pytest.mark.parametrize(
    ("fn", "width", "dtype"),
    [
        (masked, 37, torch.float16),
        slow(resetting, 48, torch.float32),
        slow(gated, 300, torch.float32),
        slow(gated, 128, torch.bfloat16),
        slow(looking_back, 5, torch.float64),
        slow(checked, 70, torch.float32),
        slow(nested, 33, torch.float32),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_any_length_agrees_with_eager(fn, width, dtype):
    """The lengths are under, at and over the loads in flight. A stray load is a fault."""
    calls = [arguments(trips, width, dtype) for trips in (2, 4, 5, 19, 1)]
    with kernel_audit.executing():
        oracle.agree(compiler(UNROLLING_ALL), fn, *calls)


@pytest.mark.slow
def test_a_loop_of_no_iterations_loads_nothing():
    def first_rows(xs, keeps, w, n):
        h = w
        for t in range(n):
            h = torch.where(keeps[t], h, torch.tanh(h + xs[t]))
        return h

    calls = [(*arguments(3, 8), torch.tensor(n)) for n in (0, 3)]
    with kernel_audit.executing():
        oracle.agree(compiler(), first_rows, *calls)


@pytest.mark.slow
def test_second_derivatives():
    with kernel_audit.executing():
        tuning = Tuning(gpu_min_unrolled_trips=0, gpu_max_unrolled=2)
        oracle.agree(compiler(tuning), masked, arguments(5, 40), order=2)


def test_the_interpreter_runs_them():
    with kernel_audit.interpreting():
        oracle.agree(compiler(UNROLLING_ALL), masked, arguments(6, 5, torch.bfloat16))


@pytest.mark.parametrize("fn", [resetting, looking_back])
def test_a_small_branch_becomes_selects_and_a_large_one_stays(fn):
    for most, branches in (64, 0), (0, 1):
        forward, *_ = loops_of(fn, arguments(9, 8), Tuning(gpu_max_selected_work=most))
        assert len(statements(forward, kernel.Branch)) == branches


def test_a_check_in_a_branch_fails_only_where_the_branch_is_taken():
    def fn(xs, rows):
        h = xs[0]
        for row in rows:
            if row != 99:
                h = h + xs[row]
        return h

    xs = torch.randn(5, 8)
    with kernel_audit.executing():
        oracle.agree(compiler(), fn, (xs, torch.tensor([1, 99, 4])))
    with pytest.raises(IndexError):
        compiler()(fn)(xs, torch.tensor([1, 98, 4]))


def test_a_predicate_is_taped_as_a_word():
    def accepting(xs, keeps, w):
        h = w
        for x in xs:
            if (h * x).sum() > 0:
                h = torch.tanh(h + x)
        return h

    _, backward = loops_of(accepting, args := arguments(9, 8))
    assert {s.result.dtype for s in statements(backward, kernel.Load)} == {
        torch.float32,
        torch.int32,
    }
    with kernel_audit.executing():
        oracle.agree(compiler(), accepting, args, order=2)


def test_a_branch_that_guards_an_integer_division_stays():
    text = """func @f(%ns: i64[9], %h0: i64[8]) {
      %last = scan %t in 9 carries(%h = %h0) xs(%n = %ns) {
        %zero = constant <value = 0> : i64
        %can = ne %n, %zero : bool
        %next = cond %can {
          %wide = broadcast %n <axes = []> : i64[8]
          %q = quot %h, %wide : i64[8]
          yield %q
        } {
          yield %h
        } : i64[8]
        yield carries(%next)
      } : i64[8]
      return %last
    }"""
    assert low_irs.kernel_statements(low_irs.only_kernel(text), kernel.Branch)


@pytest.mark.parametrize(
    ("trips", "width", "copies"), [(500, 64, 8), (20, 64, 1), (500, 2**17, 1)], ids=str
)
def test_only_a_long_loop_of_few_programs_is_unrolled(trips, width, copies):
    with torch.device("meta"):
        forward, *_ = loops_of(gated, arguments(trips, width))
    assert forward.unrolled == copies and forward.stages > 1


@pytest.mark.parametrize(
    ("fn", "dtype", "carried"),
    [
        *[(masked, torch.float16, 2), (masked, torch.float32, 1), (gated, torch.float32, 0)],
        *[(checked, torch.float32, 1), (nested, torch.float32, 1)],
    ],
)
def test_only_what_triton_will_not_load_ahead_is_carried(fn, dtype, carried):
    forward, *_ = loops_of(fn, arguments(9, 37, dtype))
    loads = {s.result for s in statements(forward, kernel.Load)}
    assert len(loads & {x.next for x in forward.state}) == carried


@pytest.mark.slow
def test_a_thin_nonlinear_recurrence_shares_its_barriers():
    xs, keeps, w = (x.detach() for x in arguments(8, 64))
    (loop,) = machine_code.loops(machine_code.of_call(gated, xs.new_empty(65536, 64), keeps, w))
    steps = 65536 / loop.trips  # the model counts an unrolled iteration as one
    assert loop.opcodes["BAR"] / steps <= 0.5 and loop.waits / steps < 0.01
    assert loop.opcodes["LDGSTS"] and not loop.opcodes["LDG"]
    assert loop.microseconds < 4000  # estimated


@pytest.mark.slow
def test_the_adaptive_solver_has_one_reduction_and_never_waits():
    forward, backward = machine_code.loops(machine_code.of_benchmark("adaptive_ode"))
    assert (
        forward.opcodes["BAR"] <= 3 and backward.opcodes["LDGSTS"] and not backward.opcodes["LDG"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("label", ["lstm", "lstm:bf16"])
def test_a_cell_does_not_branch_or_wait_for_memory(label):
    forward, backward = machine_code.loops(machine_code.of_benchmark(label))
    assert forward.opcodes["BRA"] == backward.opcodes["BRA"] == 1
    assert max(forward.waits, backward.waits) < 0.25
