"""A Python number that changes between calls is an input of the graph, wherever it is read from."""

import collections
import copy
import dataclasses
import functools
import json
import math
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritongrad
from support import oracle
from support.fake_cuda import fake_cuda, needs_cuda_build
from support.targets import Target, rand

REFERENCE = Target("reference")
RATES = 0.3, 0.4, 0.75, 0.125, 0.9
RATE = 0.0
Rates = collections.namedtuple("Rates", "first second")


def compilations(fn, *calls, target=REFERENCE, order=1):
    """Assert that the calls agree with eager, and return how many compilations they took."""
    compiled = target.compile(fn)
    oracle.agree(lambda _: compiled, fn, *calls, order=order)
    return compiled._compiles


def decay(xs, rate):
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = torch.tanh(rate * h + x)
    return h


@pytest.mark.slow_kernels
def test_a_schedule_compiles_twice(target):
    xs = rand(12, 3)
    assert compilations(decay, *((xs, r) for r in RATES), target=target, order=2) == 2


@pytest.mark.slow
def test_a_thousand_steps_leave_the_loop_one_kernel():
    def cosine(xs, step):
        return decay(xs, min(1, step / 100) * 0.5 * (1 + math.cos(math.pi * step / 1000)))

    compiled, xs = REFERENCE.compile(cosine), torch.randn(2, 3)
    for step in range(1000):
        torch.testing.assert_close(compiled(xs, step), cosine(xs, step))
    assert compiled._compiles == 2
    compiled, xs = Target("triton:sm_90").compile(cosine), rand(40, 3)
    compiled.shapes.numbers.expect("step")
    report = tritongrad.explain(compiled, xs, 5)
    assert [x.schedule for x in report.schedules] == ["resident"] * 2


@dataclasses.dataclass
class Config:
    rate: float


class Slotted:
    __slots__ = ("rate",)

    def __init__(self, rate):
        self.rate = rate


def scaled(x, rate=None, **more):
    return x * (rate or more["gain"])


def with_default(rate):
    return lambda x, rate=rate, *, other=2 * rate: x * rate + other


def closure(rate):
    return lambda x: x * rate


SOURCES = {
    "attribute": (Config, lambda x, c: x * c.rate),
    "slot": (Slotted, lambda x, c: x * c.rate),
    "getattr": (lambda r: types.SimpleNamespace(a=r), lambda x, c: x * getattr(c, "a", 1)),
    "dict": (lambda r: {"a": r}, lambda x, c: x * c["a"] + c.get("a", 2)),
    "items": (lambda r: {"a": r, "b": 1}, lambda x, c: sum(x * w for _, w in c.items())),
    "groups": (lambda r: [{"lr": r}], lambda x, c: sum(x * g["lr"] for g in c)),
    "list": (lambda r: [1, r], lambda x, c: x * c[-1]),
    "tuple": (lambda r: (r, 2), lambda x, c: x.pow(c[1]) * c[0]),
    "tuple with a tensor": (lambda r: (torch.ones(3), (r,)), lambda x, c: x * c[0] * c[1][0]),
    "namedtuple": (lambda r: Rates(1, r), lambda x, c: x * c.second),
    "array": (lambda r: np.array([r, 1]), lambda x, c: x * c[0]),
    "keywords": (lambda r: {"gain": r}, lambda x, c: scaled(x, **c)),
    "partial": (lambda r: functools.partial(scaled, rate=r), lambda x, c: c(x)),
    "partial by position": (lambda r: functools.partial(torch.mul, other=r), lambda x, c: c(x)),
    "default": (with_default, lambda x, c: c(x)),
    "closure": (closure, lambda x, c: c(x)),
    "float64": (np.float64, lambda x, c: c * x * np.sqrt(c)),
    "float32": (np.float32, lambda x, c: x * (c / 3) * isinstance(c, np.float32)),
    "int": (lambda r: int(r * 100), lambda x, c: x * 0.9**c + c),
}


@pytest.mark.parametrize("name", SOURCES)
def test_where_it_is_read_from(name):
    make, fn = SOURCES[name]
    assert compilations(fn, *((rand(3), make(r)) for r in RATES)) == 2


def test_a_global_a_class_attribute_and_a_module(monkeypatch):
    class Tempered(nn.Linear):
        scale = 1.0

        def forward(self, x):
            return (super().forward(x) / self.temperature).softmax(-1) * RATE * self.scale

    model, x = Tempered(3, 3), torch.randn(2, 3)
    compiled = REFERENCE.compile(lambda x: model(x))
    for rate in RATES:
        model.temperature, Tempered.scale = rate, 1 + rate
        monkeypatch.setitem(globals(), "RATE", 2 * rate)
        torch.testing.assert_close(compiled(x), model(x))
    assert compiled._compiles == 2


USES = {
    "math": lambda x, r: x * math.erf(r) * math.exp(-r) * round(r, 2) * math.log(r, 3),
    "numpy": lambda x, r: x * np.clip(r, 0.2, 0.8) * np.interp(r, [0, 1], [2, 5]),
    "extremes": lambda x, r: x * max(0, r - 0.5) * min([r, 0.5]),
    "comparisons": lambda x, r: x * (x > r) * (r > 0.5) + torch.where(x < r, r, x),
    "check": lambda x, r: x * r if 0 < r < 1 else x[0],
    "clamp": lambda x, r: x.clamp(-r, r) + x.clamp(0, r) + torch.clip(x, min=r, max=1),
    "pow": lambda x, r: x.abs() ** r + r**x + x.abs().pow(r),
    "reflected": lambda x, r: r / x + (r - x) + x % r,
    "alpha": lambda x, r: torch.add(x, x.sin(), alpha=r).sub_(x, alpha=-r),
    "value": lambda x, r: x.addcmul(x, x, value=r).addcdiv_(x, x.exp(), value=r),
    "lerp": lambda x, r: x.lerp(x.sin(), r),
    "fill": lambda x, r: x * torch.full((3,), r) + x.clone().fill_(r) + x.masked_fill(x > 0, r),
    "tensor": lambda x, r: x * torch.tensor([r, 1, 2 * r]) * x.new_tensor(r),
    "assignment": lambda x, r: (y := x.clone(), y.__setitem__(0, r))[0],
    "slopes": lambda x, r: F.leaky_relu(x, r) + F.elu(x, r) + F.softplus(x, r, 1),
    "bounds": lambda x, r: F.hardtanh(x, -r, r) + F.softshrink(x, r) + F.threshold(x, r, -r),
    "addmm": lambda x, r: torch.addmm(x, x[:, None], x[None], beta=r, alpha=1 - r),
    "linspace": lambda x, r: x * torch.linspace(0, r, 3) * torch.logspace(r, 1, 3),
    "attention": lambda x, r: F.scaled_dot_product_attention(*[x.outer(x)] * 3, scale=r),
    "half": lambda x, r: (x.half() * r).add(x.half(), alpha=r),
    "returned": lambda x, r: (x, r, 2 * r, r > 0.5, {"r": r}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", USES)
def test_what_it_goes_through(name):
    x = rand(3, dtype=torch.float32)
    assert compilations(USES[name], *((x, r) for r in RATES), order=1 + (name != "half")) == 2


def by_statements(step):
    if step < 10:
        rate = step / 10
    elif step >= 30 and step % 2:
        rate = 0
    else:
        progress = (step - 10) / 40
        rate = math.cos(progress)
    return rate


def by_returns(step):
    if step < 10:
        return step / 10
    if 10 <= step < 20:
        return 1
    return 0.9 ** (step - 20) if step < 30 else 0.1


def by_milestones(step):
    rate = 1.0
    for milestone in 10, 20, 30:
        if step >= milestone:
            rate *= 0.5
    return rate


def by_a_search(step):
    for milestone, rate in (10, 1.0), (20, 0.5):
        if step < milestone:
            return rate
    return 0.1


def by_a_root(step):
    return math.sqrt(20 - step) if step < 20 else 1 / (step - 19)


@pytest.mark.parametrize(
    ("schedule", "most"),
    [(by_statements, 2), (by_returns, 2), (by_milestones, 2), (by_a_search, 4), (by_a_root, 4)],
)
@pytest.mark.slow
def test_a_schedule_with_branches(schedule, most):
    xs = rand(3, 2)
    calls = [(xs, step) for step in (1, 2, 9, 10, 15, 20, 25, 30, 31, 40)]
    assert compilations(lambda xs, step: decay(xs, schedule(step)), *calls) <= most


def test_a_branch_with_tensors_is_guarded_on_its_outcome():
    def staged(xs, rate):
        h = xs[0]
        while rate > 0.5:
            rate, h = rate / 2, h.sin()
        for x in xs:
            if rate < 0.2:
                break
            h = h * rate + x
        return h[:1] if rate < 0.35 else h

    assert compilations(staged, *((rand(3, 2), r) for r in (0.3, 0.31, 0.32, 0.4, 0.1, 0.45))) == 4


def test_a_step_counter_as_an_index():
    table, betas, array = rand(9, 3), [0.1 * i for i in range(9)], np.linspace(0, 1, 9)

    def lookup(table, step):
        return table[step] * betas[step] * array[step - 1] + torch.arange(step, step + 3)

    assert compilations(lookup, *((table, step) for step in (1, 2, 5, -3))) == 2
    compiled = REFERENCE.compile(lambda x, i: x[i] * 2)
    compiled(table, 0), compiled(table, 1)
    with pytest.raises(IndexError, match="out of bounds for dimension 0"):
        compiled(table, 9)


def test_a_returned_row_is_still_a_view():
    compiled, x = REFERENCE.compile(lambda x, i: x[i]), torch.zeros(3, 2)
    for i in range(3):
        compiled(x, i).add_(1)
    assert x.eq(1).all()


NEEDED = {
    "size": lambda x, n: x.repeat(n, 1) + torch.zeros(n, 1),
    "axis": lambda x, n: x[:, None, None, None, None].max(n).values,
    "slice": lambda x, n: x[:n],
    "range": lambda x, n: torch.stack([x * i for i in range(n)]),
    "text": lambda x, n: (x, f"{n:03d} {n / 7} {n!r}", json.dumps([n])),
    "key": lambda x, n: x * {1: 2, 2: 5, 3: 7, 4: 1}[n],
    "list": lambda x, n: torch.cat([x] * n) * [torch.sin, torch.cos][n % 2](x[0]),
    "array": lambda x, n: x.sum() * torch.from_numpy(np.ones(2) * n + np.arange(n).sum()),
    "method": lambda x, n: x * n.bit_length() * len((n / 3).hex()),
    "copy": lambda x, n: x * copy.deepcopy(n),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NEEDED)
def test_a_value_that_is_needed_is_guarded(name):
    x = rand(3)
    assert compilations(NEEDED[name], *((x, n) for n in (1, 2, 3, 4, 3, 2))) <= 4


def test_only_what_is_needed_is_guarded():
    def staged(x, step):
        return x.repeat(1 + step // 100) * step

    assert compilations(staged, *((rand(2), step) for step in (1, 2, 50, 99, 100, 150))) == 3


def test_code_that_is_not_rewritten_sees_the_real_number():
    config = Config(0.0)
    fn = lambda x: x * config.rate * eval("lambda c: c.rate")(config)  # noqa: E731
    compiled = REFERENCE.compile(fn)
    for config.rate in RATES:
        torch.testing.assert_close(compiled(torch.ones(2)), fn(torch.ones(2)))


def test_errors_are_pythons_own():
    def inverse(x, rate):
        try:
            return x * (1 / rate) * math.sqrt(rate)
        except ZeroDivisionError:
            return x

    x, compiled = rand(2), REFERENCE.compile(inverse)
    oracle.agree(lambda _: compiled, inverse, *((x, r) for r in (1.0, 2.0, 0.0, 3.0, math.inf)))
    with pytest.raises(ValueError, match=r"math domain|nonnegative"):
        compiled(x, -1.0)
    assert compilations(lambda x, n: x * n, *((x, n) for n in (1, 2, 2**63, 3))) == 3


def test_a_number_that_the_call_assigns():
    def advance(xs, state):
        state["step"] += 1
        for x in xs:
            state["time"] += state["dt"]
            xs = xs + x * state["time"] / state["step"]
        return xs, state["step"], round(state["time"] * 1000)

    calls = [(rand(3, 2), {"step": i, "time": 0.5, "dt": r}) for i, r in enumerate(RATES)]
    assert compilations(advance, *calls) == 2
    calls = [(rand(3, 2), {"step": 1, "time": r, "dt": 0.5}) for r in RATES]
    assert compilations(advance, *calls) == 2


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.evaluations, self.length, self.stats = 0, 0, 3, {"loss": 0.0}

    def field(self, h):
        self.evaluations += 1
        return h.sin() / self.evaluations

    def forward(self, xs):
        self.steps += 1
        h, self.length = xs[0], len(xs)
        for x in xs:
            h = h + self.field(h * x) * min(1, self.steps / 3)
        self.stats["loss"] = 0.9 * self.stats["loss"] + h.sum().item()
        return h, self.steps, self.evaluations, round(self.stats["loss"] * 1e6), self.length


@pytest.mark.slow_kernels
def test_counters_in_a_module(target):
    compiled = []
    calls = [(rand(length, 2),) for length in (10, 10, 10, 12, 12, 13)]
    oracle.agree(lambda x: compiled.append(target.compile(x)) or compiled[0], Counting(), *calls)
    assert compiled[0]._tritongrad_call._compiles <= 3
    assert not tritongrad.explain(compiled[0], rand(13, 2)).unrolled
    assert compiled[0].steps == len(calls)


def test_a_counter_whose_value_is_needed_is_refused():
    state = types.SimpleNamespace(size=1)

    def grow(x):
        state.size += 1
        return x.repeat(state.size)

    with pytest.raises(tritongrad.CaptureError, match=r"changes `state\.size`"):
        REFERENCE.compile(grow)(rand(2))
    assert state.size == 1


def test_a_counter_that_is_reset_to_the_value_it_had():
    state = types.SimpleNamespace(count=5, last=0)

    def restart(x):
        state.last, state.count = state.count, 5
        return x

    compiled = REFERENCE.compile(restart)
    for count in 5, 7, 5, 8, 9:
        state.count = count
        compiled(rand(2))
        assert (state.last, state.count) == (count, 5)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rate):
        ctx.rate = rate
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.rate * gradient, None


def test_a_custom_backward_keeps_its_calls_number():
    compiled, x = REFERENCE.compile(lambda x, rate: Reverse.apply(x, rate) * rate), rand(2)
    sum(compiled(x, rate).sum() for rate in RATES).backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, -sum(r * r for r in RATES)))
    assert compiled._compiles == 2


def test_dropout_and_a_temperature():
    layer, x = nn.Dropout(), torch.ones(4000)
    compiled = REFERENCE.compile(lambda x, tau: (layer(x), F.gumbel_softmax(x[:5], tau)))
    for layer.p in (0.5, 0.25, 0.75, 0.0, 1.0):
        y, soft = compiled(x, 1e4 + layer.p)
        assert abs((y == 0).float().mean() - layer.p) < 0.05
        assert torch.allclose(y[y != 0] * (1 - layer.p), torch.ones(()))
        torch.testing.assert_close(soft, torch.full((5,), 0.2), atol=1e-3, rtol=0)
    assert compiled._compiles == 2
    layer.p = 1.5
    with pytest.raises(ValueError, match="between 0 and 1"):
        compiled(x, 1.0)


def test_the_scale_of_noise():
    def noise(x, s):
        return (
            torch.normal(x, s),
            torch.normal(1.0, s, size=x.shape),
            x.clone().uniform_(1 - s, 1 + s),
        )

    compiled, x = REFERENCE.compile(noise), torch.ones(8000)
    for scale in RATES:
        found = torch.stack(compiled(x, scale))
        expected = torch.tensor([1, 1, 3**-0.5]) * scale, torch.ones(3)
        torch.testing.assert_close(torch.std_mean(found, 1), expected, rtol=0.05, atol=0)
    assert compiled._compiles == 2


def test_a_cache_is_guarded_by_its_key():
    def cached(x, n):
        if (n, "ramp") not in ramps:
            ramps[n, "ramp"] = torch.arange(3) * n
        return x * ramps.get((n, "ramp"))

    ramps = {}
    compiled, x = REFERENCE.compile(cached), torch.ones(3)
    for n in (1, 1, 2, 2, 3, 3, 2, 1):
        torch.testing.assert_close(compiled(x, n), torch.arange(3.0) * n)
    assert compiled._compiles == 6  # a miss and a hit for each


@needs_cuda_build
def test_on_a_gpu_the_host_does_not_wait():
    def annealed(xs, rate, table):
        h = xs[0]
        for t, x in enumerate(xs):
            h = F.leaky_relu(h.add(x, alpha=rate), rate).clamp(-1, rate) * table[t]
            h = F.dropout(h, rate) if random.random() < rate else h
        return h, 2 * rate

    compiled = Target("triton:sm_90").compile(annealed)
    compiled.shapes.numbers.expect("rate")
    report = tritongrad.explain(compiled, fake_cuda(20, 8), 0.5, np.ones(20))
    assert "%rate: f64" in str(report.stages["capture"]) and not report.waits
    assert [x.schedule for x in report.schedules if x.kind != "cond"] == ["resident"] * 2


def test_dynamic_false_keeps_numbers_constant():
    compiled = REFERENCE.compile(lambda x, r: x * r, dynamic=False)
    for rate in RATES:
        compiled(torch.ones(2), rate)
    assert compiled._compiles == len(RATES)


@pytest.mark.slow
def test_through_torch_compile(monkeypatch):
    def step(x, rate, count):
        return (x * rate).clamp(max=rate) / (1 + count) * math.sqrt(rate) + max(rate, 0.5)

    built, original = [], tritongrad.driver.call_to_programs.build_graph
    monkeypatch.setattr(
        "tritongrad.driver.call_to_programs.build_graph", lambda *a: built.append(1) or original(*a)
    )
    options = {"fullgraph": True, "target": "reference"}
    compiled, x = torch.compile(step, backend="tritongrad", options=options), torch.randn(4)
    for i in range(2, 40):
        torch.testing.assert_close(compiled(x, i / 40, i), step(x, i / 40, i))
    assert len(built) == 2


def factorial(n):
    return 1 if n <= 1 else n * factorial(n - 1)


def test_a_recursion_ends_though_its_other_arm_would_not():
    compilations(lambda x, n: x / factorial(n), *((rand(3), n) for n in (2, 3, 4)))


@pytest.mark.filterwarnings("error")
def test_numpy_does_not_warn_of_an_arm_that_is_not_taken():
    def entropy(x, p):
        return x * (-p * np.log(p) if p > 0 else 0.0)

    assert compilations(entropy, *((rand(3), p) for p in (0.1, 0.2, 0.0, 0.3, 0.0))) == 3
