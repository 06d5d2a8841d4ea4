"""A refused line in a branch costs nothing until a call takes that branch."""

import inspect
import warnings

import pytest
import torch

import tritongrad
from support import oracle
from support.targets import Target, leaf, rand

REFERENCE = Target("reference")


def distinct(x):
    return x.unique().sum()


DISTINCT_LINE = inspect.getsourcelines(distinct)[1] + 1


def in_the_first_arm(xs, limit):
    h = xs[0]
    for x in xs:
        if x.max() > limit:
            x = x.detach()
            h = h + distinct(x)
        else:
            h = torch.tanh(h + x)
    return h


def in_the_second_arm(xs, limit):
    h = xs[0]
    for x in xs:
        h = torch.tanh(h + x) if x.max() <= limit else h + distinct(x.detach())
    return h


def after_a_continue(xs, limit):
    h = xs[0]
    for x in xs:
        h = torch.tanh(h + x)
        if x.max() <= limit:
            continue
        h = h + distinct(x.detach())
    return h


def after_a_write_in_an_inner_arm(xs, limit):
    h, seen = xs[0].clone(), []
    for x in xs:
        if x.sum() > 0:
            h.mul_(0.5)
            if x.max() > limit:
                h.add_(1)
                seen.append(h + distinct(x.detach()))
        h = h + x
    return h + len(seen)


def twice_before_the_loop(xs, limit):
    h = xs[0]
    if xs.max() > limit:
        h = h + distinct(xs.detach())
    if xs.min() < -1000:
        h = h + len(xs.tolist())
    for x in xs:
        h = torch.tanh(h + x)
    return h


def in_the_only_way_out(xs, limit):
    h = xs[0].abs() + 1
    while True:
        h = h * 2
        if h.max() > limit:
            return h + distinct(h.detach())
        if limit > 50 and h.max() > 20:
            return h


PROGRAMS = [
    in_the_first_arm,
    *(
        pytest.param(fn, marks=pytest.mark.slow)
        for fn in (
            *(in_the_second_arm, after_a_continue, after_a_write_in_an_inner_arm),
            *(twice_before_the_loop, in_the_only_way_out),
        )
    ),
]
HIGH, LOW = torch.tensor(100.0), torch.tensor(-100.0)


@pytest.mark.parametrize("fn", PROGRAMS)
def test_a_call_that_does_not_take_the_branch_is_compiled(fn):
    REFERENCE.agree(fn, (rand(10, 3), HIGH), (rand(12, 3), HIGH))
    report = REFERENCE.explain(fn, rand(10, 3), HIGH)
    assert " scan " in report.stages["capture"] or " while " in report.stages["capture"]
    assert not report.unrolled
    assert "a call that comes to this does not run compiled" in str(report)


@pytest.mark.parametrize("fn", PROGRAMS)
def test_a_call_that_takes_it_is_made_again(fn):
    calls = [(rand(10, 3), limit) for limit in (HIGH, LOW, HIGH, LOW)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        oracle.agree(lambda f: tritongrad.compile(f, target="reference"), fn, *calls)
    (warning,) = caught
    assert warning.category is tritongrad.FallbackWarning
    assert f"{__file__}:{DISTINCT_LINE}" in str(warning.message)


def test_with_fullgraph_it_raises_the_refusal_of_that_line(target):
    def fn(xs, limit, calls):
        calls += 1
        if limit > 1000:
            xs = xs + len(xs.tolist())
        return in_the_first_arm(xs, limit)

    compiled, calls = target.compile(fn), torch.zeros(())
    compiled(torch.ones(10, 3), HIGH, calls)
    with pytest.raises(tritongrad.CaptureError, match="unique") as raised:
        compiled(torch.ones(10, 3), LOW, calls)
    assert raised.value.location == (__file__, DISTINCT_LINE) and calls == 1


def test_a_line_that_both_arms_run_is_refused():
    def fn(x):
        return distinct(x) if x.sum() > 0 else -distinct(x)

    with pytest.raises(tritongrad.CaptureError, match="unique"):
        REFERENCE.explain(fn, torch.ones(3))


def test_unrolling_comes_first_as_it_serves_every_call():
    def fn(xs):
        h, scales = xs[0], {t: t + 0.5 for t in range(10)}
        for t in range(10):
            if xs[t].sum() > -100:
                h = h * scales[t]
        return h

    REFERENCE.agree(fn, (rand(10, 3),))


def test_a_branch_of_a_custom_backward_is_not_left_out():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * distinct(gradient) if gradient.sum() > 0 else gradient

    with pytest.raises(tritongrad.CaptureError):
        REFERENCE.compile(lambda x: Double.apply(x))(leaf([1.0, 2.0]))
