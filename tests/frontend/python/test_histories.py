"""A loop that reads its own history stays a loop, however the history is kept."""

import inspect
from collections import deque

import pytest
import torch

import tritongrad
from support import growing_tensors, histories, oracle, time_chunks
from support.targets import Target, rand
from tritongrad.driver import call_to_programs

REFERENCE = Target("reference")


def by_name(programs, quick=()):
    """One case for each program. Those not named in `quick` are slow."""
    cases = [
        pytest.param(x, id=x.__name__, marks=() if x.__name__ in quick else pytest.mark.slow)
        for x in programs
    ]
    return pytest.mark.parametrize("program", cases)


def programs_of(*modules):
    return [x for module in modules for _, x in inspect.getmembers(module, inspect.isfunction)]


@pytest.fixture
def unrolled(monkeypatch):
    """The causes for which the test's calls have unrolled a loop, without capturing them again."""
    causes, compile_call = [], call_to_programs.compile_call

    def recording(*args, **kwargs):
        captured, graph = compile_call(*args, **kwargs)
        causes.extend(loop[1] for loop in captured.unrolled)
        return captured, graph

    monkeypatch.setattr(call_to_programs, "compile_call", recording)
    return causes


def calls(*lengths):
    return [(rand(length, 3), rand(3)) for length in lengths]


QUICK = (
    *("last_two", "by_the_counter", "any_earlier_item", "preallocated_and_read", "tuples"),
    *("inserted_at_the_front", "deque_that_fills_up", "window_of_the_last", "from_no_rows"),
    *("reading_the_last_rows", "attention_over_a_stack", "longer_lists_and_tuples"),
)


@by_name(programs_of(histories, growing_tensors), QUICK)
def test_it_is_a_loop_and_agrees_with_eager(program, unrolled):
    REFERENCE.agree(program, *calls(20, 20))
    assert not unrolled


VARIED = histories.last_two, histories.any_earlier_item, histories.window_of_the_last
VARIED += growing_tensors.reading_the_last_rows, growing_tensors.attention_over_a_stack


@by_name(VARIED)
def test_other_lengths_and_second_derivatives(program):
    REFERENCE.agree(program, *calls(11), order=2)
    REFERENCE.agree(program, *calls(11, 14, 3, 2))


@by_name([histories.any_earlier_item, growing_tensors.attention_over_a_stack])
def test_a_buffer_is_in_one_kernel_each_way(program, target):
    target.agree(program, *calls(12))
    if target.name != "reference":
        kinds = {x.schedule for x in target.explain(program, *calls(12)[0]).schedules}
        assert kinds and kinds <= {"resident", "single"}


def filter_in_a_list(xs, w):
    ys = [xs[0], xs[1]]
    for x in xs[2:]:
        ys.append(x + 0.3 * w * ys[-1] - 0.1 * ys[-2])
    return torch.stack(ys)


def filter_in_a_tensor(xs, w):
    ys = xs.T.clone()
    for t in range(len(xs) - 2):
        ys[:, t + 2] += 0.1 * w * ys[:, t : t + 2].clone().sum(1)
    return ys


@by_name([filter_in_a_list, filter_in_a_tensor])
def test_a_linear_filter_runs_parallel_in_time(program):
    cpu, args = Target("cpu"), calls(40)[0]
    with time_chunks.forced(4):
        cpu.agree(program, args)
        assert time_chunks.directions(cpu.explain(program, *args)) == {"forward", "backward"}


def one_tensor_in_every_slot(xs, w):
    hs = [torch.zeros_like(w)] * len(xs)
    for t in range(len(xs)):
        hs[t] += xs[t] * w
    return torch.stack(hs)


def written_after_it_is_stored(xs, w):
    hs, h = [None] * len(xs), w.clone()
    for t in range(len(xs)):
        h += xs[t]
        hs[t] = h
    return torch.stack(hs)


def first_item_written_later(xs, w):
    hs, h = [None] * len(xs), (first := w * 1)
    for t in range(len(xs)):
        hs[t], h = h, h + xs[t]
    first.mul_(2)
    return torch.stack(hs)


def slot_written_later(xs, w):
    hs, h = [None] * len(xs), w
    for t in range(len(xs)):
        hs[t] = h = h + xs[t]
    hs[-1].mul_(2)
    return torch.stack(hs), h


def row_of_a_cat_written(xs, w):
    out = w[None] * 1
    for x in xs:
        out = torch.cat([out, x[None]])
        out[-2] += x
    return out


WRITES = one_tensor_in_every_slot, written_after_it_is_stored, first_item_written_later
WRITES += slot_written_later, row_of_a_cat_written


@by_name(WRITES, quick=["slot_written_later"])
def test_a_write_that_a_buffer_would_miss_unrolls_the_loop(program, unrolled):
    REFERENCE.agree(program, *calls(10))
    assert "writes in place" in unrolled[0]


def test_a_loop_over_the_weights_of_layers_stacks_nothing(unrolled):
    def layers(x, weights):
        for i in range(len(weights)):
            x = torch.tanh(x * weights[i])
        return x

    REFERENCE.agree(layers, (rand(3), [rand(3) for _ in range(10)]))
    assert unrolled


def test_a_read_before_the_first_item_raises():
    def fn(xs, w):
        ys = [w]
        for x in xs:
            ys.append(ys[-4] if x.sum() > 0 else x)
        return torch.stack(ys)

    compiled, xs = REFERENCE.compile(fn), torch.ones(10, 3)
    with pytest.raises(IndexError):
        compiled(xs, xs[0] * 2)
    xs[:3] = -1
    assert torch.equal(compiled(xs, xs[0] * 2), fn(xs, xs[0] * 2))


def test_a_slot_that_is_still_none_is_left_to_python():
    def fn(xs):
        hs = [xs[0]] + [None] * len(xs)
        for t, x in enumerate(xs):
            if x.sum() > 0:
                hs[t + 1] = x if hs[t] is None else x + hs[t]
        return hs

    xs = torch.ones(10, 3)
    xs[4] = -1
    with pytest.warns(tritongrad.FallbackWarning, match="before a compiled loop has assigned it"):
        found = tritongrad.compile(fn, target="reference")(xs)
    for i, pair in enumerate(zip(found, fn(xs), strict=True)):
        oracle.assert_same(*pair, f"item {i}")


def attends_in_a_while(xs):
    past = [xs[0]]
    while past[-1].sum() < 5:
        past.append(torch.stack(past).mean(0) + 1)
    return past[-1]


def counter_outruns_the_list(xs):
    ys, k = [xs[0], xs[1]], 0
    while ys[-1].sum() < 5:
        ys += [ys[k] + 1, xs[2]]
        k += 1
    return ys[-1]


def fills_a_long_deque(xs):
    recent, h = deque(maxlen=50), xs[0]
    while h.sum() < 5:
        recent.append(h := h + 1)
    return h


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (attends_in_a_while, "has no bound"),
        (counter_outruns_the_list, "has no bound"),
        (fills_a_long_deque, "far from its `maxlen`"),
    ],
)
def test_a_refusal_names_its_cause(program, cause):
    with pytest.raises(tritongrad.CaptureError, match=cause):
        REFERENCE.compile(program)(torch.zeros(3, 2))
