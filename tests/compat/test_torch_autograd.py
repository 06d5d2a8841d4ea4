"""Probes of autograd, of `torch.func`, and of the patches of `Function.apply` and `checkpoint`."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from test_torch_state import Calls, Ops
from torch.autograd import forward_ad
from torch.autograd.function import FunctionMeta, once_differentiable
from torch.utils.checkpoint import checkpoint

from support.targets import NEEDS_TORCHSCRIPT, leaf
from tritongrad.compat.torch import torch_autograd, torch_patches, torch_tensors, torch_transforms
from tritongrad.compat.torch.torch_fakes import FakeTensorMode


def doubling():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, g):
            return g * 2

    return Double


# The engine and its nodes


@pytest.mark.parametrize("retains", [False, True])
def test_what_a_node_can_ask_of_the_engine(retains):
    x, events = leaf(1.0), []

    def hook(_):
        events.append((torch_autograd.backward_pass_id(), torch_autograd.backward_retains_graph()))
        torch_autograd.after_backward(lambda: events.append(x.grad.item()))

    for _ in range(2):
        (y := x * 3).register_hook(hook)
        y.backward(retain_graph=retains)
    (first, is_retained), gradient, (second, _), _ = events
    assert 0 <= first != second and is_retained is retains and gradient == 3
    assert torch_autograd.backward_pass_id() == -1


def test_hooks_on_a_tensor_are_seen():
    plain, hooked, accumulating, inner = leaf(1.0), leaf(1.0), leaf(1.0), leaf(1.0) * 2
    hooked.register_hook(print)
    accumulating.register_post_accumulate_grad_hook(print)
    tensors = plain, hooked, accumulating, inner
    assert [*map(torch_autograd.has_backward_work, tensors)] == [False, True, True, True]
    assert [*map(torch_autograd.has_gradient_hooks, tensors)] == [False, True, False, False]


def test_saved_tensor_hooks_are_seen():
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        assert torch_autograd.has_saved_tensor_hooks()
    assert not torch_autograd.has_saved_tensor_hooks()


def test_a_version_counter_follows_its_tensor_and_holds_no_memory():
    counter = torch_tensors.version_counter(x := torch.ones(3))
    before = torch_tensors.version(counter)
    x[1:].add_(1)
    assert torch_tensors.version(counter) == before + 1 and not counter.untyped_storage().nbytes()


def test_the_nodes_that_save_their_result():
    for node, operator in torch_autograd.RESULT_SAVING_NODES.items():
        y = getattr(torch, operator)(leaf(1.0))
        assert y.grad_fn.name() == node
        assert [x for x in dir(y.grad_fn) if x.startswith("_saved_")] == ["_saved_result"]
        assert not torch_autograd.is_torchscript_node(node)


@NEEDS_TORCHSCRIPT
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_optimized_torchscript_has_a_node_of_its_own():
    scripted = torch.jit.script(torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Sigmoid()))
    names = [scripted(leaf([1.0])).grad_fn.name() for _ in range(4)]
    assert any(map(torch_autograd.is_torchscript_node, names))


def test_a_node_can_be_called_without_the_engine():
    a, b, seed = leaf([[1.0, 2.0]]), leaf(3.0, torch.float32), leaf([[5.0, 7.0]])
    found = torch_autograd.gradients_of_one_node(a * b, [a, b], seed)
    torch.testing.assert_close(found, list(torch.autograd.grad(a * b, [a, b], seed)))
    with pytest.raises(RuntimeError, match="not the only node"):
        torch_autograd.gradients_of_one_node(a.exp() * b, [a, b], seed)


def test_eagers_gradient_can_be_asked_for_inside_a_mode():
    with Ops() as mode, torch.no_grad():
        assert torch_autograd.passes_gradient(torch.sin)
        assert not torch_autograd.passes_gradient(torch.relu)
    assert mode.seen == []


def test_anomaly_detection_asks_one_operator_for_each_gradient():
    class Checks(Ops):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.seen.append(torch_autograd.is_anomaly_check(func))
            return func(*args, **kwargs or {})

    for is_on in (False, True):
        with torch.autograd.set_detect_anomaly(is_on), Checks() as mode:
            torch.autograd.grad((x := leaf(1.0)).sin(), x)
        assert sum(mode.seen) == is_on


def test_own_autograd_takes_the_place_of_the_callers():
    theirs, ours = [], []
    hooks = torch.autograd.graph.saved_tensors_hooks(theirs.append, lambda x: x)
    with hooks, forward_ad.dual_level():
        dual = forward_ad.make_dual(leaf(1.0), leaf(1.0))
        with torch_autograd.own_autograd(ours.append):
            y = dual.sin()
        assert forward_ad.unpack_dual(y).tangent is None
    assert (len(theirs), len(ours)) == (0, 1)


def test_a_function_mode_sees_grad_mode_switched_and_tangents_made():
    x = torch.ones(1)
    with forward_ad.dual_level(), Calls() as mode, torch.no_grad():
        forward_ad.make_dual(x, x)
    assert torch_autograd.SET_GRAD_ENABLED in mode.seen
    assert torch_transforms.MAKE_DUAL in [function.__name__ for function in mode.seen]


# autograd.Function


def test_a_function_and_its_nodes_lead_to_each_other():
    function = doubling()
    y = function.apply(leaf(1.0))
    assert type(y.grad_fn) is vars(function)[torch_autograd.NODE_CLASS_ATTRIBUTE]
    assert torch_autograd.custom_function_of(y) is function
    assert torch_autograd.custom_function_of(y * 2) is None
    assert function.setup_context is torch_autograd.FunctionBase.setup_context
    assert function.jvp is torch_autograd.FunctionBase.jvp


def test_once_differentiable_is_found_under_other_decorators():
    backward = doubling().backward
    assert torch_autograd.is_once_differentiable(torch.no_grad()(once_differentiable(backward)))
    assert not torch_autograd.is_once_differentiable(torch.no_grad()(backward))


def test_the_native_apply_has_the_same_gradient():
    x, apply, escaped = leaf(1.0), torch_autograd.native_apply(doubling()), []
    torch.func.grad(lambda y: escaped.append(y) or y)(x)
    for given in (x, *escaped):
        assert torch.autograd.grad(apply(given), x)[0] == 2
    assert torch_transforms.unwrapped_if_dead(escaped[0]) is x


def test_an_apply_that_was_bound_early_is_diverted_on_this_thread_only():
    function, calls, before = doubling(), [], dict(vars(FunctionMeta))
    apply = function.apply

    def handler(cls, is_grad_enabled):
        calls.append((cls, is_grad_enabled))
        return lambda ctx, x: x * 3

    with ThreadPoolExecutor(1) as pool, torch_patches.apply_diverted(handler):
        (patch,) = vars(FunctionMeta).keys() - before.keys()
        assert torch_patches.is_patched_member(FunctionMeta, patch)
        assert apply(leaf(1.0)) == torch.no_grad()(apply)(leaf(1.0)) == 3
        assert pool.submit(apply, leaf(1.0)).result() == function.forward(None, 1) == 2
        with torch_patches.apply_diverted(lambda *_: None):
            assert apply(leaf(1.0)) == 2
    assert calls == [(function, True), (function, False)]
    assert dict(vars(FunctionMeta)) == before


def test_checkpoint_is_diverted_on_this_thread_only():
    def call():
        return checkpoint(torch.mul, leaf(2.0), other=3, use_reentrant=False)

    before = dict(vars(checkpoint.__wrapped__))
    with ThreadPoolExecutor(1) as pool, torch_patches.checkpoint_diverted(lambda *args: args):
        assert call() == (torch.mul, (2,), {"other": 3})
        assert pool.submit(call).result() == 6
        with torch_patches.checkpoint_diverted(lambda *_: NotImplemented):
            assert call() == 6
    assert vars(checkpoint.__wrapped__) == before


# Transforms


def test_transforms_are_seen_and_suspended():
    seen = []

    def look(x):
        is_any = torch_transforms.under_functorch(), torch_transforms.under_transform()
        seen.append((*is_any, torch_transforms.is_functionalizing()))
        return x

    look(x := torch.ones(1))
    torch.vmap(look)(x)
    torch.func.functionalize(torch.vmap(look))(x)
    torch.vmap(torch_transforms.without_functorch()(look))(x)
    with forward_ad.dual_level():
        look(x)
    assert seen == [(0, 0, 0), (1, 1, 0), (1, 1, 1), (0, 0, 0), (0, 1, 0)]


def test_the_batch_of_is_grads_batched_can_be_taken_out_and_put_back():
    x, seeds = leaf([1.0, 2.0]), torch.arange(6.0).view(3, 2).double()

    def hook(g):
        assert torch_transforms.is_legacy_batched(g)
        level, size = torch_transforms.legacy_batch(g)
        whole = torch_transforms.without_legacy_batch(g, level, size)
        assert torch.equal(whole, seeds) and torch_transforms.legacy_batch(whole) is None
        return torch_transforms.with_legacy_batch(whole.flip(0), level)

    (y := x + 1).register_hook(hook)
    assert torch.equal(torch.autograd.grad(y, x, seeds, is_grads_batched=True)[0], seeds.flip(0))


@pytest.mark.parametrize(
    ("transform", "inner"),
    [
        (torch.func.grad, torch_transforms.GRAD),
        (torch.func.grad_and_value, torch_transforms.GRAD_AND_VALUE),
    ],
)
def test_a_gradient_transform_is_a_plain_wrapper_of_its_implementation(transform, inner):
    x, wrapper = torch.tensor(0.0), transform(torch.sin)
    assert inner(torch.sin, 0, False, (x,), {}) == wrapper(x)
    assert inner.__name__ in wrapper.__code__.co_names
    assert f"{wrapper.__globals__['__name__']}." in torch_transforms.PLAIN_MODULES


def test_the_plain_modules_exist():
    assert all(name.rstrip(".") in sys.modules for name in torch_transforms.PLAIN_MODULES)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a fake mode then imagines no GPU")
def test_a_fake_mode_can_be_kept_from_imagining_gpus(monkeypatch):
    """test_process_state.py shows what harm they do, which takes a fresh process."""
    calls = []
    monkeypatch.setattr(torch_patches, "_imagine_gpus", lambda: calls.append("imagined"))

    def enter():
        with FakeTensorMode():
            pass

    with ThreadPoolExecutor(1) as pool, torch_patches.no_imaginary_gpus():
        enter()
        assert calls == []
        pool.submit(enter).result()
        assert calls == ["imagined"]
