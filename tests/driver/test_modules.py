"""What libraries do to a module also works on a compiled one, and old files still load."""

import abc
import copy
import pickle
import shutil
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import tritongrad
from support import released
from support.oracle import assert_same
from support.targets import NEEDS_TORCHSCRIPT, Target
from tritongrad.driver import graph
from tritongrad.runtime import cache, toolchain

compile = Target("reference").compile
XS = torch.linspace(-1, 1, 30).reshape(10, 3)


@pytest.fixture
def graphs(monkeypatch):
    """Has an entry for each graph that is compiled."""
    made, make = [], graph.Graph.__init__
    monkeypatch.setattr(graph.Graph, "__init__", lambda *args: made.append(make(*args)))
    return made


@compile
def decorated(x):
    return 3 * x


class Scaler:
    @compile
    def scale(self, x):
        return 3 * x


@pytest.mark.parametrize("fn", [decorated, Scaler().scale, compile(decorated, dynamic=True)])
@pytest.mark.parametrize("duplicate", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_a_decorated_function_is_copied_with_its_options(fn, duplicate):
    assert duplicate(fn).options == fn.options
    assert_same(duplicate(fn)(XS), 3 * XS, "the copy")


def test_a_shallow_copy_shares_parameters_and_not_attributes(graphs):
    compiled = compile(nn.Linear(3, 3))
    other = copy.copy(compiled).eval()
    assert other.weight is compiled.weight and compiled.training
    assert_same(other(XS), nn.functional.linear(XS, other.weight, other.bias), "the copy")
    assert len(graphs) == 1


def test_a_deep_copy_keeps_a_reference_to_the_compiled_module():
    compiled = compile(nn.Linear(3, 3))
    compiled.owners = [compiled]
    other = copy.deepcopy(compiled)
    assert other.owners[0] is other and other.weight is not compiled.weight


def test_the_type_of_a_compiled_module_makes_compiled_modules(graphs):
    kind = type(compile(nn.LeakyReLU(0.1)))
    assert_same(kind(0.5)(XS), nn.LeakyReLU(0.5)(XS), "constructed")
    by_hand = kind.__new__(kind)
    by_hand.__dict__ = dict(vars(nn.LeakyReLU(0.7)))
    assert_same(by_hand(XS), nn.LeakyReLU(0.7)(XS), "filled in")
    assert by_hand.negative_slope == 0.7 and len(graphs) == 2


def test_an_initialiser_sees_the_class_that_was_compiled():
    compiled = compile(nn.Linear(3, 3, bias=False))
    assert compiled.apply(lambda m: type(m) is nn.Linear and nn.init.eye_(m.weight)) is compiled
    assert_same(compiled(XS), XS, "output")


@NEEDS_TORCHSCRIPT
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_module_may_be_scripted_before_or_after_it_is_compiled():
    plain = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    compiled = compile(torch.jit.script(plain))
    actual, expected = (torch.autograd.grad(f(XS).sum(), plain[0].bias) for f in (compiled, plain))
    assert_same(actual[0], expected[0], "scripted first")
    assert_same(torch.jit.script(compile(plain))(XS), plain(XS), "compiled first")


def test_a_compiled_sequential_is_sliced_and_extended():
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 1))
    compiled = compile(model)
    assert_same(compiled[1:](XS), model[1:](XS), "a slice")
    del compiled[1]  # this replaces the dict of layers
    compiled.append(nn.Tanh())
    assert_same(compiled(XS), model[1](model[0](XS)).tanh(), "changed")


def test_a_metaclass_registers_nothing_and_still_tells_subclasses():
    registry = []

    class Registering(abc.ABCMeta):
        def __init__(cls, *args):
            super().__init__(*args)
            registry.append(cls)

    class Double(nn.Module, metaclass=Registering):
        def forward(self, x):
            return 2 * x

    compiled = compile(Double())
    assert registry == [Double] and not issubclass(Double, type(compiled))
    assert isinstance(compiled, Double) and issubclass(Double, Double)
    assert_same(compiled(XS), 2 * XS, "output")


@pytest.mark.parametrize("added_to", ["plain, before", "plain", "compiled"])
def test_a_parametrization_comes_and_goes(added_to):
    plain = nn.Linear(3, 3)
    expected = parametrizations.weight_norm(copy.deepcopy(plain))
    compiled = compile(parametrizations.weight_norm(plain) if "before" in added_to else plain)
    compiled(XS)
    if "before" not in added_to:
        parametrizations.weight_norm(compiled if added_to == "compiled" else plain)
    for module in (compiled, expected):
        module.weight = torch.eye(3) + 1
        module(XS).square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (compiled, expected)))
    for module in (plain, copy.deepcopy(compiled)):
        assert_same(module(XS), expected(XS), "with it")
    parametrize.remove_parametrizations(compiled, "weight")
    assert type(plain) is nn.Linear
    assert_same(compiled(XS), expected(XS), "without it")


def test_replicas_for_data_parallel_use_their_own_weights_and_one_graph(graphs):
    compiled = compile(released.Cell())
    for scale in (2, 3):  # as `replicate` does, which needs GPUs
        replica, plain = (x._replicate_for_data_parallel() for x in (compiled, released.Cell()))
        replica.weight = plain.weight = scale * compiled.weight
        assert_same(replica(XS), plain(XS), "a replica")
    assert len(graphs) == 1


@pytest.mark.parametrize("way", ["module", "closure", "loaded"])
def test_a_lazy_module_is_initialised_eagerly_and_then_compiled(way, graphs):
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    model[0].unused = nn.LazyBatchNorm1d()
    if way == "loaded":
        model[0].load_state_dict(nn.Linear(3, 4).state_dict(), strict=False)
    compiled = compile((lambda x: model(x)) if way == "closure" else model)
    first = compiled(XS)
    assert not graphs
    assert_same(compiled(XS), first, "the second call")
    assert len(graphs) == 1 and model[1].num_batches_tracked == 2


@pytest.mark.parametrize("command, fault", [("true", "no C compiler"), ("gcc '-O1", "quotation")])
def test_a_cc_that_cannot_compile_is_named(command, fault, monkeypatch):
    monkeypatch.setenv("CC", command)
    toolchain._find.cache_clear()
    with pytest.warns(tritongrad.FallbackWarning, match=rf"\$CC.*{fault}"):
        assert_same(tritongrad.compile(torch.sin)(XS), XS.sin(), "output")


@pytest.mark.parametrize("command", ["{home}/my tools/cc", "~/'my tools'/cc -O1"])
def test_a_cc_may_have_a_space_or_a_tilde_in_its_path(command, tmp_path, monkeypatch):
    (folder := tmp_path / "my tools").mkdir()
    (folder / "cc").symlink_to(shutil.which(toolchain.find().name))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CC", command.format(home=tmp_path))
    assert toolchain.find().name == str(folder / "cc")


def test_triton_is_not_given_a_misquoted_cc(monkeypatch):
    monkeypatch.setenv("CC", "gcc '-O1")
    with pytest.raises(tritongrad.TritongradError, match=r"\$CC.*quotation"):
        toolchain.environment_for_triton()


def test_a_tilde_in_a_folder_is_the_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TRITONGRAD_CACHE_DIR", "~/cache")
    monkeypatch.setenv("TRITONGRAD_DUMP", "~/dump")
    compile(torch.sin)(XS)
    assert cache.directory() == tmp_path / "home" / "cache"
    assert [*tmp_path.glob("*/*")] == [tmp_path / "home" / "dump"]


def test_a_compiled_callable_in_a_class_is_bound_as_its_original():
    compile = tritongrad.compile(target="reference", fullgraph=True)

    class Holder:
        method = compile(lambda self, x: -x)
        static = compile(staticmethod(lambda x: -x))
        of_class = compile(classmethod(lambda cls, x: -x))
        builtin = compile(torch.neg)
        bound = compile(types.MethodType(lambda self, x: -x, 1))

    for name in ("method", "static", "of_class", "builtin", "bound"):
        assert getattr(Holder(), name)(torch.ones(())) == -1
