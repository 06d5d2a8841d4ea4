"""Capture leaves the process as it was, and other threads and debuggers go on working meanwhile."""

import contextlib
import inspect
import io
import json
import logging
import pdb
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support import process_state
from support.targets import Target, rand
from tritongrad.frontend.aten import argument_errors

REFERENCE = Target("reference")


@pytest.mark.slow
def test_importing_and_capturing_change_nothing_in_a_fresh_process():
    changes = json.loads(subprocess.check_output([sys.executable, process_state.__file__]))
    assert changes.pop("planted") == ["torch.Tensor.planted", "warning filters"]
    assert changes == {step: [] for step in process_state.STEPS if step != "planted"}


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="autograd has a thread for each real GPU")
def test_a_forked_child_can_train_after_its_parent_has():
    script = """
import os, torch, tritongrad
x, fn = torch.ones(3, requires_grad=True), tritongrad.compile(torch.sin, target="reference")
fn(x).sum().backward()
if not os.fork():
    fn(x).sum().backward()
    os._exit(0)
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_another_thread_notices_nothing_of_a_capture(monkeypatch, caplog):
    logger, seen = logging.getLogger("torch._subclasses.fake_tensor"), []
    monkeypatch.setattr(logger, "handlers", [caplog.handler])

    def bystander():
        warnings.filterwarnings("error", "a filter that is added meanwhile")
        warnings.warn("a warning", stacklevel=1)
        logger.error("a record")
        x, calls = torch.tensor(0.75, requires_grad=True), []
        rounded = process_state.Round.apply(x)
        checkpoint(lambda y: calls.append(y) or y.exp(), rounded, use_reentrant=False).backward()
        torch.testing.assert_close(x.grad, torch.tensor(1.0).exp())
        return len(calls), torch.is_anomaly_enabled(), sys.gettrace(), sys.getprofile()

    def in_the_midst(*args):  # of the step that silences the most
        if not seen:
            seen.append(pool.submit(bystander).result())
        return real(*args)

    real = argument_errors._real
    monkeypatch.setattr(argument_errors, "_real", in_the_midst)
    with (
        ThreadPoolExecutor(1) as pool,
        torch.autograd.set_detect_anomaly(True),
        pytest.warns(UserWarning, match="a warning"),
    ):
        REFERENCE.compile(process_state.busy)(rand(5, 3))
        assert any("added meanwhile" in str(pattern) for _, pattern, *_ in warnings.filters)
    assert seen == [(2, True, sys.gettrace(), None)]
    assert "a record" in caplog.text


def recurrence(xs):
    h, gain = xs[0], 0.5
    for x in xs:
        h = torch.tanh(h * gain + x)
        if h.sum() > 0:
            h = torch.distributions.Normal(h, 1.0, validate_args=False).log_prob(x)
    return h


def line_of(text):
    lines, first = inspect.getsourcelines(recurrence)
    return first + next(i for i, line in enumerate(lines) if text in line)


DEBUGGERS = {"settrace": {}}
if sys.version_info >= (3, 14):
    DEBUGGERS["monitoring"] = {"backend": "monitoring"}


def debugged(commands, call, backend):
    """What `call()` returns under pdb, which gets these commands, and what pdb prints."""
    typed, printed = io.StringIO("\n".join([*commands, *["continue"] * 9])), io.StringIO()
    options = {"nosigint": True, "readrc": False, **DEBUGGERS[backend]}
    debugger, before = pdb.Pdb(stdin=typed, stdout=printed, **options), sys.gettrace()
    try:
        return debugger.runcall(call), printed.getvalue()
    finally:
        debugger.clear_all_breaks()
        sys.settrace(before)


@pytest.mark.parametrize("backend", DEBUGGERS)
@pytest.mark.parametrize("is_profiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_breakpoint_in_a_loop_stops_during_capture(backend, is_profiled):
    compiled, xs = REFERENCE.compile(recurrence), rand(6, 3)
    commands = [
        *(f"tbreak {__file__}:{line_of('torch.tanh')}", "continue"),
        *("p ('stopped', gain, tuple(x.shape))", "p h", "next", "p ('stepped', h.ndim)"),
        *(f"tbreak {__file__}:{line_of('return h')}", "continue", "p 'at', 'the', 'end'"),
    ]
    profiler = torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], with_stack=True
    )
    with profiler if is_profiled else contextlib.nullcontext():
        result, printed = debugged(commands, lambda: compiled(xs), backend)
    assert "('stopped', 0.5, (3,))" in printed and "('stepped', 1)" in printed
    assert "('at', 'the', 'end')" in printed
    torch.testing.assert_close(result, recurrence(xs))


@pytest.mark.parametrize("backend", DEBUGGERS)
def test_the_first_call_can_be_made_at_a_debuggers_prompt(backend):
    compiled, xs, results = REFERENCE.compile(recurrence), rand(6, 3), []

    def stop(compiled=compiled, xs=xs, results=results):
        return None

    debugged(["!results.append(compiled(xs))"], stop, backend)
    torch.testing.assert_close(results, [recurrence(xs)])


def test_a_coverage_tool_sees_every_line_of_the_function():
    lines, before = set(), sys.gettrace()

    def trace(frame, event, _):
        if frame.f_code.co_filename != __file__:
            return None
        lines.add(frame.f_lineno if event == "line" else None)
        return trace

    compiled, xs = REFERENCE.compile(recurrence), rand(6, 3)
    sys.settrace(trace)
    try:
        compiled(xs)
        assert sys.gettrace() is trace
    finally:
        sys.settrace(before)
    assert lines >= {*range(line_of("h, gain"), line_of("return h") + 1)}
