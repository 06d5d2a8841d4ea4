"""What raises in eager raises compiled, with the same class, and reaches the user's `except`."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor

import tritongrad
from support.oracle import agree, assert_same
from support.raising import WITHOUT_A_GPU, raises
from support.targets import Target, rand
from tritongrad import CaptureError, FallbackWarning

REFERENCE = Target("reference")
NAN, INF = math.nan, math.inf


def error_of(fn, *args):
    with pytest.raises(Exception) as caught:
        fn(*args)
    return caught.type


def loops(fn, *args):
    text = REFERENCE.explain(fn, *args).stages["capture"]
    return text.count("scan %") + text.count("while %")


def kept(xs):
    found = []
    for x in xs:
        if x.sum() > 0:
            found.append(x)
    return found


def mean_of_positives(xs):
    total = count = 0
    for x in xs:
        if x.sum() > 0:
            total, count = total + x, count + 1
    total /= count
    return total


def each_trip(number):
    def fn(xs):
        h = torch.zeros(2)
        for x in xs:
            h = torch.tanh(h + x) * number(x[0].item())
        return h

    return fn


def rows(last):
    return tensor([[1.0, 2.0]] * 9 + [[last, 2.0]])


def checked(x):
    torch._check(x.item() > 0, lambda: "not positive")
    return x.log()


def set_in_a_branch(x):
    if x.sum() > 0:
        y = x + 1
    return y


def rejected_in_a_branch(x):
    return x.half().masked_fill(x > 0, -1e9).float() if x.sum() < 0 else x


X, EMPTY = torch.ones(2, 3), torch.ones(0, 3)
LABELS, ZERO = tensor([0, 2]), tensor([2, 0])
TABLE = torch.arange(12.0).view(3, 4)
# A function, an argument that it takes, and one of the same shape that it rejects.
BY_DATA = {
    "one_hot": (lambda i: F.one_hot(i, 3), LABELS, LABELS + 1),
    "one_hot of a negative": (lambda i: F.one_hot(i, 3), LABELS, LABELS - 1),
    "floor division": (lambda b: 8 // b, ZERO + 1, ZERO),
    "remainder": (lambda b: LABELS % b, ZERO + 1, ZERO),
    "fmod": (lambda b: torch.fmod(LABELS, b), ZERO + 1, ZERO),
    "division in place": (lambda b: LABELS.clone().div_(b, rounding_mode="trunc"), ZERO + 1, ZERO),
    "bernoulli": (torch.bernoulli, tensor([0.0, 1.0]), tensor([0.5, 1.5])),
    "bce": (lambda p: F.binary_cross_entropy(p, torch.ones(1)), tensor([0.5]), tensor([NAN])),
    "gather": (lambda i: TABLE.gather(0, i[None]), LABELS, LABELS + 1),
    "scatter": (lambda i: TABLE.scatter(0, i[None], 1.0), LABELS, LABELS + 1),
    "index_select": (lambda i: TABLE.index_select(1, i), LABELS, LABELS + 2),
    "an unused index": (lambda i: (TABLE[i], i + 1)[1], LABELS, LABELS + 1),
    "a partly used index": (lambda i: (TABLE[i] * 2)[0], LABELS, LABELS + 1),
    "stack": (lambda xs: torch.stack(kept(xs)).mean(0), rows(1), -rows(1)),
    "cat": (lambda xs: torch.cat(kept(xs)).sum(), rows(1), -rows(1)),
    "max": (lambda xs: tensor([x[0] for x in kept(xs)]).max(), rows(1), -rows(1)),
    "the mean of a list": (lambda xs: sum(ys := kept(xs)) / len(ys), rows(1), -rows(1)),
    "the mean of a total": (mean_of_positives, rows(1), -rows(1)),
    "one over a length": (lambda xs: xs * (1 / len(kept(xs))), rows(1), -rows(1)),
    "int of NaN": (each_trip(int), rows(1), rows(NAN)),
    "round of infinity": (each_trip(round), rows(1), rows(INF)),
    "log": (each_trip(lambda v: math.log(v)), rows(2), rows(-1)),
    "sqrt": (each_trip(lambda v: math.sqrt(v)), rows(0), rows(-1)),
    "exp": (each_trip(lambda v: math.exp(v)), rows(-1e4), rows(1e4)),
    "reciprocal": (each_trip(lambda v: 1 / v), rows(2), rows(0)),
    "negative power": (each_trip(lambda v: v**-2), rows(2), rows(0)),
    "modulo": (each_trip(lambda v: 7 % int(v)), rows(2), rows(0)),
    "shift": (each_trip(lambda v: 8 >> int(v)), rows(2), rows(-1)),
    "a number in a half": (lambda v: X.half().fill_(v.item()), tensor(-INF), tensor(-1e9)),
    "a number in a byte": (lambda v: X.char().clamp(min=v.item()), tensor(127), tensor(128)),
    "NaN in an integer": (lambda v: torch.tensor(v.item(), dtype=int), tensor(1.0), tensor(NAN)),
    "an integer's power": (lambda v: LABELS ** v.item(), tensor(2), tensor(-2)),
    "torch._check": (checked, tensor(2.0), tensor(-2.0)),
    "torch._assert": (lambda x: torch._assert(x > 0, "no") or x * 2, tensor(2.0), tensor(-2.0)),
    "an unset variable": (set_in_a_branch, tensor([1.0]), tensor([-1.0])),
    "a branch that always raises": (rejected_in_a_branch, tensor([1.0]), tensor([-1.0])),
}


@WITHOUT_A_GPU
@pytest.mark.parametrize("name", BY_DATA)
def test_the_data_decides_whether_it_raises(target, name):
    fn, good, bad = BY_DATA[name]
    compiled = target.compile(fn)
    assert_same(compiled(good), fn(good), name)
    with raises(error_of(fn, bad), match=f"at {__file__}"):
        compiled(bad)
    assert_same(compiled(good), fn(good), "after the error")


def test_an_error_also_has_the_class_that_the_manual_names():
    for name in ("gather", "an unset variable"):
        fn, _, bad = BY_DATA[name]
        with pytest.raises(IndexError):
            REFERENCE.compile(fn)(bad)


BY_ARGUMENTS = {
    "max of nothing": (lambda x: x.max(), EMPTY),
    "argmax of nothing": (lambda x: x.argmax(), EMPTY),
    "amax over an empty axis": (lambda x: x.amax(0), EMPTY),
    "stack of no rows": (lambda x: torch.stack([row * 2 for row in x]), EMPTY),
    "cat of no rows": (lambda x: torch.cat(list(x)), EMPTY),
    "a GRU of length 0": (nn.GRU(3, 2), EMPTY[:, None]),
    "an LSTM of length 0": (nn.LSTM(3, 2, batch_first=True), EMPTY[None]),
    "masked_fill": (lambda x: x.masked_fill(x > 0, -1e9), X.half()),
    "fill_": (lambda x: x.clone().fill_(300), X.byte()),
    "full": (lambda x: x + x.new_full((2, 3), 1e9), X.half()),
    "clamp": (lambda x: x.clamp(min=-1e9), X.half()),
    "bernoulli": (lambda x: x.clone().bernoulli_(1.5), X),
    "normal": (lambda x: x.clone().normal_(0, -1), X),
    "uniform": (lambda x: x.clone().uniform_(1, 0), X),
    "randint": (lambda x: x + torch.randint(3, 3, (3,)), X),
    "exponential": (lambda x: x.clone().exponential_(-1), X),
    "integers by zero": (lambda x: x // 0, X.long()),
    "a negative power": (lambda x: x**-1, X.long()),
    "two dtypes": (lambda x: x @ x.T.double(), X),
    "bits of floats": (lambda x: ~x, X),
    "the deviation of integers": (lambda x: x.std(), X.long()),
    "no classes": (lambda x: F.one_hot(x, 0), X.long()),
    "a difference of bools": (lambda x: x - x, X.bool()),
    "a view across strides": (lambda x: x.T.view(-1), X),
    "a shifted copy": (lambda x: x[1:].copy_(x[:-1]), torch.ones(4)),
    "its own transpose": (lambda x: x.add_(x.T), torch.ones(2, 2)),
    "a tensor of rows": (lambda x: torch.tensor([row * 2 for row in x]), X),
    "a check of a tensor": (lambda x: torch._check(x.sum() > 0), X),
    "an axis that is not there": (lambda x: x.softmax(2), X),
}


@pytest.mark.parametrize("name", BY_ARGUMENTS)
def test_arguments_that_eager_rejects(name):
    fn, x = BY_ARGUMENTS[name]
    with pytest.raises(error_of(fn, x)) as caught:
        REFERENCE.compile(fn)(x)
    assert not isinstance(caught.value, CaptureError)


def test_what_only_resembles_an_error():
    def fn(x):
        y = x.clone()
        y[0] += y[1]
        y[:, 0] = y[:, 1]
        for t in range(1, len(y)):
            y[t, :2] = y[t - 1, 1:]
        return y.mul_(y.detach().sign()), torch.tensor([row[:1] for row in x.detach()])

    REFERENCE.agree(fn, (rand(4, 3),), (rand(5, 3),))


def test_a_size_that_outgrows_a_dtype():
    compiled = REFERENCE.compile(lambda x: x.new_full((2,), len(x), dtype=torch.int8))
    assert [compiled(rand(n))[0] for n in (5, 127)] == [5, 127]
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(rand(128))


@pytest.mark.parametrize(
    "fn",
    [lambda x: x[3:].max(), lambda x: x * (1 / (len(x) - 3)), lambda x: x * (9 // (len(x) - 3))],
)
def test_a_size_that_only_a_later_call_has(fn):
    compiled = REFERENCE.compile(fn)
    agree(lambda _: compiled, fn, (rand(8),), (rand(9),))
    with pytest.raises(error_of(fn, rand(3))):
        compiled(rand(3))


def test_checks_keep_a_loop_one_kernel_with_no_waits():
    def fn(xs, labels, w):
        h = torch.zeros(4, 16)
        for t, (x, label) in enumerate(zip(xs, labels, strict=True)):
            h = torch.tanh(h @ w + x * F.one_hot(label, 16)) / math.log(t + 2)
        return h

    args = torch.randn(20, 4, 16), torch.zeros(20, 4).long(), torch.randn(16, 16).requires_grad_()
    report = Target("triton:sm_90").explain(fn, *args)
    assert report.stages["capture"].count("check %") == 1  # the others cannot fail
    assert not report.host_reads
    assert [loop.schedule for loop in report.schedules] == ["resident"] * 2
    assert not any(
        "Class values" in text for name, text in report.stages.items() if "backward" in name
    )


def inverse_or_zero(xs):
    h = xs[0]
    for t in range(len(xs)):
        try:
            weight = 1 / (t - 3)
        except ArithmeticError:
            weight = 0.0
        h = weight * h + xs[t]
    return h


def lookahead(xs):
    h = xs[0]
    for t in range(len(xs)):
        with contextlib.suppress(IndexError):
            h = h + torch.tanh(xs[t + 2])
    return h


def first_trip_has_no_previous(xs):
    total = 0
    for x in xs:
        try:
            total = total + x * previous
        except NameError:
            total = total + x
        previous = x  # noqa: F841
    return total


def over_a_size(xs):
    try:
        return xs * (1 / (len(xs) - 10))
    except ZeroDivisionError:
        return xs


def masked(xs):
    h = xs[0]
    for x in xs:
        try:
            h = h + x.half().masked_fill(x > 0, -1e9)
        except RuntimeError:
            h = h - x
    return h


def flattened(xs):
    try:
        return xs.T.view(-1)
    except RuntimeError:
        return xs.T.reshape(-1)


@pytest.mark.parametrize(
    "fn", [inverse_or_zero, lookahead, first_trip_has_no_previous, over_a_size, masked, flattened]
)
def test_a_handler_that_is_sure_to_run_is_compiled(fn):
    REFERENCE.agree(fn, *((rand(n, 2),) for n in (12, 10, 11, 10)))


def with_jitter(a):
    try:
        return torch.linalg.cholesky(a)
    except torch.linalg.LinAlgError:
        return torch.linalg.cholesky(a + 2 * torch.eye(2))


def skipping(xs):
    h = xs[0]
    for x in xs:
        try:
            h = torch.tanh(h + math.log(x[0].item()))
        except ValueError:
            continue
    return h


def look_up(i):
    return TABLE[i]


def with_default(i):
    try:
        return look_up(i)
    except Exception:
        return TABLE[:2]


@contextlib.contextmanager
def ignoring_errors():
    try:  # noqa: SIM105
        yield
    except RuntimeError:
        pass


def under_a_manager(b):
    with ignoring_errors():
        return LABELS // b
    return b


class Translating:
    def __enter__(self):
        pass

    def __exit__(self, error, *_):
        if error:
            raise KeyError("no such row")


def translated(i):
    with contextlib.suppress(KeyError), Translating():
        return TABLE[i]
    return TABLE[:2]


class RowsFrom:
    def __init__(self, start):
        self.start = start

    def __getitem__(self, i):
        return TABLE[self.start + [0, 1][i]]


HANDLED = {
    "a manager that raises another": (translated, LABELS, LABELS + 1),
    "iteration by index": (lambda i: sum(RowsFrom(i)), tensor(0), tensor(2)),
    "cholesky": (with_jitter, torch.eye(2), -torch.eye(2)),
    "in a loop": (skipping, rows(2), rows(-1)),
    "around a callee": (with_default, LABELS, LABELS + 1),
    "a context manager": (under_a_manager, ZERO + 1, ZERO),
}


@pytest.mark.parametrize("name", HANDLED)
@pytest.mark.parametrize("target", ["reference", "cpu"], indirect=True)
def test_a_call_that_needs_its_handler_runs_eagerly(target, name):
    fn, good, bad = HANDLED[name]
    compiled, whole = tritongrad.compile(fn, target=target.name), target.compile(fn)
    assert_same(whole(good), fn(good), name)
    with pytest.warns(FallbackWarning, match=f"{__file__}:[0-9]+: this handler"):
        assert_same(compiled(bad), fn(bad), name)
    with pytest.raises(CaptureError, match="this handler may catch"):
        whole(bad)


def test_a_call_that_is_made_again_has_its_effects_once():
    def fn(count, i):
        count += 1
        return with_default(i)

    count = torch.zeros(())
    with pytest.warns(FallbackWarning):
        tritongrad.compile(fn, target="reference")(count, LABELS + 1)
    assert count == 1


def test_a_handler_that_is_not_needed_keeps_the_loop():
    assert loops(skipping, rows(2)) == 1

    def fn(xs):
        try:
            return sum([x / (t + 1) for t, x in enumerate(xs)])
        except Exception:
            return xs[0]

    assert loops(fn, rand(12, 2)) == 1


def test_a_handler_that_raises_again_is_no_handler():
    def fn(i):
        try:
            return TABLE[i]
        except IndexError:
            raise

    with pytest.raises(IndexError):
        REFERENCE.compile(fn)(LABELS + 1)


def test_batch_norm_with_a_cumulative_average(target):
    model = nn.Sequential(nn.BatchNorm1d(3, momentum=None), nn.Tanh()).double()
    target.agree(model, *[(rand(4, 3),) for _ in range(3)])
    target.agree(model.eval(), (rand(4, 3),))
