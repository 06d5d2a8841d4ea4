"""What people do with a module: train it, copy it, save it, cast it, share it among processes."""

import copy
import inspect
import io
import os

import pytest
import torch
from torch import distributed, nn

import tritongrad
from support import oracle
from support.targets import rand


class Recurrent(nn.Module):
    """A language model whose two tables are one tensor."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(5, 4), nn.GRUCell(4, 4)
        self.read_out = nn.Linear(4, 5)
        self.read_out.weight = self.embed.weight
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens):
        self.calls += 1
        xs = self.embed(tokens)
        _, hs = tritongrad.scan(lambda h, x: (self.cell(x, h),) * 2, torch.zeros_like(xs[0]), xs)
        return self.read_out(hs)


def batches(count=3):
    return torch.randint(5, (count, 4, 4), generator=torch.Generator().manual_seed(0))


def loss_of(model, tokens):
    return nn.functional.cross_entropy(model(tokens[:-1]).flatten(0, 1), tokens[1:].flatten())


def train(model, data, optimizer=torch.optim.Adam):
    optimizer = optimizer(model.parameters(), lr=0.1)
    for tokens in data:

        def closure(tokens=tokens):
            optimizer.zero_grad()
            loss = loss_of(model, tokens)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            return loss

        optimizer.step(closure)
    return model.state_dict()


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda *args, lr: torch.optim.SGD(*args, lr, momentum=0.9, nesterov=True, foreach=True),
        lambda *args, lr: torch.optim.AdamW(*args, lr, fused=True),
        lambda *args, lr: torch.optim.LBFGS(*args, lr, max_iter=2),
    ],
    ids=["sgd", "adamw", "lbfgs"],
)
def test_an_optimizer_trains_to_eagers_weights(target, optimizer):
    model, data = Recurrent().double(), batches(2)
    compiled = target.compile(copy.deepcopy(model))
    torch.testing.assert_close(train(compiled, data, optimizer), train(model, data, optimizer))


def test_weights_that_are_tied_and_then_untied(target):
    model, tokens = Recurrent().double(), batches()[0]
    compiled = target.compile(model)
    for _ in range(2):
        found = [
            torch.autograd.grad(loss_of(m, tokens), [*m.parameters()]) for m in (compiled, model)
        ]
        torch.testing.assert_close(*found)
        model.read_out.weight = nn.Parameter(model.embed.weight.detach() * 2)


def test_gradients_accumulate_and_a_graph_is_retained(target):
    model, tokens = Recurrent().double(), batches()[0]
    compiled = target.compile(copy.deepcopy(model))
    for module in (model, compiled):
        loss = loss_of(module, tokens)
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (compiled, model)))


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("assign", [False, True])
def test_a_loaded_state_dict_takes_effect(assign):
    compiled, other = tritongrad.compile(Recurrent(), fullgraph=True), Recurrent()
    compiled(tokens := batches()[0])
    compiled.load_state_dict(reloaded(other.state_dict()), assign=assign)
    oracle.assert_same(compiled(tokens), other(tokens), "output")
    assert compiled.calls == other.calls == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_of_a_module_that_has_run_trains_by_itself(duplicate):
    model = Recurrent().double()
    compiled = tritongrad.compile(model, fullgraph=True)
    train(compiled, batches(1))
    twin, before = duplicate(compiled), copy.deepcopy(model.state_dict())
    trained = train(twin, batches())
    assert twin.read_out.weight is twin.embed.weight
    torch.testing.assert_close(model.state_dict(), before)
    torch.testing.assert_close(trained, train(model, batches()))


def test_a_compiled_submodule_is_cast_and_copied_with_its_parent():
    model, tokens = nn.Sequential(Recurrent(), nn.Tanh()), batches()[0]
    parent = nn.Sequential(tritongrad.compile(copy.deepcopy(model[0]), fullgraph=True), nn.Tanh())
    parent(tokens)
    assert list(parent.state_dict()) == list(model.state_dict())
    for module in (parent.double(), copy.deepcopy(parent)):
        oracle.assert_same(module(tokens), model.double()(tokens), "output")


def test_a_compiled_module_keeps_its_name_and_signature():
    compiled = tritongrad.compile(Recurrent())
    assert type(compiled).__name__ == "Recurrent" and repr(compiled).startswith("CompiledRecurrent")
    assert list(inspect.signature(compiled.forward).parameters) == ["tokens"]


def test_each_grad_mode_in_turn(target):
    model, tokens = Recurrent(), batches()[0]
    compiled = target.compile(copy.deepcopy(model))
    for mode in (torch.inference_mode, torch.enable_grad, torch.no_grad):
        with mode():
            actual, expected = compiled(tokens), model(tokens)
        oracle.assert_same(actual, expected, mode.__name__)
        assert actual.requires_grad == expected.requires_grad
        assert actual.is_inference() == expected.is_inference()
    assert compiled.calls == 3


def test_autocast_around_a_loop(target):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

        def forward(self, xs):
            return tritongrad.scan(lambda h, x: (self.norm(self.layer(h) + x), None), xs[0], xs)[0]

    def casting(module):
        return torch.autocast(torch.get_default_device().type, torch.bfloat16)(module.__call__)

    model, xs = Net(), rand(3, 2, 4, dtype=torch.float32)
    found = []
    for module in (target.compile(model), model):
        y = casting(module)(xs)
        found.append([y, *torch.autograd.grad(y[:, 0].sum(), [xs, *model.parameters()])])
    for actual, expected in zip(*found, strict=True):
        oracle.assert_same(actual, expected, "under autocast", oracle.TOLERANCE[torch.bfloat16])


def test_an_empty_batch(target):
    target.agree(Recurrent(), (torch.zeros(3, 0, dtype=torch.int64),), (batches()[0].T,))


def test_hooks_on_parameters_see_their_gradients():
    model, seen = tritongrad.compile(Recurrent(), fullgraph=True), []
    model.embed.weight.register_hook(seen.append)
    loss_of(model, batches()[0]).backward()
    torch.testing.assert_close(seen, [model.embed.weight.grad])


def train_one_share(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    torch.manual_seed(rank)  # the first process's weights are sent to the second
    model = tritongrad.compile(Recurrent().double(), fullgraph=True)
    train(nn.parallel.DistributedDataParallel(model), batches().chunk(2, -1)[rank])
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_train_to_the_weights_of_one(tmp_path):
    torch.multiprocessing.spawn(train_one_share, (tmp_path,), nprocs=2)
    torch.manual_seed(0)
    expected = train(Recurrent().double(), batches())
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
