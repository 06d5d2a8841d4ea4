"""Probes of torch's operators, of its Python library, and of Dynamo."""

import math
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import tritongrad
from support import cudnn_stand_in
from tritongrad.compat.torch import torch_cudnn, torch_dynamo, torch_nn, torch_operators
from tritongrad.compat.torch.torch_fakes import FakeTensorMode

aten = torch.ops.aten
needs_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs CUDA")


def test_every_private_operator_that_capture_names_exists():
    frontend = Path(tritongrad.__file__).parent / "frontend"
    code = "".join(path.read_text() for path in frontend.rglob("*.py"))
    rules = "".join(path.read_text() for path in (frontend / "aten/rules").glob("*.py"))
    names = {*re.findall(r"\baten\.(_\w+)", code), *re.findall(r'[( ]"(_[a-z][a-z_]+)"[,)]', rules)}
    names -= {"_upsample_nearest_exact"}  # it stands for three operators
    assert {"_safe_softmax", "_scaled_dot_product_flash_attention"} <= names
    assert [name for name in sorted(names) if not hasattr(aten, name)] == []


def test_operators_have_schemas_and_implementations_in_terms_of_others():
    x = torch.randn(2, 2)
    assert isinstance(aten.add_.Tensor, torch_operators.OpOverload)
    assert isinstance(torch.ops.higher_order.cond, torch_operators.HigherOrderOperator)
    first, _, alpha = torch_operators.schema(aten.add_.Tensor).arguments
    assert first.alias_info.is_write and (alpha.name, alpha.kwarg_only) == ("alpha", True)
    assert torch.equal(torch_operators.composite_kernel(aten.matmul.default)(x, x), x @ x)
    assert torch_operators.composite_kernel(aten.mm.default) is None
    silu = torch_operators.decomposition_table[aten.silu.default]
    torch.testing.assert_close(silu(x), aten.silu(x))


def test_the_modules_that_define_operators():
    for x in (aten, aten.add, aten.add.Tensor, torch._VF, torch.utils._pytree.tree_structure([])):
        assert type(x).__module__.startswith(torch_operators.OPERATOR_MODULES)


def test_each_assertion_raises_its_error():
    for check, error in torch_operators.CHECKS.items():
        check(True, lambda: "message")
        with pytest.raises(error, match="message"):
            check(False, lambda: "message")
    with pytest.raises(RuntimeError, match="message"):
        torch_operators.check_tensor_all(torch.tensor([True, False]), lambda: "message")
    with pytest.raises(AssertionError, match="message"):
        torch_operators.assert_true(False, "message")


def test_the_rule_for_a_divergence_is_found_by_the_classes():
    p = torch.distributions.Normal(1.0, 1.0)
    assert torch_operators.dispatch_kl(type(p), type(p))(p, p) == 0


def test_a_truth_covers_the_whole_batch_of_a_vmap():
    def row(x):
        return x * bool(torch_operators.is_all_true(x > 0))

    assert torch.vmap(row)(torch.tensor([[1, 2], [3, 4]])).all()
    assert not torch.vmap(row)(torch.tensor([[1, 2], [3, -4]])).any()


@needs_cuda_build
def test_a_composite_operator_is_diverted_for_a_while():
    def handler(x):
        return x.sum() if x.ndim == 1 else NotImplemented

    with FakeTensorMode():
        row, table = torch.empty(3, device="cuda"), torch.empty(3, 2, device="cuda")
        with torch_operators.diverted_on_cuda(aten.square.default, handler):
            assert [x.square().ndim for x in (row, table, torch.empty(3))] == [0, 2, 1]
        assert row.square().ndim == 1


def test_cudnns_operators_take_the_arguments_that_they_are_given():
    layer, xs = torch.nn.LSTM(3, 4).requires_grad_(False), torch.randn(5, 2, 3)
    with cudnn_stand_in.installed():
        call = torch_cudnn.CudnnLayer("lstm", xs, [torch.zeros(2, 4)] * 2, [*layer.parameters()])
        ys, c, reserve = call.forward(train=True)
        assert len(call.backward(ys, ys, c, reserve, of_weights=True)) == 7
    torch.testing.assert_close(ys, layer(xs)[0])


@needs_cuda_build
def test_what_cudnn_does_with_a_recurrent_layer():
    with FakeTensorMode():
        assert not torch_cudnn.cudnn_takes_rnn(torch.empty(1))
        assert torch_cudnn.cudnn_takes_rnn(torch.empty(1, device="cuda"))
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would ask for a GPU
        try:
            assert torch_cudnn.cudnn_autocast_dtype(torch.device("cuda")) == torch.float16
        finally:
            torch.set_autocast_enabled("cuda", False)


# torch.nn and torch.distributions


def test_where_a_module_keeps_its_members_and_hooks(monkeypatch):
    monkeypatch.setattr(
        nn.modules.module, "_global_is_full_backward_hook", None
    )  # it would stay set
    module = nn.Module()
    module.weight, module.child = nn.Parameter(torch.ones(1)), nn.ReLU()
    module.register_buffer("count", torch.ones(1))
    members = [[*vars(module)[name]] for name in torch_nn.MODULE_MEMBERS]
    assert members == [["weight"], ["count"], ["child"]]
    kinds = "forward", "forward_pre", "full_backward", "full_backward_pre"
    tables = zip(kinds, torch_nn.MODULE_HOOKS, torch_nn.global_module_hooks(), strict=True)
    for kind, own, shared in tables:
        with getattr(module, f"register_{kind}_hook")(print):
            assert [*vars(module)[own].values()] == [print]
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
            assert [*shared.values()] == [print]
    replica = getattr(module, torch_nn.REPLICATE_METHOD)()
    assert replica is not module and replica.child is module.child


def test_a_lazy_module_awaits_its_first_call():
    module = nn.LazyLinear(2)
    assert torch_nn.awaits_first_call(module)
    module(torch.ones(3))
    assert not torch_nn.awaits_first_call(module)


def test_the_frames_between_a_caller_and_a_forward():
    class Callers(nn.Module):
        @torch.no_grad()
        @torch.autocast("cpu")
        def forward(self):
            return [*map(sys._getframe, range(1, 6))]

    *wrappers, caller = Callers()()
    assert caller is sys._getframe()
    assert all(map(torch_nn.is_call_wrapper, wrappers)) and not torch_nn.is_call_wrapper(caller)
    assert {x.f_globals["__name__"] for x in wrappers[:2]} == set(torch_nn.DECORATOR_MODULES)


def test_a_transformer_gives_the_same_without_its_shortcut(monkeypatch):
    layer = nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    x, mask = torch.randn(3, 4), nn.Transformer.generate_square_subsequent_mask(3)
    expected, calls = encoder(x, mask), []
    ((original, general),) = torch_nn.WITHOUT_SHORTCUTS.items()

    def replacement(*args):
        return calls.append(args) or general(*args)

    monkeypatch.setitem(original.__globals__, original.__name__, replacement)
    torch.testing.assert_close(encoder(x, mask), expected)
    assert calls


def test_the_attributes_that_distributions_fill_on_first_use():
    coin, exp = torch.distributions.Bernoulli(0.5), torch.distributions.ExpTransform()
    for instance, name in ((coin, "logits"), (exp, "inv")):
        before = dict(vars(instance))
        getattr(instance, name)
        (filled,) = (key for key, x in vars(instance).items() if before.get(key) is not x)
        assert torch_nn.is_filled_on_first_use(instance, filled)
    assert not torch_nn.is_filled_on_first_use(coin, "_param")


# Dynamo


@pytest.mark.slow
def test_the_math_functions_in_dynamos_graphs_are_recognised():
    targets = []

    def backend(module, _):
        targets.extend(node.target for node in module.graph.nodes)
        return module

    torch.compile(lambda x: x * math.sqrt(len(x)), backend=backend, dynamic=True)(torch.ones(3))
    assert [*filter(None, map(torch_dynamo.math_function, targets))] == [math.sqrt]


def test_dynamo_stays_out_unless_it_exports():
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    class Wrapper:
        __wrapped__ = staticmethod(torch.sin)

        @torch_dynamo.unless_exporting
        def __call__(self, x):
            return inner(x)

    class Model(nn.Module):
        def forward(self, x):
            return wrapper(x)

    x, wrapper, hidden = torch.ones(1), Wrapper(), torch_dynamo.outside_dynamo(inner)
    compiled = torch.compile(lambda x: (inner(x), hidden(x), wrapper(x)), backend="eager")
    assert compiled(x) == (2, 1, 1)
    assert torch.export.export(Model(), (x,), strict=True).module()(x) == x.sin()


def test_packing_goes_through_two_functions_that_a_mode_sees():
    seen = {}

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen[func] = args
            return func(*args, **kwargs or {})

    with Watch():
        packed = nn.utils.rnn.pack_padded_sequence(torch.ones(2, 3), torch.tensor([3, 1]), True)
        nn.utils.rnn.pad_packed_sequence(packed, True, 0.5, 4)
    assert seen[torch_nn.PACK_PADDED][2:] == (True,)
    assert seen[torch_nn.PAD_PACKED][2:] == (True, 0.5, 4)


def test_a_module_keeps_its_submodules_in_one_dict():
    outer = nn.Module()
    outer.inner = nn.Tanh()
    assert vars(outer)[torch_nn.SUBMODULES] == {"inner": outer.inner}
