"""Eager PyTorch as the oracle for what a call raises, prints, logs and warns of."""

import contextlib
import copy
import io
import logging
import math
import re
import traceback
import warnings

import pytest
import torch

import tritongrad
from support import oracle

log = logging.getLogger("tritongrad_tests.events")
log.propagate = False


def steps(length=12, nan_at=None):
    """Multiples of a quarter, so that sums of them print alike on every target."""
    xs = (torch.arange(length * 6.0).view(length, 2, 3) % 5 - 1) / 4
    if nan_at is not None:
        xs[nan_at, 1, 2] = math.nan
    return (xs.requires_grad_(),)


def cases(quick, slow):
    return [*quick, *(pytest.param(x, marks=pytest.mark.slow) for x in slow)]


class _Lines(logging.Handler):
    def emit(self, record):
        print(
            record.levelname, record.pathname, record.lineno, record.funcName, self.format(record)
        )


def _show(message, category, filename, lineno, *_):
    print(category.__name__, filename, lineno, message)


def _described(error):
    if error is None:
        return None
    cause, context = _described(error.__cause__), _described(error.__context__)
    return type(error), str(error), repr(vars(error)), cause, context


def outcome(fn, args):
    """What the call and its backward show, in order; the error; and the results and gradients."""
    args, handler = copy.deepcopy(args), _Lines()
    log.addHandler(handler)
    text, raised, values = io.StringIO(), None, []
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        try:
            with warnings.catch_warnings(action="always"):
                warnings.showwarning = _show
                values.append(result := fn(*args))
                if isinstance(result, torch.Tensor) and result.requires_grad:
                    result.square().sum().backward()
                    values += (x.grad for x in args if isinstance(x, torch.Tensor))
        except Exception as error:
            if isinstance(error, tritongrad.CaptureError):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            lines = [(x.name, x.lineno) for x in frames if "/test_" in x.filename]
            raised = _described(error), lines
        finally:
            log.removeHandler(handler)
    return text.getvalue(), raised, values


def agree(target, fn, *calls, loops=None, **options):
    """Returns what eager shows and raises on each call. `loops` is how many must stay loops."""
    compiled, seen = target.compile(fn, **options), []
    for number, args in enumerate(calls):
        expected, actual = outcome(fn, args), outcome(compiled, args)
        assert actual[:2] == expected[:2], f"call {number}:\n{actual[:2]}\n{expected[:2]}"
        for ours, theirs in zip(actual[2], expected[2], strict=True):
            oracle.assert_same(ours, theirs, f"call {number}")
        seen.append(expected[:2])
    if loops is not None:
        report = tritongrad.explain(compiled, *calls[0])
        assert not report.unrolled, report.unrolled
        assert len(re.findall(r"= (scan|while) ", report.stages["capture"])) >= loops
        assert all(x.schedule != "stepped" for x in report.schedules), str(report)
    return seen
