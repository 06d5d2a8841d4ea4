"""`explain`, and TRITONGRAD_DUMP."""

import torch
from torch import nn

import tritongrad
from support import kernel_audit, programs
from support.targets import TRITON, rand

ARGS = programs.arguments(programs.lstm, 3, 20, 16)


def test_the_report_says_what_then_runs():
    with kernel_audit.watch() as audit:
        report = TRITON.explain(programs.lstm, *ARGS)
    assert not audit.launches and not audit.torch_ops
    compiled, cotangent, saved = (
        TRITON.compile(programs.lstm),
        torch.ones(3, 20, 16).double(),
        [],
    )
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
    assert "forward scan at" in str(report) and "resident" in str(report)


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
    assert {path.read_text() for path in files} == expected
