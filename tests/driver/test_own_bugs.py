"""A bug of the compiler's is loud, and every step down from the best code is listed."""

import contextlib
import warnings

import pytest
import torch

import tritongrad
from tritongrad.frontend import retries
from tritongrad.frontend.aten import dispatch
from tritongrad.frontend.intercept import dynamic_indexing
from tritongrad.frontend.python.control import statements
from tritongrad.frontend.python.values import abstract_values
from tritongrad.frontend.trace import sizes
from tritongrad.passes import manager

XS = torch.linspace(-1, 1, 36).reshape(12, 3)


def recurrence(xs):
    h = torch.zeros_like(xs[0])
    for t in range(len(xs)):
        h = torch.tanh(h + xs[t])
    return h


def compile(fn, **options):
    return tritongrad.compile(fn, target="reference", **options)


PLACES = {
    "in a loop's body": (dynamic_indexing, "select"),
    "in symbolic sizes": (sizes.Sizes, "_polynomial"),
    "after a body": (abstract_values, "join"),
    "in an operator's rule": (dispatch.DispatchCapture, "apply_rule"),
    "in a pass": (manager, "verify"),
}


@pytest.fixture(params=PLACES)
def plant(request, monkeypatch):
    def plant(kind):
        def broken(*args, **kwargs):
            raise kind("planted")

        monkeypatch.setattr(*PLACES[request.param], broken)

    return plant


@pytest.mark.parametrize("kind", [AssertionError, TypeError, RuntimeError, KeyError])
def test_a_bug_is_raised_under_fullgraph(plant, kind):
    plant(kind)
    with pytest.raises(tritongrad.InternalError, match=r"has a bug.*planted") as raised:
        compile(recurrence, fullgraph=True, dynamic=True)(XS)
    assert type(raised.value.__cause__) is kind


def test_a_bug_warns_that_it_is_ours_and_runs_eagerly(plant):
    plant(AssertionError)
    with pytest.warns(tritongrad.FallbackWarning, match="tritongrad has a bug"):
        assert torch.equal(compile(recurrence, dynamic=True)(XS), recurrence(XS))


def test_a_slip_in_code_that_acts_for_the_program_is_ours(monkeypatch):
    slip = eval("lambda self: self.misspelled", vars(statements))
    monkeypatch.setattr(statements.Flow, "_clear", slip)
    with pytest.raises(tritongrad.InternalError, match="misspelled"):
        compile(recurrence, fullgraph=True)(XS)


def with_a_handler(xs):
    try:
        return recurrence(xs)
    except Exception:
        return xs[0]


def with_a_manager(xs):
    with contextlib.suppress(Exception):
        return recurrence(xs)
    return xs[0]


def with_a_bare_handler(xs):
    try:
        return recurrence(xs)
    except:  # noqa: E722
        raise ValueError("the recurrence has failed") from None


@pytest.mark.parametrize("fn", [with_a_handler, with_a_manager, with_a_bare_handler])
def test_a_bug_that_the_program_catches_is_still_loud(plant, fn):
    plant(KeyError)
    with pytest.raises(tritongrad.InternalError, match=r"has a bug.*planted"):
        compile(fn, fullgraph=True, dynamic=True)(XS)
    with pytest.warns(tritongrad.FallbackWarning, match="tritongrad has a bug"):
        assert torch.equal(compile(fn, dynamic=True)(XS), recurrence(XS))


def test_a_bug_that_code_without_source_catches_is_still_loud(monkeypatch):
    scope = {"__name__": "typed_at_a_prompt"}
    exec("def fn(x):\n try: return x.sin()\n except Exception: return x", scope)
    monkeypatch.setattr(dispatch.DispatchCapture, "apply_rule", lambda *args: 1 / 0)
    with pytest.raises(tritongrad.InternalError, match="ZeroDivisionError"):
        compile(scope["fn"], fullgraph=True)(XS)


def test_a_bare_handler_does_not_keep_capture_from_starting_over():
    def fn(a, b):
        try:
            return a + b
        except:  # noqa: E722
            return a

    assert torch.equal(compile(fn, fullgraph=True, dynamic=True)(XS, XS + 1), XS + (XS + 1))


def test_what_torch_cannot_decide_reaches_no_handler():
    def fn(xs):
        ys = []
        while len(ys) < 3 + (xs.sum() > 1):
            ys.append(xs[0])
        stacked = torch.stack(ys)
        try:
            return xs * (2 if stacked.squeeze().ndim == 2 else 3)
        except RuntimeError:
            return xs

    with warnings.catch_warnings(action="ignore", category=tritongrad.FallbackWarning):
        assert torch.equal(compile(fn)(XS), 2 * XS)


def test_an_error_of_the_programs_own_manager_is_not_called_a_bug():
    class Closed(contextlib.AbstractContextManager):
        def __enter__(self):
            raise ValueError("closed")

        def __exit__(self, *raised):
            pass

    def fn(xs):
        try:
            with Closed():
                return xs
        except ValueError:
            return -xs

    assert torch.equal(compile(fn, fullgraph=True)(XS), -XS)


def test_a_fault_of_the_program_is_raised_as_eager_raises_it_with_no_warning():
    def fn(xs):
        return recurrence(xs) @ xs

    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        compile(fn)(XS)


def test_a_line_that_fails_only_in_capture_warns_with_that_line():
    def fn(xs):
        return xs * {True: 2.0}[not hasattr(xs + 1, "fake_mode")]

    with pytest.warns(tritongrad.FallbackWarning, match="(?s)works eagerly.*KeyError.*hasattr"):
        assert torch.equal(compile(fn)(XS), 2 * XS)


def test_starting_over_with_nothing_learned_ends(monkeypatch):
    def start_over(*args):
        raise retries.StartOver

    monkeypatch.setattr(dynamic_indexing, "select", start_over)
    with pytest.raises(tritongrad.InternalError, match="learned nothing"):
        compile(recurrence, fullgraph=True)(XS)


def test_giving_up_is_announced_and_spares_other_kinds_of_call():
    def fn(xs, mode):
        return xs * xs.tolist()[0][0] if mode else xs * 2

    compiled = compile(fn)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for mode in range(1, 12):
            assert torch.equal(compiled(XS, mode), -XS)
    assert "differ in `mode`, and is not tried" in str(caught[-1].message)
    assert torch.equal(compiled(XS, mode=0), 2 * XS)  # a warning would fail the test


def test_explain_lists_sizes_that_could_not_be_symbolic():
    def fn(xs):
        return xs + _gap(xs)

    report = tritongrad.explain(compile(fn, dynamic=True), XS)
    ((location, what),) = report.downgrades
    assert what.startswith("all sizes are constant, as LookupError")
    assert location.file == __file__ and "downgrades" in str(report)
    assert not tritongrad.explain(compile(recurrence, dynamic=True), XS).downgrades


def test_explain_lists_a_while_in_a_generator_if_it_calls_torch():
    def states(x):
        names = ["a", "b"]
        while names:
            names.pop()
        while len(x):
            yield (x := x[1:]).sum()

    ((location, why),) = tritongrad.explain(compile(lambda xs: [*states(xs)]), XS).unrolled
    assert location.line == states.__code__.co_firstlineno + 4 and "generator" in why


@torch.library.custom_op("tritongrad_tests::gap", mutates_args=())
def _gap(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@_gap.register_fake
def _(x):
    if isinstance(x.shape[0], torch.SymInt):
        raise LookupError("only constant sizes")
    return torch.empty_like(x)
