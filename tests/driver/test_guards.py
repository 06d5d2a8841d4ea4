"""Python state in unusual places is guarded, and state that cannot matter is left alone."""

import collections
import contextvars
import enum
import functools
import importlib
import logging
import os
import random
import sys
import types
import weakref

import pytest
import torch
from torch import distributions

import tritongrad
from tritongrad.errors import CaptureError

compile = functools.partial(tritongrad.compile, target="reference", fullgraph=True)
X = torch.ones(2)
GAIN = 2.0
PACKAGE = """
import itertools, torch
SCALE, SHIFT, REGISTRY, IDS = 2.0, torch.ones(2), {}, itertools.count()

def helper(layer, x):
    REGISTRY[next(IDS)] = "called"
    return x * SCALE * layer.gain + SHIFT

class Layer(torch.nn.Module):
    gain = 1.0
    def forward(self, x):
        return helper(self, x)
"""


def assert_follows(fn, *changes):
    compiled = compile(fn)
    last = compiled(X)
    for change in changes:
        change()
        result = compiled(X)
        torch.testing.assert_close(result, fn(X))
        assert not torch.equal(result, last)
        last = result


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "vendor.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(folder)
    yield
    sys.modules.pop("vendor", None)


def test_a_distribution():
    normal = distributions.Normal(torch.zeros(2), torch.ones(2), validate_args=False)
    assert_follows(lambda x: normal.log_prob(x), lambda: setattr(normal, "loc", torch.ones(2)))


def test_a_lazy_property_keeps_no_fake_tensor():
    coin = distributions.Bernoulli(logits=torch.zeros(2), validate_args=False)
    assert compile(lambda x: x * coin.probs)(X).tolist() == [0.5, 0.5]
    assert "probs" not in vars(coin)


@pytest.mark.parametrize(
    "wrap", [collections.UserDict, collections.ChainMap, types.MappingProxyType]
)
def test_a_mapping_that_is_not_a_dict(wrap):
    table = wrap(inner := {"a": 2.0})
    assert_follows(lambda x: x * table["a"], lambda: getattr(table, "data", inner).update(a=3.0))


@pytest.mark.parametrize("base", [dict, list, tuple, torch.Tensor])
def test_an_attribute_of_a_container_or_tensor(base):
    holder = torch.ones(1) if base is torch.Tensor else type("Sub", (base,), {})()
    holder.scale = 2.0
    assert_follows(lambda x: x * holder.scale, lambda: setattr(holder, "scale", 3.0))


def test_a_global_read_by_a_method_of_a_namedtuple(monkeypatch):
    class Pair(collections.namedtuple("Pair", "w")):
        def apply(self, x):
            return x * self.w * GAIN

    pair = Pair(1.0)
    assert_follows(lambda x: pair.apply(x), lambda: monkeypatch.setitem(globals(), "GAIN", 3.0))


def test_a_global_read_by_a_method_of_an_enum(monkeypatch):
    class Mode(enum.Enum):
        LOUD = 1

        def apply(self, x):
            return x * GAIN

    mode = Mode.LOUD
    assert_follows(lambda x: mode.apply(x), lambda: monkeypatch.setitem(globals(), "GAIN", 3.0))


def test_a_weak_reference_and_a_computed_name():
    holder, i = type("Holder", (), {})(), 0
    holder._w0, reference = 2.0, weakref.ref(holder)
    holder._batches = iter([])  # no reason to refuse
    assert_follows(lambda x: x * getattr(reference(), f"_w{i}"), lambda: setattr(holder, "_w0", 3))


def test_a_context_variable():
    variable = contextvars.ContextVar("scale", default=2.0)
    assert_follows(lambda x: x * variable.get(), lambda: variable.set(3.0))


@pytest.mark.parametrize("read", [lambda: os.environ["SCALE"], lambda: os.getenv("SCALE")])
def test_the_environment(read, monkeypatch):
    monkeypatch.setenv("SCALE", "2")
    assert_follows(lambda x: x * float(read()), lambda: monkeypatch.setenv("SCALE", "3"))


def test_a_module_first_imported_in_the_function(site_packages):
    def fn(x):
        import vendor

        return x * vendor.SCALE

    assert_follows(fn, *(lambda k=k: setattr(sys.modules["vendor"], "SCALE", k) for k in (3, 4)))


@pytest.mark.parametrize("size", [None, 1])
def test_a_memoized_helper_keeps_no_fake_tensor(size, monkeypatch):
    @functools.lru_cache(size)
    def filled(n):
        return torch.full((n,), GAIN)

    filled(5)
    assert_follows(lambda x: x * filled(2), lambda: monkeypatch.setitem(globals(), "GAIN", 3.0))
    assert type(filled(2)) is torch.Tensor


def test_a_memoized_helper_called_in_and_after_a_loop():
    filled = functools.cache(lambda n: torch.full((n,), 2.0))

    def fn(x):
        total, _ = tritongrad.scan(lambda c, row: (c + filled(2), row), x, x)
        return total * filled(1)

    filled(5)
    assert compile(fn)(X).tolist() == [10, 10]
    assert type(filled(1)) is type(filled(2)) is torch.Tensor


def test_a_third_party_layer_is_guarded_but_not_its_registries(site_packages):
    vendor = importlib.import_module("vendor")
    assert_follows(
        layer := vendor.Layer(),
        lambda: setattr(vendor.Layer, "gain", 2.0),
        lambda: setattr(layer, "gain", 3.0),
        lambda: setattr(vendor, "SCALE", 5.0),
        lambda: setattr(vendor, "SHIFT", torch.zeros(2)),
    )


def test_assertions_logging_and_a_log_file_compile(tmp_path):
    def fn(x):
        assert len(x) == pytest.approx(2)
        logging.getLogger("model").debug("called")
        return x * run.scale if run.file else x

    with open(tmp_path / "log", "w") as file:
        run = types.SimpleNamespace(file=file, scale=2.0)
        assert compile(fn)(X).tolist() == [2, 2]


def test_hidden_state_that_the_user_names_is_refused():
    numbers, rng = iter([1, 2]), random.Random(0)
    with open(__file__) as file:
        for draw in (lambda: next(numbers), lambda: rng.seed(1), lambda: len(file.readline())):
            with pytest.raises(CaptureError, match="iterator or a random generator"):
                compile(lambda x, draw: x * draw())(X, draw)


def test_an_object_that_is_a_key_or_a_member():
    first, second = torch.nn.Dropout(1.0), torch.nn.Dropout(1.0)
    weights, members = {first: 2.0}, {second}

    def fn(x):
        return sum(m(x) * w for m, w in weights.items()) + sum(m(x) for m in members)

    assert_follows(fn, first.eval, second.eval)


def test_a_view_of_a_dict():
    values = (gains := {"a": 2.0}).values()
    assert_follows(lambda x: x * sum(values), lambda: gains.update(a=5.0))


def test_namespaces_and_slots_that_are_read_by_reflection():
    class Slotted:
        __slots__ = ("w0",)

    bag, slotted = types.SimpleNamespace(w0=1.0), Slotted()
    slotted.w0 = 1.0

    def fn(x):
        return x * sum(vars(bag).values()) * getattr(slotted, f"w{0}")

    assert_follows(fn, lambda: setattr(bag, "w0", 2.0), lambda: setattr(slotted, "w0", 3.0))


def test_a_leaf_is_not_written_by_code_that_was_compiled_for_another_tensor():
    compiled, leaf = compile(lambda x: x.mul_(2)), torch.ones(2, requires_grad=True)
    compiled(leaf * 1)
    with pytest.raises(RuntimeError, match="leaf"):
        compiled(leaf)
