"""A runaway `while` meets the tape limit, on every target and schedule."""

import inspect

import pytest
import torch

import tritongrad
from support.targets import rand
from tritongrad import TapeLimitError, ir, scan, while_loop
from tritongrad.ir import tapes

CPU = torch.device("cpu")


def resident(x, end):
    n = torch.zeros((), dtype=torch.int64)
    while n != end:
        n, x = n + 1, x.sin()
    return x


def single(x, end):
    return while_loop(lambda n, x: n != end, lambda n, x: (n + 1, x.sin() + x.mean()), (0, x))[1]


def stepped(x, end):
    return while_loop(lambda n, x: n != end, lambda n, x: (n + 1, x.sin().digamma()), (0, x))[1]


def around_a_loop(x, end):
    def inner(x):
        return scan(lambda h, _: (h.sin(), None), x, None, length=2)[0]

    return while_loop(lambda n, x: n != end, lambda n, x: (n + 1, inner(x)), (0, x))[1]


def line_of_while(fn):
    lines, first = inspect.getsourcelines(fn)
    return next((first + i, line.strip()) for i, line in enumerate(lines) if "while" in line)


COUNTING = """tritongrad.ir version 1
func @count(%go: bool, %end: i64) {
  %n, %stopped, %indices = while %i carries(%going = %go) {
    %next = lt %i, %end : bool
    yield carries(%next) ys(%i)
  } : i64, bool, i64[%n]
  return %indices
}
"""


def test_interpreting_ir_text_has_the_limit_too(monkeypatch):
    monkeypatch.setenv("TRITONGRAD_TAPE_LIMIT", "0.5KB")
    assert len(ir.interpret(ir.parse(COUNTING), [True, 63])[0]) == 64
    with pytest.raises(TapeLimitError, match="after 64 iterations"):
        ir.interpret(ir.parse(COUNTING), [True, 64])


@pytest.mark.parametrize("fn", [resident, single, stepped, around_a_loop])
def test_a_runaway_loop_is_named_and_the_function_still_works(target, monkeypatch, fn):
    monkeypatch.setenv("TRITONGRAD_TAPE_LIMIT", "0.5KB")
    compiled, x = target.compile(fn), rand(4)
    with pytest.raises(TapeLimitError) as caught:
        compiled(x, torch.tensor(-1))
    message, (number, line) = str(caught.value), line_of_while(fn)
    assert message.startswith(f"{__file__}:{number}: ") and line in message
    assert all(word in message for word in ("512 bytes", "max_iterations", "checkpoint"))
    gradients = [torch.autograd.grad(f(x, torch.tensor(2)).sum(), x) for f in (compiled, fn)]
    torch.testing.assert_close(*gradients)
    if target.name == "triton" and fn is not around_a_loop:
        report = tritongrad.explain(compiled, x, torch.tensor(2))
        assert report.schedules[0].schedule == fn.__name__


@pytest.mark.parametrize("fn", [resident, stepped])
def test_a_tape_may_fill_the_limit_exactly(target, monkeypatch, fn):
    compiled, x = target.compile(fn), rand(4)
    monkeypatch.setenv("TRITONGRAD_TAPE_LIMIT", str(70 * x.nbytes))
    compiled(x, torch.tensor(70))
    with pytest.raises(TapeLimitError, match="after 70 iterations"):
        compiled(x, torch.tensor(71))


@pytest.mark.parametrize("checkpoint", ["sqrt", 4])
def test_a_checkpoint_is_a_remedy(monkeypatch, checkpoint):
    monkeypatch.setenv("TRITONGRAD_TAPE_LIMIT", "2KB")
    x, end = rand(4), torch.tensor(300)
    with pytest.raises(TapeLimitError):
        tritongrad.compile(resident, target="cpu", fullgraph=True)(x, end)
    compiled = tritongrad.compile(resident, target="cpu", fullgraph=True, checkpoint=checkpoint)
    gradients = [torch.autograd.grad(f(x, end).sum(), x) for f in (compiled, resident)]
    torch.testing.assert_close(*gradients)


def test_a_loop_that_needs_no_gradient_has_no_tape(target, monkeypatch):
    monkeypatch.setenv("TRITONGRAD_TAPE_LIMIT", "0")
    target.agree(resident, (torch.randn(4), torch.tensor(9)))


@pytest.mark.parametrize(
    ("groups", "file"),
    [("0::/pod/job", "pod/memory.max"), ("4:memory:/job\n0::/", "memory/memory.limit_in_bytes")],
)
def test_the_default_follows_the_container(tmp_path, monkeypatch, groups, file):
    for name, text in {"groups": groups, "pod/job/memory.max": "max\n", file: "80000\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.delenv("TRITONGRAD_TAPE_LIMIT", raising=False)
    monkeypatch.setattr(tapes, "_GROUPS", tmp_path / "groups")
    monkeypatch.setattr(tapes, "_HIERARCHY", tmp_path)
    monkeypatch.setattr(tapes, "_memory", tapes._memory.__wrapped__)
    assert tapes.limit(CPU) == 10_000


def test_a_limit_that_is_no_size(monkeypatch):
    monkeypatch.setenv("TRITONGRAD_TAPE_LIMIT", "lots")
    with pytest.raises(TapeLimitError, match=r"'lots'\nGive a size"):
        tapes.limit(CPU)
