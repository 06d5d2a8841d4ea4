"""An `assert` or a `raise` that a tensor decides gives eager's error, and keeps its loop.

PYTEST_DONT_REWRITE, or the messages of eager code would be pytest's.
"""

import contextlib
import dataclasses
import math

import pytest
import torch
import torch.distributions as D

import tritongrad
from support import events
from support.events import steps
from support.targets import Target

REFERENCE = Target("reference")


class Diverged(ArithmeticError):
    def __init__(self, step, state, *, hint="Lower the rate."):
        super().__init__(f"diverged at step {step}. {hint}")
        self.step, self.state = step, state


@dataclasses.dataclass
class Progress:
    step: int
    total: float


def require_finite(x, name):
    if not torch.isfinite(x).all():
        message = f"{name} of shape {tuple(x.shape)} is not finite"
        raise FloatingPointError(message + "!")
    return x


def before_the_loop(xs):
    assert not xs.isnan().any(), "NaN in the input"
    h = 0
    for x in xs:
        h = h + x
    return h


def bare_assert(xs):
    h = xs[0]
    for x in xs:
        h = h + x
        assert h.isfinite().all()
    return h


def with_values(xs):
    h = xs[0]
    for t, x in enumerate(xs):
        h = h + x
        if h.isnan().any() or (h > 100).any():
            raise ValueError(f"step {t:3d} of {len(xs)}: {h[0].sum().item():.2f}, {h}, {t + 1!r}")
    return h


def own_class(xs):
    h = xs[0]
    for t in reversed(range(len(xs))):
        h = h + xs[t]
        if math.isnan(h.sum().item()):
            raise Diverged(t, [h.detach(), Progress(t, h[0].sum().item())]) from KeyError(t)
    return h


def in_a_callee(xs):
    h = xs[0]
    for t, x in enumerate(xs):
        h = require_finite(h + x, "state %d" % t)  # noqa: UP031
    return h


def in_the_else(xs):
    h = xs[0]
    for t, x in enumerate(xs):
        if x.isfinite().all():
            h = h + x
        else:
            raise RuntimeError("bad row {}: {!r}".format(t, x.detach()))  # noqa: UP032
    return h


def first_in_order(xs):
    h = xs[0]
    for t, x in enumerate(xs):
        assert h.isfinite().all(), "the state comes second"
        for row in x:
            if t % 2 == 1:
                assert row.isfinite().all(), ", ".join([str(t), f"{row[0]:.1f}"]).upper()
        h = h + x
    assert h.isfinite().all(), "the result comes last"
    return h


def never_converges(xs):
    h = xs.sum(0)
    for k in range(40):
        h = h / (2 + k)
        if h.abs().max() < 0.01:
            break
    else:
        raise RuntimeError(f"no convergence in {k + 1} steps")
    return h


def returns_or_raises(xs):
    h = xs.sum(0)
    for _ in range(40):
        if (h := h / 2).abs().max() < 0.01:
            return h
    raise RuntimeError("no convergence")


def would_spin(xs):
    h = xs.sum(0)
    while not h.abs().max() < 0.01:
        assert h.isfinite().all(), "this loop would never end"
        h = h / 2
    return h


def would_spin_later(xs):
    h = xs[0]
    for x in xs:
        assert x.isfinite().all(), "the inner loop would never end"
        h = h + x
        while not h.abs().max() < 1:
            h = h / 2
    return h


def would_fault(xs):
    h = xs[0]
    for x in xs:
        row = x.nan_to_num(1e6).sum().long().abs() % 1000003
        assert row < len(xs), f"there is no row {row}"
        h = h + xs.nan_to_num()[row]
    return h


def finds_nothing(xs):
    best = None
    for x in xs:
        if x.sum() < 100 and xs.isfinite().all():
            best = x
    assert best is not None, "nothing was found"
    return torch.tanh(best)


def replaced_by_a_handler(xs):
    h = xs[0]
    for x in xs:
        if x.isnan().any():
            try:
                raise KeyError("inner")
            except KeyError as error:
                raise ValueError("outer") from error
        h = h + x
    return h


def lists_the_culprits(xs):
    h = xs[0]
    for t, x in enumerate(xs):
        if (bad := x.isnan()).any():
            values = x.detach().unique().tolist()
            raise ValueError(f"{['even', 'odd'][t % 2]}: {bad.nonzero().tolist()} in {values}")
        assert x.isfinite().all(), x[~x.isfinite()].numpy()
        h = h + x
    return h


def normal(xs):
    h, total = xs[0], 0
    for x in xs:
        total = total + D.Normal(h, 1.0).log_prob(x)
        h = h + x
    return total


def divergence(xs):
    total = 0
    for x in xs:
        total = total + D.kl_divergence(D.Normal(x, x.exp()), D.Normal(0.0, 2.0))
    return total


def categorical(xs):
    total = 0
    for x in xs:
        total = 0.5 * total + D.Categorical(logits=x.detach()).entropy() * x.sum(-1)
    return total


QUICK = with_values, own_class, in_the_else, first_in_order, would_spin
SLOW = [
    *(before_the_loop, bare_assert, in_a_callee, never_converges, returns_or_raises),
    *(would_spin_later, would_fault, finds_nothing, replaced_by_a_handler, lists_the_culprits),
    *(normal, divergence, categorical),
]


@pytest.mark.parametrize("fn", events.cases(QUICK, SLOW))
def test_a_check_raises_what_eager_does(fn):
    seen = events.agree(REFERENCE, fn, steps(), steps(nan_at=5), steps(9, nan_at=3), loops=1)
    assert [error is not None for _, error in seen] == [False, True, True]


@pytest.mark.slow_kernels
@pytest.mark.parametrize("fn", [with_values, would_spin_later, would_fault])
def test_a_failed_check_is_no_fault_of_a_kernel(target, fn):
    seen = events.agree(target, fn, steps(), steps(nan_at=5), steps(), loops=1)
    assert [error is not None for _, error in seen] == [False, True, False]


@pytest.mark.parametrize("fn", events.cases([with_values], [bare_assert, normal]))
def test_a_check_keeps_the_rows_of_a_kernel_independent(fn):
    xs = torch.randn(100, 256, 512, requires_grad=True)
    report = tritongrad.explain(tritongrad.compile(fn, target="triton:sm_90", fullgraph=True), xs)
    assert [x.schedule for x in report.schedules] == ["resident"] * 2, str(report)
    assert [x.what for x in report.waits] == ["whether a check has failed"]


def test_a_message_leaves_sizes_symbolic():
    compiled = REFERENCE.compile(with_values)
    for length in range(9, 14):
        compiled(*steps(length))
    assert compiled._compiles == 2


def test_a_check_on_constants_costs_nothing():
    def checked(xs):
        assert torch.ones(3).all() and torch.ones_like(xs, dtype=torch.bool)[0].all()
        if (torch.tensor([0.5, 2.0]) <= 0).any():
            raise ValueError("not positive")
        return xs * D.Normal(0.0, 2.0).scale

    compiled = tritongrad.compile(checked, target="triton:sm_90", fullgraph=True, dynamic=True)
    report = tritongrad.explain(compiled, *steps())
    assert not report.waits and "reduce" not in report.stages["simplify"]


def test_a_divergence_guards_its_own_rule_and_not_the_whole_registry():
    class Narrow(D.Normal):
        pass

    def fn(x):
        return D.kl_divergence(Narrow(x, 1.0), D.Normal(0.0, 1.0))

    compiled, x = REFERENCE.compile(fn), torch.ones(2)
    torch.testing.assert_close(compiled(x), x / 2)
    D.register_kl(Narrow, D.Normal)(lambda p, q: p.loc * 3)
    torch.testing.assert_close(compiled(x), x * 3)
    D.register_kl(Narrow, D.Laplace)(lambda p, q: p.loc)
    fn(x)
    torch.testing.assert_close(compiled(x), x * 3)
    assert compiled._compiles == 2


def test_a_failed_call_has_written_nothing():
    def update(total, x):
        total += x
        assert total.isfinite().all()

    total = torch.zeros(2)
    with pytest.raises(AssertionError):
        REFERENCE.compile(update)(total, torch.tensor([1.0, math.inf]))
    assert not total.any()


def test_a_random_failure_shows_the_draw_that_failed():
    def draw(x):
        for _ in range(200):
            x = torch.rand_like(x)
            assert x < 0.9, x.item()
        return x

    with pytest.raises(AssertionError) as caught:
        REFERENCE.compile(draw)(torch.zeros(()))
    assert caught.value.args[0] >= 0.9


def caught(xs):
    try:
        return bare_assert(xs)
    except AssertionError:
        return xs[0]


def suppressed(xs):
    h = xs[0]
    for x in xs:
        with contextlib.suppress(FloatingPointError):
            h = require_finite(h + x, "h")
    return h


def reworded(xs):
    try:
        return bare_assert(xs)
    except AssertionError as error:
        raise AssertionError("in other words") from error


@pytest.mark.parametrize("fn", events.cases([caught], [suppressed, reworded]))
def test_a_handler_inside_the_function_gets_its_error(fn):
    events.agree(REFERENCE, fn, steps(), loops=1)
    with pytest.raises(tritongrad.CaptureError, match="this handler may catch"):
        REFERENCE.compile(fn)(*steps(nan_at=5))
    expected = events.outcome(fn, steps(nan_at=5))
    actual = events.outcome(tritongrad.compile(fn, target="reference"), steps(nan_at=5))
    assert actual[1] == expected[1] and str(actual[2]) == str(expected[2])


@pytest.mark.slow
def test_a_loop_that_only_an_error_ends_is_refused():
    def halve(x):
        with contextlib.suppress(StopIteration):
            while True:
                if (x := x / 2) < 0.01:
                    raise StopIteration
        return x

    with pytest.raises(tritongrad.CaptureError, match="End the loop with `break`"):
        REFERENCE.compile(halve)(torch.ones(()))


def test_an_error_that_is_sure_to_come_waits_for_earlier_checks():
    def unfinished(xs):
        assert xs.isfinite().all(), "first"
        raise NotImplementedError("second")

    events.agree(REFERENCE, unfinished, steps(), steps(nan_at=0))


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["sqrt", "state", 3])
def test_checks_under_a_checkpoint_policy(checkpoint):
    for fn in (with_values, would_spin):
        events.agree(REFERENCE, fn, steps(), steps(nan_at=5), checkpoint=checkpoint)


@pytest.mark.slow
def test_checks_under_transforms():
    (xs,), (bad,) = steps(), steps(nan_at=5)
    for transform in (torch.func.jacrev, lambda f: lambda xs: torch.vmap(f)(xs[None])):
        compiled = tritongrad.compile(normal, target="reference")
        torch.testing.assert_close(transform(compiled)(xs), transform(normal)(xs))
    with pytest.raises(ValueError, match="within the support"):
        torch.func.jacrev(compiled)(bad)
