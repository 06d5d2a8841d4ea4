"""A carry is not taped if the iteration before has stacked what it follows from."""

import harder
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import programs
import tritongrad
from support import machine_code, oracle, targets
from support.targets import rand
from tritongrad.driver.autograd.differentiable import Differentiable
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.options import Options
from tritongrad.tuning import Tuning


class Target(targets.Target):
    """It shifts tapes as a GPU does, and its small rows are treated as large ones are."""

    def compile(self, fn):
        tuning = Tuning(min_spared_read_bytes=0, cpu_saves_results=True)
        return CompiledFunction(fn, Options(self.name, True), tuning)


CPU, REFERENCE = Target("cpu"), Target("reference")


def gated(xs, w, h):
    hs = []
    for x in xs:
        h = (w * x).sigmoid() * h + x
        hs.append(h)
    return torch.stack(hs)


def batch_first(xs, w, h):
    hs = []
    for t in range(xs.shape[0]):
        h = (h * xs[t]) @ torch.outer(w, w).sin() + w
        hs.append(h)
    return torch.stack(hs, 1)


def backwards(xs, w, h):
    def step(h, x):
        h = (w * h + x).tanh()
        return h, h

    return tritongrad.scan(step, h, xs, reverse=True)[1]


def resetting(xs, w, h):
    """The next state follows from `v`, by an op whose slope is infinite at zero."""
    total = torch.zeros_like(h)
    for x in xs:
        v = (w * h + x).sigmoid()
        total, h = total + v.sin(), v.sqrt() - (v > 0.5).to(v.dtype)
    return total


def last_state(xs, w, h):
    for x in xs:
        h = (x + h @ torch.outer(w, w)).tanh()
    return h


def until_large(xs, w, h):
    hs, total = [h], xs.new_zeros(())
    while total < 1:
        h, total = h * w.cos() + xs[0], total + 0.3
        hs.append(h)
    return torch.stack(hs)


def counted(xs, w, h, n):
    for t in range(n):
        h = (w * h + xs[t]).tanh()
    return h


def arguments(steps=5, rows=3, width=6):
    return rand(steps, rows, width), rand(width), rand(rows, width)


def is_shifted(fn, *args):
    return "shift_tapes" in REFERENCE.explain(fn, *args).stages


SLOW = [pytest.param(fn, marks=pytest.mark.slow) for fn in (batch_first, last_state, until_large)]


@pytest.mark.parametrize("fn", [backwards, resetting, *SLOW])
def test_shifted_carries_agree_with_eager(fn, target):
    assert is_shifted(fn, *arguments())
    Target(target.name).agree(fn, arguments())


@pytest.mark.parametrize("fn", [gated, backwards, resetting])
def test_second_derivatives(fn):
    REFERENCE.agree(fn, arguments(), arguments(steps=1), order=2)


def test_any_number_of_iterations(target):
    calls = [(*arguments(), torch.tensor(n)) for n in (4, 1, 0)]
    assert is_shifted(counted, *calls[0])
    Target(target.name).agree(counted, *calls)


@pytest.mark.slow
@pytest.mark.parametrize("fn", [backwards, resetting])
def test_symbolic_lengths_and_wide_rows(fn, target):
    Target(target.name).agree(fn, *(arguments(steps, 5, 48) for steps in (3, 4, 7, 1)))


def saved_by(fn, args):
    """The result, and what the call saves that lies neither in it nor in an argument."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = CPU.compile(fn)(*args)
    known = {x.untyped_storage().data_ptr() for x in (result, *args)}
    return result, [x for x in saved if x.untyped_storage().data_ptr() not in known]


@pytest.mark.parametrize("fn", [harder.long_gate, gated, backwards])
def test_nothing_is_saved_but_the_result(fn):
    args = arguments() if fn is not harder.long_gate else (rand(5, 3), rand(5, 3))
    assert saved_by(fn, args)[1] == []


def test_a_result_that_is_batch_first_is_saved_as_it_is():
    result, others = saved_by(batch_first, arguments())
    assert result.is_contiguous() and all(x.numel() < result.numel() for x in others)


@pytest.mark.parametrize(("name", "tapes"), [("lstm", 5), ("norm_gru", 6), ("token_rnn", 1)])
def test_a_cell_keeps_no_tape_of_its_output(name, tapes):
    """Each tape is counted in states: `h` would be one more."""
    fn, args = programs.make(name, "tiny")
    steps, rows, width = programs.SIZES[name]["tiny"][:3]
    saved = REFERENCE.explain(fn, *args).saved
    nbytes = sum(x.nbytes for x in saved if x.name != "result")
    assert nbytes // (4 * steps * rows * width) == tapes


@pytest.mark.parametrize(("width", "is_taken"), [(128, False), (2048, True)])
def test_arithmetic_is_repeated_only_to_spare_reading_large_rows(width, is_taken):
    report = targets.Target("reference").explain(programs.spiking, rand(3, 8, width), rand(width))
    assert ("shift_tapes" in report.stages) == is_taken


@pytest.mark.slow
def test_spiking_loads_only_its_tape_and_its_cotangent():
    timeline = machine_code.of_benchmark("spiking")
    _, backward = machine_code.loops(timeline)
    assert backward.opcodes["LDG"] + backward.opcodes["LDGSTS"] == 2
    assert timeline.device_microseconds <= 1150


# Writes between forward and backward


def agree_in(step, fn=gated, calls=1, target=CPU, **sizes):
    """`step(fn, xs, w, h)` gives the same gradients with `fn` compiled."""
    compiled = target.compile(fn)
    for _ in range(calls):
        args = arguments(**sizes)
        actual, expected = (torch.autograd.grad(step(f, *args), args) for f in (compiled, fn))
        for a, b in zip(actual, expected, strict=True):
            oracle.assert_same(a, b, "a gradient")


def write_to_result(fn, *args):
    return fn(*args).mul_(3).sin().sum()


@pytest.mark.parametrize("fn", [gated, batch_first, backwards])
def test_a_write_to_the_result_runs_forward_again_only_once(fn, monkeypatch):
    runs, again = [], Differentiable.residuals_again
    monkeypatch.setattr(Differentiable, "residuals_again", lambda *x: runs.append(1) or again(*x))
    agree_in(write_to_result, fn, calls=3)
    assert len(runs) == 1


@pytest.mark.parametrize("pack", [lambda x: x, torch.Tensor.detach, torch.Tensor.clone])
def test_a_write_to_the_result_under_hooks(pack):
    def step(fn, *args):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            result = fn(*args)
        return result.mul_(3).sin().sum()

    agree_in(step)


def test_a_write_to_the_result_under_a_checkpoint():
    agree_in(lambda *args: checkpoint(write_to_result, *args, use_reentrant=False))


def test_a_write_to_the_result_after_a_backward_from_another():
    def both(xs, w, h):
        return gated(xs, w, h), h.sin()

    def step(fn, xs, w, h):
        result, other = fn(xs, w, h)
        torch.autograd.grad(other.sum(), h)
        return result.mul_(3).sin().sum()

    agree_in(step, both)


def test_a_write_to_both_the_result_and_an_input():
    """Forward could not run again, so the state is taped."""

    def decayed(xs, w, h):
        hs = []
        for x in xs:
            hs.append(h := w * h + x)
        return torch.stack(hs)

    def step(fn, xs, w, h):
        result = fn(inputs := xs + 1, w, h)
        inputs.zero_()
        return result.mul_(3).sin().sum()

    assert is_shifted(decayed, *arguments())
    agree_in(step, decayed)


def test_a_write_to_the_result_does_not_run_a_custom_operator_again():
    @torch.library.custom_op("shifted_tapes_test::noise", mutates_args=())
    def noise(x: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(x)

    noise.register_fake(torch.empty_like)

    def noisy(xs, w, h):
        return gated(xs * noise(xs.detach()), w, h)

    def step(fn, *args):
        torch.manual_seed(0)
        return write_to_result(fn, *args)

    agree_in(step, noisy)


def test_a_write_to_a_result_that_eager_only_seems_to_save():
    """A division saves its divisor, but `reciprocal` saves its result."""

    def both(xs, w, h):
        return (hs := gated(xs, w, h)), hs.reciprocal()

    def step(fn, *args):
        with torch.autograd.graph.save_on_cpu():
            result, other = fn(*args)
        return result.mul_(3).sin().sum() + other.tanh().sum()

    agree_in(step, both)


@pytest.mark.parametrize("fn", [gated, batch_first])
@pytest.mark.parametrize("unseen", [lambda x: x.data, lambda x: x.detach().numpy()])
def test_on_a_cpu_a_write_that_autograd_cannot_see_does_no_harm(fn, unseen):
    def step(fn, *args):
        result = fn(*args)
        unseen(result)[1] = 7
        return result.sum()

    agree_in(step, fn, target=targets.Target("cpu"))


def cloning(xs, w, h):
    return gated(xs, w, h.clone())


def test_on_a_cpu_a_first_state_that_eager_does_not_save_may_be_stepped():
    def step(fn, xs, w, h):
        result = fn(xs, w, h)
        with torch.no_grad():
            h += 0  # both runs share it, so only its version may change
        return result.sum()

    agree_in(step, cloning, target=targets.Target("cpu"))


def test_a_write_to_the_first_state():
    def step(fn, xs, w, h):
        result = fn(xs, w, state := h + 1)
        state.zero_()
        return result.sin().sum()

    agree_in(step, cloning, steps=2, rows=100, width=100)
