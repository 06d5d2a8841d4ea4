"""`explain`, and TRITONGRAD_DUMP."""

import gc
import re
import runpy
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import tritongrad
from support import kernel_audit
from support.samples import programs
from support.targets import TRITON, rand

ARGS = programs.arguments(programs.lstm, 3, 20, 16)


def test_the_report_says_what_then_runs():
    with kernel_audit.watch() as audit:
        report = TRITON.explain(programs.lstm, *ARGS)
    assert not audit.launches and not audit.torch_ops
    compiled, cotangent, saved = (TRITON.compile(programs.lstm), torch.ones(3, 20, 16).double(), [])
    with kernel_audit.watch() as audit:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            y = compiled(*ARGS)
        torch.autograd.grad(y, ARGS, cotangent)
    assert [(x.name, x.grid[0]) for x in report.launches] == [
        (x.name, x.grid[0]) for x in audit.launches
    ]
    assert len(report.library_calls) == audit.torch_ops.total() == 4
    assert report.saved_bytes == sum(
        x.nbytes for x in saved if all(x.data_ptr() != arg.data_ptr() for arg in ARGS)
    )
    assert all(f"def {name}(" in source for name, source in report.kernels.items())


def test_the_stages_are_in_order():
    stages = list(TRITON.explain(programs.lstm, *ARGS).stages)
    passes = [
        "capture",
        "linearize",
        "disconnect_recompute",
        "insert_accumulators",
        "forward",
        "transpose",
        "backward.sink_sums",
    ]
    assert [stage for stage in stages if stage in passes] == passes


def test_library_calls_externs_and_host_loops():
    def fn(x, conv):
        return tritongrad.scan(lambda h, row: ((h + row).i0(), None), x[0], conv(x))[0]

    report = TRITON.explain(fn, torch.randn(2, 5), conv=nn.Conv1d(2, 2, 1))
    assert report.library_calls == ["aten.convolution.default", "aten.convolution_backward.default"]
    assert "aten.i0.default" in report.externs
    assert report.launches[0].in_host_loop and report.host_reads == 0


def test_it_uses_the_options_of_a_compiled_function():
    for target in ("reference", "triton:sm_80"):
        report = tritongrad.explain(tritongrad.compile(nn.Tanh(), target=target), rand(3))
        assert report.target == target and bool(report.launches) == (target != "reference")


def test_the_dump_folder_has_the_same_as_numbered_files(tmp_path, monkeypatch):
    report = TRITON.explain(programs.lstm, *ARGS)
    monkeypatch.setenv("TRITONGRAD_DUMP", str(tmp_path / "dump"))
    y = TRITON.compile(programs.lstm)(*ARGS)
    torch.autograd.grad(y, ARGS, torch.ones_like(y))
    files = sorted(path for path in (tmp_path / "dump").rglob("*") if path.is_file())
    assert files[0].name.endswith("00_capture.ir")
    expected = {*report.stages.values(), *report.kernels.values(), *report.host.values()}
    low = [path for path in files if path.suffix in (".hostir", ".kernelir")]
    assert {path.read_text() for path in files if path not in low} == expected
    assert [path.name[3:] for path in low if path.suffix == ".hostir"] == [
        "forward.hostir",
        "backward.hostir",
    ]
    assert [path.stem[3:] for path in low if path.suffix == ".kernelir"] == [*report.kernels]


def gated(xs, w):
    h, states = torch.zeros_like(xs[0]), []
    for x in xs:
        gate = torch.sigmoid(x + h @ w)
        h = gate * h + (1 - gate) * torch.tanh(x)
        states.append(h)
    return torch.stack(states)


def summary(fn, *args, **options):
    """With lines counted from the function's first, and on one line each."""
    text = str(tritongrad.explain(tritongrad.compile(fn, **options), *args))
    first = fn.__code__.co_firstlineno
    text = re.sub(r"(\S*test_explain.py:|line )(\d+)", lambda m: f"@{int(m[2]) - first}", text)
    return re.sub(r" +", " ", text.replace("\n" + " " * 15, " ")).splitlines()


GATED = torch.randn(50, 8, 32), torch.randn(32, 32, requires_grad=True)


def test_the_manual_shows_the_real_summary(tmp_path, capsys):
    page = (Path(__file__).parents[2] / "docs" / "inspecting.md").read_text()
    page = page.partition("## Explaining a call")[2]
    code, output = re.search(r"```python\n(.*?)```\n\n```text\n(.*?)```", page, re.DOTALL).groups()
    (tmp_path / "example.py").write_text(code)
    runpy.run_path(str(tmp_path / "example.py"))
    assert capsys.readouterr().out == output


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target": "reference"}, [" forward interpreted", " taped h 50 KiB, gate (@3) 50 KiB"]),
        ({"target": "cpu"}, [" backward resident, as its rows are independent"]),
        ({"checkpoint": "state"}, [" recomputed gate (@3), matmul (@3), tanh (@4)"]),
        ({"checkpoint": 5}, [" taped checkpoints 5 KiB", "saved 5 KiB: the loops' tapes"]),
    ],
    ids=str,
)
def test_the_summary_follows_the_options(options, expected):
    lines = summary(gated, *GATED, **options)
    assert [line for line in lines if line in expected] == expected, lines


@pytest.mark.parametrize("checkpoint", ["auto", "sqrt"])
def test_symbolic_sizes_are_measured_on_the_call(checkpoint):
    compiled = tritongrad.compile(gated, target="reference", dynamic=True, checkpoint=checkpoint)
    report, saved = tritongrad.explain(compiled, *GATED), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(*GATED)
    assert "[any number of iterations]" in str(report) and "%n: i64" in report.stages["capture"]
    assert not any(x.per_trip for x in report.saved)
    # Sizes do not count. Nor do the arguments, of which a small one may be saved as a copy.
    tensors = [x.nbytes for x in saved if x.ndim and not any(map(x.equal, GATED))]
    assert [x.nbytes for x in report.saved if x.nbytes > 8] == tensors


def test_the_summary_names_unrolled_loops_host_reads_and_externs():
    def fn(x, scales):
        for scale in scales:
            x = x * scale
        while x.sum() < 100:
            for _ in range(20):
                x = x + x.sin()
        return x.lgamma()

    lines = summary(fn, rand(4), [2.0, 3.0], target="triton")
    assert lines[2] == "@1 for scale in scales: [2 iterations]"
    assert lines[3].startswith(" unrolled as ")
    assert "@3 while x.sum() < 100: [the data decides its trip count]" in lines
    inner = lines[lines.index("@4 for _ in range(20): [20 iterations]") :]
    assert inner[1] == " forward inside the kernel around it"
    assert " taped cos (@5) 640 B per iteration" in inner
    assert "host reads 1: the trip count at @3" in lines
    assert any(x.startswith("extern ops 2: aten.lgamma.default at @6") for x in lines)


def test_a_deep_model_still_fits_one_screen():
    layers = nn.Sequential(*(x for _ in range(12) for x in (nn.Linear(4, 4), nn.LayerNorm(4))))
    lines = str(tritongrad.explain(layers, torch.randn(2, 4))).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 100


def test_the_summary_says_when_there_is_no_backward():
    assert summary(gated, GATED[0], GATED[1].detach())[-1].startswith("saved nothing: no result")


def test_a_report_does_not_keep_the_arguments_alive():
    x = torch.randn(3, requires_grad=True)
    report, reference = tritongrad.explain(lambda x: x.sin(), x), weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None and report.launches
