"""A batched function gives what the function gives for each item."""

import pytest
import torch

from support import ir_text
from tritongrad import ir
from tritongrad.passes.loops.batch_axis import NotBatchable, batch_function


def check(text, **arguments):
    """An argument that is a list has a value for each item. Returns the batched function."""
    function = ir_text.parse(text)
    given = [arguments[x.name] for x in function.params]
    positions = [i for i, x in enumerate(given) if isinstance(x, list)]
    size = len(given[positions[0]])
    args = [
        torch.stack([*map(torch.as_tensor, x)]) if isinstance(x, list) else torch.as_tensor(x)
        for x in given
    ]
    ir.verify(batched := batch_function(function, size, positions))
    items = (
        ir.interpret(function, [x[item] if i in positions else x for i, x in enumerate(args)])
        for item in range(size)
    )
    expected = [*map(torch.stack, zip(*items, strict=True))]
    torch.testing.assert_close(ir.interpret(batched, args), expected)
    return batched


def each(*shape):
    return [*torch.randn(3, *shape)]


@pytest.mark.parametrize("varying", ["xs", "h0", "w"])
def test_a_scan_with_a_matmul_and_a_symbolic_length(varying):
    shapes = {"xs": (5, 2, 4), "h0": (2, 4), "w": (4, 4)}
    check(
        """func @f(%n: i64, %xs: f32[%n, 2, 4], %h0: f32[2, 4], %w: f32[4, 4]) {
          %last, %sums, %copies = scan %t in %n reverse carries(%h = %h0) xs(%x = %xs) {
            %hw = dot %h, %w : f32[2, 4]
            %next = add %hw, %x : f32[2, 4]
            %sum = reduce %next <kind = "sum", axes = [0]> : f32[4]
            yield carries(%next) ys(%sum, %x)
          } : f32[2, 4], f32[%n, 4], f32[%n, 2, 4]
          %tail = slice %sums <axis = 0, start = %n - 2, step = 1> : f32[2, 4]
          return %last, %tail, %copies
        }""",
        n=5,
        **{x: each(*shape) if x == varying else torch.randn(shape) for x, shape in shapes.items()},
    )


@pytest.mark.parametrize("varying", ["table", "at", "rows"])
def test_gathers_and_scatters(varying):
    values = {"table": each(4, 2), "at": [*torch.randint(4, [3, 5])], "rows": each(5, 2)}
    check(
        """func @f(%table: f32[4, 2], %at: i64[5], %rows: f32[5, 2]) {
          %read = gather %table, %at : f32[5, 2]
          %sums = scatter %table, %rows, %at <mode = "add"> : f32[4, 2]
          return %read, %sums
        }""",
        **{name: x if name == varying else x[0] for name, x in values.items()},
    )


GUARDED = """func @f(%go: bool, %at: i64, %by: i64, %table: f32[4]) {
  %y, %q = cond %go {
    %zero = constant <value = 0> : i64
    %is_safe = ne %by, %zero : bool
    check %is_safe <error = "ValueError", message = "zero">
    %quotient = quot %at, %by : i64
    %checked = check_index %at <size = 4> : i64
    %read = gather %table, %checked : f32
    yield %read, %quotient
  } {
    %none = constant <value = 0.0> : f32
    yield %none, %at
  } : f32, i64
  return %y, %q
}"""


def test_an_item_cannot_raise_in_a_branch_that_it_does_not_take():
    table = torch.randn(4)
    check(GUARDED, go=[True, False, True], at=[1, 9, 3], by=[2, 0, 1], table=table)
    check(GUARDED, go=[False, False], at=9, by=0, table=table)
    batched = check(GUARDED, go=[True, False], at=1, by=1, table=table)
    for at, by, error in (9, 1, IndexError), (1, 0, ValueError):
        with pytest.raises(error):
            ir.interpret(batched, [*map(torch.tensor, ([True, False], at, by)), table])


def test_a_branch_on_what_does_not_vary_stays_a_branch():
    batched = check(GUARDED, go=True, at=[1, 3], by=1, table=torch.randn(4))
    assert "cond" in ir_text.op_names(batched.ops)


HALVING = """func @f(%go: bool, %x0: f32) {
  %y, %n = cond %go {
    %one = constant <value = 1.0> : f32
    %half = constant <value = 0.5> : f32
    %first = lt %one, %x0 : bool
    %trips, %stopped, %last = while %t carries(%on = %first, %x = %x0) {
      %next = mul %x, %half : f32
      %again = lt %one, %next : bool
      yield carries(%again, %next)
    } : i64, bool, f32
    yield %last, %trips
  } {
    %none = constant <value = -1> : i64
    yield %x0, %none
  } : f32, i64
  return %y, %n
}"""


def test_each_item_has_its_own_trip_count_and_an_inactive_one_cannot_run_for_ever():
    check(HALVING, go=True, x0=[0.5, 3.0, 100.0])
    check(HALVING, go=[True, False, True], x0=[9.0, torch.inf, 2.0])
    check(HALVING, go=[False, False], x0=torch.inf)


def test_an_extern_runs_once_for_each_active_item():
    check(
        """func @f(%go: bool, %x: f32[2, 2]) {
          %y = cond %go {
            %root = extern %x <target = "aten.linalg_cholesky.default", args = [$0], kwargs = []>
              : f32[2, 2]
            yield %root
          } {
            yield %x
          } : f32[2, 2]
          return %y
        }""",
        go=[True, False],
        x=[4 * torch.eye(2), -torch.eye(2)],
    )


def test_a_size_may_not_vary():
    function = ir_text.parse("""func @f(%n: i64) {
      %counts = iota : i64[%n]
      %sum = reduce %counts <kind = "sum", axes = [0]> : i64
      return %sum
    }""")
    with pytest.raises(NotBatchable, match="size"):
        batch_function(function, 3, [0])
