"""A `torch.library` operator whose kernel is Python is captured as that function."""

import functools

import pytest
import torch

from support.inner_gradients import REFERENCE, arguments

SETTINGS = {"gain": 1.0}
LIBRARY = torch.library.Library("library_operators_test", "DEF")
OPS = torch.ops.library_operators_test


def define(name, kernel, key="CompositeImplicitAutograd"):
    LIBRARY.define(f"{name}(Tensor w, Tensor xs, float decay=0.5, *, int[] dims=[0]) -> Tensor")
    LIBRARY.impl(name, kernel, key)


def scan(w, xs, decay=0.5, *, dims=(0,)):
    h = torch.zeros_like(w)
    for x in xs.flip(dims):
        h = torch.tanh(decay * h * w + x * SETTINGS["gain"])
    return h


def unrolls(w, xs, decay=0.5, *, dims=(0,)):
    for t in range(len(xs)):
        w = w * decay + len(hex(t))
    return w


def scaled(scale):
    return lambda *args, **kwargs: scale * scan(*args, **kwargs)


class Redispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w, xs):
        with torch._C._AutoDispatchBelowAutograd():
            return OPS.redispatches(w, xs)

    @staticmethod
    def backward(ctx, g):
        return 3 * g, None


define("composite", scan)
define("autograd", scan, "Autograd")
define("closure", scaled(2.0))
define("other_closure", scaled(3.0))
define("partial", functools.partial(scan, dims=[1]))
define("unrolls", unrolls)
define("redispatches", lambda w, xs: Redispatch.apply(w, xs), "Autograd")
LIBRARY.impl("redispatches", lambda w, xs: w * 2, "CompositeExplicitAutograd")


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, xs: OPS.composite(w, xs),
        lambda w, xs: OPS.autograd.default(xs=xs, w=w, decay=1, dims=(0, 1)),
        lambda w, xs: OPS.closure(w, xs, 0.25) * OPS.other_closure(w, xs),
        lambda w, xs: OPS.partial(w, xs),
    ],
)
def test_its_loop_stays_a_loop(fn):
    REFERENCE.agree(fn, arguments(), arguments(4))
    report = REFERENCE.explain(fn, *arguments())
    assert not report.unrolled and " scan " in report.stages["capture"]


@pytest.mark.slow
def test_in_a_loop_with_a_number_that_varies():
    def fn(w, xs):
        for t in range(len(xs)):
            w = OPS.composite(w, xs, 1 / (t + 1))
        return w

    REFERENCE.agree(fn, arguments())
    assert REFERENCE.explain(fn, *arguments()).stages["capture"].count(" scan ") == 2


def test_what_it_reads_is_guarded(monkeypatch):
    compiled, args = REFERENCE.compile(lambda w, xs: OPS.composite(w, xs)), arguments()
    for gain in (1.0, 2.0):
        monkeypatch.setitem(SETTINGS, "gain", gain)
        torch.testing.assert_close(compiled(*args), scan(*args))


def test_a_loop_that_unrolls_there_is_listed():
    report = REFERENCE.explain(lambda w, xs: OPS.unrolls(w, xs), *arguments())
    ((location, reason),) = report.unrolled
    assert location.line == unrolls.__code__.co_firstlineno + 1 and "(10 iterations)" in reason


def test_a_kernel_that_calls_its_own_operator():
    REFERENCE.agree(lambda w, xs: OPS.redispatches(w, xs), arguments())
