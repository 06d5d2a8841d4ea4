"""Draws from Python's and NumPy's generators give eager's numbers, and leave eager's state."""

import random

import numpy as np
import pytest
import torch

import tritongrad
from support import oracle
from support.targets import Target, rand

REFERENCE = Target("reference")
OWN, LEGACY, MODERN = random.Random(), np.random.RandomState(), np.random.default_rng()


def seed(number):
    for generator in random, np.random, OWN, LEGACY:
        generator.seed(number)
    MODERN.bit_generator.state = np.random.default_rng(number).bit_generator.state


def next_draws():
    return [x.random() for x in (random, np.random, OWN, LEGACY, MODERN)], random.gauss(0, 1)


def check(fn, lengths=(10, 10, 13, 12), target=REFERENCE):
    """Compare with eager, and return the compiled function."""

    def seeded(call):
        return lambda number, xs: (seed(number), call(xs), call(xs), next_draws())[1:]

    compiled = target.compile(fn)
    calls = [(number, rand(length, 3)) for number, length in enumerate(lengths)]
    oracle.agree(lambda _: seeded(compiled), seeded(fn), *calls)
    return compiled


def cell(h, x):
    return torch.tanh(0.5 * h + x)


def teacher_forcing(xs):
    h = x = xs[0]
    for t in range(1, len(xs)):
        h = cell(h, x)
        x = xs[t] if random.random() < 0.5 else h.detach()
    return h


def every_method(xs):
    h = xs[0] * random.gauss(1, 0.1)
    for t, x in enumerate(xs):
        h = cell(h * random.uniform(0.5, 1 + t), x + random.gauss(t, 2) / 9)
        h = h + xs[random.randint(0, 3)] * random.choice([0.5, 1, 2.5]) * random.randrange(3)
        h = random.choice([torch.sin, torch.tanh])(h * random.betavariate(2, 2))
    return h * random.random(), random.random()


def other_generators(xs):
    h = xs[0]
    for x in xs:
        h = cell(h * OWN.random(), x * np.random.rand() + np.random.randn() * LEGACY.uniform(1, 2))
        h = h * MODERN.normal() + xs[MODERN.integers(4)] * np.random.choice([1, 2], p=[0.2, 0.8])
        h = h + torch.from_numpy(np.random.randn(3)) * (np.random.randint(0, 2) == 1)
    return h


def nested(xs):
    h = xs[0]
    for x in xs:
        gain = random.random()
        for y in reversed(xs[1:]):
            h = cell(h * gain, x * y * random.gauss(0, 1))
        for _ in range(2):
            h = h * random.uniform(0.9, 1.1)
    return h


def drawn_beforehand(xs):
    coins, h = [random.random() < 0.5 for _ in range(len(xs))], xs[0]
    for t, x in enumerate(xs):
        h = cell(h, x if coins[t] else -x)
    return h


def under_branches(xs):
    h = xs[0] * random.random()
    for t, x in enumerate(xs):
        if t > 0 and random.random() < 0.5:
            h = h * random.uniform(1, 2)
        h = cell(h, x * (random.random() if x.sum() > 0 else OWN.gauss(0, 1)))
        h = h * np.random.randint(1, 3)
    return h * random.random()


def ended_by_a_tensor(xs):
    h = xs[0]
    for x in xs:
        h = cell(h, x * random.random())
        if h.sum() > 0.8:
            break
        h = h * random.random()
    return h * random.random()


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [every_method, other_generators, nested, drawn_beforehand, under_branches, ended_by_a_tensor],
)
def test_the_numbers_and_the_state_are_eagers(fn):
    compiled = check(fn)
    assert compiled._compiles == 2
    assert all("literal" in why for _, why in tritongrad.explain(compiled, rand(9, 3)).unrolled)


@pytest.mark.parametrize("fn", [teacher_forcing, under_branches])
@pytest.mark.slow_kernels
def test_one_kernel_each_way(fn, target):
    check(fn, (10, 10), target)
    report = Target("triton:sm_90").explain(fn, rand(10, 3))
    assert {x.schedule for x in report.schedules if x.kind != "cond"} <= {"resident", "single"}


def test_short_loops():
    check(teacher_forcing, (1, 2, 3))


def test_capture_explain_and_backward_draw_nothing():
    seed(0)
    expected = teacher_forcing(xs := rand(10, 3)), next_draws()
    seed(0)
    compiled = REFERENCE.compile(teacher_forcing, checkpoint="sqrt")
    tritongrad.explain(compiled, xs)
    (y := compiled(xs)).sum().backward()
    tritongrad.explain(compiled, xs)
    torch.testing.assert_close((y, next_draws()), expected)


@pytest.mark.slow
def test_under_torch_func():
    found, xs = [], rand(10, 3)
    for call in teacher_forcing, REFERENCE.compile(teacher_forcing):
        seed(0)
        found.append((torch.func.grad(lambda x, call=call: call(x).sum())(xs), next_draws()))
    torch.testing.assert_close(*found)


def test_a_generator_that_is_passed_in():
    compiled = REFERENCE.compile(lambda x, rng: x * rng.random())
    for number in range(3):
        assert (
            compiled(rand().double() ** 0, random.Random(number)) == random.Random(number).random()
        )
    assert compiled._compiles == 1


def test_a_call_that_is_made_again_eagerly_draws_once():
    def guarded(x):
        gain = random.random()
        try:
            return gain / x.item()
        except ZeroDivisionError:
            return gain

    compiled = tritongrad.compile(guarded, target="reference")
    seed(0)
    with pytest.warns(tritongrad.FallbackWarning):
        found = compiled(torch.zeros(())), random.random()
    seed(0)
    assert found == (random.random(), random.random())


def unbounded(xs):
    h = xs[0]
    while h.abs().sum() > 0.1:
        h = h * random.random()
    return h


def two_kinds_under_a_branch(xs):
    return (xs * random.random() if xs.sum() > 0 else xs) * random.randint(1, 3)


def seeds(xs):
    random.seed(0)
    return xs * random.random()


def shuffles(xs):
    random.shuffle(order := [0, 1, 2, 3])
    return xs[order] * random.random()


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (unbounded, "no bound on its iterations"),
        (two_kinds_under_a_branch, "decides how often"),
        (seeds, "reads or sets its state"),
        (shuffles, "changes Python's random generator"),
    ],
)
def test_what_cannot_be_exact_is_refused(fn, cause):
    seed(0)
    before = random.getstate()
    with pytest.raises(tritongrad.CaptureError, match=cause):
        REFERENCE.compile(fn)(rand(4, 3))
    assert random.getstate() == before


def test_an_array_of_probabilities_keeps_its_dtype():
    """In float64 they would not sum to one."""
    p = torch.softmax(torch.arange(7.0) / 3, 0).numpy()

    def pick(xs):
        return xs[np.random.choice(7, p=p)] * np.random.normal(np.array(1.0), np.array(2.0))

    xs, results = rand(7, 3), []
    for fn in pick, REFERENCE.compile(pick):
        seed(0)
        results.append([fn(xs), fn(xs), next_draws()])
    torch.testing.assert_close(*results)
