"""For programs that use autograd's API inside a compiled function."""

import pytest

from support.targets import Target, rand
from tritongrad.driver.call_to_programs import take_snapshot
from tritongrad.frontend.capture import capture

REFERENCE = Target("reference")
STEPS = 10  # more than a literal range that is unrolled


def arguments(steps=STEPS, requires_grad=True):
    """The `w` and `xs` that most of the programs take."""
    return [x.detach().requires_grad_(requires_grad) for x in (rand(3), rand(steps, 3))]


def energy(w, x):
    return (w * x).sin().sum() + 0.1 * w.square().sum()


def lost_loops(fn, *args):
    """The reasons for which loops over time were unrolled."""
    reasons = (x[1] for x in capture(fn, args, {}, take_snapshot(fn, args, {}), "auto").unrolled)
    return [why for why in reasons if not why.startswith(("it runs over", "it is a literal"))]


def named(*programs, quick=1):
    """The arguments of `parametrize`. All but the first `quick` programs are in the slow tier."""
    marks = [() if i < quick else pytest.mark.slow for i in range(len(programs))]
    cases = [pytest.param(f, marks=m, id=f.__name__) for f, m in zip(programs, marks, strict=True)]
    return {"argnames": "fn", "argvalues": cases}
