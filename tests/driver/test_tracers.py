"""No kernel runs where something must see torch's ops, or on memory that is not what it expects."""

import functools

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import tritongrad
from support.targets import NEEDS_TORCHSCRIPT, Target, rand
from tritongrad.driver.executable import Executable

CPU = Target("cpu")
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.*", "ignore:Iterating over a tensor", "ignore:.*nested tensors is in"
)


def roll(xs, w):
    h = xs[0]
    for t in range(12):
        h = torch.tanh(h @ w + xs[t])
    return h


COMPILED = CPU.compile(roll)


def arguments():
    return rand(12, 2, 3), rand(3, 3)


class Cell(nn.Module):
    def __init__(self, fn=roll):
        super().__init__()
        self.w, self.fn = nn.Parameter(rand(3, 3)), fn

    def forward(self, xs):
        return self.fn(xs, self.w)


RECORDERS = {
    "jit": lambda model, xs: torch.jit.trace(model, xs),
    "fx": lambda model, xs: torch.fx.symbolic_trace(model),
    "make_fx": lambda model, xs: make_fx(model)(xs),
    "before dispatch": lambda model, xs: make_fx(model, pre_dispatch=True)(xs),
    "export": lambda model, xs: torch.export.export(model, (xs,)).module(),
    "functionalize": lambda model, xs: torch.func.functionalize(model),
}
MODELS = {
    "function": lambda: Cell(COMPILED),
    "module": lambda: CPU.compile(Cell()),
    "submodule": lambda: nn.Sequential(CPU.compile(Cell()), nn.Tanh()),
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=NEEDS_TORCHSCRIPT) if x == "jit" else x for x in RECORDERS]
)
def test_a_tracer_records_the_original(name, kind):
    model, xs, other = MODELS[kind](), *rand(2, 12, 2, 3).detach()
    expected = model(other)
    torch.testing.assert_close(RECORDERS[name](model, xs)(other), expected)


class Caller(Cell):
    def forward(self, xs):
        return COMPILED(xs, self.w)


NEWER_DYNAMO = pytest.mark.skipif(torch.__version__ < "2.13", reason="it cannot read a slot")


@pytest.mark.parametrize("make", [Caller, pytest.param(MODELS["submodule"], marks=NEWER_DYNAMO)])
def test_a_strict_export_records_the_original(make):
    model, xs, other = make(), *rand(2, 12, 2, 3).detach()
    exported = torch.export.export(model, (xs,), strict=True).module()
    torch.testing.assert_close(exported(other), model(other))


def unchecked_trace(fn, seed):
    return torch.jit.trace(fn, seed, check_trace=False)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace", [lambda fn, g: make_fx(fn)(g), pytest.param(unchecked_trace, marks=NEEDS_TORCHSCRIPT)]
)
def test_a_tracer_records_the_backward_of_an_earlier_call(trace):
    args = arguments()
    y, (seed, other) = COMPILED(*args), rand(2, 2, 3).detach()
    for x in args:
        x.requires_grad_(False)
    recorded = trace(lambda g: y.grad_fn.apply(g)[1:], seed)
    args = [x.requires_grad_() for x in args]
    torch.testing.assert_close(recorded(other), torch.autograd.grad(roll(*args), args, other))


def test_fake_tensors_give_fake_results():
    real = arguments()
    y = COMPILED(*real)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = arguments()
        results = [COMPILED(*fakes), COMPILED(*real), torch.autograd.grad(y, real, y * 2)[0][0]]
    with FakeTensorMode():
        fakes = arguments()
    results += [y := COMPILED(*fakes), torch.autograd.grad(y.sum(), fakes)[0][0]]
    assert all(is_fake(y) and y.shape == (2, 3) for y in results)


def test_tensors_without_values_pass_their_checks():
    table, tokens = rand(5, 3).to("meta"), torch.arange(12, device="meta")
    assert tritongrad.compile(look_up, fullgraph=True)(table, tokens).shape == (3,)


def test_a_nested_tensor_fails_the_guard_of_a_plain_one():
    compiled, rows = tritongrad.compile(torch.sin), torch.ones(2, 3)
    compiled(rows)
    with pytest.warns(tritongrad.FallbackWarning, match="nested"):
        found = compiled(torch.nested.nested_tensor([*rows]))
    torch.testing.assert_close(torch.stack(found.unbind()), rows.sin())


def test_an_empty_batch():
    xs, w = arguments()
    assert torch.vmap(COMPILED, (0, None))(xs[None][:0], w).shape == (0, 2, 3)


def test_compiled_autograd_leaves_our_backward_alone():
    args = arguments()
    loss = COMPILED(*args).sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    torch.testing.assert_close([x.grad for x in args], torch.autograd.grad(roll(*args).sum(), args))


class FunctionSwap(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.sin if func is torch.tanh else func)(*args, **(kwargs or {}))


class DispatchSwap(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_tanh = func is torch.ops.aten.tanh.default
        return (torch.ops.aten.sin.default if is_tanh else func)(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", [FunctionSwap, DispatchSwap])
def test_a_mode_acts_on_its_own_calls_and_no_others(mode):
    compiled, args = CPU.compile(roll), arguments()
    for _ in range(2):
        with mode():
            swapped = compiled(*args), roll(*args)
        torch.testing.assert_close(*swapped)
        torch.testing.assert_close(compiled(*args), roll(*args))


def test_flops_are_counted():
    def flops(fn):
        with FlopCounterMode(display=False) as counter:
            fn(*arguments()).sum().backward()
        return counter.get_total_flops()

    assert flops(COMPILED) == flops(roll) > 0


def test_a_default_device_is_no_reason_to_run_the_original(monkeypatch):
    ran, run = [], Executable.__call__
    monkeypatch.setattr(Executable, "__call__", lambda *args: ran.append(1) or run(*args))
    with torch.device("cpu"):
        COMPILED(*arguments())
    assert ran


def test_a_default_device_does_not_move_the_call():
    args = arguments()
    with torch.device("meta"):
        found = COMPILED(*args)
    torch.testing.assert_close(found, roll(*args))


def test_selective_checkpointing_keeps_none_of_our_buffers():
    def policy(*_, **__):
        return checkpoint.CheckpointPolicy.MUST_SAVE

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    args = arguments()
    y = checkpoint.checkpoint(COMPILED, *args, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), args) for z in (y, roll(*args))))


def batched(y, args, seeds, **options):
    return torch.autograd.grad(y, args, seeds, is_grads_batched=True, **options)


def mapped(y, args, seeds):
    return torch.vmap(lambda seed: torch.autograd.grad(y, args, seed))(seeds)


def second_order(y, args, seeds):
    return torch.autograd.grad(batched(y, args, seeds, create_graph=True)[1].square().sum(), args)


def of_a_subclass(y, args, seeds):
    seed = TwoTensor(seeds[0].clone(), seeds[1].clone())
    return [(g.a, g.b) for g in torch.autograd.grad(y, args, seed)]


def dual(y, args, seeds):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        found = torch.autograd.grad(y, args, forward_ad.make_dual(seeds[0], seeds[1]))
        return [tuple(forward_ad.unpack_dual(g)) for g in found]


def negated(y, args, seeds):
    return torch.autograd.grad(y, args, torch.complex(seeds[0], seeds[1]).conj().imag)


@pytest.mark.parametrize("pull", [batched, mapped, second_order, of_a_subclass, dual, negated])
def test_cotangents_that_are_not_plain_memory(pull):
    args, seeds = arguments(), rand(4, 2, 3).detach()
    torch.testing.assert_close(*(pull(fn(*args), args, seeds) for fn in (COMPILED, roll)))


def test_a_vectorized_hessian():
    def hessian(fn):
        return torch.autograd.functional.hessian(lambda w: fn(xs, w).sum(), w, vectorize=True)

    xs, w = arguments()
    torch.testing.assert_close(hessian(COMPILED), hessian(roll))


def test_an_argument_that_has_outlived_its_transform():
    xs, w = arguments()
    escaped = []
    torch.func.grad(lambda x: escaped.append(x + x) or x.sum())(xs)
    found = [torch.autograd.grad(fn(escaped[0], w).sum(), (xs, w)) for fn in (COMPILED, roll)]
    torch.testing.assert_close(*found)


HARMLESS_HOOKS = {
    "narrower": lambda x: x.float(),
    "strided": lambda x: torch.stack([x, x], -1)[..., 1],
    "sparse": lambda x: x.to_sparse(),
    "negated": lambda x: torch.complex(x.double(), -x.double()).conj().imag,
}


def look_up(table, tokens):
    h = table[0]
    for token in tokens:
        h = torch.tanh(h * table[token])
    return h


@pytest.mark.parametrize("name", HARMLESS_HOOKS)
def test_what_a_hook_gives_back_is_converted(target, name):
    def unpack(x):
        return HARMLESS_HOOKS[name](x) if x.is_floating_point() else x

    table, tokens = rand(5, 3) + 2, torch.arange(12) % 5
    with saved_tensors_hooks(torch.Tensor.detach, unpack):
        y = target.compile(look_up)(table, tokens)
    found = [torch.autograd.grad(z.sum(), table) for z in (y, look_up(table, tokens))]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


DAMAGE = {
    "emptied": (lambda w: setattr(w, "data", w.new_empty(0)), "had shape"),
    "reshaped": (lambda w: setattr(w, "data", w.new_ones(2, 2)), "had shape"),
    "freed": (lambda w: w.untyped_storage().resize_(0), "resized to 0 bytes"),
    "shrunk": (lambda w: w.untyped_storage().resize_(16), "resized to 16 bytes"),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", DAMAGE)
def test_a_weight_that_has_gone_before_backward_raises(name, create_graph):
    (xs, w), (damage, message) = arguments(), DAMAGE[name]
    y = COMPILED(xs, w)
    damage(w)
    with pytest.raises(RuntimeError, match=message):
        torch.autograd.grad(y.sum(), xs, create_graph=create_graph)


def test_a_weight_may_be_freed_and_gathered_again():
    """As sharded training does."""
    xs, w = arguments()
    expected, values = torch.autograd.grad(roll(xs, w).sum(), (xs, w)), w.detach().clone()
    y = COMPILED(xs, w)
    w.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="resized to 0 bytes"):
        COMPILED(xs, w)
    w.untyped_storage().resize_(values.nbytes)
    w.data.copy_(values)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), (xs, w)), expected)


def test_a_result_may_be_resized_or_freed():
    compiled, x = CPU.compile(lambda x: x * 2), torch.ones(100_000)  # from the pool of buffers
    for damage in (lambda y: y.resize_(300_000), lambda y: y.untyped_storage().resize_(0)):
        damage(compiled(x))
        assert compiled(x).eq(2).all()


def test_indices_that_change_unseen_before_backward_are_checked_again():
    def fn(table):
        tokens = table.sin().argmax(1)
        return look_up(table, tokens), tokens

    table = rand(12, 3)
    y, tokens = CPU.compile(fn)(table)
    tokens.data.fill_(10**12)
    with pytest.raises(IndexError):
        y.sum().backward()
