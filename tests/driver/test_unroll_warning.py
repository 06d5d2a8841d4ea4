"""A long loop that is unrolled gives a warning, and the report says how long it is."""

import functools
import importlib
import warnings

import pytest
import torch

import tritongrad
from support.inner_gradients import REFERENCE, named
from tritongrad import UnrollWarning

pytestmark = pytest.mark.filterwarnings("error::tritongrad.UnrollWarning")


def by_a_table(xs):
    h, signs = xs[0], dict.fromkeys(range(99), -1)
    for t in range(len(xs)):
        h = h.sin()
        h = h * signs[t]
    return h


def by_a_generator(xs):
    def rows():
        yield from xs

    h = 0
    for x in rows():
        h = h + x
    return h


def by_a_while(xs):
    h, t = xs[0], 0
    while t < len(xs):
        h, t = h * len(hex(t)), t + 1
    return h


def by_a_dict(xs):
    return {t: x * 2 for t, x in enumerate(xs)}


def by_reduce(xs):
    return functools.reduce(torch.add, xs)


def test_the_warning_has_the_use_the_loop_and_a_remedy():
    compiled, line = REFERENCE.compile(by_a_table), by_a_table.__code__.co_firstlineno
    with pytest.warns(UnrollWarning) as caught:
        compiled(torch.ones(16, 2))
        compiled(torch.ones(17, 2))
    (warning,) = caught
    where, code, remedy = str(warning.message).splitlines()
    assert where.startswith(
        f"{__file__}:{line + 4}: the loop at test_unroll_warning.py:{line + 2} "
    )
    assert "16 iterations" in where and code.strip() == "h = h * signs[t]" and "tensor" in remedy
    assert not issubclass(UnrollWarning, tritongrad.FallbackWarning)


@pytest.mark.parametrize(**named(by_a_table, by_a_generator, by_a_while, by_a_dict, by_reduce))
def test_it_starts_at_16_iterations_and_can_be_an_error(fn):
    ((_, reason),) = REFERENCE.explain(fn, torch.ones(15, 2)).unrolled
    assert reason.endswith("(15 iterations)")
    REFERENCE.compile(fn)(torch.ones(15, 2))
    with pytest.raises(UnrollWarning, match="16 iterations"):
        tritongrad.compile(fn, target="reference")(torch.ones(16, 2))


class Deep(torch.nn.Module):
    def __init__(self, walk):
        super().__init__()
        self.walk, self.layers = walk, torch.nn.ModuleList(torch.nn.Tanh() for _ in range(16))
        self.weights = torch.nn.ParameterList(torch.ones(2) for _ in range(16))

    def forward(self, x):
        return self.walk(self, x)


def over_modules(net, x):
    for _, layer in enumerate(net.layers):
        x = layer(x)
    return x


def modules_by_index(net, x):
    for i in range(len(net.layers)):
        x = net.layers[i](x)
    return x


def parameters_by_name(net, x):
    for i in range(16):
        x = x * getattr(net.weights, str(i))
    return x


def over_a_dict_of_weights(net, x):
    scaled = {name: w * 2 for name, w in net.named_parameters()}
    return {name: w * x for name, w in scaled.items()}


@pytest.mark.parametrize(
    **named(over_modules, modules_by_index, parameters_by_name, over_a_dict_of_weights)
)
def test_a_loop_over_layers_gives_none(fn):
    REFERENCE.compile(Deep(fn))(torch.ones(2))
    report = REFERENCE.explain(Deep(fn), torch.ones(2))
    assert {why[: len("it runs over Python")] for _, why in report.unrolled} == {
        "it runs over Python"
    }
    assert "over layers" in str(report) and "remedy" not in str(report)


def test_the_summary_has_the_trip_count_the_use_and_a_remedy():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UnrollWarning)  # `explain` itself gives none
        text = " ".join(str(REFERENCE.explain(by_a_table, torch.ones(20, 2))).split())
    assert "[20 iterations] unrolled over time, as Python needs a number" in text
    assert "h = h * signs[t] remedy " in text


def test_a_package_is_named_with_its_init_file(tmp_path, monkeypatch):
    (package := tmp_path / "some_package").mkdir()
    (package / "__init__.py").write_text("def f(x):\n for _ in range(2): x = x.sin()\n return x\n")
    monkeypatch.syspath_prepend(tmp_path)
    report = REFERENCE.explain(importlib.import_module("some_package").f, torch.ones(2))
    assert "some_package/__init__.py:2" in str(report)


def test_a_generator_over_a_few_tensors_is_not_blamed_on_being_one():
    def unpacks(x):
        a, b, c = (y.sin() for y in (x, 2 * x, 3 * x))
        return a + b + c

    report = tritongrad.explain(tritongrad.compile(unpacks, target="reference"), torch.ones(2))
    assert [why for _, why in report.unrolled] == ["it runs over Python's `tuple` (3 iterations)"]
