"""Objects that a compiled function returns, and attributes and items that it assigns."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

import tritongrad
from support import oracle
from support.targets import rand
from tritongrad import CaptureError


def compile(fn):
    return tritongrad.compile(fn, target="reference", fullgraph=True)


class Memory:
    def __init__(self, owner=None):
        self.owner, self.rows, self.count = owner, [], 0

    def add(self, x):
        self.rows.append(x.sin())
        self.count += len(x)
        return torch.cat(self.rows).sum(0) / self.count


def test_a_returned_object_is_new_on_each_call_and_has_gradients(target):
    def fn(x, owner):
        memory = Memory(owner)
        memory.itself = memory
        return memory.add(x), memory, memory.rows

    compiled, owners, xs = target.compile(fn), [Memory(), Memory()], [rand(2), rand(2)]
    results = list(map(compiled, xs, owners))
    for (_, memory, rows), x, owner in zip(results, xs, owners, strict=True):
        assert memory.owner is owner and memory.itself is memory and rows is memory.rows
        oracle.assert_same(torch.autograd.grad(rows[0].sum(), x)[0], x.cos(), "gradient")


def test_a_returned_distribution(target):
    loc = rand(3)
    normal = target.compile(lambda x: torch.distributions.Normal(x, x.exp(), False))(loc)
    oracle.assert_same(normal.stddev, loc.exp(), "scale")


def test_a_returned_closure():
    def fn(x):
        def power(n, *, base=x * 2):
            return y if n == 0 else base * power(n - 1)

        y = x + 1
        return power

    compiled = compile(fn)
    for x in rand(2, 3):
        oracle.assert_same(compiled(x)(2), fn(x)(2), "result")


def test_what_cannot_be_rebuilt():
    scale = 2
    with pytest.raises(CaptureError, match="generator, which cannot be rebuilt"):
        compile(lambda x: (x + i for i in range(2)))(rand(2))
    with pytest.raises(CaptureError, match="variables from outside"):
        compile(lambda x: lambda: x * scale)(rand(2))


def test_an_argument_is_updated(target):
    xs = [rand(2, 3), rand(1, 3)]

    def run(add):
        memory = Memory()
        means = [add(memory, x) for x in xs]
        return means, memory.rows, memory.count, torch.autograd.grad(means[-1].sum(), xs)

    compiled = target.compile(Memory.add)
    for _ in range(2):
        torch.testing.assert_close(run(compiled), run(Memory.add))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.state, self.kind = nn.RNNCell(2, 2), None, None
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x):
        self.kind = self.kind or str(x.dtype)
        self.state = self.cell(x, self.state)
        self.peak = self.peak.maximum(self.state.detach().max())
        return self.state * 2


def test_a_module_keeps_its_state_between_calls(target):
    model, xs = Stateful(), torch.randn(4, 1, 2)
    found = []
    for module in (target.compile(copy.deepcopy(model)), model):
        ys = [module(x) for x in xs]
        gradients = torch.autograd.grad(ys[-1].sum(), [*module.parameters()])
        found.append([ys, gradients, module.state, module.state_dict()])
        assert module.kind == "torch.float32"
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("normalize", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_hook_that_sets_the_weight(normalize):
    found = []
    for wrap in (compile, lambda model: model):
        torch.manual_seed(0)
        model = wrap(normalize(nn.Linear(3, 3).double()))
        y = sum(model(rand(2, 3)) for _ in range(3))
        found.append([y, model.weight, torch.autograd.grad(y.sum(), [*model.parameters()])])
    torch.testing.assert_close(*found)


@dataclasses.dataclass(slots=True)
class Slotted:
    total: torch.Tensor
    calls: int = 0


def test_a_number_that_becomes_a_tensor_is_no_count():
    class Neuron(nn.Module):
        def __init__(self):
            super().__init__()
            self.potential = 0.0

        def forward(self, xs):
            for x in xs:
                self.potential = 0.5 * self.potential + x
            return self.potential.sigmoid()

    eager, xs = Neuron(), rand(6, 3)
    compiled = tritongrad.compile(Neuron(), target="reference", fullgraph=True)
    for _ in range(3):
        torch.testing.assert_close(compiled(xs), eager(xs))
        torch.testing.assert_close(compiled.potential, eager.potential)


def test_slots():
    def add(x):
        kept.total = kept.total + x

    def count(x):
        kept.calls += 1

    kept, compiled = Slotted(torch.zeros(2)), compile(add)
    for _ in range(3):
        compiled(torch.ones(2))
    compile(count)(torch.ones(2))
    assert kept.total.tolist() == [3, 3] and kept.calls == 1


def test_items_are_set_and_removed():
    def fn(batch):
        batch["y"] = batch.pop("x") * 2
        return batch

    compiled = compile(fn)
    for x in torch.randn(2, 3):
        batch = {"x": x}
        assert compiled(batch) is batch
        torch.testing.assert_close(batch, {"y": x * 2})


def test_a_parameter_made_in_the_call_is_refused():
    def fn(x):
        module.weight = nn.Parameter(torch.ones_like(x))
        return module.weight * x

    module = nn.Module()
    with pytest.raises(CaptureError):
        compile(fn)(rand(2))
    assert not list(module.parameters())


def test_what_a_backward_assigns_is_not_replayed_by_the_forward():
    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, memory):
            ctx.memory = memory
            return x * 2

        @staticmethod
        def backward(ctx, g):
            ctx.memory.owner = "backward"
            return g * 2, None

    with pytest.raises(CaptureError, match=r"Noting\.backward changes"):
        compile(lambda x, memory: Noting.apply(x, memory))(rand(2), Memory())
