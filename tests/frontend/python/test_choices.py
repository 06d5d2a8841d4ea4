"""A function or another object that a tensor picks."""

import enum
import functools

import pytest
import torch
import torch.nn.functional as F
from fuzz.captures import watching
from torch import nn

import tritongrad
from support.oracle import agree


def compiled(fn):
    return tritongrad.compile(fn, target="reference", fullgraph=True)


def calls():
    """`xs[0, 0]` is large, negative and small in turn."""
    w = nn.Parameter(torch.rand(3) + 0.5)
    made = [(torch.randn(12, 3, requires_grad=True), w) for _ in range(3)]
    for (xs, _), first in zip(made, (2, -2, 0.5), strict=True):
        xs.data[0] = first
    return made


def scan(step, xs, h):
    for x in xs:
        h = step(h + x)
    return h


class Gain:
    def __init__(self, gain):
        self.gain, self.calls = gain, 0

    def up(self, x):
        self.calls += 1
        return torch.tanh(x * self.gain)

    def down(self, x):
        return torch.sin(x / self.gain)


class Mode(enum.Enum):
    SLOW = 1
    FAST = 2


def operators(xs, w):
    return scan(torch.tanh if xs[0, 0] > 0 else torch.sin, xs, w)


def three_ways(xs, w):
    if xs[0, 0] > 1:
        step = F.softsign
    elif xs[0, 0] > 0:
        step = torch.Tensor.cos
    else:
        step = functools.partial(F.leaky_relu, negative_slope=0.3)
    return scan(step, xs, w)


def closures(xs, w):
    if xs[0, 0] > 0:
        scale = w.sin()
        step = lambda h, shift=w * 2: torch.tanh(h * scale + shift)  # noqa: E731
    else:
        scale = w.cos()

        def step(h):
            return h * scale * 0.5

    scale = scale + 0.1  # both closures see this
    return scan(step, xs, w)


def bound_methods(xs, w):
    gain = Gain(w)
    return scan(gain.up if xs[0, 0] > 0 else gain.down, xs, w), gain.calls


def objects_keep_their_identity(xs, w):
    a, b = Gain(w), Gain(2 * w)
    picked = a if xs[0, 0] > 0 else b
    picked.gain = picked.gain + 1
    return scan(picked.up, xs, w) + a.gain, a.calls, b.calls, picked is a, picked == b


def picked_on_each_iteration(xs, w):
    h = w
    for t, x in enumerate(xs):
        step, gain = (torch.tanh, 1.0) if x[0] > 0 else (torch.sin, 0.5)
        h = (F.softsign if t % 2 else torch.cos)(step(gain * h + x))
    return h


def carried(xs, w):
    h, step = w, torch.tanh
    for x in xs:
        h = step(h + x)
        if x[0] > 1:
            step = torch.sin
        elif x[0] < -1:
            step = Gain(h.detach().abs() + 1).down
    return h


def carried_by_an_inner_loop(xs, w):
    h = w
    for x in xs:
        step = Gain(x.abs() + 1).down
        for y in xs:
            h = step(h + y)
            if y[0] > 0.5:
                step = torch.tanh
    return h


def names_and_members(xs, w):
    name, mode = ("tanh", Mode.SLOW) if xs[0, 0] > 0 else ("sin", Mode.FAST)
    h = w
    for x in xs:
        h = getattr(torch, name)(h + x) * {"tanh": 1.0, "sin": 0.5}[name]
        if mode is Mode.FAST and name in ("sin", "cos"):
            h = h * mode.value
    return h, isinstance(mode, Mode), name == "tanh", len(f"{name}!"), callable(name)


def none_or_a_function(xs, w):
    step = None
    if xs[0, 0] > 0:
        step = torch.tanh
    return scan(torch.sin if step is None else step, xs, w)


LOOPS = [
    *(operators, three_ways, closures, bound_methods, objects_keep_their_identity, carried),
    *(picked_on_each_iteration, names_and_members, none_or_a_function),
    pytest.param(carried_by_an_inner_loop, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("fn", LOOPS)
def test_each_use_is_a_branch_in_the_loop(fn):
    with watching() as seen:
        agree(compiled, fn, *calls())
    assert len(seen.made) == 1 and all(seen.loops) and not seen.unrolled


class Reversed(nn.Module):
    def __init__(self, field, sign):
        super().__init__()
        self.field, self.sign = field, sign

    def forward(self, h):
        return self.sign * self.field(-h)


class Picking(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.a, self.b, self.way = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3), nn.Tanh()), way

    def forward(self, xs, w):
        field = self.a if self.way != "function" else lambda h: self.a(h) * w
        if xs[0, 0] > 0:
            field = self.b if self.way == "submodule" else Reversed(field, w.sin())
        return scan(Reversed(field, 0.5), xs, w)


@pytest.mark.parametrize(
    "way", ["submodule", "function", pytest.param("wrapped", marks=pytest.mark.slow)]
)
def test_modules_are_picked_and_wrapped(way):
    """The oracle also checks that a layer which was not picked gets no gradient."""
    with watching() as seen:
        agree(compiled, Picking(way), *calls()[:2], order=2 if way == "wrapped" else 1)
    assert all(seen.loops)


@pytest.mark.slow
def test_the_loop_is_one_kernel_each_way(target):
    agree(target.compile, Picking("wrapped"), *calls())
    planned = tritongrad.compile(Picking("wrapped"), target="triton:sm_90")
    assert "stepped" not in {x.schedule for x in tritongrad.explain(planned, *calls()[0]).schedules}


def test_a_later_call_picks_among_its_own_objects():
    def fn(xs, a, b):
        return (a if xs[0, 0] > 0 else b).down(xs)

    pick = compiled(fn)
    for xs, w in calls():
        a, b = Gain(w + xs[1].abs()), Gain(w * 3)
        torch.testing.assert_close(pick(xs, a, b), fn(xs, a, b))


def returned(xs, w):
    return torch.tanh if xs[0, 0] > 0 else torch.sin


def test_a_choice_is_returned_stored_and_printed(capsys):
    def fn(xs, w, a, b):
        a.status = "up" if xs[0, 0] > 0 else "down"
        print(f"{a.status} by {xs[0, 0].item():.1f}")
        return returned(xs, w), a if xs[0, 0] > 1 else b, a.down if xs[0, 0] > 0 else Gain(-w).down

    pick = compiled(fn)
    for xs, w in calls():
        a, b = Gain(w), Gain(2 * w)
        got, seen = pick(xs, w, a, b), (a.status, capsys.readouterr().out)
        expected = fn(xs, w, a, b)
        assert got[:2] == expected[:2] and seen == (a.status, capsys.readouterr().out)
        torch.testing.assert_close(got[2](xs), expected[2](xs))


class Again(torch.autograd.Function):
    gain = 1.0

    @staticmethod
    def forward(ctx, x, holder):
        ctx.holder = holder
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.holder.gain(gradient) * Again.gain, None


def test_a_custom_backward_calls_what_was_picked(monkeypatch):
    def fn(xs, w):
        return Again.apply(w, Gain(returned(xs, w)))

    pick = compiled(fn)
    for gain, (xs, w) in enumerate(calls(), 2):
        results = pick(xs, w), fn(xs, w)
        monkeypatch.setattr(Again, "gain", float(gain))  # so backward is traced again
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), w) for y in results))


def as_a_key(xs, w):
    return {returned(xs, w): w}[torch.sin]


def matched(xs, w):
    match returned(xs, w):
        case torch.sin:
            return w
    return -w


@pytest.mark.parametrize("fn", [as_a_key, matched])
def test_where_python_needs_the_object_it_is_refused(fn):
    with pytest.raises(tritongrad.CaptureError, match="decides whether this is `tanh` or `sin`"):
        compiled(fn)(*calls()[0])


def test_an_attribute_of_a_choice_is_incremented():
    def counted(xs, w):
        first, second = Gain(w), Gain(2 * w)
        for x in xs:
            picked = first if x.sum() > 0 else second
            picked.calls += 1
        return xs * first.calls, second.calls

    agree(compiled, counted, *calls())


class Status(enum.IntEnum):
    RUNNING = 0
    DONE = 3


def test_a_member_that_is_an_integer_keeps_its_identity():
    def fn(xs, w):
        status, h = Status.RUNNING, w
        for x in xs:
            h = torch.tanh(h + x * status) if status is Status.DONE else h * (status + 0.5)
            status = Status.DONE if x.sum() > 0 else Status.RUNNING
        return h, status.name, status is Status.DONE

    with watching() as seen:
        agree(compiled, fn, *calls())
    assert all(seen.loops) and not seen.unrolled


def test_a_picked_string_has_its_methods():
    def fn(xs, w):
        name = "relu" if xs[0, 0] > 0 else "tanh"
        return xs * w if name.startswith("r") else xs, name.upper()

    agree(compiled, fn, *calls())


def finds_an_object(xs, w):
    for x in xs:
        if x.min() > 1.9:
            return Gain(x * w)
    return None


def gives_up(xs, w):
    for i, x in enumerate(xs):
        if x.max() < -1.9:
            return None
        if x.min() > 1.9:
            return x * w, i
    return w.sin(), -1


@pytest.mark.parametrize("fn", [finds_an_object, gives_up])
def test_the_result_may_be_none(fn):
    found = compiled(fn)
    with watching() as seen:
        for args in calls():
            expected, actual = (getattr(y, "gain", y) for y in (fn(*args), found(*args)))
            torch.testing.assert_close(actual, expected)
    assert len(seen.made) == 1 and all(seen.loops) and not seen.unrolled


def test_the_result_of_a_callee_may_not_be_none():
    with pytest.raises(tritongrad.CaptureError, match="None"):
        compiled(lambda *args: finds_an_object(*args) is None)(*calls()[0])


def test_the_numbers_of_picked_objects_go_on_varying():
    pair, twins = [Gain(1.0), Gain(2.0)], [Gain(1.0), Gain(2.0)]

    def bound(first, second):
        return lambda xs, w: (first if xs[0, 0] > 0 else second).up(xs * w)

    eager, fn = bound(*twins), compiled(bound(*pair))
    for args in calls() * 2:
        for x in *pair, *twins:
            x.gain *= 0.9
        torch.testing.assert_close(fn(*args), eager(*args))
    assert [x.calls for x in pair] == [x.calls for x in twins] == [4, 2]
    assert len(tritongrad.compilations(fn)) == 2
