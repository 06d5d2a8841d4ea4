"""A lookup's gradient stays (indices, rows)."""

import copy

import pytest
import torch
from torch import nn

import tritongrad
from support import kernel_audit
from support.targets import TRITON, rand
from tritongrad import cond, scan, while_loop


def sentences():
    return torch.tensor([[5, 5, 2, 5], [2, 1, 1, 2], [4, 2, 5, 4], [1, 3, 2, 1]])


class Reader(nn.Module):
    def __init__(self, style, rows=7, sparse=False):
        super().__init__()
        self.style = style
        self.table = nn.Embedding(rows, 3, padding_idx=2, sparse=sparse, dtype=torch.float64)

    def look_up(self, h, step):
        return cond(step.sum() > 7, lambda: torch.tanh(h + self.table(step)), lambda: h * 0.5)

    def forward(self, tokens, n):
        h = self.table.weight.new_ones(4, 3)
        if self.style == "branch":
            return self.look_up(h, tokens[0]) + self.look_up(h, tokens[1])

        def first(n, h):
            body = lambda i, h: (i + 1, self.look_up(h, tokens[i]))  # noqa: E731
            return while_loop(lambda i, h: i < n, body, (0, h))[1]

        if self.style == "ragged":
            return scan(lambda h, k: (first(k, h), None), h, torch.arange(2) + n - 1)[0]
        return first(n, h) @ self.table.weight[:5].T if self.style == "tied" else first(n, h)


STYLES = ["loop", "branch", "ragged", "tied"]


@pytest.mark.parametrize("style", STYLES)
def test_dense_gradients(target, style):
    target.agree(Reader(style), *[(sentences(), torch.tensor(n)) for n in (4, 0)], order=2)


@pytest.mark.parametrize("style", STYLES[:3])
def test_sparse_adam_takes_the_same_steps(target, style):
    eager = Reader(style, sparse=True)
    twin = copy.deepcopy(eager)
    for model, call in ((eager, eager), (twin, target.compile(twin))):
        optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.1)
        for tokens in (sentences(), sentences().flip(0) + 1):
            optimizer.zero_grad()
            call(tokens, torch.tensor(3)).sum().backward()
            optimizer.step()
    torch.testing.assert_close(twin.table.weight, eager.table.weight)
    torch.testing.assert_close(
        twin.table.weight.grad.coalesce(), eager.table.weight.grad.coalesce()
    )


def test_no_trips_give_no_gradient(target):
    model = Reader("loop", sparse=True)
    for call in (model, target.compile(model)):
        assert not call(sentences(), torch.tensor(0)).requires_grad


def test_a_dense_use_makes_the_gradient_dense(target):
    model = Reader("tied", sparse=True)
    target.agree(model, (sentences(), torch.tensor(4)))
    target.compile(model)(sentences(), torch.tensor(4)).sum().backward()
    assert not model.table.weight.grad.is_sparse


def bytes_moved(model, n):
    with kernel_audit.interpreting() as audit:
        TRITON.compile(model)(sentences(), torch.tensor(n)).sum().backward()
    return sum(launch.bytes_loaded + launch.bytes_stored for launch in audit.launches)


@pytest.mark.parametrize("style", ["loop", "branch"])
def test_a_sparse_gradient_never_touches_the_whole_table(style):
    assert bytes_moved(Reader(style, 7, True), 4) == bytes_moved(Reader(style, 3000, True), 4)


@pytest.mark.parametrize("style", ["loop", "ragged"])
def test_a_dense_gradient_is_one_buffer_filled_in_place(style):
    extra = bytes_moved(Reader(style, 1007), 3) - bytes_moved(Reader(style, 7), 3)
    assert extra == 1000 * 3 * 8


LOOKUPS = {
    "index_select": lambda table, i: table.index_select(1, i).T,
    "gather": lambda table, i: table.gather(0, i[:, None].expand(4, 6)),
    "two_indices": lambda table, i: table[i, i.flip(0)][:, None],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_other_lookups_are_scattered_once_after_the_loop(target, name):
    def fn(table, tokens):
        return scan(lambda h, i: ((h + LOOKUPS[name](table, i)).sin(), None), table[:4], tokens)[0]

    target.agree(fn, (rand(6, 6), sentences()))
    launches = tritongrad.explain(fn, rand(6, 6), sentences()).launches
    assert sum("scatter" in x.name for x in launches) == 1
    assert not any(x.in_host_loop for x in launches)


def test_deterministic_algorithms_use_no_atomics(target):
    torch.use_deterministic_algorithms(True)
    try:
        report = tritongrad.explain(Reader("loop"), sentences(), torch.tensor(4))
        target.agree(Reader("loop"), (sentences(), torch.tensor(4)))
    finally:
        torch.use_deterministic_algorithms(False)
    assert not any("atomic" in source for source in report.kernels.values())
