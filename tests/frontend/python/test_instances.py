"""Objects that a loop or branch makes, carries or returns."""

import dataclasses
import threading
import types

import pytest
import torch
from fuzz.captures import watching
from torch import nn
from torch.distributions import Categorical, Normal

import tritongrad
from support.oracle import agree


def compiled(fn):
    return tritongrad.compile(fn, target="reference", fullgraph=True)


def calls():
    """The first element's sign differs between the calls."""
    w = nn.Parameter(torch.rand(3) + 0.5)
    made = [(torch.randn(n, 3, requires_grad=True), w) for n in (12, 12)]
    for (xs, _), first in zip(made, (2, -2), strict=True):
        xs.data[0] = first
    return made


class State:
    def __init__(self, h, steps=0):
        self.h, self.steps = h, steps

    def advanced(self, x):
        return State(torch.tanh(self.h + x), self.steps + 1)


class Slotted:
    __slots__ = ("h", "unset")

    def __init__(self, h):
        self.h = h


@dataclasses.dataclass
class Rows:
    rows: torch.Tensor
    precision: torch.Tensor | None = None


def made_on_the_first_iteration(xs, w):
    h = w
    for t, x in enumerate(xs):
        h = torch.tanh(h * w + x)
        if t == 0:
            log = State(h.new_zeros(len(xs), 3))
        log.h[t] = h
    return log.h


def made_on_the_first_iteration_of_a_reversed_loop(xs, w):
    h = w
    for t in reversed(range(len(xs))):
        h = torch.tanh(h * w + xs[t])
        if t == len(xs) - 1:
            log = Rows(torch.empty(len(xs), 3))
        log.rows[t] = h
    return log.rows


def made_on_the_last_iteration(xs, w):
    h = w
    for t, x in enumerate(xs):
        h = torch.tanh(h * w + x)
        if t == len(xs) - 1:
            last = State(h, t)
    return last.h, last.steps


def made_if_none_and_changed(xs, w):
    state = None
    for x in xs:
        if state is None:
            state = types.SimpleNamespace(h=x * w, count=0)
        state.h = torch.tanh(state.h * w + x)
        state.count += 1
    return state.h, state.count


def made_anew(xs, w):
    state = State(w)
    for x in xs:
        state = state.advanced(x * w)
    return state.h, state.steps


def made_anew_with_slots(xs, w):
    state = Slotted(w)
    for x in xs:
        state = Slotted(torch.tanh(state.h + x))
    return state.h, hasattr(state, "unset")


def nested(xs, w):
    state = State([State(w), State(2 * w)])
    for x in xs:
        state = State([part.advanced(x) for part in state.h])
    return state.h[0].h * state.h[1].h


def replaced_or_changed(xs, w):
    state = State(w)
    for x in xs:
        if x[0] > 0:
            state = State(x * w)
        state.h = torch.tanh(state.h + x)
    return state.h


def a_distribution(xs, w):
    belief, total = Normal(0 * w, w, validate_args=False), 0
    for x in xs:
        total = total + belief.log_prob(x)
        belief = Normal(belief.mean + 0.1 * x, belief.stddev * 0.9 + 0.2, validate_args=False)
    return total, belief.entropy()


def a_distribution_with_a_cache(xs, w):
    policy = Categorical(logits=w, validate_args=False)
    for x in xs:
        policy = Categorical(logits=policy.probs + x, validate_args=False)
    return policy.probs


def a_closure(xs, w):
    def predictor(h):
        return lambda x, scale=2 * h: torch.tanh(x * scale + h)

    predict = predictor(w)
    for x in xs:
        predict = predictor(predict(x))
    return predict(w)


def returned_from_a_while(xs, w):
    def solve(h):
        while True:
            if (h := 0.5 * h * w.sin()).abs().max() < 1e-2:
                return State(h, steps=len(xs))

    return (found := solve(xs[1])).h, found.steps


def returned_from_a_for(xs, w):
    def search():
        for t, x in enumerate(xs):
            if x.sum() < -1:
                return State(x * w, t)
        return State(w, -1)

    return (found := search()).h, found.steps


def kept_if_best(xs, w):
    best = None
    for t, x in enumerate(xs):
        if x[0] > 1 and (best is None or x.sum() > best.h.sum()):
            best = State(x * w, t)
    if best is None:
        return w, -1
    if xs[1, 0] > 0:
        best.h = best.h + 1
    return best.h, best.steps


def collected(xs, w):
    states = [State(w)]
    for x in xs:
        states.append(states[-1].advanced(x))
    return torch.stack([state.h for state in states])


def in_an_inner_loop(xs, w):
    state = State(w)
    for x in xs:
        while state.h.abs().max() > 0.3:
            state = State(state.h * 0.5, state.steps + 1)
        state = state.advanced(x)
    return state.h, state.steps


LOOPS = [
    *(made_on_the_first_iteration, made_on_the_first_iteration_of_a_reversed_loop, nested),
    *(made_if_none_and_changed, made_anew, made_anew_with_slots, replaced_or_changed, a_closure),
    *(a_distribution, a_distribution_with_a_cache, returned_from_a_while, returned_from_a_for),
    *(kept_if_best, collected, in_an_inner_loop, made_on_the_last_iteration),
]


@pytest.mark.parametrize("length", [None, pytest.param(10, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fn", LOOPS)
def test_the_loop_stays_a_loop(fn, length):
    """With a `length`, the second call has another one, which is then symbolic."""
    first, (xs, w) = calls()
    with watching() as seen:
        agree(compiled, fn, first, (xs[:length].detach().requires_grad_(), w))
    assert all(seen.loops)
    assert all(cause.startswith("it runs over Python") for cause in seen.unrolled.values())


@pytest.mark.slow
@pytest.mark.parametrize("fn", [made_on_the_first_iteration, made_anew, returned_from_a_while])
def test_the_loop_is_one_kernel_each_way(target, fn):
    agree(target.compile, fn, calls()[0])
    report = tritongrad.explain(tritongrad.compile(fn, target="triton:sm_90"), *calls()[0])
    assert {x.schedule for x in report.schedules} <= {"resident", "single"}


def test_the_compiled_function_returns_an_object_or_none():
    def fn(xs, w):
        found = None
        for x in xs:
            if x[0] > 1.9:
                found = State(x * w)
        return found

    search = compiled(fn)
    xs, w = calls()[0]
    torch.testing.assert_close(search(xs, w).h, fn(xs, w).h)
    assert search(xs.clamp(max=1), w) is None


def test_an_object_that_is_returned_twice_stays_one():
    with pytest.raises(tritongrad.CaptureError, match="changes later"):
        compiled(changed_after_it_is_returned_twice)(*calls()[0])


def test_a_module_keeps_the_last_object():
    class Filter(nn.Module):
        def __init__(self):
            super().__init__()
            self.state = State(torch.zeros(3))

        def forward(self, xs, w):
            for x in xs:
                self.state = State(torch.tanh(self.state.h.detach() + x * w))
            return self.state.h

    with watching() as seen:
        agree(compiled, Filter(), *calls())
    assert all(seen.loops)


def changed_through_another_name(xs, w):
    first = state = State(w)
    if xs[0, 0] > 0:
        state = State(2 * w)
    state.h = state.h + 1
    return first.h


def given_an_attribute_through_another_name(xs, w):
    first = state = State(w)
    if xs[0, 0] > 0:
        state = State(2 * w)
    state.extra = 2
    return w * getattr(first, "extra", 1)


def changed_through_a_bound_method(xs, w):
    state = State(w)
    advance = state.advanced
    if xs[0, 0] > 0:
        state = State(2 * w)
    state.h = state.h + 1
    return advance(w).h


def changed_after_it_is_returned_twice(xs, w):
    def search():
        for x in xs:
            if x[0] > 1:
                return (State(x * w),) * 2
        return (State(w),) * 2

    first, second = search()
    first.h = first.h + 1
    return second.h


def changed_through_its_dict(xs, w):
    a, b = State(w), State(2 * w)
    vars(a if xs[0, 0] > 0 else b)["h"] = 3 * w
    return a.h


def asking(question, make=State):
    def fn(xs, w):
        first = state = make(w)
        if xs[0, 0] > 0:
            state = make(2 * w)
        return w * question(first, state)

    return fn


def holding_a_lock(xs, w):
    state = State(w, threading.RLock()) if xs[0, 0] > 0 else State(2 * w, threading.RLock())
    return state.h


def holding_itself(xs, w):
    def linked(h):
        state = State(h)
        state.steps = [state]
        return state

    return (linked(w) if xs[0, 0] > 0 else linked(2 * w)).h


def growing_in_a_while(xs, w):
    state = State(w)
    while state.h.sum() < 9:
        state = State(torch.cat([state.h, w]))
    return state.h


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (changed_through_another_name, "a `State` that is passed on .* changes later"),
        (given_an_attribute_through_another_name, "a `State` that is passed on .* changes later"),
        (changed_through_a_bound_method, "a `State` that is passed on .* changes later"),
        (asking(lambda a, b: a is b), "the identity of this `State` depends on the path"),
        (asking(lambda a, b: a == b), "the identity of this `State`"),
        (asking(lambda a, b: b in [a]), "the identity of this `State`"),
        (asking(lambda a, b: id(a) == id(b)), "the identity of this `State`"),
        (asking(lambda a, b: len({a, b})), "the identity of this `State`"),
        (asking(lambda a, b: [a].count(b)), "the identity of this `State`"),
        (asking(lambda a, b: (1, a) == (1, b)), "the identity of this `State`"),
        (asking(lambda a, b: a is b, lambda w: lambda: w), "the identity of this `function`"),
        (changed_through_its_dict, "a list, dict or dataclass that is passed on"),
        (holding_a_lock, "holds a `RLock`, which cannot be built again"),
        (holding_itself, "holds a `State`, which cannot be built again"),
        (growing_in_a_while, r"has a `h` that is float32\[3\] on one path, but float32\[6\]"),
    ],
)
def test_what_a_copy_would_get_wrong_is_refused(fn, cause):
    with pytest.raises(tritongrad.CaptureError, match=cause):
        compiled(fn)(*calls()[0])
