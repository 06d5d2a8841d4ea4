"""A call compiles forward and backward before it runs, to the programs that `explain` describes."""

import dataclasses
import gc
import pickle
import threading
import weakref

import pytest
import torch

import tritongrad
from support.targets import Target, rand
from tritongrad import FallbackWarning
from tritongrad.driver import program_store
from tritongrad.runtime import cache, toolchain
from tritongrad.targets.c import CTarget
from tritongrad.targets.triton import TritonTarget

CPU = Target("cpu")


def cell(xs, w):
    h, ys = xs[0], []
    for x in xs:
        ys.append(h := (h * w + x).tanh())
    return torch.stack(ys)


def coupled(xs, w):
    """One tile holds all of `h`, so its kernels have a limit on a symbolic width."""
    h = xs[0]
    for x in xs:
        h = (h * w + x).softmax(0)
    return h


@pytest.fixture
def made(monkeypatch):
    """Each program that is compiled."""
    found, make = [], program_store.compile_program
    monkeypatch.setattr(
        program_store, "compile_program", lambda *a: found.append(make(*a)) or found[-1]
    )
    return found


@pytest.fixture
def ran(monkeypatch):
    """Each program that is called. No Triton kernel is launched, so its results are garbage."""
    found, load = [], TritonTarget.load

    def recording(target, program, binary):
        run = load(target, program, binary)
        return lambda *args: found.append(program) or run(*args)

    monkeypatch.setattr(TritonTarget, "load", recording)
    monkeypatch.setattr("tritongrad.runtime.launch.Launcher._launch", lambda *args: None)
    return found


LOSSES = {
    "sum": torch.sum,
    "mean": torch.mean,
    "row sums": lambda y: y.sum(1).square().sum(),
    "transposed": lambda y: y.T.contiguous().square().sum(),
}


def test_one_backward_is_compiled_with_forward_and_serves_every_loss(made):
    compiled, args = CPU.compile(cell), (rand(4, 3), rand(3))
    compiled(*args)
    assert [x.function.name for x in made] == ["forward", "backward"]
    for loss in LOSSES.values():
        found, expected = (torch.autograd.grad(loss(f(*args)), args) for f in (compiled, cell))
        torch.testing.assert_close(found, expected)
    assert len(made) == 2


def test_a_call_without_gradients_compiles_no_backward(made, ran):
    compiled = Target("triton").compile(cell)
    with torch.no_grad():
        compiled(rand(4, 3), rand(3))
    compiled(torch.ones(4, 3), torch.ones(3))
    assert len(made) == 2 and made == ran


def assert_explains_what_runs(compiled, args, made, ran):
    before = tritongrad.explain(compiled, *args)
    ran.clear()
    result = compiled(*args)
    count = len(made)
    (result[0] if isinstance(result, tuple) else result).sum().backward()
    assert len(made) == count, "backward compiled a program"
    for report in (before, tritongrad.explain(compiled, *args)):
        assert [*report.host.values()] == [x.sources.host for x in ran]
        assert report.kernels == {**ran[0].sources.kernels, **ran[1].sources.kernels}


def product(x, y):
    return x * y


CALLS = {
    "dense": lambda: (cell, rand(4, 3), rand(3)),
    "a transposed parameter": lambda: (cell, rand(3, 4).T.detach().requires_grad_(), rand(3)),
    "a small slice, which is copied": lambda: (product, torch.ones(4, 6)[:, ::2], rand(4, 3)),
    "a large slice": lambda: (product, torch.ones(999, 60)[:, ::2], rand(999, 30)),
    "an input that is returned": lambda: (lambda x, w: (x * w, w), rand(3), rand(3)),
}


@pytest.mark.parametrize("name", CALLS)
def test_explain_describes_the_programs_that_run(name, made, ran):
    fn, *args = CALLS[name]()
    assert_explains_what_runs(Target("triton").compile(fn), args, made, ran)


def test_explain_follows_sizes_that_earlier_calls_made_symbolic(made, ran):
    compiled = Target("triton").compile(coupled)
    for width in (3, 5, 100):
        assert_explains_what_runs(compiled, (rand(4, width), rand(width)), made, ran)
    assert compiled._compiles == 2 and [n for _, n in ran[1].limits] == [128]


def test_explain_makes_no_size_symbolic():
    compiled = Target("reference").compile(torch.sin)
    tritongrad.explain(compiled, rand(3))
    compiled(rand(4))
    assert not compiled._entries[0].graph.captured.symbolic


def failing_backward(monkeypatch, fails=lambda: True):
    emit = CTarget.emit

    def planted(target, program):
        assert program.name != "backward" or not fails(), "planted"
        return emit(target, program)

    monkeypatch.setattr(CTarget, "emit", planted)


def test_a_backward_that_does_not_compile_makes_the_call_eager(monkeypatch):
    def fn(x, count):
        return x.sin() * count.add_(1).clone()

    failing_backward(monkeypatch)
    x, count = rand(3), torch.ones(())
    with pytest.warns(FallbackWarning, match="planted"):
        tritongrad.compile(fn)(x, count).sum().backward()
    assert count == 2 and torch.equal(x.grad, 2 * x.cos())


def test_so_does_one_for_a_larger_size(monkeypatch, ran):
    compiled = tritongrad.compile(coupled, target="triton", dynamic=True)
    compiled(rand(4, 3), rand(3))
    args, attempts = (rand(4, 100), rand(100)), []
    monkeypatch.setattr(TritonTarget, "compile", lambda *a: attempts.append(a) or 1 / 0)
    with pytest.warns(FallbackWarning, match="ZeroDivisionError"):
        results = [compiled(*args) for _ in range(2)]
    torch.testing.assert_close(results, [coupled(*args)] * 2)
    assert len(attempts) == 1


class ForwardOnly(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)


@pytest.mark.filterwarnings("ignore::tritongrad.FallbackWarning")
@pytest.mark.parametrize("fn", [ForwardOnly.apply, lambda x: torch.igamma(x.exp(), x.exp())])
def test_an_op_with_no_derivative_fails_only_in_backward(fn):
    y = tritongrad.compile(lambda x: fn(x))(x := rand(3))
    torch.testing.assert_close(y, fn(x))
    with pytest.raises(NotImplementedError):
        y.sum().backward()


def test_forward_and_backward_are_built_at_the_same_time(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITONGRAD_CACHE_DIR", str(tmp_path))
    both, build = threading.Barrier(2, timeout=60), toolchain.Toolchain.build
    monkeypatch.setattr(toolchain.Toolchain, "build", lambda *a: (both.wait(), build(*a))[1])
    CPU.agree(torch.sin, [rand(3)])
    assert len([*cache.directory().glob("*.so")]) == 2


def test_a_compiled_program_is_plain_data(made):
    CPU.compile(cell)(*(args := (rand(4, 3), rand(3))))
    forward = pickle.loads(pickle.dumps(made[0]))
    assert dataclasses.asdict(forward.sources) == dataclasses.asdict(made[0].sources)
    target = tritongrad.targets.choose("cpu", args[0].device, tritongrad.tuning.Tuning())
    run = target.load(forward, *target.compile([forward]))
    torch.testing.assert_close(run(*args)[0], cell(*args))


def test_the_store_is_bounded_and_goes_with_its_function(monkeypatch):
    monkeypatch.setattr(program_store, "_PROGRAMS_KEPT", 2)
    compiled, x = Target("reference").compile(lambda x: (x.sin(), x.cos())), rand(3)
    for i, slope in enumerate([x.cos(), -x.sin()] * 2):
        torch.testing.assert_close(torch.autograd.grad(compiled(x)[i % 2].sum(), x), (slope,))
    compiler = weakref.ref(compiled._entries[0].graph.compiled.compiler)
    assert len(compiler().store) == 2
    del compiled
    gc.collect()
    assert compiler() is None
