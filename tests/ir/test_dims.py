"""Symbolic dimensions."""

from tritongrad.ir import Size, Value, dims
from tritongrad.ir.types import INDEX


def test_equal_sizes_compare_equal():
    n, m = Size.of(Value(INDEX, "n")), Size.of(Value(INDEX, "m"))
    assert (n + 1) * (m - 1) == m * n + m - n - 1
    assert n + 3 - n == 3 and n * m != n * n
    assert dims.reshape_groups((n, 1, 4, 6), (n * 4, 2, 3)) == [([0, 2], [0]), ([3], [1, 2])]
