"""A loop that reads its own history stays a loop, however the history is kept."""

import inspect

import pytest

from support import growing_tensors, histories
from support.targets import Target, rand

REFERENCE = Target("reference")


def programs_of(module):
    return [x for _, x in inspect.getmembers(module, inspect.isfunction)]


PROGRAMS = programs_of(histories) + programs_of(growing_tensors)
WAITING = "attention", "cache", "statistics", "long_window", "all_but"
PROGRAMS = [x for x in PROGRAMS if not x.__name__.startswith(WAITING)]


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_it_is_a_loop_and_agrees_with_eager(program):
    args = rand(20, 3), rand(3)
    REFERENCE.agree(program, args)
    assert not REFERENCE.explain(program, *args).unrolled
