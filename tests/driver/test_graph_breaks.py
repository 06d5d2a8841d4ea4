"""A call that cannot be captured whole runs in Python, with each of its loops compiled."""

import warnings

import pytest

import tritongrad
from support import oracle
from support.samples import broken_programs as programs
from support.targets import rand
from tritongrad import FallbackWarning

CASES = {name[5:]: fn for name, fn in vars(programs).items() if name.startswith("case_")}


def compiled_sites(compiled):
    return [site for site in compiled._partial.sites.values() if site.has_graphs]


def with_events(fn):
    def call(*args):
        programs.EVENTS.clear()
        return fn(*args), [*programs.EVENTS]

    return call


@pytest.mark.parametrize("name", CASES)
def test_a_broken_program_acts_as_eager_does(name):
    fn = CASES[name]
    compiled = tritongrad.compile(fn, target="reference")
    calls = [(rand(n, 3),) for n in (10, 10, 12)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        oracle.agree(lambda _: with_events(compiled), with_events(fn), *calls)
    assert [x.category for x in caught] == [FallbackWarning], [str(x.message) for x in caught]
    obstacles = [x.obstacle for x in compiled._partial.sites.values()]
    assert len(compiled_sites(compiled)) == programs.LOOPS.get(fn.__name__, 1), obstacles
