"""`squeeze()` of a selection, which drops an axis in eager code only if it has one entry."""

import pytest
import torch
import torch.nn.functional as F

import tritongrad
from support.events import cases
from support.targets import Target, rand

REFERENCE = Target("reference")
NONE, ONE, TWO = (torch.tensor(x) > 0 for x in ([0, 0, 0], [0, 1, 0], [1, 0, 1]))


@pytest.mark.slow
def test_an_index_serves_with_any_number_of_entries():
    cell = torch.nn.GRUCell(4, 4).double().requires_grad_(False)

    def fn(xs, masks):
        h, total = xs[0], 0
        for t in range(len(xs)):
            rows = masks[t].nonzero().squeeze()
            if rows.numel() > 0:
                new = h.clone()
                new[rows] = cell(torch.tanh(xs[t, rows] * 2), h[rows] @ xs[0].T @ xs[0])
                h, total = new, total + F.relu(h[rows]).sum() + h.index_select(0, rows).mean()
                h = h.index_add(0, rows.view(-1), xs[t, rows.flatten()])
        return h, total

    args = rand(9, 3, 4), torch.stack([ONE, NONE, TWO] * 3)
    REFERENCE.agree(fn, args)
    assert not REFERENCE.explain(fn, *args).unrolled


def reads_a_view_after_a_write(x, rows):
    x = x.detach().clone()
    old = x[rows]
    x[rows] = 0.0
    return old.sum()


def writes_through_a_view(x, rows):
    x = x.detach().clone()
    x[rows].mul_(2)
    return x


def carries_it(x, rows):
    h = x[rows]
    while h.abs().sum() > 0.1:
        h = h / 2
    return h.sum(0).sum(0, keepdim=True)


TELLING = {
    "returns": lambda x, rows: x[rows] * 2,
    "prints": lambda x, rows: print(rows) or x,
    "sums_an_axis": lambda x, rows: x[rows].sum(0),
    "takes_a_maximum": lambda x, rows: x[rows].max(0, keepdim=True).values.sum(),
    "asks_the_rank": lambda x, rows: x * rows.ndim,
    "indexes_a_later_axis": lambda x, rows: x[:, rows].softmax(-1).square().sum(),
    "squeezes_that_axis": lambda x, rows: x[: rows.numel()].squeeze(0)[0],
    **{f.__name__: f for f in (reads_a_view_after_a_write, writes_through_a_view, carries_it)},
}


@pytest.mark.parametrize("name", cases([*TELLING][:3], [*TELLING][3:]))
def test_one_entry_is_refused_where_the_function_could_tell(name):
    def fn(x, on):
        return TELLING[name](x, on.nonzero().squeeze())

    compiled, x = REFERENCE.compile(fn), rand(3, 4)
    torch.testing.assert_close(compiled(x, TWO), fn(x, TWO))
    with pytest.raises(tritongrad.CaptureError, match="loses its axis"):
        compiled(x, ONE)


def test_without_fullgraph_that_call_runs_in_python():
    compiled = tritongrad.compile(lambda x, on: x[on].squeeze(), target="reference")
    assert compiled(rand(3, 4), TWO).shape == (2, 4)
    with pytest.warns(tritongrad.FallbackWarning, match="loses its axis"):
        assert compiled(rand(3, 4), ONE).shape == (4,)
