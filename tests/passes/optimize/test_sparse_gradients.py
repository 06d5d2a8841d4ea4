import pytest
import torch

from support.ir_text import arguments, assert_same_text, check_pass, parse
from tritongrad import ir
from tritongrad.passes.optimize.sparse_gradients import sparse_tables, split_rows

TWO_SCATTERS = """func @f(%table: f32[5, 2], %a: f32[3, 2], %i: i64[3], %b: f32[2], %j: i64) {{
  %start = constant <value = {start}> : f32[5, 2]
  %first = scatter %start, %a, %i <mode = "{mode}"> : f32[5, 2]
  %second = scatter %first, %b, %j <mode = "add"> : f32[5, 2]
  %sum = add %table, %second : f32[5, 2]
  return {result}
}}"""


def test_a_chain_of_scatters_goes_into_the_sum():
    after = """func @f(%table: f32[5, 2], %a: f32[3, 2], %i: i64[3], %b: f32[2], %j: i64) {
      %first = scatter %table, %b, %j <mode = "add"> : f32[5, 2]
      %sum = scatter %first, %a, %i <mode = "add"> : f32[5, 2]
      return %sum
    }"""
    before = TWO_SCATTERS.format(start=0.0, mode="add", result="%sum")
    check_pass("scatter_into_sums", before, after)


@pytest.mark.parametrize(("start", "mode"), [(1.0, "add"), (0.0, "set")])
def test_only_additions_to_zeros_go_into_the_sum(start, mode):
    text = TWO_SCATTERS.format(start=start, mode=mode, result="%sum")
    check_pass("scatter_into_sums", text, i=[0, 1, 4])


def test_rows_and_indices_add_up_to_the_table():
    function = parse(TWO_SCATTERS.format(start=0.0, mode="add", result="%second"))
    args = arguments(function)
    (table,) = ir.interpret(function, args)
    split, positions = split_rows(function, [0])
    rows, indices = ir.interpret(split, args)
    assert positions == [0] and rows.shape == (4, 2)
    torch.testing.assert_close(torch.zeros(5, 2).index_add(0, indices, rows), table)


def test_a_gradient_with_a_dense_term_is_not_split():
    text = TWO_SCATTERS.format(start=0.0, mode="add", result="%sum")
    split, positions = split_rows(parse(text), [0])
    assert positions == []
    assert_same_text(split, text)


def test_a_table_is_sparse_only_if_all_its_gradient_is():
    function = parse("""func @f(%only: f32[5], %also_dense: f32[5], %returned: f32[5], %i: i64) {
      %a = gather %only, %i <sparse = 2> : f32
      %b = gather %also_dense, %i <sparse = -1> : f32
      %c = gather %also_dense, %i : f32
      %d = gather %returned, %i <sparse = -1> : f32
      return %a, %b, %c, %d, %returned
    }""")
    assert sparse_tables(function) == {0: {2}}
