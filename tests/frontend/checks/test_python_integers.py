"""A Python integer is exact in compiled code too, although the program's have 64 bits."""

import pytest
import torch

import tritongrad
from support.oracle import assert_same
from support.targets import Target, rand

REFERENCE = Target("reference")


def taylor(xs):
    total, factorial = xs[0], 1
    for k, x in enumerate(xs, 1):
        factorial *= k
        total = total + x * (8.0**k / factorial)
    return total


def fibonacci(xs):
    total, a, b = xs[0], 1, 1
    for x in xs:
        a, b = b, 5 * a + 7 * b
        total = total + x * (a / b)
    return total


def weighted(weight):
    def fn(xs):
        total = xs[0]
        for k, x in enumerate(xs, 1):
            total = torch.tanh(total + x * weight(k))
        return total

    return fn


def generator(xs):
    total, state = xs[0], 1
    for x in xs:
        state = (state * 6364136223846793005 + 1) % 2**32
        total = total + x * (state / 2**32)
    return total


OVERFLOWING = {
    "factorial": taylor,
    "recurrence": fibonacci,
    "power": weighted(lambda k: (k**8) ** 2 / 10**22),
    "exponent": weighted(lambda k: 1 / 10**k),
    "shift": weighted(lambda k: (1 << 3 * k) % 7),
    "constant": weighted(lambda k: k * 10**20 % 7),
    "a size's power": lambda xs: xs * (1e29 / len(xs) ** 20),
    "a size as the exponent": lambda xs: xs * (10 ** len(xs) / 10**29),
    "a size times a constant": lambda xs: xs * (len(xs) * 2**60 / 2**63),
}
FITTING = {
    "a short factorial": taylor,
    "negative powers": weighted(lambda k: 2**-k + k**-2),
    "squares": weighted(lambda k: 1 / (k * k)),
    "low bits": generator,
    "a bound that is never reached": weighted(lambda k: k < 10**19),
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_an_integer_that_outgrows_64_bits_is_exact(name):
    REFERENCE.agree(OVERFLOWING[name], *((rand(n, 2),) for n in (3, 4, 30, 5)))


@pytest.mark.parametrize("name", FITTING)
def test_an_integer_that_fits_keeps_its_loop(target, name):
    target.agree(FITTING[name], (rand(12, 2),))
    assert "scan %" in REFERENCE.explain(FITTING[name], rand(12, 2)).stages["capture"]


def test_the_sum_of_a_loops_list_does_not_wrap():
    compiled = REFERENCE.compile(lambda xs: xs * (sum([x.item() for x in xs]) / 2**61))
    assert compiled(torch.full((3,), 2**61))[0] == 3 * 2**61
    with pytest.raises(OverflowError, match="does not fit in 64 bits"):
        compiled(torch.full((8,), 2**61))


def test_an_overflow_that_the_data_decides_is_found_at_run_time():
    def fn(xs):
        product = 1
        for x in xs:
            product *= x.item()
        return xs * (product / 1e30)

    small, large = torch.full((12,), 2), torch.full((12,), 1000)
    assert_same(REFERENCE.compile(fn)(small), fn(small), "small")
    with pytest.raises(OverflowError, match="does not fit in 64 bits"):
        REFERENCE.compile(fn)(large)
    with pytest.warns(tritongrad.FallbackWarning, match="does not fit in 64 bits"):
        assert_same(tritongrad.compile(fn, target="cpu")(large), fn(large), "large")
