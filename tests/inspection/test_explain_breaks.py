"""`explain` and `compare` on a call that cannot be captured whole."""

import inspect
import logging
import random
import time

import pytest
import torch
from torch import nn

import tritongrad
from support.samples.broken_programs import cell, scan
from support.targets import rand
from tritongrad import CaptureError

history = []


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(3).double(), 0
        self.layers = nn.ModuleList([nn.Tanh(), nn.Tanh()])

    def forward(self, xs):
        history.append(time.time())  # break
        self.calls += random.randrange(1, 5)
        print("hello")
        logging.getLogger("explained").warning("hello")
        xs.detach().mul_(0.5)
        h = scan(self.norm(xs))
        count = int((xs > 0).sum())
        names = "a" * count  # break
        for layer in self.layers:  # python
            h = layer(h)
        for x in xs:  # python
            h = cell(h, x)
            history.append(h.numpy(force=True))  # break
        while h.abs().max() > 0.01:
            h = h / 2
        return h, names, peak(h)


def peak(h):
    return h.detach().numpy().max()  # break


def marked(comment):
    lines = inspect.getsourcelines(inspect.getmodule(Model))[0]
    return [i for i, line in enumerate(lines, 1) if line.endswith(f"# {comment}\n")]


def test_explain_lists_every_break_and_loop_and_changes_nothing(capsys, caplog):
    model, xs = Model(), rand(6, 3)
    before = xs.clone(), model.norm.running_mean.clone(), random.getstate()
    report = tritongrad.explain(tritongrad.compile(model, target="triton:sm_90"), xs)
    torch.testing.assert_close((xs, model.norm.running_mean), before[:2])
    assert not history and not model.calls and random.getstate() == before[2]
    assert capsys.readouterr().out == "" and "hello" not in caplog.text

    assert sorted(at.line for at, _ in report.breaks) == marked("break"), report
    assert sorted(at.line for at, _ in report.unrolled) == marked("python")
    assert [x.direction for x in report.schedules] == ["forward", "backward"] * 2
    assert len(report.kernels) == len(report.launches) >= 4 and report.target == "triton:sm_90"
    assert {"capture", "capture.2"} <= report.stages.keys()
    assert report.saved_bytes == sum(x.nbytes for x in report.saved) > 0
    assert (
        "with 4 breaks and 2 compiled loops" in str(report) and "4 breaks" in report._repr_html_()
    )


def fails_late(xs):
    return scan(xs) * time.time() ** 0


def test_explain_raises_under_fullgraph_and_what_eager_would():
    with pytest.raises(CaptureError, match="time"):
        tritongrad.explain(tritongrad.compile(fails_late, fullgraph=True), rand(5, 3))
    with pytest.raises(KeyError):
        tritongrad.explain(lambda x: {}[time.time()], rand(3))
    assert tritongrad.explain(torch.sin, rand(3)).breaks == []


def test_explain_leaves_torchs_settings_and_the_list_of_a_bound_method():
    def fn(x):
        add(time.time())
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float16)

    add, dtype = (times := []).append, torch.get_default_dtype()
    assert tritongrad.explain(fn, rand(3)).breaks
    assert not times and torch.is_grad_enabled() and torch.get_default_dtype() == dtype


def test_explain_does_not_advance_a_generator():
    batches = (rand(5, 3) for _ in range(2))
    report = tritongrad.explain(lambda batches: scan(next(batches)), batches)
    assert len(report.breaks) == 1 and "cannot be copied" in " ".join(str(report).split())
    assert len([*batches]) == 2


@pytest.mark.slow
def test_the_page_has_the_breaks_and_the_loops(tmp_path):
    tritongrad.explain(fails_late, rand(5, 3)).save(path := tmp_path / "report.html")
    assert "would call `time`" in path.read_text() and "forward_scan_0" in path.read_text()
    tritongrad.explain(lambda x: x * time.time(), rand(3)).save(path)
    assert "no compiled loop" in path.read_text()


@pytest.mark.slow
def test_compare_judges_the_compiled_loops():
    found = tritongrad.compare(tritongrad.compile(fails_late, target="reference"), rand(5, 3))
    assert found and "gradient of xs" in found.rows
