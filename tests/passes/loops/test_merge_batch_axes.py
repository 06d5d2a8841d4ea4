import pytest

from support.ir_text import assert_same_meaning, check_pass, parse, run, the_loop

CELL = """func @f(%h0: f64[2, 3, 4], %w: f64[4, 4], %xs: f64[5, 2, 3, 4]) {{
  %last, %hs = scan %t in 5 carries(%h = %h0) xs(%x = %xs) {{
    %rows = reshape %h : f64[6, 4]
    %product = dot %rows, %w : f64[6, 4]
    %a = reshape %product : f64[2, 3, 4]
    {middle}
    %c = add %b, %x : f64[2, 3, 4]
    %h1 = sin %c : f64[2, 3, 4]
    yield carries(%h1) ys(%h1)
  }} : f64[2, 3, 4], f64[5, 2, 3, 4]
  return %last, %hs
}}"""


def test_the_axes_in_attributes_are_renumbered():
    middle = """%sums = reduce %a <kind = "sum", axes = [2]> : f64[2, 3]
                %b = broadcast %sums <axes = [0, 1]> : f64[2, 3, 4]"""
    after = """func @f(%h0: f64[2, 3, 4], %w: f64[4, 4], %xs: f64[5, 2, 3, 4]) {
      %rows0 = reshape %h0 : f64[6, 4]
      %items = reshape %xs : f64[5, 6, 4]
      %rows, %stack = scan %t in 5 carries(%h = %rows0) xs(%x = %items) {
        %a = dot %h, %w : f64[6, 4]
        %sums = reduce %a <kind = "sum", axes = [1]> : f64[6]
        %b = broadcast %sums <axes = [0]> : f64[6, 4]
        %c = add %b, %x : f64[6, 4]
        %h1 = sin %c : f64[6, 4]
        yield carries(%h1) ys(%h1)
      } : f64[6, 4], f64[5, 6, 4]
      %last = reshape %rows : f64[2, 3, 4]
      %hs = reshape %stack : f64[5, 2, 3, 4]
      return %last, %hs
    }"""
    check_pass("merge_batch_axes", CELL.format(middle=middle), after)


@pytest.mark.parametrize(
    "middle",
    [
        "%b = flip %a <axis = 2> : f64[2, 3, 4]",
        """%sums = reduce %a <kind = "max", axes = [0, 1]> : f64[4]
           %b = broadcast %sums <axes = [2]> : f64[2, 3, 4]""",
        """%wide = broadcast %a <axes = [0, 1, 4]> : f64[2, 3, 2, 3, 4]
           %b = reduce %wide <kind = "sum", axes = [0, 1]> : f64[2, 3, 4]""",
    ],
    ids=["along another axis", "across the whole batch", "the same sizes by chance"],
)
def test_ops_that_treat_the_batch_axes_alike_are_merged(middle):
    before = parse(CELL.format(middle=middle))
    after = run("merge_batch_axes", before)
    assert the_loop(after).carries[0].current.shape == (6, 4)
    assert_same_meaning(after, before)


@pytest.mark.parametrize(
    "middle",
    [
        "%b = flip %a <axis = 1> : f64[2, 3, 4]",
        """%sums = reduce %a <kind = "sum", axes = [1]> : f64[2, 4]
           %b = broadcast %sums <axes = [0, 2]> : f64[2, 3, 4]""",
    ],
    ids=["flip", "reduce"],
)
def test_an_op_along_one_batch_axis_keeps_them_apart(middle):
    check_pass("merge_batch_axes", CELL.format(middle=middle))
