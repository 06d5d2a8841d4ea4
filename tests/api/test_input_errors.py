"""Bad input: each error names the user's line, both sides of the mismatch, and a remedy."""

import inspect
import random
import warnings

import pytest
import torch
from torch import nn

import tritongrad
from support.targets import rand
from tritongrad import (
    CaptureError,
    FallbackWarning,
    InputError,
    OptionError,
    cond,
    scan,
    while_loop,
)

X = torch.ones(3)


def message(fn, error=CaptureError, **options):
    """The error from a one-line function, checked to point at that line."""
    with pytest.raises(error) as caught:
        tritongrad.compile(fn, **({"fullgraph": True} | options))(X.clone())
    text = str(caught.value)
    assert text.startswith(f"{__file__}:{fn.__code__.co_firstlineno}: ")
    assert inspect.getsource(fn).strip() in text and text.endswith(".")
    return text


MISMATCHES = [
    (lambda x: cond(x[0] > 0, lambda: x, lambda: x[:2]), "float32[3]", "float32[2]", "shape"),
    (lambda x: cond(x[0] > 0, lambda: x, lambda: x.long()), "float32[3]", "int64[3]", ".to()"),
    (lambda x: cond(x[0] > 0, lambda: x, lambda: (x, x)), "structure", "(float32[3], ", "same"),
    (lambda x: cond(x[0] > 0, lambda: "a", lambda: "b"), "'a'", "'b'", "tensor"),
    (lambda x: scan(lambda c, r: (c.sum(), r), x, x), "float32[3] before", "[] after", "shape"),
    (lambda x: scan(lambda c, _: ({"b": x}, x), {"a": x}, x), "{'a': f", "{'b': f", "keys"),
    (lambda x: while_loop(lambda c: c[0] < 1, lambda c: c.double(), (x,)), "[0]", "64", "dtype"),
    (lambda x: while_loop(lambda c: c[0] < 1, lambda c: (c, c), (x,)), "[3],)", "[3], f", "same"),
]


@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch_is_an_error_under_fullgraph(case):
    fn, *phrases = case
    text = message(fn)
    assert all(phrase in text for phrase in phrases), text


@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch_otherwise_warns_once_and_runs_eagerly(case):
    compiled = tritongrad.compile(case[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [compiled(X), compiled(X), compiled(torch.ones(3))]
    assert [w.category for w in caught] == [FallbackWarning]
    assert str(results) == str([case[0](X)] * 3)


NEVER_RUNS = [
    (lambda x: cond(x > 0, lambda: x, lambda: -x), "one element, but has shape [3]"),
    (lambda x: while_loop(lambda c: c < 2, lambda c: c * 2, x), "one element, but has shape [3]"),
    (lambda x: scan(lambda c, _: (c, c), x, (x, x[:2])), "xs[0] gives 3, xs[1] gives 2"),
    (lambda x: scan(lambda c, _: (c, c), x, x, length=4), "length gives 4, xs gives 3"),
    (lambda x: scan(lambda c, _: (c, c), x, None), "neither xs nor a length"),
    (lambda x: scan(lambda c, _: c, x, x), "must return (carry, y)"),
]


@pytest.mark.parametrize("case", NEVER_RUNS)
def test_what_would_fail_eagerly_is_always_an_error(case):
    assert case[1] in message(case[0], InputError, fullgraph=False)
    with pytest.raises(InputError):
        case[0](X)


def test_mixed_devices():
    elsewhere = torch.ones(3, device="meta")
    text = message(lambda x: x + elsewhere, InputError, fullgraph=False)
    assert "cpu and meta" in text


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: tritongrad.compile(torch.sin, target="tritn"), "Did you mean 'triton'?"),
        (lambda: tritongrad.compile(torch.sin, fulgraph=True), "Did you mean 'fullgraph'?"),
        (lambda: tritongrad.compile(checkpoint="all"), "'auto', 'state'"),
        (lambda: tritongrad.compile(dynamic="yes"), "None, True, False"),
        (lambda: tritongrad.compile("triton"), "takes a function or a module"),
        (lambda: scan(None, X, X, reversed=True), "Did you mean 'reverse'?"),
        (lambda: while_loop(None, None, X, max_iterations=-1), "at least 0"),
    ],
)
def test_unknown_options(call, phrase):
    with pytest.raises(OptionError) as caught:
        call()
    assert phrase in str(caught.value)
    assert f"{__file__}:{call.__code__.co_firstlineno}" in str(caught.value)


@pytest.mark.parametrize(
    "case",
    [
        (lambda x: x if x.sum() > 0 else None, "None if not"),
        (lambda x: x.repeat(int(x.sum())), "Python needs a number"),
        (lambda x: x.unique(), "not known while compiling"),
        (lambda x: repr(x), "printing"),
        (lambda x: x.tolist(), ".tolist()"),
        (lambda x: (x * 2).register_hook(print), "a gradient hook"),
        (lambda x: scan(lambda c, row: (c, row.add_(1)), x, x), "writes in place to its xs"),
        (lambda x: cond(x[0] > 0, lambda: x, lambda: -x).add_(1), "may or may not reach"),
    ],
)
def test_what_cannot_be_captured(case):
    assert case[1] in message(case[0])


def test_a_refusal_that_the_user_swallows_still_counts():
    def fn(x):
        try:
            return x * x.tolist()[0]
        except RuntimeError:
            return x

    with pytest.warns(FallbackWarning):
        assert tritongrad.compile(fn)(X * 2).tolist() == [4, 4, 4]


def test_side_effects_are_never_dropped_or_doubled():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.history = 0, []

        def forward(self, x):
            self.calls += 1
            self.history.append(x * 2)
            self.last = x + 1
            return x

    net = Stateful()
    with pytest.raises(CaptureError, match="changes `self"):
        tritongrad.compile(net, fullgraph=True)(X)
    assert (net.calls, net.history, hasattr(net, "last")) == (0, [], False)
    compiled = tritongrad.compile(net)
    with pytest.warns(FallbackWarning):
        for _ in range(3):
            compiled(X)
    assert net.calls == len(net.history) == 3 and net.last.tolist() == [2, 2, 2]


def test_a_side_effect_in_a_loop_body():
    def fn(xs):
        seen = []
        scan(lambda c, x: (c, seen.append(1)), xs, xs)
        return xs * len(seen)

    with pytest.raises(CaptureError, match="the loop's body changes `seen`"):
        tritongrad.compile(fn, fullgraph=True)(X)


@pytest.mark.parametrize("use", [lambda: random.seed() or 1, lambda: torch.manual_seed(5) and 1])
def test_host_random_state_is_not_frozen(use):
    with pytest.raises(CaptureError, match="random generator"):
        tritongrad.compile(lambda x: x * use(), fullgraph=True)(X)


def test_a_write_to_overlapping_arguments():
    compiled, store = tritongrad.compile(lambda a, b: a.add_(10) + b), torch.zeros(4)
    assert compiled(store[:2], store[2:]).tolist() == [10, 10]
    with pytest.warns(FallbackWarning, match="overlaps"):
        assert compiled(store[:2], store[1:3]).tolist() == [40, 20]


def test_the_users_own_exceptions_propagate():
    def fn(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        tritongrad.compile(fn)(X)
    with pytest.raises(RuntimeError, match=r"size|broadcast") as caught:
        tritongrad.compile(lambda x: x + x[:2])(X)
    assert not isinstance(caught.value, CaptureError)
    assert torch.is_grad_enabled() and type(X + 1) is torch.Tensor


@pytest.mark.parametrize("name", ["reference", "triton"])
@pytest.mark.parametrize("position", [3, -4])
def test_an_index_out_of_range(name, position, audit):
    compiled = tritongrad.compile(lambda x, i: x[i] * 2, target=name)
    with pytest.raises(IndexError, match=f"out of range for size 3 at {__file__}"):
        compiled(rand(3, 2), torch.tensor([0, position]))


def test_every_error_class_is_exported():
    def subclasses(cls):
        return {cls}.union(*map(subclasses, cls.__subclasses__()))

    names = {cls.__name__ for cls in subclasses(tritongrad.TritongradError)}
    assert {name for name in names if not name.startswith("_")} <= set(tritongrad.__all__)


def test_a_carry_that_may_be_a_tensor_that_the_loop_writes_is_refused():
    def fn(xs, total):
        def step(h, x):
            total.add_(x)
            return tritongrad.cond(x.sum() > 0, lambda: total, lambda: h * 2), h.clone()

        total = total.clone()
        return tritongrad.scan(step, xs[0] * 1, xs)[1]

    with pytest.raises(tritongrad.CaptureError, match="a tensor that may also be `carry`"):
        tritongrad.compile(fn, fullgraph=True)(torch.ones(4, 2), torch.ones(2))
