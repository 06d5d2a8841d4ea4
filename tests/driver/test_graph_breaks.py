"""A call that cannot be captured whole runs in Python, with each of its loops compiled."""

import copy
import inspect
import pickle
import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tritongrad
from support import oracle
from support.samples import broken_programs as programs
from support.samples.broken_programs import cell, note, scan
from support.targets import rand
from tritongrad import CaptureError, FallbackWarning, OptionError, RecompileWarning
from tritongrad.driver import call_to_programs
from tritongrad.frontend.trace import long_backwards

CASES = {name[5:]: fn for name, fn in vars(programs).items() if name.startswith("case_")}
QUICK = "temporaries_and_a_stack", "closure_assigns", "refused_header", "gradient_of_a_state"
EXPECTS_FALLBACK = pytest.mark.filterwarnings("ignore::tritongrad.FallbackWarning")


def compile(fn, **options):
    return tritongrad.compile(fn, target="reference", **options)


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return next(first + i for i, line in enumerate(lines) if text in line)


def compiled_sites(compiled):
    return [site for site in compiled._partial.sites.values() if site.has_graphs]


def with_events(fn):
    def call(*args):
        programs.EVENTS.clear()
        return fn(*args), [*programs.EVENTS]

    return call


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_a_broken_program_acts_as_eager_does(name):
    fn = CASES[name]
    compiled = compile(fn)
    calls = [(rand(n, 3),) for n in (10, 10, 12)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        oracle.agree(lambda _: with_events(compiled), with_events(fn), *calls)
    assert [x.category for x in caught] == [FallbackWarning], [str(x.message) for x in caught]
    obstacles = [x.obstacle for x in compiled._partial.sites.values()]
    assert len(compiled_sites(compiled)) == programs.LOOPS.get(fn.__name__, 1), obstacles


def broken(xs):
    note()
    return scan(xs)


@pytest.mark.slow_kernels
@EXPECTS_FALLBACK
def test_the_loop_runs_in_kernels_with_its_second_derivative(target):
    compiled = tritongrad.compile(broken, target=target.name)
    oracle.agree(lambda _: compiled, broken, [rand(9, 3)], order=2)
    assert len(compiled_sites(compiled)) == 1


def test_the_one_warning_has_the_line_and_the_compiled_loops():
    def fn(xs):
        for x in xs[:4]:
            note()
            xs = xs + scan(xs, x)
        return xs

    compiled = compile(fn)
    with pytest.warns(FallbackWarning) as caught:
        for _ in range(3):
            compiled(rand(5, 3))
    (message,) = (str(x.message) for x in caught)
    assert f"{__file__}:{line_of(fn, 'note()')}: `note` is marked" in message
    assert f"broken_programs.py:{line_of(scan, 'for x')}: for x in xs" in message
    assert f"loop at {__file__}:{line_of(fn, 'for x')} is not compiled" in message


@pytest.mark.slow
def test_lengths_cost_two_graphs_and_no_second_warning():
    def fn(xs):
        steps = len(xs)
        note()
        out, h = xs.new_zeros(steps, 3), 0
        for t in range(steps):
            out[t] = h = cell(h, xs[t])
        return out

    compiled = compile(fn)
    with pytest.warns(FallbackWarning) as caught:
        oracle.agree(lambda _: compiled, fn, *([rand(n, 3)] for n in range(5, 18)))
    assert len(caught) == 1 and compiled_sites(compiled)[0].compiled._compiles == 2


@EXPECTS_FALLBACK
def test_a_loop_that_keeps_needing_new_graphs_is_given_up():
    def fn(xs, name):
        note()
        for x in xs:
            xs = xs + x * len(name)
        return xs

    compiled, xs = compile(fn), torch.ones(4, 1)
    with pytest.warns(RecompileWarning, match="whenever `name` changes") as caught:
        for n in range(12):
            assert torch.equal(compiled(xs, "a" * n), fn(xs, "a" * n))
    assert [x.category for x in caught].count(RecompileWarning) == 1
    assert compiled_sites(compiled)[0].compiled._compiles == 5  # the first was only rehearsed


@EXPECTS_FALLBACK
def test_code_that_reaches_no_loop_runs_as_the_original():
    def leaf(codes):
        codes.append(sys._getframe().f_code)

    def fn(xs, codes, loops):
        note()
        leaf(codes)
        return maybe_scan(xs, loops)

    def maybe_scan(xs, loops):
        return scan(xs) if loops else xs

    compiled, codes, xs = compile(fn), [], torch.ones(5, 1)
    for _ in range(40):
        compiled(xs, codes, False)
    assert sum(x is not leaf.__code__ for x in codes) == 6  # calls 1, 2, 4, 8, 16 and 32
    for _ in range(30):
        compiled(xs, codes, True)
    assert compiled_sites(compiled) and codes[-1] is leaf.__code__


@pytest.mark.slow
@EXPECTS_FALLBACK
def test_an_error_in_a_compiled_loop_has_eagers_effects_and_traceback(capsys):
    def fn(xs, seen):
        note()
        for x in xs:
            print("step")
            seen.append(x + 1)
            if x.sum() < 0:
                raise KeyError("negative")

    def observe(call):
        with pytest.raises(KeyError, match="negative") as raised:
            call(torch.tensor([1.0, 2, 3, -1, 5]), seen := [])
        frame = traceback.extract_tb(raised.tb)[-1]
        return seen, capsys.readouterr().out, frame.name, frame.lineno

    compiled = compile(fn)
    compiled(torch.ones(5), []), compiled(torch.ones(5), [])
    assert compiled_sites(compiled) and capsys.readouterr().out == "step\n" * 10
    assert observe(compiled) == observe(fn)


@pytest.mark.slow
@EXPECTS_FALLBACK
def test_threads_share_one_graph():
    compiled, batches = compile(broken), [rand(6, 3) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close([*pool.map(compiled, batches)], [*map(broken, batches)])
    assert [x.compiled._compiles for x in compiled_sites(compiled)] == [1]


@pytest.mark.slow
@EXPECTS_FALLBACK
def test_a_call_that_takes_a_refused_branch_keeps_its_loop():
    def fn(xs):
        if xs.sum() > 0:
            note()
        return scan(xs)

    compiled = compile(fn)
    oracle.agree(lambda _: compiled, fn, *([rand(n, 3).abs().detach()] for n in (5, 6)))
    assert compiled_sites(compiled) and compiled._compiles == 1


@pytest.mark.slow
@EXPECTS_FALLBACK
def test_a_compiled_loop_makes_as_many_calls_whatever_its_length():
    def torch_ops(n):
        compiled = tritongrad.compile(programs.case_temporaries_and_a_stack, target="cpu")
        compiled(xs := rand(n, 3)), compiled(xs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(xs)
        return len(profile.events())

    assert torch_ops(20) == torch_ops(40)


def test_a_bug_in_a_loop_is_reported(monkeypatch):
    monkeypatch.setattr(call_to_programs, "load", None)
    with pytest.warns(FallbackWarning) as caught:
        oracle.agree(compile, broken, [rand(5, 3)])
    assert "tritongrad has a bug" in str(caught[-1].message)


class Marked(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return x * self.gain

    @tritongrad.disable
    def method(self, x):
        return x * self.gain

    @tritongrad.disable
    @staticmethod
    def static(x):
        return x


@pytest.mark.parametrize(
    "name, make",
    [
        ("Marked.method", lambda: Marked().method),
        ("Marked.static", lambda: Marked().static),
        ("Marked.forward", lambda: tritongrad.disable(Marked())),
        ("sin", lambda: tritongrad.disable(torch.sin)),
    ],
)
def test_disable_is_an_error_that_names_it_under_fullgraph(name, make):
    def fn(x):
        try:
            return marked(x)
        except Exception:
            return x

    marked = make()
    assert marked(torch.zeros(3)).shape == (3,)
    with pytest.raises(CaptureError, match=f"{name}` is marked with tritongrad.disable") as raised:
        compile(fn, fullgraph=True)(torch.ones(3))
    assert raised.value.location.line == line_of(fn, "marked(x)")


def test_a_disabled_module_can_be_copied_and_saved():
    module = tritongrad.disable(Marked())
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        other.gain.data.zero_()
        assert not other(torch.ones(3)).any() and module(torch.ones(3)).all()
    with pytest.raises(OptionError, match="takes a function or a module"):
        tritongrad.disable(Marked)


@pytest.mark.slow
def test_disable_is_a_break_under_torch_compile():
    programs.EVENTS.clear()
    compiled = torch.compile(lambda x: (note("once"), x.sin())[1], backend="eager")
    compiled(torch.ones(3)), compiled(torch.ones(3))
    assert programs.EVENTS == ["once"] * 2


class Iterated(torch.autograd.Function):
    forward = staticmethod(lambda ctx, xs: scan(xs))

    @staticmethod
    def backward(ctx, gradient):
        for _ in range(10):
            gradient = gradient.sin() if gradient.sum() > 0 else gradient.cos()
        return gradient.expand(5, 3)


@pytest.mark.slow
def test_a_backward_that_is_long_to_trace_is_a_break_unless_fullgraph(monkeypatch):
    monkeypatch.setattr(long_backwards, "_MOST_CALLS", 1)
    compiled = compile(fn := lambda xs: Iterated.apply(xs))
    with pytest.warns(FallbackWarning, match="(?s)custom backward would take very long.*for x in"):
        oracle.agree(lambda _: compiled, fn, [rand(5, 3)])
    assert len(compiled_sites(compiled)) == 1
    oracle.agree(lambda fn: compile(fn, fullgraph=True), fn, [rand(5, 3)])
