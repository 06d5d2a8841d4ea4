"""`compare` finds planted faults, raises no false alarm, and leaves what it is given alone."""

import copy
import dataclasses
import functools
import logging
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tritongrad
from support.targets import Target, rand
from tritongrad.command import main
from tritongrad.driver import compiled, graph
from tritongrad.passes.autodiff import derivative_rules

compile = Target("reference").compile


def compare(fn, *args, **kwargs):
    return tritongrad.compare(tritongrad.compile(fn, target="reference"), *args, **kwargs)


def cell(xs, w, unused=None):
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = torch.tanh(h @ w + x)
    return h


def differing(comparison):
    return {name: row.note for name, row in comparison.rows.items() if not row.agrees}


def plant_in_results(monkeypatch, fault):
    run = graph.Graph.__call__
    monkeypatch.setattr(graph.Graph, "__call__", lambda *args: fault(run(*args), *args[1]))


@pytest.fixture
def wrong_derivatives(monkeypatch):
    tangent = derivative_rules.tangent
    monkeypatch.setattr(
        derivative_rules,
        "tangent",
        lambda op, ts: tangent(op, ts) * (1.01 if op.name == "tanh" else 1),
    )


def test_a_right_program_agrees(target):
    found = tritongrad.compare(target.compile(cell), rand(5, 2, 3), w=rand(3, 3), unused=rand(1))
    assert found and found.verdict == "agree", found
    assert list(found.rows) == ["result", *(f"gradient of {x}" for x in ("xs", "w", "unused"))]
    assert found.rows["gradient of unused"].note == "None in both"
    assert None not in (found.eager_seconds, found.compiled_seconds, found.compilation_seconds)


def test_the_timed_runs_do_not_compile_again_and_again(monkeypatch):
    model, graphs, make = nn.Linear(3, 3), [], graph.Graph.__init__
    model.optimizer = torch.optim.Adam(model.parameters())  # its copies fit no earlier guard
    monkeypatch.setattr(graph.Graph, "__init__", lambda *args: graphs.append(make(*args)))
    assert compare(model, torch.randn(3)) and 1 <= len(graphs) <= 2


def test_a_wrong_derivative_is_found(wrong_derivatives):
    found = compare(cell, rand(5, 2, 3), rand(3, 3))
    assert not found and found.verdict == "differ"
    assert list(differing(found)) == ["gradient of xs", "gradient of w"]
    assert found.rows["gradient of w"].error > 1e-3
    assert "DIFFERS" in str(found) and "gradient of xs, and 1 more" in str(found)


FAULTS = {
    "value": (lambda y, x, w: y + 1e-6, "result", ""),
    "nan": (lambda y, x, w: y + torch.nan, "result", "NaN or infinity in different places"),
    "dtype": (lambda y, x, w: y.float(), "result", "torch.float32 compiled"),
    "shape": (lambda y, x, w: y[None], "result", "shape [1, 3] compiled, but shape [3]"),
    "detached": (lambda y, x, w: y.detach(), "result", "does not require grad compiled"),
    "zeros": (lambda y, x, w: y + 0 * w, "gradient of w", "zeros compiled, but None eagerly"),
    "write": (lambda y, x, w: [w.data.add_(1), y][1], "w afterwards", ""),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_each_kind_of_fault_is_named(kind, monkeypatch):
    fault, name, note = FAULTS[kind]
    plant_in_results(monkeypatch, fault)
    found = compare(lambda x, w: x.sin() + w.detach(), rand(3), rand(3))
    assert found.verdict == "differ" and differing(found)[name].startswith(note)


COUNTS = torch.zeros(2)


@dataclasses.dataclass
class Output:
    loss: torch.Tensor
    steps: int


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm, self.last = nn.Linear(3, 3), nn.BatchNorm1d(3), None
        self.lock, self.log = threading.Lock(), logging.getLogger(__name__)

    def forward(self, x):
        COUNTS.add_(1)
        self.last = self.norm(self.mix(x.mul_(2)))
        return Output(self.last.sin().sum(), 1)


@pytest.mark.parametrize("way", ["module", "method", "closure", "compiled inside"])
def test_state_is_compared_and_left_alone(way):
    model, source = Stateful(), torch.randn(5, 3, requires_grad=True)
    model.mix.weight.grad, x = torch.ones(3, 3), source * 1
    if way == "compiled inside":
        model.mix = compile(model.mix)
    fn = {"method": model.forward, "closure": lambda x: model(x)}.get(way, model)
    before = copy.deepcopy(model.state_dict())
    found = compare(fn, x)

    assert found, found
    owner = "model" if way == "closure" else "self"
    state = {"x", "COUNTS", f"{owner}.last", f"{owner}.norm.running_mean"}
    wanted = {"result.loss", "result.steps", "gradient of x", f"gradient of {owner}.mix.weight"}
    assert wanted | {f"{name} afterwards" for name in state} <= found.rows.keys()
    assert f"{owner}.mix.weight afterwards" not in found.rows
    assert "cancels" in found.rows[f"gradient of {owner}.mix.bias"].note
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.last is None and not COUNTS.any() and x.equal(source)
    assert model.mix.weight.grad.equal(torch.ones(3, 3)) and model.mix.bias.grad is None
    assert source.grad is None and torch.autograd.grad(x.sum(), source)[0].all()


def test_the_copies_have_the_same_strides_and_share_the_same_memory():
    seen, base = {}, nn.Parameter(torch.randn(4, 6))
    a, b = base.T[1::2], nn.Parameter(base.data[0].expand(2, 6))
    note = seen.__setitem__  # unlike `seen`, this is not copied

    def noting(a, b, again):
        facts = a.stride(), b.stride(), a is again, a.data_ptr() - b.data_ptr(), a.is_leaf, type(b)
        note(a.data_ptr(), facts)

    compare(noting, a, b, a)
    noting(a, b, a)
    assert len(seen) > 1 and len({*seen.values()}) == 1


def test_an_iterator_is_not_used_up_and_what_cannot_be_copied_is_shared():
    class Handle:
        scale = 2

        def __reduce__(self):
            raise TypeError("cannot pickle a handle")

    scales = iter([1, 2])
    compare(lambda x: x * next(scales), rand(3))
    assert next(scales) == 1 and compare(lambda x, handle: x * handle.scale, rand(3), Handle())


def test_a_recurrent_layer_under_autocast_gets_the_tolerance_of_its_matmuls():
    layer = nn.RNN(3, 4)

    def fn(xs):
        with torch.autocast("cpu"):
            return layer(xs)[0].float()

    found = compare(fn, torch.randn(5, 2, 3))
    assert found and found.rows["gradient of layer.weight_hh_l0"].tolerance > 1e-2, found


def test_a_reentrant_checkpoint_has_its_gradients_compared():
    found = compare(lambda x: checkpoint(torch.sin, x, use_reentrant=True), rand(3))
    assert found and not found.rows["gradient of x"].note


def test_random_draws_prove_nothing_and_are_undone():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    x, dropout = torch.randn(50), nn.Dropout()
    before = states()
    found = compare(dropout, x)
    assert not found and found.verdict == "inconclusive" and "random" in found.reason
    compare(lambda x: x * random.random() * np.random.rand(), x)
    assert states() == before and compare(dropout.eval(), x)


def test_chaos_is_not_called_a_fault(monkeypatch):
    def logistic(x):
        for _ in range(200):
            x = 3.9 * x * (1 - x)
        return x

    run = graph.Graph.__call__
    monkeypatch.setattr(graph.Graph, "__call__", lambda self, xs: run(self, [xs[0] * (1 + 1e-7)]))
    found = compare(logistic, torch.rand(20))
    assert found.verdict == "inconclusive" and "rounding" in found.reason


def test_a_call_that_cannot_be_compiled_proves_nothing():
    def fn(x):
        return x * x.detach().unique().sum()

    found = compare(fn, rand(3))
    assert not found and "falls back to eager" in found.reason and ".unique()" in found.reason
    assert "only the compiled run raises" in tritongrad.compare(compile(fn), rand(3)).reason
    assert compare(nn.LazyLinear(2), rand(3)).verdict == "inconclusive"
    assert compare(lambda x: None, rand(3)).verdict == "inconclusive"
    assert "no values" in compare(torch.sin, torch.ones(3, device="meta")).reason


def test_a_partial_is_compared_and_so_are_shapes_and_sets():
    found = compare(functools.partial(lambda x, k: (x * k, x.shape, {k}), k=2), rand(3))
    assert found and [*found.rows] == ["result[0]", "result[1]", "result[2]", "gradient of x"]


def test_it_says_which_side_raises(monkeypatch):
    x, index = rand(3), torch.tensor([3])
    found = compare(lambda x, i: x[i], x, index)
    assert found.verdict == "inconclusive" and "both runs raise" in found.reason
    monkeypatch.setattr(compiled.CompiledFunction, "__call__", lambda self, x, i: x[i - 1])
    assert "only the eager run raises IndexError" in compare(lambda x, i: x[i], x, index).reason
    found = compare(lambda x, i: x[i], x, -index)
    assert found.verdict == "differ" and "only the compiled run raises" in found.reason


def test_a_long_table_keeps_what_differs(monkeypatch):
    plant_in_results(monkeypatch, lambda ys, x: [*ys[:-1], ys[-1] + 1])
    table = str(compare(lambda x: [x * i for i in range(50)], torch.randn(2)))
    assert "result[49]" in table and "9 more agree" in table


def test_the_command(capsys):
    arguments = ["compare", f"{__name__}:cell", "f32[5, 2, 3]", "w=f32[3, 3]", "--target=reference"]
    assert main(arguments) == 0
    out = capsys.readouterr().out
    assert "gradient of w" in out and "zeros" not in out and "Agree" in out
    assert main([*arguments, "--device", "abacus"]) == 2


def test_the_command_fails_on_a_fault(wrong_derivatives, capsys):
    assert main(["compare", "torch.nn:RNN(3, 4)", "f32[5, 2, 3]", "--target=reference"]) == 1
    assert "Differ: " in capsys.readouterr().out
