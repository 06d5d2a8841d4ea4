"""Lists, tuples and NumPy arrays of numbers, read by a loop's counter."""

import numpy as np
import pytest
import torch

import tritongrad
from support import oracle
from support.targets import Target, rand

REFERENCE = Target("reference")
T = 12


def cell(h, x):
    return torch.tanh(0.5 * h + x)


def indexed(xs, table):
    h = 0
    for t in range(len(xs)):
        h = cell(h, table[t] * xs[t])
    return h


def looped(xs, table):
    h = xs[0]
    for rate in table:
        h = cell(h, rate * xs[1])
    return h


def zipped(xs, table):
    h = xs[0]
    for i, (x, early, late) in enumerate(zip(xs, table[:-1], table[1:], strict=False)):
        h = cell(h, x * (late - early) / (i + 1))
    return h


def backwards(xs, table):
    h = xs[0]
    for t in reversed(range(1, len(xs))):
        h = cell(h, xs[t]) * np.sqrt(1 + table[t - 1] ** 2) / (1 + table[-t] ** 2) + table[t // 2]
    for rate in reversed(table):
        h = cell(h, rate)
    return h


def converted(xs, table):
    return indexed(xs, torch.tensor(table)) + looped(xs, list(table))


def derived(xs, betas):
    alphas, h = np.cumprod(1 - betas / 2), xs[0]
    ramp = np.linspace(0, betas[0], T) * np.arange(T) / np.sum(betas)
    for t in range(T - 1, -1, -1):
        h = cell(h * ramp[t], xs[t] * betas[t] / np.sqrt(1 - alphas[t]))
    return h, alphas.shape


def rows(xs, table):
    h = xs[0]
    for t, (gain, shift, _) in enumerate(table):
        h = cell(h * gain, xs[t] + shift) * table[t][2]
    return h


def array_rows(xs, table):
    h = xs[0]
    for t in range(len(xs)):
        row = table[t]
        assert isinstance(row, np.ndarray) and row.shape == (len(row),)
        h = cell(h * table[t, 0], xs[t] * torch.from_numpy(row)) + torch.tensor(row[1:]).sum()
    return h


def numbers(seed, *shape):
    return np.random.default_rng(seed).random((T, *shape))


KINDS = {
    "array": numbers,
    "float32": lambda seed: numbers(seed).astype(np.float32),
    "integers": lambda seed: (numbers(seed) * 4).astype(np.int64),
    "list": lambda seed: numbers(seed).tolist(),
    "tuple": lambda seed: tuple(numbers(seed).tolist()),
    "NumPy's floats": lambda seed: list(numbers(seed)),
    "mixed": lambda seed: [0, *numbers(seed).tolist()[2:], 1],
}
CASES = [
    *((indexed, KINDS[kind]) for kind in KINDS),
    *((fn, KINDS[kind]) for fn in (looped, zipped, converted) for kind in ("array", "list")),
    *((backwards, KINDS[kind]) for kind in ("array", "tuple")),
    (derived, numbers),
    (rows, lambda seed: numbers(seed, 3)),
    (rows, lambda seed: [*map(tuple, numbers(seed, 3).tolist())]),
    (array_rows, lambda seed: numbers(seed, 3)),
]


def check(fn, *calls, target=REFERENCE, is_staged=True):
    compiled = target.compile(fn)
    oracle.agree(lambda _: compiled, fn, *calls, tol=1e-6)
    if is_staged:
        assert not tritongrad.explain(compiled, *calls[-1]).unrolled
    return compiled._compiles


@pytest.mark.slow
@pytest.mark.parametrize(("fn", "make"), CASES)
def test_the_loop_stays_and_new_contents_cost_one_compilation(fn, make):
    assert check(fn, *((rand(T, 3), make(seed)) for seed in range(4))) == 2


@pytest.mark.slow_kernels
def test_one_kernel_each_way(target):
    calls = [(rand(T, 3), numbers(seed)) for seed in range(3)]
    assert check(indexed, *calls, target=target) == 2
    report = Target("triton:sm_90").explain(indexed, *calls[0])
    assert [x.schedule for x in report.schedules] == ["resident"] * 2


@pytest.mark.parametrize("kind", ["array", "list"])
def test_a_change_in_place_is_noticed(kind):
    table, xs = KINDS[kind](0), rand(T, 3)
    compiled = REFERENCE.compile(lambda xs: indexed(xs, table))
    for i in range(4):
        table[i] = 2.0
        torch.testing.assert_close(compiled(xs), indexed(xs, table))
    assert compiled._compiles == 2


@pytest.mark.slow
def test_lengths_may_vary():
    calls = [(rand(2, 3), np.linspace(0, 1, n)) for n in (9, 10, 11, 12, 13, 14)]
    assert check(looped, *calls) <= 3


def test_a_short_list_and_a_table_that_the_call_makes():
    def periodic(xs, scale):
        h, weights, ramp = xs[0], [0.5, scale, 2], np.linspace(0, 1, len(xs)) ** 2
        for t, x in enumerate(xs):
            h = cell(h, x * weights[t % 3] * ramp[t])
        return h

    assert check(periodic, *((rand(T, 3), scale) for scale in (0.1, 0.2, 0.3))) == 2


@pytest.mark.slow
def test_a_loop_that_changes_its_table():
    def spreading(xs, table):
        h = xs[0]
        for t, rate in enumerate(table):
            table[-1] = rate * 0.5
            h = cell(h, xs[t] * rate)
        return h, table

    check(spreading, *((rand(T, 3), numbers(seed).tolist()) for seed in range(3)), is_staged=False)


@pytest.mark.slow
def test_a_computed_table_that_the_call_changes():
    def normalized(xs, table):
        weights, same = table * 2, table * 2
        weights /= weights.sum()
        return indexed(xs, weights) + indexed(xs, same)

    check(normalized, *((rand(T, 3), numbers(seed)) for seed in range(3)))


@pytest.mark.slow
def test_another_use_of_a_row_unrolls():
    def summed(xs, table):
        return sum(xs[t] * (table[t] * 2).max() * table[t].sum() for t in range(T))

    check(summed, *((rand(T, 3), numbers(seed, 2)) for seed in range(2)), is_staged=False)


def test_an_index_past_the_end_raises():
    with pytest.raises(IndexError):
        REFERENCE.compile(indexed)(rand(T + 1, 3), numbers(0))


@pytest.mark.parametrize("convert", [torch.from_numpy, torch.as_tensor])
def test_a_write_through_a_tensor_to_an_older_array_is_refused(convert):
    with pytest.raises(tritongrad.CaptureError, match="shares its memory with a NumPy array"):
        REFERENCE.compile(lambda xs, a: xs.sum() * convert(a[1:]).mul_(2))(rand(3), numbers(0))


def test_a_tensor_of_a_new_array_may_be_written():
    def fn(xs, a):
        copies = torch.from_numpy(a * 2), torch.as_tensor(a, dtype=torch.float32), torch.tensor(a)
        return [xs.sum() * x.mul_(2) for x in copies]

    oracle.agree(REFERENCE.compile, fn, *((rand(3), numbers(seed)) for seed in range(3)))
