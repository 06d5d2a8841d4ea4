"""The `tritongrad` command."""

import io
import re
import subprocess
import sys

import pytest
import torch

from tritongrad import ir
from tritongrad.command import check, main
from tritongrad.passes import pipeline
from tritongrad.runtime import cache

MODEL = """\
import torch
import tritongrad

print("loading")


def decay(xs, rate, floor=0.0):
    h = xs[0]
    for x in xs:
        h = torch.tanh(rate.exp() * h + x) + floor
    return h


bounded = tritongrad.compile(decay, target="reference", checkpoint=2)


def inputs():
    return torch.zeros(12, 4), torch.ones(4, requires_grad=True)


def noisy(x):
    x.register_hook(print)


class Net(torch.nn.Linear):
    pass


if __name__ == "__main__":
    raise SystemExit("the script ran")
"""
SQUARE = """\
tritongrad.ir version 1
func @square(%x: f32[2]) {
  %1 = neg %x : f32[2]
  %y = mul %x, %x : f32[2]
  return %y
}
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs it in a folder with some files. Returns its status, its output and its errors."""
    files = {"model.py": MODEL, "square.ir": SQUARE, "typo.py": "def f(:", "exits.py": "exit(3)"}
    for name, text in (files | {"lacking.py": "import a_missing_module"}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(*arguments):
        return main(arguments), *capsys.readouterr()

    yield run
    for name in ("model", "typo", "exits", "lacking", "explained"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["model.py:decay", "f32[12, 4]", "rate=f32"], "decay(xs: f32[12, 4], rate: f32) for cpu"),
        (["model:decay", "*inputs()", "--target", "triton", "floor=1"], "for triton:sm_90"),
        (["model.py:decay", "f32[12].detach()", "torch.ones(())"], "there is no backward"),
        (["model.py:decay", "*inputs()", "--dynamic"], "any number of iterations"),
        (["model.py:bounded", "*inputs()"], "checkpoints 48 B"),
        (["model.py:bounded", "*inputs()", "--checkpoint", "3"], "checkpoints 72 B"),
        (["model.py:Net(3, 5)", "f32[2, 3]"], "weight: f32[5, 3]"),
        (["torch.nn:GRU(2, 2)", "f32[12, 2]"], "command line:1  GRU(2, 2)(f32[12, 2])"),
    ],
    ids=lambda x: " ".join(x) if isinstance(x, list) else "",
)
def test_explain(command, arguments, expected):
    status, output, errors = command("explain", *arguments)
    assert status == 0 and expected in output and "loading" not in output, output + errors


def test_explain_saves_a_page(command, tmp_path):
    assert command("explain", "torch:sin", "f32[2]", "--html", "sin.html")[0] == 0
    assert (tmp_path / "sin.html").read_text().startswith("<!doctype html>")
    status, _, errors = command("explain", "torch:sin", "f32[2]", "--html", "no/sin.html")
    assert status == 1 and "cannot write no/sin.html: No such file" in errors


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("explain model.py", 2, "expected FILE:FUNCTION"),
        ("explain nowhere.py:f", 2, "there is no file or module 'nowhere.py'"),
        ("explain nowhere.at_all:f", 2, "there is no file or module"),
        ("explain model.py:decai", 2, "unknown function 'decai'\nDid you mean 'decay'?"),
        ("explain model.py:decay f32[2]", 2, "decay(xs, rate, floor): missing a required argument"),
        ("explain model.py:decay f33[2]", 2, "name 'f33' is not defined"),
        ("explain model.py:decay f32[2", 2, "cannot evaluate the arguments (f32[2)"),
        ("explain model.py:Net f32[2]", 2, "Net is a class"),
        ("explain model.py:torch.pi", 2, "torch.pi is a float, not a function"),
        ("explain model.py:decay --target gpu", 2, "tritongrad: unknown target 'gpu'\nDid you"),
        ("explain torch:sin f32 --show simplfy", 2, "Did you mean 'simplify'?"),
        ("explain model.py:decay f32[9,2] f32[3]", 1, "model.py:10: RuntimeError: "),
        ("explain torch.nn:Linear(2,2) f32[3]", 1, "command line:1: RuntimeError: "),
        ("explain typo.py:f", 1, 'typo.py", line 1'),
        ("explain lacking.py:f", 1, "lacking.py:1: ModuleNotFoundError"),
        ("explain exits.py:f", 1, "the file exits when it is imported"),
        ("opt nowhere.ir", 2, "cannot read nowhere.ir: No such file"),
        ("opt square.ir --passes simplify,hoisting", 2, "Did you mean 'hoist'?"),
        ("opt model.py", 1, "model.py:1:1: expected 'tritongrad.ir', found 'import'"),
    ],
)
def test_mistakes_get_a_message(command, arguments, status, message):
    found, output, errors = command(*arguments.split())
    assert (found, output) == (status, "") and message in errors, errors


def test_opt_takes_what_explain_shows(command, monkeypatch):
    def show(stage):
        return command("explain", "model.py:decay", "f32[12, 4]", "f32[4]", "--show", stage)[1]

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(show("capture").encode())))
    output = command("opt", "-", "--passes", "simplify,hoist,scan_indexed")[1]
    assert re.sub(r"%\w+", "%", output) == re.sub(r"%\w+", "%", show("scan_indexed"))


@pytest.mark.parametrize("name", pipeline.NAMES)
def test_each_pass_keeps_the_meaning(command, name):
    x, g = torch.tensor([2.0, 3.0]), torch.tensor([1.0, 10.0])
    args, expected = {
        "linearize": ([x, g], [x * x, 2 * x * g]),
        "disconnect_recompute": ([x, g], [x * x, 2 * x * g]),
        "insert_accumulators": ([x, g], [x * x, 2 * x * g]),
        "forward": ([x], [x * x, x]),
        "linear": ([x, g], [2 * x * g]),
        "transpose": ([x, g], [2 * x * g]),
        "backward": ([x, g], [2 * x * g]),
    }.get(name, ([x], [x * x]))
    function = ir.parse(command("opt", "square.ir", "--passes", name)[1])
    torch.testing.assert_close(list(ir.interpret(function, args)), expected)


def test_opt_prints_differences(command):
    lines = command("opt", "square.ir", "--passes", "dead_code", "--diff")[1].splitlines()
    assert [x for x in lines if x[0] != " "] == ["// dead_code", "-   %1 = neg %x : f32[2]"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_opt_reads_a_file_however_it_was_saved(command, tmp_path, encoding):
    text = SQUARE.replace("\n", " // café\r\n").replace("  ", "\t")
    (tmp_path / "saved.ir").write_bytes(text.encode(encoding))
    assert command("opt", "saved.ir") == (0, SQUARE, "")


def test_opt_writes_utf_8_in_any_locale(command, tmp_path, monkeypatch):
    (tmp_path / "greek.ir").write_bytes(text := SQUARE.replace("%x", "%θ").encode())
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert main(["opt", "greek.ir"]) == 0 and written.getvalue() == text


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ("mul %x, %z", "bad.ir:4:16: %z is not defined here\n      %y = mul %x, %z : f32[2]\n"),
        ("mul %x, %z", "f32[2]\n                   ^\n"),
        ("lt %x, %x", "lt at bad.ir:4: results have types (f32[2]), expected (bool[2])"),
    ],
)
def test_opt_points_into_the_file(command, tmp_path, new, message):
    (tmp_path / "bad.ir").write_text(SQUARE.replace("mul %x, %x", new))
    status, _, errors = command("opt", "bad.ir")
    assert status == 1 and message in errors


def test_check_passes_here(command):
    status, output, _ = command("check")
    assert status == 0 and torch.__version__ in output and output.count(" ok: error") >= 2, output


@pytest.mark.slow
def test_check_fails_on_a_wrong_gradient(command, monkeypatch):
    compile = check.tritongrad.compile

    def wrong(fn, **options):
        return compile(lambda xs, w: fn(xs, w + (w - w.detach()) / 100), target="cpu")

    monkeypatch.setattr(check.tritongrad, "compile", wrong)
    status, output, errors = command("check")
    assert status == 1 and "FAILED: error 1e-02" in output and "self-test failed" in errors


@pytest.mark.slow
def test_the_module_clears_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONGRAD_CACHE_DIR", str(tmp_path))
    cache.execute("x = 1", {})
    (tmp_path / "notes.txt").write_text("mine")
    command = [sys.executable, "-m", "tritongrad", "cache", "clear"]
    assert subprocess.check_output(command, text=True) == f"Deleted 1 entry from {tmp_path}\n"
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_refused_line_is_listed_as_a_break(command):
    status, output, _ = command("explain", "model.py:noisy", "f32")
    assert status == 0 and "model.py:22" in output and "register_hook" in output
