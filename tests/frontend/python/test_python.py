"""Python's own control flow is captured as the IR's."""

import importlib.util
import io
import linecache
import re
import time

import pytest
import torch
from torch import nn

import tritongrad
from support import oracle
from support.samples.python_programs import PROGRAMS
from support.targets import leaf, rand
from tritongrad import CaptureError, FallbackWarning
from tritongrad.driver.call_to_programs import take_snapshot
from tritongrad.frontend.capture import capture


def captured(fn, *args):
    return tritongrad.explain(tritongrad.compile(fn, target="reference"), *args).stages


def count_loops(fn, *args):
    return len(re.findall(r"= (scan|while) ", captured(fn, *args)["capture"]))


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_eager(target, name):
    calls = [(rand(6, 3), rand(3)) for _ in range(8 if target.name == "reference" else 3)]
    target.agree(PROGRAMS[name][0], *calls)


@pytest.mark.parametrize("name", PROGRAMS)
def test_loops_stay_loops(name):
    fn, count = PROGRAMS[name]
    assert count_loops(fn, rand(6, 3), rand(3)) == count


@pytest.mark.parametrize("checkpoint", ["state", "sqrt", 2])
@pytest.mark.parametrize("name", ["search_with_for_else", "columns", "trajectory_of_a_while"])
def test_checkpoint_policies_apply_to_python_loops(name, checkpoint):
    fn, args = PROGRAMS[name][0], (rand(6, 3), rand(3))
    oracle.agree(
        lambda fn: tritongrad.compile(
            fn, target="reference", fullgraph=True, checkpoint=checkpoint
        ),
        fn,
        args,
    )


@pytest.mark.parametrize("name", ["while_true_with_a_return", "trajectory_of_a_while"])
def test_second_derivatives(target, name):
    target.agree(PROGRAMS[name][0], (rand(6, 3), rand(3)), order=2)


def test_reads_and_writes_at_the_index_are_scanned():
    stages = captured(PROGRAMS["columns"][0], rand(6, 3), rand(3))
    assert "gather" in stages["capture"] and "scatter" in stages["capture"]
    assert "gather" not in stages["forward"] and "scatter" not in stages["forward"]


def test_an_index_past_the_end_still_raises(target):
    def fn(xs):
        total = 0
        for t in range(len(xs)):
            total = total + xs[t + 1]
        return total

    if torch.get_default_device().type == "cpu":
        with pytest.raises(IndexError):
            target.compile(fn)(rand(4, 3))
    else:
        assert "check_index" in captured(fn, rand(4, 3))["forward"]


def test_a_variable_that_no_trip_has_set_raises():
    def fn(x):
        while x.sum() > 1:
            x = last = x / 2
        return last

    compiled = tritongrad.compile(fn, fullgraph=True)
    assert compiled(torch.tensor([3.0])) == 0.75
    with pytest.raises(IndexError, match="`last` is read before it is set"):
        compiled(torch.tensor([0.5]))


def test_a_short_constant_range_unrolls_and_a_long_one_does_not():
    def fn(x):
        for _ in range(3):
            x = x.sin()
        for _ in range(100):
            x = x.cos()
        return x

    assert count_loops(fn, rand(3)) == 1


def test_python_values_decide_at_compile_time():
    def fn(x, mode, extra=None):
        if mode == "sine" and extra is None:
            return x.sin()
        return x @ extra

    assert "cond" not in captured(fn, rand(3), "sine")["capture"]


@pytest.mark.slow_kernels
def test_a_loop_over_modules_unrolls_inside_a_loop_over_time(target):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.cells = nn.ModuleList([nn.LSTMCell(3, 3), nn.LSTMCell(3, 3)])

        def forward(self, xs):
            states, ys = [(xs.new_zeros(2, 3),) * 2 for _ in self.cells], []
            for x in xs:
                for i, cell in enumerate(self.cells):
                    states[i] = cell(x, states[i])
                    x = states[i][0]
                ys.append(x)
            return torch.stack(ys)

    model, xs = Stack().double(), rand(5, 2, 3)
    target.agree(model, (xs,))
    assert count_loops(model, xs) == 1


@pytest.mark.slow_kernels
@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu", "batch_first": True}),
        (nn.RNN, {"num_layers": 2}),
    ],
)
def test_torchs_recurrent_layers_are_loops(target, layer, options):
    model, xs = layer(3, 4, **options).double(), rand(5, 2, 3)
    state = torch.utils._pytree.tree_map(lambda x: rand(*x.shape), model(xs)[1])
    target.agree(model, (xs, state), *[(xs,)] * (target.name == "reference"))
    assert count_loops(model, xs) == model.num_layers * (1 + model.bidirectional)


LOG, HISTORY = io.StringIO(), []


def writes_a_file(x):
    for row in x:
        LOG.write("row")
        x = x + row
    return x


def reads_the_clock(x):
    return x * time.time()


def advances_an_iterator(x):
    scales = iter([0.5, 0.25, 0.125, 0.125])
    while x.sum() > 1:
        x = x * next(scales)
    return x


def adds_to_a_set(x):
    seen = set()
    if x.sum() > 0:
        seen.add("negative")
    return x * len(seen)


def keeps_a_history(x):
    while x.sum() > 1:
        x = x / 2
        HISTORY.append(x)
    return x


def differs_by_branch(x):
    name = "a" if x.sum() > 0 else x
    return x * len(name)


def swallows_the_refusal(x):
    try:
        if x.sum() > 0:
            LOG.write("positive")
    except Exception:
        x = x * 0
    return x


@pytest.mark.parametrize(
    ("fn", "line"),
    [
        (writes_a_file, "LOG.write"),
        (reads_the_clock, "time.time()"),
        (advances_an_iterator, "while x"),
        (adds_to_a_set, "if x"),
        (keeps_a_history, "HISTORY"),
        (differs_by_branch, '"a" if'),
        (swallows_the_refusal, "LOG.write"),
    ],
)
def test_what_cannot_be_staged_is_refused_with_its_line(fn, line, capsys):
    x, written = torch.ones(3), (LOG.getvalue(), len(HISTORY))
    with pytest.raises(CaptureError, match=re.escape(line)):
        tritongrad.compile(fn, fullgraph=True)(x)
    assert (LOG.getvalue(), len(HISTORY)) == written and not capsys.readouterr().out
    with pytest.warns(FallbackWarning):
        tritongrad.compile(fn)(x)


def grows_until_an_unrolled_break(xs):
    for k in range(3):
        xs = torch.cat([xs, xs])
        if xs[k, 0] > 0:
            break
    return xs


def changes_after_a_peeled_break(xs):
    h = None
    for x in xs:
        h = x if h is None else x[:, None] * x
        if x[0] > 0:
            break
    return h


def finally_reads_after_a_break(xs):
    total = 0
    for x in xs:
        h = xs
        try:
            if x[0] > 0:
                break
            h = x
        finally:
            total = total + h.sum()
    return total


@pytest.mark.parametrize(
    "fn", [grows_until_an_unrolled_break, changes_after_a_peeled_break, finally_reads_after_a_break]
)
def test_a_variable_whose_shape_a_break_decides_cannot_be_read(fn):
    xs = torch.ones(6, 3)
    with pytest.raises(CaptureError, match="one structure, shape and dtype"):
        tritongrad.compile(fn, fullgraph=True)(xs)
    with pytest.warns(FallbackWarning):
        assert torch.equal(tritongrad.compile(fn)(xs), fn(xs))


def test_the_users_own_exception_in_a_loop_propagates():
    def fn(xs):
        for x in xs:
            xs = xs + {}["missing"] * x
        return xs

    with pytest.raises(KeyError, match="missing"):
        tritongrad.compile(fn, fullgraph=True)(rand(4, 3))


SOURCE = "def halve(x):\n    while x.sum() > 1:\n        x = x / 2\n    return x\n"


def test_a_notebooks_cell_is_source(monkeypatch):
    name, scope = "<ipython-input-3-0a1b>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (0, None, SOURCE.splitlines(True), name))
    exec(compile(SOURCE, name, "exec"), scope)
    assert tritongrad.compile(scope["halve"], fullgraph=True)(leaf([3.0])) == 0.75


def test_code_with_no_source_is_traced_as_it_is():
    scope = {}
    exec(SOURCE + "def total(xs):\n    return sum(x for x in xs)\n", scope)
    assert tritongrad.compile(scope["total"], fullgraph=True)(torch.ones(3)) == 3
    with pytest.raises(CaptureError, match="source"):
        tritongrad.compile(scope["halve"], fullgraph=True)(leaf([3.0]))


def test_a_file_that_was_edited_since_its_import_is_not_believed(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def scale(x, twice):\n    if twice:\n        x = x * 2\n    return x\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(path.read_text().replace("x * 2", "x + 2"))
    with pytest.warns(RuntimeWarning, match="`scale` does not match its source") as warned:
        assert tritongrad.compile(module.scale, fullgraph=True)(torch.tensor(5.0), True) == 10
        report = tritongrad.explain(module.scale, torch.tensor(5.0), True)
    assert warned[0].filename == str(path)
    assert [(where.line, "does not match" in why) for where, why in report.downgrades] == [
        (1, True)
    ]


def test_two_lambdas_on_one_line():
    first, second = (lambda x: x if x > 0 else x * 2), (lambda x: x if x > 0 else x * 3)
    results = [tritongrad.compile(fn, fullgraph=True)(leaf(-1.0)) for fn in (first, second)]
    assert results == [-2, -3]


def test_capture_notes_the_loops_that_it_unrolls():
    def fn(xs, weights):
        for _ in range(3):
            xs = xs.sin()
        for w in weights:
            xs = xs * w
        for i in range(len(xs)):
            xs = xs + xs.new_ones(i + 1).sum()
        for x in xs:  # this one is staged
            xs = xs + x
        for name in ("no", "torch"):
            name.upper()
        return xs

    args = torch.ones(10, 2), [torch.ones(2), torch.ones(2)]
    unrolled = capture(fn, args, {}, take_snapshot(fn, args, {}), "auto").unrolled
    causes = {at.line - fn.__code__.co_firstlineno: cause for at, cause in unrolled}
    assert causes.keys() == {1, 3, 5}
    assert "literal range" in causes[1] and "`list`" in causes[3]
